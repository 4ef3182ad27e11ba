import numpy as np
import pytest
from sklearn import metrics as sklearn_metrics

from skexpert import Image
from skexpert.metrics import compute_scores, v_rand

RNG = np.random.default_rng(0)
TRUTH = RNG.choice([-1, 0, 3, 7], (2, 12, 14))
PREDICTION = np.where(RNG.random(TRUTH.shape) < 0.7, TRUTH.clip(0), 3)


@pytest.mark.parametrize("kind", ["array", "images", "dask", "probabilities"])
def test_compute_scores_matches_scikit_learn(kind):
    y_pred = PREDICTION
    if kind == "images":
        y_pred = [Image(sample) for sample in PREDICTION]
    elif kind == "dask":
        y_pred = list(pytest.importorskip("dask.array").from_array(PREDICTION, (1, 5, 5)))
    elif kind == "probabilities":
        y_pred = 0.1 + 0.7 * np.equal.outer(PREDICTION, [0, 3, 7])
    scores = compute_scores(TRUTH, y_pred)
    labeled = (TRUTH[TRUTH >= 0], PREDICTION[TRUTH >= 0])
    assert list(scores["classes"]) == [0, 3, 7]
    for name, metric in {"f1": "f1_score", "iou": "jaccard_score"}.items():
        expected = getattr(sklearn_metrics, metric)(*labeled, average=None)
        assert [row[name] for row in scores["classes"].values()] == pytest.approx(expected)
    assert scores["macro_f1"] == pytest.approx(sklearn_metrics.f1_score(*labeled, average="macro"))
    assert scores["pixel_error"] == pytest.approx(sklearn_metrics.zero_one_loss(*labeled))


def test_compute_scores_accepts_zero_as_membrane_label():
    truth = TRUTH.clip(0)
    scores = compute_scores(truth, PREDICTION, membranes=0)
    assert scores["v_rand"] == v_rand(truth, PREDICTION, pos_label=0) < 1
    with pytest.raises(ValueError, match="give the label of the membranes"):
        compute_scores(truth, PREDICTION, membranes=True)


def test_compute_scores_finds_best_threshold():
    truth = (TRUTH > 0).astype(np.uint8)
    scores = compute_scores(truth, np.stack([0.9 - 0.2 * truth, 0.1 + 0.2 * truth], axis=-1))
    assert scores["classes"][1]["f1"] == 0
    assert scores["best_f1"] == 1
    assert 0.1 <= scores["best_f1_threshold"] < 0.3


@pytest.mark.parametrize(
    ("y_pred", "message"),
    [(PREDICTION[:1], "holds 2 sample"), (PREDICTION[:, 1:], r"y_pred\[0\] has shape \(11, 14\)")],
)
def test_compute_scores_rejects_mismatched_samples(y_pred, message):
    with pytest.raises(ValueError, match=message):
        compute_scores(TRUTH, y_pred)
