import numpy as np
import pytest
import torch

from skexpert import transformations as t
from skexpert.networks import TIPooling


def compute_augmented_views(x, transformations=None, **params):
    torch.manual_seed(0)
    return TIPooling(torch.nn.Identity(), transformations, **params).views(x)


def make_coordinate_images(*shape):
    """Return 400 copies of an image whose channels are each pixel's coordinates."""
    return torch.from_numpy(np.indices(shape, float)).expand(400, -1, *shape)


@pytest.mark.parametrize("shape", [(20,), (20, 40), (20, 20, 20)])
def test_elastic_displacement_is_smooth_and_proportional(shape):
    x = make_coordinate_images(*shape)
    interior = (..., *[slice(4, -4)] * len(shape))
    displacement, doubled = (
        (compute_augmented_views(x, elastic=k)[:, 0] - x)[interior] for k in (1, 2)
    )
    torch.testing.assert_close(doubled, 2 * displacement)
    # A control point moves by 1.5% of the length, and a pixel between control points by less.
    for axis, length in enumerate(shape):
        assert 0.007 * length < displacement[:, axis].std() < 0.015 * length
    assert displacement.diff().std() < 0.6 * displacement.std()


def test_elastic_deformation_stays_in_section_plane():
    x = make_coordinate_images(3, 12, 12)
    deformed = compute_augmented_views(x, elastic=3, spacing=(10, 1, 1))[:, 0]
    torch.testing.assert_close(deformed[:, 0], x[:, 0])
    assert not torch.allclose(deformed[:, 1], x[:, 1])


def test_views_share_one_augmentation():
    x = torch.rand(3, 2, 9, 9, dtype=torch.float64)
    copies = compute_augmented_views(x, t.Rotations(4), jitter=1, elastic=2, gamma=1)
    torch.testing.assert_close(copies[:, 2], copies[:, 0].rot90(2, (2, 3)))


def test_gamma_applies_one_exponent_within_channel_range():
    ramp = torch.linspace(0, 1, 11, dtype=torch.float64)
    x = torch.stack([ramp, 50 * ramp - 7, 3 + 0 * ramp]).expand(500, -1, -1)
    corrected = compute_augmented_views(x, gamma=1)[:, 0]
    exponents = corrected[:, 0, 5:6].log() / np.log(0.5)
    expected = torch.stack(
        [ramp**exponents, 50 * ramp**exponents - 7, 3 + 0 * ramp**exponents], dim=1
    )
    torch.testing.assert_close(corrected, expected)
    assert exponents.log().std() == pytest.approx(0.4, rel=0.1)


def test_augmentation_has_finite_gradients_and_is_off_in_evaluation():
    x = torch.rand(20, 1, 6, 6).round().requires_grad_()
    pooling = TIPooling(torch.nn.Identity(), None, elastic=1, gamma=2)
    pooling(x).sum().backward()
    assert x.grad.isfinite().all()
    torch.testing.assert_close(pooling.eval()(x), x.flatten(1))
