import inspect
import re
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.command_line import run_command

import skexpert
from skexpert.cli._methods import METHODS, build_model
from skexpert.cli._parser import build_parser
from skexpert.datasets import make_tumours
from skexpert.io import read_image, read_labels, write_image, write_labels

pytest.importorskip("nibabel")

CHANNELS = ["t1", "t1c", "t2", "flair"]
TRAIN = "train cases --channel-files t1,t1c,t2,flair --labels cases/*/seg.nii.gz"


@pytest.fixture
def case_directories(tmp_path, monkeypatch):
    """Two directories of case_directories, each with a file per channel and voxels of its own."""
    monkeypatch.chdir(tmp_path)
    shapes = {"cases/a": (25, 30, 25), "cases/b": (20, 30, 30), "new/c": (30, 36, 30)}
    for seed, (name, shape) in enumerate({**shapes, "new/d": (20, 24, 20)}.items()):
        (scan,), (labels,) = make_tumours(1, shape, random_state=seed)
        (tmp_path / name).mkdir(parents=True)
        for i, channel in enumerate(CHANNELS):
            write_image(f"{name}/{channel}.nii.gz", scan.result(scan[..., i]))
        write_labels(f"{name}/seg.nii.gz", scan.result(labels))


def test_tissue_forest_respects_memory_limit(case_directories, capsys, monkeypatch):
    train = f"{TRAIN} --method tissue-forest --trees 2 --stages 1 -q -o model.skx"
    used = SimpleNamespace(rss=499e6)
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: used)
    assert run_command(f"{train} --memory 500M") == 1
    assert "needs about 5" in capsys.readouterr().err
    assert run_command(f"{train} --memory 560M") == 0
    assert run_command("predict model.skx new -o results --memory 500M") == 1
    message = capsys.readouterr().err
    assert re.search(r"new/c needs about 5\d\dM, but --memory is 500M", message)
    used.rss = 3e9  # The default limit is only for what can be done in blocks.
    assert run_command("predict model.skx new -o results") == 0


def test_tissue_forest_prints_class_volumes(case_directories, capsys):
    options = "--trees 4 --stages 1 --radius 25 --voxel-size 6.5"
    assert run_command(f"{TRAIN} --method tissue-forest {options} -o model.skx") == 0
    model = skexpert.load("model.skx")
    expected = skexpert.TissueForestSegmenter(4, n_stages=1, radius=25, voxel_size=6.5)
    assert model.get_params() == {**expected.get_params(), "random_state": 0}
    capsys.readouterr()

    assert run_command("predict model.skx new -o results") == 0
    header, *rows = (line.split("\t") for line in capsys.readouterr().out.splitlines())
    assert header == ["file", "class 1 (ml)", "class 2 (ml)", "class 3 (ml)"]
    for (path, *volumes), name, voxel_size in zip(rows, "cd", (5, 7.5), strict=True):
        result = np.asarray(read_labels(path))
        scan = read_image([f"new/{name}/{c}.nii.gz" for c in CHANNELS], channels=True)
        assert_array_equal(result, model.predict([scan])[0])
        assert skexpert.metrics.dice_score([read_labels(f"new/{name}/seg.nii.gz")], [result]) > 0.6
        counts = np.bincount(result.ravel())[1:]
        assert_allclose(np.array(volumes, float), counts * voxel_size**3 / 1000, rtol=1e-5)

    pytest.importorskip("zarr")  # Its results are lazy, so they are measured in the file.
    assert run_command("predict model.skx new/c -o c.zarr") == 0
    assert capsys.readouterr().out.splitlines()[1].split("\t") == ["c.zarr", *rows[0][1:]]


def test_flags_set_estimator_parameters():
    options = "--method tissue-forest --no-bias-correction --oriented --background none -o m.skx"
    model = build_model(build_parser().parse_args(f"{TRAIN} {options}".split()), -1)
    assert (model.bias_correction, model.oriented, model.background) == (False, True, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--trees 3", "--trees does not apply to --method convolutional, only to tissue-forest"),
        ("--background none", "--background does not apply"),
        ("--method tissue-forest --transformations auto", "--transformations does not apply"),
        ("--method tissue-forest --neighbors", "only to convolutional"),
        ("--method shape-model --memory 2G", "--memory does not apply"),
    ],
)
def test_options_of_other_methods_are_rejected(options, message, capsys):
    assert run_command(f"{TRAIN} {options} -o model.skx") == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_method_options_name_existing_parameters(method):
    parameters = inspect.signature(getattr(skexpert, method.estimator)).parameters
    assert {*method.options.values(), "unlabeled", "random_state", "verbose"} <= set(parameters)
