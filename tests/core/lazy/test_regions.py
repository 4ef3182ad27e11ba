import numpy as np
import pytest

from skexpert._core.lazy.regions import (
    split_into_chunk_groups,
    split_shape,
    split_shape_evenly,
    split_shape_with_halos,
)


@pytest.mark.parametrize(
    ("regions", "expected"),
    [
        (split_shape((10,), (4,)), [(0, 4), (4, 8), (8, 10)]),
        (split_shape((10,), (5,), staggered=True), [(0, 2), (2, 7), (7, 10)]),
        (split_shape((5,), (5,), staggered=True), [(0, 5)]),
        (split_shape_evenly((10,), (4,)), [(0, 3), (3, 6), (6, 10)]),
        (split_into_chunk_groups(np.empty(10), (3,), max_elements=8), [(0, 6), (6, 10)]),
    ],
)
def test_splitters_have_expected_boundaries(regions, expected):
    assert [(span.start, span.stop) for (span,) in regions] == expected


def test_split_shape_with_halos_returns_cells_windows_and_crops():
    assert split_shape_with_halos((9, 3), (8, 8), (2, 2)) == [
        (np.s_[0:5, 0:3], np.s_[0:7, 0:3], np.s_[0:5, 0:3]),
        (np.s_[5:9, 0:3], np.s_[3:9, 0:3], np.s_[2:6, 0:3]),
    ]
