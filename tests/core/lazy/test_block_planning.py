"""Cached windows, blocks and point batches match eager evaluation, with little recomputation."""

import math
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage
from sklearn import config_context
from support.chunked_arrays import ReadCountingArray, make_repeating_array

from skexpert._core.lazy.block_planning import compute_receptive_radius, plan_blocks
from skexpert._core.lazy.dask_arrays import convert_to_dask, unwrap_dask
from skexpert._core.lazy.file_arrays import ensure_channel_axis
from skexpert._core.lazy.operations import (
    cache_array,
    concatenate_channels,
    drop_channel_axis,
    map_overlap,
)
from skexpert._core.lazy.points import compute_point_bounding_box, iter_point_batches
from skexpert._core.lazy.tiling import LazyArray, materialize_array


def make_stage_filter(halo):
    size = [2 * h + 1 for h in halo]
    return lambda block: ndimage.maximum_filter(block[..., 0] - block[..., -1] / 2, size)[..., None]


def make_lazy_cascade(array, halo, computed_sizes=None):
    """Return three stages that each see the image and the previous stage, as auto-context does."""
    context = []
    for _ in range(3):
        node = map_overlap(
            make_stage_filter(halo), concatenate_channels([array, *context]), 1, halo
        )
        if computed_sizes is not None:
            node = map_overlap(
                lambda b: computed_sizes.append(b.size) or b, node, 1, (0,) * len(halo)
            )
        context = [cache_array(node)]
    return node


def compute_eager_cascade(values, halo):
    context = []
    for _ in range(3):
        context = [make_stage_filter(halo)(np.concatenate([values[..., None], *context], axis=-1))]
    return context[0]


@pytest.mark.parametrize("seed", range(12))
def test_tiled_and_blockwise_results_match_eager_reference(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 30, rng.integers(2, 4)).tolist()
    halo, chunks = (tuple(rng.integers(a, b, len(shape)).tolist()) for a, b in ((0, 4), (3, 12)))
    values = rng.random(shape, np.float32)
    expected = compute_eager_cascade(values, halo)
    with config_context(working_memory=rng.choice([0.1, 0.3, 1]) / 10 ** (3 - len(shape))):
        array = make_lazy_cascade(
            ensure_channel_axis(ReadCountingArray(values, chunks), len(shape)), halo
        )
        assert_array_equal(materialize_array(array), expected)
        assert_array_equal(convert_to_dask(array).compute(), expected)
    assert_array_equal(array[(slice(0, 3),) * len(shape)], expected[(slice(0, 3),) * len(shape)])


def test_single_pass_computes_and_reads_everything_once():
    source, computed_sizes = (
        ReadCountingArray(np.zeros((600, 40, 40), np.float32), (16, 20, 20)),
        [],
    )
    tracemalloc.start()
    try:
        with config_context(working_memory=4):
            result = materialize_array(
                make_lazy_cascade(ensure_channel_axis(source, 3), (2, 2, 2), computed_sizes)
            )
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sum(computed_sizes) == 3 * result.size
    assert set(source.reads.values()) == {1}
    assert peak < result.nbytes + 2 * 2**20


@pytest.mark.parametrize("halo", [(1, 62, 62), (30, 30, 30)])
@pytest.mark.parametrize("length", [2**10, 2**14])
def test_plan_blocks_bounds_memory_and_recomputation(halo, length):
    source = make_repeating_array(np.zeros((1, 1, 1), np.uint8), (length,) * 3, (64,) * 3)
    array = map_overlap(
        np.copy,
        make_lazy_cascade(ensure_channel_axis(source, 3), halo),
        1,
        (0,) * 3,
        dtype=np.uint8,
    )
    with config_context(working_memory=1300):
        plan = plan_blocks(array)
    assert plan.resident_bytes + plan.scratch_bytes <= 1300 * 2**20
    assert plan.computed_pixels < (1.3 if halo[0] == 1 or length == 2**10 else 1.6) * 3 * length**3
    assert compute_receptive_radius(array) == tuple(3 * h for h in halo)
    assert not source.reads


@pytest.mark.parametrize(
    "index",
    [
        np.s_[3],
        np.s_[2:9:3, ::-2],
        np.s_[None, 4, :, 1],
        np.s_[:, 5:5],
        np.s_[[7, 1], 2],
        np.s_[-1],
    ],
    ids=str,
)
def test_dask_result_supports_numpy_indexing(index):
    values = np.random.default_rng(0).random((12, 14, 2), np.float32)
    result = convert_to_dask(
        map_overlap(
            np.negative, ensure_channel_axis(ReadCountingArray(values, (5, 5, 1)), 2), 2, (1, 1)
        )
    )
    assert_array_equal(result[index].compute(), -values[index], strict=True)


def test_dask_slice_computes_only_its_region_beyond_32_bit_indices():
    def compute_flat_indices(region):
        requested_regions.append(region)
        grid = np.ix_(*(np.arange(s.start, s.stop) for s in region))
        return np.ravel_multi_index(grid, shape)[..., None]

    shape, requested_regions = (2000, 3000, 3000), []
    array = drop_channel_axis(
        LazyArray(compute_flat_indices, (*shape, 1), (0, 0, 0), dtype=np.int64)
    )
    result = convert_to_dask(array)
    assert result[-1, -1, -3:].compute().tolist() == [math.prod(shape) - i for i in (3, 2, 1)]
    assert requested_regions == [np.s_[1999:2000, 2999:3000, 2997:3000]]
    assert unwrap_dask(result) is array


def test_dask_slice_feeds_another_lazy_array():
    values = np.random.default_rng(0).random((20, 30), np.float32)
    first = convert_to_dask(
        drop_channel_axis(
            make_lazy_cascade(ensure_channel_axis(ReadCountingArray(values, (8, 8)), 2), (1, 1))
        )
    )
    second = convert_to_dask(make_lazy_cascade(ensure_channel_axis(first[2:], 2), (1, 2)))
    assert_array_equal(
        second.compute(),
        compute_eager_cascade(compute_eager_cascade(values, (1, 1))[2:, :, 0], (1, 2)),
    )


def test_point_batches_cover_points_and_read_only_nearby_chunks():
    rng = np.random.default_rng(0)
    sample, shape = rng.random((32, 32, 32), np.float32), (4096, 4096, 4096)
    source = make_repeating_array(sample, shape, (32, 32, 32))
    centers = 32 * rng.integers(1, 127, (3, 6))
    points = (centers[..., None] + rng.integers(12, 20, (3, 6, 40))).reshape(3, -1)
    points = np.array(np.unravel_index(np.unique(np.ravel_multi_index(points, shape)), shape))
    array = make_lazy_cascade(ensure_channel_axis(source, 3), (1, 2, 2))
    actual = np.full(points.shape[1], np.nan)
    for indices in iter_point_batches(array, points):
        batch = points[:, indices]
        actual[indices] = array[compute_point_bounding_box(batch)][
            (*(batch.T - batch.min(axis=1)).T, 0)
        ]
    assert_array_equal(actual, compute_eager_cascade(sample, (1, 2, 2))[(*points % 32, 0)])
    assert source.reads == dict.fromkeys(map(tuple, centers.T // 32), 1)


@pytest.mark.parametrize("shape", [(1024, 1024, 1024), (700, 1500, 1500), (2000, 8000, 8000)])
def test_plan_blocks_exceeds_halos_of_three_orthogonal_views(shape):
    source = ensure_channel_axis(
        make_repeating_array(np.zeros((1, 1, 1), np.uint8), shape, (64,) * 3), 3
    )
    halos = [(1, 91, 91), (91, 1, 91), (91, 91, 1)]
    views = [cache_array(map_overlap(np.copy, source, 2, halo, 200)) for halo in halos]
    array = map_overlap(np.copy, concatenate_channels(views), 1, (0,) * 3, dtype=np.uint8)
    with config_context(working_memory=1275):
        plan = plan_blocks(array)
    assert plan.resident_bytes + plan.scratch_bytes <= 1275 * 2**20
    assert np.prod(1 + 2 * 91 / np.array(plan.block_shape)) < 4.5
