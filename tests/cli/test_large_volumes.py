"""The commands on volumes that they do not load: blocks, resuming, --memory and --scheduler."""

import socket

import numpy as np
import pytest
from distributed import Client, LocalCluster, get_task_stream
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from skexpert import Image, PixelClassifier, PixelFeatures, SuperSlicingTransformer, save
from skexpert._core.lazy import block_planning, dask_arrays
from skexpert.cli import _inputs, _resources, main
from skexpert.cli._arguments import values
from skexpert.datasets import make_sections
from skexpert.io import read_image, read_labels, write_image
from skexpert.io._samples import reader
from skexpert.segmentation._inference import predict

SECTIONS, TRUTH = make_sections(6, (48, 56), random_state=0)
STACK = Image(SECTIONS, (50, 4, 4), "nm")


def fit_classifier(X, y, scale=1):
    bank = PixelFeatures(["gaussian", "sobel"], scale, per_section=True)
    return PixelClassifier(LinearDiscriminantAnalysis(), bank, random_state=0).fit(X, y)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Work beside a volume and a model, in blocks of about a section."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(block_planning, "_MAX_BLOCK_PIXELS", SECTIONS[0].size)
    monkeypatch.setattr(block_planning, "_MAX_COST_OVERHEAD", 0.5)
    write_image("volume.zarr", STACK)
    save(fit_classifier([STACK], [TRUTH.astype(np.int64) * 7]), "model.skx")


@pytest.fixture
def computed_blocks(monkeypatch):
    """Record the blocks. Setting ``limit`` interrupts the run after so many."""

    class Blocks(list):
        limit = None

    def compute(self, index):
        if len(blocks) == blocks.limit:
            raise KeyboardInterrupt
        blocks.append(index)
        return original(self, index)

    blocks, original = Blocks(), dask_arrays._DaskAdapter.__getitem__
    monkeypatch.setattr(dask_arrays._DaskAdapter, "__getitem__", compute)
    return blocks


def run_quietly(line):
    return main([*line.split(), "-q"])


def predict_expected_labels():
    return np.asarray(fit_classifier([STACK], [TRUTH * 7]).predict([STACK])[0])


def test_predict_streams_estimator_result(computed_blocks):
    assert run_quietly("predict model.skx volume.zarr -o labels.zarr") == 0
    result = read_labels("labels.zarr")
    assert len(computed_blocks) > 2
    assert result.spacing == pytest.approx((50, 4, 4))
    assert_array_equal(np.asarray(result), predict_expected_labels(), strict=True)


def test_predict_streams_large_volume_to_tiff(computed_blocks, monkeypatch):
    monkeypatch.setattr(reader, "get_working_memory", lambda: 10_000)
    write_image("volume.tif", STACK)
    assert run_quietly("predict model.skx volume.tif --sections 1-4 -o labels.tif") == 0
    assert len(computed_blocks) > 2
    assert np.mean(read_labels("labels.tif") != predict_expected_labels()[1:5]) < 0.01


@pytest.mark.parametrize("max_pixels", [2**22, 100])
@pytest.mark.parametrize("options", ["", "--probabilities"])
def test_predict_applies_2d_model_to_lazy_sections(max_pixels, options, monkeypatch):
    monkeypatch.setattr(predict, "_MAX_SECTION_PIXELS", max_pixels)
    model = fit_classifier(SECTIONS, TRUTH)
    save(model, "planar.skx")
    assert run_quietly(f"predict planar.skx volume.zarr -o result.zarr {options}") == 0
    method = model.predict_proba if options else model.predict
    assert_allclose(read_image("result.zarr"), method(SECTIONS), atol=1e-6)


@pytest.mark.parametrize("options", ["-o labels.tif", "-o labels.zarr", "--2d -o labels.zarr"])
def test_predict_resamples_other_pixel_size(options):
    write_image("fine.tif", Image(SECTIONS.repeat(2, 1).repeat(2, 2), (0.05, 0.002, 0.002), "um"))
    assert run_quietly(f"predict model.skx fine.tif {options}") == 0
    result = np.asarray(read_labels(options.split()[-1]))
    assert run_quietly(f"predict model.skx volume.zarr {options} --overwrite") == 0
    coarse = np.asarray(read_labels(options.split()[-1]))
    votes = (result.reshape(6, 48, 2, 56, 2) > 0).mean(axis=(2, 4))
    assert np.mean(np.abs(votes - (coarse > 0)) > 0.5) < 0.02


@pytest.mark.parametrize("change", [None, "model", "input"])
def test_predict_resumes_only_same_model_and_input(change, computed_blocks, capsys):
    assert run_quietly("predict model.skx volume.zarr -o whole.zarr") == 0
    total, computed_blocks.limit = len(computed_blocks), len(computed_blocks) + 2
    assert run_quietly("predict model.skx volume.zarr -o labels.zarr") == 130
    stack, model = STACK, fit_classifier([STACK], [TRUTH * 7], 1 + (change == "model"))
    if change == "model":
        save(model, "model.skx")
    if change == "input":
        write_image("volume.zarr", stack := STACK.replace(data=SECTIONS[::-1]))
    computed_blocks.clear()
    computed_blocks.limit = None
    assert run_quietly("predict model.skx volume.zarr -o labels.zarr") == 0
    assert len(computed_blocks) == (total if change else total - 2)
    assert ("starting again" in capsys.readouterr().err) == bool(change)
    assert_array_equal(read_labels("labels.zarr"), model.predict([stack])[0])


def test_predict_does_not_resume_replaced_model(computed_blocks, monkeypatch):
    other, find_inputs = fit_classifier([STACK], [TRUTH * 7], 2), _inputs.find_model_inputs
    with monkeypatch.context() as patch:
        patch.setattr(
            _inputs, "find_model_inputs", lambda *a: (save(other, "model.skx"), find_inputs(*a))[1]
        )
        computed_blocks.limit = 2
        assert run_quietly("predict model.skx volume.zarr -o labels.zarr") == 130
    computed_blocks.limit = None
    assert run_quietly("predict model.skx volume.zarr -o labels.zarr") == 0
    assert_array_equal(read_labels("labels.zarr"), other.predict([STACK])[0])


def test_superslice_streams_blocks(computed_blocks):
    assert run_quietly("superslice volume.zarr -o fine.zarr --subframes 2") == 0
    (fine,) = SuperSlicingTransformer(2).fit_transform([STACK])
    result = read_image("fine.zarr")
    assert computed_blocks
    assert result.spacing == pytest.approx((25, 4, 4))
    assert_array_equal(np.asarray(result), np.rint(fine).clip(0, 255).astype("u1"), strict=True)


def test_scheduler_computes_blocks():
    options = {"host": "127.0.0.1", "dashboard_address": None, "processes": False}
    with (
        LocalCluster(n_workers=2, protocol="tcp", **options) as cluster,
        Client(cluster, set_as_default=False) as client,
        get_task_stream(client) as tasks,
    ):
        address = cluster.scheduler_address
        assert (
            run_quietly(f"predict model.skx volume.zarr -o labels.zarr --scheduler {address}") == 0
        )
    assert len(tasks.data) > 2
    assert_array_equal(read_labels("labels.zarr"), predict_expected_labels())


@pytest.mark.parametrize("listens", [False, True])
def test_missing_scheduler_is_reported(listens, monkeypatch, capsys):
    monkeypatch.setattr(_resources, "_CONNECT_TIMEOUT_SECONDS", 0.1)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        address = f"127.0.0.1:{port.getsockname()[1]}"
        assert (
            run_quietly(f"predict model.skx volume.zarr -o labels.zarr --scheduler {address}") == 1
        )
    assert f"no Dask scheduler at --scheduler {address}" in capsys.readouterr().err


def test_insufficient_memory_is_rejected_early(computed_blocks, capsys):
    write_image("wide.zarr", np.zeros((12, 640, 640), np.uint8))
    assert run_quietly("superslice wide.zarr -o fine.zarr --memory 500M") == 1
    assert "The smallest block needs about 1" in capsys.readouterr().err
    assert run_quietly("predict model.skx volume.zarr -o labels.zarr --memory 0.1G") == 1
    assert "--memory must be at least" in capsys.readouterr().err
    assert not computed_blocks


def test_parse_byte_count_requires_unit():
    sizes = [values.parse_byte_count(text) for text in ("2G", "800 mb", "1.5GiB")]
    assert sizes == [2 * 10**9, 8 * 10**8, 3 * 2**29]
    with pytest.raises(SystemExit):
        run_quietly("predict model.skx volume.zarr -o labels.zarr --memory 2000")


def test_unsupported_label_dtype_is_rejected_early(monkeypatch, capsys):
    save(fit_classifier([STACK], [TRUTH.astype(np.int64) << 40]), "wide.skx")
    assert run_quietly("predict wide.skx volume.zarr -o labels.zarr") == 0
    assert np.asarray(read_labels("labels.zarr")).max() == 2**40
    monkeypatch.setattr(PixelClassifier, "predict", lambda *_: pytest.fail("predicted"))
    assert run_quietly("predict wide.skx volume.zarr -o labels.tif") == 1
    assert "cannot hold" in capsys.readouterr().err
