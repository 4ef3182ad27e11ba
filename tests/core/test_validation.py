import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.example_estimators import Blur

from skexpert import Image
from skexpert._core.validation import (
    check_images,
    check_images_and_labels,
    convert_to_input_container,
    find_classes,
    find_label_values,
)

GRAY, COLOR, VOLUME = np.zeros((4, 5)), np.zeros((4, 5, 3)), np.zeros((2, 4, 5))


def test_first_axis_indexes_samples():
    assert [image.shape for image in check_images(VOLUME)] == [(4, 5)] * 2
    assert [image.data for image in check_images([VOLUME])] == [VOLUME]
    ragged = np.fromiter([GRAY, GRAY[1:]], object)
    assert [image.shape for image in check_images(ragged)] == [(4, 5), (3, 5)]


def test_label_shape_determines_channel_axis():
    assert check_images_and_labels([COLOR], [GRAY])[0][0].channel_axis == -1
    assert check_images_and_labels([COLOR], [COLOR])[0][0].channel_axis is None


def test_spacing_parameter_applies_to_uncalibrated_images():
    images = check_images([GRAY, Image(GRAY), Image(GRAY, (2.00001, 1))], spacing=(2, 1))
    assert [image.spacing for image in images] == [(2, 1), (2, 1), (2.00001, 1)]


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (GRAY, {}, r"single array of shape \(4, 5\).*pass \[image\]"),
        (GRAY.tolist(), {}, r"pass \[image\]"),
        (Image(VOLUME), {}, r"single Image.*pass \[image\]"),
        (COLOR, {"channel_axis": -1}, r"pass \[image\]"),
        (VOLUME, {"fitted_layout": (3, 1)}, r"pass \[image\]"),
        (VOLUME, {"spacing": (4, 1, 1)}, r"describes a volume.*pass \[image\]"),
        ("stack.tif", {}, "list or dense array of images, got str"),
        (iter([GRAY]), {}, "list or dense array"),
        ([], {}, "no samples"),
        ([GRAY, GRAY[:0]], {}, r"X\[1\] is empty"),
        ([GRAY, GRAY + 1j], {}, r"X\[1\] has dtype complex"),
        ([GRAY, GRAY + np.nan], {}, r"X\[1\] contains NaN"),
        ([GRAY - np.inf], {}, r"X\[0\] contains infinity"),
        ([GRAY + 1e300], {}, "too large for float32"),
        ([np.ma.masked_equal(GRAY, 0)], {}, "masked pixels"),
        ([Image(np.ma.masked_equal(GRAY, 0))], {}, "masked pixels"),
        ([GRAY, VOLUME], {}, r"X\[1\] has 3 spatial axes .* but X\[0\] has 2"),
        ([COLOR, VOLUME], {"channel_axis": -1}, r"X\[1\] has 5 channel.* but X\[0\] has 3"),
        (
            [COLOR],
            {"channel_axis": -1, "fitted_layout": (2, 4)},
            "3 channel.* but the model was fitted with 4",
        ),
        ([COLOR[None]], {}, "set channel_axis=-1"),
        ([Image(COLOR)], {"channel_axis": -1}, r"channel_axis=-1 contradicts X\[0\]"),
        ([Image(GRAY, 2)], {"spacing": 3}, r"spacing=3 contradicts X\[0\]"),
    ],
)
def test_check_images_rejects_invalid_input(X, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        check_images(X, **options)


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        ([GRAY], None, "requires y to be passed"),
        (COLOR, GRAY, r"pass \[image\] and \[labels\]"),
        ([VOLUME], VOLUME, r"1 sample\(s\), but y holds 2.*pass \[image\] and \[labels\]"),
        ([GRAY, GRAY], [GRAY, GRAY.T], r"y\[1\] has shape \(5, 4\)"),
        ([Image(COLOR, channel_axis=-1)], [COLOR], r"y\[0\].*spatial shape \(4, 5\)"),
        ([GRAY], [GRAY + 0.5], r"y\[0\] holds fractions"),
        ([GRAY], [GRAY + np.nan], r"y\[0\] contains NaN"),
    ],
)
def test_check_images_and_labels_rejects_invalid_labels(X, y, message):
    with pytest.raises(ValueError, match=message):
        check_images_and_labels(X, y)


@pytest.mark.parametrize("dtype", [bool, "u1", ">i4", "f4"])
def test_find_label_values_matches_numpy_unique(dtype):
    labels = np.random.default_rng(0).integers(9, size=(3, 6, 7)).astype(dtype)
    for view in (labels, labels.T, labels[::-1, ::2], labels[:1, :1, :1]):
        assert_array_equal(find_label_values(view), np.unique(view))
        assert find_label_values(view).dtype.isnative


def test_find_classes_covers_all_samples():
    labels = [np.array([[0, 255]], "u1"), np.array([[7, 0]], "u1")]
    assert_array_equal(find_classes(labels, -1), np.array([0, 7, 255], "u1"), strict=True)
    assert_array_equal(find_classes(labels, 0), [7, 255])
    with pytest.raises(ValueError, match=r"only one class, 255, in y\[0\] besides unlabeled=0"):
        find_classes(labels[:1], 0)
    with pytest.raises(ValueError, match=r"no labels: every pixel of y\[0\] to y\[1\]"):
        find_classes([GRAY, GRAY], 0)


def test_results_match_input_container():
    assert convert_to_input_container(VOLUME, [COLOR, COLOR]).shape == (2, 4, 5, 3)
    assert convert_to_input_container(VOLUME[:1], [GRAY]).shape == (1, 4, 5)
    plain, image = convert_to_input_container([GRAY, Image(GRAY, 2, "nm")], [COLOR, COLOR], -1)
    assert plain is COLOR
    assert (image.spacing, image.unit, image.channel_axis) == ((2, 2), "nm", -1)


@pytest.mark.parametrize(
    ("dims", "X", "message"),
    [((3,), VOLUME, r"needs 3-D samples.*pass \[image\]"), ((2,), [VOLUME], "needs 2-D samples")],
)
def test_estimator_rejects_unsupported_spatial_dims(dims, X, message):
    limited = type("Limited", (Blur,), {"_spatial_dims": dims})
    with pytest.raises(ValueError, match=message):
        limited().fit(X)
