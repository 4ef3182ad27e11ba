"""Coordinate systems for kernels in which their optimization is well conditioned."""

import math
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
from numpy.typing import NDArray
from scipy import fft, linalg

from ._space import KernelSpace
from ._steerable import compute_dct_roughness

_MAX_STATISTICS_VALUES = 2**21  # sample values from which the statistics are estimated
#: Above this, filters and channels are decorrelated separately: jointly, it takes seconds.
_MAX_JOINT_COEFS = 1024
_MIN_RELATIVE_VARIANCE = 1e-9  # of a direction, relative to the largest
#: Standardized directions with less variance are degenerate. Photographs' typical one has more.
_DEGENERATE_VARIANCE = 0.02


@dataclass
class Preconditioner:
    """A basis in which the roughness penalty is diagonal and the samples nearly uncorrelated.

    A kernel's coordinates in this basis are called a *point*.

    Attributes
    ----------
    factors : list of ndarray
        Square matrices whose Kronecker product maps a point to kernel coefficients. If there
        are none, a point is the coefficients.
    variance : ndarray of shape (n_coefs,)
        The variance of the samples' responses to each direction.
    roughness : ndarray of shape (n_coefs,)
        Each direction's roughness, scaled to have the same geometric mean as ``variance``.
    degenerate_mask : ndarray of shape (n_coefs,), optional
        True for the directions without variance, in which kernels are initialized to 0.
    """

    factors: list[NDArray]
    variance: NDArray
    roughness: NDArray
    degenerate_mask: NDArray | None = None

    def __post_init__(self) -> None:
        self.factors = [np.ascontiguousarray(factor, np.float32) for factor in self.factors]
        variance = np.maximum(self.variance, _MIN_RELATIVE_VARIANCE * self.variance.max() or 1)
        roughness = self.roughness * np.exp(np.log(variance / self.roughness).mean())
        self.variance = variance.astype(np.float32)
        self.roughness = roughness.astype(np.float32)

    @cached_property
    def transposes(self) -> list[NDArray]:
        return [np.ascontiguousarray(factor.T) for factor in self.factors]

    def convert_to_coefficients(self, points: NDArray) -> NDArray:
        """Convert (n, n_coefs) points to kernel coefficients."""
        return _apply_kronecker_product(self.transposes, points)

    def project_rows(self, rows: NDArray) -> NDArray:
        """Return the responses of (n, n_coefs) samples to the directions of the basis."""
        return _apply_kronecker_product(self.factors, rows)

    def convert_to_points(self, coefs: NDArray) -> NDArray:
        """Convert (n, n_coefs) kernel coefficients to points."""
        return _apply_kronecker_product(
            [np.linalg.inv(matrix.astype(float)) for matrix in self.transposes], coefs
        )


def _apply_kronecker_product(matrices: list[NDArray], rows: NDArray) -> NDArray:
    """Return ``rows`` times the Kronecker product of ``matrices``, without forming it."""
    if not matrices:
        return rows
    values = rows.reshape(len(rows), *map(len, matrices))
    for matrix in matrices:
        values = np.tensordot(values, matrix, (1, 0))
    return values.reshape(rows.shape)


def _select_statistics_rows(space: KernelSpace, samples: NDArray) -> NDArray:
    """Return the views of evenly strided samples, as float64 rows of shape (n, n_coefs)."""
    max_samples = max(_MAX_STATISTICS_VALUES // samples[0].size, 64)
    stride = math.ceil(len(samples) / max_samples)
    return samples[::stride].reshape(-1, space.n_coefs).astype(np.float64)


def compute_channel_means(space: KernelSpace, samples: NDArray) -> NDArray:
    """Return the encoding of the constant patch that has each channel's mean value.

    The columns of a table may differ in unit, so each of them is its own channel.
    """
    rows = _select_statistics_rows(space, samples)
    if space.grid.ndim == 1 and space.n_poses == 1 and not space.steerable:
        return rows.mean(axis=0).astype(np.float32)
    means = np.array([rows[:, mask].mean() for mask in space.constant_masks])
    return (means @ space.constant_masks).astype(np.float32)


def build_split_preconditioner(space: KernelSpace, samples: NDArray) -> Preconditioner:
    """Return the preconditioner for split search. Roughness applies to standardized channels."""
    rows = _select_statistics_rows(space, samples)
    channel_stds = np.array([rows[:, mask].std() for mask in space.constant_masks])
    channel_stds[channel_stds <= 1e-7 * channel_stds.max()] = channel_stds.max() or 1
    if space.steerable:
        return _build_eigen_preconditioner(
            space, rows, (space.steerable.compute_roughness_matrix(), channel_stds**2)
        )
    # The DCT diagonalizes the sum of squared differences between neighboring pixels.
    shape = space.grid.shape
    factors = [fft.idct(np.eye(n), axis=0, norm="ortho") for n in shape] + [
        np.diag(1 / channel_stds)
    ]
    roughness = np.repeat(compute_dct_roughness(space.grid), space.n_channels)
    return Preconditioner(factors, _apply_kronecker_product(factors, rows).var(axis=0), roughness)


def build_refinement_preconditioner(space: KernelSpace, samples: NDArray) -> Preconditioner:
    """Return the preconditioner for joint refinement.

    In the steerable basis, its roughness is the squared norm of the standardized coefficients.
    """
    if not space.steerable:
        return build_split_preconditioner(space, samples)
    preconditioner = _build_eigen_preconditioner(
        space, _select_statistics_rows(space, samples), None
    )
    # Nearly collinear channels leave most directions without variance. Those would dominate the
    # geometric mean that scales the penalty, and their noise would be amplified.
    if preconditioner.roughness[0] < _DEGENERATE_VARIANCE:
        preconditioner.roughness[:] = 1
        preconditioner.degenerate_mask = preconditioner.variance < _DEGENERATE_VARIANCE
    return preconditioner


def _build_eigen_preconditioner(
    space: KernelSpace, rows: NDArray, roughness: tuple[NDArray, NDArray] | None
) -> Preconditioner:
    """Diagonalize the covariance of ``rows`` and the roughness simultaneously.

    ``roughness`` holds the filters' roughness matrix and each channel's factor. None stands for the
    squared norm of the standardized coefficients.
    """
    rows = rows - rows.mean(axis=0)
    if space.n_coefs > _MAX_JOINT_COEFS:
        return _build_separable_preconditioner(space, rows, roughness)
    covariance = _average_over_transformations(space, rows.T @ rows / len(rows), slice(None))
    matrix = np.kron(roughness[0], np.diag(roughness[1])) if roughness else None
    variance, directions = _solve_generalized_eigenproblem(covariance, matrix)
    return Preconditioner([directions], variance, np.ones(space.n_coefs))


def _build_separable_preconditioner(
    space: KernelSpace, rows: NDArray, roughness: tuple[NDArray, NDArray] | None
) -> Preconditioner:
    """Approximate `_build_eigen_preconditioner` by decorrelating channels, and then filters."""
    values = rows[:, space.coef_positions].reshape(len(rows), -1, space.n_channels)
    channel_rows = values.reshape(-1, space.n_channels)
    _, channel_directions = _solve_generalized_eigenproblem(
        channel_rows.T @ channel_rows / len(channel_rows), roughness and np.diag(roughness[1])
    )
    # One channel's coefficients, in the order of a sample's.
    is_first_channel = space.sample_order % space.n_channels == 0
    order = space.sample_order[is_first_channel] // space.n_channels
    decorrelated = np.ascontiguousarray((values[:, order] @ channel_directions).transpose(2, 0, 1))
    first_channel = slice(0, None, space.n_channels)
    covariances = np.array(
        [
            _average_over_transformations(space, x.T @ x / len(x), first_channel)
            for x in decorrelated
        ]
    )
    _, filter_directions = _solve_generalized_eigenproblem(
        covariances.mean(axis=0), roughness and roughness[0]
    )
    variance = (covariances @ filter_directions * filter_directions).sum(axis=1).T.ravel()
    return Preconditioner([filter_directions, channel_directions], variance, np.ones(space.n_coefs))


def _average_over_transformations(space: KernelSpace, covariance: NDArray, coefs: slice) -> NDArray:
    """Average the covariance of the coefficients ``coefs`` over all poses and reflections."""
    signs = space.signs[:, coefs]
    n = space.n_coefs
    covariance = covariance * (signs.T @ signs / len(signs))
    poses = (space.pose_operator[i * n : (i + 1) * n][coefs, coefs] for i in range(space.n_poses))
    return reduce(np.add, (pose.T @ covariance @ pose for pose in poses)) / space.n_poses


def _solve_generalized_eigenproblem(
    covariance: NDArray, roughness: NDArray | None
) -> tuple[NDArray, NDArray]:
    """Return the variances and directions that diagonalize ``covariance`` at unit ``roughness``."""
    if roughness is None:
        variances = np.diag(covariance).copy()
        variances[variances <= 1e-12 * variances.max()] = variances.max() or 1
        roughness = np.diag(variances)
    return linalg.eigh(covariance, roughness + 1e-9 * np.diag(np.diag(roughness)))
