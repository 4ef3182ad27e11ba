"""Filters along straight line segments within a section."""

from collections.abc import Sequence
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import check_scalar

from .._core.lazy.regions import Region, split_into_tiles
from .._core.runtime.threads import get_thread_count, map_in_threads
from .._core.validation import check_images
from ._filter_types import FilterBlock, LocalFilter, RelativeSpacing, compute_relative_spacing
from ._kernels import Reduction, update_argmin_values
from ._stencils import Stencils

#: The segment length, in pixels of the finer axis.
_SEGMENT_LENGTH = 19
#: The number of segment angles of the "membrane" and "kuwahara" filters.
_N_ANGLES = 10
#: The number of segment angles of the Line Filter Transform.
_N_TRANSFORM_ANGLES = 16


def line_filter_transform(
    section: ArrayLike,
    length: float = _SEGMENT_LENGTH,
    n_angles: int = _N_TRANSFORM_ANGLES,
    *,
    spacing: Sequence[float] | None = None,
    n_jobs: int | None = None,
) -> tuple[NDArray, NDArray]:
    """Find the brightest straight segment centered on each pixel (Sandberg and Brega, 2007).

    Parameters
    ----------
    section : array-like of shape (height, width)
        The image, which is padded symmetrically. Invert it first to find dark lines.
    length : float, default=19
        The segment's length in pixels of the finer axis, from 1 to 1024. It is sampled at an odd
        number of points one pixel apart, each at its nearest pixel.
    n_angles : int, default=16
        The number of angles, evenly spaced over 180 degrees; at most 256.
    spacing : (float, float), optional
        The distance between rows and between columns.
    n_jobs : int, optional
        The number of threads. None uses every core.

    Returns
    -------
    response : ndarray of shape (height, width), float32
        The largest mean along a segment.
    angle : ndarray of shape (height, width), float32
        That segment's angle in radians, in [0, pi): it runs along ``(dy, dx) = (sin, cos)``.
        Ties resolve to the largest angle.
    """
    check_scalar(length, "length", Real, min_val=1, max_val=1024)
    check_scalar(n_angles, "n_angles", Integral, min_val=1, max_val=256)
    if np.ndim(section) != 2:
        raise ValueError(f"section must be one 2-D image, but its shape is {np.shape(section)}.")
    (image,) = check_images([section], spacing=spacing)
    data = np.asarray(image, np.float32)[np.newaxis]
    segments = _build_segment_stencils(length, n_angles, compute_relative_spacing(image.spacing, 2))
    out = np.empty((2, *data.shape), np.float32)

    def compute_tile(region: Region) -> None:
        region = (slice(0, 1), *region)
        _select_extreme_segment(
            _compute_segment_means(FilterBlock(data, region), segments), np.maximum, out[:, *region]
        )

    tiles = split_into_tiles(image.shape, _compute_halo(segments), 64 * n_angles)
    map_in_threads(compute_tile, tiles, get_thread_count(n_jobs))
    return out[0, 0], out[1, 0]


def make_line_filter(relative_spacing: RelativeSpacing) -> LocalFilter:
    """Return a filter for the Line Filter Transform of bright lines and of dark lines."""
    segments = _build_segment_stencils(_SEGMENT_LENGTH, _N_TRANSFORM_ANGLES, relative_spacing)

    def compute_features(block: FilterBlock, out: NDArray) -> None:
        means = _compute_segment_means(block, segments)
        _select_extreme_segment(means, np.maximum, out[:2])
        _select_extreme_segment(means, np.minimum, out[2:])

    names = ["line_bright", "line_bright_angle", "line_dark", "line_dark_angle"]
    return LocalFilter(names, _compute_halo(segments), compute_features)


def make_membrane_filter(relative_spacing: RelativeSpacing) -> LocalFilter:
    """Return a filter for statistics, over the angles, of the mean along a centered segment."""
    segments = _build_segment_stencils(_SEGMENT_LENGTH, _N_ANGLES, relative_spacing)

    def compute_features(block: FilterBlock, out: NDArray) -> None:
        means = list(_compute_segment_means(block, segments))
        # Odd-even transposition sort: numpy.sort is slow on short axes.
        for sort_pass in range(_N_ANGLES):
            for k in range(sort_pass % 2, _N_ANGLES - 1, 2):
                a, b = means[k : k + 2]
                means[k : k + 2] = np.minimum(a, b), np.maximum(a, b, out=b)
        out[3] = sum(means)
        out[0] = out[3] / _N_ANGLES
        out[1] = means[-1]
        out[2] = means[0]
        out[4] = np.sqrt(sum((mean - out[0]) ** 2 for mean in means) / _N_ANGLES)
        out[5] = (means[(_N_ANGLES - 1) // 2] + means[_N_ANGLES // 2]) / 2

    names = [f"membrane_{name}" for name in ("mean", "max", "min", "sum", "std", "median")]
    return LocalFilter(names, _compute_halo(segments), compute_features)


def make_kuwahara_filter(relative_spacing: RelativeSpacing) -> LocalFilter:
    """Return a filter for the mean of the most homogeneous segment through each pixel.

    The three criteria are variance, variance / mean and variance / mean ** 2.
    """
    segments = _build_segment_stencils(_SEGMENT_LENGTH, _N_ANGLES, relative_spacing)
    halo_y, halo_x = _compute_halo(segments)

    def compute_features(block: FilterBlock, out: NDArray) -> None:
        padded = block.read_padded((2 * halo_y, 2 * halo_x))
        _, height, width = block.shape
        moments = np.empty((2, 1, height + 2 * halo_y, width + 2 * halo_x), np.float32)
        min_scores = np.full((3, height, width), np.inf, np.float32)
        best_means = np.zeros_like(min_scores)
        for segment in segments:
            mean, score = segment.apply(padded, moments, Reduction.VARIANCE)[:, 0]
            offsets = np.unique((segment.offsets[:, 1:] + (halo_y, halo_x)) @ (mean.shape[1], 1))
            brightness = np.maximum(mean, 1 / 255)
            for criterion in range(3):
                update_argmin_values(
                    score, mean, offsets, min_scores[criterion], best_means[criterion]
                )
                score /= brightness
        out[:, 0] = best_means

    names = [f"kuwahara_variance{suffix}" for suffix in ("", "_by_mean", "_by_mean2")]
    return LocalFilter(names, (2 * halo_y, 2 * halo_x), compute_features)


def _build_segment_stencils(
    length: float, n_angles: int, relative_spacing: RelativeSpacing
) -> list[Stencils]:
    """Return one averaging stencil per angle, along a centered segment of ``length`` pixels."""
    positions = np.arange(-int(length // 2), int(length // 2) + 1)
    weights = np.full(len(positions), 1 / len(positions))
    segments = []
    for angle in np.arange(n_angles) * np.pi / n_angles:
        points = np.outer(
            positions, (0, np.sin(angle) / relative_spacing[0], np.cos(angle) / relative_spacing[1])
        )
        # Round twice, so that ties at 0.5 round symmetrically in all quadrants.
        segments.append(Stencils((np.rint(points.round(9)), weights)))
    return segments


def _compute_halo(segments: Sequence[Stencils]) -> tuple[int, ...]:
    """Return the largest (y, x) offset in ``segments``, in pixels."""
    return tuple(np.max([segment.halo[1:] for segment in segments], axis=0).tolist())


def _compute_segment_means(block: FilterBlock, segments: Sequence[Stencils]) -> NDArray:
    """Return the mean along each segment, of shape ``(len(segments), *block.shape)``."""
    padded = block.read_padded(_compute_halo(segments))
    means = np.empty((len(segments), *block.shape), np.float32)
    for segment, mean in zip(segments, means, strict=True):
        segment.apply(padded, mean[np.newaxis])
    return means


def _select_extreme_segment(means: NDArray, extremum: np.ufunc, out: NDArray) -> None:
    """Write the ``extremum`` of ``means`` to ``out[0]`` and its angle in radians to ``out[1]``.

    This is several times faster than `numpy.argmax`.
    """
    extremum.reduce(means, out=out[0])
    index = np.zeros(means.shape[1:], np.uint8)
    for k, mean in enumerate(means):
        np.maximum(index, (mean == out[0]) * np.uint8(k), out=index)
    np.multiply(index, np.float32(np.pi / len(means)), out=out[1])
