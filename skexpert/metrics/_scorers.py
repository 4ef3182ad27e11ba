"""The metrics as scorers, for ``scoring=`` in scikit-learn's model selection."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.validation import check_is_fitted

from .._core.composition import get_last_step
from .._core.exceptions import SampleError
from .._core.image import Image
from .._core.label_checks import InstanceLabelsError
from .._core.label_scan import load_labels
from .._core.labels import SparseLabels
from .._core.lazy.dask_arrays import is_lazy
from .._core.lazy.file_arrays import read_point_values
from .._core.runtime.context import get_sample_name
from .._core.typing import Array, Samples
from .._core.validation import check_labels
from ._cells import v_info, v_rand
from ._inputs import find_labeled_values, format_labels
from ._instances import instance_accuracy_score, instance_f1_score
from ._label_encoding import MANY_VALUES, has_object_ids
from ._pixels import f1_score, iou_score, pixel_error
from ._thresholds import best_threshold, get_score_sign
from ._warping import split_merge_error, warping_error


def final_segmenter(estimator: Any) -> Any:
    """Return the segmenter inside any nesting of Pipelines and refitted searches.

    Parameters
    ----------
    estimator : estimator
        A segmenter, Pipeline or search.

    Returns
    -------
    estimator
        Once fitted, it has ``classes_``, ``decision_weights_`` and ``unlabeled_``.
    """
    return get_last_step(estimator)


def check_labels_match(y: Samples, classes: NDArray, unlabeled: float | None) -> list[NDArray]:
    """Validate label images, and reject ones that are encoded differently from ``classes``.

    A value outside ``classes`` is accepted as a class that was missing from the training data if
    two known classes are also present, unless the values appear to be object ids.

    Parameters
    ----------
    y : sequence of label images
        The ground truth.
    classes : ndarray
        A fitted segmenter's ``classes_``.
    unlabeled : int or None
        Its ``unlabeled_``.

    Returns
    -------
    list of ndarray
        The label images.
    """
    labels = check_labels(y)
    values = find_labeled_values(labels, None)
    labeled_values = values if unlabeled is None else values[values != unlabeled]
    known_count = np.isin(labeled_values, classes).sum()
    unknown_count = len(labeled_values) - known_count
    unlabeled_note = "" if unlabeled in (None, -1) else f", and {unlabeled} means unlabeled"
    cause = (
        f"The labels hold the values {format_labels(values)}, but the segmenter's classes_ are "
        f"{format_labels(classes)}{unlabeled_note}."
    )
    has_many_unknown = unknown_count >= max(MANY_VALUES, len(classes))
    is_binary = len(classes) == 2 and classes[0] == 0
    if has_many_unknown or (unknown_count and is_binary and has_object_ids(labels, unlabeled)):
        raise InstanceLabelsError(
            f"{cause} The labels appear to be object ids or gray levels.",
            "Convert them to the training labels' encoding, such as binary masks (labels > 0).",
        )
    is_mask_for_scribbles = unlabeled == 0 and values.tolist() == [0, 1]
    if is_mask_for_scribbles or (unknown_count and known_count < 2):
        raise ValueError(f"{cause} Encode them as the training labels were encoded.")
    return labels


def _load_labeled_pixels(
    y: Samples, unlabeled: int | None
) -> tuple[list[NDArray], dict[int, SparseLabels]]:
    """Load label images, reducing each large, lazy one to a row of its labeled pixels.

    Also returns the `SparseLabels` of the reduced samples, by sample index.
    """
    labels: list[Any] = check_labels(y, lazy=True)
    if not any(map(is_lazy, labels)):
        return labels, {}
    labels = load_labels(labels, unlabeled)
    sparse_labels = {i: label for i, label in enumerate(labels) if isinstance(label, SparseLabels)}
    for index, label in sparse_labels.items():
        labels[index] = label.values[np.newaxis]
    if not any(label.size for label in labels):
        raise ValueError(f"There is nothing to score: all of y is unlabeled={unlabeled}.")
    return [label for label in labels if label.size], sparse_labels


def _select_labeled_pixels(
    predictions: Iterable[Array], sparse_labels: dict[int, SparseLabels]
) -> list[Array]:
    """Reduce predictions as `_load_labeled_pixels` reduced their labels, computing nothing else."""
    results: list[Any] = list(predictions)
    if sparse_labels and max(sparse_labels) >= len(results):
        raise ValueError(f"X holds {len(results)} sample(s), but y holds more.")
    for index, label in sparse_labels.items():
        data = results[index].data if isinstance(results[index], Image) else results[index]
        if tuple(data.shape[: len(label.shape)]) != label.shape:
            name = get_sample_name(index, "y")
            raise SampleError(
                f"{name} has shape {label.shape}, but its prediction has {data.shape}.", name
            )
        results[index] = read_point_values(data, label.points)[np.newaxis]
    return [result for result in results if result.size]


def _predicts_instances(segmenter: Any) -> bool:
    """Return whether ``segmenter`` declares that ``predict`` returns object ids, not classes."""
    return getattr(segmenter, "_predicts_instances", False)


class Scorer:
    """A metric as a function ``(segmenter, X, y)``, for which greater is better.

    Errors are negated, as in scikit-learn. The classes and the value for unlabeled pixels are
    the fitted segmenter's, which may be inside Pipelines and searches.

    Parameters
    ----------
    metric : callable
        One of this module's metrics.
    thresholds : sequence of float, optional
        Score ``predict_proba`` at the best of these thresholds. By default, score ``predict``.
    **options
        Passed to ``metric``, such as ``pos_label``, ``average`` or ``pooled``.
    """

    def __init__(
        self,
        metric: Callable[..., Any],
        *,
        thresholds: Sequence[float] | None = None,
        **options: Any,
    ) -> None:
        inspect.signature(metric).bind(None, None, **options)
        self.metric = metric
        self.thresholds = thresholds
        self.options = options

    def __call__(self, estimator: Any, X: Samples, y: Samples) -> float:
        segmenter = final_segmenter(estimator)
        is_cell_metric = self.metric in (v_rand, v_info)
        if is_cell_metric and self.options.get("instances", _predicts_instances(segmenter)):
            return self._score_instances(estimator, X, y, instances=True)
        if self.metric in (instance_accuracy_score, instance_f1_score):
            return self._score_instances(estimator, X, y)
        if not hasattr(segmenter, "classes_"):
            check_is_fitted(segmenter)
            raise TypeError(f"{type(segmenter).__name__} is not a segmenter: it has no classes_.")
        classes = np.asarray(segmenter.classes_)
        options = {"unlabeled": getattr(segmenter, "unlabeled_", -1), **self.options}
        is_pixel_metric = self.metric in (pixel_error, f1_score, iou_score)
        truths, sparse_labels = (
            _load_labeled_pixels(y, options["unlabeled"]) if is_pixel_metric else (y, {})
        )
        labels = check_labels_match(truths, classes, options["unlabeled"])
        if "classes" in inspect.signature(self.metric).parameters:
            options.setdefault("classes", classes)
        uses_threshold = self.thresholds is not None or options.get("threshold") is not None
        is_multiclass_metric = is_pixel_metric and not uses_threshold
        if len(classes) == 2 and not is_multiclass_metric and options.get("pos_label") is None:
            options["pos_label"] = classes[1]
        if not uses_threshold:
            score = self.metric(
                labels, _select_labeled_pixels(estimator.predict(X), sparse_labels), **options
            )
            return get_score_sign(self.metric) * float(score)

        if options.get("pos_label") not in classes.tolist():
            raise ValueError(
                f"To score by threshold, set pos_label to one of {format_labels(classes)}."
            )
        channel = classes.tolist().index(options["pos_label"])
        probabilities = [
            np.asarray(sample)[..., channel]
            for sample in _select_labeled_pixels(estimator.predict_proba(X), sparse_labels)
        ]
        threshold = options.pop("threshold", None)
        thresholds = [threshold] if self.thresholds is None else self.thresholds
        score = best_threshold(self.metric, labels, probabilities, thresholds, **options).score
        return get_score_sign(self.metric) * float(score)

    def _score_instances(self, estimator: Any, X: Samples, y: Samples, **options: Any) -> float:
        """Score the object ids that ``estimator`` predicts; average over several IoU thresholds."""
        if self.thresholds is not None:
            raise ValueError(
                "thresholds applies to probabilities, but object ids are scored. For the mean "
                "over several IoU thresholds, set iou_threshold."
            )
        segmenter = final_segmenter(estimator)
        unlabeled = getattr(segmenter, "unlabeled_", getattr(segmenter, "unlabeled", -1))
        options = {"unlabeled": unlabeled, **options, **self.options}
        return float(np.mean(self.metric(y, estimator.predict(X), **options)))

    def _accept_sample_weight(self) -> bool:
        """Return False. A search that is fitted with weights calls this on each scorer."""
        return False

    def __repr__(self) -> str:
        options = {} if self.thresholds is None else {"thresholds": self.thresholds}
        settings = "".join(f", {k}={v!r}" for k, v in {**options, **self.options}.items())
        return f"Scorer({getattr(self.metric, '__name__', self.metric)}{settings})"


f1_scorer = dice_scorer = Scorer(f1_score)
macro_f1_scorer = Scorer(f1_score, average="macro")
best_f1_scorer = Scorer(f1_score, thresholds=tuple(k / 20 for k in range(1, 20)))
instance_accuracy_scorer = Scorer(instance_accuracy_score)
instance_f1_scorer = Scorer(instance_f1_score)
iou_scorer = Scorer(iou_score)
neg_pixel_error_scorer = Scorer(pixel_error)
v_rand_scorer = Scorer(v_rand)
v_info_scorer = Scorer(v_info)
neg_warping_error_scorer = Scorer(warping_error)
neg_split_merge_error_scorer = Scorer(split_merge_error)
