"""Conversion between lazy arrays and Dask arrays. Dask is imported on first use."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from sklearn import config_context, get_config

from ..runtime.optional_dependencies import import_optional
from ..runtime.threads import set_default_n_jobs
from ..typing import Array
from .block_planning import plan_blocks
from .regions import get_region_shape, split_index
from .tiling import LazyArray, SingleChannelView, materialize_array, sort_graph_nodes

if TYPE_CHECKING:
    import dask.array as da

_block_lock = threading.RLock()
_is_nested_read: ContextVar[bool] = ContextVar("is_nested_read", default=False)


def _import_dask_array() -> Any:
    """Return the module ``dask.array``, or raise an ImportError that names its extra."""
    return import_optional("dask.array", "Working on an array that is not in memory")


def is_dask(data: Any) -> bool:
    """Return whether ``data`` is a Dask array, or wraps one as xarray does."""
    return hasattr(type(data), "__dask_graph__") and data.__dask_graph__() is not None


def is_lazy(data: object) -> bool:
    """Return whether the values of an array come from a file or a Dask graph, not from memory."""
    data = data.array if isinstance(data, SingleChannelView) else data
    if isinstance(data, LazyArray):
        return any(node.reads_storage for node in sort_graph_nodes(data))
    return not isinstance(data, np.ndarray)


def get_chunk_shape(data: Array) -> tuple[int, ...] | None:
    """Return the largest chunk shape of a Dask, Zarr or h5py array, or None if it is unchunked."""
    chunks = getattr(data, "chunks", None)
    return tuple(int(np.max(lengths)) for lengths in chunks) if chunks else None


def wrap_in_dask(data: Array) -> da.Array:
    """Wrap any array in a Dask array with the same chunks, without reading it."""
    dask_array = _import_dask_array()
    if isinstance(data, dask_array.Array):
        return data
    meta = np.empty((0,) * len(data.shape), data.dtype)
    return dask_array.from_array(data, get_chunk_shape(data) or "auto", name=False, meta=meta)


def wait_for_persisted_chunks(data: Array) -> None:
    """Wait until a cluster has computed the persisted chunks of ``data``; a block task cannot."""
    if is_dask(data) and (distributed := sys.modules.get("distributed")):
        futures = distributed.futures_of(data)
        if pending := [future for future in futures if future.client and not future.done()]:
            distributed.wait(pending)


def read_region(data: Array, region: Any) -> NDArray:
    """Read ``data[region]`` on the calling thread, which is safe inside a task of any scheduler."""
    source = _get_from_array_source(data)
    block = (source if getattr(source, "reads_files", False) else data)[region]
    if not is_dask(block):
        return np.asarray(block)
    with _is_nested_read.set(True):
        return np.asarray(block.compute(scheduler=_compute_synchronously))


def _compute_synchronously(graph: Any, keys: Any, **options: Any) -> Any:
    """Run Dask's synchronous scheduler, after fetching the chunks persisted on a cluster."""
    graph = dict(graph.__dask_graph__() if hasattr(graph, "__dask_graph__") else graph)
    dependencies = {key for task in graph.values() for key in task.dependencies}
    if remote_keys := list(dependencies - set(graph)):
        distributed = import_optional("distributed", "Reading a persisted array")
        client = distributed.get_client()
        # A worker's client is never notified of keys that another client requested.
        futures = [
            distributed.Future(key, client, None if key in client.futures else "memory")
            for key in remote_keys
        ]
        graph.update(zip(remote_keys, client.gather(futures), strict=True))
    # Global callbacks, such as napari's cache, are not thread-safe.
    return sys.modules["dask"].get(graph, keys, callbacks=())


@contextmanager
def acquire_block_lock() -> Iterator[None]:
    """Serialize block computations in this process, and give each all of a Dask worker's threads.

    Each block is multithreaded, so concurrent blocks would only multiply the memory.
    """
    # A block that another block reads runs under that one's lock, possibly on another thread.
    lock = nullcontext() if _is_nested_read.get() else _block_lock
    with lock, set_default_n_jobs(_get_worker_thread_count()):
        yield


def _get_worker_thread_count() -> int | None:
    """Return the thread count of the Dask worker that runs this task, or None outside a worker."""
    distributed = sys.modules.get("distributed")
    try:
        return distributed.get_worker().state.nthreads if distributed else None
    except ValueError:
        return None


def get_active_client() -> Any:
    """Return the default ``distributed.Client``, or None if there is none."""
    distributed = sys.modules.get("distributed")
    try:
        return distributed.default_client() if distributed else None
    except ValueError:
        return None


def map_tasks[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Return ``[function(item) for item in items]``, computed on the active cluster if any."""
    if not get_active_client():
        return [function(item) for item in items]
    config = get_config()

    def run_task(item: T) -> R:
        with acquire_block_lock(), config_context(**config):
            return function(item)

    dask = sys.modules["dask"]
    task = dask.delayed(run_task)
    return list(dask.compute(*(task(dask.delayed(item, traverse=False)) for item in items)))


class _DaskAdapter:
    """Gives a lazy array the NumPy indexing that Dask needs, since it fuses slices into reads."""

    def __init__(self, array: LazyArray | SingleChannelView) -> None:
        self.array = array
        self.config = get_config()
        self.shape = array.shape
        self.ndim = array.ndim
        self.dtype = array.dtype

    def __getitem__(self, index: Any) -> NDArray:
        region, residual_index = split_index(index, self.shape)
        if 0 in (shape := get_region_shape(region)):
            return np.empty(shape, self.dtype)[residual_index]
        n_axes = self.ndim - isinstance(self.array, LazyArray)
        with acquire_block_lock(), config_context(**self.config):
            values = materialize_array(self.array, region=region[:n_axes])
        channel_index = (slice(None),) * n_axes + region[n_axes:]
        return values[channel_index][residual_index]


def convert_to_dask(array: Array) -> da.Array:
    """Return ``array`` as a Dask array. A lazy array gets an independent task per block."""
    if not isinstance(array, LazyArray | SingleChannelView):
        return wrap_in_dask(array)
    node = array.array if isinstance(array, SingleChannelView) else array
    chunks = (*plan_blocks(node).block_shape, node.shape[-1])[: array.ndim]
    meta = np.empty((0,) * array.ndim, array.dtype)
    return _import_dask_array().from_array(_DaskAdapter(array), chunks, name=False, meta=meta)


def unwrap_dask(data: Array) -> Array:
    """Invert `convert_to_dask`, so that later operations fuse with it; else return ``data``."""
    source = _get_from_array_source(data)
    return source.array if isinstance(source, _DaskAdapter) else data


def _get_from_array_source(data: Any) -> Any:
    """Return the argument of ``from_array`` if ``data`` is its unmodified result, else None."""
    if "dask.array" in sys.modules and isinstance(data, _import_dask_array().Array):
        key = f"original-{data.name}"
        return data.dask.layers.get(key, {}).get(key)
    return None
