"""The defaults of the learners, and the options of the single tree and jungle."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage
from sklearn.datasets import load_digits, load_wine, make_circles, make_moons

from skexpert import ConvolutionalDecisionTreeClassifier as Tree
from skexpert import ConvolutionalForestClassifier as Forest
from skexpert import TIConvolutionalJungle as Jungle
from skexpert import transformations as t


def compute_error(model, X, y):
    """Fit to the even rows, and return the error on the odd ones."""
    model.set_params(random_state=0, n_jobs=1).fit(X[::2], y[::2])
    return 1 - model.score(X[1::2], y[1::2])


@pytest.mark.parametrize(("model", "limit"), [(Tree(), 0.05), (Jungle(), 0.05), (Forest(12), 0.03)])
def test_defaults_classify_digits(model, limit):
    assert compute_error(model, *load_digits(return_X_y=True)) < limit


@pytest.mark.parametrize("model", [Tree(), Jungle(), Forest(4)])
def test_defaults_classify_features_of_different_units(model):
    X, y = load_wine(return_X_y=True)
    assert compute_error(model, X * np.logspace(-4, 4, X.shape[1]), y) < 0.08


def test_validation_selects_greedy_growth_for_nonlinear_boundary():
    X, y = make_circles(600, noise=0.1, factor=0.5, random_state=0)
    assert compute_error(Tree(), X, y) < 0.06
    assert compute_error(Tree(growth="classes"), X, y) > 0.3


def test_class_graph_learns_shared_variation_from_few_samples():
    rng = np.random.default_rng(0)
    patterns = ndimage.gaussian_filter(rng.normal(size=(12, 10, 10)), (0, 0.7, 0.7))
    y = np.repeat(np.arange(8), 10)
    # Four strong patterns vary in every class.
    X = patterns[y] + np.tensordot(3 * rng.normal(size=(80, 4)), patterns[8:], 1)
    X += 0.2 * rng.normal(size=X.shape)
    model = Jungle()
    assert compute_error(model, X, y) < 0.1
    assert len(model.kernels_) == 8 * 7 // 2
    assert compute_error(Jungle(growth="paper"), X, y) > 0.2
    with pytest.raises(ValueError, match="Raise max_depth"):
        Jungle(growth="classes", max_depth=2).fit(X, y)


def test_tangent_penalty_keeps_group_invariance():
    X, y = np.random.default_rng(0).normal(size=(120, 7, 7)), np.arange(120) // 2 % 2
    X[y == 1, 3] += 3
    model = Jungle(t.Rotations(4) * t.Shifts(1), penalty="tangent", validation_fraction=None)
    assert compute_error(model, X, y) < 0.1
    assert isinstance(model.transformations_, t.Rotations)
    assert_allclose(model.predict_proba(np.rot90(X, 1, (1, 2))), model.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize(
    ("params", "is_hard"),
    [
        ({"routing": "hard"}, True),
        ({"routing": "soft", "refine": 0}, False),
        ({"growth": "paper"}, True),
        ({"growth": "paper", "refine": 50}, False),
    ],
)
def test_routing_determines_whether_probabilities_are_piecewise_constant(params, is_hard):
    X, y = make_moons(600, noise=0.2, random_state=0)
    model = Jungle(validation_fraction=None, **params)
    assert compute_error(model, X, y) < 0.15
    value_count = len(np.unique(model.predict_proba(X), axis=0))
    assert (value_count <= len(model.model_["leaves"])) == is_hard
