"""OME-Zarr by URL, from a loopback server that omits chunks and fails on request."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from support.command_line import run_command
from support.foreign_files import make_noise
from support.read_assertions import assert_reads

from skexpert import Image
from skexpert.io import find_samples, read_image, read_labels, write_image

DATA = make_noise(4, 130, 20) + 1
DATA[:, 128:] = 0  # zarr omits the chunk that holds these rows.
CHUNK = "/a.zarr/0/0/0/0"


class Handler(SimpleHTTPRequestHandler):
    """Serves files, but first answers with the items of ``server.faults[path]``."""

    def do_GET(self):
        faults = self.server.faults.get(self.path)
        match faults.pop(0) if faults else None:
            case None:
                super().do_GET()
            case "disconnect":
                self.send_body(b"abc", claimed_length=1000)
            case bytes(body):
                self.send_body(body, len(body))
            case status:
                self.send_error(status)

    def send_body(self, body, claimed_length):
        self.send_response(200)
        self.send_header("Content-Length", str(claimed_length))
        self.end_headers()
        self.wfile.write(body)

    def send_error(self, code, *args):
        super().send_error(self.server.absent_status if code == 404 else code)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("skexpert.io._formats.zarr_reading._RETRY_WAIT_SECONDS", 0)
    write_image(tmp_path / "a.zarr", Image(DATA, (2, 0.5, 0.5), "nm"))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        server.faults = {}
        server.absent_status = 404
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def test_url_reads_absent_chunk_as_fill_value(server, tmp_path):
    assert not (tmp_path / "a.zarr/0/0/1/0").exists()
    assert assert_reads(f"{server.url}/a.zarr", DATA).spacing == (2, 0.5, 0.5)
    assert read_labels(f"{server.url}/a.zarr/0").spacing == (2, 0.5, 0.5)
    (sample,) = find_samples(f"{server.url}/a.zarr/")
    assert (str(sample), sample.stem) == (f"{server.url}/a.zarr", "a")


@pytest.mark.parametrize("fault", [401, 403, 429, 500, 503, "disconnect", "truncate", b"<html>"])
def test_failed_chunk_is_error(server, tmp_path, fault):
    if fault == "truncate":
        fault = (tmp_path / CHUNK[1:]).read_bytes()[:-20]
    server.faults[CHUNK] = [fault] * 10
    image = read_image(f"{server.url}/a.zarr")
    status = fault if isinstance(fault, int) else ""
    with pytest.raises(ValueError, match=rf"Cannot read {server.url}/a\.zarr: .*0/0/0.*{status}"):
        np.asarray(image)


def test_transient_error_is_retried(server):
    server.faults[CHUNK] = [503, "disconnect"]
    assert_array_equal(read_image(f"{server.url}/a.zarr"), DATA)


def test_forbidden_means_absent_only_for_metadata(server):
    server.absent_status = 403
    image = read_image(f"{server.url}/a.zarr")
    assert_array_equal(image[:, :128], DATA[:, :128])
    with pytest.raises(ValueError, match=r"403. A chunk that it omits must have the status 404"):
        np.asarray(image)


def test_failed_or_missing_metadata_is_error(server):
    with pytest.raises(ValueError, match="no Zarr metadata"):
        read_image(f"{server.url}/b.zarr")
    server.faults["/a.zarr/.zattrs"] = [500] * 20
    for name in ("a.zarr", "a.zarr/0"):
        with pytest.raises(ValueError, match="HTTP status 500"):
            read_image(f"{server.url}/{name}")
    with pytest.raises(ValueError, match="read-only"):
        write_image(f"{server.url}/b.zarr", DATA)


@pytest.mark.parametrize("status", [404, 500])
def test_shard_that_fails_after_its_index_is_error(server, tmp_path, status):
    zarr.create_array(tmp_path / "b.zarr", data=DATA, chunks=(2, 65, 20), shards=DATA.shape)
    image = read_image(f"{server.url}/b.zarr")
    assert_array_equal(image[0, :9], DATA[0, :9])
    server.faults["/b.zarr/c/0/0/0"] = [None, *[status] * 10]
    with pytest.raises(ValueError, match="c/0/0/0"):
        np.asarray(image[3, :9])


def test_command_takes_url(server, tmp_path):
    assert run_command(f"superslice {server.url}/a.zarr --subframes 1 -q -o {tmp_path}/b.tif") == 0
    result = read_image(tmp_path / "b.tif")
    assert_array_equal(result, DATA)
    assert result.spacing == (2, 0.5, 0.5)
