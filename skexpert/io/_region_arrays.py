"""Arrays on disk that are read by region. The functions here also accept arrays in memory."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .._core.lazy.file_arrays import iter_array_blocks
from .._core.lazy.regions import (
    Region,
    compute_chunk_group_shape,
    convert_to_local,
    get_region_shape,
    split_index,
    split_into_chunk_groups,
    split_region,
)
from .._core.typing import Array

#: The largest number of bytes that are read through one memory map.
_MAX_MAPPED_BYTES = 2**24


class RegionArray:
    """An array that reads only the indexed region. It is picklable and thread-safe.

    Parameters
    ----------
    read_region : callable
        Takes one non-empty, in-bounds slice per axis, and returns the values of that region.
    shape : sequence of int
    dtype : dtype
    chunks : sequence of int, optional
        The shape of the smallest unit that can be decoded. By default, single elements.
    """

    #: Estimators read such an array directly, rather than through the Dask array that wraps it.
    reads_files = True

    def __init__(
        self,
        read_region: Callable[[Region], Any],
        shape: Sequence[int],
        dtype: DTypeLike,
        chunks: Sequence[int] | None = None,
    ) -> None:
        self._read_region = read_region
        self.shape = tuple(map(int, shape))
        self.ndim = len(self.shape)
        self.dtype = np.dtype(dtype).newbyteorder("=")
        self.chunks = tuple(map(min, chunks or (1,) * self.ndim, self.shape, strict=True))

    def __getitem__(self, index: Any) -> NDArray:
        region, local_index = split_index(index, self.shape)
        region_shape = get_region_shape(region)
        block = np.empty(region_shape) if 0 in region_shape else self._read_region(region)
        return np.asarray(block, self.dtype)[local_index]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray:
        return np.asarray(self[:], dtype)


def wrap_chunked_array(array: Any) -> RegionArray:
    """Wrap a Zarr array or an h5py dataset."""
    # A Zarr array whose chunks vary in shape raises an error for ``chunks``.
    chunk_lengths = getattr(array, "read_chunk_sizes", None)
    chunks = [max(each, default=1) for each in chunk_lengths] if chunk_lengths else array.chunks
    return RegionArray(array.__getitem__, array.shape, array.dtype, chunks)


def open_raw_array(path: Path, offset: int, shape: Sequence[int], dtype: DTypeLike) -> RegionArray:
    """Return the uncompressed C-order array that starts at byte ``offset`` of a file."""
    return RegionArray(partial(_read_raw_region, path, offset, tuple(shape), dtype), shape, dtype)


def load_raw_array(path: Path, offset: int, shape: Sequence[int], dtype: DTypeLike) -> NDArray:
    """Return all of the array that `open_raw_array` describes, in its stored byte order."""
    values = np.fromfile(path, dtype, math.prod(shape), offset=offset)
    if values.size < math.prod(shape):
        raise ValueError("it is truncated")
    return values.reshape(shape)


def _read_raw_region(
    path: Path, offset: int, shape: tuple[int, ...], dtype: DTypeLike, region: Region
) -> NDArray:
    out = np.empty(get_region_shape(region), dtype)
    # A memory map keeps the accessed pages and their neighbors resident, so each is short-lived.
    mapped_shape = compute_chunk_group_shape(
        [1] * len(shape), shape, _MAX_MAPPED_BYTES / out.itemsize
    )
    with path.open("rb") as file:
        for part in split_region(region, mapped_shape):
            out[convert_to_local(part, region)] = np.memmap(file, dtype, "r", offset, shape)[part]
    return out


def permute_axes(data: Any, order: Sequence[int | None], flips: Sequence[int] = ()) -> Any:
    """Transpose an array to ``order``, then flip the new axes listed in ``flips``.

    None in ``order`` inserts an axis of length one. Axes missing from ``order`` must have length
    one, and are dropped.
    """
    if not isinstance(data, RegionArray):
        dropped_axes = [axis for axis in range(data.ndim) if axis not in order]
        data = data.transpose([axis for axis in order if axis is not None] + dropped_axes)
        index = [
            None if old_axis is None else slice(None, None, -1 if new_axis in flips else 1)
            for new_axis, old_axis in enumerate(order)
        ]
        return data[(*index, *[0] * len(dropped_axes))]
    shape = [1 if axis is None else data.shape[axis] for axis in order]
    chunks = [1 if axis is None else data.chunks[axis] for axis in order]
    return RegionArray(partial(_read_permuted, data, order, flips), shape, data.dtype, chunks)


def _read_permuted(
    data: RegionArray, order: Sequence[int | None], flips: Sequence[int], region: Region
) -> NDArray:
    source_region = [slice(0, 1)] * data.ndim
    for new_axis, (old_axis, span) in enumerate(zip(order, region, strict=True)):
        if old_axis is not None:
            length = data.shape[old_axis]
            flipped_span = slice(length - span.stop, length - span.start)
            source_region[old_axis] = flipped_span if new_axis in flips else span
    return permute_axes(data[tuple(source_region)], order, flips)


def select_index(data: Any, axis: int, index: int) -> Any:
    """Take one ``index`` along a non-negative ``axis``, and drop that axis."""
    other_axes = [other for other in range(data.ndim) if other != axis]
    return permute_axes(select_range(data, axis, slice(index, index + 1)), other_axes)


def select_range(data: Any, axis: int, span: slice) -> Any:
    """Take the in-bounds ``span``, with an explicit start and stop, along a non-negative axis."""
    if not isinstance(data, RegionArray):
        return data[(*[slice(None)] * axis, span)]
    shape = [*data.shape[:axis], span.stop - span.start, *data.shape[axis + 1 :]]
    return RegionArray(
        partial(_read_shifted, data, axis, span.start), shape, data.dtype, data.chunks
    )


def _read_shifted(data: RegionArray, axis: int, offset: int, region: Region) -> NDArray:
    span = slice(region[axis].start + offset, region[axis].stop + offset)
    return data[(*region[:axis], span, *region[axis + 1 :])]


def map_pixels(function: Callable[[NDArray], NDArray], data: Any) -> Any:
    """Apply a function of each pixel's values along the last axis, whose length may change."""
    if not isinstance(data, RegionArray):
        return function(data)
    probe = function(np.zeros((*[1] * (data.ndim - 1), data.shape[-1]), data.dtype))
    shape = (*data.shape[:-1], probe.shape[-1])
    chunks = (*data.chunks[:-1], probe.shape[-1])
    return RegionArray(partial(_read_mapped_pixels, function, data), shape, probe.dtype, chunks)


def _read_mapped_pixels(
    function: Callable[[NDArray], NDArray], data: RegionArray, region: Region
) -> NDArray:
    return function(data[region[:-1]])[..., region[-1]]


def select_channels(data: Any, index: slice | Sequence[int]) -> Any:
    """Index the last axis by a slice or a list."""
    return map_pixels(partial(_index_last_axis, index), data)


def _index_last_axis(index: Any, block: NDArray) -> NDArray:
    return block[..., index]


def cast_array(data: Any, dtype: DTypeLike) -> Any:
    """Convert an array to ``dtype``, without copying if it has that type."""
    if not isinstance(data, RegionArray):
        return data.astype(dtype, copy=False)
    return RegionArray(data.__getitem__, data.shape, dtype, data.chunks)


def concatenate_arrays(arrays: Sequence[Any], axis: int) -> Any:
    """Concatenate arrays along a non-negative ``axis``; lazily if any is a `RegionArray`."""
    if len(arrays) == 1:
        return arrays[0]
    if not any(isinstance(array, RegionArray) for array in arrays):
        return np.concatenate(arrays, axis)
    offsets = [0, *itertools.accumulate(array.shape[axis] for array in arrays)]
    shape = [*arrays[0].shape[:axis], offsets[-1], *arrays[0].shape[axis + 1 :]]
    dtype = np.result_type(*{array.dtype for array in arrays})
    read_region = partial(_read_concatenated, list(arrays), offsets, axis, dtype)
    return RegionArray(read_region, shape, dtype, getattr(arrays[0], "chunks", None))


def stack_arrays(arrays: Sequence[Any]) -> Any:
    """Stack arrays of one shape along a new first axis; lazily if any is a `RegionArray`."""
    return concatenate_arrays([permute_axes(a, [None, *range(a.ndim)]) for a in arrays], 0)


def _read_concatenated(
    arrays: list[Array], offsets: list[int], axis: int, dtype: np.dtype, region: Region
) -> NDArray:
    out = np.empty(get_region_shape(region), dtype)
    span = region[axis]
    for i in range(bisect.bisect(offsets, span.start) - 1, bisect.bisect_left(offsets, span.stop)):
        start = max(span.start, offsets[i])
        stop = min(span.stop, offsets[i + 1])
        source = (*region[:axis], slice(start - offsets[i], stop - offsets[i]), *region[axis + 1 :])
        target = (*[slice(None)] * axis, slice(start - span.start, stop - span.start))
        out[target] = arrays[i][source]
    return out


def iter_contiguous_blocks(data: Array) -> Iterator[NDArray]:
    """Yield an array's elements in C order, in contiguous blocks of bounded size."""
    return (np.ascontiguousarray(data[region]) for region in split_into_chunk_groups(data))


def iter_pixel_blocks(data: Array) -> Iterator[NDArray]:
    """Yield all of an array in blocks that span the last axis, without checking for NaN."""
    return (
        block for _, block in iter_array_blocks(data, n_axes=data.ndim - 1, require_finite=False)
    )
