import math
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage
from sklearn import config_context

from skexpert._core.lazy.operations import concatenate_channels, map_overlap, read_symmetric_padded
from skexpert._core.lazy.regions import (
    MAX_TILE_PIXELS,
    expand_region,
    get_region_shape,
    split_into_tiles,
)
from skexpert._core.lazy.tiling import materialize_array


def make_random_case(seed):
    """Return an array, a halo that may be deeper than it, and a small working memory."""
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 22, rng.integers(2, 4)).tolist()
    halo = tuple(rng.integers(0, 6, len(shape)).tolist())
    return rng.random((*shape, 2), np.float32), halo, rng.choice([0.005, 0.02, 0.1])


def make_maximum_filter(halo):
    return lambda block: ndimage.maximum_filter(block, [2 * h + 1 for h in (*halo, 0)])


@pytest.mark.parametrize("seed", range(20))
def test_tiles_partition_image_within_memory_budget(seed):
    array, halo, memory = make_random_case(seed)
    shape = array.shape[:-1]
    with config_context(working_memory=memory):
        tiles = split_into_tiles(shape, halo, 8)
    counts = np.zeros(shape, int)
    for tile in tiles:
        counts[tile] += 1
        tile_shape = get_region_shape(tile)
        assert counts[tile].shape == tile_shape
        assert 0 not in tile_shape
        read_pixels = math.prod(get_region_shape(expand_region(tile, halo, shape)[0]))
        assert 8 * read_pixels <= memory * 2**20 / 4 or (tile_shape <= np.maximum(halo, 1)).all()
    assert (counts == 1).all()


def test_tiles_span_axes_with_unbounded_halo():
    with config_context(working_memory=0.001):
        tiles = split_into_tiles((3, 50, 60), (0, None, None), 4)
    assert [get_region_shape(tile) for tile in tiles] == [(1, 50, 60)] * 3


def test_tiles_respect_max_tile_pixels():
    with config_context(working_memory=10**6):
        tiles = split_into_tiles((5000, 5000), (8, 8), 4)
    assert max(math.prod(get_region_shape(tile)) for tile in tiles) <= MAX_TILE_PIXELS


@pytest.mark.parametrize("seed", range(20))
def test_chained_filters_match_untiled_result(seed):
    array, halo, memory = make_random_case(seed)
    first = map_overlap(make_maximum_filter(halo), array, 2, halo)
    second = map_overlap(
        lambda block: make_maximum_filter(halo[::-1])(-block), first, 2, halo[::-1]
    )
    joined = concatenate_channels([first, second])
    expected = make_maximum_filter(halo)(array)
    with config_context(working_memory=10 * memory):
        assert_array_equal(
            joined, np.concatenate([expected, make_maximum_filter(halo[::-1])(-expected)], axis=-1)
        )
    assert joined.halo == tuple(np.add(halo, halo[::-1]))


@pytest.mark.parametrize("seed", range(20))
def test_symmetric_padded_read_matches_numpy_pad(seed):
    array, halo, memory = make_random_case(seed)
    padded = np.pad(array, [(h, h) for h in (*halo, 0)], mode="symmetric")
    with config_context(working_memory=memory):
        tiles = split_into_tiles(array.shape[:-1], halo, 8)
    for tile in tiles:
        window = tuple(slice(s.start, s.stop + 2 * h) for s, h in zip(tile, halo, strict=True))
        assert_array_equal(read_symmetric_padded(array, tile, halo), padded[window])


def test_unbounded_halo_propagates_downstream():
    array = np.random.default_rng(0).random((6, 9, 1), np.float32)
    summed = map_overlap(lambda block: block.cumsum(axis=1), array, 1, (0, None))
    later = map_overlap(make_maximum_filter((1, 1)), summed, 1, (1, 1))
    assert later.halo == concatenate_channels([array, later]).halo == (1, None)
    assert_array_equal(later[2:4, 5:], make_maximum_filter((1, 1))(array.cumsum(axis=1))[2:4, 5:])
    with pytest.raises(IndexError, match="without steps"):
        later[::2, :]


def test_working_memory_bounds_intermediate_results():
    array = np.zeros((400, 400, 1), np.float32)
    wide = map_overlap(lambda block: block.repeat(50, axis=-1), array, 50, (2, 2))
    narrow = map_overlap(lambda block: block[..., :1], wide, 1, (0, 0))
    tracemalloc.start()
    try:
        with config_context(working_memory=4):
            materialize_array(narrow)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * 2**20 < 50 * array.nbytes
