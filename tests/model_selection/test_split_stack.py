import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from skexpert import Image
from skexpert.model_selection import split_stack


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_split_stack_without_gap_matches_array_split(axis):
    volume = np.random.default_rng(0).random((11, 7, 9, 2))
    X, y = split_stack(volume, volume[..., 0], 4, axis=axis)
    for x, labels, expected in zip(X, y, np.array_split(volume, 4, axis), strict=True):
        assert_array_equal(x, expected, strict=True)
        assert_array_equal(labels, expected[..., 0], strict=True)
        assert np.shares_memory(x, volume)


def test_split_stack_has_exact_gaps_and_even_lengths():
    for length, n_splits, gap in itertools.product(range(1, 14), range(1, 5), range(3)):
        volume = np.arange(length).reshape(-1, 1, 1)
        if length < n_splits + gap * (n_splits - 1):
            with pytest.raises(ValueError, match=f"but the stack has {length}"):
                split_stack(volume, n_splits=n_splits, gap=gap)
            continue
        parts = [part.ravel() for part in split_stack(volume, n_splits=n_splits, gap=gap)]
        assert (len(parts), parts[0][0], parts[-1][-1]) == (n_splits, 0, length - 1)
        assert all(b[0] - a[-1] == gap + 1 for a, b in itertools.pairwise(parts))
        assert np.ptp([len(part) for part in parts]) <= 1


@pytest.mark.parametrize("axis", [0, 2])
def test_split_stack_preserves_world_coordinates(axis):
    affine = np.vstack([np.random.default_rng(0).normal(size=(3, 4)), [0, 0, 0, 1]])
    indices = np.moveaxis(np.indices((9, 4, 8)), 0, -1)
    volume = Image(indices, (5, 1, 1), "nm", -1, affine, normalized=True, source=indices + 1)
    for part in split_stack(volume, n_splits=3, gap=1, axis=axis):
        assert (part.spacing, part.unit, part.channel_axis) == ((5, 1, 1), "nm", -1)
        assert part.normalized
        assert_array_equal(part.source, part.data + 1)
        assert_allclose(part.affine @ [1, 2, 0, 1], affine @ [*part[1, 2, 0], 1])
    assert_array_equal(volume.affine, affine)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros((9, 9)),), "3 spatial axes"),
        ((Image(np.zeros((9, 9, 3)), channel_axis=-1),), "3 spatial axes"),
        (([np.zeros((9, 9, 9))],), "one array or Image, not a list"),
        ((np.zeros((9, 4, 4)), np.zeros((8, 4, 4))), r"labels has shape \(8, 4, 4\)"),
        ((np.zeros((9, 4, 4)), 3), "n_splits=3"),
        ((np.zeros((9, 4, 4)), None, 0), "n_splits"),
    ],
)
def test_split_stack_rejects_invalid_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        split_stack(*arguments)
