import numpy as np
import pytest
from joblib import parallel_config
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import BaseEstimator
from sklearn.model_selection import KFold, ShuffleSplit
from sklearn.pipeline import make_pipeline
from support.example_estimators import Blur, NearestMean

from skexpert import Image
from skexpert.model_selection import cross_val_predict


def make_data(shapes):
    rng = np.random.default_rng(0)
    y = [rng.choice([10, 30], shape) for shape in shapes]
    return [rng.normal(labels, 3) for labels in y], y


@pytest.mark.parametrize("method", ["predict", "predict_proba"])
def test_mixed_sizes_match_manual_fold_loop(method):
    X, y = make_data([(6 + i, 9 - i) for i in range(5)])
    model, cv = make_pipeline(Blur(), NearestMean()), KFold(3, shuffle=True, random_state=0)
    results = cross_val_predict(model, X, y, cv=cv, method=method)
    assert not hasattr(model[-1], "classes_")
    for train, test in cv.split(X):
        model.fit([X[i] for i in train], [y[i] for i in train])
        for i in test:
            assert type(results[i]) is np.ndarray
            expected = np.asarray(getattr(model, method)([X[i]])[0])
            assert_array_equal(results[i], expected, strict=True)


def test_class_absent_from_fold_gets_zero_probability():
    X, y = make_data([(6, 7)] * 3)
    y[0][:2], y[1][0] = 20, -1
    results = cross_val_predict(NearestMean(), X, y, cv=3, method="predict_proba")
    assert [(r.shape, r.dtype) for r in results] == [((6, 7, 3), np.float32)] * 3
    assert not results[0][..., 1].any()
    assert results[1][..., 1].any()
    expected = NearestMean().fit(X[1:], y[1:]).predict_proba(X[:1])[0]
    assert_array_equal(results[0][..., [0, 2]], expected)


def test_results_match_input_container():
    X, y = make_data([(6, 7)] * 2)
    stacked = cross_val_predict(NearestMean(), np.stack(X), np.stack(y), cv=2)
    assert stacked.shape == (2, 6, 7)
    images = [Image(x, (2, 3), "nm") for x in X]
    for result in cross_val_predict(NearestMean(), images, y, cv=2, method="predict_proba"):
        assert (result.spacing, result.unit, result.channel_axis) == ((2, 3), "nm", -1)


class SummingEstimator(BaseEstimator):
    """Predicts the sum of what it was fitted on."""

    def fit(self, X, y, extra=(), offset=0):
        self.classes_ = np.arange(2)
        self.total_ = sum(x[0, 0] for x in X) + sum(extra) + offset
        return self

    def predict(self, X):
        return [np.full(x.shape, self.total_) for x in X]


POWERS_OF_TWO = [np.full((2, 2), 2**i) for i in range(4)]


def test_integer_cv_keeps_groups_together():
    results = cross_val_predict(
        SummingEstimator(), POWERS_OF_TWO, POWERS_OF_TWO, cv=2, groups=list("abab")
    )
    assert [r[0, 0] for r in results] == [0b1010, 0b0101, 0b1010, 0b0101]


def test_fit_params_are_split_with_samples():
    params = {"extra": [100, 200, 400, 800], "offset": 10_000}
    results = cross_val_predict(
        SummingEstimator(), POWERS_OF_TWO, POWERS_OF_TWO, cv=2, params=params
    )
    assert [r[0, 0] for r in results] == [11_212, 11_212, 10_303, 10_303]


def test_parallel_folds_match_sequential_folds():
    X, y = make_data([(6, 7)] * 4)
    with parallel_config("threading"):
        parallel = cross_val_predict(NearestMean(), X, y, cv=4, method="predict_proba", n_jobs=2)
    assert_allclose(parallel, cross_val_predict(NearestMean(), X, y, cv=4, method="predict_proba"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cv": None}, "split_stack"),
        ({"cv": ShuffleSplit(2)}, "exactly once"),
        ({"cv": [([0, 1], [0, 1]), ([0], [2, 3])]}, "trains on a sample that it tests"),
        ({"method": "transform"}, "method must be"),
        ({"X": POWERS_OF_TWO[0]}, r"pass \[image\]"),
        ({"y": POWERS_OF_TWO[:3]}, "y holds 3"),
    ],
)
def test_cross_val_predict_rejects_invalid_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        cross_val_predict(
            SummingEstimator(), **{"X": POWERS_OF_TWO, "y": POWERS_OF_TWO, "cv": 2} | changes
        )


@pytest.mark.parametrize("index", [1, 3], ids=["in predict", "in fit"])
def test_errors_identify_sample_by_index_in_complete_data(index):
    X, y = make_data([(6, 7)] * 4)
    X[index][0, 0] = np.nan
    with pytest.raises(ValueError, match=rf"X\[{index}\] contains NaN") as error_info:
        cross_val_predict(NearestMean(), X, y, cv=[([2, 3], [1, 0]), ([0, 1], [2, 3])])
    assert error_info.value.sample_index == index
