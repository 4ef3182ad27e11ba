"""Distinguishing masks and class maps from images of object ids."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray
from skimage.measure import label as label_components

from .._core.lazy.dask_arrays import read_region
from .._core.lazy.regions import Region, split_shape_evenly
from .._core.object_ids import ID_DTYPE
from .._core.typing import Array

#: The shape of the blocks that are inspected one at a time, by the number of axes.
_BLOCK_SHAPES = {2: (2048, 2048), 3: (64, 256, 256)}
#: No further block is read once this many regions have been seen.
_SUFFICIENT_REGION_COUNT = 256
#: A region is a speck if it has fewer pixels than this, and also under this fraction of the
#: largest region of its value.
_MAX_SPECK_PIXELS = 32
_MAX_SPECK_FRACTION = 0.1
#: Object ids have fewer surplus regions than this per value.
_MIN_SURPLUS_PER_CLASS = 0.5
#: Labels without any 0 and with at most this many values are classes, one being the background.
_MAX_CLASSES_WITHOUT_ZERO = 3


def has_class_labels(labels: Array, ids_need_background: bool = True) -> bool:
    """Return whether the values of a 2-D or 3-D integer image are classes rather than object ids.

    They are if they mark several separate regions each or, with ``ids_need_background``, if a few
    values leave no pixel at 0. uint32 is the type of ids, and is not inspected.
    """
    if labels.dtype == ID_DTYPE:
        return False
    complete_counts: Counter[int] = Counter()
    cut_values: set[int] = set()
    has_zero = False
    for region in split_shape_evenly(labels.shape, _BLOCK_SHAPES[len(labels.shape)]):
        block = np.maximum(read_region(labels, region), 0)
        has_zero = has_zero or not block.all()
        values, is_cut = _list_regions(block, region, labels.shape)
        complete_counts.update(values[~is_cut].tolist())
        # Regions that continue in another block may all be parts of one object.
        cut_values.update(values[is_cut].tolist())
        if complete_counts.total() + len(cut_values) >= _SUFFICIENT_REGION_COUNT:
            break
    value_count = len(cut_values.union(complete_counts))
    surplus_count = complete_counts.total() + len(cut_values) - value_count
    if ids_need_background and not has_zero and value_count <= _MAX_CLASSES_WITHOUT_ZERO:
        return True
    return value_count > 0 and surplus_count >= _MIN_SURPLUS_PER_CLASS * value_count


def _list_regions(
    block: NDArray, region: Region, shape: tuple[int, ...]
) -> tuple[NDArray, NDArray]:
    """Return the value of each connected region but specks, and whether ``region`` cuts it."""
    components, count = label_components(block, return_num=True)
    is_foreground = components > 0
    indices = components[is_foreground] - 1
    sizes = np.bincount(indices, minlength=count)
    values = np.empty(count, block.dtype)
    values[indices] = block[is_foreground]
    is_cut = np.zeros(count + 1, bool)
    for axis, span in enumerate(region):
        if span.start > 0:
            is_cut[components.take(0, axis)] = True
        if span.stop < shape[axis]:
            is_cut[components.take(-1, axis)] = True
    distinct_values, value_indices = np.unique(values, return_inverse=True)
    largest_sizes = np.zeros(len(distinct_values), sizes.dtype)
    np.maximum.at(largest_sizes, value_indices, sizes)
    min_sizes = np.minimum(_MAX_SPECK_FRACTION * largest_sizes, _MAX_SPECK_PIXELS)
    # With a single value, nothing shows that a speck belongs to a larger object.
    is_kept = (sizes >= min_sizes[value_indices]) | (len(distinct_values) == 1)
    return values[is_kept], is_cut[1:][is_kept]
