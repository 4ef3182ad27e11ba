import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits, load_wine
from sklearn.frozen import FrozenEstimator
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skexpert import RelativeAttributeRanker as Ranker
from skexpert import RelativeZeroShotClassifier as ZeroShot
from skexpert import load, save
from skexpert.attributes._kernel_ridge import ClassKernelRidge, select_kernel_samples
from skexpert.attributes._statements import Statement, derive_statements, estimate_strength_interval

RANKS = {"size": {"a": 0, "b": 0, "c": 2, "d": 2}, "fur": {"a": 0, "b": 2, "c": 0, "d": 2}}
CENTERS = {"a": (0, 0), "b": (0, 2), "c": (2, 0), "d": (2, 2), "amid": (1, 2), "beyond": (4, 0)}
STATEMENTS = [
    ("amid", "more", "size", "b"),
    ("amid", "less", "size", "d"),
    ("amid", "as", "fur", "b"),
    ("beyond", "more", "size", "c"),
    ("beyond", "as", 1, "a"),
]


def make_samples(classes, seed=0):
    y = np.repeat(list(classes), 20)
    noise = np.random.default_rng(seed).normal(0, 0.12, (len(y), 4))
    return np.pad([CENTERS[label] for label in y], ((0, 0), (0, 2))) + noise, y


X, Y = make_samples("abcd")


def test_unseen_classes_are_recognized_and_saved(tmp_path):
    frame = pd.DataFrame(RANKS).T
    model = ZeroShot(Ranker(frame), pd.DataFrame(STATEMENTS)).fit(X, Y)
    assert model.classes_.tolist() == sorted(CENTERS)
    assert model.unseen_classes_.tolist() == ["amid", "beyond"]
    test = make_samples(CENTERS, seed=1)
    assert model.score(*test) > 0.97
    save(model, tmp_path / "model.skx")
    loaded = load(tmp_path / "model.skx")
    assert_array_equal(loaded.predict_proba(test[0]), model.predict_proba(test[0]))
    assert_allclose(loaded.fit(X, Y).means_, model.means_)


def test_probabilities_without_statements_match_gaussian_likelihoods():
    model = ZeroShot(Ranker(RANKS)).fit(X, Y)
    offsets = model.ranker_.transform(X)[:, None] - model.means_
    distances = np.einsum("nka,kab,nkb->nk", offsets, np.linalg.inv(model.covariances_), offsets)
    densities = np.exp(-distances / 2) / np.sqrt(np.linalg.det(model.covariances_))
    expected = densities / densities.sum(axis=1, keepdims=True)
    assert_allclose(model.predict_proba(X), expected, atol=1e-12)


def test_unseen_prior_scales_posterior_odds():
    def compute_log_odds(prior):
        model = ZeroShot(Ranker(RANKS), STATEMENTS[:3], unseen_prior=prior).fit(X, Y)
        log_probabilities = model.predict_log_proba(X)
        return log_probabilities[:, 1] - log_probabilities[:, 0]

    even_odds = compute_log_odds(0.5)
    assert_allclose(compute_log_odds(0.8), even_odds + np.log(4))
    assert_allclose(compute_log_odds("auto"), even_odds + np.log(3 / 4))


def test_unseen_digits_are_recalled_among_all_classes():
    images, digits = load_digits(return_X_y=True)
    quadrants = images.reshape(-1, 2, 4, 2, 4).sum(axis=(2, 4)).reshape(-1, 4)
    ranks = pd.DataFrame(quadrants).groupby(digits).mean().rank().to_numpy().T
    is_training = np.random.default_rng(0).random(len(digits)) < 0.15
    results = []
    for unseen in (0, 4, 8):
        seen = np.delete(np.arange(10), unseen)
        statements = [
            (unseen, relation, attribute, seen[reference])
            for relation, attribute, reference, _ in derive_statements(
                ranks[:, seen], ranks[:, unseen], set(range(4))
            )
        ]
        rows = is_training & (digits != unseen)
        model = ZeroShot(Ranker(ranks[:, seen], C=0.001), statements, n_jobs=1)
        predicted = model.fit(images[rows], digits[rows]).predict(images[~is_training])
        is_correct = predicted == digits[~is_training]
        results.append([is_correct.mean(), is_correct[digits[~is_training] == unseen].mean()])
    accuracy, unseen_recall = np.mean(results, axis=0)
    # The Gaussians alone reach 0.68 and 0.20.
    assert accuracy > 0.85
    assert unseen_recall > 0.75


def test_kernel_ridge_without_class_matches_refitting():
    codes = np.unique(Y, return_inverse=True)[1]
    regression = ClassKernelRidge(X, codes)
    outputs = regression.predict_without_class(1)
    reference = KernelRidge(alpha=0.1, kernel="rbf", gamma=regression.bandwidth**-2)
    for index in (0, 25, 70):
        rows = (codes != 1) & (np.arange(len(X)) != index)
        expected = reference.fit(X[rows], np.eye(4)[codes[rows]]).predict(X[[index]])
        assert_allclose(outputs[index], expected[0], atol=1e-9)


def test_kernel_samples_are_bounded_and_keep_rare_classes():
    codes = np.repeat([0, 1, 2, 3], [5000, 300, 3, 1])
    assert np.bincount(codes[select_kernel_samples(codes)]).tolist() == [128, 128, 3, 1]


def test_derived_statements_name_nearest_classes():
    ranks = np.array([[0, 1, 5, 4], [1, 2, 3, np.nan], [0, 1, 2, 3], [0, 1, 2, 3]])
    statements = derive_statements(ranks, np.array([2, 2, np.nan, 9]), {0, 1, 2})
    assert [s[:3] for s in statements] == [("more", 0, 1), ("less", 0, 3), ("as", 1, 1)]


@pytest.mark.filterwarnings("error")
def test_class_holdout_accepts_partial_orderings_and_single_samples():
    orderings = {**RANKS, "horns": {"a": 0, "b": 0, "c": 1}}
    rows = slice(None, 61)
    frame = pd.DataFrame(X[rows] + 1e6, columns=list("wxyz"))
    model = ZeroShot(Ranker(orderings), STATEMENTS).fit(frame, Y[rows])
    assert model.score(frame, Y[rows]) > 0.9


def test_unstated_attribute_keeps_prior():
    model = ZeroShot(Ranker(RANKS), STATEMENTS[:2]).fit(X, Y)
    assert model.means_[1, 1] == pytest.approx(0, abs=0.02)
    assert model.predict([[1, 0, 0, 0], [1, 2, 0, 0]]).tolist() == ["amid", "amid"]


@pytest.mark.parametrize(
    ("relations", "expected"),
    [
        ([("more", 0), ("more", 1), ("less", 3)], (6, 6)),
        ([("more", 3)], (13.5, 9)),
        ([("less", 3), ("less", 0)], (-4.5, 9)),
        ([("as", 2), ("more", 0)], (3, 4.5)),
        ([("more", 4), ("less", 3)], (7, 4)),
    ],
)
def test_strength_interval_uses_tightest_bounds(relations, expected):
    statements = [Statement(relation, 0, reference, "") for relation, reference in relations]
    ranks, means = np.array([1, 2, 2, 3, np.nan]), np.array([0.0, 2, 4, 9, 5])
    assert estimate_strength_interval(statements, ranks, means) == pytest.approx(expected)


def test_unseen_class_is_predicted_with_correlated_attributes():
    y = np.repeat([0, 2, 4, 6], 30)
    line = np.random.default_rng(0).normal(y, 0.3)[:, None]
    ranker = Ranker([[0, 1, 2, 3], [0, 1, 1, 2]])
    # One feature makes the attributes proportional, but the statements' midpoints are not.
    statements = [(5, "more", 0, 4), (5, "less", 0, 6), (5, "more", 1, 4), (5, "less", 1, 6)]
    assert ZeroShot(ranker, statements).fit(line, y).predict([[4], [5], [6]]).tolist() == [4, 5, 6]


def test_label_order_defines_default_attribute():
    grades = pd.Categorical(["low", "high"] * 3, ["low", "medium", "high"], ordered=True)
    statements = [("medium", "more", 0, "low"), ("medium", "less", 0, "high")]
    model = ZeroShot(statements=statements).fit([[0], [10], [1], [11], [2], [12]], grades)
    assert model.predict([[1], [6], [11]]).tolist() == ["low", "medium", "high"]


def test_numeric_attribute_name_takes_precedence_over_index():
    numbered = {1: RANKS["size"], 2: RANKS["fur"]}
    by_number = ZeroShot(Ranker(numbered), [("beyond", "more", 1, "c")]).fit(X, Y)
    by_name = ZeroShot(Ranker(RANKS), [("beyond", "more", "size", "c")]).fit(X, Y)
    assert_array_equal(by_number.means_, by_name.means_)


def test_frozen_ranker_supplies_pairwise_attributes():
    others = np.random.default_rng(0).uniform(0, 2, (40, 4))
    pairs = {name: np.argwhere(others[:, None, i] > others[:, i]) for i, name in enumerate(RANKS)}
    with pytest.raises(ValueError, match="FrozenEstimator"):
        ZeroShot(Ranker(pairs=pairs), STATEMENTS).fit(X, Y)
    frozen = FrozenEstimator(Ranker(pairs=pairs).fit(others, np.arange(40)))
    assert ZeroShot(frozen, STATEMENTS).fit(X, Y).score(*make_samples(CENTERS, seed=1)) > 0.95


def test_classifier_works_without_statements():
    wine, kinds = load_wine(return_X_y=True)
    scores = cross_val_score(make_pipeline(StandardScaler(), ZeroShot()), wine, kinds, cv=3)
    assert scores.mean() > 0.95
    assert ZeroShot().fit([[0], [5], [9]], list("bac")).predict([[1], [8]]).tolist() == ["b", "c"]


@pytest.mark.filterwarnings("error")
def test_grid_search_accepts_unseen_classes_in_test_folds():
    samples, y = make_samples(CENTERS)
    even, known = np.arange(len(y)) % 2 == 0, np.isin(y, Y)
    cv = [(np.flatnonzero(half & known), np.flatnonzero(~half)) for half in (even, ~even)]
    search = GridSearchCV(
        ZeroShot(Ranker(RANKS), STATEMENTS), {"ranker__C": [0.01, 1]}, cv=cv, refit=False
    )
    assert search.fit(pd.DataFrame(samples, columns=list("wxyz")), y).best_score_ > 0.95


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        (["e is more size than a"], "must be .new class"),
        ([("e", "bigger", "size", "a")], "'more', 'less' or 'as'"),
        ([("e", "more", "color", "a")], "'color' is unknown. The attributes are 'size', 'fur'"),
        ([("e", "more", 2, "a")], "2 is unknown"),
        ([("e", "more", "size", "A")], "'A' is unknown. The classes in y are 'a', 'b'"),
        ([("b", "more", "size", "a")], "y has samples of 'b'"),
        ([(7, "more", "size", "a")], "7 must be text"),
        ([("e", "more", "size", "a"), ("e", "less", "size", "a")], "contradict each other.$"),
        ([("e", "more", "size", "a"), ("e", "as", "size", "a")], "contradict each other.$"),
        ([("e", "less", "size", "a"), ("e", "more", "size", "c")], "than c.*than a.*given how"),
        ([("e", "more", "size", "a"), ("e", "less", "size", "b")], "contradict"),
        ([("e", "as", "size", "a"), ("e", "as", "size", "c")], "contradict"),
        ([("e", "as", "size", "c"), ("e", "less", "size", "d")], "contradict"),
        ([("f", "less", "fur", "a")], '"f is less fur than a" contradicts orderings'),
    ],
)
def test_fit_rejects_invalid_statements(statements, message):
    model = ZeroShot(Ranker({**RANKS, "fur": {**RANKS["fur"], "f": 1}}), statements)
    with pytest.raises(ValueError, match=message):
        model.fit(X, Y)
    assert not hasattr(model, "ranker_")


def test_fit_warns_about_identical_unseen_classes():
    with pytest.warns(UserWarning, match="do not distinguish 'e' from 'f'"):
        ZeroShot(Ranker(RANKS), [("e", "more", 0, "c"), ("f", "more", 0, "d")]).fit(X, Y)
