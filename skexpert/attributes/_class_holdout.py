"""Calibration of the zero-shot scores, by treating each known class in turn as unseen."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator

from .._core.runtime.progress import track_progress
from .._core.runtime.threads import limit_library_threads
from ._gaussians import compute_log_likelihoods, estimate_unseen_class_gaussian, fit_gaussians
from ._kernel_ridge import ClassKernelRidge
from ._statements import Statement, derive_statements

#: The maximum number of classes that are held out, each at the cost of fitting one ranker.
_MAX_HELD_OUT_CLASSES = 8
#: A ranker needs two classes besides the one that is held out.
_MIN_CLASS_COUNT = 3
#: The precision of the Gaussian prior on the weights, around the defaults of `ScoreWeights`.
_PRIOR_PRECISION = 0.01
#: The lowest likelihood weight. Only the likelihood distinguishes one unseen class from another.
_MIN_LIKELIHOOD_WEIGHT = 0.1


class HoldoutData(NamedTuple):
    """Training samples with their class indices and cross-validated strengths.

    ``ranks`` is (n_attributes, n_classes); NaN is unknown.
    """

    X: NDArray
    codes: NDArray
    strengths: NDArray
    ranks: NDArray


class ScoreWeights(NamedTuple):
    """The weights of a class's score, if all classes are equally common.

    The score is ``likelihood`` times the Gaussian's log density, plus ``kernel`` times the kernel
    regression's output for a known class, or plus ``unseen_offset`` for an unseen one.
    """

    likelihood: float = 1.0
    kernel: float = 0.0
    unseen_offset: float = 0.0


def fit_score_weights(
    ranker: Any,
    data: HoldoutData,
    rows: NDArray,
    regression: ClassKernelRidge,
    attributes: set[int],
    class_count_ratio: float,
    verbose: int,
) -> ScoreWeights:
    """Return the weights of least cross-entropy on held-out classes; the defaults if there is none.

    ``ranker`` is fitted to ``data``, and ``regression`` to its samples ``rows``. A held-out class
    is described in ``attributes``. ``class_count_ratio`` is the number of unseen classes divided
    by that of the known ones.
    """
    codes = data.codes[rows]
    X = data.X[rows]
    means, covariances, pooled = fit_gaussians(data.strengths, data.codes)
    is_unranked = np.isnan(data.ranks).all(axis=1, keepdims=True)
    ranks = np.where(is_unranked, means.T, data.ranks)
    statements_by_code = _describe_held_out_classes(ranks, attributes)
    if not statements_by_code:
        return ScoreWeights()
    terms = []
    for code in track_progress(list(statements_by_code), "Holding out classes", verbose):
        strengths = data.strengths[rows]
        is_held_out = codes == code
        if not isinstance(ranker, FrozenEstimator):
            strengths[is_held_out] = _predict_held_out_strengths(
                ranker, X, codes, data.ranks, is_held_out
            )
        with limit_library_threads(1):
            class_means = means.copy()
            class_covariances = covariances.copy()
            class_means[code], class_covariances[code] = estimate_unseen_class_gaussian(
                statements_by_code[code],
                np.delete(ranks, code, axis=1),
                np.delete(means, code, axis=0),
                pooled,
            )
            log_likelihoods = compute_log_likelihoods(strengths, class_means, class_covariances)
            kernel_outputs = regression.predict_without_class(code)
        is_unseen = np.broadcast_to(np.arange(len(means)) == code, log_likelihoods.shape)
        terms.append(np.stack([log_likelihoods, kernel_outputs, is_unseen], axis=-1))
    is_held_out = np.concatenate([codes == code for code in statements_by_code])
    sample_weights = np.where(
        is_held_out, class_count_ratio / is_held_out.sum(), 1 / (~is_held_out).sum()
    )
    sample_weights *= len(codes) / sample_weights.sum()
    with limit_library_threads(1):
        likelihood, kernel, offset = _minimize_cross_entropy(
            np.concatenate(terms), np.tile(codes, len(terms)), sample_weights
        )
    # The one held-out class had the prior probability of all unseen classes together.
    unseen_class_count = class_count_ratio * len(means)
    return ScoreWeights(likelihood, kernel, offset - float(np.log(unseen_class_count)))


def _describe_held_out_classes(ranks: NDArray, attributes: set[int]) -> dict[int, list[Statement]]:
    """Return the statements on each class to hold out, in terms of the remaining classes.

    A class is not held out if an attribute's order cannot be learned without it.
    """
    if ranks.shape[1] < _MIN_CLASS_COUNT:
        return {}
    statements_by_code = {}
    for code, own_ranks in enumerate(ranks.T):
        other_ranks = np.delete(ranks, code, axis=1)
        statements = derive_statements(other_ranks, own_ranks, attributes)
        if statements and np.array_equal(_find_ordered(other_ranks), _find_ordered(ranks)):
            statements_by_code[code] = statements
    codes = list(statements_by_code)
    count = min(len(codes), _MAX_HELD_OUT_CLASSES)
    selected_codes = [codes[index * len(codes) // count] for index in range(count)]
    return {code: statements_by_code[code] for code in selected_codes}


def _find_ordered(ranks: NDArray) -> NDArray:
    """Return whether each attribute has two different ranks."""
    return np.fmax.reduce(ranks, axis=1) > np.fmin.reduce(ranks, axis=1)


def _predict_held_out_strengths(
    ranker: Any, X: NDArray, codes: NDArray, ranks: NDArray, is_held_out: NDArray
) -> NDArray:
    """Return the strengths of ``X[is_held_out]`` from a ranker of the other samples.

    They are standardized to the scale that the fitted ``ranker`` has on those other samples.
    """
    is_ordered = _find_ordered(ranks)
    model = clone(ranker).set_params(
        orderings=ranks[is_ordered], classes=np.arange(ranks.shape[1]), attribute_names=None
    )
    model.fit(X[~is_held_out], codes[~is_held_out])
    strengths = np.zeros((len(X), len(ranks)))
    strengths[:, is_ordered] = model.transform(X)
    reference = X[~is_held_out] @ ranker.coef_.T + ranker.intercept_
    deviations = strengths[~is_held_out].std(axis=0)
    scales = reference.std(axis=0) / np.where(deviations > 0, deviations, 1)
    centered = strengths[is_held_out] - strengths[~is_held_out].mean(axis=0)
    return centered * scales + reference.mean(axis=0)


def _minimize_cross_entropy(terms: NDArray, codes: NDArray, sample_weights: NDArray) -> list[float]:
    """Return the weights of ``terms``, which has shape (n_samples, n_classes, 3)."""
    defaults = np.array(ScoreWeights())
    # Subtracting the true class's terms makes the loss a plain log-sum-exp.
    true_class = np.arange(len(codes)), codes
    differences = terms - terms[true_class][:, np.newaxis]

    def compute_loss(weights: NDArray) -> tuple[float, NDArray]:
        log_probabilities = log_softmax(differences @ weights, axis=1)
        change = weights - defaults
        loss = -sample_weights @ log_probabilities[true_class]
        gradient = np.tensordot(
            np.exp(log_probabilities) * sample_weights[:, np.newaxis], differences
        )
        return loss + _PRIOR_PRECISION * change @ change / 2, gradient + _PRIOR_PRECISION * change

    bounds = [(_MIN_LIKELIHOOD_WEIGHT, 1), (0, None), (None, None)]
    return minimize(compute_loss, defaults, jac=True, bounds=bounds).x.tolist()
