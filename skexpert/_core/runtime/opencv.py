"""OpenCV's process-wide thread count, and its connected-component labeling."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import cv2
import numpy as np
from numpy.typing import NDArray

_lock = threading.Lock()
#: The original thread count, followed by the limit of each open `limit_opencv_threads` block.
_thread_counts: list[int] = []


@contextmanager
def limit_opencv_threads(n_threads: int) -> Iterator[None]:
    """Limit OpenCV's threads. If blocks nest or overlap, the lowest limit applies."""
    with _lock:
        if not _thread_counts:
            _thread_counts.append(cv2.getNumThreads())
        _thread_counts.append(n_threads)
        _set_thread_count(min(_thread_counts[1:]))
    try:
        yield
    finally:
        with _lock:
            del _thread_counts[_thread_counts.index(n_threads, 1)]
            _set_thread_count(
                min(_thread_counts[1:]) if _thread_counts[1:] else _thread_counts.pop()
            )


def label_connected_components(mask: NDArray, connectivity: int = 4) -> NDArray:
    """Label the components of a 2-D ``mask`` from 1, as int32, several times faster than SciPy."""
    with limit_opencv_threads(1):
        pixels = np.ascontiguousarray(mask).view(np.uint8)
        return cv2.connectedComponents(pixels, connectivity=connectivity)[1]


def _set_thread_count(n_threads: int) -> None:
    """Call ``cv2.setNumThreads``, unless the count is ``n_threads`` already."""
    if n_threads != cv2.getNumThreads():
        cv2.setNumThreads(n_threads)
