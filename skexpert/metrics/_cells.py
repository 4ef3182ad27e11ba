"""The Rand and information scores of cells, given as ids or by the membranes between them."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr

from .._core.runtime.opencv import label_connected_components
from .._core.typing import Samples
from ._inputs import MetricInputs, check_metric_inputs
from ._label_encoding import are_cell_ids
from ._overlaps import Overlaps, count_overlaps, count_sample_overlaps
from ._topology import grow_cells

#: The value of the pixels in the queue of `grow_cells`.
_QUEUED = -2


def v_rand(
    y_true: Samples,
    y_pred: Samples,
    *,
    instances: bool | None = None,
    thin: bool = True,
    pos_label: float | None = None,
    threshold: float | None = None,
    unlabeled: float | None = -1,
    n_jobs: int | None = None,
) -> float:
    """Return the foreground-restricted Rand F-score of the ISBI 2012 challenge.

    Cells are the 4-connected regions between membranes. Only pixels inside true cells count, and
    each of them that is predicted as membrane is a segment of its own. Sections are scored one by
    one and averaged. Images with one id per cell are scored too.

    Parameters
    ----------
    y_true : label image, or sequence of label images or volumes
        A list may mix sizes. The last two axes are the section's.
    y_pred : like ``y_true``
        Labels, or probabilities if there is a ``threshold``.
    instances : bool, optional
        Whether both hold one id per cell, with 0 outside the cells. Each sample is then scored
        as a whole, also a volume. By default, ids are recognized by their values.
    thin : bool, default=True
        Whether to thin the predicted membranes to one pixel first, so that their width is ignored.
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
        From 0 to 1 (best).

    References
    ----------
    Arganda-Carreras et al. (2015), Crowdsourcing the creation of image segmentation algorithms
    for connectomics. Frontiers in Neuroanatomy 9:142.
    """
    if _has_cell_ids(y_true, y_pred, instances, pos_label, threshold, unlabeled):
        return score_cell_ids(count_overlaps(y_true, y_pred, unlabeled))["v_rand"]
    inputs = check_metric_inputs(y_true, y_pred, pos_label, threshold, unlabeled)
    return _average_section_scores(_compute_rand_score, inputs, thin, n_jobs)


def v_info(
    y_true: Samples,
    y_pred: Samples,
    *,
    instances: bool | None = None,
    thin: bool = True,
    pos_label: float | None = None,
    threshold: float | None = None,
    unlabeled: float | None = -1,
    n_jobs: int | None = None,
) -> float:
    """Return the foreground-restricted information F-score of the ISBI 2012 challenge.

    It is the mutual information of the true and the predicted cells, divided by their mean entropy.

    Parameters
    ----------
    y_true : label image, or sequence of label images or volumes
        A list may mix sizes. The last two axes are the section's.
    y_pred : like ``y_true``
        Labels, or probabilities if there is a ``threshold``.
    instances : bool, optional
        Whether both hold one id per cell, with 0 outside the cells. Each sample is then scored
        as a whole, also a volume. By default, ids are recognized by their values.
    thin : bool, default=True
        Whether to thin the predicted membranes to one pixel first, so that their width is ignored.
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
        From 0 to 1 (best).
    """
    if _has_cell_ids(y_true, y_pred, instances, pos_label, threshold, unlabeled):
        return score_cell_ids(count_overlaps(y_true, y_pred, unlabeled))["v_info"]
    inputs = check_metric_inputs(y_true, y_pred, pos_label, threshold, unlabeled)
    return _average_section_scores(_compute_information_score, inputs, thin, n_jobs)


def score_cell_ids(samples: Sequence[Overlaps]) -> dict[str, float]:
    """Return the means of "v_rand" and "v_info" over the samples that have true objects."""
    sizes = [_get_segment_sizes(overlaps) for overlaps in samples if len(overlaps.true_ids)]
    if not sizes:
        raise ValueError("y_true has no cells: all of it is 0 or unlabeled.")
    return {
        "v_rand": float(np.mean([_compute_rand_score(*sample) for sample in sizes])),
        "v_info": float(np.mean([_compute_information_score(*sample) for sample in sizes])),
    }


def _has_cell_ids(
    y_true: Samples,
    y_pred: Samples,
    instances: bool | None,
    pos_label: float | None,
    threshold: float | None,
    unlabeled: float | None,
) -> bool:
    """Return whether the arguments of `v_rand` or `v_info` hold ids, as opposed to membranes."""
    if pos_label is not None or threshold is not None:
        if instances:
            raise ValueError("pos_label and threshold describe membranes, but instances=True.")
        return False
    return are_cell_ids(y_true, y_pred, unlabeled) if instances is None else instances


def pad_section(section: NDArray) -> NDArray:
    """Return a C-ordered copy with one pixel of zero padding. Its flat indices must fit int32."""
    if (section.shape[0] + 2) * (section.shape[1] + 2) >= 2**31:
        raise ValueError(f"A section of shape {section.shape} exceeds the limit of 2**31 pixels.")
    return np.pad(np.ascontiguousarray(section), 1)


def thin_borders(cells: NDArray, borders: NDArray) -> NDArray:
    """Grow labeled ``cells`` into the mask ``borders``, leaving one-pixel watershed lines of 0."""
    labels = pad_section(cells - borders)
    is_cell = labels > 0
    touches_cell = is_cell[:-2, 1:-1] | is_cell[2:, 1:-1] | is_cell[1:-1, :-2] | is_cell[1:-1, 2:]
    frontier = pad_section(borders & touches_cell)
    labels[frontier] = _QUEUED
    queue = np.empty(np.count_nonzero(borders), np.int32)
    head = 0
    tail = int(np.count_nonzero(frontier))
    queue[:tail] = np.flatnonzero(frontier)
    while head < tail:
        head, tail = grow_cells(labels.reshape(-1), labels.shape[1], queue, head, tail)
    return labels[1:-1, 1:-1].clip(0)


def _average_section_scores(
    compute_score: Callable[[NDArray, NDArray, NDArray, int], float],
    inputs: MetricInputs,
    thin: bool,
    n_jobs: int | None,
) -> float:
    """Return the mean over the sections with cells of ``compute_score`` of their segment sizes."""

    def score_section(truth: NDArray, prediction: NDArray) -> float | None:
        is_labeled = inputs.is_labeled(truth)
        borders = inputs.is_predicted_positive(prediction)
        is_true_cell = is_labeled & (truth != inputs.positive_label)
        if not is_true_cell.any():
            return None
        predicted_cells = label_connected_components(is_labeled & ~borders)
        if thin:
            predicted_cells = thin_borders(predicted_cells, is_labeled & borders)
        true_cells = label_connected_components(is_true_cell)
        overlaps = count_sample_overlaps(true_cells, predicted_cells, unlabeled=None)
        return compute_score(*_get_segment_sizes(overlaps))

    scores = [score for score in inputs.map_sections(score_section, n_jobs) if score is not None]
    if not scores:
        raise ValueError(f"y_true has no cells: all of it is membrane ({inputs.positive_label}).")
    return float(np.mean(scores))


def _get_segment_sizes(overlaps: Overlaps) -> tuple[NDArray, NDArray, NDArray, int]:
    """Return the sizes of the overlaps, the true cells and the predicted cells, and a count.

    Pixels outside the true cells are ignored. The count is that of the others outside the predicted
    cells, each of which is a segment of its own.
    """
    intersections = overlaps.intersections.astype(float)
    predicted_sizes = np.bincount(overlaps.predicted_indices, intersections)
    singleton_count = int(overlaps.true_sizes.sum() - overlaps.intersections.sum())
    return intersections, overlaps.true_sizes.astype(float), predicted_sizes, singleton_count


def _compute_rand_score(
    overlap_sizes: NDArray, true_sizes: NDArray, predicted_sizes: NDArray, singleton_count: int
) -> float:
    """Return the Rand F-score, given the results of `_get_segment_sizes`."""
    shared_pair_count = np.sum(overlap_sizes**2) + singleton_count
    predicted_pair_count = np.sum(predicted_sizes**2) + singleton_count
    return 2 * shared_pair_count / (np.sum(true_sizes**2) + predicted_pair_count)


def _compute_information_score(
    overlap_sizes: NDArray, true_sizes: NDArray, predicted_sizes: NDArray, singleton_count: int
) -> float:
    """Return the normalized mutual information, given the results of `_get_segment_sizes`."""
    pixel_count = true_sizes.sum()
    singleton_entropy = singleton_count * entr(1 / pixel_count)
    true_entropy = entr(true_sizes / pixel_count).sum()
    predicted_entropy = entr(predicted_sizes / pixel_count).sum() + singleton_entropy
    joint_entropy = entr(overlap_sizes / pixel_count).sum() + singleton_entropy
    entropy_sum = true_entropy + predicted_entropy
    if not entropy_sum:
        return 1.0
    return float(np.clip(2 - 2 * joint_entropy / entropy_sum, 0, 1))
