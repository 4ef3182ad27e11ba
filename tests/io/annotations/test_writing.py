import json

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import roifile
import shapely.geometry

from skexpert import Image
from skexpert.io import read_annotations, read_labels, write_annotations, write_labels

both_formats = pytest.mark.parametrize("name", ["RoiSet.zip", "objects.geojson"])


def make_ids(shape, seed=0):
    """Return noise whose objects have holes, many parts, and parts that touch at a corner."""
    return np.random.default_rng(seed).choice([0, 1, 70_000], shape, p=[0.2, 0.6, 0.2])


def make_cells():
    """Return the Voronoi cells of random points."""
    points = np.random.default_rng(0).uniform(0, 30, (20, 2, 1, 1))
    return np.square(np.indices((30, 30)) - points).sum(axis=1).argmin(axis=0)


@both_formats
@pytest.mark.parametrize(
    "ids",
    [
        make_ids((15, 20)),
        make_ids((3, 9, 8)),
        np.zeros((4, 4), int),
        np.ones((1, 1), bool),
        make_cells(),
    ],
    ids=["2-D", "3-D", "empty", "one pixel", "convex"],
)
def test_ids_round_trip(name, ids, tmp_path):
    write_annotations(tmp_path / name, da.from_array(ids, 5))
    np.testing.assert_array_equal(read_annotations(tmp_path / name, ids, kind="instances"), ids)


@pytest.mark.parametrize("name", ["RoiSet.zip", "objects.geojson.gz"])
@pytest.mark.parametrize("shape", [(6, 7), (2, 6, 7)])
def test_time_series_round_trips(name, shape, tmp_path):
    frames = {time: make_ids(shape, time) for time in (0, 2)}
    write_annotations(tmp_path / name, frames)
    for time in range(3):
        ids = read_annotations(tmp_path / name, shape, kind="instances", time=time)
        np.testing.assert_array_equal(ids, frames.get(time, np.zeros(shape)))


@both_formats
def test_coordinates_beyond_16_bits_round_trip(name, tmp_path):
    ids = np.zeros((2, 70_000), np.uint8)
    ids[0, 40_000:40_003] = 1
    ids[1, 69_000:69_003] = 2
    write_annotations(tmp_path / name, ids)
    np.testing.assert_array_equal(read_annotations(tmp_path / name, ids, kind="instances"), ids)


def test_geojson_has_valid_polygons_and_measurements(tmp_path):
    ids = make_ids((20, 20))
    table = pd.DataFrame(
        {"label": [70_000, 1], "mean": [np.nan, 2.5], "type": [None, "Tumor: Positive"]}
    )
    write_annotations(tmp_path / "a.geojson", ids, measurements=table, class_column="type")
    first, second = json.loads((tmp_path / "a.geojson").read_text())["features"]
    for feature, object_id in ((first, 1), (second, 70_000)):
        geometry = shapely.geometry.shape(feature["geometry"])
        assert geometry.is_valid
        assert geometry.area == (ids == object_id).sum()
    assert first["properties"]["measurements"] == {"mean": 2.5}
    assert first["properties"]["classification"] == {"names": ["Tumor", "Positive"]}
    assert second["properties"] == {"objectType": "detection", "name": "object 70000"}


def test_roi_set_has_positions_and_properties(tmp_path):
    ids = np.zeros((2, 5, 5), int)
    ids[1, 1:3, 2:5] = 4
    table = pd.DataFrame({"time": [0, 2], "label": 4, "mean DAPI": [1.5, 2.5], "type": "glia"})
    write_annotations(tmp_path / "a.zip", {2: ids}, measurements=table, class_column="type")
    (roi,) = roifile.roiread(tmp_path / "a.zip")
    assert (roi.name, roi.z_position, roi.t_position) == ("object 4 z2 t3", 2, 3)
    assert sorted(roi.coordinates().tolist()) == [[2, 1], [2, 3], [5, 1], [5, 3]]
    assert roi.properties == {"class": "glia", "mean_DAPI": 2.5}


def test_outlines_refer_to_stored_pixels_of_reoriented_volume(tmp_path):
    stored = make_ids((3, 4, 5))
    write_labels(tmp_path / "a.nii", Image(stored, 1, affine=np.diag([-1.0, 1, -1, 1])))
    volume = read_labels(tmp_path / "a.nii")
    stored = read_labels(tmp_path / "a.nii", reorient=False).data
    assert not np.array_equal(volume, stored)
    write_annotations(tmp_path / "a.zip", volume)
    for image in (volume, stored):
        ids = read_annotations(tmp_path / "a.zip", image, kind="instances")
        np.testing.assert_array_equal(ids, image)


@pytest.mark.parametrize(
    ("name", "ids", "table", "message"),
    [
        ("a.roi", [[1]], None, r"must end in \.zip"),
        ("a.zip", [[0.5]], None, "must be integers"),
        ("a.zip", [[-1]], None, "got -1"),
        ("a.zip", [[1]], pd.DataFrame({"area": [1]}), "no column 'label'"),
        ("a.zip", [[1]], pd.DataFrame({"label": [1, 1]}), "rows of one image"),
    ],
)
def test_invalid_input_writes_nothing(name, ids, table, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        write_annotations(tmp_path / name, ids, measurements=table)
    assert not list(tmp_path.iterdir())
