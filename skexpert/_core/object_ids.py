"""Validation of label images that hold one id per object, with 0 as the background."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, sparse

from .exceptions import SampleError
from .lazy.dask_arrays import read_region
from .typing import Array
from .validation import check_label_values

#: The foreground values of boolean or 0/1, 8-bit and 16-bit binary masks.
MASK_VALUES = frozenset({1, 2**8 - 1, 2**16 - 1})
#: The type of the ids that skexpert returns.
ID_DTYPE = np.dtype(np.uint32)

#: The number of connected components that a single object with id 1 may have.
_MAX_COMPONENTS_OF_OBJECT = 2
#: The pixels in which components are counted at once.
_SLAB_PIXEL_COUNT = 2**23


class BinaryMaskError(SampleError):
    """A binary mask of several objects was given in place of object ids.

    Attributes
    ----------
    cause : str
        The message without its remedy, for interfaces that have another remedy.
    """

    def __init__(self, message: str, sample_name: str | None = None, cause: str = "") -> None:
        super().__init__(message, sample_name)
        self.cause = cause


def is_mask_value(value: float, dtype: np.dtype) -> bool:
    """Return whether ``value``, as the only nonzero one in an array of ``dtype``, marks a mask."""
    return value in MASK_VALUES and dtype != ID_DTYPE


def check_object_ids(ids: NDArray, name: str) -> None:
    """Raise `SampleError` unless all ``ids`` are non-negative integers, in any dtype."""
    if not ids.size or ids.dtype.kind in "bu":
        return
    check_label_values(ids, name)
    if ids.min() < 0:
        raise SampleError(
            f"{name} holds the value {ids.min()}, but object ids must be positive, with 0 as the "
            "background.",
            name,
        )


def reject_binary_mask(labels: Array, ids: NDArray, name: str) -> None:
    """Raise `SampleError` if ``labels``, whose distinct ids are ``ids``, is a mask of many objects.

    Such a mask would count as a single object.
    """
    if len(ids) != 1 or not is_mask_value(ids[0], labels.dtype):
        return
    may_be_id = ids[0] == 1 and labels.dtype != bool
    max_component_count = _MAX_COMPONENTS_OF_OBJECT if may_be_id else 1
    if _has_more_components(labels, ids[0], max_component_count):
        cause = f"{name} is a binary mask of several objects, but each object needs its own id."
        raise BinaryMaskError(
            f"{cause} Number them with skexpert.objects.label_objects. If the mask is a single "
            "object, convert it to uint32.",
            name,
            cause,
        )


def make_ids_unique(stack: Any) -> Any:
    """Shift the ids of each section of a NumPy or Dask array past those of the previous ones.

    A Dask array is computed once to count its objects.
    """
    counts = np.asarray(stack.max(axis=(1, 2)), np.int64)
    if counts.sum() > np.iinfo(ID_DTYPE).max:
        raise ValueError(f"There are {counts.sum()} objects, too many for {ID_DTYPE} ids.")
    offsets = (counts.cumsum() - counts).astype(ID_DTYPE)
    return stack + (stack > 0) * offsets[:, np.newaxis, np.newaxis]


def _has_more_components(labels: Array, value: float, max_count: int) -> bool:
    """Return whether ``value`` has over ``max_count`` components, reading one slab at a time."""
    thickness = max(_SLAB_PIXEL_COUNT // math.prod(labels.shape[1:]), 1)
    structure = np.ones((3,) * len(labels.shape))
    finished_count = open_count = 0
    last_layer = np.zeros(labels.shape[1:], np.intp)
    for start in range(0, labels.shape[0], thickness):
        slab = read_region(labels, (slice(start, start + thickness),)) == value
        parts, part_count = ndimage.label(np.concatenate([[last_layer > 0], slab]), structure)
        # The graph's nodes are the background, the parts, and the previous open components.
        is_open = last_layer > 0
        edges = parts[0][is_open], part_count + last_layer[is_open]
        node_count = 1 + part_count + open_count
        graph = sparse.coo_array((np.ones(len(edges[0]), bool), edges), (node_count, node_count))
        count, components = sparse.csgraph.connected_components(graph, directed=False)
        open_components = np.union1d(components[parts[-1]], components[0])
        last_layer = open_components.searchsorted(components[parts[-1]])
        open_count = len(open_components) - 1
        finished_count += count - 1 - open_count
        if finished_count > max_count:
            break
    return finished_count + open_count > max_count
