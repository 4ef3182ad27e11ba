import time

import joblib
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from support.logging_segmenter import FitLoggingSegmenter

from skexpert import GraphCutSegmenter, Image, PixelClassifier, PixelFeatures
from skexpert.segmentation import graph_cut


def make_noisy_squares(n, values=(0, 1), shape=(24, 28), seed=0):
    rng = np.random.default_rng(seed)
    index = np.zeros((n, *shape), int)
    for k in range(1, len(values)):
        index[..., 4:12, 12 * k - 9 : 12 * k] = k
    return index + rng.normal(0, 0.45, index.shape), np.array(values)[index]


def make_pixel_classifier(**options):
    return PixelClassifier(LinearDiscriminantAnalysis(), random_state=0, **options)


@pytest.mark.parametrize("values", [(7, 3), (0, 200, 9)])
def test_segmenter_equals_inner_predict_at_zero_smoothness_and_improves_above(values):
    X, y = make_noisy_squares(3, values)
    # The gain from smoothing depends on the inner decision weights, and so on the normalization.
    model = GraphCutSegmenter(make_pixel_classifier(normalize="robust"), smoothness=0).fit(X, y)
    assert_array_equal(model.decision_weights_, model.estimator_.decision_weights_)
    assert_array_equal(model.predict(X), model.estimator_.predict(X))
    assert_array_equal(model.predict_proba(X), model.estimator_.predict_proba(X))
    assert model.set_params(smoothness=1.5).score(X, y) > model.estimator_.score(X, y) + 0.1


def test_segmenter_uses_decision_weights():
    X, y = make_noisy_squares(2)
    inner = make_pixel_classifier().fit(X, y)
    inner.decision_weights_ = np.array([1, 9], np.float32)
    model = GraphCutSegmenter(FrozenEstimator(inner), smoothness=1e-9).fit(X, y)
    assert_array_equal(model.predict(X), inner.predict(X))
    assert (model.predict(X) != inner.predict_proba(X).argmax(axis=-1)).any()


@pytest.mark.parametrize(("pos_label", "factors"), [(None, [1, 1, 5]), (3, [1, 5, 1])])
def test_pos_weight_favors_one_class(pos_label, factors):
    X, y = make_noisy_squares(1, (0, 3, 8))
    model = GraphCutSegmenter(
        make_pixel_classifier(), smoothness=0, pos_label=pos_label, pos_weight=5
    )
    scores = model.fit(X, y).predict_proba(X) * model.estimator_.decision_weights_ * factors
    assert_array_equal(model.predict(X), model.classes_[scores.argmax(axis=-1)])


def test_segmenter_accepts_scribbles_through_pipeline():
    X, y = make_noisy_squares(2, (1, 2))
    y[:, ::2] = 0
    model = GraphCutSegmenter(make_pipeline(PixelFeatures(), make_pixel_classifier(unlabeled=0)))
    model.fit(X, y)
    assert (model.unlabeled_, model.classes_.tolist()) == (0, [1, 2])
    assert model.score(X, y) > 0.9


def test_segmenter_uses_source_image_of_features():
    X, y = make_noisy_squares(2)
    options = {"smoothness": 2, "flux": 1, "continuation": 1}
    features = [
        Image(np.stack([x, x**3], -1), channel_axis=-1, normalized=True, source=edges[..., None])
        for x, edges in zip(X, X[::-1].astype(np.float32), strict=True)
    ]
    model = GraphCutSegmenter(make_pixel_classifier(), **options).fit(features, y)
    proba, labels = model.predict_proba(features)[0].data, model.predict(features)[0].data
    options["class_weights"] = model.decision_weights_
    assert_array_equal(labels, graph_cut(proba, X[1], **options))
    assert (labels != graph_cut(proba, features[0], **options)).any()


def test_segmenter_uses_inner_spacing():
    X, y = make_noisy_squares(1, shape=(4, 24, 28))
    inner = GraphCutSegmenter(make_pixel_classifier(spacing=(9, 1, 1))).fit(X, y).predict(X)
    outer = GraphCutSegmenter(make_pixel_classifier(), spacing=(9, 1, 1)).fit(X, y).predict(X)
    assert_array_equal(inner, outer)
    assert (inner != GraphCutSegmenter(make_pixel_classifier()).fit(X, y).predict(X)).any()


def test_pos_label_selects_thin_class():
    X, y = make_noisy_squares(2)
    model = GraphCutSegmenter(make_pixel_classifier(), smoothness=0.2, continuation=3)
    expected = model.fit(X, y).predict(X)
    assert np.mean(1 - model.fit(X, 1 - y).predict(X) != expected) > 0.01
    assert np.mean(1 - model.set_params(pos_label=0).fit(X, 1 - y).predict(X) != expected) < 0.002


@pytest.fixture
def indexed_samples(tmp_path):
    X, y = make_noisy_squares(4)
    X[:, 0, 0] = range(4)
    (tmp_path / "log").mkdir()
    return X, y, str(tmp_path / "log"), lambda: [f.read_text() for f in tmp_path.glob("log/*")]


def test_parallel_search_fits_once_per_fold_without_leakage(tmp_path, indexed_samples):
    X, y, log_directory, read_fit_log = indexed_samples

    def scoring(model, X, y):
        seen, held_out = set(model.estimator_.seen_), {int(x[0, 0]) for x in X}
        return {"f1": model.score(X, y), "leaked": len(seen & held_out), "seen": len(seen)}

    # Each fold is repeated, so the two workers request it at about the same time.
    search = GridSearchCV(
        GraphCutSegmenter(FitLoggingSegmenter(log_directory), memory=tmp_path / "cache"),
        {"smoothness": [0, 0.1, 2]},
        cv=[fold for fold in KFold(2).split(X) for _ in range(2)],
        scoring=scoring,
        refit="f1",
        n_jobs=2,
        error_score="raise",
    )
    with joblib.parallel_config(max_nbytes=100):
        search.fit(X, y)
    assert sorted(read_fit_log()) == ["[0, 1, 2, 3]", "[0, 1]", "[2, 3]"]
    assert search.cv_results_["mean_test_leaked"].tolist() == [0, 0, 0]
    assert search.cv_results_["mean_test_seen"].tolist() == [2, 2, 2]
    assert search.best_params_ == {"smoothness": 2}


def test_concurrent_workers_share_one_fit(tmp_path, indexed_samples):
    X, y, log_directory, read_fit_log = indexed_samples

    def fit(worker):
        (tmp_path / f"ready{worker}").touch()
        deadline = time.monotonic() + 60
        while not (tmp_path / f"ready{1 - worker}").exists() and time.monotonic() < deadline:
            time.sleep(0.001)
        model = GraphCutSegmenter(
            FitLoggingSegmenter(log_directory), smoothness=worker, memory=tmp_path / "cache"
        )
        return model.fit(X, y).estimator_.seen_

    assert joblib.Parallel(2)(joblib.delayed(fit)(i) for i in range(2)) == [[0, 1, 2, 3]] * 2
    assert len(read_fit_log()) == 1


def test_cache_misses_on_other_data_or_parameters(tmp_path, indexed_samples, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    X, y, log_directory, read_fit_log = indexed_samples
    model = GraphCutSegmenter(
        FitLoggingSegmenter(log_directory), memory=joblib.Memory(tmp_path, verbose=0)
    )
    model.fit(X, y).set_params(flux=1).fit(list(X), y)
    assert len(read_fit_log()) == 1
    model.fit(X, 1 - y).fit(X + 0.01, y).set_params(estimator__gain=2).fit(X, y)
    model.set_params(spacing=(1, 2)).fit(X, y)
    assert len(read_fit_log()) == 5


def test_segmenter_rejects_invalid_parameters():
    X, y = make_noisy_squares(1, (0, 1, 2))
    with pytest.raises(TypeError, match="wrap it in a PixelClassifier"):
        GraphCutSegmenter(LinearDiscriminantAnalysis()).fit(X, y)
    with pytest.raises(ValueError, match="need two classes, but there are 3"):
        GraphCutSegmenter(make_pixel_classifier(), flux=1).fit(X, y)
    with pytest.raises(ValueError, match="pos_label=5 is not one of the classes"):
        GraphCutSegmenter(make_pixel_classifier(), pos_label=5).fit(X, y)
