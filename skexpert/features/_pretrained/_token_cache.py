"""A process-wide cache of backbone outputs, so that refitting does not recompute them."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable

from numpy.typing import NDArray

from ..._core.lazy.regions import get_working_memory

#: The fraction of ``working_memory`` that the cache may take.
_MEMORY_FRACTION = 1 / 4


def get_cache_capacity() -> int:
    """Return the capacity of a `TokenCache` in bytes."""
    return int(_MEMORY_FRACTION * get_working_memory())


class TokenCache:
    """A thread-safe least-recently-used cache of read-only arrays, bounded in bytes."""

    def __init__(self) -> None:
        self._arrays: OrderedDict[Hashable, NDArray] = OrderedDict()
        self._byte_count = 0
        self._lock = threading.Lock()

    def get_or_compute(self, key: Hashable, compute: Callable[[], NDArray]) -> NDArray:
        """Return the array of ``key``, calling ``compute`` on a cache miss."""
        with self._lock:
            if key not in self._arrays:
                self._arrays[key] = compute()
                self._arrays[key].flags.writeable = False
                self._byte_count += self._arrays[key].nbytes
            self._arrays.move_to_end(key)
            while self._byte_count > get_cache_capacity() and len(self._arrays) > 1:
                self._byte_count -= self._arrays.popitem(last=False)[1].nbytes
            return self._arrays[key]


TOKEN_CACHE = TokenCache()
