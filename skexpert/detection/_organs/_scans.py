"""Images in millimeters and a common axis orientation, and their resampling to feature grids."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.optimize import linear_sum_assignment

from ..._core.exceptions import SampleError
from ..._core.image import Image
from ..._core.lazy.operations import crop_array
from ..._core.lazy.resampling import resize_array
from ..._core.lazy.tiling import materialize_array
from ..._core.units import convert_length, convert_to_millimeters
from . import _feature_kernels
from ._pose import Pose, PoseBatch

#: The maximum number of values in a resampled grid.
_MAX_VALUES = 2**27


class Grid(NamedTuple):
    """Float32 values of shape (*spatial, n_channels) on a grid in a `Scan`'s millimeters."""

    data: NDArray
    origin: NDArray
    spacing: NDArray
    #: Shape (2, n_dims): the image's lowest and highest corner.
    bounds: NDArray

    def sample_patterns(self, centers: NDArray, axes: NDArray, pattern: NDArray) -> NDArray:
        """Return the (n, n_channels, n_points) values at ``centers + axes @ pattern``."""
        return _feature_kernels.sample_patterns(
            self._get_volume(), *self._build_frames(centers, axes, pattern)
        )

    def sample_points(self, points: NDArray) -> NDArray:
        """Return the (n_channels, n_points) interpolated values at ``points``."""
        n_dims = points.shape[1]
        return self.sample_patterns(np.zeros((1, n_dims)), np.eye(n_dims)[np.newaxis], points)[0]

    def compute_steerable_features(
        self,
        centers: NDArray,
        axes: NDArray,
        pattern: NDArray,
        extra: NDArray | None = None,
        rng: np.random.Generator | None = None,
    ) -> NDArray:
        """Return a row of steerable features at each ``centers + axes @ pattern``, followed by
        ``extra``.

        With ``rng``, each row gets a random brightness, contrast and response curve (data
        augmentation).
        """
        bounds = np.array([[-1, -1, -1], [1, 1, 1]], np.float32)
        bounds[:, -len(self.origin) :] = (self.bounds - self.origin) / self.spacing
        n_extra = 0 if extra is None else extra.shape[1]
        frames_and_pattern = self._build_frames(centers, axes, pattern)
        rows = _feature_kernels.compute_steerable_features(
            self._get_volume(), bounds, *frames_and_pattern, n_extra
        )
        if n_extra:
            rows[:, -n_extra:] = extra
        if rng:
            n_channels = self.data.shape[-1]
            values = rows[:, : (n_channels - 1) * len(pattern)]
            values += 0.1 * rng.standard_normal((len(rows), 1), np.float32) * values * values
            summary = rows[:, n_channels * len(pattern) :][:, : 2 * n_channels]
            summary += rng.normal(size=summary.shape) * np.tile([0.04, 0.2], n_channels)
        return rows

    def contains_points(self, points: NDArray) -> NDArray:
        """Return whether each of ``points`` lies within the image's bounds."""
        return ((points >= self.bounds[0]) & (points <= self.bounds[1])).all(axis=1)

    def append_gradient_magnitude(self, step: float) -> Grid:
        """Return the grid with one more channel: the change over ``2 * step`` millimeters."""
        squares = np.zeros_like(self.data)
        for axis, slope in enumerate(step / self.spacing):
            squares += ndimage.correlate1d(self.data, [-slope, 0, slope], axis, mode="nearest") ** 2
        edges = np.sqrt(squares.mean(axis=-1, keepdims=True))
        return self._replace(data=np.concatenate([self.data, edges], axis=-1))

    def _get_volume(self) -> NDArray:
        return self.data if self.data.ndim == 4 else self.data[np.newaxis]

    def _build_frames(
        self, centers: NDArray, axes: NDArray, pattern: NDArray
    ) -> tuple[NDArray, NDArray]:
        """Return the (n, 3, 4) frames and (3, n_points) pattern for the kernels, which are 3-D."""
        first = 3 - len(self.origin)
        frames = np.zeros((len(centers), 3, 4), np.float32)
        frames[:, first:, first:3] = axes / self.spacing[:, np.newaxis]
        frames[:, first:, 3] = (centers - self.origin) / self.spacing
        points = np.zeros((3, len(pattern)), np.float32)
        points[first:] = pattern.T
        return frames, points


def get_spacing_mm(image: Image, name: str | None = None) -> NDArray:
    """Return an image's spacing in millimeters; without one, voxels count as 1 mm."""
    return np.array(
        convert_to_millimeters(image, name).spacing or np.ones(len(image.spatial_shape))
    )


def compute_world_matrix(image: Image) -> NDArray | None:
    """Return the (3, 4) matrix from a volume's millimeters to the world's, if it has an affine."""
    if image.affine is None or len(image.spatial_shape) != 3:
        return None
    unit = convert_length(1, image.unit or "mm", "mm") if image.spacing else 1
    return unit * image.affine[:3] / np.append(get_spacing_mm(image), 1)


def compute_axis_directions(image: Image) -> NDArray | None:
    """Return the directions of an image's axes in the world, as columns, if it has an affine."""
    n_dims = len(image.spatial_shape)
    if image.affine is None or len(image.affine) != n_dims + 1:
        return None
    columns = image.affine[:-1, :-1]
    return columns / np.maximum(np.linalg.norm(columns, axis=0), 1e-30)


class Scan:
    """A normalized image, with its axes permuted and flipped to align best with ``directions``.

    Its coordinates are millimeters from the first voxel of the reoriented image. ``name`` is for
    error messages.
    """

    def __init__(self, image: Image, directions: NDArray | None, name: str) -> None:
        self.image = image
        self.name = name
        n_dims = len(image.spatial_shape)
        image_directions = compute_axis_directions(image)
        cosines = (
            np.eye(n_dims)
            if image_directions is None or directions is None
            else directions.T @ image_directions
        )
        axes, self.order = linear_sum_assignment(-np.abs(cosines))
        self.is_flipped = cosines[axes, self.order] < 0
        self.stored_spacing = get_spacing_mm(image, name)
        self.spacing = self.stored_spacing[self.order]
        self.shape = np.array(image.spatial_shape)[self.order]
        self.bounds = np.array([-0.5 * self.spacing, (self.shape - 0.5) * self.spacing])
        self.orientation = (
            np.eye(n_dims)[self.order] * np.where(self.is_flipped, -1, 1)[:, np.newaxis]
        )
        self.shift = self.is_flipped * (self.shape - 1) * self.spacing

    def reorient_array(self, array: NDArray) -> NDArray:
        """Return a view of a stored array, which may have channels, with the scan's axes."""
        transposed = np.moveaxis(array, self.order.tolist(), range(len(self.order)))
        return np.flip(transposed, tuple(np.flatnonzero(self.is_flipped)))

    def convert_points_to_stored(self, points: NDArray) -> NDArray:
        """Return points in the millimeters of the image as it is stored."""
        return (points - self.shift) @ self.orientation

    def convert_pose_to_stored(self, pose: Pose) -> Pose:
        """Return a pose in the millimeters of the image as it is stored."""
        center = self.convert_points_to_stored(pose.center)
        rotation = self.orientation.T @ pose.rotation
        return replace(pose, center=center, rotation=rotation)

    def convert_pose_from_stored(self, pose: Pose) -> Pose:
        """Invert `convert_pose_to_stored`."""
        return Pose(
            self.orientation @ pose.center + self.shift, self.orientation @ pose.rotation, pose.size
        )

    def make_feature_grid(self, step: float, around: PoseBatch | None = None) -> Grid:
        """Return the channels and the gradient magnitude, sampled about every ``step`` millimeters.

        With one pose as ``around``, return only its neighborhood, and never finer than the voxels.
        """
        spacing = np.full(len(self.shape), step)
        region = self.bounds
        if around is not None:
            half_extent = np.linalg.norm(around.axes[0], axis=1) * 0.8 + 0.3 * around.sizes.mean()
            spacing = np.maximum(spacing, self.spacing)
            region = around.centers + np.outer([-1, 1], half_extent)
        return self._resample_region(spacing, region).append_gradient_magnitude(step)

    def _resample_region(self, spacing: NDArray, region: NDArray) -> Grid:
        """Resample the voxels between the two corners ``region`` to about ``spacing``."""
        first, last = np.rint(region / self.spacing).clip(0, self.shape - 1).astype(int)
        extent = (last - first + 1) * self.spacing
        counts = np.maximum(np.rint(extent / spacing), 1)
        if counts.prod() * (self.image.n_channels + 1) > _MAX_VALUES:
            raise SampleError(
                f"{self.name} spans {format_lengths(extent)} mm, too much to search in steps "
                f"of {spacing.max():.3g} mm. Check its spacing and unit, or crop it.",
                self.name,
            )
        starts = np.where(self.is_flipped, self.shape - 1 - last, first)
        stored_ranges = np.column_stack([starts, starts + last - first + 1, counts]).astype(int)
        stored_ranges = stored_ranges[np.argsort(self.order)].tolist()
        crop = crop_array(
            self.image.data, tuple(slice(start, stop) for start, stop, _ in stored_ranges)
        )
        data = self.reorient_array(
            materialize_array(resize_array(crop, [count for *_, count in stored_ranges]))
        )
        origin = (first - 0.5) * self.spacing + extent / counts / 2
        return Grid(np.ascontiguousarray(data), origin, extent / counts, self.bounds)


def format_lengths(lengths: NDArray) -> str:
    """Return lengths as in '90 x 340 x 400'."""
    return " x ".join(f"{length:.4g}" for length in lengths)
