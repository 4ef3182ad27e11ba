"""The geometry of a patch's transformed copies, which are called views."""

import math
from collections.abc import Sequence
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from ..transformations import (
    PatchGrid,
    Rotations,
    Transformation,
    TransformationElements,
    Warp,
    get_ordered_factors,
)

type Crop = int | Sequence[int] | None


def compute_view_shape(grid: PatchGrid, warps: Sequence[Warp], crop: Crop) -> tuple[int, ...]:
    """Return the spatial shape of each view.

    That is ``crop`` if it is given. Otherwise it is the patch's shape, extended to a physical
    square or cube if ``warps`` has a rotation of more than about 30 degrees.
    """
    warp_axes = grid.warp_axes
    if crop is None:
        matrices = [warp.matrix for warp in warps if warp.matrix is not None]
        if not any(np.abs(np.triu(matrix, 1)).max() > 0.5 for matrix in matrices):
            return grid.shape
        extent = max(grid.shape[axis] * grid.aspect[axis] for axis in warp_axes)
        return tuple(
            round(extent / grid.aspect[axis]) if axis in warp_axes else length
            for axis, length in enumerate(grid.shape)
        )
    crop_shape = np.asarray(crop).tolist()
    if isinstance(crop, Integral):
        crop_shape = [crop_shape if axis in warp_axes else n for axis, n in enumerate(grid.shape)]
    if np.shape(crop_shape) != (grid.ndim,) or not all(
        isinstance(n, int) and 0 < n <= limit
        for n, limit in zip(crop_shape, grid.shape, strict=True)
    ):
        raise ValueError(
            f"crop={crop!r} does not fit in samples of spatial shape {grid.shape}. Pass one "
            "positive integer, or one per axis, no larger than that shape."
        )
    return tuple(crop_shape)


def compute_source_coordinates(warps: Sequence[Warp], shape: Sequence[int]) -> NDArray:
    """Return each view pixel's source, in pixels from the center: (n_warps, n_pixels, ndim)."""
    points = np.indices(shape).reshape(len(shape), -1) - (np.array(shape)[:, np.newaxis] - 1) / 2
    return np.stack([warp.map_coordinates(points).T for warp in warps])


def compute_context_shape(
    transformations: Transformation | None, view: PatchGrid
) -> tuple[int, ...]:
    """Return the smallest odd patch shape that contains the sources of all views on ``view``."""
    warps = TransformationElements.from_transformations(transformations, view).warps
    radii = np.abs(compute_source_coordinates(warps, view.shape)).max(axis=(0, 1))
    if compute_max_jitter_angle(transformations, view):
        half_extents = (np.array(view.shape) - 1) / 2 * view.aspect
        half_diagonal = np.linalg.norm(half_extents[view.warp_axes])
        for axis in view.warp_axes:
            radii[axis] = max(radii[axis], half_diagonal / view.aspect[axis])
    return tuple(
        max(length, 2 * math.ceil(radius) + 1)
        for length, radius in zip(view.shape, radii.round(6), strict=True)
    )


def compute_max_jitter_angle(transformations: Transformation | None, grid: PatchGrid) -> float:
    """Return half the step between the rotation angles, in radians; 0 for under three angles."""
    half_steps = []
    for factor in get_ordered_factors(transformations):
        if not isinstance(factor, Rotations) or factor.n <= 2:
            continue
        if factor.max_angle < 180:
            half_steps.append(factor.max_angle / (factor.n - 1))
        else:
            is_isotropic_volume = len(grid.warp_axes) == 3
            half_steps.append(180 / (4 if is_isotropic_volume else factor.n))
    return math.radians(min(half_steps, default=0))


def build_angle_groups(
    transformations: Transformation | None, grid: PatchGrid, min_angles: int | None
) -> NDArray:
    """Partition the warps into groups of evenly spaced angles: (n_groups, group_size) indices.

    The number of angles in a group is the smallest divisor of their total that is at least
    ``min_angles``. With None, there is one group.
    """
    factors = get_ordered_factors(transformations)
    factor_warps = [factor._build_warps(grid) for factor in factors]
    factor_sizes = [len(warps) or 1 for warps in factor_warps]
    indices = np.arange(math.prod(factor_sizes)).reshape(factor_sizes)
    if not min_angles or len(grid.warp_axes) != 2:
        return indices.reshape(1, -1)
    for axis, (factor, warps) in enumerate(zip(factors, factor_warps, strict=True)):
        if isinstance(factor, Rotations) and factor.n > min_angles:
            n_angles = next(n for n in range(min_angles, factor.n + 1) if factor.n % n == 0)
            n_groups = factor.n // n_angles
            rows = [np.asarray(warp.matrix)[grid.warp_axes[0], grid.warp_axes] for warp in warps]
            order = np.argsort([math.atan2(sin, cos) for cos, sin in rows])
            by_angle = np.moveaxis(indices, axis, 0)[order].reshape(n_angles, n_groups, -1)
            return by_angle.swapaxes(0, 1).reshape(n_groups, -1)
    return indices.reshape(1, -1)


def compute_rotated_shape(grid: PatchGrid, warps: Sequence[Warp]) -> tuple[int, ...]:
    """Return the patch's shape after a 90-degree rotation if ``warps`` has one, else its own."""
    first_axis, second_axis = [0, *grid.warp_axes][-2:]
    # Two points, one pixel apart along the second axis.
    points = np.outer(np.arange(grid.ndim) == second_axis, [0.0, 1.0])
    swaps_axes = any(abs(np.diff(warp.map_coordinates(points)[first_axis])) == 1 for warp in warps)
    shape = list(grid.shape)
    if swaps_axes and grid.aspect[first_axis] == grid.aspect[second_axis]:
        shape[first_axis], shape[second_axis] = shape[second_axis], shape[first_axis]
    return tuple(shape)
