"""The order of ratings that are text or categoricals."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from skexpert import RelativeAttributeRanker, RelativeZeroShotClassifier

LEVELS = ["low", "medium", "high"]
CODES = np.arange(30) % 3
X = CODES[:, np.newaxis] + np.random.default_rng(0).normal(0, 0.1, (30, 2))
TEXT = np.array(LEVELS)[CODES]


def assert_ranks_like_codes(ranker, y):
    ranker.fit(X, y)
    assert_allclose(ranker.coef_, RelativeAttributeRanker().fit(X, CODES).coef_)
    assert (ranker.coef_ > 0).all()
    assert ranker.score(X, y) == 1


@pytest.mark.parametrize("orderings", [None, [[1, 2, 3]], {"grade": [3, 2, 1]}])
@pytest.mark.parametrize("convert", [np.array, list, pd.Series, pd.Categorical])
def test_ranker_rejects_text_without_order(convert, orderings):
    with pytest.raises(ValueError, match=r"text.*'medium'.*classes=\["):
        RelativeAttributeRanker(orderings).fit(X, convert(TEXT))


def test_ranker_rejects_partly_numeric_text():
    with pytest.raises(ValueError, match="order is unknown"):
        RelativeAttributeRanker().fit(X, np.array(["1", "2", "3+"])[CODES])


def test_score_rejects_text_after_fit_on_numbers():
    with pytest.raises(ValueError, match="order is unknown"):
        RelativeAttributeRanker().fit(X, CODES).score(X, TEXT)


@pytest.mark.parametrize("orderings", [None, [[1, 2, 3]]])
@pytest.mark.parametrize("labels", [["2", "9", "10"], ["-1", "-0.5", "1e1"], [2, "9", 10.5]])
def test_numeric_text_ranks_as_numbers(labels, orderings):
    y = pd.Series(labels, dtype=object)[CODES]
    assert_ranks_like_codes(RelativeAttributeRanker(orderings), y)


def test_equal_numbers_in_text_have_equal_ranks():
    ranker = RelativeAttributeRanker().fit([[0], [1], [2]], ["1", "1.0", "10"])
    assert ranker.orderings_.tolist() == [[0, 0, 1]]
    assert ranker.n_pairs_ == 2


@pytest.mark.parametrize("orderings", [None, [[1, 2, 3]]])
@pytest.mark.parametrize("categories", [LEVELS, ["none", *LEVELS], [3, 2, 1]])
def test_ordered_categorical_labels_keep_order(categories, orderings):
    y = pd.Categorical(np.array(categories[-3:])[CODES], categories, ordered=True)
    assert_ranks_like_codes(RelativeAttributeRanker(orderings), y)


@pytest.mark.parametrize("categories", [LEVELS, [3, 2, 1]])
def test_ordered_categorical_ranks_keep_order(categories):
    dtype = pd.CategoricalDtype(categories, ordered=True)
    ranks = pd.Series(categories, dtype=dtype)
    table = pd.DataFrame([categories]).astype(dtype)
    for orderings in (ranks, {"grade": ranks}, {"grade": ranks.array}, [ranks.array], table):
        assert_ranks_like_codes(RelativeAttributeRanker(orderings), CODES)


def test_zero_shot_requires_order_only_with_statements():
    assert RelativeZeroShotClassifier().fit(X, TEXT).score(X, TEXT) == 1
    model = RelativeZeroShotClassifier(statements=[("extreme", "more", 0, "high")])
    with pytest.raises(ValueError, match="order is unknown"):
        model.fit(X, TEXT)
    model.set_params(statements=[("20", "more", 0, "10")])
    model.fit(X, np.array(["2", "9", "10"])[CODES])
    assert model.predict([[0, 0], [2, 2], [3, 3]]).tolist() == ["2", "10", "20"]
