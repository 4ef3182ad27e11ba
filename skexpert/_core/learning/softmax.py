"""The softmax and its cross-entropy in NumPy. ``softmax.pxd`` has the compiled softmax."""

from functools import reduce

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax


def compute_softmax(
    scores: NDArray, axis: int, *, min_log_ratio: float | None = None, out: NDArray | None = None
) -> NDArray:
    """Return the softmax of floating-point ``scores`` along ``axis``.

    To avoid slow subnormal numbers, a score below its sample's maximum plus ``min_log_ratio``
    (negative) is clipped to that bound. ``out`` receives the result, and may be ``scores``.
    """
    out = np.subtract(scores, scores.max(axis=axis, keepdims=True), out=out)
    if min_log_ratio is not None:
        np.maximum(out, min_log_ratio, out=out)
    np.exp(out, out=out)
    if axis in (-1, out.ndim - 1):
        out /= out.sum(axis=-1, keepdims=True)
    else:
        # ndarray.sum would add a single sample's classes in another order than a batch's.
        out /= np.expand_dims(reduce(np.add, np.moveaxis(out, axis, 0)), axis)
    return out


def compute_calibration_loss(
    scores: NDArray, targets: NDArray, slope: float, offsets: NDArray, weights: NDArray | float = 1
) -> tuple[float, float, NDArray]:
    """Return the summed cross-entropy of ``softmax(slope * scores + offsets)``, and its gradient.

    ``scores`` and the target probabilities ``targets`` have shape (n_classes, n_samples);
    ``offsets`` has one value per class and ``weights`` one per sample. The result is the loss,
    its derivative with respect to ``slope``, and its gradient with respect to ``offsets``.
    """
    log_probabilities = log_softmax(slope * scores + offsets[:, np.newaxis], axis=0)
    residuals = (np.exp(log_probabilities) - targets) * weights
    loss = -(log_probabilities * targets * weights).sum()
    return loss, (residuals * scores).sum(), residuals.sum(axis=1)
