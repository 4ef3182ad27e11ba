"""Metrics that count pixels."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core.typing import Samples
from ._inputs import MetricInputs, check_metric_inputs
from ._label_encoding import check_label_encoding

#: The number of pixels that are counted at once.
_BATCH_PIXEL_COUNT = 2**22


def pixel_error(
    y_true: Samples,
    y_pred: Samples,
    *,
    classes: ArrayLike | None = None,
    pos_label: float | None = None,
    threshold: float | None = None,
    unlabeled: float | None = -1,
) -> float:
    """Return the fraction of the labeled pixels that are misclassified.

    Parameters
    ----------
    y_true : label image, or sequence of label images or volumes
        A list may mix sizes. The first axis of an array with over two axes counts samples.
    y_pred : like ``y_true``
        Labels, or probabilities if there is a ``threshold``. Binary masks match, whether their
        foreground is True, 1, 255 or 65535.
    classes : array-like, optional
        All label values. It declares that they are classes, also those missing from the data.
    pos_label : int, optional
        Count only confusions between this class and the rest.
    threshold : float, optional
        ``y_pred`` holds probabilities, of ``pos_label`` or of each class along a last axis, and
        ``pos_label`` is predicted where its probability exceeds this.
    unlabeled : int or None, default=-1
        Pixels with this value in ``y_true`` are ignored.

    Returns
    -------
    float
        From 0 (best) to 1.
    """
    inputs = check_metric_inputs(y_true, y_pred, pos_label, threshold, unlabeled, classes)
    check_label_encoding(inputs, classes)
    return compute_error_rate(inputs)


def compute_error_rate(inputs: MetricInputs) -> float:
    """Return the `pixel_error` of validated arguments."""
    true_positives, true_counts, _ = _count_class_pixels(inputs).sum(axis=0)
    return float((true_counts.sum() - true_positives.sum()) / true_counts.sum())


def f1_score(
    y_true: Samples,
    y_pred: Samples,
    *,
    average: str | None = "foreground",
    pooled: bool = True,
    classes: ArrayLike | None = None,
    pos_label: float | None = None,
    threshold: float | None = None,
    unlabeled: float | None = -1,
) -> Any:
    """Return the F1 score, which is also the Dice coefficient.

    Parameters
    ----------
    y_true : label image, or sequence of label images or volumes
        A list may mix sizes. The first axis of an array with over two axes counts samples.
    y_pred : like ``y_true``
        Labels, or probabilities if there is a ``threshold``. Binary masks match, whether their
        foreground is True, 1, 255 or 65535.
    average : {"foreground", "macro", None}, default="foreground"
        The mean over all classes but the lowest (so, of two, the higher one's score), the mean
        over all classes, or one score per class. A class that is neither present nor predicted
        is left out of a mean, and is NaN in a list; a mean of no classes is 1.
    pooled : bool, default=True
        Whether to count all samples' pixels together, or to average the samples' scores.
    classes : array-like, optional
        All label values. It declares that they are classes, also those missing from the data.
    pos_label : int, optional
        Score this class alone. With a ``threshold`` it defaults to the higher of two.
    threshold : float, optional
        ``y_pred`` holds probabilities, of ``pos_label`` or of each class along a last axis, and
        ``pos_label`` is predicted where its probability exceeds this.
    unlabeled : int or None, default=-1
        Pixels with this value in ``y_true`` are ignored.

    Returns
    -------
    float, or ndarray of shape (n_classes,)
        From 0 to 1 (best).

    Raises
    ------
    ValueError
        If the values appear to be object ids that differ between ``y_true`` and ``y_pred``, or
        two encodings of the classes, unless ``classes`` lists them all.
    """
    inputs = check_metric_inputs(y_true, y_pred, pos_label, threshold, unlabeled, classes)
    check_label_encoding(inputs, classes)
    return compute_overlap_score(inputs, "f1", average, pooled)


dice_score = f1_score


def iou_score(
    y_true: Samples,
    y_pred: Samples,
    *,
    average: str | None = "foreground",
    pooled: bool = True,
    classes: ArrayLike | None = None,
    pos_label: float | None = None,
    threshold: float | None = None,
    unlabeled: float | None = -1,
) -> Any:
    """Return the intersection over union, or Jaccard index.

    Parameters
    ----------
    y_true : label image, or sequence of label images or volumes
        A list may mix sizes. The first axis of an array with over two axes counts samples.
    y_pred : like ``y_true``
        Labels, or probabilities if there is a ``threshold``. Binary masks match, whether their
        foreground is True, 1, 255 or 65535.
    average : {"foreground", "macro", None}, default="foreground"
        The mean over all classes but the lowest (so, of two, the higher one's score), the mean
        over all classes, or one score per class. A class that is neither present nor predicted
        is left out of a mean, and is NaN in a list; a mean of no classes is 1.
    pooled : bool, default=True
        Whether to count all samples' pixels together, or to average the samples' scores.
    classes : array-like, optional
        All label values. It declares that they are classes, also those missing from the data.
    pos_label : int, optional
        Score this class alone. With a ``threshold`` it defaults to the higher of two.
    threshold : float, optional
        ``y_pred`` holds probabilities, of ``pos_label`` or of each class along a last axis, and
        ``pos_label`` is predicted where its probability exceeds this.
    unlabeled : int or None, default=-1
        Pixels with this value in ``y_true`` are ignored.

    Returns
    -------
    float, or ndarray of shape (n_classes,)
        From 0 to 1 (best).
    """
    inputs = check_metric_inputs(y_true, y_pred, pos_label, threshold, unlabeled, classes)
    check_label_encoding(inputs, classes)
    return compute_overlap_score(inputs, "iou", average, pooled)


def compute_overlap_score(
    inputs: MetricInputs, metric_name: str, average: str | None, pooled: bool = True
) -> Any:
    """Return the score of validated arguments; ``metric_name`` is "f1" or "iou"."""
    if average not in ("foreground", "macro", None):
        raise ValueError(f"average must be 'foreground', 'macro' or None, got {average!r}.")
    counts = _count_class_pixels(inputs)
    counts = counts.sum(axis=0, keepdims=True) if pooled else counts[counts[:, 1].any(axis=1)]
    true_positives = counts[:, 0]
    size_sums = counts[:, 1] + counts[:, 2]
    with np.errstate(invalid="ignore"):
        if metric_name == "f1":
            scores = np.ma.masked_invalid(2 * true_positives / size_sums)
        else:
            scores = np.ma.masked_invalid(true_positives / (size_sums - true_positives))
    if average is None:
        return scores.mean(axis=0).filled(np.nan)
    # A single nonzero class is the foreground, although it is also the lowest.
    has_background = scores.shape[1] > 1 or inputs.classes[0] == 0
    if has_background and (average == "foreground" or inputs.pos_label is not None):
        scores[:, 0] = np.ma.masked
    return float(scores.mean(axis=1).filled(1.0).mean())


def _count_class_pixels(inputs: MetricInputs) -> NDArray:
    """Count the correct, true and predicted pixels, in an array of shape (n_samples, 3, n_classes).

    With a ``pos_label`` or a ``threshold``, the classes are the negative and the positive one.
    """
    is_binary = inputs.pos_label is not None or inputs.threshold is not None
    classes = np.array([False, True]) if is_binary else inputs.classes
    counts = np.zeros((len(inputs.truths), 3, len(classes)))
    for index, sample in enumerate(inputs.truths):
        row_count = max(_BATCH_PIXEL_COUNT // sample[0].size, 1)
        for start in range(0, len(sample), row_count):
            rows = slice(start, start + row_count)
            truth = sample[rows].ravel()
            prediction = inputs.predictions[index][rows].ravel()
            is_labeled = inputs.is_labeled(truth)
            weights = None
            if inputs.weights is not None:
                weights = inputs.weights[index][rows].ravel()[is_labeled]
            if not is_labeled.all():
                truth, prediction = truth[is_labeled], prediction[is_labeled]
            if is_binary:
                truth = truth == inputs.positive_label
                prediction = inputs.is_predicted_positive(prediction)
            counts[index] += _count_by_runs(truth, prediction, classes, weights)
    return counts


def find_joint_runs(truth: NDArray, prediction: NDArray) -> tuple[NDArray, NDArray]:
    """Return the starts and lengths of the runs in which neither flat array changes."""
    is_start = np.ones(len(truth), bool)
    is_start[1:] = (truth[1:] != truth[:-1]) | (prediction[1:] != prediction[:-1])
    starts = np.flatnonzero(is_start)
    return starts, np.diff(starts, append=len(truth))


def _count_by_runs(
    truth: NDArray, prediction: NDArray, classes: NDArray, weights: NDArray | None
) -> NDArray:
    """Count each class's correct, true and predicted pixels, after run-length encoding."""
    starts, lengths = find_joint_runs(truth, prediction)
    if weights is not None:
        lengths = np.add.reduceat(weights, starts)
    truth, prediction = truth[starts], prediction[starts]
    true_indices = classes.searchsorted(truth)
    predicted_indices = classes.searchsorted(prediction).clip(max=len(classes) - 1)
    is_class = classes[predicted_indices] == prediction
    return np.array(
        [
            np.bincount(true_indices, lengths * (truth == prediction), len(classes)),
            np.bincount(true_indices, lengths, len(classes)),
            np.bincount(predicted_indices, lengths * is_class, len(classes)),
        ]
    )
