"""The orientations and sizes that the search tries."""

import numpy as np
from numpy.typing import NDArray

from ._pose import (
    compute_mean_rotation,
    convert_to_rotation_matrices,
    convert_to_rotation_vectors,
    make_cartesian_grid,
)

#: The finest step between orientations, in radians.
_ANGLE_STEP = 0.2
_MAX_ORIENTATIONS = 1000
#: The finest step between the logarithms of sizes.
_SIZE_STEP = 0.1
_MAX_SIZES = 350


def build_orientation_grid(rotations: NDArray, max_angle: float | None) -> tuple[NDArray, float]:
    """Return rotation matrices to search, and the step between them in radians.

    They cover the training ``rotations`` or, with ``max_angle``, all within that many radians of
    their mean.
    """
    mean_rotation = compute_mean_rotation(rotations)
    vectors = convert_to_rotation_vectors(rotations @ mean_rotation.T)
    low, high = _compute_padded_range(vectors, 0.1)
    limit = min(np.linalg.norm(vectors, axis=1).max() * (1 + 2 / len(vectors)) + 0.2, np.pi)
    if max_angle is not None:
        limit = max_angle
        low = np.full_like(low, -limit)
        high = np.full_like(high, limit)
    step = _ANGLE_STEP
    while True:
        grid = _make_step_grid(low, high, step)
        grid = grid[np.linalg.norm(grid, axis=1) <= min(limit + step / 2, np.pi + step / 4)]
        if len(grid) <= _MAX_ORIENTATIONS:
            return convert_to_rotation_matrices(grid) @ mean_rotation, step
        step *= 1.05


def build_size_grid(sizes: NDArray) -> tuple[NDArray, float]:
    """Return sizes that cover the training ``sizes``, and the step between their logarithms."""
    log_sizes = np.log(sizes)
    mean_log_size = log_sizes.mean(axis=0)
    low, high = _compute_padded_range(log_sizes - mean_log_size, 0.08)
    step = _SIZE_STEP
    while len(grid := _make_step_grid(low, high, step)) > _MAX_SIZES:
        step *= 1.05
    return np.exp(mean_log_size + grid), step


def _compute_padded_range(values: NDArray, margin: float) -> tuple[NDArray, NDArray]:
    """Return each column's range, padded by ``margin`` plus the range over the row count."""
    margins = margin + np.ptp(values, axis=0) / len(values)
    return values.min(axis=0) - margins, values.max(axis=0) + margins


def _make_step_grid(low: NDArray, high: NDArray, step: float) -> NDArray:
    """Return the grid of multiples of ``step`` from about ``low`` to about ``high``."""
    ends = zip(np.rint(low / step), np.rint(high / step), strict=True)
    return make_cartesian_grid(*(np.arange(first, last + 1) for first, last in ends)) * step
