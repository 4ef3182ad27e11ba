import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

import skexpert
from skexpert import ConstellationClassifier, plot
from skexpert._core.runtime.threads import get_thread_count, map_in_threads
from skexpert.datasets import make_objects

NAMES = np.array(["background", "ant", "cat"])


def make_small_classifier(**params):
    return ConstellationClassifier(**{"n_parts": 3, "n_init": 1, "random_state": 0, **params})


@pytest.fixture(scope="module")
def model():
    return make_small_classifier(n_parts=6, n_init=2).fit(*make_objects(60, random_state=0))


@pytest.fixture(scope="module")
def unseen():
    return make_objects(30, return_boxes=True, random_state=1)


@pytest.fixture(scope="module")
def small():
    return make_objects(6, (48, 48), random_state=0)


def test_objects_are_recognised_and_located(model, unseen):
    X, y, boxes = unseen
    scores = model.decision_function(X)
    assert roc_auc_score(y, scores) > 0.98
    assert np.mean((scores > 0) == y) >= 0.9
    assert_array_equal(model.predict(X[:6]), scores[:6] > 0)
    assert_allclose(model.predict_proba(X[:6])[:, 1], 1 / (1 + np.exp(-model.slope_ * scores[:6])))
    overlaps = []
    for match, box, score in zip(model.locate(X[1::2]), boxes[1::2], scores[1::2], strict=True):
        assert match.label == 1
        assert match.score == pytest.approx(score)
        overlap_shape = np.minimum(match.box[2:], box[2:]) - np.maximum(match.box[:2], box[:2])
        areas = [np.prod(b[2:] - b[:2]) for b in (match.box, box)]
        overlaps.append(overlap_shape.clip(0).prod() / (sum(areas) - overlap_shape.clip(0).prod()))
    assert np.mean(np.array(overlaps) > 0.5) >= 0.85


@pytest.mark.parametrize("scale", [1, 1.7, 5])
def test_locate_ignores_translation_and_scale(model, unseen, scale):
    X = unseen[0][:6]
    moved = [cv2.resize(np.pad(x, ((9, 0), (30, 5)), "edge"), None, fx=scale, fy=scale) for x in X]
    before, after = model.locate(X), model.locate(moved)
    assert roc_auc_score(unseen[1][:6], [match.score for match in after]) == 1
    old, new = (np.concatenate([match.parts for match in run[1::2]]) for run in (before, after))
    assert np.median(np.hypot(*(new[:, :2] / scale - [9, 30] - old[:, :2]).T) / old[:, 2]) < 0.5
    assert np.median(new[:, 2] / old[:, 2]) == pytest.approx(scale, rel=0.15)


def test_large_images_are_downsampled_in_tiles(model, unseen, monkeypatch):
    image = cv2.resize(unseen[0][1], None, fx=9, fy=9)
    (expected,) = model.locate([image])
    monkeypatch.setattr("skexpert.features._salient._MAX_UNTILED_PIXELS", 0)
    (match,) = model.locate([image])
    assert match.score > 0
    assert match.score != expected.score
    assert_allclose(match.box, expected.box, atol=9 * 5)


def test_locate_imputes_occluded_parts(model, unseen):
    X = unseen[0][1:12:2]
    image, uncropped = max(zip(X, model.locate(X), strict=True), key=lambda pair: pair[1].score)
    part = uncropped.parts[:, 1].argmax()
    (match,) = model.locate([image[:, : int(uncropped.parts[part, 1])]])
    assert not match.visible[part]
    assert match.visible.sum() >= 2
    assert match.score < uncropped.score
    assert np.hypot(*(match.parts - uncropped.parts)[part, :2]) < 1.5 * uncropped.parts[part, 2]
    assert match.box[3] == int(uncropped.parts[part, 1]) - 1


def test_images_with_few_regions_or_none_get_finite_scores(model):
    spot = np.hypot(*np.mgrid[-8:9, -8:9]) < 3.5
    X = [np.zeros((60, 60)), np.ones((1, 1)), np.eye(3, 500), spot]
    scores = model.decision_function(X)
    floor = np.log(model.constellations_[1]["occlusion"][0]) + model.log_prior_odds_[1]
    assert_allclose(scores[:3], floor)
    assert floor <= scores[3] < 0
    match = model.locate(X)[0]
    assert not match.visible.any()
    assert np.isnan(match.parts).all()
    assert np.isnan(match.box).all()


def test_multiclass_model_predicts_after_save_and_load(tmp_path):
    X, y = make_objects(78, n_classes=2, random_state=0)
    fitted = make_small_classifier(n_parts=6).fit(X[:60], NAMES[y[:60]])
    skexpert.save(fitted, tmp_path / "model.skx")
    model, X, y = skexpert.load(tmp_path / "model.skx"), X[60:], NAMES[y[60:]]
    assert [c is None for c in model.constellations_] == [False, True, False]
    scores = model.decision_function(X)
    assert_array_equal(scores[:3], fitted.decision_function(X[:3]))
    assert (scores[:, 1] == 0).all()
    assert np.mean(model.classes_[scores.argmax(axis=1)] == y) > 0.8
    assert [match.label for match in model.locate(X[[1, 5]])] == ["ant", "cat"]
    assert model.locate(X[1:2], "cat")[0].score == scores[1, 2]
    with pytest.raises(ValueError, match=r"'background' is not among .*\['ant', 'cat'\]"):
        model.locate(X, "background")


def test_classifier_works_without_background():
    X, y = make_objects(60, n_classes=2, random_state=0)
    X, y = X[y > 0], y[y > 0]
    model = make_small_classifier(n_parts=5).fit(X[:28], y[:28])
    assert None not in model.constellations_
    assert np.mean((model.decision_function(X[28:]) > 0) == (y[28:] == 2)) > 0.9


@pytest.mark.parametrize(
    ("labels", "background", "is_object"),
    [
        ([False, True], "auto", [False, True]),
        ([-1, 1], "auto", [False, True]),
        (["ant", "background"], "auto", [True, False]),
        (["ant", "other"], "other", [True, False]),
        ([0, 1], None, [True, True]),
    ],
)
def test_background_parameter_selects_class(small, labels, background, is_object):
    model = make_small_classifier(background=background, max_iter=1).fit(
        small[0], np.array(labels)[small[1]]
    )
    assert [c is not None for c in model.constellations_] == is_object
    assert model.predict(small[0][:1]).dtype == np.array(labels).dtype


def test_training_images_may_lack_regions(small):
    flat = np.zeros((30, 30))
    for X, y in (([flat, small[0][1]], [0, 1]), ([*small[0], *[flat] * 5], [*small[1], *[1] * 5])):
        assert np.isfinite(make_small_classifier().fit(X, y).decision_function(X)).all()
    with pytest.raises(ValueError, match="class 1 have no salient regions"):
        make_small_classifier().fit([small[0][1], flat], [0, 1])
    with pytest.raises(ValueError, match="background='none' is not among"):
        make_small_classifier(background="none").fit(*small)


def test_cross_validation_takes_scikit_learn_scorers(small):
    X = [x[: 48 - i] for i, x in enumerate(small[0])]
    scores = cross_val_score(
        make_small_classifier(), X, small[1], cv=2, scoring="roc_auc", error_score="raise"
    )
    assert np.isfinite(scores).all()


def test_all_cores_are_used_by_default(small, monkeypatch):
    counts = set()

    def record_thread_count(function, items, n_threads):
        counts.add(n_threads)
        return map_in_threads(function, items, n_threads)

    monkeypatch.setattr("skexpert._core.runtime.progress.map_in_threads", record_thread_count)
    model = make_small_classifier(max_iter=1).fit(*small)
    model.predict(small[0])
    model.locate(small[0])
    assert counts == {get_thread_count(None)}


def test_plot_shows_the_model_and_its_matches(model, unseen):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    X = [unseen[0][1], np.zeros((20, 20))]
    plot.constellation(make_pipeline(model), X, figure=figure)
    shape, close_ups, matched, empty = figure.axes
    match = model.locate(X)[0]
    assert len(shape.patches) == 6 + 5
    assert len(close_ups.images) == match.visible.sum()
    assert_allclose([patch.center[::-1] for patch in matched.patches[:6]], match.parts[:, :2])
    assert matched.get_title() == f"{match.score:+.1f}"
    assert not empty.patches
    with pytest.raises(TypeError, match="ConstellationClassifier"):
        plot.constellation("model", X)
