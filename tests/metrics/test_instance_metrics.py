import dask.array as da
import numpy as np
import pytest
from scipy import ndimage
from scipy.optimize import linear_sum_assignment
from scipy.stats import entropy
from skimage.metrics import adapted_rand_error, variation_of_information
from skimage.segmentation import find_boundaries
from sklearn.base import BaseEstimator
from sklearn.model_selection import GridSearchCV

from skexpert import metrics
from skexpert._core import object_ids
from skexpert.datasets import make_nuclei
from skexpert.metrics import _matching
from skexpert.objects import label_objects


def make_tessellation(shape, cell_count, seed):
    """Return Voronoi cells with ids from 1, without background."""
    seeds = np.zeros(shape, int)
    indices = np.random.default_rng(seed).choice(seeds.size, cell_count, replace=False)
    seeds.flat[indices] = np.arange(1, cell_count + 1)
    return seeds[tuple(ndimage.distance_transform_edt(seeds == 0, return_indices=True)[1])]


def match_densely(truth, prediction, threshold):
    """Return the IoU of the matches and the numbers of objects, by a dense assignment."""
    true, predicted = (
        (labels.ravel() == np.setdiff1d(labels, 0)[:, None]).astype(float)
        for labels in (truth, prediction)
    )
    intersections = true @ predicted.T
    iou = intersections / (true.sum(1)[:, None] + predicted.sum(1) - intersections)
    matched = iou[linear_sum_assignment((iou > threshold) * (1000 + iou), maximize=True)]
    return matched[matched > threshold], len(true), len(predicted)


@pytest.mark.parametrize("threshold", [0, 0.1, 0.3, 0.5])
def test_scores_equal_dense_assignment_pooled_over_samples(threshold, monkeypatch):
    monkeypatch.setattr(_matching, "_BATCH_EDGE_COUNT", 4)
    truths = [make_tessellation((30, 40), 40, 0) - 1, make_tessellation((20, 20), 6, 1)]
    predictions = [make_tessellation((30, 40), 50, 2) - 1, np.roll(truths[1], 2, 0)]
    results = [match_densely(*pair, threshold) for pair in zip(truths, predictions, strict=True)]
    match_count = sum(len(iou) for iou, _, _ in results)
    object_count = sum(true + predicted for _, true, predicted in results)
    assert match_count > 0
    options = {"iou_threshold": threshold}
    accuracy = metrics.instance_accuracy_score(truths, predictions, **options)
    assert accuracy == match_count / (object_count - match_count)
    f1_score = metrics.instance_f1_score(truths, predictions, **options)
    assert f1_score == 2 * match_count / object_count
    matches = metrics.match_objects(truths[0], predictions[0], **options)
    assert matches.iou.sum() == pytest.approx(results[0][0].sum(), abs=1e-3)


def test_threshold_is_exclusive_and_may_be_a_sequence():
    truth, prediction = [[1, 1, 2, 2]], [[5, 0, 4, 4]]
    scores = metrics.instance_accuracy_score(truth, prediction, iou_threshold=[0.49, 0.5])
    assert scores.tolist() == [1, 1 / 3]


def test_samples_without_objects_are_scored():
    empty, one = np.zeros((3, 3), int), np.eye(3, dtype=int)
    pairs = [(empty, empty), (empty, one), (one, empty), ([one, empty], [one, one])]
    assert [metrics.instance_accuracy_score(*pair) for pair in pairs] == [1, 0, 0, 0.5]


def test_unlabeled_pixels_are_ignored():
    truth = [[1, 1, -1, -1, -1, -1, -1, 0, 0, 0, -1, 2]]
    prediction = [[3, 3, 3, 3, 3, 4, 5, 0, 6, 6, 6, 0]]
    matches = metrics.match_objects(truth, prediction)
    assert [field.tolist() for field in matches] == [[1], [3], [1.0], [2], [6]]


def test_lazy_volumes_with_huge_ids_score_as_in_memory():
    truth = make_tessellation((10, 20, 20), 12, 0)
    prediction = np.roll(truth, 2, 1)
    expected = metrics.compute_scores([truth], [prediction], instances=True)
    assert 0 < expected["instance_accuracy"] < 1
    lazy = [[da.from_array(a.astype(np.uint64) + 2**63, 10)] for a in (truth, prediction)]
    assert metrics.compute_scores(*lazy, instances=True) == expected


def test_compute_scores_counts_objects():
    truth, prediction = [[1, 1, 1, 0, 2, 0, 3, 0]], [[0, 9, 9, 0, 0, 0, 0, 4]]
    scores = metrics.compute_scores(truth, prediction, instances=True)
    assert list(scores.values())[:8] == [3, 2, 1, 2, 1, 1 / 4, 2 / 5, pytest.approx(0.4 / 4)]
    assert scores["v_rand"] == metrics.v_rand(truth, prediction)


@pytest.mark.parametrize("shape", [(60, 60), (12, 20, 20)])
def test_cell_scores_of_ids_equal_scikit_image(shape):
    truth, prediction = make_tessellation(shape, 6, 0) - 1, make_tessellation(shape, 9, 1)
    # scikit-image leaves out each pixel's pair with itself, which the challenge counts.
    error, precision, _ = adapted_rand_error(truth, prediction)
    true_sizes = np.bincount(truth.ravel())[1:]
    pixel_count = true_sizes.sum()
    shared_pairs = precision * (np.sum(true_sizes**2) - pixel_count)
    expected = 2 * (shared_pairs + pixel_count) / (2 * shared_pairs / (1 - error) + 2 * pixel_count)
    assert metrics.v_rand([truth], [prediction]) == pytest.approx(expected)

    split, merge = variation_of_information(truth[truth > 0], prediction[truth > 0])
    information = entropy(true_sizes, base=2) - merge
    expected = 2 * information / (2 * information + split + merge)
    assert metrics.v_info([truth], [prediction]) == pytest.approx(expected)


@pytest.mark.parametrize("metric", [metrics.v_rand, metrics.v_info])
def test_cell_scores_of_ids_equal_those_of_membranes(metric):
    membranes = [find_boundaries(make_tessellation((30, 30), 9, seed)) for seed in (0, 1)]
    ids = [ndimage.label(~mask)[0] for mask in membranes]
    assert metric(*ids) == pytest.approx(metric(*membranes, thin=False))
    with pytest.raises(ValueError, match="y_true is a binary mask"):
        metric(membranes[0], ids[1])
    assert metric([[1, 1, 2, 2]], [[2, 2, 1, 1]], instances=True) == 1


class ThresholdObjects(BaseEstimator):
    _predicts_instances = True

    def __init__(self, split=False):
        self.split = split

    def fit(self, X, y):
        return self

    def predict(self, X):
        return [label_objects(image > 60, split=self.split) for image in X]


def test_scorers_select_better_instance_segmenter():
    X, y, _ = zip(
        *(make_nuclei((64, 64), density=0.5, random_state=s) for s in (0, 1)), strict=True
    )
    scoring = {
        "accuracy": metrics.instance_accuracy_scorer,
        "f1": metrics.instance_f1_scorer,
        "mean": metrics.Scorer(metrics.instance_accuracy_score, iou_threshold=[0.5, 0.75]),
        "v_rand": metrics.v_rand_scorer,
    }
    options = {"scoring": scoring, "refit": "f1", "cv": 2, "error_score": "raise"}
    search = GridSearchCV(ThresholdObjects(), {"split": [False, True]}, **options).fit(X, y)
    for name in scoring:
        assert search.cv_results_[f"rank_test_{name}"].tolist() == [2, 1]
    assert search.score(X, y) == metrics.instance_f1_score(y, search.predict(X))


@pytest.mark.parametrize("slab_pixel_count", [1, 20, 2**23])
def test_binary_mask_is_rejected_by_its_component_count(slab_pixel_count, monkeypatch):
    monkeypatch.setattr(object_ids, "_SLAB_PIXEL_COUNT", slab_pixel_count)
    comb = np.zeros((9, 9), bool)
    comb[:, ::2] = True
    for mask in (comb, comb.T):
        with pytest.raises(ValueError, match=r"y_pred\[0\] is a binary mask"):
            metrics.instance_f1_score(mask.astype(np.uint32), mask)
    comb[4] = True
    assert metrics.instance_f1_score(comb, comb) == 1


@pytest.mark.parametrize(
    ("prediction", "options", "message"),
    [
        ([[1, 2, -1]], {}, "holds the value -1"),
        ([[0.2, 0.5, 0.9]], {}, "fractions"),
        ([[1, 2]], {}, "has shape"),
        ([[1, 2, 3]], {"iou_threshold": 50}, "iou_threshold"),
        ([[1, 2, 3]], {"iou_threshold": []}, "empty"),
        ([[1, 2, 3]], {"unlabeled": 4}, "nothing to score"),
    ],
)
def test_invalid_input_is_rejected(prediction, options, message):
    with pytest.raises(ValueError, match=message):
        metrics.instance_accuracy_score([[4, 4, 4]], prediction, **options)
