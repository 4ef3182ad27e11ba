import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_wine
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from skexpert import RelativeAttributeRanker as Ranker
from skexpert.attributes._newton import project_onto_principal_axes
from skexpert.attributes._regularization import compute_leave_one_out_residuals


@pytest.mark.parametrize("n_features", [3, 30])
def test_leave_one_out_residuals_match_refitting(n_features):
    rng = np.random.default_rng(0)
    X, y, penalties = rng.normal(size=(12, n_features)), rng.normal(size=12), np.array([1e-3, 5])
    expected = [y - cross_val_predict(Ridge(p), X, y, cv=LeaveOneOut()) for p in penalties]
    samples = project_onto_principal_axes(X - X.mean(axis=0))[0]
    assert_allclose(compute_leave_one_out_residuals(samples, y, penalties).T, expected, rtol=1e-6)


def test_auto_weight_increases_for_clean_ratings():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 50))
    y = X @ rng.normal(size=50)
    assert Ranker().fit(X[:100], y[:100]).score(X[100:], y[100:]) > 0.93


def test_auto_weight_is_minimal_for_noise():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(100, 50)), rng.normal(size=100)
    assert_allclose(Ranker().fit(X, y).C_, 0.25 * 100 / 4950 / X.var(axis=0).sum())


def test_ranker_uses_low_variance_features():
    X, y = load_wine(return_X_y=True)
    rng = np.random.default_rng(0)
    pairs = rng.permutation(np.argwhere(y[::2, None] > y[::2]))[:500]
    assert Ranker().fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.95
    assert Ranker([[np.nan, 1, 2]]).fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.95
    strengths = Ranker(pairs=pairs).fit(X[::2], np.arange(89)).transform(X[1::2])
    assert (strengths > strengths.T)[y[1::2, None] > y[1::2]].mean() > 0.95
