"""An image's own mean and standard deviation, without padding, saturation or outliers."""

import bisect
import math

import numpy as np
from numpy.typing import NDArray

from ..typing import Array
from .probing import LARGE_VOXEL_COUNT, iter_grid_blocks, spread_runs

_MAX_SAMPLED_PIXEL_COUNT = 2**18
#: The fraction of the values that is clipped at each end.
_CLIPPED_FRACTION = 0.01


def sample_image_pixels(array: Array) -> NDArray:
    """Return a fixed, bounded sample of a ``(*spatial, n_channels)`` array, one row per pixel."""
    if array.ndim == 4 and math.prod(array.shape[:-1]) > LARGE_VOXEL_COUNT:
        pixels = _read_runs(array, 4)
        is_padding = (pixels == pixels.min(axis=0)) | (pixels == pixels.max(axis=0))
        if is_padding.mean() <= 0.5:
            return pixels
    return _read_runs(array, 8)


def compute_robust_range_from_pixels(pixels: NDArray) -> tuple[NDArray, NDArray]:
    """Return the robust mean minus and plus three standard deviations of each column."""
    mean, deviation = np.array([_compute_robust_moments(channel) for channel in pixels.T]).T
    return mean - 3 * deviation, mean + 3 * deviation


def _compute_robust_moments(values: NDArray) -> tuple[float, float]:
    """Return the mean and a positive standard deviation, clipping as much as leaves some spread."""
    values = np.sort(values.astype(np.result_type(values.dtype, np.float32)))
    interior = values[values.searchsorted(values[0], "right") : values.searchsorted(values[-1])]
    attempts = (interior, _CLIPPED_FRACTION), (values, _CLIPPED_FRACTION), (values, 0)
    for candidates, fraction in attempts:
        rank = int(fraction * len(candidates))
        if len(candidates) and candidates[rank] < candidates[-1 - rank]:
            clipped = candidates.astype(np.float64).clip(candidates[rank], candidates[-1 - rank])
            return float(clipped.mean()), float(clipped.std())
    return float(values[0]), abs(float(values[0])) or 1.0


def _read_runs(array: Array, run_count: int) -> NDArray:
    """Return the (n_pixels, n_channels) values in ``run_count`` runs along each axis."""
    shape = array.shape[:-1]
    index_count = bisect.bisect(
        range(1, max(shape) + 1),
        _MAX_SAMPLED_PIXEL_COUNT,
        key=lambda count: math.prod(min(length, count) for length in shape),
    )
    indices = [spread_runs(length, index_count, run_count) for length in shape]
    blocks = iter_grid_blocks(array, indices)
    return np.concatenate([block.reshape(-1, array.shape[-1]) for _, block in blocks])
