"""``train --instances``, ``predict --objects`` and ``score --instances``."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from distributed import LocalCluster
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from support.command_line import run_command

from skexpert import Image, PixelClassifier, PixelFeatures, load, save
from skexpert._core.lazy import block_planning
from skexpert.datasets import make_nuclei
from skexpert.io import (
    TimeSeries,
    read_image,
    read_labels,
    read_time_series,
    write_annotations,
    write_image,
    write_labels,
)
from skexpert.metrics import compute_scores
from skexpert.objects import _blocks, label_objects
from skexpert.segmentation import predict_image

PIXELS, IDS = map(
    np.array,
    zip(
        *(make_nuclei((80, 80), radius=6, random_state=seed)[:2] for seed in range(3)), strict=True
    ),
)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """Return a directory of images with Cellpose's masks, and a model of classes and of objects."""
    directory = tmp_path_factory.mktemp("objects")
    (directory / "data").mkdir()
    for index in range(2):
        write_image(directory / f"data/cell{index}.tif", PIXELS[index])
        write_labels(directory / f"data/cell{index}_masks.png", IDS[index])
    write_image(directory / "new.tif", Image(PIXELS[2], 0.5, "um"))
    write_labels(directory / "truth.tif", IDS[2].astype(np.uint16))
    write_image(directory / "stack.tif", Image(PIXELS, (2, 0.5, 0.5), "um"))
    write_image(directory / "movie.tif", TimeSeries([Image(x, 0.5, "um") for x in PIXELS], 5, "s"))
    classifier = PixelClassifier(LinearDiscriminantAnalysis(), PixelFeatures("gaussian", 1))
    save(classifier.fit(PIXELS[:2], (IDS[:2] > 0) + 1), directory / "classes.skx")
    data = directory / "data"
    options = "--instances --effort 0.15 --transformations none -q"
    assert run_command(f"train '{data}' --labels '{data}' {options} -o '{directory}/ids.skx'") == 0
    return directory


@pytest.fixture(autouse=True)
def working_directory(data_directory, tmp_path, monkeypatch):
    """Work beside links to the files of ``data_directory``."""
    monkeypatch.chdir(tmp_path)
    for path in data_directory.glob("*.*"):
        Path(path.name).hardlink_to(path)


def predict_mask(name):
    return np.asarray(predict_image(load("classes.skx"), read_image(name))) == 2


def remove_small_objects(ids, min_pixel_count):
    is_kept = np.bincount(ids.ravel()) >= min_pixel_count
    is_kept[0] = False
    assert 0 < is_kept.sum() < ids.max()
    return (is_kept.cumsum() * is_kept)[ids]


def score(arguments, capsys):
    capsys.readouterr()
    assert run_command(f"score {arguments} --json -q") == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("suffix", [".tif", ".nii.gz", ".h5", ".zarr", ".npy"])
def test_predict_writes_instances_as_uint32(suffix):
    assert run_command(f"predict ids.skx new.tif -q -o result{suffix}") == 0
    result = np.asarray(read_labels(f"result{suffix}"))
    assert result.dtype == np.uint32
    assert compute_scores([IDS[2]], [result], instances=True)["instance_accuracy"] > 0.6


def test_predict_writes_instances_of_png_files_as_tiff(capsys):
    write_image("new.png", PIXELS[2].astype(np.uint16))
    assert run_command("predict ids.skx new.png --uncertainty -q -o results") == 0
    assert run_command("predict ids.skx new.png -o result.png") == 0
    assert "spacing" not in capsys.readouterr().err
    assert_array_equal(read_labels("result.png"), read_labels("results/new.tif"))
    assert np.asarray(read_image("results/uncertainty/new.tif")).max() > 0.5


def test_predict_removes_small_instances():
    assert run_command("predict ids.skx new.tif -q -o all.tif") == 0
    assert run_command("predict ids.skx new.tif --min-size 25 -q -o large.tif") == 0
    expected = remove_small_objects(np.asarray(read_labels("all.tif")), 100)
    assert_array_equal(read_labels("large.tif"), expected)


def test_predict_objects_applies_min_size_in_physical_units(capsys):
    assert run_command("predict classes.skx new.tif --objects --min-size 25 -o result.tif") == 0
    assert "25 um^2" in capsys.readouterr().err
    result = read_labels("result.tif")
    assert (result.dtype, result.spacing) == (np.uint32, (0.5, 0.5))
    assert_array_equal(result, remove_small_objects(ndimage.label(predict_mask("new.tif"))[0], 100))


@pytest.mark.parametrize("name", ["result.tif", "result.zarr"])
def test_predict_objects_labels_time_points_separately(name):
    assert run_command(f"predict classes.skx movie.tif --objects --split -q -o {name}") == 0
    frames = read_time_series(name)
    assert frames.interval == 5
    expected = label_objects(predict_mask("new.tif"), split=True)
    assert_array_equal(np.asarray(frames[2]), expected)
    assert run_command(f"measure {name} -q -o objects.csv") == 0
    assert (pd.read_csv("objects.csv")["time"] == 2).sum() == expected.max()


@pytest.mark.parametrize("name", ["result.tif", "result.zarr"])
def test_predict_objects_numbers_sections_consecutively(name):
    assert run_command(f"predict classes.skx stack.tif --objects --2d -q -o {name}") == 0
    within_sections = np.pad([ndimage.generate_binary_structure(2, 1)], [(1, 1), (0, 0), (0, 0)])
    expected, _ = ndimage.label(predict_mask("stack.tif"), within_sections)
    assert_array_equal(np.asarray(read_labels(name)), expected)


def test_predict_objects_joins_blocks_on_a_cluster(monkeypatch):
    monkeypatch.setattr(block_planning, "_MAX_BLOCK_PIXELS", PIXELS[0].size)
    monkeypatch.setattr(_blocks, "_LAZY_BLOCK_PIXELS", PIXELS[0].size)
    command = "predict classes.skx stack.tif --objects --uncertainty -q"
    assert run_command(f"{command} -o memory.tif") == 0
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, processes=False, protocol="tcp", **options) as cluster:
        assert run_command(f"{command} --scheduler {cluster.scheduler_address} -o ids.zarr") == 0
    expected, _ = ndimage.label(predict_mask("stack.tif"))
    assert_array_equal(read_labels("memory.tif"), expected)
    assert_array_equal(read_labels("ids.zarr", lazy=False), expected)
    uncertainty = read_image("ids-uncertainty.zarr", lazy=False)
    assert_allclose(uncertainty, read_image("memory-uncertainty.tif"), atol=1e-5)
    assert not list(Path().glob(".*"))


def test_score_instances_agrees_for_models_and_saved_results(capsys):
    assert run_command("predict ids.skx new.tif -q -o ids.tif") == 0
    scores = score("ids.skx new.tif --labels truth.tif", capsys)
    assert scores["true_count"] == IDS[2].max()
    assert scores["instance_accuracy"] > 0.6
    write_annotations("truth.zip", IDS[2])
    assert score("ids.tif --labels truth.zip --instances", capsys) == scores
    assert run_command("score ids.tif --labels truth.tif --instances") == 0
    assert f"true_count {IDS[2].max()} " in " ".join(capsys.readouterr().out.split())

    assert run_command("predict classes.skx new.tif -q -o mask.tif") == 0
    expected = compute_scores([IDS[2]], [ndimage.label(predict_mask("new.tif"))[0]], instances=True)
    assert score("classes.skx new.tif --labels truth.tif --instances", capsys) == expected
    assert score("mask.tif --labels truth.tif --objects", capsys) == expected


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("predict classes.skx new.tif --objects 3 -o a.tif", "--objects is 3"),
        ("predict classes.skx new.tif --objects --probabilities -o a.tif", "not probabilities"),
        ("predict ids.skx new.tif --split -o a.tif", "omit --split"),
        ("predict ids.skx new.tif -o objects.csv", "skexpert measure"),
        ("train new.tif --labels truth.tif -o a.skx", "--instances"),
        ("train new.tif --labels truth.tif --init ids.skx -o a.skx", "InstanceSegmenter"),
        ("score ids.tif --labels truth.tif", "--instances"),
        ("score mask.tif --labels truth.tif --instances", "--objects"),
    ],
)
def test_commands_name_the_option_for_objects(command, expected_message, capsys):
    write_labels("ids.tif", IDS[2].astype(np.uint32))
    write_labels("mask.tif", (IDS[2] > 0) + 1)
    assert run_command(command) == 1
    assert expected_message in capsys.readouterr().err
