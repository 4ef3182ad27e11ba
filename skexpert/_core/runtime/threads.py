"""The meaning of ``n_jobs``, cooperative cancellation, and a thread pool that Ctrl-C can stop."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar, copy_context
from functools import cache, partial
from numbers import Integral

import joblib
from sklearn import config_context, get_config
from threadpoolctl import LibController, ThreadpoolController

_get_cpu_count = cache(joblib.cpu_count)
_get_threadpool_controller = cache(ThreadpoolController)

_default_n_jobs: ContextVar[int | None] = ContextVar("default_n_jobs", default=None)
_max_thread_count: ContextVar[int] = ContextVar("max_thread_count", default=sys.maxsize)
_cancel_events: ContextVar[tuple[threading.Event, ...]] = ContextVar("cancel_events", default=())


def get_thread_count(n_jobs: int | None) -> int:
    """Return the number of threads for ``n_jobs``.

    None means the value of the enclosing `set_default_n_jobs`, and otherwise -1. That means all
    cores, -2 all but one, and so on, within the limit that ``OMP_NUM_THREADS``, threadpoolctl or a
    joblib worker sets. No result exceeds an enclosing `limit_thread_count`.
    """
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise ValueError(f"n_jobs must be None or a non-zero integer, got {n_jobs!r}.")
    n_jobs = _resolve_n_jobs(n_jobs)
    if n_jobs is not None and n_jobs > 0:
        return min(int(n_jobs), _max_thread_count.get())
    limits = [runtime.num_threads for runtime in _find_openmp_runtimes()]
    core_count = min([_get_cpu_count(), *limits])
    return min(max(core_count + 1 + int(n_jobs or -1), 1), _max_thread_count.get())


def _resolve_n_jobs(n_jobs: int | None) -> int | None:
    """Return ``n_jobs``, or if it is None the value of the enclosing `set_default_n_jobs`."""
    return _default_n_jobs.get() if n_jobs is None else n_jobs


@cache
def _find_openmp_runtimes() -> list[LibController]:
    """Return the loaded OpenMP runtimes, which include scikit-learn's.

    No loop of skexpert uses them, but they hold the limit that ``OMP_NUM_THREADS``, threadpoolctl
    or a joblib worker sets.
    """
    return ThreadpoolController().select(user_api="openmp").lib_controllers


def defer_thread_count(n_jobs: int | None) -> Callable[[], int]:
    """Return a callable for `get_thread_count`, since a lazy array may run on another host."""
    return partial(get_thread_count, _resolve_n_jobs(n_jobs))


@contextmanager
def set_default_n_jobs(n_jobs: int | None) -> Iterator[None]:
    """Apply an estimator's ``n_jobs`` to the nested estimators whose ``n_jobs`` is None."""
    with _default_n_jobs.set(_resolve_n_jobs(n_jobs)):
        yield


@contextmanager
def limit_thread_count(n_threads: int) -> Iterator[None]:
    """Limit `get_thread_count` to ``n_threads`` in this context, whatever its ``n_jobs``."""
    with _max_thread_count.set(n_threads):
        yield


def limit_library_threads(n_threads: int, user_api: str | None = None) -> AbstractContextManager:
    """Return a context that limits the threads of BLAS and OpenMP, or only of ``user_api``."""
    return _get_threadpool_controller().limit(limits=n_threads, user_api=user_api)


@contextmanager
def open_cancel_scope(cancel_event: threading.Event) -> Iterator[None]:
    """Make `raise_if_cancelled` raise inside this block once ``cancel_event`` is set."""
    with _cancel_events.set((*_cancel_events.get(), cancel_event)):
        yield


def raise_if_cancelled() -> None:
    """Raise CancelledError if an enclosing `map_in_threads` or `open_cancel_scope` is cancelled."""
    if any(event.is_set() for event in _cancel_events.get()):
        raise CancelledError


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T], n_threads: int) -> list[R]:
    """Return ``[function(item) for item in items]``, computed on up to ``n_threads`` threads.

    Each task gets a copy of the caller's context variables and scikit-learn configuration. On
    Ctrl-C or an error, pending tasks are dropped and running ones end at their next
    `raise_if_cancelled`, which a task that can take over a second must therefore call.
    """
    items = list(items)
    if n_threads == 1 or len(items) < 2:
        results = []
        for item in items:
            raise_if_cancelled()
            results.append(function(item))
        return results
    cancel_event = threading.Event()
    config = get_config()

    def run_task(item: T) -> R:
        with open_cancel_scope(cancel_event), config_context(**config):
            raise_if_cancelled()
            return function(item)

    pool = ThreadPoolExecutor(min(n_threads, len(items)))
    try:
        futures = [pool.submit(copy_context().run, run_task, item) for item in items]
        for future in as_completed(futures):  # An error must not wait for earlier tasks.
            future.result()
        return [future.result() for future in futures]
    finally:
        cancel_event.set()
        pool.shutdown(cancel_futures=True)
