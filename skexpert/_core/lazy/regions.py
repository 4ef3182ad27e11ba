"""Rectangular regions of an image, the grids that split them, and the choice of tile shapes."""

import itertools
import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from sklearn import get_config

from ..typing import Array

#: One slice per spatial axis, each with an explicit start and stop inside the image.
type Region = tuple[slice, ...]
#: Per spatial axis, the radius in pixels of the input that a result depends on; None for all of it.
type Halo = tuple[int | None, ...]

#: The maximum pixel count of a tile, which bounds the latency of Ctrl-C and progress bars.
MAX_TILE_PIXELS = 2**20
#: The maximum bytes charged per halo pixel, since those are mostly read and not computed.
_MAX_HALO_BYTES_PER_PIXEL = 48
#: The fraction of ``working_memory`` that computing one tile may take.
_TILE_MEMORY_FRACTION = 1 / 4
#: The fraction of ``working_memory`` that one read or write of a group of chunks may take.
CHUNK_GROUP_MEMORY_FRACTION = 1 / 16


def divide_rounding_up(dividend: int, divisor: int) -> int:
    """Return the ceiling of ``dividend / divisor``, in exact integer arithmetic."""
    return -(-dividend // divisor)


def get_region_shape(region: Region) -> tuple[int, ...]:
    """Return the shape of the array that ``region`` selects."""
    return tuple(span.stop - span.start for span in region)


def make_full_region(shape: Sequence[int]) -> Region:
    """Return the region that covers all of ``shape``."""
    return tuple(slice(0, length) for length in shape)


def expand_region(region: Region, halo: Halo, shape: Sequence[int]) -> tuple[Region, Region]:
    """Return ``region`` expanded by ``halo`` and clipped to ``shape``, and the inverse crop."""
    expanded = tuple(
        slice(0, length)
        if radius is None
        else slice(max(span.start - radius, 0), min(span.stop + radius, length))
        for span, radius, length in zip(region, halo, shape, strict=True)
    )
    return expanded, convert_to_local(region, expanded)


def add_halos(first: Halo, second: Halo) -> Halo:
    """Return the halo of two operations applied in sequence."""
    return tuple(
        None if a is None or b is None else a + b for a, b in zip(first, second, strict=True)
    )


def intersect_regions(first: Region, second: Region) -> Region:
    """Return the intersection of two regions. If it is empty, some axis has ``stop <= start``."""
    return tuple(
        slice(max(a.start, b.start), min(a.stop, b.stop))
        for a, b in zip(first, second, strict=True)
    )


def convert_to_local(region: Region, outer: Region) -> Region:
    """Return ``region`` in coordinates relative to the start of ``outer``."""
    return tuple(
        slice(span.start - origin.start, span.stop - origin.start)
        for span, origin in zip(region, outer, strict=True)
    )


def convert_to_global(region: Region, outer: Region) -> Region:
    """Return ``region``, which is relative to the start of ``outer``, in image coordinates."""
    return tuple(
        slice(origin.start + span.start, origin.start + span.stop)
        for span, origin in zip(region, outer, strict=True)
    )


def compute_bounding_box(regions: Iterable[Region]) -> Region:
    """Return the smallest region that contains all ``regions``."""
    return tuple(
        slice(min(span.start for span in spans), max(span.stop for span in spans))
        for spans in zip(*regions, strict=True)
    )


def align_to_grid(region: Region, cell_shape: Sequence[int], shape: Sequence[int]) -> Region:
    """Expand ``region`` to complete cells of a grid of ``cell_shape``, clipped to ``shape``."""
    return tuple(
        slice(span.start // step * step, min(divide_rounding_up(span.stop, step) * step, length))
        for span, step, length in zip(region, cell_shape, shape, strict=True)
    )


def _split_at_boundaries(boundaries: Iterable[Iterable[int]]) -> list[Region]:
    """Return the grid cells, in raster order, between each axis's sorted boundary coordinates."""
    spans = [list(itertools.starmap(slice, itertools.pairwise(axis))) for axis in boundaries]
    return list(itertools.product(*spans))


def split_region(region: Region, cell_shape: Sequence[int]) -> list[Region]:
    """Split ``region``, in raster order, at the multiples of ``cell_shape``."""
    return _split_at_boundaries(
        [span.start, *range((span.start // step + 1) * step, span.stop, step), span.stop]
        for span, step in zip(region, cell_shape, strict=True)
    )


def split_shape(
    shape: Sequence[int], cell_shape: Sequence[int], staggered: bool = False
) -> list[Region]:
    """Split ``shape``, in raster order, into cells of ``cell_shape``; the last may be smaller.

    With ``staggered``, the boundaries move by half a cell along each axis that has any.
    """
    offsets = [
        -(step // 2) % step if staggered and length > step else 0
        for length, step in zip(shape, cell_shape, strict=True)
    ]
    region = tuple(
        slice(offset, offset + length) for offset, length in zip(offsets, shape, strict=True)
    )
    return [convert_to_local(cell, region) for cell in split_region(region, cell_shape)]


def split_shape_evenly(shape: Sequence[int], max_cell_shape: Iterable[int]) -> list[Region]:
    """Split ``shape`` into the fewest cells within ``max_cell_shape``, of nearly equal lengths."""
    boundaries = []
    for length, max_length in zip(shape, max_cell_shape, strict=True):
        cell_count = divide_rounding_up(length, int(max_length))
        boundaries.append([index * length // cell_count for index in range(cell_count + 1)])
    return _split_at_boundaries(boundaries)


def split_shape_with_halos(
    shape: Sequence[int], max_cell_shape: Sequence[int], halo: Halo
) -> list[tuple[Region, Region, Region]]:
    """Split ``shape`` into cells of `compute_even_cell_shape`, independently of memory settings.

    Return each cell, the cell expanded by ``halo``, and the crop from the latter to the former.
    """
    cells = split_shape(shape, compute_even_cell_shape(shape, max_cell_shape))
    return [(cell, *expand_region(cell, halo, shape)) for cell in cells]


def split_into_chunk_groups(
    array: Array, chunk_shape: Sequence[int] | None = None, max_elements: float | None = None
) -> list[Region]:
    """Split all axes of ``array`` into groups of complete chunks, or else into runs in C order.

    A group has up to ``max_elements`` elements, by default 1/16 of ``working_memory``.
    """
    if not max_elements:
        max_bytes = CHUNK_GROUP_MEMORY_FRACTION * get_working_memory()
        max_elements = max_bytes / max(array.dtype.itemsize, 2)
    chunk_shape = chunk_shape or [1] * len(array.shape)
    group_shape = compute_chunk_group_shape(chunk_shape, array.shape, max_elements)
    return split_shape(array.shape, group_shape)


def split_into_tiles(shape: Sequence[int], halo: Halo, bytes_per_pixel: int) -> list[Region]:
    """Split ``shape`` into tiles of `choose_tile_shape`."""
    return split_shape(shape, choose_tile_shape(shape, halo, bytes_per_pixel))


def compute_chunk_group_shape(
    chunk_shape: Sequence[int], shape: Sequence[int], max_pixels: float
) -> tuple[int, ...]:
    """Return the shape of as many chunks as fit in ``max_pixels``, joining the last axes first."""
    group_shape = list(chunk_shape)
    for axis in reversed(range(len(group_shape))):
        chunk_count = max(int(max_pixels // math.prod(group_shape)), 1)
        group_shape[axis] = min(chunk_count * group_shape[axis], shape[axis])
    return tuple(group_shape)


def compute_even_cell_shape(shape: Sequence[int], max_cell_shape: Sequence[int]) -> tuple[int, ...]:
    """Return the smallest cell shape that needs no more cells than ``max_cell_shape`` does."""
    return tuple(
        divide_rounding_up(length, divide_rounding_up(length, max_length))
        for length, max_length in zip(shape, max_cell_shape, strict=True)
    )


def split_index(index: Any, shape: Sequence[int]) -> tuple[Region, tuple[Any, ...]]:
    """Split a NumPy index of integers, lists, slices and None into a region and a residual index.

    ``array[region][residual]`` equals ``array[index]`` for an array of ``shape``.
    """
    index = index if isinstance(index, tuple) else (index,)
    indexed_axis_count = sum(item is not None for item in index)
    lengths = iter(shape)
    region: list[slice] = []
    residual: list[Any] = []
    for item in index + (slice(None),) * (len(shape) - indexed_axis_count):
        if item is None:
            residual.append(None)
        elif np.ndim(item):
            indices = np.arange(next(lengths))[item]
            span = slice(int(indices.min()), int(indices.max()) + 1) if indices.size else np.s_[0:0]
            region.append(span)
            residual.append(indices - span.start)
        else:
            selected = range(next(lengths))[item]
            ends = [selected] if isinstance(selected, int) else [*selected[:1], *selected[-1:]]
            region.append(slice(min(ends, default=0), max(ends, default=-1) + 1))
            residual.append(0 if isinstance(selected, int) else slice(None, None, selected.step))
    return tuple(region), tuple(residual)


def get_working_memory() -> float:
    """Return scikit-learn's ``working_memory`` in bytes."""
    return get_config()["working_memory"] * 2**20


def estimate_tile_bytes(
    tile_shape: Sequence[int], shape: Sequence[int], halo: Halo, bytes_per_pixel: int
) -> int:
    """Return the peak bytes of computing one tile, with its halo, of an image of ``shape``."""
    expanded_shape = [
        min(tile_length + 2 * (radius or 0), length)
        for tile_length, radius, length in zip(tile_shape, halo, shape, strict=True)
    ]
    tile_pixels = math.prod(tile_shape)
    halo_pixels = math.prod(expanded_shape) - tile_pixels
    halo_bytes = halo_pixels * min(bytes_per_pixel, _MAX_HALO_BYTES_PER_PIXEL)
    return tile_pixels * bytes_per_pixel + halo_bytes


def choose_tile_shape(shape: Sequence[int], halo: Halo, bytes_per_pixel: int) -> tuple[int, ...]:
    """Return a tile shape that, with its halo, takes a quarter of ``working_memory``.

    An axis whose halo is None is never split. If there is no such axis, a length within its axis's
    halo is not split either. Both rules can make a tile exceed the budget.
    """
    max_bytes = _TILE_MEMORY_FRACTION * get_working_memory()
    return _fit_tile_shape(tuple(shape), tuple(halo), bytes_per_pixel, max_bytes, MAX_TILE_PIXELS)


@lru_cache(1024)
def _fit_tile_shape(
    shape: tuple[int, ...], halo: Halo, bytes_per_pixel: int, max_bytes: float, max_pixels: int
) -> tuple[int, ...]:
    """Shrink ``shape`` one axis at a time until a tile fits in ``max_bytes`` and ``max_pixels``."""
    tile_shape = list(shape)
    while True:
        pixel_count = math.prod(tile_shape)
        # The other axes must compensate for those that cannot be split.
        may_split_within_halo = None in halo and pixel_count * bytes_per_pixel > max_bytes
        # Split the axis with the least halo overhead; on ties the first, which keeps rows long.
        candidates = [
            (radius / length, axis)
            for axis, (length, radius) in enumerate(zip(tile_shape, halo, strict=True))
            if radius is not None and length > (1 if may_split_within_halo else max(radius, 1))
        ]
        tile_bytes = estimate_tile_bytes(tile_shape, shape, halo, bytes_per_pixel)
        if (pixel_count <= max_pixels and tile_bytes <= max_bytes) or not candidates:
            return tuple(tile_shape)
        _, axis = min(candidates)
        tile_count = divide_rounding_up(shape[axis], tile_shape[axis] - 1)
        tile_shape[axis] = divide_rounding_up(shape[axis], tile_count)
