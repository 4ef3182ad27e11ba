"""Dask, Zarr and h5py arrays as the source nodes of lazy arrays, and bounded reads of any array."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..finite_values import check_finite
from ..image import Image
from ..runtime.context import get_sample_name
from ..typing import Array
from .dask_arrays import (
    convert_to_dask,
    get_chunk_shape,
    read_region,
    unwrap_dask,
    wait_for_persisted_chunks,
)
from .operations import drop_channel_axis, map_overlap
from .points import compute_point_bounding_box, iter_point_batches
from .regions import (
    CHUNK_GROUP_MEMORY_FRACTION,
    Region,
    compute_chunk_group_shape,
    convert_to_global,
    get_working_memory,
    make_full_region,
    split_into_tiles,
    split_region,
)
from .tiling import LazyArray, SingleChannelView, WindowCachedArray, iter_prefetched_tiles

#: The maximum size of one read, unless a single chunk is larger.
_MAX_READ_BYTES = 2**24
#: The working memory that a consumer of `iter_array_blocks` is assumed to need.
_SCAN_BYTES_PER_PIXEL = 64


class ChunkedSourceArray(LazyArray):
    """A lazy array that reads any sliceable array in groups of complete chunks.

    Unless ``name`` is None, each read is validated by `check_finite`, whose errors use that name.
    """

    reads_storage = True

    def __init__(self, data: Array, n_axes: int, name: str | None) -> None:
        shape = (*data.shape, 1)[: n_axes + 1]
        dtype = np.dtype(data.dtype).newbyteorder("=")
        chunk_shape = get_chunk_shape(data)
        super().__init__(
            np.asarray,
            shape,
            halo=(0,) * n_axes,
            bytes_per_pixel=3 * dtype.itemsize * shape[-1],
            dtype=dtype,
            chunk_shape=chunk_shape and tuple(map(min, chunk_shape, shape[:-1], strict=False)),
        )
        self.data = data
        self.name = name
        wait_for_persisted_chunks(data)

    def __getstate__(self) -> dict[str, Any]:
        h5py = sys.modules.get("h5py")
        if not (h5py and isinstance(self.data, h5py.Dataset)):
            return vars(self)
        return {**vars(self), "data": _HDF5DatasetReference(self.data)}

    def _read(self, region: Region) -> NDArray:
        block = read_region(self.data, region)
        if self.name:
            check_finite(block, self.name)
        return block if block.ndim == self.ndim else block[..., np.newaxis]

    def get_tile_shape(self, region: Region) -> tuple[int, ...]:
        max_bytes = min(_MAX_READ_BYTES, CHUNK_GROUP_MEMORY_FRACTION * get_working_memory())
        max_pixels = max_bytes / self.dtype.itemsize / self.shape[-1]
        chunk_shape = self.chunk_shape or (1,) * len(region)
        return compute_chunk_group_shape(chunk_shape, self.shape[:-1], max_pixels)

    def get_tiles(self, region: Region) -> list[Region]:
        return split_region(region, self.get_tile_shape(region))


class _HDF5DatasetReference:
    """A picklable substitute for an h5py data set, which reopens it when it is unpickled."""

    def __init__(self, dataset: Any) -> None:
        self.path = dataset.file.filename
        self.name = dataset.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_hdf5_dataset, (self.path, self.name)


def _open_hdf5_dataset(path: str, name: str) -> Array:
    """Open the data set ``name`` of an HDF5 file for reading."""
    import h5py

    return h5py.File(path, "r")[name]


def ensure_channel_axis(
    data: Array, n_axes: int, name: str | None = None, require_finite: bool = True
) -> Array:
    """Return ``data``, with ``n_axes`` spatial axes, as a NumPy or lazy array with a channel axis.

    With ``require_finite``, reads from storage are validated, and errors call the array ``name``.
    """
    data = unwrap_dask(data)
    if isinstance(data, np.ndarray):
        return data if data.ndim > n_axes else data[..., np.newaxis]
    if isinstance(data, SingleChannelView) and data.ndim == n_axes:
        return data.array
    if isinstance(data, LazyArray) and data.ndim == n_axes + 1:
        return data
    if isinstance(data, SingleChannelView | LazyArray):  # Its last axis is being reinterpreted.
        data = convert_to_dask(data)
    name = (name or get_sample_name()) if require_finite else None
    return WindowCachedArray(ChunkedSourceArray(data, n_axes, name))


def get_channel_array(image: Image) -> Array:
    """Return ``image.data`` as a NumPy or lazy array of shape ``(*spatial, n_channels)``."""
    return ensure_channel_axis(image.data, len(image.spatial_shape))


def cache_image_reads(image: Image) -> Image:
    """Return ``image`` with a read cache that all operations on the returned image share."""
    data = get_channel_array(image)
    source = image.source
    if source is not None:
        source = ensure_channel_axis(source, len(image.spatial_shape))
    return image.replace(
        data=data if image.channel_axis else drop_channel_axis(data), source=source
    )


def iter_array_blocks(
    data: Array, name: str | None = None, n_axes: int | None = None, require_finite: bool = True
) -> Iterator[tuple[Region, NDArray]]:
    """Yield ``(region, values)`` for bounded blocks that cover ``data``, reading each chunk once.

    ``values`` has a complete channel axis last. By default, that is the last axis of a `LazyArray`,
    and a new axis for other arrays. The other parameters are those of `ensure_channel_axis`.
    """
    n_axes = n_axes or len(data.shape) - isinstance(data, LazyArray)
    array = ensure_channel_axis(data, n_axes, name, require_finite)
    array = array.array if isinstance(array, WindowCachedArray) else array
    full_region = make_full_region(array.shape[:-1])
    tiles = (
        iter_prefetched_tiles(array, array.get_tiles(full_region))
        if isinstance(array, LazyArray)
        else [full_region]
    )
    for tile in tiles:
        values = array[tile]
        for block in split_into_tiles(values.shape[:-1], (0,) * len(tile), _SCAN_BYTES_PER_PIXEL):
            yield convert_to_global(block, tile), values[block]


def map_elementwise(
    data: Array, n_axes: int, function: Callable[[NDArray], NDArray], dtype: DTypeLike
) -> Array:
    """Apply an elementwise ``function``: at once to a NumPy array, else lazily through Dask."""
    if isinstance(data, np.ndarray):
        return function(data).astype(dtype, copy=False)
    array = ensure_channel_axis(data, n_axes)
    result = map_overlap(function, array, array.shape[-1], (0,) * n_axes, dtype=dtype)
    return convert_to_dask(result if len(data.shape) > n_axes else drop_channel_axis(result))


def read_point_values(data: Array, points: NDArray) -> NDArray:
    """Return ``data`` at ``points`` of shape (n_axes, n_points), computing only nearby regions."""
    array = ensure_channel_axis(data, len(points))
    if not isinstance(array, LazyArray):
        return data[tuple(points)]
    values = np.empty((points.shape[1], array.shape[-1]), array.dtype)
    for indices in iter_point_batches(array, points):
        batch = points[:, indices]
        local_points = batch - batch.min(axis=1, keepdims=True)
        values[indices] = array[compute_point_bounding_box(batch)][tuple(local_points)]
    return values.reshape(len(values), *data.shape[len(points) :])
