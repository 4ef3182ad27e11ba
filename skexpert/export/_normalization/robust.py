"""An image's own mean and standard deviation, without padding, saturation or outliers."""

from functools import reduce
from operator import mul

import numpy as np

from ..._core.intensity import robust
from .._functions import arange, maximum, minimum, sort, sqrt, square, stack, where
from .._graph import Tensor
from .probing import RUN_COUNT, get_spatial_shape, read_runs, sample_volume


def compute_robust_scalings(image: Tensor, ndim: int) -> list[Tensor]:
    """Return the standard deviations and the means of a (channel, *spatial) ``image``."""
    shape = get_spatial_shape(image, ndim)
    counts = arange(stack(shape).max()) + 1
    pixel_counts = reduce(mul, [minimum(counts, length) for length in shape])
    index_count = (pixel_counts <= robust._MAX_SAMPLED_PIXEL_COUNT).sum()

    def read_pixels(run_count: int) -> Tensor:
        return read_runs(image, [index_count] * ndim, run_count).reshape(image.get_length(), -1)

    if ndim == 2:
        pixels = read_pixels(RUN_COUNT)
    else:
        pixels = sample_volume(image, read_pixels, _measure_padding)
    return image.graph.map_slices(_compute_robust_moments, pixels)


def _measure_padding(pixels: Tensor) -> Tensor:
    is_extreme = (pixels <= pixels.min(1)[:, None]) | (pixels >= pixels.max(1)[:, None])
    return is_extreme.astype(np.float64).mean()


def _compute_robust_moments(values: Tensor) -> list[Tensor]:
    """Return a positive standard deviation and the mean, clipping as much as leaves some spread."""
    values = sort(values).astype(np.float64)
    count = values.get_length()
    # The three attempts: the interior values and all values, both clipped, then all unclipped.
    is_interior = np.array([1, 0, 0])
    starts = (values <= values[0]).sum() * is_interior
    stops = count - (values >= values[-1]).sum() * is_interior
    fractions = [robust._CLIPPED_FRACTION, robust._CLIPPED_FRACTION, 0]
    ranks = (maximum(stops - starts, 0).astype(np.float64) * fractions).astype(np.int64)
    lows = values[minimum(starts + ranks, count - 1)]
    highs = values[maximum(stops - 1 - ranks, 0)]
    has_spread = lows < highs
    attempt = (has_spread | [False, False, True]).astype(np.float32).argmax()

    clipped = values[starts[attempt] : stops[attempt]].clip(lows[attempt], highs[attempt])
    mean = clipped.mean()
    constant_deviation = where(abs(mean) > 0, abs(mean), 1)
    deviation = sqrt(square(clipped - mean).mean())
    return [where(has_spread[attempt], deviation, constant_deviation), mean]
