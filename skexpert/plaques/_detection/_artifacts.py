"""Two background components that are too narrow for the disk filter: stripes and the bright edge.

Both are elongated, so a median along them estimates them and preserves plaques.
"""

import math

import numpy as np
from numpy.typing import NDArray

from .._filters import average_bins, interpolate_bins
from . import _medians

#: The radius of the median window along a stripe, in bins.
STRIPE_WINDOW_RADIUS = _medians.WINDOW_RADIUS
#: The radius of the median window along the tissue edge, in plaque radii.
EDGE_WINDOW_RADIUS = 3.0
# In radians. Several directions are tried because the edge normal is approximate.
_EDGE_ANGLE_OFFSETS = (-0.15, 0, 0.15)


def compute_running_median(values: NDArray, axis: int) -> NDArray:
    """Return the 13-point running median along ``axis``, ignoring NaN; 0 with under 5 values."""
    length = values.shape[axis]
    leading_axes = (slice(None),) * axis
    shape = (*values.shape[:axis], length + 2 * STRIPE_WINDOW_RADIUS, *values.shape[axis + 1 :])
    padded = np.full(shape, np.nan, np.float32)
    out = np.empty(shape, np.float32)
    padded[(*leading_axes, slice(STRIPE_WINDOW_RADIUS, -STRIPE_WINDOW_RADIUS))] = values
    _medians.compute_running_medians(
        padded.ravel(), math.prod(shape[axis + 1 :]), STRIPE_WINDOW_RADIUS - 1, out.ravel()
    )
    return out[(*leading_axes, slice(length))]


def estimate_stripes(section: NDArray, axis: int, bin_size: int) -> NDArray:
    """Return the component of ``section`` that is constant over many bins along ``axis``."""
    return interpolate_bins(
        compute_running_median(average_bins(section, bin_size, axis), axis),
        bin_size,
        axis,
        section.shape[axis],
    )


def compute_edge_median(
    section: NDArray, pixels: NDArray, normals: NDArray, radii: NDArray
) -> NDArray:
    """Return the median of ``section`` along the tissue edge at each of ``pixels``.

    ``pixels`` has shape (2, n), ``normals`` holds the angles of the edge normals in radians, and
    ``radii`` is the plaque radius in rows and in columns. Of three lines through each pixel, the
    one with the smallest percentile range is used.
    """
    angles = normals + np.array(_EDGE_ANGLE_OFFSETS, np.float32)[:, np.newaxis]
    dy, dx = (radii * EDGE_WINDOW_RADIUS / _medians.WINDOW_RADIUS).tolist()
    steps = np.array([np.cos(angles) * dy, np.sin(angles) * -dx], np.float32)
    medians, percentile_ranges = _medians.compute_line_medians(
        section, pixels.astype(np.intc), steps
    )
    return np.take_along_axis(medians, percentile_ranges.argmin(axis=0, keepdims=True), 0)[0]
