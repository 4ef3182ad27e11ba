"""All standard scores of a segmentation in one call."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core.runtime.context import get_sample_name
from .._core.typing import Array, Samples
from ._cells import score_cell_ids, v_info, v_rand
from ._inputs import (
    check_metric_inputs,
    check_sample_pairs,
    convert_to_arrays,
    find_labeled_values,
    format_labels,
)
from ._instances import count_matches
from ._label_encoding import check_label_encoding
from ._overlaps import Overlaps, count_overlaps
from ._pixels import compute_error_rate, compute_overlap_score, f1_score
from ._scorers import check_labels_match
from ._thresholds import best_threshold
from ._value_counts import count_value_combinations
from ._warping import split_merge_error, warping_error

#: The IoU thresholds of the mean instance accuracy. The other instance scores use the first.
_IOU_THRESHOLDS = tuple(percent / 100 for percent in range(50, 100, 5))

_CELL_METRICS: dict[str, Callable[..., Any]] = {
    "v_rand": v_rand,
    "v_info": v_info,
    "warping_error": warping_error,
    "split_merge_error": split_merge_error,
}


def compute_scores(
    y_true: Samples,
    y_pred: Samples,
    *,
    classes: ArrayLike | None = None,
    membranes: bool | int = False,
    instances: bool = False,
    unlabeled: int | None = -1,
) -> dict[str, Any]:
    """Compute the standard scores of predicted labels or probabilities.

    Dask, Zarr and h5py label images are scored block by block. Probabilities, and the scores that
    ``membranes`` adds, need the samples in memory.

    Parameters
    ----------
    y_true : sequence of label images
        The true labels.
    y_pred : sequence of arrays or Images
        Predicted labels; or probabilities with one channel per class, in increasing order of
        label, which are scored by their most probable class.
    classes : array-like of shape (n_classes,), optional
        The segmenter's ``classes_``. By default, the values that occur.
    membranes : bool or int, default=False
        Whether to score the cells between membranes too: True if the membranes have the higher
        of two labels, or else their label.
    instances : bool, default=False
        Whether both hold one id per object, with 0 as the background.
    unlabeled : int or None, default=-1
        The value in ``y_true`` of pixels that are not scored.

    Returns
    -------
    dict
        ``"classes"`` maps each label to its ``"f1"`` and ``"iou"``, pooled over the samples. The
        other values are floats: ``"macro_f1"`` and ``"pixel_error"``; for several samples,
        ``"foreground_iou_per_image"``; and with ``membranes``, ``"v_rand"``, ``"v_info"``,
        ``"warping_error"`` and ``"split_merge_error"``. Probabilities of two classes add
        ``"best_f1"`` and ``"best_f1_threshold"``, and the same for each score of the cells.

        With ``instances``, the keys are instead the integers ``"true_count"``,
        ``"predicted_count"``, ``"matched_count"``, ``"missed_count"`` and ``"false_count"``, and
        the floats ``"instance_accuracy"`` and ``"instance_f1"``, all at an IoU over 0.5;
        ``"mean_instance_accuracy"``, over the thresholds 0.5, 0.55, ..., 0.95; and, if there are
        true objects, ``"v_rand"`` and ``"v_info"``.

    Examples
    --------
    >>> import numpy as np
    >>> from skexpert.metrics import compute_scores
    >>> scores = compute_scores([np.array([[0, 0, 1, 1]])], [np.array([[0, 0, 0, 1]])])
    >>> scores["classes"][1]["iou"], scores["pixel_error"]
    (0.5, 0.25)
    """
    if instances:
        if classes is not None or membranes is not False:
            raise ValueError("classes and membranes describe class labels, but instances=True.")
        return _score_instances(count_overlaps(y_true, y_pred, unlabeled))
    truths = convert_to_arrays(y_true, "y_true")
    predictions = convert_to_arrays(y_pred, "y_pred")
    class_values = None if classes is None else np.asarray(classes)
    if len(truths) == len(predictions) and predictions[0].ndim > truths[0].ndim:
        return _score_probabilities(truths, predictions, class_values, membranes, unlabeled)
    check_sample_pairs(truths, predictions)
    return _score_labels(truths, predictions, class_values, membranes, unlabeled)


def _score_instances(samples: Sequence[Overlaps]) -> dict[str, Any]:
    """Return `compute_scores` for object ids."""
    counts = [count_matches(samples, threshold) for threshold in _IOU_THRESHOLDS]
    scores = {
        "true_count": counts[0].matched_count + counts[0].missed_count,
        "predicted_count": counts[0].matched_count + counts[0].false_count,
        **counts[0]._asdict(),
        "instance_accuracy": counts[0].accuracy,
        "instance_f1": counts[0].f1,
        "mean_instance_accuracy": float(np.mean([count.accuracy for count in counts])),
    }
    return scores | score_cell_ids(samples) if scores["true_count"] else scores


def _score_labels(
    truths: Sequence[Array],
    predictions: Sequence[Array],
    classes: NDArray | None,
    membranes: bool | int,
    unlabeled: int | None,
) -> dict[str, Any]:
    """Return `compute_scores` for label images of matching shapes."""
    if membranes is not False:
        truths = [np.asarray(truth) for truth in truths]
        predictions = [np.asarray(prediction) for prediction in predictions]
    if all(isinstance(array, np.ndarray) for array in (*truths, *predictions)):
        inputs = check_metric_inputs(truths, predictions, None, None, unlabeled, classes)
        check_label_encoding(inputs, classes)
    # The pixel scores depend only on the confusion matrix: each entry is one weighted pixel.
    confusions = [count_value_combinations(*pair) for pair in zip(truths, predictions, strict=True)]
    true_values = [np.array([[pair[0] for pair in counts]]) for counts in confusions]
    predicted_values = [np.array([[pair[1] for pair in counts]]) for counts in confusions]
    weights = [np.array([list(counts.values())]) for counts in confusions]
    comparison = check_metric_inputs(true_values, predicted_values, None, None, unlabeled, classes)
    comparison = replace(comparison, weights=weights)
    if classes is None:
        predicted_classes = find_labeled_values(comparison.predictions, None)
        if len(predicted_classes) > 1:
            check_labels_match(true_values, predicted_classes, unlabeled)

    f1_scores = compute_overlap_score(comparison, "f1", None)
    iou_scores = compute_overlap_score(comparison, "iou", None)
    rows = zip(comparison.classes.tolist(), f1_scores.tolist(), iou_scores.tolist(), strict=True)
    scores: dict[str, Any] = {
        "classes": {
            int(label): {"f1": f1, "iou": iou} for label, f1, iou in rows if not math.isnan(f1)
        },
        "macro_f1": float(np.nanmean(f1_scores)),
        "pixel_error": compute_error_rate(comparison),
    }
    if len(truths) > 1:
        scores["foreground_iou_per_image"] = compute_overlap_score(
            comparison, "iou", "foreground", False
        )
    if membranes is False:
        return scores
    if membranes is True and len(comparison.classes) > 2:
        raise ValueError(
            f"There are more than two classes, {format_labels(comparison.classes)}: give the "
            "label of the membranes."
        )
    recoded = check_metric_inputs(truths, predictions, None, None, unlabeled, classes).predictions
    pos_label = None if membranes is True else membranes
    for name, metric in _CELL_METRICS.items():
        scores[name] = metric(truths, recoded, pos_label=pos_label, unlabeled=unlabeled)
    return scores


def _score_probabilities(
    truths: Sequence[Array],
    probabilities: Sequence[Array],
    classes: NDArray | None,
    membranes: bool | int,
    unlabeled: int | None,
) -> dict[str, Any]:
    """Score the most probable class and, if there are two classes, the best thresholds."""
    true_arrays = [np.asarray(truth) for truth in truths]
    probability_arrays = [np.asarray(sample) for sample in probabilities]
    if classes is None:
        classes = find_labeled_values(true_arrays, unlabeled)
    for index, (truth, sample) in enumerate(zip(true_arrays, probability_arrays, strict=True)):
        if sample.shape != (*truth.shape, len(classes)):
            raise ValueError(
                f"{get_sample_name(index, 'y_pred')} has shape {sample.shape}, but must have the "
                f"shape {truth.shape} with a channel for each of the labels "
                f"{format_labels(classes)}."
            )
    predictions = [classes[sample.argmax(axis=-1)] for sample in probability_arrays]
    scores = _score_labels(true_arrays, predictions, classes, membranes, unlabeled)
    if len(classes) != 2:
        return scores
    pos_label = None if isinstance(membranes, bool) else membranes
    metrics = {"f1": f1_score} | ({} if membranes is False else _CELL_METRICS)
    for name, metric in metrics.items():
        score, threshold = best_threshold(
            metric, true_arrays, probability_arrays, pos_label=pos_label, unlabeled=unlabeled
        )
        scores[f"best_{name}"] = score
        scores[f"best_{name}_threshold"] = threshold
    return scores
