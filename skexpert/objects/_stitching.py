"""Labeling block by block, with one id for an object that crosses blocks.

Each block is labeled together with the first layer of pixels of the next block along each axis.
An object's part in one block is a fragment. Fragments that overlap in a shared layer are joined.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from .._core.lazy.dask_arrays import convert_to_dask
from .._core.lazy.operations import BlockwiseArray, drop_channel_axis
from .._core.lazy.regions import (
    Region,
    convert_to_local,
    divide_rounding_up,
    expand_region,
    get_region_shape,
    get_working_memory,
    make_full_region,
)
from .._core.object_ids import ID_DTYPE
from .._core.typing import Array
from . import _stitching_kernels as kernels
from ._blocks import BlockGrid, BlockReader

#: The fraction of ``working_memory`` for compressed blocks. Those that exceed it are recomputed.
_CACHE_MEMORY_FRACTION = 1 / 4
#: The memory of stitching, in bytes per pixel of a block.
STITCHING_BYTES_PER_PIXEL = 12
_ZSTD_LEVEL = 1
#: The first pixel of a fragment that has no pixel in its block.
_NO_PIXEL = np.iinfo(np.int64).max


class _LabeledBlock(NamedTuple):
    """What stitching needs of one block. Arrays have an element per fragment."""

    sizes: NDArray
    #: Flat indices into the complete image.
    first_pixels: NDArray
    #: The compressed first and last layers along each axis.
    layers: list[tuple[bytes, bytes]]
    #: The compressed labels of a lazy array's block, if they fit in the cache.
    cached_labels: bytes | None
    details: Any


class StitchedLabels:
    """The objects of an image that is labeled block by block, numbered from 1 in raster order.

    Parameters
    ----------
    label_region : callable
        Maps a region to ``(labels, details)``. The labels are small non-negative integers, and must
        be the same on every call.
    grid : BlockGrid
        The blocks.
    min_overlap : float, default=0
        Two fragments are joined if their overlap in the shared layer exceeds this fraction of the
        smaller one's area there.

    Attributes
    ----------
    sizes : ndarray
        The pixel count of each object. Element 0, for the background, is 0.
    block_objects : list of ndarray
        Per block, the object of each of its labels.
    block_details : list
        Per block, the ``details`` that ``label_region`` returned.
    """

    def __init__(
        self,
        label_region: Callable[[Region], tuple[NDArray, Any]],
        grid: BlockGrid,
        min_overlap: float = 0,
    ) -> None:
        self._grid = grid
        self._label_region = label_region
        self._labels = labels = None if grid.is_lazy else np.empty(grid.shape, ID_DTYPE)
        shape = grid.shape
        cache_bytes_per_pixel = _CACHE_MEMORY_FRACTION * get_working_memory() / math.prod(shape)

        def label_block(region: Region) -> _LabeledBlock:
            extended, details = label_region(_extend_region(region, shape))
            extended = extended.astype(ID_DTYPE, copy=False)
            core = np.ascontiguousarray(extended[make_full_region(get_region_shape(region))])
            cached_labels = None
            if labels is not None:
                labels[region] = core
            elif len(compressed := _compress_labels(core)) <= cache_bytes_per_pixel * core.size:
                cached_labels = compressed
            sizes, first_pixels = _count_fragments(core, int(extended.max()), region, shape)
            layers = [
                (_compress_labels(view[0]), _compress_labels(view[-1]))
                for view in (np.moveaxis(extended, axis, 0) for axis in range(len(shape)))
            ]
            return _LabeledBlock(sizes, first_pixels, layers, cached_labels, details)

        blocks = grid.map_blocks(label_block, grid.regions)
        offsets = np.cumsum([0] + [len(block.sizes) for block in blocks])
        components = _join_fragments(blocks, offsets, grid, min_overlap)
        first_pixels = np.full(components.max(initial=-1) + 1, _NO_PIXEL)
        np.minimum.at(first_pixels, components, np.concatenate([b.first_pixels for b in blocks]))
        objects = np.empty(len(first_pixels), np.int64)
        objects[first_pixels.argsort()] = np.arange(1, len(objects) + 1)
        objects[first_pixels == _NO_PIXEL] = 0
        objects = objects[components]
        fragment_sizes = np.concatenate([block.sizes for block in blocks])
        self.sizes = np.bincount(objects, fragment_sizes, minlength=1).astype(np.int64)
        self.block_objects = [np.append(0, part) for part in np.split(objects, offsets[1:-1])]
        self.block_details = [block.details for block in blocks]
        self._cached_labels = [block.cached_labels for block in blocks]

    def assemble_labels(self, min_size: int = 0, groups: NDArray | None = None) -> Array:
        """Return the uint32 label image, as a Dask array if the input is lazy. Call it once.

        ``groups`` gives, per object, the first object of the group that it is merged into. Objects
        or groups with under ``min_size`` pixels are removed, and the rest are numbered from 1.
        """
        groups = np.arange(len(self.sizes)) if groups is None else groups
        is_kept = np.bincount(groups, self.sizes) >= max(min_size, 1)
        if np.count_nonzero(is_kept) > np.iinfo(ID_DTYPE).max:
            raise ValueError(f"There are {is_kept.sum()} objects, too many for {ID_DTYPE} ids.")
        ids = (np.cumsum(is_kept) * is_kept).astype(ID_DTYPE)[groups]
        lookups = [ids[objects] for objects in self.block_objects]
        if (labels := self._labels) is None:
            return self._make_lazy_labels(lookups)

        def renumber_block(index: int) -> None:
            block = labels[self._grid.regions[index]]
            kernels.renumber_labels(np.array(block, copy=False, ndmin=3), lookups[index])

        self._grid.map_blocks(renumber_block, range(len(lookups)))
        return labels

    def _make_lazy_labels(self, lookups: Sequence[NDArray]) -> Array:
        """Return a Dask array that maps the labels of each block through its lookup table."""
        shape = self._grid.shape
        label_region = self._label_region
        starts = [tuple(span.start for span in region) for region in self._grid.regions]
        blocks = dict(zip(starts, zip(lookups, self._cached_labels, strict=True), strict=True))

        def compute_block(region: Region) -> NDArray:
            lookup, cached_labels = blocks[tuple(span.start for span in region)]
            block_shape = get_region_shape(region)
            if cached_labels is None:
                extended, _ = label_region(_extend_region(region, shape))
                labels = extended[make_full_region(block_shape)]
            else:
                labels = _decompress_labels(cached_labels).reshape(block_shape)
            return lookup[labels][..., np.newaxis]

        block_shape = self._grid.block_shape
        array = BlockwiseArray(
            compute_block, (*shape, 1), block_shape, STITCHING_BYTES_PER_PIXEL, ID_DTYPE, inputs=[]
        )
        array.reads_storage = True
        return convert_to_dask(drop_channel_axis(array))


def label_blocks(
    function: Callable[[NDArray], NDArray],
    data: Array,
    halo: Sequence[int],
    block_shape: Sequence[int],
    *,
    min_overlap: float = 0.5,
    min_size: int = 0,
    bytes_per_pixel: float = 64,
    n_jobs: int | None = None,
) -> Array:
    """Label each block of ``data`` with ``function``, and unify the ids across the blocks.

    The result depends on ``block_shape`` and ``halo`` alone: not on threads, on chunks, or on
    whether ``data`` is in memory. Lazy data is read at once, on the active cluster if there is one.

    Parameters
    ----------
    function : callable
        Maps an array ``(*spatial, n_channels)`` to non-negative integer ids ``(*spatial)``, with 0
        for the background. It must be deterministic and thread-safe.
    data : array of shape (*spatial) or (*spatial, n_channels)
        A NumPy, Dask, Zarr or h5py array, or a `LazyArray`.
    halo : sequence of int
        Per spatial axis, the pixels of context that ``function`` gets around a block.
    block_shape : sequence of int
        The shape of a block without its halo.
    min_overlap : float, default=0.5
        Two objects of adjacent blocks are joined if their overlap in the blocks' shared layer of
        pixels exceeds this fraction of the smaller one. 0 is exact for connected components.
    min_size : int, default=0
        Objects with fewer pixels, after joining, are removed.
    bytes_per_pixel : float, default=64
        The peak memory of ``function``, which limits the number of concurrent blocks.
    n_jobs : int, optional
        The number of threads. None uses every core.

    Returns
    -------
    ndarray or Dask array of shape (*spatial)
        uint32 ids from 1, in the raster order of the objects' first pixels. Dask for lazy ``data``.
    """
    reader = BlockReader(data, len(halo))

    def label_region(region: Region) -> tuple[NDArray, None]:
        expanded, _ = expand_region(region, tuple(halo), reader.shape)
        labels = function(reader.read(expanded))[convert_to_local(region, expanded)]
        if labels.max() > labels.size:
            labels = np.union1d(np.zeros(1, labels.dtype), labels).searchsorted(labels)
        return labels, None

    grid = BlockGrid(reader, bytes_per_pixel + STITCHING_BYTES_PER_PIXEL, n_jobs, block_shape)
    return StitchedLabels(label_region, grid, min_overlap).assemble_labels(min_size)


def _extend_region(region: Region, shape: Sequence[int]) -> Region:
    """Return ``region`` with one more pixel at the end of each axis, clipped to ``shape``."""
    axes = zip(region, shape, strict=True)
    return tuple(slice(span.start, min(span.stop + 1, length)) for span, length in axes)


def _compress_labels(labels: NDArray) -> bytes:
    return bytes(imagecodecs.zstd_encode(np.ascontiguousarray(labels), _ZSTD_LEVEL))


def _decompress_labels(data: bytes) -> NDArray:
    return np.frombuffer(imagecodecs.zstd_decode(data), ID_DTYPE)


def _count_fragments(
    labels: NDArray, label_count: int, region: Region, shape: Sequence[int]
) -> tuple[NDArray, NDArray]:
    """Return the size and the first pixel of each label from 1 in the block ``region``."""
    sizes, first_indices = kernels.count_fragments(labels.ravel(), label_count)
    positions = np.unravel_index(first_indices, labels.shape)
    positions = tuple(local + span.start for local, span in zip(positions, region, strict=True))
    first_pixels = np.where(sizes > 0, np.ravel_multi_index(positions, shape), _NO_PIXEL)
    return sizes[1:], first_pixels[1:]


def _join_fragments(
    blocks: Sequence[_LabeledBlock], offsets: NDArray, grid: BlockGrid, min_overlap: float
) -> NDArray:
    """Return the component of each fragment. Those of block ``i`` start at ``offsets[i]``."""
    block_counts = tuple(map(divide_rounding_up, grid.shape, grid.block_shape, strict=True))
    edges = [np.empty((2, 0), np.int64)]
    for index, position in enumerate(np.ndindex(block_counts)):
        for axis in np.flatnonzero(position):
            previous = index - math.prod(block_counts[axis + 1 :])
            _, last_layer = blocks[previous].layers[axis]
            first_layer, _ = blocks[index].layers[axis]
            pairs = _match_layers(
                _decompress_labels(last_layer), _decompress_labels(first_layer), min_overlap
            )
            edges.append(pairs - 1 + offsets[[previous, index], np.newaxis])
    rows, columns = np.concatenate(edges, axis=1)
    graph = sparse.coo_array((np.ones(len(rows), bool), (rows, columns)), (offsets[-1],) * 2)
    return sparse.csgraph.connected_components(graph, directed=False)[1]


def _match_layers(first: NDArray, second: NDArray, min_overlap: float) -> NDArray:
    """Return the (2, n_pairs) labels to join, given two labelings of the same pixels."""
    is_shared = (first > 0) & (second > 0)
    base = int(second.max()) + 1
    keys = first[is_shared].astype(np.int64) * base + second[is_shared]
    keys, overlaps = np.unique(keys, return_counts=True)
    pairs = np.array(np.divmod(keys, base))
    min_sizes = np.minimum(np.bincount(first)[pairs[0]], np.bincount(second)[pairs[1]])
    return pairs[:, overlaps > min_overlap * min_sizes]
