"""A metric at its best threshold."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from .._core.typing import Samples
from ._pixels import pixel_error
from ._warping import split_merge_error, warping_error

_WARPING_METRICS = (warping_error, split_merge_error)


class BestThreshold(NamedTuple):
    """A metric's best value, and the threshold that gives it."""

    score: float
    threshold: float


def get_score_sign(metric: Callable[..., Any]) -> int:
    """Return -1 for the metrics that are errors, else 1."""
    return -1 if _unwrap_partial(metric) in (pixel_error, *_WARPING_METRICS) else 1


def _unwrap_partial(metric: Callable[..., Any]) -> Callable[..., Any]:
    return metric.func if isinstance(metric, partial) else metric


def best_threshold(
    metric: Callable[..., Any],
    y_true: Samples,
    probabilities: Samples,
    thresholds: Iterable[float] | None = None,
    **options: Any,
) -> BestThreshold:
    """Return a metric's best value over some thresholds: the lowest error or the highest score.

    One threshold serves all samples. If it is chosen on test data, the score is optimistic.

    Parameters
    ----------
    metric : callable
        One of this module's metrics.
    y_true : label image, or sequence of label images or volumes
        The ground truth.
    probabilities : like ``y_true``
        The probabilities of the positive class, or of each class along a last axis.
    thresholds : sequence of float, optional
        By default 0, 0.1, ..., 1, as in the ISBI 2012 challenge; for the warping errors 0.1,
        ..., 0.9, since a result that is all membrane splits and merges nothing. Ties go to the
        first threshold.
    **options
        Passed to ``metric``.

    Returns
    -------
    score : float
        The metric's best value.
    threshold : float
        The threshold that gives it.
    """
    if thresholds is None:
        is_warping = _unwrap_partial(metric) in _WARPING_METRICS
        thresholds = [tenths / 10 for tenths in (range(1, 10) if is_warping else range(11))]
    thresholds = list(map(float, thresholds))
    if not thresholds:
        raise ValueError("thresholds is empty.")
    results = [
        BestThreshold(metric(y_true, probabilities, threshold=t, **options), t) for t in thresholds
    ]
    return max(results, key=lambda result: get_score_sign(metric) * result.score)
