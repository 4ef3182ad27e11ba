"""A least-recently-used cache for results that consecutive reads of a stack share."""

import threading
from collections.abc import Callable, Hashable, Sequence


class LRUCache[K: Hashable, V]:
    """Thread-safe cache of ``capacity`` values, which always retains the latest request's."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._values: dict[K, V] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return LRUCache, (self._capacity,)  # An unpickled cache is empty.

    def get_or_compute(
        self, keys: Sequence[K], compute: Callable[[list[K]], Sequence[V]]
    ) -> list[V]:
        """Return the values of distinct ``keys``, calling ``compute`` once for all cache misses."""
        with self._lock:
            results = {key: self._values.pop(key) for key in keys if key in self._values}
            while len(self._values) > max(self._capacity - len(keys), 0):
                del self._values[next(iter(self._values))]
            missing = [key for key in keys if key not in results]
            if missing:
                results.update(zip(missing, compute(missing), strict=True))
            self._values.update((key, results[key]) for key in keys)
            return [results[key] for key in keys]
