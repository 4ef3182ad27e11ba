"""From a classifier's scores to probabilities and decisions, fitted on held-out pixels.

Scores and probabilities have shape (n_classes, n_pixels).
"""

import numpy as np
from numpy.typing import NDArray
from scipy import optimize

from .softmax import compute_calibration_loss, compute_softmax

#: The strength of the Gaussian prior on the log slope and the offsets, in held-out pixels.
_PRIOR_STRENGTH = 4.0
#: Calibrated probabilities are at least ``exp`` of this times the largest one.
_MIN_LOG_RATIO = -60
#: The logarithms of the factors that are tried on each decision weight, smallest change first.
_LOG_FACTORS = np.array(sorted(np.arange(-20, 21) / 10, key=abs))


def apply_calibration(scores: NDArray, slope: float, offsets: NDArray) -> NDArray:
    """Return the softmax of ``slope * scores + offsets``, computed in place."""
    scores *= slope
    scores += offsets.astype(scores.dtype)[:, np.newaxis]
    return compute_softmax(scores, 0, min_log_ratio=_MIN_LOG_RATIO, out=scores)


def fit_calibration(
    scores: NDArray, labels: NDArray, weights: NDArray, offsets: NDArray, is_held_out: bool = True
) -> tuple[float, NDArray]:
    """Return the slope and offsets of least cross-entropy, regularized toward 1 and ``offsets``.

    Unless the pixels are held out, the slope stays 1, since they would make it overconfident.
    """
    scores = scores.astype(np.float64)
    targets = np.eye(len(offsets))[:, labels]
    weights = weights / weights.mean()

    def compute_loss(parameters: NDArray) -> tuple[float, NDArray]:
        slope = np.exp(parameters[0])
        loss, slope_gradient, offset_gradients = compute_calibration_loss(
            scores, targets, slope, offsets + parameters[1:], weights
        )
        loss += _PRIOR_STRENGTH * (parameters**2).sum() / 2
        gradient = (
            np.append(slope * slope_gradient, offset_gradients) + _PRIOR_STRENGTH * parameters
        )
        return loss / len(labels), gradient / len(labels)

    start = np.zeros(len(offsets) + 1)
    bounds = [(-8, 8) if is_held_out else (0, 0), *[(-8, 8)] * len(offsets)]
    parameters = optimize.minimize(compute_loss, start, jac=True, bounds=bounds).x
    return float(np.exp(parameters[0])), offsets + parameters[1:]


def compute_default_decision_weights(prior: NDArray) -> NDArray:
    """Return weights that favor rare classes, for when no held-out pixels can choose them."""
    return (prior.max() / prior) ** 0.25


def fit_decision_weights(
    probabilities: NDArray, labels: NDArray, weights: NDArray, start: NDArray
) -> NDArray:
    """Return the weights with the best mean F1, searching one class at a time from ``start``.

    Of the weights that the held-out pixels cannot tell apart, the nearest to ``start`` is taken.
    """
    n_classes = len(start)
    class_weights = np.bincount(labels, weights, n_classes)
    penalty = 0.5 / np.sqrt(np.bincount(labels).min()) / n_classes

    def compute_mean_f1(predicted: NDArray) -> float:
        true_positives = np.bincount(labels, weights * (predicted == labels), n_classes)
        totals = class_weights + np.bincount(predicted, weights, n_classes)
        return float((2 * true_positives[class_weights > 0] / totals[class_weights > 0]).mean())

    result = start.astype(float)
    for k in np.argsort(start, kind="stable")[:0:-1]:
        scores = probabilities * result[:, np.newaxis]
        class_scores = scores[k].copy()
        scores[k] = -1
        rival = scores.argmax(axis=0)
        rival_scores = scores.max(axis=0)
        f1 = np.array(
            [
                compute_mean_f1(np.where(class_scores * np.exp(f) > rival_scores, k, rival))
                for f in _LOG_FACTORS
            ]
        )
        result[k] *= np.exp(_LOG_FACTORS[np.argmax(f1 - penalty * _LOG_FACTORS**2)])
    return result / result.min()
