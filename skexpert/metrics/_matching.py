"""One-to-one matching of true and predicted objects by their intersection over union."""

from numbers import Real
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from .._core.typing import Array
from ._overlaps import Overlaps, count_overlaps

#: The number of integer steps to which the assignment rounds an IoU of 1.
_IOU_STEP_COUNT = 2**16
#: The approximate number of edges per assignment, whose time is quadratic in it.
_BATCH_EDGE_COUNT = 1024


class ObjectMatches(NamedTuple):
    """The result of `match_objects`.

    Parameters
    ----------
    true_ids : ndarray of shape (n_matches,)
        The true object of each match, in increasing order.
    predicted_ids : ndarray of shape (n_matches,)
        The predicted object of each match.
    iou : ndarray of shape (n_matches,)
        The intersection over union of each match.
    missed_ids : ndarray
        The true objects without a match (false negatives).
    false_ids : ndarray
        The predicted objects without a match (false positives).
    """

    true_ids: NDArray
    predicted_ids: NDArray
    iou: NDArray
    missed_ids: NDArray
    false_ids: NDArray


def match_objects(
    y_true: Array | ArrayLike,
    y_pred: Array | ArrayLike,
    *,
    iou_threshold: float = 0.5,
    unlabeled: float | None = -1,
) -> ObjectMatches:
    """Match the true and the predicted objects of one image or volume, one to one.

    The matching has as many pairs as possible and, among such matchings, the largest total IoU.

    Parameters
    ----------
    y_true : array-like or Image of shape (*spatial)
        One id per object, and 0 for the background.
    y_pred : like ``y_true``
        The predicted ids, which need not equal the true ones.
    iou_threshold : float, default=0.5
        Two objects can match if their intersection over union exceeds this.
    unlabeled : int or None, default=-1
        Pixels with this value in ``y_true`` are ignored. A predicted object that lies mostly on
        them is not counted as false.

    Returns
    -------
    ObjectMatches
        The ids of the matched, missed and false objects.

    Examples
    --------
    >>> from skexpert.metrics import match_objects
    >>> matches = match_objects([[1, 1, 0, 2, 0, 0]], [[7, 7, 7, 0, 0, 9]])
    >>> matches.predicted_ids.tolist(), matches.missed_ids.tolist(), matches.false_ids.tolist()
    ([7], [2], [9])
    """
    check_iou_threshold(iou_threshold)
    (overlaps,) = count_overlaps([y_true], [y_pred], unlabeled)
    return match_overlaps(overlaps, iou_threshold)


def check_iou_threshold(iou_threshold: object) -> None:
    """Raise ValueError unless ``iou_threshold`` is a number in [0, 1)."""
    if not (isinstance(iou_threshold, Real) and 0 <= float(iou_threshold) < 1):
        raise ValueError(f"iou_threshold must be at least 0 and below 1, got {iou_threshold!r}.")


def match_overlaps(overlaps: Overlaps, iou_threshold: float) -> ObjectMatches:
    """Return `match_objects` for the ``overlaps`` of one sample."""
    iou = overlaps.compute_iou()
    pairs = np.flatnonzero(iou > iou_threshold)
    rows = overlaps.true_indices[pairs]
    columns = overlaps.predicted_indices[pairs]
    # Above an IoU of 0.5 no object has two candidates.
    is_match = (np.bincount(rows)[rows] == 1) & (np.bincount(columns)[columns] == 1)
    contested = np.flatnonzero(~is_match)
    for batch in _batch_independent_edges(rows[contested], columns[contested]):
        edges = contested[batch]
        is_match[edges] = _solve_assignment(rows[edges], columns[edges], iou[pairs[edges]])
    is_false = ~overlaps.is_mostly_unlabeled
    is_false[columns[is_match]] = False
    return ObjectMatches(
        true_ids=overlaps.true_ids[rows[is_match]],
        predicted_ids=overlaps.predicted_ids[columns[is_match]],
        iou=iou[pairs[is_match]],
        missed_ids=np.delete(overlaps.true_ids, rows[is_match]),
        false_ids=overlaps.predicted_ids[is_false],
    )


def _batch_independent_edges(rows: NDArray, columns: NDArray) -> list[NDArray]:
    """Split the edges of a bipartite graph into batches of complete connected components."""
    if not len(rows):
        return []
    column_nodes = rows.max() + 1 + columns
    shape = (column_nodes.max() + 1,) * 2
    graph = sparse.coo_array((np.ones(len(rows), bool), (rows, column_nodes)), shape)
    components = sparse.csgraph.connected_components(graph, directed=False)[1][rows]
    order = components.argsort(kind="stable")
    components = components[order]
    starts = np.unique(components.searchsorted(components[::_BATCH_EDGE_COUNT]))
    return np.split(order, starts[1:])


def _solve_assignment(rows: NDArray, columns: NDArray, iou: NDArray) -> NDArray:
    """Return the mask of the edges in the maximum matching that has the largest sum of ``iou``."""
    rows = np.unique_inverse(rows).inverse_indices
    columns = np.unique_inverse(columns).inverse_indices
    row_count = rows.max() + 1
    column_count = columns.max() + 1
    # Each row has a column of its own for staying unmatched, which costs more than all edges.
    all_rows = np.arange(row_count)
    unmatched_costs = np.full(row_count, (row_count + 1.0) * _IOU_STEP_COUNT)
    costs = np.concatenate([1 + np.rint((1 - iou) * _IOU_STEP_COUNT), unmatched_costs])
    edges = np.concatenate([rows, all_rows]), np.concatenate([columns, column_count + all_rows])
    graph = sparse.csr_array((costs, edges))
    _, assigned_columns = sparse.csgraph.min_weight_full_bipartite_matching(graph)
    return assigned_columns[rows] == columns
