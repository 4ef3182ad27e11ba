"""Coordinates in which the variation that all classes share is white.

A node of a tree has too few samples to estimate how its classes vary. In these coordinates, the
squared norm of a kernel is its response's variance within the classes, pooled over all samples. So
a plain ridge penalty gives every split that estimate.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import linalg
from sklearn.utils.extmath import randomized_svd

from .._core.learning.patches import make_batch_slices
from .._core.runtime.threads import raise_if_cancelled
from ._preconditioner import Preconditioner
from ._space import KernelSpace
from ._split import TrainingSet

MAX_REDUCED_COEFS = 400
MAX_WHITENED_COEFS = 160
_MAX_STATISTICS_ROWS = 4096  # transformed copies from which a covariance is estimated
_ROUGHNESS_EXPONENT = 0.25
_MIN_RELATIVE_VARIANCE = 1e-6  # of a whitened direction that is kept, to the largest


@dataclass(frozen=True)
class SpectralReduction:
    """The DCT coefficients with the most variance, scaled so that smooth kernels are preferred."""

    preconditioner: Preconditioner
    columns: NDArray
    scale: NDArray

    @classmethod
    def from_data(cls, data: TrainingSet, exponent: float) -> SpectralReduction:
        preconditioner = data.preconditioner
        scale = preconditioner.roughness**-exponent
        order = np.argsort(-preconditioner.variance * scale**2, kind="stable")
        columns = order[:MAX_REDUCED_COEFS]
        return cls(preconditioner, columns, scale[columns])

    def reduce_rows(self, rows: NDArray) -> NDArray:
        return self.preconditioner.project_rows(rows)[:, self.columns] * self.scale

    def expand_kernels(self, kernels: NDArray) -> NDArray:
        points = np.zeros((len(kernels), len(self.preconditioner.variance)), np.float32)
        points[:, self.columns] = kernels * self.scale
        return self.preconditioner.convert_to_coefficients(points)


@dataclass(frozen=True)
class TabularReduction:
    """Each feature divided by its range; of a wide table, the leading principal components."""

    scale: NDArray
    components: NDArray | None

    @classmethod
    def from_data(cls, data: TrainingSet) -> TabularReduction:
        rows = data.samples[:: -(-len(data.samples) // _MAX_STATISTICS_ROWS), 0]
        rows = rows[:, data.space.coef_positions]
        ranges = np.ptp(rows, axis=0)
        scale = np.divide(1, ranges, out=np.zeros_like(ranges), where=ranges > 1e-30)
        if len(scale) <= MAX_REDUCED_COEFS:
            return cls(scale, None)
        rows = (rows - rows.mean(axis=0)) * scale
        count = min(MAX_REDUCED_COEFS, len(rows))
        return cls(scale, randomized_svd(rows, count, n_iter=1, random_state=0)[2])

    def reduce_rows(self, rows: NDArray) -> NDArray:
        rows = rows * self.scale
        return rows if self.components is None else rows @ self.components.T

    def expand_kernels(self, kernels: NDArray) -> NDArray:
        return (kernels if self.components is None else kernels @ self.components) * self.scale


#: ``reduce_rows`` maps (n, n_coefs) patches to at most `MAX_REDUCED_COEFS` values each, and
#: ``expand_kernels`` is its adjoint.
type Reduction = SpectralReduction | TabularReduction


def list_reductions(data: TrainingSet, exponent: float = _ROUGHNESS_EXPONENT) -> list[Reduction]:
    """Return the reductions that may suit ``data``. A row can be a table's or a signal's.

    DCT coefficients are divided by their roughness to the power ``exponent``.
    """
    if data.space.grid.ndim > 1 or data.space.steerable:
        return [SpectralReduction.from_data(data, exponent)]
    return [TabularReduction.from_data(data), SpectralReduction.from_data(data, exponent)]


def reduce_copies(space: KernelSpace, samples: NDArray, reduction: Reduction) -> NDArray:
    """Return every transformed copy of ``samples``, of shape (n, n_transformations, n_reduced)."""
    batches = []
    for batch in make_batch_slices(len(samples), space.n_transformations * space.n_coefs):
        raise_if_cancelled()
        rows = reduction.reduce_rows(space.transform_samples(samples[batch]))
        batches.append(rows.reshape(-1, space.n_transformations, rows.shape[1]))
    return np.concatenate(batches)


def compute_tangent_moments(space: KernelSpace, samples: NDArray, reduction: Reduction) -> NDArray:
    """Return the second moments of the changes that the warps of ``space`` make to ``samples``."""
    samples = samples[:: -(-len(samples) * space.n_poses // _MAX_STATISTICS_ROWS), :1]
    copies = reduce_copies(space, samples, reduction)
    changes = (copies - reduction.reduce_rows(samples[:, 0])[:, np.newaxis]).reshape(
        -1, copies.shape[2]
    )
    return changes.T @ changes / len(changes)


def compute_class_means(samples: NDArray, labels: NDArray, n_classes: int) -> NDArray:
    """Return the mean of each class's (n, n_values) ``samples``; 0 for a class without any."""
    one_hot = (labels == np.arange(n_classes)[:, np.newaxis]).astype(samples.dtype)
    return one_hot @ samples / np.maximum(one_hot.sum(axis=1, keepdims=True), 1)


def _compute_moments(copies: NDArray) -> NDArray:
    """Return the float64 second moments of (n, n_copies, n_values) ``copies``, or of a subset."""
    rows = copies.reshape(-1, copies.shape[2])
    if len(rows) > _MAX_STATISTICS_ROWS:
        rows = rows[np.random.default_rng(0).choice(len(rows), _MAX_STATISTICS_ROWS, replace=False)]
    return (rows.T @ rows / len(rows)).astype(np.float64)


@dataclass(frozen=True)
class Whitening:
    """The affine map from reduced to whitened coordinates, which are principal components."""

    mean: NDArray
    matrix: NDArray  # (n_reduced, n_whitened)
    variance: NDArray  # (n_whitened,), of all samples

    @classmethod
    def from_copies(
        cls, copies: NDArray, labels: NDArray, shrinkage: float, tangent_moments: NDArray | float
    ) -> Whitening:
        """Whiten the within-class covariance of ``copies``, plus ``tangent_moments``.

        ``shrinkage`` times the mean within-class variance is added to the diagonal.
        """
        sample_means = copies.mean(axis=1)
        mean = sample_means.mean(axis=0)
        class_means = compute_class_means(sample_means, labels, labels.max() + 1)
        within = _compute_moments(copies - class_means[labels, np.newaxis])
        total = within + _compute_moments(class_means[labels, np.newaxis] - mean)
        # With one sample per class, there is no within-class variance.
        mean_variance = max(np.trace(within), 1e-3 * np.trace(total)) / len(mean) or 1
        penalty = within + tangent_moments + shrinkage * mean_variance * np.eye(len(mean))
        variance, matrix = linalg.eigh(total, penalty / (1 + shrinkage), check_finite=False)
        count = np.count_nonzero(variance > _MIN_RELATIVE_VARIANCE * variance[-1])
        kept = slice(-int(np.clip(count, 1, MAX_WHITENED_COEFS)), None)
        return cls(mean, matrix[:, kept].astype(np.float32), variance[kept])

    def whiten_copies(self, copies: NDArray) -> NDArray:
        """Convert (n, n_copies, n_reduced) ``copies`` to whitened coordinates."""
        rows = (copies - self.mean).reshape(-1, len(self.mean)) @ self.matrix
        return rows.reshape(*copies.shape[:2], -1)

    def build_training_set(self, data: TrainingSet, copies: NDArray, rows: NDArray) -> TrainingSet:
        """Return the ``rows`` of ``data``, whose reduced ``copies`` become the views."""
        samples = self.whiten_copies(copies)
        preconditioner = Preconditioner([], self.variance, np.ones(len(self.variance)))
        preconditioner.roughness[:] = 1
        return replace(
            data,
            space=KernelSpace.from_views(*samples.shape[1:]),
            preconditioner=preconditioner,
            samples=samples,
            labels=data.labels[rows],
            weights=data.weights[rows] / data.weights[rows].mean(),
            is_whitened=True,
        )

    def restore_kernels(self, coef: NDArray, reduction: Reduction) -> tuple[NDArray, NDArray]:
        """Return whitened kernels in the patch's basis, and the offset to add to each response."""
        reduced = coef @ self.matrix.T
        return reduction.expand_kernels(reduced).astype(np.float32), -reduced @ self.mean


def compute_leave_one_out_losses(
    rows: NDArray,
    labels: NDArray,
    shrinkages: tuple[float, ...],
    tangent_moments: NDArray | float,
) -> list[float]:
    """Return, per shrinkage, the leave-one-out squared error of a regression to one-hot labels.

    That regression spans the subspace of linear discriminant analysis, so it ranks the penalties
    of `Whitening` without growing any graph.
    """
    rows = rows - rows.mean(axis=0, dtype=np.float64)
    targets = np.eye(labels.max() + 1)[labels]
    targets -= targets.mean(axis=0)
    residuals = rows - compute_class_means(rows, labels, targets.shape[1])[labels]
    mean_variance = max(np.mean(residuals**2), 1e-3 * np.mean(rows**2)) or 1
    eigenvalues, eigenvectors = linalg.eigh(
        rows.T @ rows / len(rows) + tangent_moments, check_finite=False, driver="evd"
    )
    components = rows @ eigenvectors / np.sqrt(len(rows))
    losses = []
    for shrinkage in shrinkages:
        scaled = components / (np.maximum(eigenvalues, 0) + shrinkage * mean_variance)
        leverage = (scaled * components).sum(axis=1, keepdims=True) + 1 / len(rows)
        errors = (targets - scaled @ (components.T @ targets)) / np.maximum(1 - leverage, 1e-9)
        predictions = targets - errors
        # Shrinkage also scales the predictions down, which does not change the predicted class.
        gain = max((predictions * targets).sum(), 0) / ((predictions**2).sum() or 1)
        losses.append(float(((targets - gain * predictions) ** 2).sum()))
    return losses
