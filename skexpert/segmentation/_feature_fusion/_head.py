"""The feature head, and its training on rows of features.

Pretrained features tell what a neighborhood contains, but not where its boundaries are. So the head
regresses each class's indicator, which estimates the class's local fraction, and only lowers the
log-probability of a class that it finds absent. Where several classes are present, as along
boundaries and thin structures, the segmenter decides alone.

Strokes are atypical pixels, and a head that learns from them alone dilates small objects. It
therefore learns mostly from the segmenter's labels of random pixels. Errors that the features
cannot predict average out, and the corrected labels train the next round.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

#: The ridge penalty per feature, relative to the feature's variance.
_PENALTY_PER_FEATURE = 1 / 128
#: A class whose estimated fraction is below this counts as absent.
_MAX_THRESHOLD = 0.3
#: The threshold is at most this times the mean held-out estimate on the class's own pixels, so that
#: a class which the features do not show is not suppressed.
_RELATIVE_THRESHOLD = 0.75
#: The decrease of a log-probability per unit below the threshold, in median margins of the
#: segmenter. The first that the held-out labels support is used.
_STRENGTHS = (6.0, 3.0, 1.5, 0.75, 0.0)
#: The fraction of the training weight that labeled pixels get, if there are unlabeled ones.
_LABELED_WEIGHT_FRACTION = 0.1
_SELF_TRAINING_ROUND_COUNT = 4
#: The mean F1 that a strength may lose on strokes, which the segmenter has memorized.
_STROKE_SCORE_TOLERANCE = 0.01
#: The mean F1 that a strength may lose on other labels.
_MASK_SCORE_TOLERANCE = 0.001
#: A feature whose standard deviation is below this fraction of its magnitude counts as constant.
_MIN_RELATIVE_STD = 1e-5


class FeatureHead(NamedTuple):
    """Adds ``minimum(features @ coefficients + intercepts, 0)`` to the log-probabilities."""

    #: Of shape (n_features, n_classes).
    coefficients: NDArray
    intercepts: NDArray


class TrainingRows(NamedTuple):
    """Sampled pixels, one per row."""

    features: NDArray
    #: The logarithms of the segmenter's probabilities times its decision weights.
    scores: NDArray
    #: Class indices, and -1 for the random pixels that the segmenter labels.
    targets: NDArray
    #: The weights of the labeled pixels; the others' are ignored.
    weights: NDArray
    #: Indices from 0 of spatially contiguous cross-validation folds.
    folds: NDArray


class _CrossValidatedRidge:
    """A weighted ridge regression on fixed rows, factorized once for any targets."""

    def __init__(self, rows: NDArray, weights: NDArray, folds: NDArray) -> None:
        self.weights = (weights / weights.sum()).astype(np.float32)[:, np.newaxis]
        self.mean = np.average(rows, axis=0, weights=weights).astype(np.float32)
        centered = rows - self.mean
        std = np.sqrt((self.weights * centered**2).sum(axis=0))
        self.std = np.where(std > _MIN_RELATIVE_STD * np.abs(self.mean), std, np.inf)
        self.fold_masks = [folds == fold for fold in np.unique(folds)]
        # The last column is the intercept.
        self.fold_rows = [
            np.pad(centered[mask] / self.std, [(0, 0), (0, 1)], constant_values=1)
            for mask in self.fold_masks
        ]
        grams = []
        for mask, fold_rows in zip(self.fold_masks, self.fold_rows, strict=True):
            scaled_rows = np.sqrt(self.weights[mask]) * fold_rows
            grams.append((scaled_rows.T @ scaled_rows).astype(np.float64))
        n_features = rows.shape[1]
        penalties = np.append(np.full(n_features, _PENALTY_PER_FEATURE * n_features), 1e-6)
        total = sum(grams) + np.diag(penalties)
        self.factor = linalg.cho_factor(total)
        self.fold_factors = [linalg.cho_factor(total - gram) for gram in grams]

    def _compute_fold_moments(self, targets: NDArray) -> NDArray:
        weighted = self.weights * targets
        pairs = zip(self.fold_masks, self.fold_rows, strict=True)
        return np.array([rows.T @ weighted[mask] for mask, rows in pairs], np.float64)

    def predict_held_out(self, targets: NDArray) -> NDArray:
        """Return each row's prediction by the regression on the other folds."""
        moments = self._compute_fold_moments(targets)
        predictions = np.empty_like(targets)
        for index, mask in enumerate(self.fold_masks):
            other_moments = moments.sum(axis=0) - moments[index]
            solution = linalg.cho_solve(self.fold_factors[index], other_moments)
            predictions[mask] = self.fold_rows[index] @ solution.astype(np.float32)
        return predictions

    def solve_coefficients(self, targets: NDArray) -> tuple[NDArray, NDArray]:
        """Return the coefficients and intercepts of the regression on all rows."""
        solution = linalg.cho_solve(self.factor, self._compute_fold_moments(targets).sum(axis=0))
        coefficients = solution[:-1] / self.std[:, np.newaxis]
        return coefficients, solution[-1] - self.mean @ coefficients


def fit_feature_head(rows: TrainingRows) -> FeatureHead | None:
    """Return the head, or None if on held-out pixels it contradicts the labels at any strength."""
    is_labeled = rows.targets >= 0
    is_self_trained = not is_labeled.all()
    weights = np.where(is_labeled, rows.weights / rows.weights[is_labeled].sum(), 0)
    if is_self_trained:
        weights *= _LABELED_WEIGHT_FRACTION
        weights[~is_labeled] = (1 - _LABELED_WEIGHT_FRACTION) / np.count_nonzero(~is_labeled)
    ridge = _CrossValidatedRidge(rows.features, weights, rows.folds)
    second_scores, best_scores = np.sort(rows.scores[is_labeled], axis=1)[:, -2:].T
    margin = np.median(best_scores - second_scores)
    tolerance = _STROKE_SCORE_TOLERANCE if is_self_trained else _MASK_SCORE_TOLERANCE

    scores = rows.scores
    for _ in range(_SELF_TRAINING_ROUND_COUNT if is_self_trained else 1):
        labels = np.where(is_labeled, rows.targets, scores.argmax(axis=1))
        indicators = np.eye(scores.shape[1], dtype=np.float32)[labels]
        fractions = ridge.predict_held_out(indicators)
        thresholds = _compute_thresholds(fractions, indicators, weights)
        penalties = margin * np.minimum(fractions - thresholds, 0)
        strength = _choose_strength(rows, penalties, tolerance)
        scores = rows.scores + strength * penalties
    if not strength * margin:
        return None
    coefficients, intercepts = ridge.solve_coefficients(indicators)
    return FeatureHead(
        (strength * margin * coefficients).astype(np.float32),
        (strength * margin * (intercepts - thresholds)).astype(np.float32),
    )


def _compute_thresholds(fractions: NDArray, indicators: NDArray, weights: NDArray) -> NDArray:
    """Return, per class, the estimated fraction below which it counts as absent."""
    class_weights = np.maximum(weights @ indicators, np.finfo(np.float32).tiny)
    mean_fractions = weights @ (fractions * indicators) / class_weights
    return np.minimum(_RELATIVE_THRESHOLD * mean_fractions, _MAX_THRESHOLD)


def _choose_strength(rows: TrainingRows, penalties: NDArray, tolerance: float) -> float:
    """Return the largest strength whose mean F1 on labels is within ``tolerance`` of the best."""
    is_labeled = rows.targets >= 0
    targets = rows.targets[is_labeled]
    weights = rows.weights[is_labeled]
    n_classes = rows.scores.shape[1]
    class_weights = np.bincount(targets, weights, n_classes)
    is_present = class_weights > 0

    def compute_mean_f1(strength: float) -> float:
        predicted = (rows.scores + strength * penalties)[is_labeled].argmax(axis=1)
        true_positives = np.bincount(targets, weights * (predicted == targets), n_classes)
        totals = class_weights + np.bincount(predicted, weights, n_classes)
        return float(np.mean(2 * true_positives[is_present] / totals[is_present]))

    f1_scores = np.array([compute_mean_f1(strength) for strength in _STRENGTHS])
    return _STRENGTHS[np.argmax(f1_scores >= f1_scores.max() - tolerance)]
