import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage

from skexpert.datasets import make_sections
from skexpert.metrics import f1_score


@pytest.fixture(scope="module")
def stack():
    return make_sections(6, (128, 144), return_cells=True, random_state=0)


def test_stack_has_expected_shapes_and_dtypes(stack):
    volume, labels, cells = stack
    assert volume.shape == labels.shape == cells.shape == (6, 128, 144)
    assert volume.dtype == labels.dtype == np.uint8
    assert_array_equal(labels, cells == 0)
    assert 0.15 < labels.mean() < 0.35


def test_membranes_are_dark_but_no_threshold_finds_them(stack):
    volume, labels, _ = stack
    assert volume[labels == 1].mean() < volume[labels == 0].mean() - 30
    for sigma in (0, 1, 2):
        smooth = ndimage.gaussian_filter(volume.astype(float), (0, sigma, sigma))
        assert max(f1_score(labels, smooth < t) for t in range(60, 180, 10)) < 0.75


def test_membranes_separate_cells(stack):
    for cells in stack[2]:
        for a, b in ((cells[1:], cells[:-1]), (cells[:, 1:], cells[:, :-1])):
            assert not ((a != b) & (a > 0) & (b > 0)).any()


def test_cells_drift_between_sections(stack):
    _, labels, cells = stack
    inside = (cells[1:] > 0) & (cells[:-1] > 0)
    assert (cells[1:] == cells[:-1])[inside].mean() > 0.85
    assert f1_score(labels[:-4], labels[4:]) < f1_score(labels[:-1], labels[1:]) < 0.8


def test_seed_reproduces_stack():
    first, repeated, other = (make_sections(2, (20, 9), random_state=s)[0] for s in (1, 1, 2))
    assert_array_equal(first, repeated)
    assert (first != other).any()


def test_make_sections_accepts_single_voxel():
    assert make_sections(1, (1, 1), drift=0, noise=0)[0].shape == (1, 1, 1)


@pytest.mark.parametrize(
    "invalid_params",
    [{"n_sections": 0}, {"shape": 8}, {"shape": (8, 0)}, {"cell_size": 2}, {"noise": np.nan}],
)
def test_make_sections_names_invalid_parameter(invalid_params):
    with pytest.raises(ValueError, match=next(iter(invalid_params))):
        make_sections(**invalid_params)
