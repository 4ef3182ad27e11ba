"""Memoization across the clones of an estimator that a tuner fits on the same data."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

_cache: ContextVar[dict[Hashable, tuple[Any, Any, Any]] | None] = ContextVar("cache", default=None)


@contextmanager
def enable_memoization() -> Iterator[None]:
    """Enable the cache of `get_or_compute` in this context, until the outermost block exits."""
    outer_cache = _cache.get()
    token = _cache.set({} if outer_cache is None else outer_cache)
    try:
        yield
    finally:
        _cache.reset(token)


def get_or_compute[T](owner: Any, name: str, key: Any, compute: Callable[[], T]) -> T:
    """Return ``compute()``, or under `enable_memoization` the cached result for ``key``.

    One result is cached per ``name`` and ``owner``, the data that it is computed from. ``key``
    holds the parameters that it depends on. Neither the data nor the result may be mutated.
    """
    cache = _cache.get()
    if cache is None:
        return compute()
    cache_key = _get_identity(owner), name
    if cache_key not in cache or cache[cache_key][0] != key:
        # Evict first, since two results may not fit in memory together.
        cache.pop(cache_key, None)
        # The reference to ``owner`` prevents the reuse of its id.
        cache[cache_key] = key, compute(), owner
    return cache[cache_key][1]


def _get_identity(owner: Any) -> Hashable:
    """Return a cache key for ``owner``: its buffer and layout for an array, otherwise its id."""
    if isinstance(owner, np.ndarray):  # Each X[i] is a new view of the same memory.
        return owner.ctypes.data, owner.shape, owner.strides, owner.dtype
    return id(owner)
