"""Choosing ``C``, the weight of the pairwise loss, for ``C="auto"``."""

import numpy as np
from numpy.typing import NDArray

from .._core.learning.patches import make_batch_slices
from .._core.runtime.threads import raise_if_cancelled
from ._newton import project_onto_principal_axes
from ._pairs import Pairs

#: The minimum weight of the mean pair's loss, per sample and unit of total variance. It regularizes
#: about as much as a ridge regression whose penalty is that variance.
_MIN_WEIGHT = 0.25
#: The candidate multiples of the minimum weight.
_FACTORS = np.logspace(0, 5, 11)
#: A higher weight must reduce the error by this many standard errors, plus the tolerance.
_MIN_STANDARD_ERRORS = 2
_ROUNDING_TOLERANCE = 1e-9
#: Below this total variance, C would overflow.
_MIN_VARIANCE = 1e-290


def choose_loss_weight(X: NDArray, pairs: Pairs, is_decorrelated: bool) -> float:
    """Return C for centered samples ``X``, which are on their principal axes if
    ``is_decorrelated``.

    C is the minimum that noisy data need, unless a weaker penalty significantly lowers the
    leave-one-out error of a ridge regression from the features to each sample's net win rate.
    """
    variance = np.einsum("ij,ij->", X, X) / len(X)
    if variance < _MIN_VARIANCE or not pairs.n_ordered:
        return _MIN_WEIGHT
    min_weight = _MIN_WEIGHT * min(pairs.n_involved / pairs.n_ordered, 1) / variance
    ordered = pairs.select_within_margin(np.zeros(len(X)), 1)
    similar = pairs.similar
    degrees = ordered.wins + ordered.losses + similar.wins + similar.losses
    is_paired = degrees > 0
    if not is_paired.all():
        X, axes = project_onto_principal_axes(X[is_paired] - X[is_paired].mean(axis=0))
        is_decorrelated = axes is not None
    if not is_decorrelated:
        return min_weight
    net_win_rates = (ordered.wins - ordered.losses)[is_paired] / degrees[is_paired]
    errors = compute_leave_one_out_residuals(X, net_win_rates, variance / _FACTORS) ** 2
    best = errors.mean(axis=0).argmin()
    gains = errors[:, 0] - errors[:, best]
    min_gain = _MIN_STANDARD_ERRORS * gains.std() / np.sqrt(len(X)) + _ROUNDING_TOLERANCE
    is_significant = gains.mean() > min_gain
    return min_weight * _FACTORS[best] if is_significant else min_weight


def compute_leave_one_out_residuals(X: NDArray, targets: NDArray, penalties: NDArray) -> NDArray:
    """Return ridge regression's leave-one-out residuals, as (n_samples, n_penalties).

    The columns of X are centered and orthogonal, so this needs no decomposition.
    """
    targets = targets - targets.mean()
    inverses = 1 / (np.einsum("ij,ij->j", X, X)[:, np.newaxis] + penalties)
    weights = (targets @ X)[:, np.newaxis] * inverses
    residuals = []
    for batch in make_batch_slices(*X.shape):
        raise_if_cancelled()
        leverages = 1 / len(X) + X[batch] ** 2 @ inverses
        residuals.append((targets[batch, np.newaxis] - X[batch] @ weights) / (1 - leverages))
    return np.concatenate(residuals)
