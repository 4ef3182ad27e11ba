"""Normalization with log compression of outliers, such as hot pixels."""

import numpy as np
from numpy.typing import NDArray

from .._core.image import Image
from .._core.intensity.reference import IntensityReference
from .._core.lazy.operations import derive_lazy_array
from .._core.lazy.regions import Region
from .._core.normalization import Normalize, normalize_image

#: Normalized values are compressed beyond this distance from 0.5: 30 standard deviations.
_OUTLIER_THRESHOLD = 5.0


def normalize_and_compress_outliers(
    image: Image, normalize: Normalize, reference: IntensityReference | None
) -> Image:
    """Normalize ``image``, and log-compress values beyond 30 standard deviations.

    Compression applies only with "auto" or "robust", and not if ``image.normalized`` is true.
    """
    result = normalize_image(image, normalize, reference)
    if image.normalized or not isinstance(normalize, str):
        return result
    array = result.data
    low = 0.5 - _OUTLIER_THRESHOLD
    high = 0.5 + _OUTLIER_THRESHOLD

    def compute_region(region: Region) -> NDArray:
        block = array[region]
        if low <= block.min() and block.max() <= high:
            return block
        clipped = block.clip(low, high)
        excess = (block - clipped).clip(-1e4, 1e4)
        return clipped + np.copysign(np.log1p(np.abs(excess)), excess)

    return result.replace(data=derive_lazy_array(compute_region, [array], array.shape[-1]))
