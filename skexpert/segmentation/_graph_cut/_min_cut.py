"""The exact minimum cut of a pixel grid, with as little as possible left to the general solver.

1. Neighbors equalize their excess by pushing flow, which preserves the minimum cut. Most edges
   between a pixel with excess and one without become saturated, and so cost nothing to cut.
2. Each pixel is assigned to the source side if its excess is positive. That is optimal except at
   *conflicts*: cut edges that are not saturated.
3. PyMaxflow cuts a band around the conflicts, component by component, without the edges that leave
   the band. Dropping edges can only lower the minimum, so if none of them is a conflict afterwards
   the whole cut is optimal. Otherwise the band is widened there.

Capacities are integers and the smallest optimal source side is unique, so the result depends on
none of the constants below.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..._core.lazy.regions import Region, get_region_shape, split_shape
from ..._core.memory import check_memory_limit
from ..._core.runtime.threads import map_in_threads, raise_if_cancelled
from . import _grid_flow, _maxflow

#: The end of the message of a cut that exceeds ``max_memory``.
MEMORY_ADVICE = "To cut overlapping blocks instead, set block_shape, or make it smaller."
MEMORY_LIMIT_NAME = "the memory available to it (see max_memory)"

#: The shape of the tiles in which flow is pushed, by the number of axes.
_TILE_SHAPES = {2: (128, 1024), 3: (32, 32, 512)}
_SWEEPS_PER_PASS = 16
_MAX_PASSES = 32
#: With more pixels per conflict, cutting the band is faster than another pass.
_PIXELS_PER_CONFLICT = 4000
#: Passes stop once they leave more than this fraction of the previous pass's conflicts.
_MAX_REMAINING_FRACTION = 0.95
#: Small components are combined into PyMaxflow graphs of at least this many nodes.
_MIN_BATCH_NODES = 2**13
#: The number of pixels whose edges are examined at once.
_CHUNK_PIXEL_COUNT = 2**18


def estimate_grid_bytes(shape: tuple[int, ...], dtype: DTypeLike) -> int:
    """Return the bytes of a `GridGraph`, without the PyMaxflow graph of its band."""
    return math.prod(shape) * (np.dtype(dtype).itemsize * (1 + 2 * len(shape)) + 14)


class GridGraph:
    """A graph on the face neighbors of a 2-D or 3-D grid, with int32 or int64 capacities.

    Attributes
    ----------
    excess : ndarray of shape ``shape``
        Each pixel's decrease in cost on the source side.
    residual : ndarray of shape (ndim, 2, *shape)
        ``[axis, 0]`` is the cost of having a pixel on the source side and the next along the axis
        off it; ``[axis, 1]`` that of the reverse. Both must stay zero for the axis's last pixels.
    """

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike, n_threads: int) -> None:
        self.shape = shape
        self.excess = np.zeros(shape, dtype)
        self.residual = np.zeros((len(shape), 2, *shape), dtype)
        self._excess = self.excess.reshape(-1)
        self._residual = self.residual.reshape(len(shape), 2, -1)
        self._strides = np.array([math.prod(shape[a + 1 :]) for a in range(len(shape))], np.intp)
        self._n_threads = n_threads

    def compute_min_cut(self, max_bytes: int) -> NDArray:
        """Return the smallest optimal source side as a mask. This overwrites the capacities.

        ``max_bytes`` limits the memory of each graph given to PyMaxflow.
        """
        # PyMaxflow counts each edge twice, in a 32-bit integer.
        max_bytes = min(max_bytes, _maxflow.estimate_graph_bytes(0, 2**30 - 1))
        band = np.zeros(self._excess.size, np.uint8)
        is_source, seeds = self._equalize_excess(band)
        queue = np.empty(band.size, np.intp)
        node_ids = np.empty(band.size, np.int32)
        radius = 2
        while len(seeds):
            _grid_flow.widen_band(band, self._residual, self._strides, seeds, radius, queue)
            component_ends = _grid_flow.list_components(
                band, self._residual, self._strides, seeds, queue
            )
            for nodes in _iter_batches(queue, component_ends):
                raise_if_cancelled()
                is_source[nodes] = self._cut_components(nodes, band, node_ids, max_bytes)
            seeds = self._find_conflicts(is_source, band)
            # Once the band is much of the grid, one cut of it all is cheaper than several more.
            full_bytes = _maxflow.estimate_graph_bytes(band.size, band.size * len(self.shape))
            cuts_whole_grid = full_bytes <= max_bytes and component_ends[-1] > band.size / 4
            radius = band.size if cuts_whole_grid else 2 * radius
        return is_source.reshape(self.shape)

    def _equalize_excess(self, band: NDArray) -> tuple[NDArray, NDArray]:
        """Push flow while that removes conflicts; return the source mask and the conflicts."""
        previous_count = math.inf
        for index in range(_MAX_PASSES):
            tiles = split_shape(self.shape, _TILE_SHAPES[len(self.shape)], staggered=index % 2 == 1)
            map_in_threads(self._diffuse_tile, tiles, self._n_threads)
            is_source = self._excess > 0
            seeds = self._find_conflicts(is_source, band)
            has_stalled = len(seeds) > _MAX_REMAINING_FRACTION * previous_count
            if has_stalled or len(seeds) * _PIXELS_PER_CONFLICT < band.size:
                break
            previous_count = len(seeds)
        return is_source, seeds

    def _diffuse_tile(self, region: Region) -> None:
        """Push flow along the edges inside ``region``."""
        start = int(np.dot([part.start for part in region], self._strides))
        depth, height, width = (1, *get_region_shape(region))[-3:]
        _grid_flow.diffuse_excess(
            self._excess,
            self._residual,
            self._strides,
            start,
            depth,
            height,
            width,
            _SWEEPS_PER_PASS,
        )

    def _find_conflicts(self, is_source: NDArray, band: NDArray) -> NDArray:
        """Return the first pixel of each conflict that does not lie inside the band."""

        def find_in_chunk(start: int) -> NDArray:
            is_conflict = np.zeros(min(_CHUNK_PIXEL_COUNT, is_source.size - start), np.uint8)
            _grid_flow.mark_conflicts(
                is_source.view(np.uint8), band, self._residual, self._strides, start, is_conflict
            )
            return start + np.flatnonzero(is_conflict.view(bool))

        return np.concatenate(
            map_in_threads(
                find_in_chunk, range(0, is_source.size, _CHUNK_PIXEL_COUNT), self._n_threads
            )
        )

    def _cut_components(
        self, nodes: NDArray, band: NDArray, node_ids: NDArray, max_bytes: int
    ) -> NDArray:
        """Return the source mask of ``nodes``, which are whole components and get sorted."""
        max_edges = len(nodes) * len(self.shape)
        check_memory_limit(
            _maxflow.estimate_graph_bytes(len(nodes), max_edges),
            max_bytes,
            f"Cutting {len(nodes):,} pixels that depend on one another",
            MEMORY_LIMIT_NAME,
            MEMORY_ADVICE,
        )
        nodes.sort()
        node_ids[nodes] = np.arange(len(nodes), dtype=np.int32)
        return _maxflow.find_source_side(
            self._excess[nodes], max_edges, self._iter_edges(nodes, band, node_ids)
        )

    def _iter_edges(
        self, nodes: NDArray, band: NDArray, node_ids: NDArray
    ) -> Iterator[_maxflow.Edges]:
        """Yield, in chunks, the edges of nonzero capacity between ``nodes``."""
        for start in range(0, len(nodes), _CHUNK_PIXEL_COUNT):
            chunk = nodes[start : start + _CHUNK_PIXEL_COUNT]
            for (forward, backward), stride in zip(self._residual, self._strides, strict=True):
                first = chunk[(forward[chunk] | backward[chunk]) != 0]
                first = first[band[first + stride] != 0]
                yield node_ids[first], node_ids[first + stride], forward[first], backward[first]


def _iter_batches(queue: NDArray, component_ends: NDArray) -> Iterator[NDArray]:
    """Split ``queue`` between components, into batches of at least `_MIN_BATCH_NODES`."""
    start = 0
    while start < component_ends[-1]:
        stop = component_ends[
            min(
                int(np.searchsorted(component_ends, start + _MIN_BATCH_NODES)),
                len(component_ends) - 1,
            )
        ]
        yield queue[start:stop]
        start = stop
