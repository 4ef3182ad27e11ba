"""The head of a window ensemble: ridge regression from the kernels' responses to the classes."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, optimize, special

from .._core.learning.patches import make_batch_slices
from .._core.runtime.threads import raise_if_cancelled
from ._split import TrainingSet

#: For responses of unit total variance. 0 stands for the linear head.
_GAMMAS = (0.0, 0.3, 1.5, 6.0)
_PENALTIES = (0.1, 0.01, 1.0, 10.0)
_MAX_SELECTION_SAMPLES = 500
_MAX_LANDMARKS = 2000
_RELATIVE_JITTER = 1e-13  # of the normal matrix's trace, added to its diagonal
_SCORE_GAIN_BOUNDS = (1, 50)


class RidgeHead(NamedTuple):
    """Class scores are ``features @ weights + biases``.

    The features are the responses, or with ``landmarks`` the result of `compute_rbf_features`.
    """

    weights: NDArray
    biases: NDArray
    landmarks: NDArray | None = None
    scale: NDArray | None = None


class _Setting(NamedTuple):
    gamma: float
    penalty: float
    score_gain: float


def compute_rbf_features(responses: NDArray, landmarks: NDArray, scale: NDArray | float) -> NDArray:
    """Return ``exp(-|scale * (response - landmark)|^2)`` for each sample and landmark."""
    center = landmarks[0].astype(np.float64)
    rows = (responses - center) * scale
    columns = (landmarks - center) * scale
    exponents = 2 * rows @ columns.T
    exponents -= (rows**2).sum(axis=1, keepdims=True)
    exponents -= (columns**2).sum(axis=1)
    return np.exp(np.minimum(exponents, 0, out=exponents), out=exponents)


def fit_ridge_head(data: TrainingSet, responses: NDArray, rng: np.random.Generator) -> RidgeHead:
    """Fit a linear or Gaussian-kernel head, whichever has the lower leave-one-out loss."""
    responses = responses.astype(np.float64)
    weights = data.weights / data.weights.mean()
    one_hot = np.eye(data.n_classes)[data.labels]
    prior = np.average(one_hot, axis=0, weights=weights)
    mean = np.average(responses, axis=0, weights=weights)
    centered = responses - mean
    targets = one_hot - prior
    rows, row_weights = data.subsample_rows(data.all_rows, _MAX_SELECTION_SAMPLES, rng)
    scale = _compute_response_scale(data, centered)
    if not scale.any():
        return RidgeHead(np.zeros((len(mean), data.n_classes)), np.log(prior + 1e-12))
    setting = _select_setting(scale * centered[rows], one_hot[rows], row_weights, prior)
    gain = setting.score_gain
    if not setting.gamma:
        features = centered * scale
        normal_matrix = features.T * weights @ features + setting.penalty * np.eye(len(mean))
        coef = linalg.solve(normal_matrix, features.T * weights @ targets, assume_a="pos")
        coef *= gain * scale[:, np.newaxis]
        return RidgeHead(coef, gain * prior - mean @ coef)

    # The Nystroem approximation, which is exact if every sample is a landmark.
    landmarks = responses[data.subsample_rows(data.all_rows, _MAX_LANDMARKS, rng)[0]]
    scale *= np.sqrt(setting.gamma)
    normal_matrix = compute_rbf_features(landmarks, landmarks, scale)
    normal_matrix *= 2 * setting.gamma * setting.penalty
    projected_targets = np.zeros((len(landmarks), data.n_classes))
    for batch in make_batch_slices(len(responses), len(landmarks)):
        raise_if_cancelled()
        sqrt_weights = np.sqrt(weights[batch, np.newaxis])
        features = sqrt_weights * compute_rbf_features(responses[batch], landmarks, scale)
        normal_matrix += features.T @ features
        projected_targets += features.T @ (sqrt_weights * targets[batch])
    normal_matrix[np.diag_indices(len(landmarks))] += _RELATIVE_JITTER * np.trace(normal_matrix)
    coef = linalg.cho_solve(linalg.cho_factor(normal_matrix), projected_targets)
    return RidgeHead(gain * coef, gain * prior, landmarks, scale)


def _compute_response_scale(data: TrainingSet, centered: NDArray) -> NDArray:
    """Return factors that weight standardized responses by their correlation with the classes.

    The scaled responses have unit total variance.
    """
    variance = np.average(centered**2, axis=0, weights=data.weights)
    inverse_std = np.divide(1, np.sqrt(variance), out=np.zeros_like(variance), where=variance > 0)
    class_weights = np.eye(data.n_classes)[data.labels].T * data.weights / data.weights.sum()
    prior = class_weights.sum(axis=1, keepdims=True)
    between_variance = ((class_weights @ centered) ** 2 / np.where(prior > 0, prior, 1)).sum(axis=0)
    correlation_ratio = np.sqrt(between_variance) * inverse_std
    scale = inverse_std * correlation_ratio
    return scale / (np.sqrt(variance @ scale**2) or 1)


def _select_setting(
    features: NDArray, one_hot: NDArray, weights: NDArray, prior: NDArray
) -> _Setting:
    """Return the setting whose leave-one-out predictions have the least squared error."""
    sqrt_weights = np.sqrt(weights / weights.mean())[:, np.newaxis]
    candidates = []
    for gamma in _GAMMAS:
        raise_if_cancelled()
        if gamma:
            gram = compute_rbf_features(features, features, np.sqrt(gamma)) / (2 * gamma)
        else:
            gram = features @ features.T + 1  # The constant stands for the bias.
        eigenvalues, eigenvectors = linalg.eigh(sqrt_weights * gram * sqrt_weights.T, driver="evd")
        projected_targets = eigenvectors.T @ (sqrt_weights * (one_hot - prior))
        for penalty in _PENALTIES:
            scaled = eigenvectors / (np.maximum(eigenvalues, 0) + penalty)
            diagonal = (scaled * eigenvectors).sum(axis=1, keepdims=True)
            errors = scaled @ projected_targets / (diagonal * sqrt_weights)
            candidates.append((weights @ (errors**2).sum(axis=1), gamma, penalty, errors))
    _, gamma, penalty, errors = min(candidates, key=lambda candidate: candidate[0])
    return _Setting(gamma, penalty, _fit_score_gain(one_hot - errors, one_hot, weights))


def _fit_score_gain(predictions: NDArray, one_hot: NDArray, weights: NDArray) -> float:
    """Return the factor of ``predictions`` whose softmax has the least cross-entropy."""
    # Label smoothing keeps the gain finite when every sample is classified correctly.
    targets = (one_hot * len(one_hot) + 1) / sum(one_hot.shape)

    def compute_loss(gain: float) -> float:
        return -weights @ (targets * special.log_softmax(gain * predictions, axis=1)).sum(axis=1)

    return optimize.minimize_scalar(compute_loss, bounds=_SCORE_GAIN_BOUNDS).x
