import numpy as np
import pytest
from scipy import ndimage
from sklearn import metrics as sklearn_metrics

from skexpert.metrics import f1_score, iou_score, pixel_error

PERFECT_SCORES = {f1_score: 1, iou_score: 1, pixel_error: 0}


def make_object_ids(object_count):
    """Return a row of separate squares, numbered from 1 in raster order."""
    mask = np.zeros((12, 8 * object_count), bool)
    mask[4:8, np.arange(8 * object_count) % 8 > 3] = True
    return ndimage.label(mask)[0]


@pytest.mark.parametrize("metric", PERFECT_SCORES)
@pytest.mark.parametrize("object_count", [2, 5, 25, 300])
def test_metrics_accept_equal_ids_and_reject_renumbered_ids(metric, object_count):
    ids = make_object_ids(object_count)
    renumbered = np.where(ids > 0, ids % object_count + 1, 0)
    assert metric(ids, ids) == PERFECT_SCORES[metric]
    for pair in [(ids, renumbered), (ids, ids > 0), (ids > 0, ids), (ids, 255 * (ids > 0))]:
        with pytest.raises(ValueError, match=r"object ids.*y_true > 0"):
            metric(*pair)
    assert metric(ids > 0, renumbered > 0) == PERFECT_SCORES[metric]


def test_f1_rejects_ids_shifted_by_one_missed_object():
    ids = make_object_ids(25)
    predicted = ndimage.label((ids > 0) & (ids != 22))[0]
    with pytest.raises(ValueError, match="object ids"):
        f1_score(ids, predicted)


def test_f1_scores_confused_classes():
    organs = np.array([0, 3, 1, 5, 2, 4])[make_object_ids(5)]
    assert f1_score(organs, np.where(organs == 2, 1, organs)) == pytest.approx((3 + 2 / 3) / 5)
    swapped = np.where(organs > 0, organs % 5 + 1, 0)
    assert f1_score(organs, swapped, classes=range(6)) == 0
    assert pixel_error(organs, swapped, classes=range(6)) == pytest.approx((organs > 0).mean())


@pytest.mark.parametrize("true_value", [True, 255, 65535])
@pytest.mark.parametrize("predicted_value", [True, np.uint8(255), np.uint16(65535), 255.0])
def test_f1_matches_masks_of_any_bit_depth(true_value, predicted_value):
    truth, predicted = np.random.default_rng(0).random((2, 2, 6, 8)) > 0.5
    expected = pytest.approx(sklearn_metrics.f1_score(truth.ravel(), predicted.ravel()))
    assert f1_score(truth * true_value, predicted * predicted_value) == expected
    mixed = [truth[0] * true_value, truth[1] * predicted_value]
    assert f1_score(mixed, predicted) == expected
    assert f1_score(mixed, predicted * 0.9, threshold=0.5) == expected
    assert f1_score(mixed, predicted, classes=[0, 255], pos_label=255) == expected


@pytest.mark.parametrize("metric", PERFECT_SCORES)
@pytest.mark.parametrize(
    ("true_values", "predicted_values"),
    [((0, 1), (0, 2)), ((1, 2), (0, 1)), ((0, 1, 2), (1, 2, 3)), ((0, 128, 255), (0, 1, 2))],
)
def test_metrics_reject_different_encodings(metric, true_values, predicted_values):
    indices = np.random.default_rng(0).integers(len(true_values), size=(9, 9))
    with pytest.raises(ValueError, match=r"encode the classes differently.*classes="):
        metric(np.take(true_values, indices), np.take(predicted_values, indices))


def test_f1_rejects_gray_levels_against_mask():
    gray = np.arange(256).reshape(16, 16)
    with pytest.raises(ValueError, match="encode the classes differently"):
        f1_score(gray, gray > 127)


def test_f1_rejects_pos_label_of_other_mask_encoding():
    with pytest.raises(ValueError, match="not among the labels"):
        f1_score(np.full((3, 3), 255), np.ones((3, 3)), pos_label=1, threshold=0.5)


def test_f1_scores_single_nonzero_class_as_foreground():
    assert f1_score([[1, 1, 0]], [[1, 0, 0]], unlabeled=0) == pytest.approx(2 / 3)
