"""Reading an image in blocks, and processing them on threads or on a Dask cluster."""

import itertools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core.lazy.dask_arrays import get_active_client, get_chunk_shape, is_lazy, map_tasks
from .._core.lazy.file_arrays import ensure_channel_axis
from .._core.lazy.regions import Region, divide_rounding_up, get_working_memory, split_shape
from .._core.lazy.tiling import materialize_array
from .._core.runtime.threads import get_thread_count, map_in_threads
from .._core.typing import Array

#: The preferred pixel count of a block in memory, by the number of axes.
_BLOCK_PIXELS = {2: 2**20, 3: 2**22}
#: The same for a lazy array, whose halos cost complete chunks.
_LAZY_BLOCK_PIXELS = 2**24
#: The fraction of ``working_memory`` that one block may take.
_BLOCK_MEMORY_FRACTION = 1 / 4
#: The minimum length of a block in pixels. Thinner blocks would consist mostly of halo.
_MIN_BLOCK_LENGTH = 8


class BlockReader:
    """Thread-safe reads of an array in memory, in a file or in a Dask graph.

    Attributes
    ----------
    shape : tuple of int
        The spatial shape.
    n_channels : int
        The number of channels: 1 without a channel axis.
    is_lazy : bool
        Whether the array is not in memory.
    chunk_shape : tuple of int
        The spatial shape of its chunks; ones if it has none.
    """

    def __init__(self, data: Array, n_axes: int) -> None:
        self.shape = tuple(data.shape[:n_axes])
        self.is_lazy = is_lazy(data)
        self.chunk_shape = (get_chunk_shape(data) or (1,) * n_axes)[:n_axes]
        self._array = ensure_channel_axis(data, n_axes, require_finite=False)
        self.n_channels = self._array.shape[-1]
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def read(self, region: Region) -> NDArray:
        """Return the values in ``region``, with a channel axis last."""
        # A lazy array is multithreaded itself, and concurrent reads would evict its caches.
        with self._lock:
            return materialize_array(self._array, region=region)


class BlockGrid:
    """The blocks of the array of ``reader``, for a task that needs ``bytes_per_pixel``.

    By default, blocks consist of complete chunks and fit in ``working_memory``. A task that also
    reads an array in memory unsets ``allow_cluster``, since every worker would get a copy of it.

    Attributes
    ----------
    shape, block_shape : tuple of int
        The shapes of the array and of a block.
    regions : list of Region
        The blocks, in raster order.
    is_lazy : bool
        Whether the array is not in memory.
    """

    def __init__(
        self,
        reader: BlockReader,
        bytes_per_pixel: float,
        n_jobs: int | None,
        block_shape: Sequence[int] | None = None,
        allow_cluster: bool = True,
    ) -> None:
        get_thread_count(n_jobs)  # Validates it.
        self.shape = reader.shape
        self.is_lazy = reader.is_lazy
        block_shape = block_shape or _choose_block_shape(reader, bytes_per_pixel)
        self.block_shape = tuple(map(min, block_shape, self.shape, strict=True))
        self.regions = split_shape(self.shape, self.block_shape)
        self._n_jobs = n_jobs
        self._may_use_cluster = allow_cluster and reader.is_lazy
        block_bytes = bytes_per_pixel * math.prod(self.block_shape)
        self._max_thread_count = max(int(get_working_memory() // block_bytes), 1)

    def map_blocks[T, R](self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Apply ``function`` to one item per block, on the active cluster if the array is lazy."""
        n_jobs = self._n_jobs
        max_thread_count = self._max_thread_count

        def map_batch(batch: Sequence[T]) -> list[R]:
            return map_in_threads(function, batch, min(get_thread_count(n_jobs), max_thread_count))

        if not (self._may_use_cluster and (client := get_active_client())):
            return map_batch(items)
        # A worker runs one task at a time, on all of its threads.
        batch_size = max(client.nthreads().values(), default=1)
        batches = itertools.batched(items, batch_size, strict=False)
        return list(itertools.chain.from_iterable(map_tasks(map_batch, batches)))


def _choose_block_shape(reader: BlockReader, bytes_per_pixel: float) -> tuple[int, ...]:
    """Return a compact block shape: a multiple of the chunk shape, unless that is too large."""
    shape = reader.shape
    max_pixels = _BLOCK_MEMORY_FRACTION * get_working_memory() / bytes_per_pixel
    preferred_pixels = _LAZY_BLOCK_PIXELS if reader.is_lazy else _BLOCK_PIXELS[len(shape)]
    lengths = [
        min(divide_rounding_up(_MIN_BLOCK_LENGTH, chunk_length) * chunk_length, length)
        for chunk_length, length in zip(reader.chunk_shape, shape, strict=True)
    ]
    while math.prod(lengths) > max_pixels and max(lengths) >= 2 * _MIN_BLOCK_LENGTH:
        axis = int(np.argmax(lengths))
        lengths[axis] = divide_rounding_up(lengths[axis], 2)
    while axes := [axis for axis in reversed(range(len(shape))) if lengths[axis] < shape[axis]]:
        axis = min(axes, key=lengths.__getitem__)
        length = min(2 * lengths[axis], shape[axis])
        if math.prod(lengths) // lengths[axis] * length > min(preferred_pixels, max_pixels):
            break
        lengths[axis] = length
    return tuple(lengths)
