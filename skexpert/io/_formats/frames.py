"""What the adapters of libraries that decode whole frames or whole files have in common."""

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..._core.lazy.regions import Region, get_region_shape
from .._region_arrays import RegionArray

#: The number of recently read files that stay open, since parsing their metadata is slow.
_MAX_OPEN_FILES = 16


class _OpenFile:
    """A library's file object, which is closed once it is neither cached nor in use."""

    def __init__(self, file: Any) -> None:
        self.file = file
        self.lock = threading.Lock()
        weakref.finalize(self, file.close)


@lru_cache(_MAX_OPEN_FILES)
def _open_cached(open_file: Callable[[Path], Any], path: Path, version: object) -> _OpenFile:
    return _OpenFile(open_file(path))


@contextmanager
def lock_shared_file(open_file: Callable[[Path], Any], path: Path) -> Iterator[Any]:
    """Yield the cached result of ``open_file(path)``, for use by this thread alone."""
    status = path.stat()
    version = (os.getpid(), status.st_ino, status.st_size, status.st_mtime_ns)
    entry = _open_cached(open_file, path, version)
    with entry.lock:
        yield entry.file


def iter_series_indices(sizes: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """Yield each combination of indices along the axes that have ``sizes``."""
    for indices in itertools.product(*map(range, sizes.values())):
        yield dict(zip(sizes, indices, strict=True))


def format_series_name(name: str, indices: Mapping[str, int], sizes: Mapping[str, int]) -> str:
    """Append the ``indices`` of all axes longer than one to ``name``, as in "Tile scan M3"."""
    suffixes = [f"{axis}{index}" for axis, index in indices.items() if sizes[axis] > 1]
    return " ".join([name, *suffixes]).strip()


def open_frames(
    read_frame: Callable[[tuple[int, ...]], NDArray],
    outer_shape: Sequence[int],
    frame_shape: Sequence[int],
    dtype: DTypeLike,
) -> RegionArray:
    """Return the array whose frame at each index of ``outer_shape`` is ``read_frame(index)``."""
    read_region = partial(_read_frames, read_frame, tuple(frame_shape), dtype)
    chunks = (*[1] * len(outer_shape), *frame_shape)
    return RegionArray(read_region, (*outer_shape, *frame_shape), dtype, chunks)


def _read_frames(
    read_frame: Callable[[tuple[int, ...]], NDArray],
    frame_shape: tuple[int, ...],
    dtype: DTypeLike,
    region: Region,
) -> NDArray:
    out = np.empty(get_region_shape(region), dtype)
    outer_ndim = len(region) - len(frame_shape)
    for offsets in np.ndindex(out.shape[:outer_ndim]):
        index = tuple(span.start + offset for span, offset in zip(region, offsets, strict=False))
        out[offsets] = read_frame(index).reshape(frame_shape)[region[outer_ndim:]]
    return out


class DeferredArray:
    """The result of ``load``, computed on first access. A copy in another process loads its own."""

    def __init__(self, load: Callable[[], NDArray]) -> None:
        self._load = load
        self._lock = threading.Lock()
        self._data: NDArray | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return DeferredArray, (self._load,)

    def __getitem__(self, index: Any) -> NDArray:
        with self._lock:
            if self._data is None:
                self._data = self._load()
        return self._data[index].copy()


def open_deferred(
    load: Callable[[], NDArray], shape: Sequence[int], dtype: DTypeLike
) -> RegionArray:
    """Return an array for a compressed file without random access, which ``load`` decodes."""
    return RegionArray(DeferredArray(load).__getitem__, shape, dtype)


def round_step(step: float) -> float:
    """Round a length or interval to 7 significant digits, the precision of float32."""
    return float(f"{step:.7g}")
