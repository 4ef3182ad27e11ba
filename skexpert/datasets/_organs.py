"""Synthetic volumes and images, each with one organ in a random pose."""

import math
from collections.abc import Sequence
from functools import cache
from numbers import Integral, Real

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from sklearn.utils import check_scalar

from .._core.image import Image, check_spacing
from .._core.seeds import make_generator
from .._core.typing import RandomStateLike
from ..detection import (
    Pose,
    PoseBatch,
    apply_random_deformation,
    convert_to_rotation_matrices,
    count_rotation_angles,
    make_cartesian_grid,
    make_cube_grid,
)

#: Ellipsoids, each rendered over the previous: a label, a center and radii. Images take the last
#: two axes. No rotation or reflection maps the whole onto itself.
_PARTS = (
    (1, (0.08, 0.04, -0.25), (0.24, 0.3, 0.3)),
    (1, (-0.16, 0.3, -0.3), (0.14, 0.17, 0.14)),
    (2, (0, 0, 0.16), (0.42, 0.4, 0.36)),
    (3, (-0.03, -0.02, 0.16), (0.28, 0.27, 0.24)),
)
_INTENSITY_BY_LABEL = np.array([0.4, 0.7, 0.2, 0.85])
_PROPORTIONS = np.array([0.75, 0.9, 1.15])


def make_organs(
    n_samples: int = 20,
    shape: Sequence[int] = (64, 64, 64),
    *,
    spacing: Sequence[float] | float = 3.0,
    size: float = 75.0,
    max_angle: float = 180.0,
    noise: float = 1.0,
    random_state: RandomStateLike = None,
) -> tuple[list[Image], list[NDArray], list[Pose]]:
    """Generate synthetic scans of a two-chambered organ, with its labels and poses.

    The organ's position, orientation and size along each of its axes are random: nine parameters
    in a volume, five in an image. It is slightly deformed, and lies among blobs and shells as
    bright and dark as its own parts, under uneven lighting and noise.

    Parameters
    ----------
    n_samples : int, default=20
        The number of scans.
    shape : sequence of 2 or 3 ints, default=(64, 64, 64)
        Their shape.
    spacing : float or sequence of float, default=3.0
        The voxel size in millimeters.
    size : float, default=75.0
        The organ's typical length in millimeters. Each of its axes is up to 25% longer or 20%
        shorter than nominal.
    max_angle : float, default=180.0
        The maximum rotation about any axis, in degrees. At 180 orientations are uniform.
    noise : float, default=1.0
        A factor on the voxel noise, whose standard deviation is 0.08; contrasts are 0.2 to 0.65.
    random_state : int, RandomState or None, default=None
        An integer makes the scans reproducible.

    Returns
    -------
    images : list of float32 Image
        The scans.
    labels : list of uint8 ndarray
        0 for the background, 1 for the side chamber, 2 for the wall and 3 for the main chamber.
    poses : list of Pose
        The organ's centroid, axes and lengths before the deformation.

    Examples
    --------
    >>> from skexpert.datasets import make_organs
    >>> images, labels, poses = make_organs(2, (64, 64), random_state=0)
    >>> images[0].spacing, poses[0].rotation.shape
    ((3.0, 3.0), (2, 2))
    """
    check_scalar(n_samples, "n_samples", Integral, min_val=1)
    is_integer_shape = np.shape(shape) in ((2,), (3,)) and all(
        isinstance(count, Integral) for count in shape
    )
    if not is_integer_shape or min(shape) < 1:
        raise ValueError(f"shape must be 2 or 3 positive integers, got {shape!r}.")
    voxel_size = np.array(check_spacing(spacing, len(shape)), dtype=float)
    extent = voxel_size * shape
    limits = {
        "size": (size, 2 * voxel_size.max(), extent.min() / 1.5),
        "max_angle": (max_angle, 0, 180),
        "noise": (noise, 0, 100),
    }
    for name, (value, low, high) in limits.items():
        if not (isinstance(value, Real) and low <= float(value) <= high):
            raise ValueError(f"{name} must be from {low:.4g} to {high:.4g}, got {value!r}.")
    rng = make_generator(random_state)
    images, labels, poses = [], [], []
    for sample_rng in rng.spawn(n_samples):
        poses.append(_sample_pose(extent - voxel_size, size, math.radians(max_angle), sample_rng))
        pixels, label = _render_scan(poses[-1], tuple(shape), voxel_size, sample_rng)
        pixels += sample_rng.normal(0, 0.08 * noise, pixels.shape)
        images.append(Image(pixels, tuple(voxel_size), "mm"))
        labels.append(label)
    return images, labels, poses


def _sample_pose(extent: NDArray, size: float, max_angle: float, rng: np.random.Generator) -> Pose:
    """Sample a pose within ``extent``, of about ``size`` and rotated by up to ``max_angle``."""
    n_dims = len(extent)
    # Uniform rotations in space have angles whose density is 1 - cos.
    angles = np.linspace(0, max_angle, 256)
    cumulative_density = angles - np.sin(angles) if n_dims == 3 else angles
    axis = rng.normal(size=(1, count_rotation_angles(n_dims)))
    vector = (
        np.interp(rng.uniform(0, cumulative_density[-1]), cumulative_density, angles)
        * axis
        / np.linalg.norm(axis)
    )
    margin = np.minimum(0.7 * size, extent / 2)
    return Pose(
        rng.uniform(margin, extent - margin),
        convert_to_rotation_matrices(vector)[0],
        size * _PROPORTIONS[-n_dims:] * 1.25 ** rng.uniform(-1, 1, n_dims),
    )


def _compute_organ_labels(points: NDArray) -> NDArray:
    """Return the labels at points in the frame of `_PARTS`."""
    n_dims, labels = points.shape[-1], np.zeros(points.shape[:-1], np.uint8)
    for label, center, radii in _PARTS:
        labels[np.square((points - center[-n_dims:]) / radii[-n_dims:]).sum(axis=-1) < 1] = label
    return labels


@cache
def _compute_canonical_frame(n_dims: int) -> tuple[NDArray, NDArray]:
    """Return the offset and matrix that give the organ the moments of a sphere of diameter 1."""
    points = make_cube_grid(n_dims, 48 if n_dims == 3 else 200, 0.6)
    inside = points[_compute_organ_labels(points) > 0]
    variances, axes = np.linalg.eigh(4 * (n_dims + 2) * np.cov(inside.T))
    return inside.mean(axis=0), axes * np.sqrt(variances) @ axes.T


def _compute_local_coordinates(
    pose: Pose, shape: tuple[int, ...], voxel_size: NDArray
) -> tuple[tuple[slice, ...], NDArray]:
    """Return a region of voxels around ``pose``, and their coordinates in its frame."""
    half_extent = 0.75 * np.linalg.norm(pose.rotation * pose.size, axis=1)
    first, last = (
        np.rint((pose.center + r) / voxel_size).clip(0, shape) for r in (-half_extent, half_extent)
    )
    points = make_cartesian_grid(*map(np.arange, first, last, strict=True)) * voxel_size
    local = (points - pose.center) @ pose.rotation / pose.size
    region = tuple(slice(int(a), int(b)) for a, b in zip(first, last, strict=True))
    return region, local.reshape(*(last - first).astype(int), len(shape))


def _render_scan(
    pose: Pose, shape: tuple[int, ...], voxel_size: NDArray, rng: np.random.Generator
) -> tuple[NDArray, NDArray]:
    """Return the noise-free intensities and the labels of an organ at ``pose`` in clutter."""
    n_dims, extent = len(shape), voxel_size * shape
    pixels = np.full(shape, _INTENSITY_BY_LABEL[0], np.float32)
    count = int(np.ceil(3 * extent.prod() / pose.size.prod()))
    clutter = PoseBatch(
        rng.uniform(0, extent, (count, n_dims)),
        convert_to_rotation_matrices(
            rng.uniform(-np.pi, np.pi, (count, count_rotation_angles(n_dims)))
        ),
        pose.size.mean() * rng.uniform(0.2, 0.8, (count, n_dims)),
    )
    for i in range(count):
        region, points = _compute_local_coordinates(clutter.get_pose(i), shape, voxel_size)
        radii = np.linalg.norm(points, axis=-1)
        for radius in (0.5, 0.33)[: rng.integers(1, 3)]:
            pixels[region][radii < radius] = rng.choice(_INTENSITY_BY_LABEL[1:])
    region, points = _compute_local_coordinates(pose, shape, voxel_size)
    center, matrix = _compute_canonical_frame(n_dims)
    labels = np.zeros(shape, np.uint8)
    labels[region] = _compute_organ_labels(
        apply_random_deformation(points, 0.01, rng, frequency=6) @ matrix + center
    )
    np.copyto(pixels, (_INTENSITY_BY_LABEL + rng.normal(0, 0.03, 4))[labels], where=labels > 0)
    pixels = ndimage.gaussian_filter(pixels, 0.6)
    for axis in np.ogrid[tuple(slice(-1, 1, 1j * count) for count in shape)]:
        pixels *= 1 + rng.uniform(-0.15, 0.15) * axis
    return pixels, labels
