"""Metrics that count matched objects."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from .._core.typing import Samples
from ._matching import check_iou_threshold, match_overlaps
from ._overlaps import Overlaps, count_overlaps


class MatchCounts(NamedTuple):
    """The numbers of true positives, false negatives and false positives among objects."""

    matched_count: int
    missed_count: int
    false_count: int

    @property
    def accuracy(self) -> float:
        """TP / (TP + FP + FN), or 1 if there are no objects."""
        return self.matched_count / sum(self) if any(self) else 1.0

    @property
    def f1(self) -> float:
        """2 TP / (2 TP + FP + FN), or 1 if there are no objects."""
        return 2 * self.matched_count / (self.matched_count + sum(self)) if any(self) else 1.0


def instance_accuracy_score(
    y_true: Samples,
    y_pred: Samples,
    *,
    iou_threshold: float | Sequence[float] = 0.5,
    unlabeled: float | None = -1,
) -> Any:
    """Return TP / (TP + FP + FN) over objects, which Cellpose calls "average precision".

    Objects are matched one to one by `match_objects`, and counted over all samples together.

    Parameters
    ----------
    y_true : label image, or sequence of label images or volumes
        One id per object, and 0 for the background. The first axis of an array with over two axes
        counts samples, so pass one volume as ``[volume]``. Dask, Zarr and h5py arrays are read
        block by block.
    y_pred : like ``y_true``
        The predicted ids, which need not equal the true ones.
    iou_threshold : float or sequence of float, default=0.5
        Two objects can match if their intersection over union exceeds this.
    unlabeled : int or None, default=-1
        Pixels with this value in ``y_true`` are ignored. A predicted object that lies mostly on
        them is not counted as false.

    Returns
    -------
    float, or ndarray of shape (n_thresholds,)
        From 0 to 1 (best). It is 1 if there are neither true nor predicted objects.

    Examples
    --------
    >>> from skexpert.metrics import instance_accuracy_score
    >>> y_true, y_pred = [[1, 1, 0, 2, 0, 3]], [[7, 7, 7, 0, 0, 0]]
    >>> instance_accuracy_score(y_true, y_pred, iou_threshold=[0.5, 0.75])
    array([0.33333333, 0.        ])
    """
    return _compute_at_thresholds(attrgetter("accuracy"), y_true, y_pred, iou_threshold, unlabeled)


def instance_f1_score(
    y_true: Samples,
    y_pred: Samples,
    *,
    iou_threshold: float | Sequence[float] = 0.5,
    unlabeled: float | None = -1,
) -> Any:
    """Return the detection F1 score, 2 TP / (2 TP + FP + FN) over objects.

    Objects are matched one to one by `match_objects`, and counted over all samples together.

    Parameters
    ----------
    y_true : label image, or sequence of label images or volumes
        One id per object, and 0 for the background. The first axis of an array with over two axes
        counts samples, so pass one volume as ``[volume]``. Dask, Zarr and h5py arrays are read
        block by block.
    y_pred : like ``y_true``
        The predicted ids, which need not equal the true ones.
    iou_threshold : float or sequence of float, default=0.5
        Two objects can match if their intersection over union exceeds this.
    unlabeled : int or None, default=-1
        Pixels with this value in ``y_true`` are ignored. A predicted object that lies mostly on
        them is not counted as false.

    Returns
    -------
    float, or ndarray of shape (n_thresholds,)
        From 0 to 1 (best). It is 1 if there are neither true nor predicted objects.

    Examples
    --------
    >>> from skexpert.metrics import instance_f1_score
    >>> y_true, y_pred = [[1, 1, 0, 2, 0, 3]], [[7, 7, 7, 0, 0, 0]]
    >>> instance_f1_score(y_true, y_pred, iou_threshold=[0.5, 0.75])
    array([0.5, 0. ])
    """
    return _compute_at_thresholds(attrgetter("f1"), y_true, y_pred, iou_threshold, unlabeled)


def count_matches(samples: Sequence[Overlaps], iou_threshold: float) -> MatchCounts:
    """Count the matched, missed and false objects of all ``samples``."""
    results = [match_overlaps(overlaps, iou_threshold) for overlaps in samples]
    return MatchCounts(
        matched_count=sum(len(matches.iou) for matches in results),
        missed_count=sum(len(matches.missed_ids) for matches in results),
        false_count=sum(len(matches.false_ids) for matches in results),
    )


def _compute_at_thresholds(
    get_score: Callable[[MatchCounts], float],
    y_true: Samples,
    y_pred: Samples,
    iou_threshold: float | Sequence[float],
    unlabeled: float | None,
) -> Any:
    """Return a float for one ``iou_threshold``, and an array for a sequence."""
    thresholds = np.atleast_1d(iou_threshold).tolist()
    if not thresholds:
        raise ValueError("iou_threshold is empty.")
    for threshold in thresholds:
        check_iou_threshold(threshold)
    samples = count_overlaps(y_true, y_pred, unlabeled)
    scores = [get_score(count_matches(samples, threshold)) for threshold in thresholds]
    return np.array(scores) if np.ndim(iou_threshold) else scores[0]
