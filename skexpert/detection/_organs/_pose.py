"""Poses (position, orientation and size), rotations, and grids of sample points."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
from scipy.spatial.transform import Rotation

#: The number of sine waves in a random deformation.
_N_WAVES = 4


@dataclass(frozen=True, eq=False)
class Pose:
    """An oriented box in an image: nine numbers in 3-D, and five in 2-D.

    Coordinates are array indices times the spacing, in millimeters and in the order of the
    array's axes. As an array, a pose is the homogeneous matrix that maps the cube from -0.5 to 0.5
    onto the box.

    Parameters
    ----------
    center : array-like of shape (n_dims,)
        The center of the box, in millimeters.
    rotation : array-like of shape (n_dims, n_dims)
        Its columns are the object's axes, as unit vectors. It includes a reflection in an image
        that is stored flipped.
    size : array-like of shape (n_dims,)
        The lengths along those axes.
    score : float, default=nan
        From 0 to 1: the output of the last stage of the detector's search.
    match : float, default=nan
        The similarity of the box to a detector's training objects; a typical one has 1.

    Attributes
    ----------
    found : bool
        False if a detector found no object. The center, rotation and size are then NaN.

    Examples
    --------
    >>> import numpy as np
    >>> from skexpert.detection import Pose
    >>> pose = Pose(center=(40, 50), rotation=np.eye(2), size=(20, 10))
    >>> pose.to_image([[0.5, 0.5]])
    array([[50., 55.]])
    """

    center: NDArray
    rotation: NDArray
    size: NDArray
    score: float = float("nan")
    match: float = float("nan")

    def __post_init__(self) -> None:
        for name in ("center", "rotation", "size"):
            value = np.array(getattr(self, name), dtype=float)
            if not np.isfinite(value).all():
                raise ValueError(f"A pose's {name} must be finite, got {value.tolist()}.")
            object.__setattr__(self, name, value)
        shapes = (self.center.shape, self.rotation.shape, self.size.shape)
        if shapes not in [((n,), (n, n), (n,)) for n in (2, 3)]:
            raise ValueError(
                "A pose's center, rotation and size must have the shapes (n,), (n, n) and (n,) "
                f"with n of 2 or 3; got {shapes}."
            )
        if not np.allclose(self.rotation.T @ self.rotation, np.eye(len(self.size)), atol=0.01):
            raise ValueError(
                "A pose's rotation must have perpendicular columns of length 1, got "
                f"{self.rotation.tolist()}."
            )
        if (self.size <= 0).any():
            raise ValueError(f"A pose's size must be positive, got {self.size.tolist()}.")

    @property
    def found(self) -> bool:
        """Whether the pose holds an object."""
        return bool(np.isfinite(self.size).all())

    def _make_not_found(self) -> Pose:
        """Return a pose with the same score and match, and NaN for the other fields."""
        empty_pose = replace(self)
        for values in (empty_pose.center, empty_pose.rotation, empty_pose.size):
            values.fill(np.nan)
        return empty_pose

    def to_image(self, points: ArrayLike) -> NDArray:
        """Map points from the object's frame to image coordinates.

        Parameters
        ----------
        points : array-like of shape (n_points, n_dims)
            Coordinates in the frame where the box spans -0.5 to 0.5.

        Returns
        -------
        ndarray of shape (n_points, n_dims)
            Coordinates in millimeters.
        """
        return np.asarray(points) @ (self.rotation * self.size).T + self.center

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray:
        matrix = np.eye(len(self.size) + 1, dtype=dtype)
        matrix[:-1, :-1] = self.rotation * self.size
        matrix[:-1, -1] = self.center
        return matrix


class PoseBatch(NamedTuple):
    """Several poses, as arrays whose first axis indexes them."""

    centers: NDArray
    rotations: NDArray
    sizes: NDArray

    @classmethod
    def from_poses(cls, poses: Sequence[Pose]) -> PoseBatch:
        """Stack single poses."""
        fields = ((pose.center, pose.rotation, pose.size) for pose in poses)
        return cls(*map(np.array, zip(*fields, strict=True)))

    @classmethod
    def concatenate(cls, batches: Sequence[PoseBatch]) -> PoseBatch:
        """Concatenate batches."""
        return cls(*map(np.concatenate, zip(*batches, strict=True)))

    @property
    def axes(self) -> NDArray:
        """The matrices from the objects' frames to millimeters about their centers."""
        return self.rotations * self.sizes[:, np.newaxis]

    def take(self, rows: int | slice | list[int] | NDArray) -> PoseBatch:
        """Return the poses that a slice or list selects."""
        return PoseBatch(*(field[rows] for field in self))

    def get_pose(self, row: int) -> Pose:
        """Return the pose at index ``row``."""
        return Pose(*self.take(row))

    def mean(self, weights: NDArray) -> PoseBatch:
        """Return their weighted mean, as one pose."""
        return PoseBatch(
            np.average(self.centers, axis=0, weights=weights)[np.newaxis],
            compute_mean_rotation(self.rotations, weights)[np.newaxis],
            np.average(self.sizes, axis=0, weights=weights)[np.newaxis],
        )

    def add_jitter(self, standard_deviations: NDArray, rng: np.random.Generator) -> PoseBatch:
        """Return the poses with Gaussian noise added.

        ``standard_deviations`` has shape (3,) or (n_poses, 3): the shift as a fraction of the mean
        size, the angle in radians, and the logarithm of the size.
        """
        n_poses, n_dims = self.centers.shape
        shift, angle, log_scale = np.split(
            np.broadcast_to(standard_deviations, (n_poses, 3)), 3, axis=1
        )
        lengths = self.sizes.mean(axis=1, keepdims=True)
        return PoseBatch(
            self.centers + rng.normal(size=(n_poses, n_dims)) * shift * lengths,
            convert_to_rotation_matrices(
                rng.normal(size=(n_poses, count_rotation_angles(n_dims))) * angle
            )
            @ self.rotations,
            self.sizes * np.exp(rng.normal(size=(n_poses, n_dims)) * log_scale),
        )

    def compute_squared_distances(self, other: PoseBatch, tolerances: NDArray) -> NDArray:
        """Return squared distances from ``other``, in ``tolerances`` (units as in `add_jitter`)."""
        shifts = (self.centers - other.centers) / other.sizes.mean(axis=1, keepdims=True)
        squares = [
            np.square(shifts).sum(axis=1),
            np.square(compute_angles_between(self.rotations, other.rotations)),
            np.square(np.log(self.sizes / other.sizes)).sum(axis=1),
        ]
        return np.power(tolerances, -2.0) @ squares


def count_rotation_angles(n_dims: int) -> int:
    """Return the number of angles in a rotation."""
    return n_dims * (n_dims - 1) // 2


def convert_to_rotation_matrices(vectors: NDArray) -> NDArray:
    """Return the matrices of (n, 3) rotation vectors, or of (n, 1) angles in the plane."""
    if vectors.shape[1] == 3:
        return Rotation.from_rotvec(vectors).as_matrix()
    cos = np.cos(vectors)
    sin = np.sin(vectors)
    return np.hstack([cos, -sin, sin, cos]).reshape(-1, 2, 2)


def convert_to_rotation_vectors(matrices: NDArray) -> NDArray:
    """Invert `convert_to_rotation_matrices`."""
    if matrices.shape[1] == 3:
        return Rotation.from_matrix(matrices).as_rotvec()
    return np.arctan2(matrices[:, 1, :1], matrices[:, 0, :1])


def compute_angles_between(first: NDArray, second: NDArray) -> NDArray:
    """Return the angles, in radians, between the rotation matrices ``first`` and ``second``."""
    traces = (first * second).sum(axis=(-2, -1))
    return np.arccos(np.clip((traces - first.shape[-1]) / 2 + 1, -1, 1))


def compute_mean_rotation(rotations: NDArray, weights: NDArray | None = None) -> NDArray:
    """Return the orthogonal matrix nearest to the weighted mean, with the same handedness."""
    left, _, right = np.linalg.svd(np.average(rotations, axis=0, weights=weights))
    left[:, -1] *= np.sign(np.linalg.det(left @ right) * np.linalg.det(rotations[0]))
    return left @ right


def make_cartesian_grid(*axes: ArrayLike) -> NDArray:
    """Return the Cartesian product of the coordinates in ``axes``, one point per row."""
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))


def make_cube_grid(n_dims: int, points_per_axis: int, half_width: float) -> NDArray:
    """Return a regular grid of points from ``-half_width`` to ``half_width`` along each axis."""
    return make_cartesian_grid(*[np.linspace(-half_width, half_width, points_per_axis)] * n_dims)


def make_ball_grid(n_dims: int, points_per_axis: int, half_width: float, radius: float) -> NDArray:
    """Return the points of `make_cube_grid` that lie within ``radius`` of the origin."""
    points = make_cube_grid(n_dims, points_per_axis, half_width)
    return points[np.linalg.norm(points, axis=1) < radius]


def apply_random_deformation(
    points: NDArray, amplitude: float, rng: np.random.Generator, frequency: float = 4
) -> NDArray:
    """Return ``points`` displaced by random sine waves: an elastic deformation for data
    augmentation.

    ``amplitude`` is in the unit of ``points``, and ``frequency`` in radians per that unit.
    """
    wave_vectors, directions = rng.normal(size=(2, points.shape[-1], _N_WAVES))
    phases = frequency * points @ wave_vectors + rng.uniform(0, 2 * np.pi, _N_WAVES)
    return points + amplitude * np.sin(phases) @ directions.T
