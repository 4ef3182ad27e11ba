import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from skexpert import transformations as t
from skexpert.networks import TIPooling
from skexpert.networks._optimizer import orthogonalize_matrix

pytestmark = pytest.mark.filterwarnings("ignore:Lazy modules")


def make_images(*shape):
    return torch.from_numpy(np.random.default_rng(0).random((3, 2, *shape)) + 0.1)


def make_backbone():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(6), torch.nn.Tanh()).double()


@pytest.mark.parametrize(
    ("transformations", "shape", "spacing"),
    [
        (t.Rotations(6) * t.Reflections(), (8, 8), None),
        (t.Shifts(1) * t.Scales([0.7]), (7, 10), None),
        (t.Deformations(2, 1.0) * t.Illumination([1, 2]), (9, 6), None),
        (t.Custom([np.sqrt]), (5, 4), None),
        (t.Reflections() * t.Shifts(2), (11,), None),
        (t.Rotations(4), (5, 5, 5), None),
        (t.Rotations(5), (3, 7, 7), (4, 1, 1)),
    ],
)
def test_views_match_transformation_apply(transformations, shape, spacing):
    x = make_images(*shape)
    expected = transformations.apply(x.movedim(1, -1).numpy(), channel_axis=-1, spacing=spacing)
    pooling = TIPooling(make_backbone(), transformations, spacing=spacing)
    assert_allclose(pooling.views(x).movedim(2, -1), expected, atol=1e-7)
    copies = torch.from_numpy(expected).movedim(-1, 2).unbind(1)
    reference = torch.stack([pooling.backbone(copy) for copy in copies]).amax(0)
    torch.testing.assert_close(pooling(x), reference)


@pytest.mark.parametrize("shape", [(1, 1), (6, 6), (7, 7), (5, 8), (9, 3), (2, 6, 7)])
@pytest.mark.parametrize("pooled_angles", [None, 3, 4])
def test_pooling_is_invariant_to_rot90_and_reflection(shape, pooled_angles):
    transformations = t.Rotations(12) * t.Reflections() * t.Scales([1.2])
    pooling = TIPooling(make_backbone(), transformations, pooled_angles=pooled_angles).eval()
    x = make_images(*shape)
    for transformed in (x.rot90(1, (-2, -1)), x.rot90(2, (-2, -1)), x.flip(-1)):
        torch.testing.assert_close(pooling(transformed), pooling(x))


def test_angle_groups_are_evenly_spaced():
    pooling, x = (
        TIPooling(make_backbone(), t.Rotations(12), pooled_angles=4).eval(),
        make_images(7, 7),
    )
    maxima = torch.stack([pooling.branches(x)[:, i::3].amax(1) for i in range(3)])
    torch.testing.assert_close(pooling(x), maxima.mean(0))
    training_outputs = torch.stack([pooling.train()(x) for _ in range(30)])
    matches = (training_outputs[:, None] - maxima).abs().amax(-1) < 1e-9
    assert matches.any(dim=1).all()
    assert matches.any(dim=0).all()


def test_gradient_matches_finite_differences():
    pooling = TIPooling(make_backbone(), t.Rotations(3))
    assert torch.autograd.gradcheck(pooling, make_images(3, 3).requires_grad_())


def test_crop_selects_view_center():
    x = make_images(9, 9)
    uncropped = TIPooling(make_backbone(), t.Rotations(8)).views(x)
    cropped = TIPooling(make_backbone(), t.Rotations(8), crop=5).views(x)
    torch.testing.assert_close(cropped, uncropped[..., 2:7, 2:7])


def test_jitter_acts_in_training_only_and_within_sections():
    x = make_images(3, 8, 8) + 10 * torch.arange(3)[:, None, None]
    pooling = TIPooling(make_backbone(), t.Rotations(4), jitter=1)
    jittered, unaugmented = pooling.views(x), pooling.eval().views(x)
    torch.testing.assert_close(unaugmented[:, 0], x)
    assert 0.05 < (jittered - unaugmented).abs().max() < 1


def test_module_pickles_after_forward_pass():
    pooling, x = TIPooling(make_backbone(), t.Rotations(4) * t.Shifts(1)), make_images(5, 5)
    expected = pooling(x)
    torch.testing.assert_close(pickle.loads(pickle.dumps(pooling))(x), expected)


def test_invalid_input_raises_descriptive_error():
    with pytest.raises(ValueError, match="floating-point tensor"):
        TIPooling(make_backbone(), None)(torch.zeros(2, 1, 4, 4, dtype=torch.uint8))
    with pytest.raises(ValueError, match="crop=9 does not fit"):
        TIPooling(make_backbone(), None, crop=9)(make_images(5, 5))
    with pytest.raises(TypeError, match=r"skexpert\.transformations"):
        TIPooling(make_backbone(), [0, 90])


@pytest.mark.parametrize("shape", [(8, 30), (30, 8)])
def test_orthogonalize_matrix_keeps_singular_vectors_and_equalizes_values(shape):
    matrix = torch.from_numpy(np.random.default_rng(0).normal(size=shape)).float()
    u, _, vt = torch.linalg.svd(matrix, full_matrices=False)
    core = u.T @ orthogonalize_matrix(matrix) @ vt.T
    assert_allclose(core - core.diag().diag(), 0, atol=1e-3)
    assert_allclose(core.diag(), 1, atol=0.35)
