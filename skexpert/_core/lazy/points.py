"""Evaluation of a lazy array at scattered points, which have shape ``(n_axes, n_points)``."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from .block_planning import compute_receptive_radius, exceeds_block_size, plan_blocks
from .regions import Region, align_to_grid, convert_to_global, get_region_shape
from .tiling import LazyArray, iter_prefetched_tiles

#: The fixed cost of evaluating one cluster of points, in computed pixels.
_CLUSTER_COST = 2**15
#: The smallest grid cell, as (sections, rows, columns), in which point density is measured.
_MIN_CELL_SHAPE = (1, 8, 8)


def compute_point_bounding_box(points: NDArray) -> Region:
    """Return the smallest region that contains all ``points``."""
    starts = points.min(axis=1).tolist()
    stops = (points.max(axis=1) + 1).tolist()
    return tuple(map(slice, starts, stops, strict=True))


def iter_point_batches(array: LazyArray, points: NDArray) -> Iterator[NDArray]:
    """Yield batches of sorted point indices, each after prefetching the batch's bounding box.

    Regions of ``array`` that are far from all ``points`` are neither computed nor read.
    """
    if not points.size:
        return
    radius = np.array(compute_receptive_radius(array))
    _, clusters = _cluster_points(points, np.arange(points.shape[1]), radius)
    for cluster in clusters:
        region = compute_point_bounding_box(points[:, cluster])
        block_shape = _choose_block_shape(array, region)
        for _, indices in _partition_points(points, cluster, region, block_shape):
            block = compute_point_bounding_box(points[:, indices])
            batches = _partition_points(points, indices, block, array.get_tile_shape(block))
            tiles = [tile for tile, _ in batches]
            for batch_index, _ in enumerate(iter_prefetched_tiles(array, tiles)):
                yield batches[batch_index][1]


def _choose_block_shape(array: LazyArray, region: Region) -> tuple[int, ...]:
    """Return the shape of the blocks in which to evaluate ``region`` without storing the result."""
    shape = get_region_shape(region)
    if not exceeds_block_size(shape):
        return shape
    view = LazyArray(
        array.__getitem__,
        (*shape, 0),  # Without channels, the result takes no memory.
        array.halo,
        array.bytes_per_pixel,
        inputs=[(array, lambda local_region: convert_to_global(local_region, region))],
    )
    return plan_blocks(view).block_shape


def _partition_points(
    points: NDArray, indices: NDArray, region: Region, cell_shape: Sequence[int]
) -> list[tuple[Region, NDArray]]:
    """Split ``region`` into cells; return the occupied ones in raster order, with their indices."""
    cell_ids = _compute_cell_ids(points[:, indices], region, cell_shape)
    order = np.argsort(cell_ids, kind="stable")
    boundaries = np.flatnonzero(np.diff(cell_ids[order])) + 1
    starts = [span.start for span in region]
    cells = []
    for cell_indices in np.split(indices[order], boundaries):
        first_point = (points[:, cell_indices[0]] - starts).tolist()
        pixel = tuple(slice(coordinate, coordinate + 1) for coordinate in first_point)
        cell = align_to_grid(pixel, cell_shape, get_region_shape(region))
        cells.append((convert_to_global(cell, region), cell_indices))
    return cells


def _compute_cell_ids(
    points: NDArray, region: Region, cell_shape: Sequence[int] | NDArray
) -> NDArray:
    """Return a raster-order id of each point's cell, in a grid anchored at ``region``'s start."""
    cell_coordinates = [
        (coordinates - span.start) // cell_length
        for coordinates, span, cell_length in zip(points, region, cell_shape, strict=True)
    ]
    return np.ravel_multi_index(cell_coordinates, get_region_shape(region))


def _cluster_points(
    points: NDArray, indices: NDArray, radius: NDArray
) -> tuple[float, list[NDArray]]:
    """Bisect ``indices`` recursively where that reduces the cost; return the cost and clusters.

    A cluster costs its bounding box, expanded by the receptive ``radius``, plus `_CLUSTER_COST`.
    """
    cluster_points = points[:, indices]
    region = compute_point_bounding_box(cluster_points)
    shape = np.array(get_region_shape(region))
    cost = float(np.prod(shape + 2.0 * radius)) + _CLUSTER_COST
    if cost < 2 * _CLUSTER_COST:
        return cost, [indices]
    cell_shape = np.maximum(2 * radius + 1, _MIN_CELL_SHAPE[-len(radius) :])
    cell_counts = np.ceil(shape / cell_shape)
    occupied_cell_count = len(np.unique(_compute_cell_ids(cluster_points, region, cell_shape)))
    if 2 * occupied_cell_count > cell_counts.prod():
        return cost, [indices]
    axis = int(cell_counts.argmax())
    is_lower = cluster_points[axis] < region[axis].start + shape[axis] // 2
    lower_cost, lower_clusters = _cluster_points(points, indices[is_lower], radius)
    upper_cost, upper_clusters = _cluster_points(points, indices[~is_lower], radius)
    if cost <= lower_cost + upper_cost:
        return cost, [indices]
    return lower_cost + upper_cost, lower_clusters + upper_clusters
