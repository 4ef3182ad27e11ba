"""Lazy arrays and their tile-by-tile evaluation, whose memory does not grow with the image.

Lazy arrays form a graph in which each node declares the regions that it reads of its inputs. A
result is computed in layers of tiles along the first axis. A node that is too expensive to
recompute in every tile's halo is wrapped in a `WindowCachedArray`: the rows that a layer needs are
computed once, and freed when the layers have passed them.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..runtime.progress import report_progress
from ..runtime.threads import raise_if_cancelled
from ..typing import Array
from .regions import (
    Halo,
    Region,
    choose_tile_shape,
    compute_bounding_box,
    convert_to_global,
    convert_to_local,
    divide_rounding_up,
    get_region_shape,
    intersect_regions,
    make_full_region,
    split_shape,
)

#: Maps a region of a node to the region of one of its inputs that it reads.
type RegionMap = Callable[[Region], Region]
#: An input array of a node, and the node's `RegionMap` for it.
type Dependency = tuple[Array, RegionMap]


class LazyArray:
    """An array of shape ``(*spatial, n_channels)`` whose regions are computed when they are read.

    Parameters
    ----------
    compute : callable
        Maps a `Region` to its values, of shape ``(*get_region_shape(region), n_channels)``. The
        values must not depend on how the image is split into regions.
    shape : tuple of int
        The full shape, including the channel axis.
    halo : Halo
        The radius that ``compute`` reads around a region, accumulated over the upstream nodes up
        to the nearest `WindowCachedArray`.
    bytes_per_pixel : int, optional
        The peak memory of ``compute`` per pixel read. By default, twice that of its result.
    dtype : dtype, default=float32
        The type of the values.
    inputs : sequence of Dependency
        The regions that ``compute`` normally reads. It may read others, which is slower.
    chunk_shape : tuple of int, optional
        The shape of the grid cells of which any part costs as much as the complete cell.
    reserved_bytes : int, default=0
        The memory that it takes regardless of the region's size, such as for a cache.
    """

    #: Whether this node reads a file or a Dask array.
    reads_storage = False

    def __init__(
        self,
        compute: Callable[[Region], NDArray],
        shape: Sequence[int],
        halo: Halo,
        bytes_per_pixel: int | None = None,
        dtype: DTypeLike = np.float32,
        *,
        inputs: Sequence[Dependency] = (),
        chunk_shape: Sequence[int] | None = None,
        reserved_bytes: int = 0,
    ) -> None:
        self._compute = compute
        self.shape = tuple(shape)
        self.ndim = len(self.shape)
        self.dtype = np.dtype(dtype)
        self.halo = halo
        self.reserved_bytes = reserved_bytes
        self.bytes_per_pixel = bytes_per_pixel or 2 * self.dtype.itemsize * self.shape[-1]
        self.inputs = [
            (array, region_map) for array, region_map in inputs if isinstance(array, LazyArray)
        ]
        self.chunk_shape = None if chunk_shape is None else tuple(chunk_shape)

    def __getitem__(self, region: Region) -> NDArray:
        if any(span.step not in (None, 1) for span in region):
            raise IndexError(f"A LazyArray is indexed by slices without steps, got {region}.")
        axes = zip(region, self.shape[:-1], strict=True)
        return self._read(tuple(slice(*span.indices(length)[:2]) for span, length in axes))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray:
        return np.asarray(materialize_array(self), dtype=dtype)

    def _read(self, region: Region) -> NDArray:
        return self._compute(region)

    def get_tile_shape(self, region: Region) -> tuple[int, ...]:
        """Return the shape of the tiles in which to compute ``region``."""
        return choose_tile_shape(get_region_shape(region), self.halo, self.bytes_per_pixel)

    def get_tiles(self, region: Region) -> list[Region]:
        """Return the tiles in which to compute ``region``, in raster order."""
        tiles = split_shape(get_region_shape(region), self.get_tile_shape(region))
        return [convert_to_global(tile, region) for tile in tiles]


class WindowUpdate(NamedTuple):
    """The next window of a `WindowCachedArray`, and the part of it that is not cached yet."""

    window: Region
    missing: Region


class WindowCachedArray(LazyArray):
    """An array of which `iter_prefetched_tiles` caches a sliding window along the first axis.

    Regions outside the window are recomputed on each read.
    """

    def __init__(self, array: LazyArray) -> None:
        super().__init__(
            array.__getitem__,
            array.shape,
            halo=(0,) * (array.ndim - 1),
            bytes_per_pixel=array.dtype.itemsize * array.shape[-1],
            dtype=array.dtype,
            inputs=[(array, lambda region: region)],
        )
        self.array = array
        self.window: tuple[Region, NDArray] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "window": None}

    def _read(self, region: Region) -> NDArray:
        if window := self.window:
            cached_region, values = window
            if intersect_regions(region, cached_region) == region:
                return values[convert_to_local(region, cached_region)]
        return materialize_array(self.array, region=region)

    def plan_window_update(self, required: Region, bounds: Region) -> WindowUpdate | None:
        """Return the update that caches ``required`` within ``bounds``, or None if it is cached."""
        cached = self.window[0] if self.window else None
        if cached and intersect_regions(required, cached) == required:
            return None
        rows = required[0]
        start = rows.start
        if cached and cached[1:] == bounds[1:] and cached[0].start <= start < cached[0].stop:
            start = cached[0].stop
        min_new_rows, alignment = self.get_window_stride(bounds)
        stop = divide_rounding_up(max(rows.stop, start + min_new_rows), alignment) * alignment
        stop = min(stop, bounds[0].stop)
        return WindowUpdate(
            window=(slice(rows.start, stop), *bounds[1:]), missing=(slice(start, stop), *bounds[1:])
        )

    def get_window_stride(self, bounds: Region) -> tuple[int, int]:
        """Return the minimum row count that an update adds, and the alignment of the window's end.

        A smaller update would spend most of its time on its halo, or on partially used chunks.
        """
        alignment = self.array.chunk_shape[0] if self.array.chunk_shape else 1
        min_new_rows = 1 if alignment > 1 else self.array.get_tile_shape(bounds)[0]
        return min_new_rows, alignment

    def update_window(self, update: WindowUpdate) -> None:
        """Move the window to ``update.window``, computing only ``update.missing``."""
        window, missing = update
        retained = None
        if window != missing:
            retained = self._read((slice(window[0].start, missing[0].start), *window[1:])).copy()
        self.window = None  # Free the old window before allocating the new one.
        values = np.empty((*get_region_shape(window), self.shape[-1]), self.dtype)
        if retained is not None:
            values[: len(retained)] = retained
        del retained
        for tile in self.array.get_tiles(missing):
            raise_if_cancelled()
            values[convert_to_local(tile, window)] = self.array[tile]
        self.window = window, values


class SingleChannelView:
    """A view of a one-channel `LazyArray` without its channel axis."""

    def __init__(self, array: LazyArray) -> None:
        self.array = array
        self.shape = array.shape[:-1]
        self.ndim = array.ndim - 1
        self.dtype = array.dtype

    def __getitem__(self, region: Region) -> NDArray:
        return self.array[region][..., 0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray:
        return np.asarray(materialize_array(self), dtype=dtype)


def sort_graph_nodes(array: LazyArray) -> list[LazyArray]:
    """Return ``array`` and all its upstream lazy arrays in topological order, outputs first."""
    visited: dict[LazyArray, None] = {}

    def visit_node(node: LazyArray) -> None:
        for source, _ in node.inputs:
            if source not in visited:
                visit_node(source)
        visited[node] = None

    visit_node(array)
    return list(reversed(visited))


def compute_input_regions(
    array: LazyArray,
    region: Region,
    get_uncached: Callable[[WindowCachedArray, Region], Region | None] | None = None,
) -> dict[LazyArray, Region]:
    """Return the region of each upstream node that computing ``region`` of ``array`` reads.

    ``get_uncached(node, region)`` returns the part that a cached node still has to compute, if any.
    """
    required = {array: region}
    for node in sort_graph_nodes(array):
        node_region = required.get(node)
        if node_region and get_uncached and isinstance(node, WindowCachedArray):
            node_region = get_uncached(node, node_region)
        if not node_region:
            continue
        for source, region_map in node.inputs:
            source_region = region_map(node_region)
            previous_region = required.get(source, source_region)
            required[source] = compute_bounding_box([source_region, previous_region])
    return required


def iter_prefetched_tiles(array: LazyArray, tiles: Sequence[Region]) -> Iterator[Region]:
    """Yield ``tiles``, which are in raster order, each after caching the windows that it reads.

    Call it in the header of a ``for`` statement, so that an error frees the windows.
    """
    initial_windows = {
        node: node.window for node in sort_graph_nodes(array) if isinstance(node, WindowCachedArray)
    }
    bounds = compute_input_regions(array, compute_bounding_box(tiles)) if initial_windows else {}
    updates: dict[WindowCachedArray, WindowUpdate] = {}

    def plan_update(node: WindowCachedArray, required: Region) -> Region | None:
        update = node.plan_window_update(required, bounds[node])
        if update is None:
            return None
        updates[node] = update
        return update.missing

    try:
        for _, group in itertools.groupby(tiles, lambda tile: tile[0]):
            layer = list(group)
            compute_input_regions(array, compute_bounding_box(layer), plan_update)
            while updates:  # Upstream nodes are planned last, and must be updated first.
                node, update = updates.popitem()
                node.update_window(update)
            yield from layer
    finally:
        for node, window in initial_windows.items():
            node.window = window


def materialize_array(
    array: Array, verbose: int = 0, description: str = "Computing", region: Region | None = None
) -> NDArray:
    """Compute ``array``, or only ``region`` of it, tile by tile into a NumPy array."""
    if isinstance(array, SingleChannelView):
        return materialize_array(array.array, verbose, description, region)[..., 0]
    if not isinstance(array, LazyArray):
        return np.asarray(array if region is None else array[region])
    region = region or make_full_region(array.shape[:-1])
    if isinstance(array, WindowCachedArray):
        if array.window:
            return array[region]
        return materialize_array(array.array, verbose, description, region)
    tiles = array.get_tiles(region)
    if len(tiles) == 1:
        for _ in iter_prefetched_tiles(array, tiles):
            result = np.ascontiguousarray(array[region], dtype=array.dtype)
        return result
    result = np.empty((*get_region_shape(region), array.shape[-1]), array.dtype)
    with report_progress(description, len(tiles), verbose) as advance:
        for tile in iter_prefetched_tiles(array, tiles):
            raise_if_cancelled()
            result[convert_to_local(tile, region)] = array[tile]
            advance()
    return result
