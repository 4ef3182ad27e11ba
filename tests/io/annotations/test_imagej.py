import zipfile

import numpy as np
import pytest
from roifile import ROI_OPTIONS, ROI_SUBTYPE, ROI_TYPE, ImagejRoi, roiwrite
from skimage.measure import points_in_poly

from skexpert import Image
from skexpert.io import read_annotation_classes, read_annotations


def make_box(left, top, right, bottom, roitype=ROI_TYPE.RECT, **fields):
    return ImagejRoi(roitype=roitype, left=left, top=top, right=right, bottom=bottom, **fields)


def make_polygon(points, roitype=ROI_TYPE.POLYGON, **fields):
    roi = ImagejRoi.frompoints(points, name="")
    for name, value in {"roitype": roitype, **fields}.items():
        setattr(roi, name, value)
    return roi


def make_named_pixels(names, **fields):
    return [make_box(x, 0, x + 1, 1, name=name, **fields) for x, name in enumerate(names)]


def parse_mask_text(mask_text):
    return np.array([[character == "#" for character in row] for row in mask_text.split()])


@pytest.fixture
def write_set(tmp_path):
    def write(rois, name="RoiSet.zip"):
        roiwrite(tmp_path / name, rois, name=map(str, range(len(rois))), mode="w")
        return tmp_path / name

    return write


#: The masks are those of ImageJ 1.53t, from ImageProcessor.fill and Roi.getContainedPoints.
IMAGEJ_CASES = {
    "rectangle": (make_box(-1, 1, 3, 4), "........ ###..... ###..... ###..... ........ ........"),
    "rounded rectangle": (
        make_box(0, 0, 8, 6, rounded_rect_arc_size=5),
        ".######. ######## ######## ######## ######## .######.",
    ),
    "oval": (
        make_box(1, 0, 8, 5, ROI_TYPE.OVAL),
        "..#####. .####### .####### .####### ..#####. ........",
    ),
    "ties on edges": (
        make_polygon([[1, 3], [4, 0], [7, 3], [4, 6]]),
        "....#... ...###.. ..#####. ..#####. ...###.. ....#...",
    ),
    "thin line": (
        ImagejRoi(roitype=ROI_TYPE.LINE, x1=1, y1=2, x2=6, y2=2),
        "........ ........ .######. ........ ........ ........",
    ),
    "even width": (
        ImagejRoi(roitype=ROI_TYPE.LINE, x1=1, y1=2, x2=6, y2=2, stroke_width=2),
        "........ ........ .######. .######. ........ ........",
    ),
    "wide polyline": (
        make_polygon([[1, 1], [6, 1], [6, 4]], ROI_TYPE.POLYLINE, stroke_width=3),
        ".######. .####### .####### .....### .....### ........",
    ),
    "composite with hole": (
        make_box(
            0,
            0,
            7,
            6,
            shape_roi_size=23,
            multi_coordinates=np.float32(
                [0, 0, 0, 1, 7, 0, 1, 7, 6, 1, 0, 6, 4, 0, 1, 1, 1, 6, 1, 1, 1, 5, 4]
            ),
        ),
        "#######. #....##. #...###. #..####. #.#####. #######.",
    ),
}


@pytest.mark.parametrize("name", IMAGEJ_CASES)
def test_roi_matches_imagej_mask(name, tmp_path):
    roi, mask_text = IMAGEJ_CASES[name]
    roi.tofile(tmp_path / "a.roi")
    expected = parse_mask_text(mask_text)
    np.testing.assert_array_equal(read_annotations(tmp_path / "a.roi", expected.shape), expected)


def test_subpixel_polygon_contains_pixel_centers(write_set):
    vertices = np.random.default_rng(0).uniform(-5, 45, (12, 2)).astype(np.float32)
    centers = np.indices((30, 40))[::-1].reshape(2, -1).T + 0.5
    labels = read_annotations(write_set([make_polygon(vertices, ROI_TYPE.FREEHAND)]), (30, 40))
    np.testing.assert_array_equal(labels.ravel(), points_in_poly(centers, vertices))


def test_spline_through_square_is_nearly_circle(write_set):
    roi = make_polygon([[5, 25], [25, 5], [45, 25], [25, 45]], options=ROI_OPTIONS.SPLINE_FIT)
    area = read_annotations(write_set([roi]), (50, 50)).sum()
    assert area == pytest.approx(np.pi * 20**2, rel=0.05)


def test_points_have_own_ids_counters_and_slices(write_set):
    counters = {"counters": np.array([0, 1, 0]), "counter_positions": np.array([1, 1, 2])}
    path = write_set([make_polygon([[0, 0], [2, 0], [1, 0]], ROI_TYPE.POINT, **counters)])
    assert read_annotations(path, (2, 1, 3)).tolist() == [[[1, 0, 2]], [[0, 1, 0]]]
    ids = read_annotations(path, (2, 1, 3), kind="instances")
    assert ids.tolist() == [[[1, 0, 2]], [[0, 3, 0]]]


def test_smaller_roi_is_on_top_and_text_is_skipped(write_set):
    text = make_box(0, 0, 4, 1, subtype=ROI_SUBTYPE.TEXT, text="note")
    path = write_set([make_box(1, 0, 2, 1), make_box(0, 0, 3, 1), text])
    assert read_annotations(path, (1, 4), kind="instances").tolist() == [[2, 1, 2, 0]]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["0001-0002", "0003-0004-1", ""], {"unclassified": 1}),
        (["cell 1", "cell 2", "cell-1"], {"cell": 1}),
        (["nucleus", "Background", "nucleus-1"], {"Background": 0, "nucleus": 1}),
        (["layer 1", "layer 1-1", "layer 2"], {"layer 1": 1, "layer 2": 2}),
        (["CA3", "CA1"], {"CA1": 1, "CA3": 2}),
        (["class 4", "class 2"], {"class 2": 2, "class 4": 4}),
        (["Gland", "gland"], {"Gland": 1, "gland": 1}),
        (["background", "0001-0002"], {"background": 0, "unclassified": 1}),
    ],
)
def test_classes_come_from_names(names, expected, write_set):
    path = write_set(make_named_pixels(names))
    assert read_annotation_classes(path) == expected
    assert set(read_annotations(path, (1, len(names))).ravel()) == set(expected.values())


def test_classes_are_consistent_across_files(write_set):
    first = write_set(make_named_pixels(["stroma"]), "a.zip")
    second = write_set(make_named_pixels(["stroma", "gland"]), "b.zip")
    classes = read_annotation_classes([first, second])
    assert read_annotations(first, (1, 3), classes=classes).tolist() == [[2, 0, 0]]
    assert read_annotations(second, (1, 3), classes=classes).tolist() == [[2, 1, 0]]
    with pytest.raises(ValueError, match=r"b\.zip.*the class 'gland'"):
        read_annotations(second, (1, 3), classes={"stroma": 1})


def test_groups_are_label_values(write_set):
    path = write_set([make_box(0, 0, 1, 1, group=300), make_box(1, 0, 2, 1, group=2, name="x")])
    assert read_annotations(path, (1, 3)).tolist() == [[300, 2, 0]]


@pytest.mark.parametrize(("unlabeled", "expected"), [(-1, [1, 0, -1]), (0, [2, 1, 0])])
def test_scribbles_leave_outside_unlabeled(unlabeled, expected, write_set):
    path = write_set(make_named_pixels(["axon", "background"]))
    labels = read_annotations(path, (1, 3), kind="scribbles", unlabeled=unlabeled)
    assert labels.tolist() == [expected]


def test_roi_without_class_among_classes_is_unlabeled(write_set):
    path = write_set(make_named_pixels(["axon", "0001-0002"]))
    with pytest.warns(UserWarning, match="1 of 2 annotations.*no class"):
        assert read_annotations(path, (1, 3)).tolist() == [[1, -1, 0]]


@pytest.mark.parametrize(
    "fields",
    [{"position": 2}, {"z_position": 2}, {"t_position": 2}, {"name": "0002-0000-0000"}],
    ids=str,
)
def test_position_selects_section_or_time_point(fields, write_set):
    path = write_set([make_box(0, 0, 1, 1, **fields)])
    assert read_annotations(path, (3, 1, 1)).ravel().tolist() == [0, 1, 0]
    assert [read_annotations(path, (1, 1), time=time).item() for time in range(3)] == [0, 1, 0]
    sparse = read_annotations(path, (3, 1, 2), skip_empty_sections=True)
    assert sparse.ravel().tolist() == [-1, -1, 1, 0, -1, -1]
    with pytest.raises(ValueError, match="the image has 1 section"):
        read_annotations(path, (1, 1))


@pytest.mark.parametrize("fields", [{"position": 12}, {"z_position": 3, "t_position": 2}], ids=str)
def test_hyperstack_position_counts_channels(fields, write_set):
    path = write_set([make_box(0, 0, 1, 1, **fields)])
    image = Image(np.zeros((3, 1, 1, 2)), channel_axis=-1)
    assert read_annotations(path, image, time=0).ravel().tolist() == [0, 0, 0]
    assert read_annotations(path, image, time=1).ravel().tolist() == [0, 0, 1]


def test_roi_without_position_covers_all_sections_but_is_no_scribble(write_set):
    path = write_set([make_box(0, 0, 1, 1)])
    assert read_annotations(path, (2, 1, 2)).tolist() == [[[1, 0]], [[1, 0]]]
    with pytest.raises(ValueError, match="no slice position"):
        read_annotations(path, (2, 1, 2), kind="scribbles")


def test_numbered_name_links_sections(write_set):
    rois = make_named_pixels(["cell 1", "cell 2"], position=1)
    rois += make_named_pixels(["cell 2", "cell 3"], position=2)
    ids = read_annotations(write_set(rois), (2, 1, 2), kind="instances")
    assert ids.tolist() == [[[1, 2]], [[2, 3]]]


def test_unreadable_file_is_named_in_error(tmp_path):
    (tmp_path / "a.roi").write_bytes(b"x" * 100)
    with zipfile.ZipFile(tmp_path / "b.zip", "w") as archive:
        archive.writestr("notes.txt", "")
    with pytest.raises(ValueError, match=r"a\.roi: not an ImageJ ROI"):
        read_annotations(tmp_path / "a.roi", (2, 2))
    with pytest.raises(ValueError, match=r"b\.zip: it is a ZIP archive without \.roi files"):
        read_annotations(tmp_path / "b.zip", (2, 2))


def test_roi_without_name_has_that_of_its_entry(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("set/axon.roi", make_box(0, 0, 1, 1).tobytes())
        archive.writestr("__MACOSX/set/._axon.roi", b"attributes")
    assert read_annotation_classes(tmp_path / "a.zip") == {"axon": 1}
