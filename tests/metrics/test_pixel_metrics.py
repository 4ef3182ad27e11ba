import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics as sk

from skexpert import Image
from skexpert.metrics import best_threshold, f1_score, iou_score, pixel_error


def flatten_samples(samples):
    return np.concatenate([sample.ravel() for sample in samples])


def make_random_labels(values, seed):
    rng = np.random.default_rng(seed)
    return [rng.choice(values, shape) for shape in [(7, 9), (12, 5), (3, 4, 6)]]


@pytest.mark.parametrize("values", [(0, 1), (0, 255), (2, 7), (0, 1, 2), (-5, 3, 70000, 2**40)])
@pytest.mark.parametrize(
    ("metric", "reference"), [(f1_score, sk.f1_score), (iou_score, sk.jaccard_score)]
)
def test_overlap_scores_match_sklearn_on_labeled_pixels(values, metric, reference):
    truth, predicted = make_random_labels((-1, *values), 0), make_random_labels(values, 1)
    is_labeled = flatten_samples(truth) != -1
    expected = reference(
        flatten_samples(truth)[is_labeled], flatten_samples(predicted)[is_labeled], average=None
    )
    assert_allclose(metric(truth, predicted, average=None), expected)
    assert_allclose(metric(truth, predicted, average="macro"), expected.mean())
    assert_allclose(metric(truth, predicted), expected[1:].mean())
    assert_allclose(metric(truth, predicted, pos_label=values[0]), expected[0])
    assert_allclose(
        pixel_error(truth, predicted),
        (flatten_samples(truth) != flatten_samples(predicted))[is_labeled].mean(),
    )


def test_unpooled_score_averages_labeled_samples():
    truth, predicted = make_random_labels((0, 1), 0), make_random_labels((0, 1), 1)
    expected = [
        sk.jaccard_score(t.ravel(), p.ravel()) for t, p in zip(truth, predicted, strict=True)
    ]
    truth.append(np.full((2, 2), -1))
    predicted.append(np.ones((2, 2)))
    assert_allclose(iou_score(truth, predicted, pooled=False), np.mean(expected))


def test_f1_ignores_container_and_mask_encoding(monkeypatch):
    truth, predicted = np.random.default_rng(0).random((2, 4, 6, 8)) > 0.5
    expected = sk.f1_score(truth.ravel(), predicted.ravel())
    monkeypatch.setattr("skexpert.metrics._pixels._BATCH_PIXEL_COUNT", 10)
    for a, b in [
        (truth, predicted),
        (list(truth), predicted),
        (Image(truth), [predicted]),
        (truth * np.uint8(255), predicted),
        (truth, predicted * 255.0),
        (truth.astype(">i2"), np.asfortranarray(predicted)),
        (truth.reshape(24, 8).tolist(), predicted.reshape(24, 8)),
    ]:
        assert_allclose(f1_score(a, b), expected)


def test_f1_skips_absent_classes():
    empty, one = np.zeros((3, 3), np.uint8), np.eye(3, dtype=np.uint8)
    assert f1_score(empty, empty) == f1_score(empty + 1, empty + 1) == 1
    assert f1_score(empty, one) == f1_score(one, empty) == 0
    assert_allclose(f1_score(one, one, classes=[0, 1, 2], average=None), [1, 1, np.nan])
    assert f1_score(one, one, classes=[0, 1, 2], average="macro") == 1


def test_f1_counts_predicted_unlabeled_value_as_miss():
    assert_allclose(f1_score([[1, 2, 2]], [[1, 2, 0]], unlabeled=0, average=None), [1, 2 / 3])


def test_best_threshold_matches_exhaustive_search():
    rng = np.random.default_rng(0)
    truth = rng.random((3, 20, 20)) > 0.7
    p = (0.3 * truth + 0.7 * rng.random(truth.shape)).astype(np.float32)
    scores = [sk.f1_score(truth.ravel(), p.ravel() > k / 10) for k in range(11)]
    both = np.stack([1 - p, p], axis=-1)
    for probabilities in (p, both):
        best = best_threshold(f1_score, 255 * truth, probabilities)
        assert_allclose(best, (max(scores), np.argmax(scores) / 10))
    assert_allclose(best_threshold(f1_score, ~truth, both[..., ::-1], pos_label=0)[0], max(scores))
    errors = [np.mean(truth != (p > t)) for t in (0.1, 0.7)]
    assert_allclose(best_threshold(pixel_error, truth, p, [0.1, 0.7]), (errors[1], 0.7))


@pytest.mark.parametrize(
    ("truth", "predicted", "options", "message"),
    [
        (np.eye(3), np.eye(4), {}, r"y_pred\[0\] has shape \(4, 4\)"),
        ([np.eye(3)] * 2, [np.eye(3)], {}, "2 sample"),
        (np.eye(3), np.eye(3) / 2, {}, "give a threshold"),
        (np.eye(3), np.eye(3) * np.nan, {"threshold": 0.5}, "NaN"),
        (np.eye(3), np.eye(3) * 255, {"threshold": 0.5}, "must hold probabilities"),
        (np.eye(3), np.eye(3), {"threshold": 128}, "between 0 and 1"),
        (np.full((3, 3), -1), np.eye(3), {}, "nothing to score"),
        (np.eye(3), np.eye(3), {"pos_label": 255}, "not among the labels"),
        (np.diag([0, 1, 2]), np.eye(3), {"threshold": 0.5}, "set pos_label"),
        (np.eye(3), np.eye(3), {"average": "mean"}, "average must be"),
    ],
)
def test_f1_rejects_invalid_input(truth, predicted, options, message):
    with pytest.raises(ValueError, match=message):
        f1_score(truth, predicted, **options)
