"""The lower resolution levels of a written OME-Zarr."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ..._core.image import Spacing
from ..._core.lazy.regions import (
    CHUNK_GROUP_MEMORY_FRACTION,
    Region,
    divide_rounding_up,
    get_working_memory,
)
from .._region_arrays import RegionArray

#: Per spatial axis, 2 if a level halves the previous one's resolution, and otherwise 1.
type Factors = tuple[int, ...]

#: A level gets a lower one if it has more pixels per time point and channel than this,
_MAX_LEVEL_PIXELS = 2**20
#: and its sections are longer than this along either axis.
_MAX_LEVEL_LENGTH = 256
#: Sections are merged only if their step is below this many times the pixel size.
_MAX_MERGED_STEP_RATIO = 1.5
_WORK_BYTES_PER_VALUE = 8


def plan_levels(shape: Sequence[int], spacing: Spacing | None) -> list[Factors]:
    """Return the factors of each level after the first; none for a small image."""
    levels = []
    while math.prod(shape) > _MAX_LEVEL_PIXELS and max(shape[-2:]) > _MAX_LEVEL_LENGTH:
        factors = [min(length, 2) for length in shape]
        has_thin_sections = spacing and spacing[0] < _MAX_MERGED_STEP_RATIO * max(spacing[1:])
        if len(shape) == 3 and not has_thin_sections:
            factors[0] = 1
        levels.append(tuple(factors))
        shape = list(map(divide_rounding_up, shape, factors, strict=True))
        spacing = spacing and tuple(np.multiply(spacing, factors).tolist())
    return levels


def compute_max_block_size(factors: Factors) -> float:
    """Return the number of downsampled values that may be computed at once."""
    max_bytes = CHUNK_GROUP_MEMORY_FRACTION * get_working_memory()
    return max_bytes / _WORK_BYTES_PER_VALUE / math.prod(factors)


def downsample_array(data: RegionArray, factors: Factors, is_labels: bool) -> RegionArray:
    """Reduce the last axes by ``factors``: to each block's first label, or its mean intensity."""
    factors = (*[1] * (data.ndim - len(factors)), *factors)
    shape = list(map(divide_rounding_up, data.shape, factors, strict=True))
    return RegionArray(partial(_read_downsampled, data, factors, is_labels), shape, data.dtype)


def _read_downsampled(
    data: RegionArray, factors: Factors, is_labels: bool, region: Region
) -> NDArray:
    spans = zip(region, factors, strict=True)
    block = data[tuple(slice(span.start * factor, span.stop * factor) for span, factor in spans)]
    if is_labels:
        return block[tuple(slice(None, None, factor) for factor in factors)]
    mean_dtype = np.promote_types(data.dtype, np.float32)
    for axis in np.flatnonzero(np.greater(factors, 1)):
        lines = np.moveaxis(block, axis, 0)
        means = lines[::2].astype(mean_dtype)
        paired_means = means[: len(lines) // 2]  # An odd last pixel keeps its value.
        paired_means += lines[1::2]
        paired_means /= 2
        block = np.moveaxis(means, 0, axis)
    return block if data.dtype.kind == "f" else np.rint(block)
