import json

import dask.array as da
import numpy as np
import pytest
import shapely

from skexpert import Image
from skexpert.io import read_annotation_classes, read_annotations, read_samples, write_image


def make_feature(geometry, classification=None, object_type="annotation", plane=None, **members):
    geometry = shapely.box(*geometry) if isinstance(geometry, tuple) else geometry
    properties = {"objectType": object_type, "classification": classification}
    geometry = {**geometry.__geo_interface__, **({"plane": plane} if plane else {})}
    return {"type": "Feature", "geometry": geometry, "properties": properties, **members}


@pytest.fixture
def write_json(tmp_path):
    def write(document):
        (tmp_path / "a.geojson").write_text(json.dumps(document))
        return tmp_path / "a.geojson"

    return write


def test_multipolygon_with_holes_contains_pixel_centers(write_json):
    ring = shapely.Point(15.3, 14.1).buffer(12) - shapely.Point(13.2, 15.7).buffer(7)
    geometry = ring | shapely.Point(13.4, 15.2).buffer(3) | shapely.Point(38.1, 1.2).buffer(6)
    path = write_json({"type": "FeatureCollection", "features": [make_feature(geometry)]})
    y, x = np.indices((30, 40)) + 0.5
    expected = shapely.contains_xy(geometry, x, y)
    np.testing.assert_array_equal(read_annotations(path, (30, 40), kind="instances"), expected)
    y, x = 2 * y[:15, :10], 4 * x[:15, :10]
    coarse = read_annotations(path, (15, 10), downsample=(2, 4))
    np.testing.assert_array_equal(coarse, shapely.contains_xy(geometry, x, y))


def test_partial_instances_are_unlabeled_outside_their_region(write_json, tmp_path):
    cell = make_feature((2, 2, 4, 4), object_type="cell")
    cell["nucleusGeometry"] = shapely.box(2, 2, 3, 3).__geo_interface__
    path = write_json([make_feature((1, 1, 6, 6)), cell])
    write_image(tmp_path / "a.tif", np.eye(8))
    expected = np.full((8, 8), -1)
    expected[1:6, 1:6] = 0
    for nuclei, stop in [(True, 3), (False, 4)]:
        expected[2:stop, 2:stop] = 1
        options = {"scribbles": True, "instances": True, "nuclei": nuclei}
        samples = read_samples(tmp_path / "a.tif", path, **options)
        np.testing.assert_array_equal(samples.labels[0], expected)


def test_points_and_lines_mark_pixels_that_contain_them(write_json):
    points = make_feature(shapely.MultiPoint([(0.9, 0.9), (3.0, 0.2)]))
    line = make_feature(shapely.LineString([(0.9, 1.9), (2.1, 1.6)]))
    ids = read_annotations(write_json([points, line]), (2, 4), kind="instances")
    assert ids.tolist() == [[1, 0, 0, 2], [3, 3, 3, 0]]


def test_classifications_give_values(write_json):
    classifications = [
        {"name": "Tumor", "color": [200, 0, 0]},
        {"names": ["Tumor", "Positive"]},
        "Stroma",
        {"name": "Ignore*"},
        {"name": "Region*"},
    ]
    path = write_json([make_feature((x, 0, x + 1, 1), c) for x, c in enumerate(classifications)])
    expected = {"Ignore*": 0, "Stroma": 1, "Tumor": 2, "Tumor: Positive": 3}
    assert read_annotation_classes(path) == expected
    assert read_annotations(path, (1, 5), kind="scribbles").tolist() == [[2, 3, 1, 0, -1]]


@pytest.mark.parametrize("parent_class", [None, "Tumor"])
def test_cells_are_objects_and_their_parent_is_not(parent_class, write_json):
    nucleus = shapely.box(1, 0, 2, 1).__geo_interface__
    parent = make_feature((0, 0, 5, 1), parent_class)
    parent["properties"]["childObjects"] = [
        make_feature((0, 0, 2, 1), None, "cell", nucleusGeometry=nucleus),
        make_feature((3, 0, 4, 1), None, "cell"),
    ]
    path = write_json(parent)
    assert read_annotations(path, (1, 5), kind="instances").tolist() == [[1, 1, 0, 2, 0]]
    nuclei = read_annotations(path, (1, 5), kind="instances", nuclei=True)
    assert nuclei.tolist() == [[0, 1, 0, 0, 0]]


def test_unclassified_rectangle_around_annotations_is_skipped(write_json):
    path = write_json([make_feature(box) for box in [(0, 0, 4, 1), (0, 0, 1, 1), (2, 0, 3, 1)]])
    assert read_annotations(path, (1, 4)).tolist() == [[1, 0, 1, 0]]


def test_planes_select_section_and_time(write_json):
    later = make_feature((1, 0, 2, 1), plane={"c": -1, "z": 1, "t": 1})
    path = write_json([make_feature((0, 0, 1, 1)), later])
    assert read_annotations(path, (2, 1, 2), time=0).tolist() == [[[1, 0]], [[0, 0]]]
    assert read_annotations(path, (2, 1, 2), time=1).tolist() == [[[0, 0]], [[0, 1]]]
    with pytest.raises(ValueError, match="no time point was selected"):
        read_annotations(path, (2, 1, 2))


def test_lazy_image_gives_lazy_labels(write_json):
    disk = shapely.Point(81_920.3, 2048.2).buffer(20)
    slide = Image(da.zeros((50_000, 100_000), chunks=25_000), spacing=0.25, unit="um")
    labels = read_annotations(write_json(make_feature(disk)), slide)
    y, x = np.mgrid[2020:2080, 81_890:81_950] + 0.5
    window = labels[2020:2080, 81_890:81_950].compute()
    np.testing.assert_array_equal(window, shapely.contains_xy(disk, x, y))
    assert (labels.spacing, labels.unit) == ((0.25, 0.25), "um")


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"pixel_size": 1}, "not GeoJSON"),
        (make_feature((50, 50, 60, 60)), "another image, crop or resolution"),
        (make_feature((0, 0, 1, 1e30)), "a coordinate is not a number within"),
    ],
)
def test_unsuitable_file_is_rejected(document, message, write_json):
    with pytest.raises(ValueError, match=rf"a\.geojson.*{message}"):
        read_annotations(write_json(document), (8, 8))
