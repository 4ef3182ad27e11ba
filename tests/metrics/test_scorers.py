import pickle

import numpy as np
import pytest
from scipy import ndimage
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from skexpert import metrics
from skexpert._core.validation import find_classes
from skexpert.datasets import make_sections
from skexpert.segmentation import Segmenter

SCORERS = {
    name: getattr(metrics, name)
    for name in metrics.__all__
    if name.endswith("_scorer") and not name.startswith("instance_")
}


class ThresholdSegmenter(Segmenter):
    def __init__(self, level=100, unlabeled=-1):
        self.level = level
        self.unlabeled = unlabeled

    def fit(self, X, y, sample_weight=None):
        _, labels = self._check_fit_images_and_labels(X, y)
        self.classes_ = find_classes(labels, self.unlabeled)
        self.decision_weights_ = np.ones(2)
        self.unlabeled_ = self.unlabeled
        return self

    def _compute_probabilities(self, image):
        smooth = ndimage.gaussian_filter(np.asarray(image, np.float32), 1)
        p = 1 / (1 + np.exp((smooth - self.level) / 20))
        return np.stack([1 - p, p], axis=-1)


@pytest.fixture(scope="module")
def data():
    volume, labels = make_sections(4, (64, 64), cell_size=20, random_state=0)
    return [[section[: 64 - i] for i, section in enumerate(stack)] for stack in (volume, labels)]


def test_scorers_equal_signed_metrics(data):
    X, y = data
    model = ThresholdSegmenter().fit(X, y)
    predicted = model.predict(X)
    grid = np.arange(1, 20) / 20
    best = metrics.best_threshold(metrics.f1_score, y, model.predict_proba(X), grid)
    expected = {
        "best_f1_scorer": best.score,
        "dice_scorer": metrics.f1_score(y, predicted),
        "f1_scorer": metrics.f1_score(y, predicted),
        "iou_scorer": metrics.iou_score(y, predicted),
        "macro_f1_scorer": metrics.f1_score(y, predicted, average="macro"),
        "neg_pixel_error_scorer": -metrics.pixel_error(y, predicted),
        "neg_split_merge_error_scorer": -metrics.split_merge_error(y, predicted),
        "neg_warping_error_scorer": -metrics.warping_error(y, predicted),
        "v_info_scorer": metrics.v_info(y, predicted),
        "v_rand_scorer": metrics.v_rand(y, predicted),
    }
    scorers = pickle.loads(pickle.dumps(SCORERS))
    assert {name: scorer(model, X, y) for name, scorer in scorers.items()} == expected
    assert model.score(X, y) == expected["macro_f1_scorer"]
    assert metrics.Scorer(metrics.f1_score, threshold=best.threshold)(model, X, y) == best.score


def test_scorers_work_in_and_through_search(data):
    X, y = data
    scribbles = [np.where(np.arange(64) < 48, labels + 1, 0) for labels in y]
    pipeline = make_pipeline(FunctionTransformer(), ThresholdSegmenter(unlabeled=0))
    grid = {"thresholdsegmenter__level": [-100, 110]}
    search = GridSearchCV(
        pipeline, grid, scoring=SCORERS, refit="f1_scorer", cv=2, error_score="raise"
    ).fit(X, scribbles)
    for name in SCORERS:
        assert search.cv_results_[f"rank_test_{name}"].tolist() == [2, 1], name
    predicted = [labels[:, :48] - 1 for labels in search.predict(X)]
    expected = metrics.f1_score([labels[:, :48] for labels in y], predicted)
    for wrapped in (search, FrozenEstimator(search.best_estimator_), make_pipeline(search)):
        assert metrics.final_segmenter(wrapped) is search.best_estimator_[-1]
        assert metrics.f1_scorer(wrapped, X, scribbles) == expected


def test_weighted_search_warns_of_unweighted_scores(data):
    scoring = {"f1": metrics.f1_scorer}
    search = GridSearchCV(
        ThresholdSegmenter(), {"level": [0, 110]}, scoring=scoring, refit="f1", cv=2
    )
    with pytest.warns(UserWarning, match="does not support sample_weight"):
        search.fit(*data, sample_weight=np.ones(4))
    assert search.best_params_ == {"level": 110}


def test_scorer_rejects_other_encoding(data):
    X, y = data
    model = ThresholdSegmenter().fit(X, y)
    for other in ([255 * labels for labels in y], [labels + 1 for labels in y]):
        with pytest.raises(ValueError, match=r"classes_ are \[0, 1\]"):
            model.score(X, other)
    from_scribbles = ThresholdSegmenter(unlabeled=0).fit(X, [labels + 1 for labels in y])
    with pytest.raises(ValueError, match="0 means unlabeled"):
        from_scribbles.score(X, y)


def test_scorer_gives_zero_to_class_missing_from_training(data):
    X, y = data
    model = ThresholdSegmenter().fit(X, y)
    extended = [np.where(np.arange(64) < 60, labels, 2) for labels in y]
    per_class = metrics.f1_score(extended, model.predict(X), average=None)
    assert per_class[2] == 0
    assert model.score(X, extended) == pytest.approx(per_class.mean())


def test_scorer_rejects_unfitted_model_and_unknown_option(data):
    with pytest.raises(NotFittedError):
        ThresholdSegmenter().score(*data)
    with pytest.raises(TypeError, match="avrage"):
        metrics.Scorer(metrics.f1_score, avrage="macro")


@pytest.mark.parametrize("object_count", [2, 3, 12])
@pytest.mark.parametrize("name", SCORERS)
def test_scorers_reject_object_ids(name, object_count):
    mask = np.zeros((12, 8 * object_count), int)
    mask[4:8, np.arange(8 * object_count) % 8 > 3] = 1
    X = [200.0 * (1 - mask)]
    model = ThresholdSegmenter().fit(X, [mask])
    with pytest.raises(ValueError, match=r"object ids.*labels > 0"):
        SCORERS[name](model, X, [ndimage.label(mask)[0]])
