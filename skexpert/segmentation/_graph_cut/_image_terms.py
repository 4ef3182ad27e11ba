"""The terms of the graph cut's energy that come from the image."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from ..._core.intensity.robust import compute_robust_range_from_pixels, sample_image_pixels
from ..._core.lazy.dask_arrays import is_lazy
from ..._core.lazy.operations import get_array_tiles, map_overlap
from ..._core.lazy.regions import Region, divide_rounding_up, expand_region, split_into_tiles
from ..._core.lazy.tiling import materialize_array
from ..._core.runtime.threads import map_in_threads
from ..._core.typing import Array
from ...features import line_filter_transform

#: The standard deviation of the blur before the flux, in pixels of the finest axis.
_FLUX_SIGMA = 1.0
#: The blur's radius, plus one pixel for each of two derivatives.
_FLUX_HALO = 6
#: Values this many standard deviations from the mean are hot pixels.
_OUTLIER_Z_SCORE = 15
#: The darkest color is padding if it covers more than this fraction of an image.
_MIN_PADDING_FRACTION = 0.1
#: The pixel count above which an image's statistics are estimated from a few regions.
_MAX_UNSAMPLED_PIXELS = 2**24
#: The shape of these regions, by the number of axes.
_SAMPLE_REGION_SHAPES = {2: (512, 512), 3: (16, 96, 96)}


@dataclass(frozen=True)
class ForegroundStatistics:
    """The foreground's intensity distribution, after averaging over the channels."""

    mean: float
    standard_deviation: float
    #: One over the whole image's standard deviation; negative if the foreground is darker.
    gain: float


def get_neighbor_regions(
    region: Region, axis: int, shape: tuple[int, ...]
) -> tuple[Region, Region]:
    """Return the part of ``region`` that has a next neighbor along ``axis``, and the neighbors."""
    start = region[axis].start
    stop = min(region[axis].stop, shape[axis] - 1)
    before, after = region[:axis], region[axis + 1 :]
    return (*before, slice(start, stop), *after), (*before, slice(start + 1, stop + 1), *after)


def _select_sample_regions(shape: tuple[int, ...], max_count: int) -> list[Region]:
    """Return up to ``max_count`` evenly spaced regions per axis if ``shape`` is large, else []."""
    if math.prod(shape) <= _MAX_UNSAMPLED_PIXELS:
        return []
    axis_slices = []
    for length, region_length in zip(shape, _SAMPLE_REGION_SHAPES[len(shape)], strict=True):
        count = min(max_count, divide_rounding_up(length, region_length))
        centers = [(2 * index + 1) * length // (2 * count) for index in range(count)]
        starts = [max(center - region_length // 2, 0) for center in centers]
        axis_slices.append([slice(start, min(start + region_length, length)) for start in starts])
    return list(itertools.product(*axis_slices))


def clip_outliers_and_find_padding(image: Array) -> tuple[Array, NDArray | None]:
    """Return the image with hot pixels clipped, and the color of its padding or None."""
    pixels = sample_image_pixels(image)
    low, high = compute_robust_range_from_pixels(pixels)
    # The robust range spans 3 standard deviations on each side of the mean.
    margin = (_OUTLIER_Z_SCORE - 3) / 6 * (high - low)
    low = (low - margin).astype(np.float32)
    high = (high + margin).astype(np.float32)
    halo = (0,) * (len(image.shape) - 1)
    clipped = map_overlap(lambda block: block.clip(low, high), image, image.shape[-1], halo)
    darkest = pixels.min(axis=0)
    is_padded = (pixels == darkest).all(axis=1).mean() > _MIN_PADDING_FRACTION
    return clipped, darkest.clip(low, high).astype(np.float32) if is_padded else None


def estimate_sigma(
    image: Array, distances: NDArray, n_threads: int, padding: NDArray | None = None
) -> float:
    """Return the root mean square difference of neighbors, each pair weighted by 1 / distance.

    Pairs with a pixel of the color ``padding`` are excluded, unless no other pair differs.
    """
    shape = image.shape[:-1]

    def sum_squares_and_weights(region: Region) -> NDArray:
        padded_region, crop = expand_region(region, (1,) * len(shape), shape)
        block = np.asarray(materialize_array(image, region=padded_region), np.float32)
        sums = np.zeros(2)
        for axis, distance in enumerate(distances):
            first, second = (block[part] for part in get_neighbor_regions(crop, axis, block.shape))
            differences = np.subtract(first, second, dtype=np.float64)
            if padding is not None:
                differences = differences[(first != padding).any(-1) & (second != padding).any(-1)]
            differences = differences.ravel()
            sums[0] += np.einsum("i,i->", differences, differences) / distance
            sums[1] += differences.size / distance
        return sums

    regions = _select_sample_regions(shape, 4)
    regions = regions or split_into_tiles(shape, (1,) * len(shape), 64 * image.shape[-1])
    sums = map_in_threads(sum_squares_and_weights, regions, 1 if is_lazy(image) else n_threads)
    square_sum, weight_sum = np.sum(sums, axis=0)
    if padding is not None and not square_sum:
        return estimate_sigma(image, distances, n_threads)
    return float(np.float32(np.sqrt(square_sum / weight_sum))) if square_sum else 1.0


def compute_similarity(first: NDArray, second: NDArray, sigma: float) -> NDArray:
    """Return ``exp(-difference**2 / (2 sigma**2))``, the square averaged over the last axis."""
    scale = np.float32(min(1 / (sigma * np.sqrt(2 * first.shape[-1])), np.finfo(np.float32).max))
    exponent = np.zeros(first.shape[:-1], np.float32)
    with np.errstate(over="ignore"):
        for channel in range(first.shape[-1]):
            difference = (first[..., channel] - second[..., channel]) * scale
            exponent -= difference * difference
    return np.exp(exponent, out=exponent)


def measure_foreground(image: Array, probabilities: Array, foreground: int) -> ForegroundStatistics:
    """Measure the intensities of class ``foreground``, weighting pixels by their probability."""
    first_pixel = np.asarray(image[(slice(0, 1),) * (len(image.shape) - 1)], np.float32)
    origin = _average_channels(first_pixel).item()
    # The moments of order 0 to 2 about ``origin``, of the whole image and of the foreground.
    moments = np.zeros((2, 3))
    for region in _select_sample_regions(image.shape[:-1], 2) or get_array_tiles(probabilities):
        block = np.asarray(materialize_array(image, region=region), np.float32)
        intensities = _average_channels(block).astype(np.float64) - origin
        weights = materialize_array(probabilities, region=region)[..., foreground]
        weights = weights.astype(np.float32, copy=False).astype(np.float64)
        for row, products in zip(moments, (np.ones_like(intensities), weights), strict=True):
            for order in range(3):
                row[order] += products.sum()
                products *= intensities
    if not moments[1, 0] > 0:
        moments[1] = moments[0]
    means = moments[:, 1] / moments[:, 0]
    image_std, foreground_std = np.sqrt(np.maximum(moments[:, 2] / moments[:, 0] - means**2, 0))
    image_std = image_std or np.float64(1)
    polarity = 1 if means[1] > means[0] else -1
    return ForegroundStatistics(
        mean=float(np.float32(origin + means[1])),
        standard_deviation=float(np.float32(max(foreground_std, 1e-3 * image_std))),
        gain=float(np.float32(polarity / image_std)),
    )


def compute_gradient_flux(
    image: Array, statistics: ForegroundStatistics, distances: NDArray
) -> Array:
    """Return, lazily, the gradient's flux out of each pixel: negative on foreground-like lines."""

    def compute_block(block: NDArray) -> NDArray:
        blurred = ndimage.gaussian_filter(
            _standardize_intensities(block, statistics), _FLUX_SIGMA / distances
        )
        flux = np.zeros_like(blurred)
        for axis, distance in enumerate(distances):
            gradient = ndimage.correlate1d(blurred, np.array([-0.5, 0, 0.5]) / distance, axis)
            flux += ndimage.correlate1d(gradient, [-1, 0, 1], axis)
        return flux[..., np.newaxis]

    return map_overlap(compute_block, image, 1, (_FLUX_HALO,) * len(distances), bytes_per_pixel=24)


def compute_continuation_costs(
    image: Array,
    statistics: ForegroundStatistics,
    distances: NDArray,
    line_length: int,
    n_threads: int,
) -> Array:
    """Return, lazily, the cost of ending the foreground at each pixel, along rows and columns.

    The last axis holds the cost of a step to the next row, then to the next column.
    """
    dy, dx = distances[-2:].tolist()

    def compute_block(block: NDArray) -> NDArray:
        standardized = _standardize_intensities(block, statistics)
        section_angles = [
            line_filter_transform(section, line_length, spacing=(dy, dx), n_jobs=n_threads)[1]
            for section in standardized.reshape(-1, *standardized.shape[-2:])
        ]
        angles = np.reshape(section_angles, standardized.shape)
        row_costs = np.abs(np.sin(angles)) / dy
        column_costs = np.abs(np.cos(angles)) / dx
        similarity = compute_similarity(
            _average_channels(block)[..., np.newaxis],
            np.full(1, statistics.mean, np.float32),
            statistics.standard_deviation,
        )
        return np.stack([row_costs * similarity, column_costs * similarity], axis=-1)

    radius = line_length // 2 + 1
    halo = (0, radius, radius)[-len(distances) :]
    return map_overlap(compute_block, image, 2, halo, bytes_per_pixel=48)


def _average_channels(block: NDArray) -> NDArray:
    return block[..., 0] if block.shape[-1] == 1 else np.ascontiguousarray(block).mean(axis=-1)


def _standardize_intensities(block: NDArray, statistics: ForegroundStatistics) -> NDArray:
    """Return intensities in standard deviations, with the foreground bright."""
    return (_average_channels(block) - np.float32(statistics.mean)) * np.float32(statistics.gain)
