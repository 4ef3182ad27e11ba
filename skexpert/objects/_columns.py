"""The columns of the measurement table, with scikit-image's names and definitions."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import SphericalVoronoi

from ._measuring_kernels import sum_moments
from ._sums import MOMENT_AXES, Moments, ObjectSums, list_directions

type Columns = dict[str, NDArray]

#: The counts of `count_outline_steps` per step.
_SUBSTEP_COUNT = 6
#: Crofton's formula: the boundary's measure per crossing of lines with unit density, by axis count.
_CROFTON_FACTORS = {2: math.pi / 2, 3: 2.0}
_INTENSITY_PROPERTIES = ("intensity_mean", "intensity_std", "intensity_min", "intensity_max")


def build_columns(
    sums: ObjectSums,
    shape: Sequence[int],
    spacing: Sequence[float],
    channel_suffixes: Sequence[str],
) -> Columns:
    """Return all standard columns for the objects in an image of ``shape``."""
    fits_int64 = not len(sums.ids) or int(sums.ids[-1]) <= np.iinfo(np.int64).max
    columns = {
        "label": sums.ids.astype(np.int64 if fits_int64 else np.uint64),
        **_compute_position_columns(sums.moments, shape, spacing),
        **_compute_shape_columns(sums.moments, spacing),
        **_compute_boundary_columns(sums, spacing),
    }
    statistics = [_compute_statistics(channel, sums.moments.sizes) for channel in sums.intensities]
    for index, name in enumerate(_INTENSITY_PROPERTIES):
        for suffix, values in zip(channel_suffixes, statistics, strict=True):
            columns[name + suffix] = values[index]
    return columns


def measure_boxes(
    starts: NDArray,
    stops: NDArray,
    objects: NDArray,
    object_count: int,
    shape: Sequence[int],
    spacing: Sequence[float],
) -> Columns:
    """Return the position and size columns of 3-D objects that consist of disjoint boxes.

    ``starts`` and ``stops`` have shape (n_boxes, 3), and ``objects`` gives each box's row. A row
    without a box has size 0 and a centroid of NaN.
    """
    boxes = np.ascontiguousarray(np.hstack([starts, stops - starts], dtype=np.int32))
    moments = Moments(*sum_moments(boxes, np.ascontiguousarray(objects, np.intp), object_count))
    with np.errstate(invalid="ignore"):
        return _compute_position_columns(moments, shape, spacing)


def _compute_position_columns(
    moments: Moments, shape: Sequence[int], spacing: Sequence[float]
) -> Columns:
    """Return the centroid, the bounding box, the contact with the border, and the size."""
    ndim = len(shape)
    starts = moments.starts[:, -ndim:]
    stops = moments.stops[:, -ndim:]
    centroids = (starts + moments.first[:, -ndim:] / moments.sizes[:, np.newaxis]) * spacing
    return {
        **{f"centroid-{axis}": column for axis, column in enumerate(centroids.T)},
        **{f"bbox-{index}": column for index, column in enumerate([*starts.T, *stops.T])},
        "touches_border": ((starts == 0) | (stops == shape)).any(axis=1),
        "num_pixels": moments.sizes,
        "area": moments.sizes * math.prod(spacing),
    }


def _compute_shape_columns(moments: Moments, spacing: Sequence[float]) -> Columns:
    """Return the columns that follow from the size, the bounding box and the second moments."""
    ndim = len(spacing)
    sizes = moments.sizes.astype(float)
    covariances = np.empty((len(sizes), 3, 3))
    for column, (i, j) in enumerate(MOMENT_AXES):
        scatter = sizes * moments.second[:, column] - moments.first[:, i] * moments.first[:, j]
        covariances[:, i, j] = covariances[:, j, i] = scatter / sizes**2
    covariances = covariances[:, -ndim:, -ndim:] * np.outer(spacing, spacing)
    variances = np.linalg.eigvalsh(covariances).clip(0)
    # A solid ellipsoid's variance along an axis is its squared radius over ndim + 2.
    axis_lengths = 2 * np.sqrt((ndim + 2) * variances)
    columns = {
        "equivalent_diameter_area": (2 * ndim * sizes * math.prod(spacing) / np.pi) ** (1 / ndim),
        "extent": sizes / (moments.stops - moments.starts).prod(axis=1),
        "axis_major_length": axis_lengths[:, -1],
        "axis_minor_length": axis_lengths[:, 0],
    }
    if ndim == 2:
        minor, major = variances.T
        ratios = np.divide(minor, major, out=np.ones(len(sizes)), where=major > 0)
        columns["eccentricity"] = np.sqrt(1 - ratios)
        differences = covariances[:, 0, 0] - covariances[:, 1, 1]
        angles = np.arctan2(2 * covariances[:, 0, 1], differences) / 2
        is_isotropic = (differences == 0) & (covariances[:, 0, 1] == 0)
        columns["orientation"] = np.where(is_isotropic, -np.pi / 4, angles)
    return columns


def _compute_boundary_columns(sums: ObjectSums, spacing: Sequence[float]) -> Columns:
    """Return the two estimates of the perimeter in 2-D, or the surface area in 3-D."""
    ndim = len(spacing)
    line_weights = _compute_line_weights(tuple(spacing))
    crossing_counts = 2 * sums.exit_counts
    crofton_measure = _CROFTON_FACTORS[ndim] * (crossing_counts * line_weights).sum(axis=1)
    if ndim == 3:
        return {"surface_area": crofton_measure}
    step_lengths = np.array([*spacing, math.hypot(*spacing)])
    perimeter = (sums.outline_steps * step_lengths).sum(axis=1) / _SUBSTEP_COUNT
    return {"perimeter": perimeter, "perimeter_crofton": crofton_measure}


@lru_cache
def _compute_line_weights(spacing: tuple[float, ...]) -> NDArray:
    """Return the weight of a crossing along each of `list_directions`, in Crofton's formula."""
    vectors = list_directions(len(spacing)) * spacing
    lengths = np.linalg.norm(vectors, axis=1)
    directions = vectors / lengths[:, np.newaxis]
    # Each direction stands for the part of the circle or sphere that is nearest to it.
    cells = SphericalVoronoi(np.vstack([directions, -directions])).calculate_areas()[: len(vectors)]
    return cells / cells.sum() * math.prod(spacing) / lengths


def _compute_statistics(channel_sums: NDArray, sizes: NDArray) -> tuple[NDArray, ...]:
    """Return the values of `_INTENSITY_PROPERTIES`. All are NaN for an object that contains NaN."""
    minima, maxima, totals, squares = channel_sums.T
    minima, maxima = np.where(np.isnan(totals), np.nan, [minima, maxima])
    offsets = totals / sizes
    with np.errstate(invalid="ignore"):  # Infinite values give NaN.
        variances = (squares / sizes - offsets**2).clip(0)
    return minima + offsets, np.sqrt(variances), minima, maxima
