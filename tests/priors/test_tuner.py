import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_array_equal
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.cluster import DBSCAN, KMeans
from sklearn.datasets import make_blobs
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge, SGDClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import skexpert
from skexpert import Prior, PriorFeedbackTuner
from skexpert.priors import (
    TuningError,
    enable_memoization,
    foreground_fraction,
    get_or_compute,
    object_count,
)

X = np.zeros((2, 1))
BLOBS, TRUTH = make_blobs(300, centers=[(0, 0), (9, 0), (0, 9), (9, 9)], random_state=0)


class ParameterHolder(BaseEstimator):
    def __init__(self, a=0.0, b=0.0, n=0):
        self.a, self.b, self.n = a, b, n

    def fit(self, X, y=None):
        self.fitted_ = True
        return self


def fit_tuner(function, bounds, target, parameter="a", tuner=None, **options):
    prior = Prior(
        parameter, bounds, lambda e, X: function(getattr(e, parameter)), target, **options
    )
    return PriorFeedbackTuner(ParameterHolder(), [prior], **(tuner or {})).fit(X)


@pytest.mark.parametrize("method", ["brent", "bisect"])
@pytest.mark.parametrize("scale", ["linear", "log"])
@pytest.mark.parametrize("power", [-3, -0.5, 1, 2])
def test_tuner_finds_root_of_monotonic_statistic(method, scale, power):
    for root in np.random.default_rng(0).uniform(0.5, 50, 5):
        options = {"scale": scale, "rtol": 1e-3, "tuner": {"method": method}}
        tuner = fit_tuner(lambda a: a**power, (0.5, 50), root**power, **options)
        assert tuner.best_params_["a"] == pytest.approx(root, rel=2.1e-3)
        assert tuner.best_estimator_.a == tuner.best_params_["a"]
        assert tuner.best_statistics_["a"] == tuner.best_params_["a"] ** power
        assert [direction for *_, direction in tuner.crossings_["a"]] == [np.sign(power)]


def test_brent_needs_fewer_evaluations_without_repeats():
    evaluated_values = {
        method: fit_tuner(np.exp, (0, 9), 100, rtol=1e-4, tuner={"method": method}).history_[
            "param_a"
        ]
        for method in ("brent", "bisect")
    }
    assert (
        len(set(evaluated_values["brent"]))
        == len(evaluated_values["brent"])
        <= 12
        < len(evaluated_values["bisect"])
    )


@pytest.mark.parametrize("root", [1, 2, 337, 999, 1000])
def test_integer_parameters_get_integers(root):
    tuner = fit_tuner(lambda n: n**3, (1, 1000), root**3, "n", rtol=0)
    assert tuner.best_params_ == {"n": root}
    assert type(tuner.best_params_["n"]) is int


@pytest.mark.parametrize(
    ("estimator", "parameter", "bounds", "scale"),
    [
        (DBSCAN(), "eps", (1, 5), "linear"),
        (DBSCAN(eps=1), "eps", (1, 10), "log"),
        (DBSCAN(), "min_samples", (1, 50), "integer"),
        (make_pipeline(DBSCAN()), "dbscan__min_samples", (1, 50), "integer"),
        (ParameterHolder(), "a", (0, 50), "linear"),
    ],
)
def test_automatic_scale_follows_parameter_type(estimator, parameter, bounds, scale):
    prior = Prior(parameter, bounds, lambda e, X: e.get_params()[parameter], 3)
    assert PriorFeedbackTuner(estimator, prior).fit(X).priors_[0].scale == scale


def compute_sine(a):
    return 2 + np.sin(a)


def test_several_crossings_raise_unless_one_is_chosen():
    with pytest.raises(
        TuningError, match=r"ambiguous: it meets its target 3 times(.|\n)*10: 1.456"
    ):
        fit_tuner(compute_sine, (1, 10), 2, scale="linear")
    for crossing, root in {"first": 1, "rising": 2, "last": 3}.items():
        tuner = fit_tuner(compute_sine, (1, 10), 2, scale="linear", crossing=crossing, rtol=1e-3)
        assert tuner.best_params_["a"] == pytest.approx(root * np.pi, abs=0.01)
        assert [direction for *_, direction in tuner.crossings_["a"]] == [-1, 1, -1]
    with pytest.raises(TuningError, match="2 times"):
        fit_tuner(compute_sine, (1, 10), 2, scale="linear", crossing="falling")


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda a: a + 10, {}, "stays above its target, between 10 and 16"),
        (lambda a: -a, {}, "stays below"),
        (lambda a: np.nan, {}, "undefined at every value"),
        (lambda a: 2.5, {}, "the same at every value"),
        (lambda a: a if abs(a - 2.5) > 0.3 else np.nan, {}, "undefined at 2"),
        (np.floor, {}, "jumps over its target, from 2 at 2.99.* to 3 at 3"),
        (lambda a: a, {"crossing": "falling"}, "nowhere falling"),
        (np.exp, {"rtol": 1e-9, "tuner": {"max_steps": 2}}, "not converge in max_steps=2"),
    ],
)
def test_failures_report_the_values_seen(function, options, message):
    with pytest.raises(TuningError, match=message) as caught:
        fit_tuner(function, (0, 6), 2.5, **options)
    assert f"6: {function(6.0):.4g}" in str(caught.value)
    assert_array_equal(np.sort(caught.value.history["param_a"]), caught.value.curve[0])
    assert len(skexpert.plot.tuning(caught.value, figure=Figure()).axes) == 1


def test_tuner_finds_crossing_next_to_undefined_values():
    tuner = fit_tuner(lambda a: a if a < 2.6 else np.nan, (0, 6), 2.4)
    assert tuner.best_params_["a"] == pytest.approx(2.4, rel=0.02)


def test_tuner_selects_center_of_plateau():
    assert fit_tuner(lambda a: np.digitize(a, [1.5, 4.5]), (0, 6), 1).best_params_ == {"a": 3}


def test_failed_fit_discards_earlier_result():
    tuner = PriorFeedbackTuner(KMeans(), Prior("n_clusters", (1, 6), object_count, 4)).fit(BLOBS)
    with pytest.raises(TuningError):
        tuner.set_params(priors=Prior("n_clusters", (1, 6), object_count, 9)).fit(BLOBS)
    with pytest.raises(NotFittedError):
        tuner.predict(BLOBS)


def test_priors_that_interact_strongly_are_met_together():
    # Coordinate descent diverges here: each statistic depends more on the other's parameter.
    priors = [
        Prior("a", (-9.0, 9.0), lambda e, X: e.a + 2 * e.b, 4.9, rtol=1e-4),
        Prior("b", (-9.0, 9.0), lambda e, X: 3 * e.a + e.b, 5.7, rtol=1e-3),
    ]
    tuner = PriorFeedbackTuner(ParameterHolder(), priors).fit(X)
    assert tuner.best_params_ == pytest.approx({"a": 1.3, "b": 1.8}, abs=0.01)
    assert list(pd.DataFrame(tuner.history_)) == [
        "param_a",
        "statistic_a",
        "param_b",
        "statistic_b",
    ]
    axes = skexpert.plot.tuning(tuner, figure=Figure()).axes
    assert [ax.get_xlabel() for ax in axes] == ["a", "b"]
    assert_array_equal(axes[1].lines[0].get_xydata().T, tuner.curves_["b"])
    priors[0] = Prior("a", (-9.0, 9.0), priors[0].statistic, 99)
    with pytest.raises(TuningError, match="an earlier prior fails: Cannot tune a"):
        PriorFeedbackTuner(ParameterHolder(), priors).fit(X)


def test_dbscan_finds_the_blobs_and_survives_saving(tmp_path):
    prior = Prior("dbscan__eps", (0.01, 10), object_count, 4, crossing="last")
    tuner = PriorFeedbackTuner(make_pipeline(StandardScaler(), DBSCAN()), [prior])
    labels = tuner.fit_predict(BLOBS)
    assert len(set(zip(labels[labels >= 0], TRUTH[labels >= 0], strict=True))) == 4
    assert np.mean(labels >= 0) > 0.9
    assert not hasattr(tuner, "predict")
    skexpert.save(tuner, tmp_path / "tuner.skx")
    loaded = skexpert.load(tmp_path / "tuner.skx")
    assert loaded.priors == [prior]
    assert loaded.crossings_ == tuner.crossings_
    assert_array_equal(loaded.labels_, labels)


def test_save_rejects_anonymous_statistic(tmp_path):
    with pytest.raises(TypeError, match=r"priors\[0\].statistic"):
        skexpert.save(fit_tuner(np.exp, (0, 9), 100), tmp_path / "tuner.skx")


def test_earlier_steps_run_once_and_the_statistic_sees_the_whole_pipeline():
    calls = []

    class CountingTransformer(TransformerMixin, BaseEstimator):
        def fit(self, X, y=None, note=None):
            calls.append(note)
            self.fitted_ = True
            return self

        def transform(self, X):
            calls.append("transform")
            return X + 1

    def count_clusters(pipeline, data):
        assert data is BLOBS
        assert pipeline["first"].fitted_
        return len(set(pipeline.predict(data)))

    steps = [
        ("first", CountingTransformer()),
        ("none", "passthrough"),
        ("second", CountingTransformer()),
        ("k", KMeans()),
    ]
    tuner = PriorFeedbackTuner(Pipeline(steps), Prior("k__n_clusters", (1, 9), count_clusters, 6))
    tuner.fit(BLOBS, first__note="fit")
    assert calls == ["fit", "transform", None, "transform"]
    assert [type(step) for _, step in tuner.best_estimator_.steps] == [type(s) for _, s in steps]
    assert not hasattr(steps[0][1], "fitted_")


def test_estimator_supplies_bounds_and_memoizes():
    computed = []

    class Detector(ParameterHolder):
        def compute_maximum(self, X):
            return get_or_compute(X[0], "top", self.b, lambda: computed.append(1) or X[0].max())

        def _tuning_bounds(self, parameter, X):
            return (1, self.compute_maximum(X), "log") if parameter == "a" else None

    data = np.arange(9.0).reshape(1, 3, 3)
    prior = Prior("a", None, lambda e, X: e.compute_maximum(X) / e.a, 3)
    tuner = PriorFeedbackTuner(Detector(), prior).fit(data)
    assert (tuner.priors_[0].bounds, tuner.priors_[0].scale, computed) == ((1, 8), "log", [1])
    assert tuner.compute_maximum(data + 1) == 9
    assert len(computed) == 2
    with pytest.raises(ValueError, match="has no default range for 'b'"):
        PriorFeedbackTuner(Detector(), Prior("b", None, object_count, 3)).fit(data)


def test_memoization_depends_on_data_and_key():
    data = np.zeros((2, 3))
    with enable_memoization():
        cases = [(data[0], 1), (data[0], 1), (data[1], 1), (data[0], 2), (data[0, :2], 2)]
        results = [
            get_or_compute(owner, "work", key, lambda i=i: i)
            for i, (owner, key) in enumerate(cases)
        ]
    assert results == [0, 0, 2, 3, 4]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (((2, 1), object_count, 1), {}, "the lower first"),
        (((0, np.inf), object_count, 1), {}, "finite"),
        (((0, 1), object_count, 1), {"scale": "log"}, "positive bounds"),
        (((0, 1.5), object_count, 1), {"scale": "integer"}, "integer bounds"),
        (((0, 1), "count", 1), {}, "'statistic'"),
        (((0, 1), object_count, np.nan), {}, "'target'"),
    ],
)
def test_prior_rejects_invalid_arguments(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        Prior("a", *arguments, **options)


def test_tuner_rejects_invalid_priors():
    prior = Prior("eps", (0.1, 1), foreground_fraction, 0.5)
    for estimator, priors, message in [
        (make_pipeline(DBSCAN()), [prior], "Choose from: dbscan__eps"),
        (DBSCAN(), [prior, prior], "several priors for 'eps'"),
        (DBSCAN(), [], "one or more Prior"),
    ]:
        with pytest.raises(ValueError, match=message):
            PriorFeedbackTuner(estimator, priors).fit(BLOBS)
    with pytest.raises(TypeError, match="must return one number"):
        fit_tuner(lambda a: None, (0, 1), 1)


def get_alpha(estimator, X):
    return estimator.alpha


@parametrize_with_checks(
    [
        PriorFeedbackTuner(estimator, Prior("alpha", (0.01, 1), get_alpha, 0.01), n_scan=2)
        for estimator in (Ridge(), SGDClassifier("log_loss", random_state=0))
    ]
)
def test_tuner_passes_scikit_learn_checks(estimator, check):
    check(estimator)
