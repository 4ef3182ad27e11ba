import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from skexpert.segmentation._unet._shading import apply_shading


def shade_copy(patches, strength):
    result = patches.copy()
    apply_shading(result, strength, np.random.default_rng(0))
    return result


def make_patches():
    return np.random.default_rng(1).standard_normal((600, 24, 24, 2), np.float32)


def test_zero_strength_changes_nothing():
    assert_array_equal(shade_copy(make_patches(), 0), make_patches())


def test_field_is_smooth_periodic_and_common_to_channels():
    fields = shade_copy(np.zeros_like(make_patches()), 1)
    assert_array_equal(fields[..., 0], fields[..., 1])
    assert np.mean(~fields.any(axis=(1, 2, 3))) == pytest.approx(1 / 3, abs=0.06)
    for axis in (1, 2):
        steps = np.abs(fields - np.roll(fields, 1, axis)).max(axis=(1, 2, 3))
        assert (steps <= np.ptp(fields, axis=(1, 2, 3)) / 8 + 1e-6).all()


def test_contrast_is_scaled_about_each_channel_mean():
    patches = make_patches() + np.float32([5, -3])
    shaded = shade_copy(patches, 1) - shade_copy(np.zeros_like(patches), 1)
    means = patches.mean(axis=(1, 2), keepdims=True)
    gains = shaded.std(axis=(1, 2), keepdims=True) / patches.std(axis=(1, 2), keepdims=True)
    assert_allclose(shaded, means + gains[..., :1] * (patches - means), atol=1e-3)
    assert np.log(gains).std() == pytest.approx(0.25, abs=0.03)
