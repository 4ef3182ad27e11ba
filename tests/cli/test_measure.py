"""``skexpert measure``, against scikit-image's measurements."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from skimage.measure import regionprops_table
from support.command_line import run_command

from skexpert import Image
from skexpert.datasets import make_nuclei
from skexpert.io import TimeSeries, read_annotations, write_annotations, write_image, write_labels

PIXELS, IDS = map(
    np.array,
    zip(
        *(make_nuclei((64, 72), radius=5, random_state=seed)[:2] for seed in range(3)), strict=True
    ),
)
IDS = IDS.astype(np.uint16)
PROPERTIES = ["label", "area", "centroid", "bbox", "intensity_mean"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Work beside three calibrated images of two channels, and their uncalibrated ids."""
    monkeypatch.chdir(tmp_path)
    for name in ("images", "ids"):
        Path(name).mkdir()
    for index, pixels in enumerate(PIXELS):
        spacing, unit = (500, "nm") if index else (0.5, "um")
        stains = np.stack([pixels, pixels // 2], axis=-1)
        image = Image(stains, spacing, unit, channel_axis=-1, channel_names=["DAPI", "GFP"])
        write_image(f"images/cell_{index}.tif", image)
        write_labels(f"ids/cell_{index}_mask.png", IDS[index])


def measure(arguments):
    assert run_command(f"measure {arguments} -o objects.csv --overwrite -q") == 0
    return pd.read_csv("objects.csv")


def assert_measurements_equal(rows, ids, pixels=None, spacing=None, suffix=""):
    properties = PROPERTIES[:-1] if pixels is None else PROPERTIES
    expected = regionprops_table(ids, pixels, properties, spacing=spacing)
    assert len(rows) > 0
    for name, values in expected.items():
        assert_allclose(rows[name + suffix * name.startswith("intensity")], values, rtol=1e-6)


@pytest.mark.parametrize(
    ("option", "unit", "spacing"), [("", "um", 0.5), ("--unit mm", "mm", 5e-4)]
)
def test_measure_joins_files_in_one_unit(option, unit, spacing):
    table = measure(f"ids --images images --extra-properties solidity {option}")
    assert table.columns[:2].tolist() == ["file", "label"]
    assert table["unit"].unique().tolist() == [unit]
    assert table["solidity"].between(0.5, 1).all()
    for index, ids in enumerate(IDS):
        rows = table[table["file"] == str(Path(f"ids/cell_{index}_mask.png"))]
        assert_measurements_equal(rows, ids, PIXELS[index] // 2, (spacing,) * 2, "-GFP")


def test_measure_without_objects_writes_usual_columns():
    write_labels("empty.png", np.zeros((64, 72), np.uint8))
    empty_table = measure("empty.png --images images/cell_0.tif")
    assert len(empty_table) == 0
    assert list(empty_table) == list(measure("ids --images images"))


def test_measure_escapes_formulas_in_file_names():
    write_labels("=1+1.png", IDS[0])
    assert measure("=1+1.png")["file"].unique().tolist() == ["'=1+1.png"]


def test_measure_adds_time_column_and_outlines_per_frame():
    write_image("movie.tif", TimeSeries([Image(frame, 2, "um") for frame in PIXELS], 5, "s"))
    write_labels("movie_ids.tif", TimeSeries([Image(frame) for frame in IDS], 5, "s"))
    table = measure("movie_ids.tif --images movie.tif --time 1-2 --outlines movie.zip")
    assert table["time"].unique().tolist() == [1, 2]
    assert_measurements_equal(table[table["time"] == 2], IDS[2], PIXELS[2], (2, 2))
    outlines = read_annotations("movie.zip", Image(PIXELS[2]), kind="instances", time=2)
    assert_array_equal(outlines, IDS[2])
    assert measure("movie_ids.tif")["time"].unique().tolist() == [0, 1, 2]
    assert measure("ids --images movie.tif").groupby("time")["file"].first().nunique() == 3


def test_measure_counts_positions_from_first_section_of_stack():
    ids = make_nuclei((12, 32, 32), radius=4, random_state=0)[1]
    write_labels("volume.tif", Image(ids, (2, 1, 1), "um"))
    selected_ids = ids * (np.arange(12) >= 4)[:, np.newaxis, np.newaxis]
    table = measure("volume.tif --sections 4-")
    assert_measurements_equal(table, selected_ids.astype(int), spacing=(2, 1, 1))


def test_measure_takes_sections_with_their_own_ids_separately(capsys):
    write_labels("stack.tif", IDS)
    assert run_command("measure stack.tif -o objects.csv") == 1
    assert "--2d" in capsys.readouterr().err
    table = measure("stack.tif --2d")
    assert_measurements_equal(table[table["section"] == 1], IDS[1])


MASK = IDS[0] > 0
COMPONENTS, COMPONENT_COUNT = ndimage.label(MASK)
CLASS_MAP = np.where(MASK, COMPONENTS % 2 + 1, 0)


@pytest.mark.parametrize(
    ("labels", "option", "expected_mask"),
    [
        (MASK, "--objects", MASK),
        (MASK * np.uint8(255), "--objects", MASK),
        (MASK + 1, "--objects", MASK),
        (CLASS_MAP, "--objects 2", CLASS_MAP == 2),
    ],
    ids=["binary", "8-bit", "scribbles", "classes"],
)
def test_measure_rejects_classes_and_names_working_options(labels, option, expected_mask, capsys):
    write_labels("mask.png", labels)
    assert run_command("measure mask.png -o objects.csv") == 1
    message = capsys.readouterr().err
    assert all(text in message for text in ("mask.png", "--objects", "--ids"))
    assert_measurements_equal(measure(f"mask.png {option}"), ndimage.label(expected_mask)[0])
    assert_measurements_equal(measure("mask.png --ids"), labels.astype(int))


def test_measure_rejects_files_whose_higher_classes_differ(capsys):
    write_labels("first.png", MASK)
    write_labels("second.png", MASK * 2)
    assert run_command("measure first.png second.png --objects -o objects.csv") == 1
    assert "The classes are 0, 1, 2" in capsys.readouterr().err


def test_measure_applies_min_size_in_unit_of_first_image():
    table = measure("ids --images images")
    min_size = table["area"].median()
    expected = table[table["area"] >= min_size].reset_index(drop=True)
    pd.testing.assert_frame_equal(measure(f"ids --images images --min-size {min_size}"), expected)


@pytest.mark.parametrize(("name", "extension"), [("imagej", ".zip"), ("qupath", ".geojson")])
def test_measure_writes_outlines_that_measure_alike(name, extension):
    table = measure(f"ids --images images --outlines outlines --outline-format {name}")
    paths = sorted(Path("outlines").iterdir())
    assert [path.name for path in paths] == [f"cell_{index}{extension}" for index in range(3)]
    remeasured = measure("outlines --images images")
    pd.testing.assert_frame_equal(remeasured.drop(columns="file"), table.drop(columns="file"))
    if name == "qupath":
        properties = json.loads(paths[0].read_text())["features"][0]["properties"]
        assert properties["measurements"]["area"] == pytest.approx(table["area"][0])


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("ids -o existing.csv", "--overwrite"),
        ("ids -o objects.xlsx", ".csv or .tsv"),
        ("ids --outlines all.zip -o objects.csv", "name a directory"),
        ("ids/cell_0_mask.png --outlines rois.zip -o objects.csv", "--overwrite"),
        ("rois.zip --images images/cell_0.tif --outlines rois.zip --overwrite -o a.csv", "input"),
        ("rois.zip -o objects.csv", "--images"),
        ("ids --images images/cell_0.tif images/cell_1.tif -o objects.csv", "cell_2_mask"),
        ("ids --unit um -o objects.csv", "--spacing"),
        ("ids volume.tif -o objects.csv", "3-D"),
        ("volume.tif --sections 1 --outlines out -o objects.csv", "--sections"),
        ("ids --split -o objects.csv", "--objects"),
    ],
)
def test_measure_rejects_loss_and_ambiguity(arguments, expected_message, capsys):
    Path("existing.csv").write_text("kept")
    write_annotations("rois.zip", IDS[0])
    write_labels("volume.tif", np.stack([IDS[0]] * 2))
    contents = {path: path.read_bytes() for path in Path().rglob("*.*")}
    assert run_command(f"measure {arguments}") == 1
    assert expected_message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == contents
