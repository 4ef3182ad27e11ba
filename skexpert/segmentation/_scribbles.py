"""Telling scribbles from dense masks and from randomly sampled labels."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._core.labels import Labels, SparseLabels, iter_label_chunks

#: The in-plane offsets between adjacent pixels.
_NEIGHBOR_OFFSETS = ((0, 1), (1, 0), (1, 1), (1, -1))
#: In clustered labels, this fraction more pairs than by chance have both pixels labeled.
_MIN_CLUSTERING = 0.1
#: Strokes of different classes touch in under this fraction of their boundary pairs.
_MAX_CONTACT_FRACTION = 0.05
#: The widest unlabeled outline between the regions of a dense mask, in pixels.
_MAX_OUTLINE_WIDTH = 16
#: The least fraction of a region's boundary beyond which an outline leads to another class.
_MIN_ENCLOSED_FRACTION = 0.6
#: The least mean run length of a mask's largest class, in widths of the outline.
_MIN_RUN_TO_OUTLINE_RATIO = 2
#: The number of labeled pixels in which outlines are measured.
_MAX_OUTLINE_PIXELS = 2**21


class _PairCounts(NamedTuple):
    """Counts over the pairs of adjacent pixels at one offset."""

    labeled_fraction: float
    labeled_ends: int
    both_labeled: int
    different_classes: int


def find_occupied_indices(mask: NDArray) -> list[NDArray]:
    """Return, for each axis, the indices at which ``mask`` has a true pixel."""
    axes = range(mask.ndim)
    return [np.flatnonzero(mask.any(axis=tuple(a for a in axes if a != axis))) for axis in axes]


def is_scribbled(labels: Sequence[Labels], unlabeled: int | None) -> bool:
    """Return whether labels are strokes, whose pixel counts do not estimate the class prior.

    Strokes are clustered, unlike randomly sampled pixels. Their classes seldom meet, directly or
    across an unlabeled outline, unlike those of a densely labeled region. A volume is measured in
    the fewest sections that hold all its labels.
    """
    if unlabeled is None or any(getattr(label, "is_subsampled", False) for label in labels):
        return False
    pair_count = chance_count = joined_count = contact_count = 0.0
    for label in labels:
        if isinstance(label, SparseLabels):
            pairs = _iter_sparse_pairs(label)
        else:
            pairs = _iter_pairs(label, unlabeled)
        for counts in pairs:
            pair_count += counts.labeled_ends / 2
            chance_count += counts.labeled_ends / 2 * counts.labeled_fraction
            joined_count += counts.both_labeled
            contact_count += counts.different_classes
    is_clustered = joined_count - chance_count > _MIN_CLUSTERING * pair_count
    is_separated = contact_count < _MAX_CONTACT_FRACTION * (pair_count - joined_count)
    return bool(is_clustered and is_separated and not _is_outlined_mask(labels, unlabeled))


def _iter_pairs(label: NDArray, unlabeled: int) -> Iterator[_PairCounts]:
    """Yield the pair counts of a dense label array at each of `_NEIGHBOR_OFFSETS`."""
    is_labeled = label != unlabeled
    if not is_labeled.any():
        return
    if label.ndim == 3:  # Entirely unlabeled sections do not count.
        occupied = find_occupied_indices(is_labeled)
        axis = int(np.argmin(list(map(len, occupied))))
        label = np.moveaxis(label, axis, 0)[occupied[axis]]
        is_labeled = label != unlabeled
    slices = {0: slice(None), 1: slice(1, None), -1: slice(None, -1)}
    for dy, dx in _NEIGHBOR_OFFSETS:
        first = (..., slices[dy], slices[dx])
        second = (..., slices[-dy], slices[-dx])
        is_joined = is_labeled[first] & is_labeled[second]
        yield _PairCounts(
            np.count_nonzero(is_labeled) / label.size,
            int(np.count_nonzero(is_labeled[first]) + np.count_nonzero(is_labeled[second])),
            int(np.count_nonzero(is_joined)),
            int(np.count_nonzero(is_joined & (label[first] != label[second]))),
        )


def find_plane_axes(points: NDArray) -> tuple[list[int], int]:
    """Return the in-plane axes of the fewest sections that hold ``points``, and their count."""
    if len(points) == 2:
        return [0, 1], 1
    count, axis = min((len(np.unique(values)), axis) for axis, values in enumerate(points))
    return [other for other in range(3) if other != axis], count


def _iter_sparse_pairs(label: SparseLabels) -> Iterator[_PairCounts]:
    """Yield what `_iter_pairs` yields for the equivalent dense array."""
    if not len(label.indices):
        return
    points = label.points
    axes, section_count = find_plane_axes(points)
    plane_shape = np.array([[label.shape[axis]] for axis in axes])
    strides = [math.prod(label.shape[axis + 1 :]) for axis in axes]
    labeled_fraction = len(label.indices) / (section_count * plane_shape.prod())
    for offset in np.array(_NEIGHBOR_OFFSETS):
        has_next, has_previous = (
            ((moved >= 0) & (moved < plane_shape)).all(axis=0)
            for moved in (points[axes] + offset[:, None], points[axes] - offset[:, None])
        )
        targets = label.indices[has_next] + offset @ strides
        positions = label.indices.searchsorted(targets).clip(max=len(label.indices) - 1)
        is_joined = label.indices[positions] == targets
        is_different = is_joined & (label.values[positions] != label.values[has_next])
        end_count = has_next.sum() + has_previous.sum()
        yield _PairCounts(labeled_fraction, end_count, is_joined.sum(), is_different.sum())


def _is_outlined_mask(labels: Sequence[Labels], unlabeled: int) -> bool:
    """Return whether labels are filled regions that only a narrow unlabeled outline separates."""
    parts = []
    remaining_count = _MAX_OUTLINE_PIXELS
    for i, offset, values in iter_label_chunks(labels):
        label = labels[i]
        stored = np.flatnonzero(values != unlabeled)[:remaining_count]
        if len(stored):
            indices = label.indices[stored] if isinstance(label, SparseLabels) else offset + stored
            points = np.array(np.unravel_index(indices, label.shape))
            for axis in find_plane_axes(points)[0]:
                parts.append(_measure_runs(points, values[stored], axis, label.shape[axis]))
        remaining_count -= len(stored)
        if not remaining_count:
            break
    run_values, lengths, gaps = (np.concatenate(columns) for columns in zip(*parts, strict=True))
    _, run_classes = np.unique(run_values, return_inverse=True)
    is_largest_class = run_classes == np.bincount(run_classes, lengths).argmax()
    object_gaps = gaps[~is_largest_class]
    object_gaps = object_gaps[~np.isnan(object_gaps)]
    is_enclosed = object_gaps <= _MAX_OUTLINE_WIDTH
    if not is_enclosed.any() or is_enclosed.mean() < _MIN_ENCLOSED_FRACTION:
        return False
    # Parallel strokes are enclosed too, but they are no wider than the gaps between them.
    outline_width = max(np.median(object_gaps[is_enclosed]), 2)
    return bool(lengths[is_largest_class].mean() >= _MIN_RUN_TO_OUTLINE_RATIO * outline_width)


def _measure_runs(
    points: NDArray, values: NDArray, axis: int, axis_length: int
) -> tuple[NDArray, NDArray, NDArray]:
    """Return the value and length of each run along ``axis``, and its gap to the next class.

    The gap is infinite if no other class comes next, and NaN if the run ends at the image's border.
    """
    lines = np.delete(points, axis, axis=0)
    order = np.lexsort([points[axis], *lines])
    positions = points[axis, order]
    values = values[order]
    is_same_line = (np.diff(lines[:, order]) == 0).all(axis=0)
    gaps = np.append(np.where(is_same_line, np.diff(positions) - 1, np.inf), np.inf)
    is_same_class = np.append(values[1:] == values[:-1], False)
    ends = np.flatnonzero((gaps > 0) | ~is_same_class)
    gaps[is_same_class] = np.inf
    gaps[positions == axis_length - 1] = np.nan
    return values[ends], np.diff(ends, prepend=-1), gaps[ends]
