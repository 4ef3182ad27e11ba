"""Sampling of labeled pixels, cross-validation folds of labels, and class priors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core.labels import Labels, SparseLabels, count_class_pixels, iter_label_chunks
from .._core.lazy.points import compute_point_bounding_box
from .._core.lazy.regions import Region
from .._core.learning.calibration import compute_default_decision_weights
from .._core.validation import find_classes
from ._sample_weights import Weights, sum_class_weights
from ._scribbles import find_occupied_indices, is_scribbled

#: The values that a ``class_prior`` parameter accepts.
type ClassPriorLike = str | dict[int, float] | ArrayLike

_MAX_CLASSES = 64
#: The number of contiguous runs of each class's pixels that `split_labels` gives to each fold.
_RUNS_PER_FOLD = 4


class ClassBalance(NamedTuple):
    """The sorted label values, their pixel counts and priors, and whether they are scribbles.

    ``totals`` are the counts, weighted by any ``sample_weight``.
    """

    classes: NDArray
    counts: NDArray
    is_scribbled: bool
    prior: NDArray
    totals: NDArray

    def compute_decision_weights(self) -> NDArray:
        """Return the decision weights to use until, or unless, calibration chooses them.

        Scores fitted on scribbles are no calibrated likelihoods, so a small prior would overrule
        them everywhere. The weights cancel the prior, which then affects only the probabilities.
        """
        if self.is_scribbled:
            return self.prior.max() / self.prior
        return compute_default_decision_weights(self.prior)


def check_class_count(n_classes: int) -> None:
    """Raise ValueError for more classes than the convolutional segmenters can learn."""
    if n_classes > _MAX_CLASSES:
        raise ValueError(
            f"The labels have {n_classes:,} different values, over the limit of {_MAX_CLASSES} "
            "classes. They may be an image, a mask with smoothed edges, or one id per object, "
            "which InstanceSegmenter learns."
        )


def sample_labeled_pixels(
    labels: Sequence[Labels],
    classes: NDArray,
    counts: NDArray,
    max_count: int,
    rng: np.random.Generator,
) -> list[NDArray]:
    """Sample up to about ``max_count`` labeled pixels, as sorted flat indices per image.

    Each class's quota is proportional to the square root of its count, which favors rare classes.
    """
    quotas = np.zeros(len(classes), int)
    order = np.argsort(counts, kind="stable")
    for rank, k in enumerate(order):
        fraction = np.sqrt(counts[k]) / np.sqrt(counts[order[rank:]]).sum()
        quotas[k] = np.clip(round((max_count - quotas.sum()) * fraction), 1, counts[k])
    ranks = [
        np.sort(rng.choice(count, quota, replace=False, shuffle=False))
        for count, quota in zip(counts, quotas, strict=True)
    ]
    seen_counts = np.zeros(len(classes), int)
    sampled: list[list[NDArray]] = [[] for _ in labels]
    for i, offset, values in iter_label_chunks(labels):
        for k, value in enumerate(classes):
            members = np.flatnonzero(values == value)
            start, stop = ranks[k].searchsorted([seen_counts[k], seen_counts[k] + len(members)])
            sampled[i].append(offset + members[ranks[k][start:stop] - seen_counts[k]])
            seen_counts[k] += len(members)
    stored_indices = [np.sort(np.concatenate(parts)) for parts in sampled]
    return [
        label.indices[indices] if isinstance(label, SparseLabels) else indices
        for label, indices in zip(labels, stored_indices, strict=True)
    ]


def get_labels_at(label: Labels, pixels: NDArray) -> NDArray:
    """Return the labels of labeled pixels, given by their flat indices."""
    if isinstance(label, SparseLabels):
        return label.values[label.indices.searchsorted(pixels)]
    return label.flat[pixels]


def find_labeled_region(label: Labels, fill_value: int) -> tuple[Region, int]:
    """Return the labeled pixels' bounding box, or () if there are none, and their count."""
    if isinstance(label, SparseLabels):
        count = len(label.indices)
        return compute_point_bounding_box(label.points) if count else (), count
    is_labeled = label != fill_value
    occupied = find_occupied_indices(is_labeled)
    region = tuple(slice(int(axis[0]), int(axis[-1]) + 1) for axis in occupied if len(axis))
    return region, int(np.count_nonzero(is_labeled))


def assign_run_folds(ranks: NDArray, count: int, n_folds: int, n_runs: int) -> NDArray:
    """Return the folds of a class's pixels, given their ``ranks`` of ``count`` in raster order.

    Each fold gets ``n_runs`` contiguous runs, which keep most of the highly correlated neighbors
    together. A class's only pixel gets fold -1.
    """
    if count < 2:
        return np.full(len(ranks), -1)
    return ranks * min(n_folds * n_runs, count) // count % n_folds


def choose_fill_value(classes: NDArray, unlabeled: int | None) -> int:
    """Return a value for unlabeled pixels that fits in one integer dtype with ``classes``."""
    if unlabeled is not None and (unlabeled >= 0 or classes.dtype != np.uint64):
        return unlabeled
    return min(set(range(len(classes) + 1)) - set(classes.tolist()))


def split_labels(
    labels: Sequence[Labels], classes: NDArray, unlabeled: int, n_folds: int
) -> list[list[Labels]]:
    """Return, per fold, label images with only its pixels and those of single-pixel classes."""
    counts = count_class_pixels(labels, classes)
    seen_counts = np.zeros(len(classes), int)
    dtype = np.result_type(classes.dtype, np.min_scalar_type(unlabeled))
    stored = [label.values if isinstance(label, SparseLabels) else label for label in labels]
    folds = [[np.full(label.shape, unlabeled, dtype) for label in stored] for _ in range(n_folds)]
    for i, offset, values in iter_label_chunks(labels):
        for k, value in enumerate(classes):
            members = offset + np.flatnonzero(values == value)
            ranks = seen_counts[k] + np.arange(len(members))
            member_folds = assign_run_folds(ranks, counts[k], n_folds, _RUNS_PER_FOLD)
            seen_counts[k] += len(members)
            for fold_index, fold in enumerate(folds):
                fold[i].ravel()[members[(member_folds == fold_index) | (member_folds < 0)]] = value
    return [
        [
            replace(label, values=values, fill_value=unlabeled).select(values != unlabeled)
            if isinstance(label, SparseLabels)
            else values
            for label, values in zip(labels, fold, strict=True)
        ]
        for fold in folds
    ]


def compute_class_balance(
    labels: Sequence[Labels],
    unlabeled: int | None,
    class_prior: ClassPriorLike,
    weights: Sequence[Weights] | None = None,
) -> ClassBalance:
    """Count the classes, detect scribbles, and resolve the ``class_prior`` parameter."""
    classes = find_classes(labels, unlabeled)
    counts = count_class_pixels(labels, classes)
    is_declared_dense = isinstance(class_prior, str) and class_prior == "labels"
    has_scribbles = not is_declared_dense and is_scribbled(labels, unlabeled)
    totals = counts if weights is None else sum_class_weights(labels, weights, classes)
    prior = check_class_prior(class_prior, classes, totals, has_scribbles)
    return ClassBalance(classes, counts, has_scribbles, prior, totals)


def check_class_prior(
    class_prior: ClassPriorLike, classes: NDArray, counts: NDArray, has_scribbles: bool
) -> NDArray:
    """Validate ``class_prior``, and return each class's fraction of an image."""
    if isinstance(class_prior, str):
        is_balanced = class_prior == "balanced" or (class_prior == "auto" and has_scribbles)
        class_prior = np.ones(len(classes)) if is_balanced else counts
    elif isinstance(class_prior, dict):
        if missing := [value for value in classes.tolist() if value not in class_prior]:
            raise ValueError(f"class_prior has no entry for the classes {missing}.")
        class_prior = [class_prior[value] for value in classes.tolist()]
    prior = np.asarray(class_prior, dtype=float)
    if prior.shape != classes.shape or not (np.isfinite(prior) & (prior > 0)).all():
        raise ValueError(
            f"class_prior must hold a positive number for each of the classes {classes.tolist()}, "
            f"got {class_prior!r}."
        )
    return prior / prior.sum()
