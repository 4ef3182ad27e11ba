"""Estimation of the bias field: the smooth, multiplicative shading of MR images."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.polynomial.legendre import legvander
from numpy.typing import NDArray

#: The field's polynomial degree. A cubic field absorbs part of a large tumor.
_DEGREE = 2
#: Cells whose squared Mahalanobis distance is this multiple of the median get no weight.
_OUTLIER_DISTANCE_RATIO = 4.0
_ITERATION_COUNT = 20
_MIN_CELLS_PER_TERM = 10
#: The margin by which the field's logarithm may exceed its range at the cells.
_EXTRAPOLATION_MARGIN = 0.3


def fit_log_bias_field(medians: NDArray, centers: NDArray, shape: Sequence[int]) -> NDArray | None:
    """Return the quadratic field that best fits the cells' medians, or None for too few cells.

    Parameters
    ----------
    medians : ndarray of shape (n_cells, n_channels)
        Positive. Each is the median of many voxels, so that lesions stand out from tissue.
    centers : ndarray of shape (n_cells, 3)
        The cells' positions in voxels.
    shape : three ints
        The shape of the volume.

    Returns
    -------
    float32 ndarray of shape (*shape, n_channels), or None
        The logarithm of the factor by which each voxel is too bright.
    """
    degrees = [range(min(len(np.unique(axis)), _DEGREE + 1)) for axis in centers.T]
    terms = np.array([term for term in itertools.product(*degrees) if sum(term) <= _DEGREE])
    if len(medians) < _MIN_CELLS_PER_TERM * max(len(terms), medians.shape[1]):
        return None
    factors = (_evaluate_basis(centers[:, a], shape[a])[:, terms[:, a]] for a in range(3))
    design = np.prod(list(factors), axis=0)
    coefficients = _fit_robust_regression(design, np.log(medians, dtype=np.float64))
    fitted = design @ coefficients
    field = np.zeros((_DEGREE + 1,) * 3 + medians.shape[1:], np.float32)
    field[tuple(terms.T)] = coefficients
    for axis in (2, 1, 0):
        basis = _evaluate_basis(np.arange(shape[axis]), shape[axis]).astype(np.float32)
        field = np.moveaxis(np.tensordot(basis, field, (1, axis)), 0, axis)
    return field.clip(
        fitted.min() - _EXTRAPOLATION_MARGIN, fitted.max() + _EXTRAPOLATION_MARGIN, out=field
    )


def _evaluate_basis(positions: NDArray, length: int) -> NDArray:
    """Evaluate the Legendre polynomials at voxel ``positions`` on an axis of ``length``."""
    return legvander((2 * positions + 1) / length - 1, _DEGREE)


def _fit_robust_regression(design: NDArray, values: NDArray) -> NDArray:
    """Return regression coefficients for all channels, with shared Tukey biweights.

    Shading scales all channels equally and a lesion does not, so Mahalanobis distances are used.
    """
    residuals = values - np.median(values, axis=0)
    distances = ((residuals / (np.median(np.abs(residuals), axis=0) + 1e-6)) ** 2).sum(axis=1)
    for _ in range(_ITERATION_COUNT):
        weights = (
            np.maximum(1 - distances / (_OUTLIER_DISTANCE_RATIO * np.median(distances) + 1e-12), 0)
            ** 2
        )
        weighted = design.T * weights
        ridge = 1e-3 * np.eye(len(weighted))
        coefficients = np.linalg.solve(weighted @ design + ridge, weighted @ values)
        residuals = values - design @ coefficients
        covariance = (residuals.T * weights) @ residuals / weights.sum()
        precision = np.linalg.inv(covariance + 1e-8 * np.eye(len(covariance)))
        distances = (residuals @ precision * residuals).sum(axis=1)
    return coefficients
