import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

from skexpert.datasets import make_organs


@pytest.mark.parametrize(("shape", "spacing"), [((70, 80), 2), ((24, 48, 48), (6, 3, 3))])
def test_label_moments_match_pose(shape, spacing):
    for image, labels, pose in zip(
        *make_organs(3, shape, spacing=spacing, random_state=0), strict=True
    ):
        assert image.shape == labels.shape == shape
        assert image.dtype == np.float32
        local = (np.argwhere(labels) * image.spacing - pose.center) @ pose.rotation / pose.size
        assert_allclose(local.mean(axis=0), 0, atol=0.03)
        assert_allclose(4 * (len(shape) + 2) * np.cov(local.T), np.eye(len(shape)), atol=0.15)
        assert image[labels == 3].mean() > image[labels == 1].mean() > image[labels == 2].mean()


def test_pose_varies_in_all_nine_parameters():
    small_options = {"shape": (8, 8, 8), "size": 12, "random_state": 0}
    poses = make_organs(40, **small_options)[2]
    assert np.abs(np.mean([pose.rotation for pose in poses], axis=0)).max() < 0.3
    assert np.std([pose.center for pose in poses], axis=0).min() > 0.5
    sizes = np.log([pose.size for pose in poses])
    assert sizes.std(axis=0).min() > 0.1
    assert np.abs(np.corrcoef(sizes.T) - np.eye(3)).max() < 0.5
    rotations = Rotation.from_matrix(
        [p.rotation for p in make_organs(10, max_angle=20, **small_options)[2]]
    )
    assert 15 < np.degrees(rotations.magnitude()).max() <= 20


def test_seed_reproduces_scans():
    first, second = (make_organs(n, (40, 40), random_state=1)[0] for n in (1, 2))
    assert_array_equal(first[0], second[0])
    assert not np.array_equal(*second)


@pytest.mark.parametrize(
    "invalid_params",
    [{"shape": (9,)}, {"size": 500}, {"max_angle": 200}, {"noise": -1}, {"spacing": 0}],
)
def test_make_organs_names_invalid_parameter(invalid_params):
    with pytest.raises(ValueError, match=next(iter(invalid_params))):
        make_organs(**invalid_params)
