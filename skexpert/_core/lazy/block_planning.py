"""The choice of block shapes. A block consists of many tiles, and is computed independently.

A block recomputes the `WindowCachedArray` nodes in its halo, so it should be large; but its result
and their windows must fit in memory. Costs are in units of one computed pixel.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .regions import (
    align_to_grid,
    divide_rounding_up,
    estimate_tile_bytes,
    get_region_shape,
    get_working_memory,
)
from .tiling import LazyArray, WindowCachedArray, compute_input_regions, sort_graph_nodes

#: Blocks are split down to this pixel count, as far as `_MAX_COST_OVERHEAD` allows.
_MAX_BLOCK_PIXELS = 2**23
#: The fraction by which such splits may increase the cost.
_MAX_COST_OVERHEAD = 0.08
#: The cost of reading one pixel from storage.
_READ_COST = 0.02
#: The cost of one pixel of a node's halo.
_HALO_COST = 0.5
#: A split that is meant to save memory must leave less than this fraction of it.
_MAX_REMAINING_MEMORY_FRACTION = 0.97
#: The factor by which one split increases the number of blocks along an axis.
_BLOCK_COUNT_GROWTH = 1.3
#: The largest multiple, in pixels, to which block lengths are rounded when no grid requires one.
_MAX_ROUNDING = 64
#: The copies of a block's result in memory: Dask or the writer may make one.
_RESULT_COPIES = 2.0
#: The peak memory of a window relative to its size, since an update copies the retained rows.
_WINDOW_MEMORY_FACTOR = 1.2


class BlockPlan(NamedTuple):
    """A block shape with its estimated cost and memory."""

    block_shape: tuple[int, ...]
    #: The pixels that the expensive nodes compute, summed over all blocks.
    computed_pixels: float
    #: ``computed_pixels`` plus the cost of the nodes' halos.
    cost: float
    #: The memory of one block's result and cached windows.
    resident_bytes: float
    #: The memory of computing the largest tile, plus the nodes' ``reserved_bytes``.
    scratch_bytes: float


def plan_blocks(array: LazyArray) -> BlockPlan:
    """Greedily split ``array`` until a block fits in ``working_memory``, if its nodes allow it."""
    array = array.array if isinstance(array, WindowCachedArray) else array
    shape = array.shape[:-1]
    alignment = compute_block_alignment(array)
    plan = _evaluate_block_shape(array, shape)
    max_cost = (1 + _MAX_COST_OVERHEAD) * plan.cost
    while True:
        max_bytes = max(get_working_memory() - plan.scratch_bytes, get_working_memory() / 4)
        fits_in_memory = plan.resident_bytes <= max_bytes
        if fits_in_memory and not exceeds_block_size(plan.block_shape):
            return plan
        current = plan.block_shape
        candidates = [
            _evaluate_block_shape(array, (*current[:axis], length, *current[axis + 1 :]))
            for axis, length in enumerate(_shrink_block_shape(shape, current, alignment))
            if length < current[axis]
        ]
        if fits_in_memory:
            scored = [(other.cost, other) for other in candidates if other.cost <= max_cost]
        else:
            scored = _score_memory_savings(array, plan, candidates, alignment)
        if not scored:
            return plan
        _, plan = min(scored)


def exceeds_block_size(shape: Sequence[int]) -> bool:
    """Return whether ``shape`` has more pixels than a block preferably has."""
    return math.prod(shape) > _MAX_BLOCK_PIXELS


def _score_memory_savings(
    array: LazyArray, plan: BlockPlan, candidates: Sequence[BlockPlan], alignment: Sequence[int]
) -> list[tuple[float, BlockPlan]]:
    """Score the plans that need less memory than ``plan`` by log cost ratio per log memory ratio.

    Tiles change shape with the block, so slightly smaller blocks may need more memory. If no
    candidate saves any, all axes are shrunk together until a plan does.
    """
    max_bytes = _MAX_REMAINING_MEMORY_FRACTION * plan.resident_bytes
    savers = [other for other in candidates if other.resident_bytes < max_bytes]
    block_shape = plan.block_shape
    while not savers:
        smaller_shape = _shrink_block_shape(array.shape[:-1], block_shape, alignment)
        if smaller_shape == block_shape:
            break
        block_shape = smaller_shape
        if (other := _evaluate_block_shape(array, block_shape)).resident_bytes < max_bytes:
            savers.append(other)
    scored = []
    for other in savers:
        log_cost_ratio = math.log(other.cost / plan.cost + 1e-6)
        log_memory_ratio = math.log(plan.resident_bytes / other.resident_bytes)
        scored.append((log_cost_ratio / log_memory_ratio, other))
    return scored


def compute_block_alignment(array: LazyArray) -> list[int]:
    """Return, per axis, the number of pixels of which a block's length must be a multiple."""
    shape = array.shape[:-1]
    chunk_shapes = [
        node.chunk_shape
        for node in sort_graph_nodes(array)
        if node.chunk_shape and not node.reads_storage and node.shape[:-1] == shape
    ]
    chunk_lengths = map(max, zip((1,) * len(shape), *chunk_shapes, strict=True))
    return [
        length if radius is None else chunk_length
        for length, radius, chunk_length in zip(shape, array.halo, chunk_lengths, strict=True)
    ]


def _shrink_block_shape(
    shape: Sequence[int], block_shape: Sequence[int], alignment: Sequence[int]
) -> tuple[int, ...]:
    """Apply `_shrink_block_length` to every axis."""
    return tuple(map(_shrink_block_length, shape, block_shape, alignment, strict=True))


def _shrink_block_length(axis_length: int, block_length: int, alignment: int) -> int:
    """Return the next smaller aligned block length to try, or ``block_length`` if there is none."""
    block_count = divide_rounding_up(axis_length, block_length)
    next_count = max(block_count + 1, round(_BLOCK_COUNT_GROWTH * block_count))
    target_length = divide_rounding_up(axis_length, next_count)
    if alignment == 1:  # Multiples of a power of two tend to match the chunks of files.
        alignment = min(2 ** max(target_length.bit_length() - 3, 0), _MAX_ROUNDING)
    multiple = min(divide_rounding_up(target_length, alignment), (block_length - 1) // alignment)
    return multiple * alignment or block_length


def _evaluate_block_shape(array: LazyArray, block_shape: Sequence[int]) -> BlockPlan:
    """Estimate the cost and memory of ``block_shape`` from the central block of ``array``."""
    starts = [
        (divide_rounding_up(axis_length, length) - 1) // 2 * length
        for axis_length, length in zip(array.shape[:-1], block_shape, strict=True)
    ]
    block = tuple(
        slice(start, start + length) for start, length in zip(starts, block_shape, strict=True)
    )
    layer_depth = array.get_tile_shape(block)[0]
    layer_start = starts[0] + (block_shape[0] // layer_depth) // 2 * layer_depth
    layer = (slice(layer_start, layer_start + layer_depth), *block[1:])
    block_regions = compute_input_regions(array, block)
    layer_regions = compute_input_regions(array, layer)
    caches = [node for node in block_regions if isinstance(node, WindowCachedArray)]

    computed_pixels = halo_pixels = scratch_bytes = 0.0
    for node in (array, *(cache.array for cache in caches)):
        region = block_regions[node]
        region_shape = get_region_shape(region)
        shape = node.shape[:-1]
        tile_shape = node.get_tile_shape(region)
        tile_bytes = estimate_tile_bytes(tile_shape, shape, node.halo, node.bytes_per_pixel)
        scratch_bytes = max(scratch_bytes, tile_bytes)
        aligned = align_to_grid(region, node.chunk_shape, shape) if node.chunk_shape else region
        cost_per_pixel = _READ_COST if node.reads_storage else 1
        computed_pixels += math.prod(get_region_shape(aligned)) * cost_per_pixel
        expanded_pixels = estimate_tile_bytes(region_shape, shape, node.halo, bytes_per_pixel=1)
        halo_pixels += expanded_pixels - math.prod(region_shape)
    scratch_bytes += sum(node.reserved_bytes for node in block_regions)

    block_pixels = math.prod(block_shape)
    resident_bytes = _RESULT_COPIES * block_pixels * array.dtype.itemsize * array.shape[-1]
    for cache in caches:
        block_rows, *row_shape = get_region_shape(block_regions[cache])
        layer_rows = get_region_shape(layer_regions[cache])[0]
        min_new_rows, alignment = cache.get_window_stride(block_regions[cache])
        window_rows = min(block_rows, layer_rows + max(min_new_rows - layer_depth, alignment - 1))
        resident_bytes += (
            _WINDOW_MEMORY_FACTOR * window_rows * math.prod(row_shape) * cache.bytes_per_pixel
        )

    block_count = math.prod(array.shape[:-1]) / block_pixels
    return BlockPlan(
        block_shape=tuple(block_shape),
        computed_pixels=computed_pixels * block_count,
        cost=(computed_pixels + _HALO_COST * halo_pixels) * block_count,
        resident_bytes=resident_bytes,
        scratch_bytes=scratch_bytes,
    )


def compute_receptive_radius(array: LazyArray) -> tuple[int, ...]:
    """Return the receptive field's radius per axis, over the nodes on the grid of ``array``."""
    shape = array.shape[:-1]
    central_pixel = tuple(slice(length // 2, length // 2 + 1) for length in shape)
    input_shapes = [
        get_region_shape(region)
        for node, region in compute_input_regions(array, central_pixel).items()
        if node.shape[:-1] == shape
    ]
    return tuple(max(lengths) // 2 for lengths in zip(*input_shapes, strict=True))
