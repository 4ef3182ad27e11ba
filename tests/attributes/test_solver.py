"""The pair graphs and the Newton solver, against explicit pair differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import LinearSVC

from skexpert import RelativeAttributeRanker
from skexpert.attributes import _newton
from skexpert.attributes._pairs import ListedPairs, RankedPairs, compute_pair_accuracy


def list_all_pairs(ranks):
    return np.argwhere(ranks[:, None] > ranks), np.argwhere(np.triu(ranks[:, None] == ranks, 1))


def compute_differences(X, pairs):
    return X[pairs[:, 0]] - X[pairs[:, 1]]


def compute_objective(w, ordered, similar, C):
    slack, offset = np.maximum(1 - ordered @ w, 0), similar @ w
    gradient = w + 2 * C * (offset @ similar - slack @ ordered)
    return w @ w / 2 + C * (slack @ slack + offset @ offset), gradient


@pytest.mark.parametrize("n_levels", [1, 2, 5, 8, 60])
@pytest.mark.parametrize("margin", [0, 1])
def test_graphs_match_the_incidence_matrix(n_levels, margin):
    rng = np.random.default_rng(n_levels)
    ranks = np.where(rng.random(40) < 0.1, np.nan, rng.integers(n_levels, size=40))
    strengths, v = rng.integers(8, size=40) / 2, rng.normal(size=40)  # Ties, also at the margin.
    ordered, similar = list_all_pairs(ranks)
    active_incidence = compute_differences(
        np.eye(40), ordered[compute_differences(strengths, ordered) < margin]
    )
    similar_incidence = compute_differences(np.eye(40), similar)
    for pairs in (RankedPairs(ranks), ListedPairs(ordered, similar, 40)):
        assert pairs.n_ordered == len(ordered)
        graph = pairs.select_within_margin(strengths, margin)
        assert_array_equal(
            [graph.wins, graph.losses],
            [(active_incidence > 0).sum(0), (active_incidence < 0).sum(0)],
        )
        assert_allclose(graph.laplacian(v), active_incidence.T @ active_incidence @ v, atol=1e-10)
        assert_allclose(
            pairs.similar.laplacian(v), similar_incidence.T @ similar_incidence @ v, atol=1e-10
        )
        if len(ordered):
            expected = np.mean(np.sign(compute_differences(strengths, ordered)) + 1) / 2
            assert compute_pair_accuracy(pairs, strengths) == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(40, 6), (25, 70)])
@pytest.mark.parametrize("C", [0.001, 0.05, 30])
@pytest.mark.parametrize("max_axes", [0, 1500])
def test_weights_minimize_ranking_objective(shape, C, max_axes, monkeypatch):
    monkeypatch.setattr(_newton, "_MAX_AXES", max_axes)
    rng = np.random.default_rng(0)
    y = np.arange(shape[0]) % 4
    X = 100 + rng.normal(size=shape) * rng.uniform(0.2, 3, shape[1]) + y[:, None] / 2
    orderings = np.array([[1, 2, 2, 3], [3, np.nan, 1, 2]])
    ranker = RelativeAttributeRanker(orderings, C=C).fit(X, y)
    for ranks, w in zip(orderings, ranker.coef_, strict=True):
        pairs = list_all_pairs(ranks[y])
        problem = (*(compute_differences(X, part) for part in pairs), C)
        best = minimize(compute_objective, 0 * w, problem, "BFGS", jac=True, tol=1e-10)
        assert compute_objective(w, *problem)[0] <= best.fun * (1 + 1e-8)
        assert_allclose(w, best.x, atol=2e-3 * np.abs(best.x).max())
        listed = RelativeAttributeRanker(pairs=pairs[0], similar_pairs=pairs[1], C=C)
        listed.fit(X, np.arange(len(X)))
        assert compute_objective(listed.coef_[0], *problem)[0] <= best.fun * (1 + 1e-8)


def test_ranker_matches_linear_svc_on_differences():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 8))
    pairs = rng.permutation(list_all_pairs(X[:, 0] + rng.normal(size=60))[0])[:300]
    signs = np.resize([1, -1], 300)
    svc = LinearSVC(C=0.05, fit_intercept=False, tol=1e-10)
    svc.fit(compute_differences(X, pairs) * signs[:, None], signs)
    ranker = RelativeAttributeRanker(pairs=pairs, C=0.05).fit(X, np.arange(60))
    assert_allclose(ranker.coef_, svc.coef_, atol=1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(5))
def test_solver_converges_when_ill_conditioned(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(50, 12))
    y = X @ rng.normal(size=12)
    X *= 10.0 ** rng.integers(-2, 5, 12)
    ranker = RelativeAttributeRanker(C=1e4).fit(X, y)
    problem = (compute_differences(X, list_all_pairs(y)[0]), np.empty((0, 12)), 1e4)
    w, scale = ranker.coef_[0], X.std(axis=0)
    refined = minimize(
        lambda v: compute_objective(v / scale, *problem)[0], w * scale, method="BFGS"
    )
    assert compute_objective(w, *problem)[0] <= refined.fun * (1 + 1e-6)


def test_solver_warns_at_max_iter():
    X = np.random.default_rng(0).normal(size=(30, 4))
    with pytest.warns(ConvergenceWarning, match="max_iter=1"):
        assert RelativeAttributeRanker(C=10, max_iter=1).fit(X, X[:, 0]).n_iter_ == 1


def test_ranker_scales_to_billions_of_implicit_pairs():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(70_000, 2))  # Over 2**31 pairs.
    y = X[:, 0] + rng.normal(size=len(X))
    # For a correlation of 2**-0.5, Kendall's tau is 1/2.
    assert RelativeAttributeRanker(tol=1e-2).fit(X, y).score(X, y) == pytest.approx(0.75, abs=0.005)
