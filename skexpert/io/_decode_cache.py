"""A disk cache of decoded pixels, for files whose chunks span whole rows or sections."""

import math
import os
import shutil
import tempfile
import threading
import weakref
from contextlib import suppress
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from .._core.lazy.regions import (
    Region,
    align_to_grid,
    compute_chunk_group_shape,
    convert_to_local,
    get_region_shape,
    split_region,
)
from ._region_arrays import RegionArray

#: Chunks are cached if they span a whole axis of more than this many pixels.
_MIN_SPANNED_LENGTH = 256
#: The number of values that are decoded and cached together, unless one chunk has more.
_BLOCK_SIZE = 2**20


def cache_decoded_chunks(data: RegionArray) -> RegionArray:
    """Return an array that decodes each wide chunk at most a few times, in any access order."""
    lengths = zip(data.chunks, data.shape, strict=True)
    if not any(chunk_length == length > _MIN_SPANNED_LENGTH for chunk_length, length in lengths):
        return data
    return RegionArray(_DecodeCache(data).read_region, data.shape, data.dtype, data.chunks)


class _DecodeCache:
    """Reads directly until the decoded but discarded values outnumber those of the whole array.

    From then on, decoded blocks are stored in an anonymous temporary file, which may take half of
    the free disk space. A copy in another process starts empty.
    """

    def __init__(self, data: RegionArray) -> None:
        self.data = data
        self.block_shape = compute_chunk_group_shape(data.chunks, data.shape, _BLOCK_SIZE)
        self._reset()

    def _reset(self) -> None:
        self._process_id = os.getpid()
        self._lock = threading.Lock()
        self._discarded_count = 0
        self._file: IO[bytes] | None = None
        self._available_bytes = math.inf
        #: The byte offset of each cached block, by the index of its first element.
        self._offsets: dict[tuple[int, ...], int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _DecodeCache, (self.data,)

    def read_region(self, region: Region) -> NDArray:
        """Return the values of ``region``."""
        if self._process_id != os.getpid():
            self._reset()
        shape = self.data.shape
        region_shape = get_region_shape(region)
        if self._discarded_count <= math.prod(shape):
            decoded_shape = get_region_shape(align_to_grid(region, self.data.chunks, shape))
            self._discarded_count += math.prod(decoded_shape) - math.prod(region_shape)
            return self.data[region]
        out = np.empty(region_shape, self.data.dtype)
        for part in split_region(region, self.block_shape):
            block_region = align_to_grid(part, self.block_shape, shape)
            out[convert_to_local(part, region)] = self._read_from_block(part, block_region)
        return out

    def _read_from_block(self, part: Region, block_region: Region) -> NDArray:
        key = tuple(span.start for span in block_region)
        local_part = convert_to_local(part, block_region)
        with self._lock:
            if self._file and key in self._offsets:
                layout: Any = (self._offsets[key], get_region_shape(block_region))
                return np.memmap(self._file, self.data.dtype, "r", *layout)[local_part]
        if self._available_bytes <= 0:
            return self.data[part]
        block = np.ascontiguousarray(self.data[block_region])
        with self._lock:
            if key not in self._offsets and self._available_bytes > 0:
                self._store_block(key, block)
        return block[local_part]

    def _store_block(self, key: tuple[int, ...], block: NDArray) -> None:
        available_bytes = self._available_bytes
        remaining_bytes = 0.0
        with suppress(OSError):  # Without a writable disk, reading is only slower.
            if not self._file:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
                available_bytes = shutil.disk_usage(tempfile.gettempdir()).free // 2
            offset = self._file.seek(0, os.SEEK_END)
            if block.nbytes <= available_bytes and self._file.write(block.data) == block.nbytes:
                self._offsets[key] = offset
                remaining_bytes = available_bytes - block.nbytes
        self._available_bytes = remaining_bytes
