import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from skexpert import transformations as t


def make_patch(*shape):
    return np.random.default_rng(0).random(shape)


def convert_to_set(copies):
    return {copy.round(9).tobytes() for copy in copies}


@pytest.mark.parametrize("length", [6, 7])
def test_rot90_and_reflections_are_exact(length):
    x = make_patch(length, length)
    expected = [np.rot90(image, k) for image in (x, x[:, ::-1]) for k in range(4)]
    assert convert_to_set((t.Rotations(4) * t.Reflections()).apply([x])[0]) == convert_to_set(
        expected
    )


def test_rotations_match_scipy():
    x = make_patch(9, 9)
    for k, copy in enumerate(t.Rotations(12).apply([x])[0]):
        assert_allclose(
            copy, ndimage.rotate(x, 30 * k, reshape=False, order=1, mode="nearest"), atol=1e-8
        )


def test_rotations_span_max_angle():
    x = make_patch(7, 7)
    expected = [np.rot90(x, k) for k in (-1, 0, 1)]
    assert convert_to_set(t.Rotations(3, max_angle=90).apply([x])[0]) == convert_to_set(expected)


def test_rotations_of_isotropic_volume_form_cube_group():
    x = make_patch(4, 4, 4)
    copies = t.Rotations(4).apply([x])[0]
    assert len(convert_to_set(copies)) == 24
    for axes in [(0, 1), (0, 2), (1, 2)]:
        assert convert_to_set(t.Rotations(4).apply([np.rot90(x, axes=axes)])[0]) == convert_to_set(
            copies
        )
    assert convert_to_set([x[::-1]]).isdisjoint(convert_to_set(copies))


@pytest.mark.parametrize(("spacing", "axes"), [((10, 1, 1), (1, 2)), ((1, 1.1, 8), (0, 1))])
def test_rotations_of_anisotropic_volume_stay_in_section_plane(spacing, axes):
    x = make_patch(5, 5, 5)
    expected = [np.rot90(x, k, axes) for k in range(4)]
    assert convert_to_set(t.Rotations(4).apply([x], spacing=spacing)[0]) == convert_to_set(expected)


def test_rotations_respect_anisotropic_spacing():
    rows, columns = np.mgrid[-5:6, -10:11]
    disk = np.exp(-((2 * rows) ** 2 + columns**2) / 20)
    assert_allclose(t.Rotations(4).apply([disk], spacing=(2, 1))[0, 1], disk, atol=0.05)


def test_shifts_match_scipy_per_channel():
    x = make_patch(5, 6, 2)
    shifts = [(a, b, 0) for a in (-1, 0, 1) for b in (-1, 0, 1)]
    expected = [ndimage.shift(x, shift, order=0, mode="nearest") for shift in shifts]
    assert convert_to_set(t.Shifts(1).apply([x], channel_axis=-1)[0]) == convert_to_set(expected)


def test_scales_magnify_about_center():
    ramp = np.tile(np.arange(-3.0, 4), (7, 1))
    assert_allclose(t.Scales([2]).apply([ramp])[0], [ramp, ramp / 2])


def test_deformations_have_requested_magnitude():
    coordinates = np.moveaxis(np.indices((64, 64)), 0, -1)
    displacements = t.Deformations(3, 1.5).apply([coordinates], channel_axis=-1)[0] - coordinates
    assert_allclose(
        np.sqrt((displacements**2).sum(axis=-1).mean(axis=(1, 2))), [0, 1.5, 1.5, 1.5], atol=0.1
    )


def test_illumination_removes_gain_and_handles_zero_image():
    x = make_patch(8, 8)
    copies = t.Illumination([2, 4]).apply([x, 7 * x, 0 * x])
    assert_allclose(copies[0, 1], x / ndimage.gaussian_filter(x, 4))
    assert_allclose(copies[1], copies[0])
    assert_array_equal(copies[2], 0)


def test_composition_is_independent_of_operand_order():
    x = make_patch(5, 5)
    custom, reflections = t.Custom([np.square]), t.Reflections()
    expected = convert_to_set([x, x**2, x[:, ::-1], x[:, ::-1] ** 2])
    assert convert_to_set((custom * reflections).apply([x])[0]) == expected
    assert convert_to_set((reflections * None * custom).apply([x])[0]) == expected


def test_composition_preserves_rot90_invariance():
    x, product = make_patch(6, 6), t.Rotations(4) * t.Deformations(2, 1)
    assert convert_to_set(product.apply([x])[0]) == convert_to_set(product.apply([np.rot90(x)])[0])


@pytest.mark.parametrize(
    ("transformation", "message"),
    [
        (t.Rotations(0), "'n' parameter"),
        (t.Scales([1, -1]), "factors must be one or more positive"),
        (t.Illumination([]), "sigmas must be"),
        (t.Reflections([2]), "not axes of a 2-D"),
        (t.Custom(np.fliplr), "list of callables"),
        (t.Custom([np.ravel]), r"functions\[0\] returned shape \(25,\)"),
        (t.Custom([lambda x: x * np.nan]), "returned NaN"),
    ],
)
def test_invalid_parameters_raise_descriptive_error(transformation, message):
    with pytest.raises(ValueError, match=message):
        transformation.apply([make_patch(5, 5)])
