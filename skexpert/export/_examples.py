"""The input and the expected output with which a consumer tests a bioimage.io package."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from .._core.image import Image
from .._core.intensity.estimation import ChannelReference
from .._core.lazy.file_arrays import get_channel_array
from .._core.lazy.tiling import materialize_array
from .._core.typing import Array
from ._models import ExportableModel
from ._normalization.images import RANGE_RADIUS

#: A sample is cropped to about this many pixels, unless the smallest valid input has more.
_MAX_PIXEL_COUNT = 512**2
#: The smoothing of the noise whose positive regions are the synthetic blobs, in pixels.
_BLOB_SIGMA = 4.0
#: The synthetic noise's standard deviation, relative to that of the blobs.
_NOISE_LEVEL = 0.2


def build_test_input(
    model: ExportableModel, sample: Array | Image | None, min_shape: Sequence[int]
) -> NDArray:
    """Return a float32 (*spatial, n_channels) image of a valid size above ``min_shape``."""
    steps = [step for step, _ in model.compute_tiling()]
    shape = [length + step for length, step in zip(min_shape, steps, strict=True)]
    if sample is None:
        return _generate_blobs(model, shape)
    segmenter = model.segmenter
    (image,) = segmenter._check_images([sample])
    array = get_channel_array(segmenter._resample_to_fitted_spacing(image))
    max_length = round(_MAX_PIXEL_COUNT ** (1 / len(shape)))
    region = []
    padding = []
    for length, min_length, step in zip(array.shape, shape, steps, strict=False):
        valid_length = max(min(length, max_length) // step * step, min_length)
        start = max(length - valid_length, 0) // 2
        region.append(slice(start, min(start + valid_length, length)))
        padding.append((0, max(valid_length - length, 0)))
    block = materialize_array(array, region=tuple(region))
    return np.pad(block, [*padding, (0, 0)], "symmetric").astype(np.float32)


def predict_test_output(model: ExportableModel, array: NDArray) -> NDArray:
    """Return skexpert's own (*spatial, n_classes) probabilities, without any resampling."""
    segmenter = model.segmenter
    image = Image(array, segmenter.spacing_, channel_axis=-1, unit=segmenter.unit_)
    return segmenter.predict_proba([image])[0]


def _generate_blobs(model: ExportableModel, shape: Sequence[int]) -> NDArray:
    """Return noisy synthetic blobs in the range of the training intensities."""
    rng = np.random.default_rng(0)
    blobs = np.sign(ndimage.gaussian_filter(rng.standard_normal(shape), _BLOB_SIGMA))
    noise = rng.standard_normal((*shape, model.segmenter.n_channels_in_))
    gains, offsets = model.network.input_scaling
    normalized = (blobs[..., np.newaxis] + _NOISE_LEVEL * noise - offsets) / gains
    low, high = _get_typical_range(model)
    return (low + normalized * (high - low)).astype(np.float32)


def _get_typical_range(model: ExportableModel) -> tuple[NDArray, NDArray]:
    """Return the raw intensities that are normalized to 0 and 1, as far as the model knows them."""
    normalization = model.normalization
    reference = model.segmenter.intensity_reference_
    if isinstance(normalization, list):
        return np.array(normalization[0]), np.array(normalization[1])
    if reference is None:
        return np.array(0.0), np.array(1.0)
    channels = [ChannelReference(*fields) for fields in reference["channels"]]
    gains = np.array([math.exp(channel.log_gain) for channel in channels])
    zeros = np.array([channel.zero for channel in channels])
    return gains * (-RANGE_RADIUS - zeros), gains * (RANGE_RADIUS - zeros)
