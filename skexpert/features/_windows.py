"""Statistics of a rectangular window around each pixel, and the bilateral filter."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from .._core.lazy.regions import Region, split_shape_evenly
from .._core.runtime.threads import raise_if_cancelled
from ._filter_types import FilterBlock, LocalFilter, RelativeSpacing, pad_to_3d
from ._kernels import Reduction
from ._median import compute_window_median
from ._stencils import Stencils, correlate_along_axis, correlate_separably

#: A window's radius in pixels along each axis.
type Radii = tuple[int, ...]

#: The maximum number of values that one kernel call reads, which bounds cancellation latency.
_MAX_READS_PER_CALL = 2**27
#: The in-plane size of the median filter's tiles, in pixels.
_MEDIAN_TILE_SIZE = 48
#: Pairs of a radius in pixels and a range sigma in 8-bit gray levels.
_BILATERAL_PARAMS = tuple(itertools.product((5, 10), (50, 100)))


def make_window_filter(name: str, scale: float, relative_spacing: RelativeSpacing) -> LocalFilter:
    """Return a filter for the statistic ``name`` of a window of radius ``scale`` pixels."""
    radii = tuple(int(scale / axis_spacing + 0.5) for axis_spacing in relative_spacing)
    statistic = WINDOW_STATISTICS[name]
    return LocalFilter(
        [f"{name}_{scale:g}"], radii, lambda block, out: statistic(block, radii, out[0])
    )


def _make_uniform_kernel(radius: int) -> NDArray:
    """Return a 1-D averaging kernel of length ``2 * radius + 1``."""
    return np.full(2 * radius + 1, 1 / (2 * radius + 1))


def _compute_mean(block: FilterBlock, radii: Radii, out: NDArray) -> None:
    """Write the mean of each pixel's window to ``out``."""
    out[...] = correlate_separably(block, [_make_uniform_kernel(radius) for radius in radii])


def _compute_variance(block: FilterBlock, radii: Radii, out: NDArray) -> None:
    """Write the variance of each pixel's window to ``out``.

    Applies the law of total variance axis by axis: variance of the means plus mean of the
    variances.
    """
    mean = block.read_padded(radii)
    variance = None
    for axis, radius in enumerate(radii, start=3 - len(radii)):
        shape = list(mean.shape)
        shape[axis] -= 2 * radius
        weights = _make_uniform_kernel(radius)
        moments = np.empty((2, *shape), np.float32)
        mean, total_variance = Stencils.from_axis_weights(axis, weights).apply(
            mean, moments, Reduction.VARIANCE
        )
        if variance is not None:
            total_variance += correlate_along_axis(variance, axis, weights)
        variance = total_variance
    out[...] = variance


def _make_extremum_statistic(
    ufunc: np.ufunc, morphology: Callable
) -> Callable[[FilterBlock, Radii, NDArray], None]:
    """Return a window minimum or maximum: ``ufunc`` across sections, then 2-D ``morphology``."""

    def compute_extremum(block: FilterBlock, radii: Radii, out: NDArray) -> None:
        radius_z, radius_y, radius_x = pad_to_3d(radii)
        padded = block.read_padded(radii)
        footprint = np.ones((2 * radius_y + 1, 2 * radius_x + 1), np.uint8)
        for z, section in enumerate(out):
            plane = morphology(ufunc.reduce(padded[z : z + 2 * radius_z + 1]), footprint)
            section[...] = plane[
                radius_y : radius_y + len(section), radius_x : radius_x + section.shape[1]
            ]

    return compute_extremum


def _compute_median(block: FilterBlock, radii: Radii, out: NDArray) -> None:
    """Write the exact median of each pixel's window to ``out``."""
    radii = pad_to_3d(radii)
    radius_z, radius_y, radius_x = radii
    padded = block.read_padded(radii)
    if radius_z == 0 and radius_y == radius_x and radius_x in (1, 2):  # OpenCV's float window sizes
        for plane, section in zip(padded, out, strict=True):
            section[...] = cv2.medianBlur(plane, 2 * radius_x + 1)[
                radius_y:-radius_y, radius_x:-radius_x
            ]
        return
    reads_per_section = _MEDIAN_TILE_SIZE**2 * (2 * radius_z + 1) * (2 * radius_x + 1)
    depth = np.clip(_MAX_READS_PER_CALL // reads_per_section, 1, 2 * radius_z + 1)
    tile_shape = (depth, _MEDIAN_TILE_SIZE, _MEDIAN_TILE_SIZE)
    for tile, expanded in _iter_tiles(out.shape, tile_shape, radii):
        values = np.ascontiguousarray(padded[expanded])
        compute_window_median(values, np.argsort(values, axis=None), out[tile])


WINDOW_STATISTICS = {
    "mean": _compute_mean,
    "minimum": _make_extremum_statistic(np.minimum, cv2.erode),
    "maximum": _make_extremum_statistic(np.maximum, cv2.dilate),
    "median": _compute_median,
    "variance": _compute_variance,
}


def make_bilateral_filters(relative_spacing: RelativeSpacing) -> list[LocalFilter]:
    """Return one bilateral filter per entry of `_BILATERAL_PARAMS`."""
    return [
        _make_bilateral_filter(radius, range_sigma, relative_spacing)
        for radius, range_sigma in _BILATERAL_PARAMS
    ]


def _make_bilateral_filter(
    radius: int, range_sigma: int, relative_spacing: RelativeSpacing
) -> LocalFilter:
    """Return a bilateral filter in a ball of ``radius`` pixels, with spatial sigma ``radius / 2``.

    ``range_sigma`` is in 8-bit gray levels.
    """
    radii = tuple(int(radius / axis_spacing + 1e-6) for axis_spacing in relative_spacing)
    grid = np.ix_(
        *(
            axis_spacing * np.arange(-axis_radius, axis_radius + 1)
            for axis_spacing, axis_radius in zip(relative_spacing, radii, strict=True)
        )
    )
    squared_distances = np.sum(np.square(np.broadcast_arrays(*grid)), axis=0) / radius**2
    ball = Stencils.from_kernels(np.exp(-2 * squared_distances) * (squared_distances < 1 + 1e-5))

    def compute_features(block: FilterBlock, out: NDArray) -> None:
        padded = block.read_padded(radii)
        n_rows = max(_MAX_READS_PER_CALL // (len(ball.weights) * block.shape[2]), 1)
        for tile, expanded in _iter_tiles(
            block.shape, (1, n_rows, block.shape[2]), pad_to_3d(radii)
        ):
            ball.apply(padded[expanded], out[:, *tile], Reduction.BILATERAL, range_sigma / 255)

    return LocalFilter([f"bilateral_{radius}_{range_sigma}"], radii, compute_features)


def _iter_tiles(
    shape: Sequence[int], max_tile_shape: Sequence[int], radii: Radii
) -> Iterator[tuple[Region, Region]]:
    """Yield each tile of ``shape`` with its input region in the array padded by ``radii``.

    Checks for cancellation before each tile.
    """
    for tile in split_shape_evenly(shape, max_tile_shape):
        raise_if_cancelled()
        yield (
            tile,
            tuple(
                slice(span.start, span.stop + 2 * axis_radius)
                for span, axis_radius in zip(tile, radii, strict=True)
            ),
        )
