import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from support.chunked_arrays import ReadCountingArray

from skexpert import Image
from skexpert._core.lazy.resampling import (
    compute_median_spacing,
    resample_to_spacing,
    resize_array,
    resize_labels,
)


def make_noise(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


@pytest.mark.parametrize("shape", [(20, 25), (13, 31), (97, 61), (80, 100), (40, 51)])
def test_resize_array_matches_opencv_at_any_tile_size(shape):
    values = make_noise(40, 50)
    expected = cv2.resize(
        values, shape[::-1], None, 0, 0, cv2.INTER_AREA if shape[0] < 40 else cv2.INTER_LINEAR
    )
    actual = np.asarray(resize_array(values[..., None], shape))
    assert_allclose(actual[..., 0], expected, atol=1e-5)
    with config_context(working_memory=0.02):
        assert_array_equal(resize_array(values[..., None], shape), actual)
    assert_allclose(
        np.flip(np.asarray(resize_array(np.flip(values)[..., None], shape))), actual, atol=1e-6
    )


def test_resize_array_preserves_constants_exactly():
    assert_array_equal(resize_array(np.full((9, 11, 1), 0.1), (7, 30)), np.full((7, 30, 1), 0.1))


def test_resampling_converts_units_and_preserves_world_coordinates():
    affine = np.array([[0, 0.5, 7], [0.25, 0, -3], [0, 0, 1]])
    x = np.indices((40, 30))[1] * 0.5 + 7
    result = resample_to_spacing(Image(x, (0.25, 0.5), "um", affine=affine), (500.0, 250.0), "nm")
    assert (result.shape, result.spacing, result.unit) == ((20, 60), (500, 250), "nm")
    assert_allclose((result.affine @ [3, 17, 1])[0], 1000 * result[3, 17])


@pytest.mark.parametrize(
    ("image_spacing", "model_spacing", "shape"),
    [
        ((50, 4.1, 3.9), (50, 4, 4), (6, 20, 20)),
        ((30, 8, 8), (50, 4, 4), (6, 40, 40)),  # thick sections are not interpolated
        ((12, 4, 4), (4, 4, 4), (18, 20, 20)),
        ((4, 4, 4), (12, 4, 4), (2, 20, 20)),
        (None, (12, 4, 4), (6, 20, 20)),
        ((12, 4, 4), None, (6, 20, 20)),
    ],
)
def test_resampling_selects_axes_by_spacing(image_spacing, model_spacing, shape):
    assert (
        resample_to_spacing(Image(make_noise(6, 20, 20), image_spacing), model_spacing, None).shape
        == shape
    )


def test_resampling_rejects_wrong_unit_and_warns_of_missing_unit():
    with pytest.raises(ValueError, match=r"4 x 4 um, and the model's 4 x 4 nm"):
        resample_to_spacing(Image(make_noise(8, 8), 4, "um"), (4.0, 4.0), "nm")
    with pytest.warns(UserWarning, match="without a unit.*not resampled"):
        assert resample_to_spacing(Image(make_noise(8, 8), 0.004), (4.0, 4.0), "nm").shape == (8, 8)


@pytest.mark.parametrize(
    ("image_spacing", "model_spacing", "cause"),
    [
        ((1000, 5, 5), (5, 5, 5), "over 20 times apart"),
        ((5, 5, 5), (1000, 5, 5), "over 20 times apart"),
        ((50, 50, 50), (5, 5, 5), "1000 times as many pixels"),
    ],
)
def test_resampling_rejects_implausible_spacing(image_spacing, model_spacing, cause):
    with pytest.raises(ValueError, match=cause):
        resample_to_spacing(Image(make_noise(6, 20, 20), image_spacing), model_spacing, None)


def test_median_spacing_converts_to_one_unit():
    sizes = [(None, None), (2, "nm"), (0.004, "micron"), (9, "nm")]
    assert compute_median_spacing([Image(make_noise(3, 3), *size) for size in sizes]) == (
        (4, 4),
        "nm",
    )


@pytest.mark.parametrize("shape", [(10, 10), (17, 23), (29, 8), (60, 90)])
def test_resize_labels_preserves_thin_scribbles(shape):
    for row in range(30):
        labels = np.zeros((30, 30), np.uint8)
        labels[row, row] = 7
        result = resize_labels(labels, shape, 0)
        (y, *_), (x, *_) = np.nonzero(result == 7)
        assert_allclose((np.array([y, x]) + 0.5) * 30 / shape, row + 0.5, atol=30 / min(shape))
    assert_array_equal(
        resize_labels(ReadCountingArray(labels, (7, 7)), shape, 0), result, strict=True
    )


def test_resize_labels_uses_nearest_neighbor():
    labels = np.arange(36).reshape(6, 6)
    assert_array_equal(resize_labels(labels, (2, 12), -1), labels[1::3].repeat(2, axis=1))
