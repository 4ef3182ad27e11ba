"""Consistent poses from masks, by rotating each mask to best match the mean of all."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from ..._core.runtime.threads import map_in_threads
from ._masks import ObjectMask
from ._pose import (
    PoseBatch,
    compute_angles_between,
    compute_mean_rotation,
    convert_to_rotation_matrices,
    count_rotation_angles,
    make_ball_grid,
)
from ._scans import Grid

#: The number of coarse rotations from which the local search starts.
_N_STARTS = 4
#: The cost of a 180-degree rotation, relative to the template's variance. It breaks symmetry ties.
_ROTATION_COST = 0.02
#: If the objects tilt from an image axis by less than this (radians), it is one of their axes.
_MAX_AXIS_TILT = np.radians(15)


class _SmoothedMask:
    """A mask's second moments, and its one-hot classes after Gaussian smoothing."""

    def __init__(self, object_mask: ObjectMask, n_parts: int) -> None:
        self.center, covariance = object_mask.compute_moments()
        n_dims = len(self.center)
        #: Its square root along an axis is the diameter of an ellipsoid with that moment.
        self.moments = 4 * (n_dims + 2) * covariance
        length = np.linalg.det(self.moments) ** (0.5 / n_dims)
        codes, origin, spacing = object_mask.subsample(length / 24)
        sigmas = length / 20 / spacing
        margins = np.ceil(2 * sigmas).astype(int)
        parts = np.pad(codes, margins[:, np.newaxis])[..., np.newaxis] == np.arange(n_parts) + 1
        blurred = ndimage.gaussian_filter(parts, (*sigmas, 0), output=np.float32, truncate=2)
        self.grid = Grid(blurred, origin - margins * spacing, spacing, np.empty(0))

    def compute_sizes(self, rotations: NDArray) -> NDArray:
        """Return the object's lengths along the axes of each rotation."""
        return np.sqrt((rotations * (self.moments @ rotations)).sum(axis=1))

    def sample_classes(self, rotations: NDArray, pattern: NDArray) -> NDArray:
        """Return the smoothed classes at ``pattern``, in the box of each rotation."""
        axes = rotations * self.compute_sizes(rotations)[:, np.newaxis]
        centers = np.broadcast_to(self.center, rotations.shape[:2])
        return self.grid.sample_patterns(centers, axes, pattern).reshape(len(rotations), -1)


def derive_poses(object_masks: Sequence[ObjectMask], n_parts: int, n_threads: int) -> PoseBatch:
    """Return each mask's pose: its centroid, aligning rotation, and lengths from moments."""
    shapes = map_in_threads(
        lambda object_mask: _SmoothedMask(object_mask, n_parts), object_masks, n_threads
    )
    n_dims = len(shapes[0].center)
    pattern = make_ball_grid(n_dims, 9 if n_dims == 3 else 15, 0.6, 0.65)
    volumes = [np.linalg.det(shape.moments) for shape in shapes]
    median_shape = shapes[np.argsort(volumes, kind="stable")[len(shapes) // 2]]
    mean_rotation = _compute_principal_rotation(median_shape.moments, None)
    template = median_shape.sample_classes(mean_rotation[np.newaxis], pattern)[0]
    for _ in range(2):
        matcher = _RotationMatcher(template, mean_rotation, pattern)
        rotations = np.array(map_in_threads(matcher.find_best_rotation, shapes, n_threads))
        rotations = rotations @ _compute_object_axes(shapes, rotations)
        samples = [
            s.sample_classes(r[np.newaxis], pattern)[0]
            for s, r in zip(shapes, rotations, strict=True)
        ]
        mean_rotation = compute_mean_rotation(rotations)
        template = np.mean(samples, axis=0)
    sizes = [s.compute_sizes(r[np.newaxis])[0] for s, r in zip(shapes, rotations, strict=True)]
    return PoseBatch(np.array([shape.center for shape in shapes]), rotations, np.array(sizes))


class _RotationMatcher:
    """Finds the rotation under which a mask differs least from ``template``."""

    def __init__(self, template: NDArray, mean_rotation: NDArray, pattern: NDArray) -> None:
        self.template = template
        self.mean_rotation = mean_rotation
        self.pattern = pattern
        n = count_rotation_angles(len(mean_rotation))
        self.coarse_rotations = (
            convert_to_rotation_matrices(make_ball_grid(n, 11 if n == 3 else 25, np.pi, 3.2))
            @ mean_rotation
        )
        self.perturbations = np.vstack([np.zeros(n), np.eye(n), -np.eye(n)])

    def compute_costs(self, shape: _SmoothedMask, rotations: NDArray) -> NDArray:
        errors = np.square(shape.sample_classes(rotations, self.pattern) - self.template).mean(
            axis=1
        )
        angles = compute_angles_between(rotations, self.mean_rotation) / np.pi
        return errors + _ROTATION_COST * self.template.var() * angles**2

    def find_best_rotation(self, shape: _SmoothedMask) -> NDArray:
        costs = self.compute_costs(shape, self.coarse_rotations)
        starts = [self.mean_rotation]
        for _ in range(_N_STARTS):
            starts.append(self.coarse_rotations[costs.argmin()])
            costs[compute_angles_between(self.coarse_rotations, starts[-1]) < 1] = np.inf
        rotations = np.array(starts)
        for step in 0.25 * 0.8 ** np.arange(16):
            candidates = rotations[:, np.newaxis] @ convert_to_rotation_matrices(
                step * self.perturbations
            )
            costs = self.compute_costs(shape, np.concatenate(candidates)).reshape(
                candidates.shape[:2]
            )
            rotations = candidates[np.arange(len(candidates)), costs.argmin(axis=1)]
        return rotations[costs.min(axis=1).argmin()]


def _compute_object_axes(shapes: Sequence[_SmoothedMask], rotations: NDArray) -> NDArray:
    """Return the rotation, within the objects' frame, onto their mean principal axes."""
    mean_rotation = compute_mean_rotation(rotations)
    relative_rotations = rotations @ mean_rotation.T
    pairs = zip(shapes, relative_rotations, strict=True)
    moments = np.mean([t.T @ s.moments @ t / np.trace(s.moments) for s, t in pairs], axis=0)
    axis_cosines = np.diagonal(relative_rotations, axis1=1, axis2=2).mean(axis=0)
    has_fixed_axis = len(mean_rotation) == 3 and axis_cosines.max() > np.cos(_MAX_AXIS_TILT)
    return mean_rotation.T @ _compute_principal_rotation(
        moments, int(axis_cosines.argmax()) if has_fixed_axis else None
    )


def _compute_principal_rotation(moments: NDArray, fixed_axis: int | None) -> NDArray:
    """Return the smallest rotation onto the principal axes of ``moments``, about any
    ``fixed_axis``.
    """
    n_dims = len(moments)
    free_block = np.ix_(*[[axis for axis in range(n_dims) if axis != fixed_axis]] * 2)
    axes = np.eye(n_dims)
    axes[free_block] = np.linalg.eigh(moments[free_block])[1]
    choices = (
        axes[:, order] * signs
        for order in itertools.permutations(range(n_dims))
        for signs in itertools.product((1, -1), repeat=n_dims)
    )
    return max((choice for choice in choices if np.linalg.det(choice) > 0), key=np.trace)
