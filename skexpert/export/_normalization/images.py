"""Normalization of a batch of raw images, each by its own statistics."""

import numpy as np

from ..._core.intensity.reference import IntensityReference
from ..._core.normalization import Normalize
from .._functions import log, minimum, where
from .._graph import Tensor
from .estimation import estimate_scalings
from .robust import compute_robust_scalings

#: The normalized range 0-1 spans this many standard deviations on either side of the mean.
RANGE_RADIUS = 3
#: The largest excess of an outlier, before its compression.
_MAX_EXCESS = 1e4


def normalize_images(
    images: Tensor,
    ndim: int,
    normalize: Normalize,
    reference: IntensityReference | None,
    outlier_threshold: float,
) -> Tensor:
    """Translate `normalize_and_compress_outliers` for images with ``ndim`` spatial axes."""
    if normalize is None:
        return images
    if not isinstance(normalize, str):
        low, high = map(float, normalize)
        return ((images.astype(np.float64) - low) * (1 / (high - low))).astype(np.float32)

    def compute_scalings(image: Tensor) -> list[Tensor]:
        if reference is None:
            scalings = compute_robust_scalings(image, ndim)
        else:
            scalings = estimate_scalings(image, ndim, reference)
        return [values.reshape(-1, *[1] * ndim) for values in scalings]

    gains, offsets = images.graph.map_slices(compute_scalings, images)
    lows = offsets - RANGE_RADIUS * gains
    normalized = (images.astype(np.float64) - lows) / (2 * RANGE_RADIUS * gains)
    return _compress_outliers(normalized.astype(np.float32), outlier_threshold)


def _compress_outliers(values: Tensor, threshold: float) -> Tensor:
    """Log-compress the distances from 0.5 beyond ``threshold``."""
    clipped = values.clip(0.5 - threshold, 0.5 + threshold)
    compressed = log(1 + minimum(abs(values - clipped), _MAX_EXCESS))
    return clipped + where(values < clipped, -compressed, compressed)
