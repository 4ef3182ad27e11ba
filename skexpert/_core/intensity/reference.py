"""Aligning the training images' intensities, and aligning new images to them."""

from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from ..typing import Array
from .density import Scaling, pool_tiles
from .estimation import ChannelReference, estimate_scalings
from .tiles import CELL_TEXTURE, Tiles, sample_tiles

#: A reference is fitted on at most this many training images.
MAX_REFERENCE_IMAGE_COUNT = 32
#: The number of tiles that a reference keeps per channel.
_REFERENCE_TILE_COUNT = 4096
#: The number of times that each training image is aligned to the current reference.
_ALIGNMENT_PASS_COUNT = 2
#: The factor by which the first alignment widens the prior on the raw zero.
_FIRST_PASS_WIDENING = 4
#: The least uncertainty of a new image's log gain, even if the training images agree.
_MIN_LOG_GAIN_WIDTH = 0.15
#: The least uncertainty of the raw zero, as a fraction of 1 plus its standardized distance.
_MIN_ZERO_WIDTH = 0.1


class IntensityReference(TypedDict):
    """The fitted state of ``normalize="auto"``, in the plain types that a model file stores.

    ``plane_axes`` is the argument of `sample_tiles`, and ``channels`` holds the fields of each
    channel's `ChannelReference`.
    """

    plane_axes: tuple[int, ...]
    channels: list[tuple[Any, ...]]


def fit_reference(arrays: Sequence[Array], plane_axes: tuple[int, ...]) -> IntensityReference:
    """Align ``(*spatial, n_channels)`` arrays to the most varied one, then to all of them."""
    samples = [sample_tiles(array, plane_axes) for array in arrays]
    varieties = [sum(tiles.weights.sum() for tiles in channels) for channels in samples]
    seed = samples[int(np.argmax(np.round(varieties, 6)))]
    references = [_pool_channel([tiles], [_compute_moment_scaling(tiles)]) for tiles in seed]
    if len(samples) > 1:  # One image says nothing of how the exposure and the raw zero vary.
        references = [
            reference._replace(
                log_gain_width=np.inf, zero_width=_FIRST_PASS_WIDENING * reference.zero_width
            )
            for reference in references
        ]
    for _ in range(_ALIGNMENT_PASS_COUNT if len(samples) > 1 else 0):
        scalings = [estimate_scalings(channels, references) for channels in samples]
        references = list(
            map(_pool_channel, zip(*samples, strict=True), zip(*scalings, strict=True), strict=True)
        )
    return {"plane_axes": plane_axes, "channels": list(map(tuple, references))}


def estimate_range(array: Array, reference: IntensityReference) -> tuple[NDArray, NDArray]:
    """Return, per channel, the raw values at -3 and 3 standard deviations of the reference."""
    references = [ChannelReference(*fields) for fields in reference["channels"]]
    scalings = estimate_scalings(sample_tiles(array, reference["plane_axes"]), references)
    gains, offsets = np.array(scalings).T
    return offsets - 3 * gains, offsets + 3 * gains


def get_black_levels(reference: IntensityReference) -> NDArray:
    """Return, per channel, the typical position of a raw 0 in `estimate_range`'s range, 0 to 1."""
    zeros = np.array([ChannelReference(*fields).zero for fields in reference["channels"]])
    return (zeros + 3) / 6


def _pool_channel(samples: Sequence[Tiles], scalings: Sequence[Scaling]) -> ChannelReference:
    """Pool aligned samples, in units in which their pixels have mean 0 and standard deviation 1."""
    gains, offsets = np.array(scalings).T
    raw_deviations, raw_means = np.array(list(map(_compute_moment_scaling, samples))).T
    means = (raw_means - offsets) / gains
    has_contrast = np.array([tiles.contrasts.any() for tiles in samples])
    is_typical = has_contrast | ~has_contrast.any()  # Blank images must not set the scale.
    center = np.median(means[is_typical])
    deviation = np.median(np.hypot(raw_deviations / gains, means - center)[is_typical])
    offsets = offsets + gains * center
    gains = gains * deviation

    tile_count = _REFERENCE_TILE_COUNT // len(samples)
    pooled_tiles = pool_tiles(samples, list(map(Scaling, gains, offsets, strict=True)), tile_count)
    log_gain, log_gain_spread = _compute_median_and_spread(np.log(gains[is_typical]))
    zero, zero_spread = _compute_median_and_spread((-offsets / gains)[is_typical])
    return ChannelReference(
        pooled_tiles,
        log_gain,
        float(np.hypot(log_gain_spread, _MIN_LOG_GAIN_WIDTH)),
        zero,
        float(np.hypot(zero_spread, _MIN_ZERO_WIDTH * (1 + abs(zero)))),
    )


def _compute_median_and_spread(values: NDArray) -> tuple[float, float]:
    """Return the median, and a standard deviation from the median absolute deviation."""
    median = float(np.median(values))
    return median, 1.5 * float(np.median(np.abs(values - median)))


def _compute_moment_scaling(tiles: Tiles) -> Scaling:
    """Return the standard deviation and mean of the pixels, without constant or extreme tiles."""
    is_textured = tiles.textures < CELL_TEXTURE
    if not is_textured.any():
        mean = float(tiles.means.mean())
        return Scaling(float(tiles.means.std()) or abs(mean) or 1.0, mean)
    values = np.array([tiles.means, tiles.contrasts])[:, is_textured]
    low = np.quantile(values, 0.01, axis=1, keepdims=True, method="higher")
    high = np.quantile(values, 0.99, axis=1, keepdims=True, method="lower")
    means, contrasts = values.clip(np.minimum(low, high), high)
    return Scaling(float(np.sqrt(means.var() + np.mean(contrasts**2))), float(means.mean()))
