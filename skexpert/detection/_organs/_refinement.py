"""Pose refinement, by regression on the whole box and by a classifier of local patches.

All patches share one network, so it needs fewer training images than a network on the bounding box.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from ._perceptron import (
    Layers,
    MLPConfig,
    compute_class_probabilities,
    compute_laplace_gradient,
    compute_outputs,
    compute_softmax_gradient,
    train_mlp,
)
from ._pose import (
    PoseBatch,
    apply_random_deformation,
    convert_to_rotation_matrices,
    convert_to_rotation_vectors,
    count_rotation_angles,
    make_ball_grid,
    make_cube_grid,
)
from ._scans import Grid

_BOX_CONFIG = MLPConfig(300_000, (96, 48), mixup_strength=0.4)
_PATCH_CONFIG = MLPConfig(500_000, (128, 64), mixup_strength=0.1)
#: The units of a correction: a fraction of the box, radians, and the logarithm of the size.
_CORRECTION_UNITS = (0.05, 0.2, 0.1)
#: The maximum distance of a patch from the center, as a fraction of the box.
_MAX_PATCH_DISTANCE = 0.85
_N_ITERATIONS = 3


def _make_shell_pattern(n_dims: int) -> NDArray:
    """Return the sample points of a patch: concentric shells, in fractions of the box."""
    neighbors = make_cube_grid(n_dims, 3, 1)
    orders = np.abs(neighbors).sum(axis=1)
    shells = [neighbors[orders > 0] * radius for radius in (0.03, 0.08, 0.16)]
    return np.vstack([*shells, neighbors[orders < 3] * 0.28])


_BOX_PATTERNS = {2: make_ball_grid(2, 16, 0.55, 0.6), 3: make_ball_grid(3, 10, 0.55, 0.6)}
_PATCH_PATTERNS = {n_dims: _make_shell_pattern(n_dims) for n_dims in (2, 3)}


def compute_refinement_weight(effort: float) -> float:
    """Return the weight of the refined pose, from 0 to 1. Undertrained refinement adds error."""
    return min(2 * effort, 1.0)


def train_pose_regressor(
    grids: Sequence[Grid],
    true_poses: PoseBatch,
    tolerances: NDArray,
    effort: float,
    advance: Callable[[float], None],
    rng: np.random.Generator,
) -> Layers:
    """Train a network that predicts the correction from a jittered pose to the true one."""
    config = _BOX_CONFIG.scale_effort(effort, advance)
    n_dims = true_poses.centers.shape[1]

    def sample_rows(i: int, n_rows: int) -> tuple[NDArray, NDArray]:
        repeated_pose = true_poses.take(np.full(n_rows, i))
        poses = repeated_pose.add_jitter(rng.uniform(0.2, 0.8, (n_rows, 1)) * tolerances, rng)
        corrections = [
            np.einsum("nji,nj->ni", poses.rotations, repeated_pose.centers - poses.centers)
            / poses.sizes,
            convert_to_rotation_vectors(
                poses.rotations.transpose(0, 2, 1) @ repeated_pose.rotations
            ),
            np.log(repeated_pose.sizes / poses.sizes),
        ]
        pattern = apply_random_deformation(_BOX_PATTERNS[n_dims], 0.01, rng)
        features = grids[i].compute_steerable_features(poses.centers, poses.axes, pattern, rng=rng)
        return features, np.hstack(
            [c / unit for c, unit in zip(corrections, _CORRECTION_UNITS, strict=True)]
        )

    n_outputs = 2 * (2 * n_dims + count_rotation_angles(n_dims))
    return train_mlp(
        lambda *_: config.sample_chunk(sample_rows, len(grids)),
        config,
        n_outputs,
        compute_laplace_gradient,
        rng,
    )


def apply_pose_regressor(grid: Grid, pose: PoseBatch, network: Layers) -> PoseBatch:
    """Return ``pose`` after repeatedly correcting the poses around it and averaging them."""
    n_dims = pose.centers.shape[1]
    n_parameters = 2 * n_dims + count_rotation_angles(n_dims)
    steps = np.vstack([np.eye(n_parameters), -np.eye(n_parameters)]) / 2
    for _ in range(_N_ITERATIONS):
        neighbors = _apply_corrections(pose, steps)
        features = grid.compute_steerable_features(
            neighbors.centers, neighbors.axes, _BOX_PATTERNS[n_dims]
        )
        corrections = compute_outputs(network, features)[:, :n_parameters].clip(-2, 2)
        pose = _apply_corrections(neighbors, corrections).mean(np.ones(2 * n_parameters))
    return pose._replace(centers=pose.centers.clip(*grid.bounds))


def _apply_corrections(poses: PoseBatch, corrections: NDArray) -> PoseBatch:
    """Return ``poses`` shifted, rotated and scaled by ``corrections``, in `_CORRECTION_UNITS`."""
    n_dims = poses.centers.shape[1]
    parts = np.hsplit(corrections.astype(float), [n_dims, corrections.shape[1] - n_dims])
    shifts, angles, log_scales = (
        part * unit for part, unit in zip(parts, _CORRECTION_UNITS, strict=True)
    )
    return PoseBatch(
        poses.centers + (poses.axes @ shifts[..., np.newaxis])[..., 0],
        poses.rotations @ convert_to_rotation_matrices(angles),
        poses.sizes * np.exp(log_scales),
    )


def compute_patch_features(
    grid: Grid, poses: PoseBatch, anchors: NDArray, rng: np.random.Generator | None = None
) -> tuple[NDArray, NDArray]:
    """Return the features and image coordinates of the patches at ``anchors``.

    ``anchors`` are in the frame of ``poses``, which holds one pose, or one per anchor. They are
    also the last columns of the features.
    """
    n, n_dims = anchors.shape
    axes = np.broadcast_to(poses.axes, (n, n_dims, n_dims))
    points = poses.centers + np.einsum("nij,nj->ni", axes, anchors)
    return grid.compute_steerable_features(
        points, axes, _PATCH_PATTERNS[n_dims], anchors, rng
    ), points


def sample_training_patches(
    grid: Grid, true_pose: PoseBatch, n_patches: int, tolerances: NDArray, rng: np.random.Generator
) -> tuple[NDArray, NDArray]:
    """Return the augmented features and the coordinates of random patches around one pose."""
    jitter = rng.uniform(0.3, 1, (n_patches, 1)) * tolerances
    poses = true_pose.take(np.zeros(n_patches, int)).add_jitter(jitter, rng)
    anchors = rng.normal(size=poses.centers.shape)
    radii = _MAX_PATCH_DISTANCE * rng.random((n_patches, 1)) ** 0.5
    anchors *= radii / np.linalg.norm(anchors, axis=1)[:, np.newaxis]
    return compute_patch_features(grid, poses, anchors, rng)


def train_patch_classifier(
    grids: Sequence[Grid],
    true_poses: PoseBatch,
    class_grids: Sequence[Grid],
    tolerances: NDArray,
    effort: float,
    advance: Callable[[float], None],
    rng: np.random.Generator,
) -> Layers:
    """Train a network that predicts the class at a patch's center.

    ``class_grids`` holds each image's one-hot labels.
    """
    config = _PATCH_CONFIG.scale_effort(effort, advance)

    def sample_rows(i: int, n_rows: int) -> tuple[NDArray, NDArray]:
        features, points = sample_training_patches(
            grids[i], true_poses.take([i]), n_rows, tolerances, rng
        )
        return features, class_grids[i].sample_points(points).T

    n_classes = class_grids[0].data.shape[-1]
    return train_mlp(
        lambda *_: config.sample_chunk(sample_rows, len(grids)),
        config,
        n_classes,
        compute_softmax_gradient,
        rng,
    )


def move_to_centroid(grid: Grid, pose: PoseBatch, network: Layers) -> PoseBatch:
    """Return ``pose`` moved, repeatedly, to the centroid of the patches classified as object."""
    n_dims = pose.centers.shape[1]
    points_per_axis = 20 if n_dims == 3 else 40
    anchors = make_ball_grid(n_dims, points_per_axis, _MAX_PATCH_DISTANCE, _MAX_PATCH_DISTANCE)
    cell_size = (
        2 * _MAX_PATCH_DISTANCE / (points_per_axis - 1) * np.linalg.norm(pose.axes[0], axis=1)
    )
    for _ in range(_N_ITERATIONS):
        features, points = compute_patch_features(grid, pose, anchors)
        # Low object probabilities are set to 0, since distant ones would bias the centroid.
        weights = (1.5 - 2 * compute_class_probabilities(network, features)[:, 0]).clip(0, 1)
        depths = np.minimum(points - grid.bounds[0], grid.bounds[1] - points)
        weights = weights * (depths / cell_size + 0.5).clip(0, 1).prod(axis=1)
        if weights.sum() >= 1:
            pose = pose._replace(centers=np.average(points, axis=0, weights=weights)[np.newaxis])
    return pose
