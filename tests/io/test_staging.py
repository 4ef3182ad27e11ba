"""Interrupted writes are atomic and resumable."""

import os
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
import sklearn
from distributed import Client, LocalCluster
from numpy.testing import assert_array_equal
from support.foreign_files import (
    SUFFIXES,
    make_noise,
    save_multifile_ome_tiff,
    save_virtual_dataset,
)

from skexpert.io import fingerprint, read_image, write_image

PREVIOUS_DATA, NEW_DATA = make_noise(2, 5, 6), make_noise(8, 10, 12) + 100


@pytest.fixture(autouse=True)
def synchronous_scheduler():
    with dask.config.set(scheduler="sync"):
        yield


def make_lazy_data(calls, stop_after=None, chunks=(2, 5, 12), offset=0):
    def compute_block(block):
        if len(calls) == stop_after:
            raise KeyboardInterrupt
        calls.append(block.size)
        return block + offset

    return da.from_array(NEW_DATA, chunks).map_blocks(compute_block, meta=NEW_DATA)


def list_visible_files(directory):
    return sorted(path.name for path in directory.glob("[!.]*"))


@pytest.mark.parametrize("suffix", [".zarr", ".tif"])
def test_interrupted_write_resumes_only_with_same_key(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    write_image(path, PREVIOUS_DATA)
    with pytest.raises(KeyboardInterrupt):
        write_image(path, make_lazy_data([], 3, offset=1), resume="another job")
    with pytest.warns(UserWarning, match="starting again"), pytest.raises(KeyboardInterrupt):
        write_image(path, make_lazy_data([], 5), resume="job")
    assert list_visible_files(tmp_path) == [path.name]
    assert_array_equal(read_image(path), PREVIOUS_DATA)

    write_image(path, make_lazy_data(calls := [], chunks=(1, 5, 12)), resume="job")
    assert sum(calls) == NEW_DATA.size * 3 // 8
    assert_array_equal(read_image(path), NEW_DATA)
    with pytest.raises(KeyboardInterrupt):
        write_image(path, make_lazy_data([], 3))
    assert list(tmp_path.iterdir()) == [path]


def test_killed_write_resumes(tmp_path):
    code = """if True:
        import os, signal, dask, dask.array as da, numpy as np
        from skexpert.io import write_image
        calls = []
        def compute_block(block):
            calls.append(1)
            if len(calls) == 7:
                os.kill(os.getpid(), signal.SIGKILL)
            return block
        data = da.from_array(np.load("new.npy"), (2, 5, 12))
        with dask.config.set(scheduler="sync"):
            write_image("a.zarr", data.map_blocks(compute_block, meta=data._meta), resume="job")
    """
    np.save(tmp_path / "new.npy", NEW_DATA)
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == -signal.SIGKILL
    assert list_visible_files(tmp_path) == ["new.npy"]
    write_image(tmp_path / "a.zarr", make_lazy_data(calls := []), resume="job")
    assert len(calls) == 2
    assert_array_equal(read_image(tmp_path / "a.zarr"), NEW_DATA)


@pytest.mark.parametrize("stop", [KeyboardInterrupt, None])
def test_previous_zarr_survives_interrupted_replacement(tmp_path, monkeypatch, stop):
    path, rename = tmp_path / "a.zarr", Path.rename
    write_image(path, PREVIOUS_DATA)
    if stop is None:  # what a kill between the two renames leaves
        (tmp_path / ".a.zarr.partial").mkdir()
        path.rename(tmp_path / ".a.zarr.partial/replaced")

    def interrupt_rename(source, target):
        if source.name == "image":
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", interrupt_rename)
    with pytest.raises(KeyboardInterrupt):
        write_image(path, make_lazy_data([]), resume="job")
    assert_array_equal(read_image(path), PREVIOUS_DATA)


def test_concurrent_write_is_rejected(tmp_path):
    def compute_block(block):
        with pytest.raises(FileExistsError, match="Another run"):
            write_image(tmp_path / "a.zarr", PREVIOUS_DATA)
        return block

    write_image(
        tmp_path / "a.zarr", da.from_array(NEW_DATA).map_blocks(compute_block, meta=NEW_DATA)
    )
    assert_array_equal(read_image(tmp_path / "a.zarr"), NEW_DATA)


def test_zarr_does_not_replace_other_directory(tmp_path):
    (tmp_path / "a.zarr").mkdir()
    (tmp_path / "a.zarr/notes.txt").touch()
    with pytest.raises(FileExistsError, match="is not a Zarr store"):
        write_image(tmp_path / "a.zarr", NEW_DATA)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_full_disk_keeps_previous_output(tmp_path, suffix):
    resource, path = pytest.importorskip("resource"), tmp_path / f"a{suffix}"
    write_image(path, PREVIOUS_DATA)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match=rf"Cannot write .*a{suffix}"):
            write_image(path, make_noise(20, 60, 60))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [path]
    assert_array_equal(read_image(path), PREVIOUS_DATA)


def test_unwritable_image_is_rejected_before_computing(tmp_path):
    with pytest.raises(ValueError, match="cannot hold a stack"):
        write_image(tmp_path / "a.png", make_lazy_data([], 0))
    oversized = da.zeros((10**6, 10**9), dtype=np.uint8, chunks=-1)
    with pytest.raises(ValueError, match="block by block"):
        write_image(tmp_path / "a.png", oversized)
    with pytest.raises(OSError, match="are free"):
        write_image(tmp_path / "a.tif", oversized)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", SUFFIXES[1:])
def test_lazy_write_uses_bounded_memory(tmp_path, suffix):
    data = da.ones((64, 512, 512), dtype=np.uint8, chunks=(4, 512, 512))
    write_image(tmp_path / f"warm{suffix}", data[:1])
    tracemalloc.start()
    try:
        with sklearn.config_context(working_memory=32):
            write_image(tmp_path / f"a{suffix}", data)
        assert tracemalloc.get_traced_memory()[1] < data.nbytes / 2
    finally:
        tracemalloc.stop()


def test_fingerprint_covers_every_chunk(tmp_path):
    path = tmp_path / "a.zarr"
    write_image(path, NEW_DATA)
    initial_key = fingerprint(path)
    assert fingerprint(path) == initial_key
    chunk = path / "0/0/0/0"
    chunk.write_bytes(chunk.read_bytes()[::-1])
    assert fingerprint(path) != initial_key


@pytest.mark.parametrize(
    ("name", "member"), [("z0_c0.ome.tif", "z2_c0.ome.tif"), ("whole.h5", "part2.h5")]
)
def test_fingerprint_covers_member_files(tmp_path, name, member):
    save_multifile_ome_tiff(tmp_path, make_noise(1, 3, 8, 9))
    save_virtual_dataset(tmp_path, make_noise(3, 8, 9))
    initial_key = fingerprint(tmp_path / name)
    assert fingerprint(tmp_path / name) == initial_key
    os.utime(tmp_path / member, (0, 0))
    assert fingerprint(tmp_path / name) != initial_key


def test_worker_processes_read_every_format(tmp_path):
    for suffix in SUFFIXES:
        write_image(tmp_path / f"a{suffix}", NEW_DATA)
    image = read_image([tmp_path / f"a{suffix}" for suffix in SUFFIXES], channels=True, lazy=True)
    options = {"n_workers": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with dask.config.set(scheduler=None), LocalCluster(**options) as cluster, Client(cluster):
        write_image(tmp_path / "b.h5", image.replace(data=image.data.rechunk(4) + 1))
    assert_array_equal(read_image(tmp_path / "b.h5"), np.stack([NEW_DATA + 1] * len(SUFFIXES), -1))
