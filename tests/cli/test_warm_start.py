"""``skexpert train --init``, ``--classes`` and ``--features``."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from support.command_line import run_command
from support.tiny_backbone import write_tiny_backbone

from skexpert import load
from skexpert.io import write_annotations, write_image, write_labels

#: Squares of three classes on a background, each with its own brightness in the first channel.
CLASSES = np.kron(np.random.default_rng(0).integers(0, 4, (6, 6)), np.ones((8, 8), np.uint8))
PIXELS = np.random.default_rng(1).normal([50 * CLASSES, 0 * CLASSES], 5).astype(np.float32)
TRAINING = "--effort 0.1 -q"


def write_regions(path, names):
    """Annotate the squares of the values in ``names``."""
    table = pd.DataFrame({"label": list(names), "class": list(names.values())})
    regions = CLASSES * np.isin(CLASSES, list(names))
    write_annotations(path, regions, measurements=table, class_column="class")


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """Return a directory with one file per channel, and a model that knows two class names."""
    directory = tmp_path_factory.mktemp("warm_start")
    for name, channel in zip(["t2", "t1"], PIXELS, strict=True):
        write_image(directory / f"case_{name}.tif", channel)
    write_regions(directory / "first.geojson", {2: "Stroma", 3: "Tumor"})
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        options = "--channel-files t2,t1 --classes Stroma=5 Tumor=1 --transformations none"
        assert run_command(f"train . --labels first.geojson {options} {TRAINING} -o first.skx") == 0
    return directory


@pytest.fixture(autouse=True)
def working_directory(data_directory, tmp_path, monkeypatch):
    """Work beside links to the files of ``data_directory``."""
    monkeypatch.chdir(tmp_path)
    for path in data_directory.iterdir():
        Path(path.name).hardlink_to(path)


def test_init_keeps_class_values_and_channel_order():
    write_regions("more.geojson", {1: "Adipose", 2: "stroma", 3: "Tumor"})
    assert run_command(f"train . --labels more.geojson --init first.skx {TRAINING} -o b.skx") == 0
    model = load("b.skx")
    assert model.label_classes_ == {"Tumor": 1, "Adipose": 2, "Stroma": 5, "stroma": 5}
    assert (model.channel_files_, model.warm_start) == (["t2", "t1"], False)
    (labels,) = model.predict([np.moveaxis(PIXELS, 0, -1)])
    assert np.mean(labels == np.array([0, 2, 5, 1])[CLASSES]) > 0.85


def test_init_starts_from_saved_weights():
    command = "train . --labels first.geojson --init first.skx --effort 0.001 --seed 1 -q -o b.skx"
    assert run_command(command) == 0
    first, second = load("first.skx"), load("b.skx")
    assert_array_equal(first.classes_, second.classes_)
    assert 0.9 < np.corrcoef(first.kernels_.ravel(), second.kernels_.ravel())[0, 1] < 1


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--labels mask.png -o b.skx", "lack 1, 5"),
        ("--labels mask.png --classes Tumor=1 -o b.skx", "applies to annotation files"),
        ("--labels first.geojson --classes Tumor=2 -o b.skx", "Tumor=2"),
        ("--labels first.geojson --patch-size 31 -o b.skx", "--patch-size does not apply"),
        ("--labels first.geojson -o first.skx --overwrite", "is an input"),
    ],
)
def test_init_rejects_inconsistent_training(arguments, expected_message, capsys):
    write_labels("mask.png", (CLASSES > 1) * np.uint8(255))
    assert run_command(f"train . --init first.skx {arguments}") == 1
    assert expected_message in capsys.readouterr().err


def test_features_from_relative_directory_work_elsewhere(monkeypatch):
    write_tiny_backbone(Path("backbone"), 0)
    write_labels("mask.png", CLASSES > 1)
    options = f"--features backbone --transformations none {TRAINING}"
    assert run_command(f"train case_t2.tif --labels mask.png {options} -o b.skx") == 0
    assert type(load("b.skx").features_[0]).__name__ == "PretrainedFeatures"
    monkeypatch.chdir("backbone")
    assert run_command("predict ../b.skx ../case_t2.tif -q -o result.tif") == 0
