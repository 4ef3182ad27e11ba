"""The ranking SVM's primal problem, by Newton's method with conjugate gradients.

The objective is ``|w|^2 / 2 + C * (sum_ordered max(0, 1 - w.z)^2 + sum_similar (w.z)^2)``, where z
is a pair's difference. It depends on the samples only through their strengths ``X @ w``, so a
product with its Hessian is two products with X and one with the pairs' graph Laplacian.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.sparse.linalg import LinearOperator, cg

from .._core.learning.patches import make_batch_slices
from .._core.runtime.threads import raise_if_cancelled
from ._pairs import PairGraph, Pairs

#: Above this many principal axes, a decomposition takes over a second and cannot be interrupted.
_MAX_AXES = 1500
#: The same limit for a QR decomposition, in multiply-adds.
_MAX_QR_WORK = 10**10


def project_onto_principal_axes(X: NDArray) -> tuple[NDArray, NDArray | None]:
    """Return centered samples in the orthonormal basis of their principal axes, and that basis.

    The problem is the same there, has no more unknowns than samples, and its Hessian is nearly
    diagonal. Where finding the basis would take too long, the result is ``X, None``.
    """
    n_samples, n_features = X.shape
    if min(n_samples, n_features) > _MAX_AXES or (
        n_features > n_samples and n_features * n_samples * n_samples > _MAX_QR_WORK
    ):
        return X, None
    if n_features > n_samples:
        basis, upper = np.linalg.qr(X.T)
        axes = np.linalg.eigh(upper @ upper.T)[1]
        return upper.T @ axes, basis @ axes
    batches = make_batch_slices(n_samples, n_features)
    axes = np.linalg.eigh(sum(X[batch].T @ X[batch] for batch in batches))[1]
    return np.concatenate([X[batch] @ axes for batch in batches]), axes


class Solution(NamedTuple):
    """The result of `minimize_ranking_objective`."""

    weights: NDArray
    n_iter: int
    converged: bool


def minimize_ranking_objective(
    X: NDArray, pairs: Pairs, C: float, tol: float, max_iter: int
) -> Solution:
    """Return weights whose objective is within a relative tolerance ``tol`` of the minimum."""
    weights, previous_objective = np.zeros(X.shape[1]), np.inf
    for n_iter in range(max_iter + 1):
        strengths = X @ weights
        loss, strength_gradient, active = _compute_pair_loss(pairs, strengths)
        objective = float(weights @ weights / 2 + C * loss)
        gradient = weights + C * (strength_gradient @ X)
        # The Hessian is at least the identity, so |gradient|^2 / 2 bounds the suboptimality.
        # An objective that no longer decreases has reached the limit of floating-point precision.
        if gradient @ gradient / 2 <= tol * objective or objective >= previous_objective:
            return Solution(weights, n_iter, True)
        if n_iter < max_iter:
            step = _compute_newton_step(X, active, pairs.similar, C, gradient)
            weights = weights + step * _search_step_length(
                pairs, C, weights, step, strengths, X @ step
            )
            previous_objective = objective
    return Solution(weights, max_iter, False)


def _compute_pair_loss(pairs: Pairs, strengths: NDArray) -> tuple[float, NDArray, PairGraph]:
    """Return the total loss, its gradient with respect to ``strengths``, and the active pairs."""
    active = pairs.select_within_margin(strengths, 1)
    net_wins = active.wins - active.losses
    laplacian_product = active.laplacian(strengths) + pairs.similar.laplacian(strengths)
    return (
        active.wins.sum() + strengths @ (laplacian_product - 2 * net_wins),
        2 * (laplacian_product - net_wins),
        active,
    )


def _compute_newton_step(
    X: NDArray, active: PairGraph, similar: PairGraph, C: float, gradient: NDArray
) -> NDArray:
    """Solve the Newton system approximately, by conjugate gradients with diagonal scaling."""

    def multiply_hessian(vector: NDArray) -> NDArray:
        raise_if_cancelled()
        strength_change = X @ vector
        return vector + 2 * C * (
            (active.laplacian(strength_change) + similar.laplacian(strength_change)) @ X
        )

    degrees = active.wins + active.losses + similar.wins + similar.losses
    diagonal = 1 + 2 * C * np.einsum("i,ij,ij->j", degrees.astype(float), X, X)
    # Scaling the unknowns, unlike passing cg a preconditioner, also scales its stopping rule.
    scale = diagonal**-0.5
    shape = (len(gradient),) * 2
    scaled_hessian = LinearOperator(
        shape, lambda vector: scale * multiply_hessian(scale * vector), dtype=float
    )
    return scale * cg(scaled_hessian, -scale * gradient, rtol=0.03)[0]


def _search_step_length(
    pairs: Pairs,
    C: float,
    weights: NDArray,
    step: NDArray,
    strengths: NDArray,
    strength_change: NDArray,
) -> float:
    """Return the fraction of ``step``, from 0 to 1, that minimizes the objective (line search)."""

    @cache
    def compute_slope(length: float) -> float:
        raise_if_cancelled()
        strength_gradient = _compute_pair_loss(pairs, strengths + length * strength_change)[1]
        return (weights + length * step) @ step + C * (strength_gradient @ strength_change)

    if compute_slope(1.0) <= 0:
        return 1.0
    return (
        brentq(compute_slope, 0, 1, xtol=1e-30, rtol=1e-3, disp=False)
        if compute_slope(0.0) < 0
        else 0.0
    )
