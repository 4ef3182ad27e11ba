from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GridSearchCV, KFold, LeaveOneGroupOut, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skexpert import RelativeAttributeRanker as Ranker
from skexpert import load, save

TABLE = pd.DataFrame(
    [[2, 1, 3, 4], [1, 3, 2, 2]], ["open", "natural"], ["street", "forest", "field", "coast"]
)
RNG = np.random.default_rng(0)
Y = np.repeat(TABLE.columns.to_numpy(str), 12)
X = np.hstack([TABLE[Y].T, np.zeros((48, 3))]) + RNG.normal(0, 0.05, (48, 5))
IDS = np.array([f"{i}.jpg" for i in RNG.permutation(48)])
ROWS = RNG.permutation(np.argwhere(X[:, None, 0] > X[:, 0]))[:500]


def test_orderings_forms_give_same_model():
    expected = Ranker(TABLE.sort_index(axis=1).to_numpy()).fit(X, Y)
    assert expected.score(X, Y) == 1
    forms = [
        Ranker(TABLE),
        Ranker(TABLE.astype("Int64")),
        Ranker(TABLE.to_dict("index")),
        Ranker(TABLE.T.to_dict("list"), classes=TABLE.columns),
        Ranker(TABLE.to_numpy(), classes=TABLE.columns, attribute_names=TABLE.index),
    ]
    for ranker in forms:
        strengths = ranker.set_output(transform="pandas").fit_transform(X, Y)
        assert list(strengths) == ["open", "natural"]
        assert_allclose(strengths, expected.transform(X))
    for one in (TABLE.loc["open"], TABLE.loc["open"].to_dict()):
        assert_allclose(Ranker(one).fit(X, Y).coef_, expected.coef_[:1])


def test_numbered_classes_are_matched_by_label():
    ranker = Ranker({"size": {2: 1, 1: 2, 0: 3}}).fit([[0], [1], [2]], [0, 1, 2])
    assert ranker.coef_[0, 0] < 0


def test_label_order_defines_default_attribute():
    order = ["forest", "street", "field", "coast"]
    ranks = TABLE.loc["open", Y].to_numpy()
    expected = Ranker().fit(X, ranks)
    assert expected.score(X, ranks + 0.5) == 1
    for ranker in (
        Ranker(classes=order).fit(X, Y),
        Ranker().fit(X, pd.Series(pd.Categorical(Y, order, ordered=True))),
    ):
        assert_allclose(ranker.coef_, expected.coef_)
        assert ranker.score(X, Y) == 1


@pytest.mark.filterwarnings("ignore:A column-vector")
def test_single_column_categorical_keeps_order():
    y = pd.DataFrame({"grade": pd.Categorical(["low", "high"], ["low", "high"], ordered=True)})
    assert Ranker().fit([[0], [1]], y).coef_[0, 0] > 0


@pytest.mark.parametrize("params", [{"orderings": TABLE}, {"classes": [*TABLE.loc["open"].index]}])
def test_integer_cv_stratifies_sorted_classes(params):
    pipeline = make_pipeline(StandardScaler(), Ranker(**params))
    grid = {"relativeattributeranker__C": [1e-6, 1]}
    search = GridSearchCV(pipeline, grid, cv=4, error_score="raise").fit(X, Y)
    assert search.best_score_ > 0.8


def test_ranker_ignores_units_threads_and_layout():
    expected = Ranker(TABLE, n_jobs=1).fit_transform(X, Y)
    assert_allclose(expected.mean(axis=0), 0, atol=1e-12)
    assert_allclose(Ranker(TABLE).fit_transform(1e6 * X - 1e8, Y), expected, atol=1e-6)
    assert_array_equal(Ranker(TABLE, n_jobs=3).fit_transform(np.asfortranarray(X), Y), expected)


def test_constant_features_get_zero_weights():
    assert not Ranker(TABLE).fit(np.full((48, 2), 0.1), Y).coef_.any()


def test_fold_may_lack_named_class():
    cv = list(LeaveOneGroupOut().split(X, groups=np.isin(Y, ["street", "forest"])))
    with pytest.warns(UserWarning, match="ordered in 'natural': its strength is 0"):
        ranker = Ranker(TABLE).fit(X[cv[1][0]], Y[cv[1][0]])
    assert_array_equal(ranker.pair_accuracies(X[cv[1][1]], Y[cv[1][1]]), [1, 0.5])
    assert_array_equal(ranker.pair_accuracies(X[24:], Y[24:]), [1, np.nan])
    assert ranker.score(X[24:], Y[24:]) == 1
    assert ranker.describe(X[:1]) == ["less open than field"]


@pytest.mark.parametrize("ids", [IDS, RNG.permutation(48)], ids=["names", "numbers"])
def test_cross_validation_uses_only_pairs_within_fold(ids):
    cv = KFold(3, shuffle=True, random_state=0)
    noisy = X + np.random.default_rng(1).normal(size=X.shape)
    ranker = Ranker(pairs=ids[ROWS], similar_pairs=ids[ROWS[:40, ::-1]])
    results = cross_validate(ranker, noisy, ids, cv=cv, return_estimator=True)
    for i, (train, test) in enumerate(cv.split(X)):
        is_in_fold = np.isin(ROWS, train).all(axis=1)
        reference = Ranker(pairs=ROWS[is_in_fold], similar_pairs=ROWS[:40][is_in_fold[:40]])
        assert_allclose(results["estimator"][i].coef_, reference.fit(noisy[train], train).coef_)
        assert results["estimator"][i].n_pairs_ == is_in_fold.sum()
        stronger, weaker = reference.transform(noisy)[ROWS[np.isin(ROWS, test).all(axis=1)].T, 0]
        assert results["test_score"][i] == pytest.approx(np.mean(stronger > weaker))


def test_random_pairs_cross_validate_at_chance():
    rng = np.random.default_rng(0)
    noise, pairs = rng.normal(size=(150, 300)), np.argwhere(np.tri(150, k=-1))
    ranker, ids = Ranker(pairs=pairs, C=1), rng.permutation(150)
    results = cross_validate(ranker, noise, ids, cv=2, return_train_score=True)
    assert results["train_score"].min() > 0.99
    assert results["test_score"].mean() == pytest.approx(0.5, abs=0.1)


def test_grid_search_survives_save_and_load(tmp_path):
    pairs = {"open": pd.DataFrame(IDS[ROWS]), "closed": [tuple(p) for p in IDS[ROWS[:, ::-1]]]}
    pipeline = make_pipeline(StandardScaler(), Ranker(pairs=pairs))
    grid = {"relativeattributeranker__C": [1e-6, 1]}
    cv = KFold(3, shuffle=True, random_state=0)
    search = GridSearchCV(pipeline, grid, cv=cv, error_score="raise").fit(X, IDS)
    assert search.best_index_ == 1
    assert search.best_score_ > 0.9
    save(search, tmp_path / "search.skx")
    assert load(tmp_path / "search.skx").score(X, IDS) == search.score(X, IDS)


def test_pairs_forms_give_same_model_and_accuracy():
    expected = Ranker(pairs=IDS[ROWS]).fit(X, IDS)
    for pairs in (IDS[ROWS].tolist(), [IDS[ROWS]], IDS[ROWS][None], pd.DataFrame(IDS[ROWS])):
        assert_array_equal(Ranker(pairs=pairs).fit(X, IDS).coef_, expected.coef_)
    reverse = expected.pair_accuracies(X, IDS, IDS[ROWS[:, ::-1]])
    assert_allclose(reverse, 1 - expected.score(X, IDS))
    assert Ranker(TABLE).fit(X, Y).pair_accuracies(X, IDS, {"open": IDS[ROWS]})[0] > 0.85


@pytest.mark.parametrize("ids", [[1, 2, "a", "b"], pd.Series([1, 2, "a", Path("b")])])
@pytest.mark.parametrize("form", [list, np.array, lambda pairs: pd.Series(pairs, [7, 8, 9, 10])])
def test_identifiers_may_mix_numbers_and_text(ids, form):
    pairs = form([(2, 1), ("a", 2), ("b", "a"), ("c", 1)])
    ranker = Ranker(pairs=pairs).fit([[0], [1], [2], [3]], ids)
    assert ranker.n_pairs_ == 3
    assert ranker.score([[0], [1], [3], [2]], ids) == pytest.approx(2 / 3)


def test_describe_names_nearest_classes():
    ranker = Ranker(TABLE).fit(X, Y)
    street, coast = ranker.describe([[2, 1, 0, 0, 0], [4, 3, 0, 0, 0]])
    assert street.startswith("more open than forest, less open than field, less natural than ")
    assert coast.startswith("more open than field, more natural than ")
    assert ranker.compare(X[:1])[0][0] == ("more", "open", "forest")


def test_describe_selects_references_beyond_gap():
    line, names = np.arange(81.0)[:, None], [f"im{i}" for i in range(81)]
    ranker = Ranker(pairs={"tall": list(zip(names[1:], names, strict=False))}).fit(line, names)
    assert ranker.describe([[40.5], [-3.5]]) == [
        "more tall than im30, less tall than im51",
        "less tall than im7",
    ]
    assert ranker.describe([[5]], [[30], [4]]) == ["less tall than reference 0"]
    assert ranker.describe([[5]], [[9], [4]], ["a", "b"]) == ["as tall as b"]
    with pytest.raises(ValueError, match="1 names for 2 references"):
        ranker.describe([[5]], [[9], [4]], ["a"])


@pytest.mark.parametrize(
    ("params", "y", "message"),
    [
        ({"orderings": [[1, 2, 3]]}, Y, r"shape \(1, 3\).*4 classes in y.*classes="),
        ({"orderings": TABLE.T}, Y, "y holds 'coast'.*with a rank are 'open', 'natural'"),
        ({"orderings": TABLE.reset_index()}, Y, "index_col=0"),
        ({"orderings": TABLE, "classes": list("abcd")}, Y, "leave classes=None"),
        ({"orderings": TABLE, "attribute_names": ["a", "b"]}, Y, "leave attribute_names=None"),
        ({"attribute_names": ["a", "b"]}, np.arange(48), "2 names for 1 attribute"),
        ({"classes": ["a", "a"]}, Y, "repeat 'a'"),
        ({"classes": {"a", "b"}}, Y, "is a set"),
        ({"orderings": {"open": {"coast": "high"}}}, Y, "Replace text ratings by numbers"),
        ({"orderings": [[1, 1, 1, 1]]}, Y, "no ordered pair"),
        ({"orderings": TABLE, "pairs": ROWS}, Y, "not both"),
        ({"pairs": ROWS}, np.arange(48) % 4, "identifier of its own, but it repeats 0, 1"),
        ({"pairs": ROWS}, IDS, "not to row indices"),
        ({"pairs": {}}, IDS, "No pair"),
        ({"pairs": ROWS.T}, IDS, r"shape \(2, 500\)"),
        ({"pairs": [("a", "a")]}, IDS, "ranks 'a' above itself"),
        ({"pairs": [("a", "b"), ("a", None)]}, IDS, "missing identifier in row 1"),
        ({"similar_pairs": ROWS}, IDS, "no direction"),
        ({"pairs": {"a": ROWS}, "similar_pairs": {"b": ROWS}}, IDS, "similar_pairs names 'b'"),
        ({"pairs": [ROWS, ROWS], "similar_pairs": ROWS}, IDS, "covers 1 of the 2"),
    ],
)
def test_fit_rejects_invalid_judgments(params, y, message):
    ranker = Ranker(**params)
    with pytest.raises(ValueError, match=message):
        ranker.fit(X, y)
    assert not hasattr(ranker, "n_features_in_")


@pytest.mark.parametrize(
    "labels", [np.arange(4), np.array(["2", "9", "10", "11"]), np.arange(4) / 3]
)
@pytest.mark.parametrize("cv", [4, 5])
def test_folds_of_sorted_labels_are_scored(labels, cv):
    features = np.random.default_rng(0).normal(np.arange(4).repeat(10), 0.1, (2, 40)).T
    results = cross_validate(Ranker(), features, labels.repeat(10), cv=cv, error_score="raise")
    assert_array_equal(results["test_score"], 1)


def test_score_compares_single_class_with_class_means():
    ranker = Ranker(TABLE).fit(X, Y)
    noisy = X[:12] + np.random.default_rng(0).normal(0, 1.5, (12, 5))
    actual_signs = np.sign(ranker.transform(noisy)[:, None] - ranker.class_strengths_)
    expected_signs = np.sign(TABLE["street"].to_numpy() - TABLE[ranker.classes_].to_numpy().T)
    expected = np.mean(
        [(actual_signs == expected_signs)[:, expected_signs[:, a] != 0, a].mean() for a in (0, 1)]
    )
    assert 0.5 < expected < 1
    assert ranker.score(noisy, Y[:12]) == pytest.approx(expected)


def test_score_requires_known_classes_and_ordered_pair():
    with pytest.raises(ValueError, match="GroupKFold or fewer folds"):
        Ranker(pairs=IDS[ROWS]).fit(X, IDS).score(X[:1], IDS[:1])
    ranker = Ranker(TABLE).fit(X, Y)
    with pytest.raises(ValueError, match="y holds 'desert'"):
        ranker.score(X[:2], ["coast", "desert"])
