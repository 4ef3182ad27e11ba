import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import ndimage
from skimage.measure import regionprops_table
from sklearn import config_context
from support.chunked_arrays import ReadCountingArray

from skexpert import Image
from skexpert.objects import measure_objects

COMMON_PROPERTIES = [
    "label",
    "centroid",
    "bbox",
    "num_pixels",
    "area",
    "equivalent_diameter_area",
    "extent",
    "axis_major_length",
    "axis_minor_length",
    "intensity_mean",
    "intensity_std",
    "intensity_min",
    "intensity_max",
]


def make_scene(shape):
    """Return irregular objects, which touch, have holes and have several parts, and an image."""
    rng = np.random.default_rng(0)
    first, second = (ndimage.gaussian_filter(rng.normal(size=shape), s) > 0 for s in (1, 2))
    components, count = ndimage.label(first & second)
    others = ndimage.label(first & ~second)[0]
    labels = np.where(others, count + 1 + others % 9, components)
    return labels, rng.integers(1, 60000, (*shape, 2)).astype(np.uint16)


@pytest.mark.parametrize(
    ("shape", "spacing", "properties"),
    [
        ((70, 90), (0.5, 0.5), ["eccentricity", "perimeter", "perimeter_crofton"]),
        ((70, 90), (2, 0.25), ["eccentricity"]),
        ((14, 30, 26), (3, 0.5, 1), []),
    ],
)
def test_measurements_equal_regionprops(shape, spacing, properties):
    labels, image = make_scene(shape)
    table = measure_objects(labels, image, spacing=spacing)
    expected = regionprops_table(labels, image, COMMON_PROPERTIES + properties, spacing=spacing)
    assert len(table) > 15
    for name, column in expected.items():
        np.testing.assert_allclose(table[name], column, rtol=1e-9, atol=1e-6, err_msg=name)
    border_ids = np.concatenate([np.take(labels, [0, -1], a).ravel() for a in range(len(shape))])
    assert table["touches_border"].tolist() == table["label"].isin(border_ids).tolist()


def test_orientation_equals_regionprops():
    labels, _ = make_scene((70, 90))
    table = measure_objects(labels, spacing=(2, 1))
    expected = regionprops_table(labels, properties=["orientation"], spacing=(2, 1))["orientation"]
    differences = (table["orientation"] - expected)[table["eccentricity"] > 0.01]
    np.testing.assert_allclose(np.sin(differences), 0, atol=1e-9)


@pytest.mark.parametrize("spacing", [(1, 1), (2, 0.5), (1, 1, 1), (3, 1, 1)])
def test_boundary_of_ball_is_in_physical_units(spacing):
    radius = 24
    axes = np.ix_(*(np.arange(-27, 27, step) + 0.3 for step in spacing))
    ball = sum(axis**2 for axis in axes) <= radius**2
    row = measure_objects(ball, spacing=spacing).iloc[0]
    if len(spacing) == 2:
        assert row["perimeter_crofton"] == pytest.approx(2 * np.pi * radius, rel=0.02)
    else:
        assert row["surface_area"] == pytest.approx(4 * np.pi * radius**2, rel=0.02)


def test_perimeter_of_rectangle_uses_both_spacings():
    table = measure_objects(np.ones((5, 11), np.uint32), spacing=(2, 0.5))
    assert table["perimeter"].tolist() == [2 * (4 * 2 + 10 * 0.5)]


@pytest.mark.parametrize("shape", [(70, 90), (14, 30, 26)])
@pytest.mark.parametrize("lazy_arguments", [(), (0,), (1,), (0, 1)])
def test_blocks_give_identical_table(shape, lazy_arguments):
    arrays = make_scene(shape)
    expected = measure_objects(*arrays, spacing=0.3)
    arrays = [da.from_array(a, 12) if i in lazy_arguments else a for i, a in enumerate(arrays)]
    with config_context(working_memory=0.1):
        table = measure_objects(*arrays, spacing=0.3, n_jobs=2)
    pd.testing.assert_frame_equal(table, expected, check_exact=True)


def test_image_is_not_read_without_objects():
    labels = np.zeros((128, 128), np.uint32)
    labels[3:9, 4:8] = 5
    image = ReadCountingArray(np.full(labels.shape, 2.5), (32, 32))
    with config_context(working_memory=0.15):
        assert measure_objects(labels, image)["intensity_mean"].tolist() == [2.5]
    assert list(image.reads) == [(0, 0)]


@pytest.mark.parametrize("shape", [(20, 30), (6, 10, 12)])
def test_empty_table_has_usual_columns(shape):
    labels, image = make_scene(shape)
    options = {"extra_properties": ["euler_number", "intensity_median"]}
    empty = measure_objects(0 * labels, image, **options)
    pd.testing.assert_frame_equal(empty, measure_objects(labels, image, **options).iloc[:0])


@pytest.mark.parametrize(
    ("dtype", "ids"),
    [
        (np.int8, [3, 127]),
        (">u2", [3, 60000]),
        (np.float32, [3, 1000]),
        (np.int64, [2**53 + 1, 2**53 + 2]),
        (np.uint64, [7, 2**64 - 1]),
    ],
)
def test_sparse_and_large_ids_are_kept(dtype, ids):
    labels = np.array([[ids[1], 0, ids[0], ids[0]]] * 2, dtype).T
    table = measure_objects(labels, extra_properties="area_convex")
    assert table["label"].tolist() == ids
    assert table["area"].tolist() == table["area_convex"].tolist() == [4, 2]


@pytest.mark.parametrize("dtype", [bool, np.int8, ">i2", np.uint32, np.float16, np.float64])
def test_intensity_dtypes_give_same_statistics(dtype):
    table = measure_objects([[1, 1, 1, 1, 2]], np.array([[1, 0, 1, 0, 1]], dtype))
    assert table.filter(like="intensity").to_numpy().tolist() == [[0.5, 0.5, 0, 1], [1, 0, 1, 1]]


def test_intensity_std_is_accurate_at_large_offset():
    table = measure_objects([[1, 1, 2]], 1e12 + np.array([[0, 1, 0]]))
    assert table["intensity_std"].tolist() == [0.5, 0]


def test_nan_affects_only_its_object():
    table = measure_objects([[1, 1, 0, 2]], [[1, np.nan, np.nan, 4]]).filter(like="intensity")
    assert table.iloc[0].isna().all()
    assert table.iloc[1].tolist() == [4, 0, 4, 4]


def test_image_supplies_channel_names_and_calibration():
    labels, pixels = make_scene((20, 30))
    image = Image(pixels, 500, "nm", -1, channel_names=["DAPI", "GFP-2"])
    plain = measure_objects(labels, pixels, extra_properties=["intensity_median"])
    table = measure_objects(labels, image, extra_properties=["intensity_median"])
    converted = measure_objects(Image(labels, 0.0005, "mm"), image, unit="um")
    assert [t.attrs["unit"] for t in (plain, table, converted)] == ["pixel", "nm", "um"]
    assert table["intensity_mean-GFP-2"].tolist() == plain["intensity_mean-1"].tolist()
    assert table["intensity_median-DAPI"].tolist() == plain["intensity_median-0"].tolist()
    np.testing.assert_allclose(table["area"], 500**2 * plain["area"])
    np.testing.assert_allclose(converted["centroid-1"], 0.5 * plain["centroid-1"])


def test_extra_properties_equal_regionprops_across_blocks():
    def intensity_sum(mask, values):
        return float(values[mask].sum())

    labels, image = make_scene((40, 50))
    names = ["solidity", "centroid_weighted"]
    expected = regionprops_table(
        labels, image[..., 0], names, extra_properties=[intensity_sum], spacing=(2, 1)
    )
    with config_context(working_memory=0.05):
        table = measure_objects(
            da.from_array(labels, 16),
            image[..., 0],
            spacing=(2, 1),
            extra_properties=[*names, intensity_sum],
        )
    for name, column in expected.items():
        np.testing.assert_allclose(table[name], column, err_msg=name)


IDS = np.array([[1, 0, 2, 2]])


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([IDS > 0], {}, "binary mask"),
        ([da.from_array(255 * (IDS > 0))], {}, "binary mask"),
        ([np.array([[1, 0, 1, 0, 1]])], {}, "binary mask"),
        ([IDS - 1], {}, "holds the value -1"),
        ([IDS / 4], {}, "fractions"),
        ([[IDS, IDS]], {}, "list of 2 sample"),
        ([IDS[0]], {}, "2 or 3 spatial axes"),
        ([IDS[:0]], {}, "is empty"),
        ([Image(IDS[..., None], channel_axis=-1)], {}, "one id per pixel"),
        ([IDS, IDS.T], {}, "must match"),
        ([Image(IDS, 1, "um"), Image(IDS, 1, "nm")], {}, "Correct one"),
        ([Image(IDS, 1)], {"spacing": 2}, "contradicts"),
        ([IDS], {"unit": "um"}, "set spacing"),
        ([IDS], {"unit": "s", "spacing": 1}, "unit of length"),
        ([IDS], {"extra_properties": ["roundness"]}, "roundness"),
        ([IDS], {"extra_properties": ["intensity_median"]}, "intensity_median"),
        ([IDS], {"extra_properties": ["coords"]}, "must be numbers"),
    ],
)
def test_invalid_input_is_rejected(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        measure_objects(*arguments, **options)


def test_two_class_prediction_is_rejected():
    prediction = 1 + np.kron(np.indices((4, 4)).sum(axis=0) % 4 == 0, np.ones((6, 6), int))
    with pytest.raises(ValueError, match="map of classes"):
        measure_objects(prediction)


def test_older_name_of_weighted_centroid_has_image_coordinates():
    ids = np.pad(np.ones((3, 5), np.uint32), (20, 7))
    table = measure_objects(ids, 1.0 * ids, extra_properties=["weighted_centroid"])
    assert table.filter(like="weighted_centroid").to_numpy().tolist() == [[21, 22]]
