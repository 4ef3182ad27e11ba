"""The warping error: the disagreement that no shift of the boundaries removes."""

from itertools import combinations

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from .._core.runtime.threads import raise_if_cancelled
from .._core.typing import Samples
from ._cells import pad_section
from ._inputs import MetricInputs, check_metric_inputs
from ._topology import flip_simple_points

#: The pixels that are visited between two checks for cancellation.
_BATCH_PIXEL_COUNT = 2**22
#: The offsets of the 8 neighbors, clockwise from the top: the even ones are 4-adjacent.
_NEIGHBOR_OFFSETS = np.array([(-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1)])


def warping_error(
    y_true: Samples,
    y_pred: Samples,
    *,
    pos_label: float | None = None,
    threshold: float | None = None,
    unlabeled: float | None = -1,
    n_jobs: int | None = None,
) -> float:
    """Return the fraction of pixels that differ after warping the truth onto the prediction.

    Section by section, mismatched pixels of the truth are flipped, the most confident prediction
    first, wherever that keeps its topology (cells are 4-connected, membranes 8-connected, and a
    membrane surrounds the image). What remains are splits, mergers, and added or lost cells and
    holes; `split_merge_error` counts the first two alone.

    Parameters
    ----------
    y_true : label image, or sequence of label images or volumes
        A list may mix sizes. The last two axes are the section's.
    y_pred : like ``y_true``
        Labels, or probabilities if there is a ``threshold``.
    pos_label : int, optional
        The label of membranes. By default, the higher of two.
    threshold : float, optional
        ``y_pred`` holds probabilities, of membrane or of each class along a last axis, and a
        membrane is predicted where its probability exceeds this.
    unlabeled : int or None, default=-1
        Pixels with this value in ``y_true`` are treated as outside the image.
    n_jobs : int, optional
        The number of threads. None uses every core.

    Returns
    -------
    float
        From 0 (best) to 1.

    References
    ----------
    Jain et al. (2010), Boundary learning by optimization with topological constraints. CVPR.
    """
    inputs = check_metric_inputs(y_true, y_pred, pos_label, threshold, unlabeled)
    return _compute_warping_error(inputs, n_jobs, splits_and_mergers_only=False)


def split_merge_error(
    y_true: Samples,
    y_pred: Samples,
    *,
    pos_label: float | None = None,
    threshold: float | None = None,
    unlabeled: float | None = -1,
    n_jobs: int | None = None,
) -> float:
    """Return the warping error as the ISBI 2012 challenge counts it: splits and mergers only.

    Of the pixels that `warping_error` counts, these are the ones whose flip would split a cell
    or merge two cells.

    Parameters
    ----------
    y_true : label image, or sequence of label images or volumes
        A list may mix sizes. The last two axes are the section's.
    y_pred : like ``y_true``
        Labels, or probabilities if there is a ``threshold``.
    pos_label : int, optional
        The label of membranes. By default, the higher of two.
    threshold : float, optional
        ``y_pred`` holds probabilities, of membrane or of each class along a last axis, and a
        membrane is predicted where its probability exceeds this.
    unlabeled : int or None, default=-1
        Pixels with this value in ``y_true`` are treated as outside the image.
    n_jobs : int, optional
        The number of threads. None uses every core.

    Returns
    -------
    float
        From 0 (best) to 1.
    """
    inputs = check_metric_inputs(y_true, y_pred, pos_label, threshold, unlabeled)
    return _compute_warping_error(inputs, n_jobs, splits_and_mergers_only=True)


def _compute_warping_error(
    inputs: MetricInputs, n_jobs: int | None, *, splits_and_mergers_only: bool
) -> float:
    """Return the fraction of the labeled pixels of all sections that are topological errors."""

    def count_errors(truth: NDArray, prediction: NDArray) -> tuple[int, int]:
        # Ties in confidence are visited in column-major order, as in the challenge's program.
        truth, prediction = truth.T, prediction.T
        is_labeled = inputs.is_labeled(truth)
        cells = pad_section(is_labeled & (truth != inputs.positive_label))
        is_mismatch = cells != pad_section(is_labeled & ~inputs.is_predicted_positive(prediction))
        order = np.flatnonzero(is_mismatch)
        if inputs.threshold is not None:
            margins = prediction[is_mismatch[1:-1, 1:-1]].astype(float) - inputs.threshold
            order = order[np.argsort(-np.abs(margins), kind="stable")]
        remaining = _warp_cells(cells, order)
        labeled_count = int(np.count_nonzero(is_labeled))
        if splits_and_mergers_only:
            return _count_splits_and_mergers(cells, remaining), labeled_count
        return len(remaining), labeled_count

    error_count, pixel_count = np.sum(inputs.map_sections(count_errors, n_jobs), axis=0)
    return float(error_count / pixel_count)


def _find_gap_starts(is_cell: NDArray) -> NDArray:
    """Mark the 4-neighbors in a cell that a membrane separates from the next one, clockwise.

    ``is_cell`` has one row per pixel, and one column for each of `_NEIGHBOR_OFFSETS`.
    """
    edge_neighbors = is_cell[:, ::2]
    return edge_neighbors & ~(is_cell[:, 1::2] & np.roll(edge_neighbors, -1, axis=1))


#: All 256 neighborhoods; bit ``k`` of the index is neighbor ``k``.
_NEIGHBORHOODS = (np.arange(256)[:, np.newaxis] >> np.arange(8)) & 1 == 1
#: A pixel is a simple point if exactly one cell component and one membrane component touch it.
_IS_SIMPLE = _find_gap_starts(_NEIGHBORHOODS).sum(axis=1) == 1


def _warp_cells(cells: NDArray, order: NDArray) -> NDArray:
    """Flip the simple points among the flat indices ``order``, in place; return the others."""
    ranks = np.full(cells.size, -1, np.int32)
    ranks[order] = np.arange(len(order))
    is_pending = np.ones(len(order), np.uint8)
    image = cells.reshape(-1).view(np.uint8)
    is_simple = _IS_SIMPLE.view(np.uint8)
    while is_pending.any():
        for start in range(0, len(order), _BATCH_PIXEL_COUNT):
            raise_if_cancelled()
            stop = min(start + _BATCH_PIXEL_COUNT, len(order))
            flip_simple_points(
                image, cells.shape[1], order, ranks, is_pending, is_simple, start, stop
            )
    return order[ranks[order] >= 0]


def _count_splits_and_mergers(cells: NDArray, pixels: NDArray) -> int:
    """Count the flat indices ``pixels`` whose flip would split a cell or merge two cells."""
    neighbors = pixels[:, np.newaxis] + _NEIGHBOR_OFFSETS @ (cells.shape[1], 1)
    is_cell = cells.ravel()[pixels]

    cell_ids = ndimage.label(cells)[0].ravel()[neighbors[~is_cell, ::2]]
    is_merger = ((cell_ids > 0) & (cell_ids < cell_ids.max(axis=1, keepdims=True))).any(axis=1)

    # In the plane, a new membrane pixel splits its cell exactly if it closes a loop of membrane.
    membrane_ids = ndimage.label(~cells, np.ones((3, 3)))[0].ravel()[neighbors[is_cell]]
    next_ids = np.maximum(membrane_ids[:, 1::2], np.roll(membrane_ids[:, ::2], -1, axis=1))
    gap_ids = _find_gap_starts(membrane_ids == 0) * next_ids
    is_split = np.any([(a > 0) & (a == b) for a, b in combinations(gap_ids.T, 2)], axis=0)
    return int(is_merger.sum() + is_split.sum())
