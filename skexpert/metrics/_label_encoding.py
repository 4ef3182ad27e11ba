"""Detection of label images whose values do not denote the same classes."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage
from skimage.measure import label as label_regions

from .._core.label_checks import AmbiguousLabelsError, InstanceLabelsError
from .._core.label_checks._instances import find_single_objects
from .._core.object_ids import MASK_VALUES, is_mask_value
from .._core.typing import Samples
from ._inputs import MetricInputs, convert_to_arrays, find_labeled_values, format_labels
from ._value_counts import JointCounts, compute_joint_histogram, count_value_combinations

#: From this number of values on, a mismatch is not attributed to a few missing classes.
MANY_VALUES = 8

_CLASSES_REMEDY = "If the values are classes as they are, list them all in classes=."


def check_label_encoding(inputs: MetricInputs, classes: ArrayLike | None) -> None:
    """Raise `AmbiguousLabelsError` if a per-class score would only measure a change of encoding.

    Nothing is checked if ``classes`` lists every value, or if the predictions are probabilities.
    """
    is_declared = classes is not None and np.isin(inputs.classes, classes).all()
    if is_declared or inputs.threshold is not None or len(inputs.classes) < 2:
        return
    if inputs.classes.tolist()[0] == 0 and (len(inputs.classes) == 2 or inputs.pos_label == 0):
        return
    true_values = find_labeled_values(inputs.truths, inputs.unlabeled)
    predicted_values = find_labeled_values(inputs.predictions, None)
    values_text = (
        f"y_true holds the values {format_labels(true_values)} and y_pred "
        f"{format_labels(predicted_values)}"
    )
    if _has_renumbered_objects(inputs):
        raise InstanceLabelsError(
            f"{values_text}, which appear to be object ids: the same object has different values "
            "in the two.",
            "To score the objects, use instance_accuracy_score. To score the foreground, pass "
            f"y_true > 0 and y_pred > 0. {_CLASSES_REMEDY}",
        )
    if _are_encodings_incompatible(true_values.tolist(), predicted_values.tolist()):
        raise AmbiguousLabelsError(
            f"{values_text}, so they appear to encode the classes differently.",
            f"Use one encoding for both, such as binary masks. {_CLASSES_REMEDY}",
        )


def has_object_ids(labels: Sequence[NDArray], unlabeled: float | None) -> bool:
    """Return whether the label image with the most values has one object per nonzero value."""
    ranks = _rank_foreground_values(labels, unlabeled)
    value_count = ranks.max()
    if value_count < 2 or find_single_objects(ranks) is None:
        return False
    if value_count >= MANY_VALUES:
        return True
    # A few regions that all touch are the parts of one structure.
    return bool(ndimage.label(ranks, np.ones((3,) * ranks.ndim))[1] > 1)


def are_cell_ids(y_true: Samples, y_pred: Samples, unlabeled: float | None) -> bool:
    """Return whether both arguments hold one id per cell; raise if only one of them does."""
    arguments = {"y_true": y_true, "y_pred": y_pred}
    id_names = []
    mask_names = []
    for name, samples in arguments.items():
        labels = convert_to_arrays(samples, name)
        if any(label.dtype.kind == "f" for label in labels):
            labels = [np.rint(label) for label in labels]  # Later checks reject probabilities.
        histograms = [compute_joint_histogram(label) for label in labels]
        values = np.unique(np.concatenate([histogram.values[0] for histogram in histograms]))
        values = values[values != unlabeled]
        if len(values) > 2:
            is_many = len(values) >= MANY_VALUES
            if is_many or _has_one_object_per_value(list(map(np.asarray, labels)), unlabeled):
                id_names.append(name)
        elif len(values) == 2 and values[0] == 0 and is_mask_value(values[1], labels[0].dtype):
            mask_names.append(name)
    if id_names and mask_names:
        raise AmbiguousLabelsError(
            f"{id_names[0]} holds object ids, but {mask_names[0]} is a binary mask.",
            "Number its cells with skexpert.objects.label_objects, or set instances=True if it "
            "holds a single object.",
        )
    return bool(id_names)


def _has_one_object_per_value(labels: Sequence[NDArray], unlabeled: float | None) -> bool:
    """Return whether the label image with the most values has a component per nonzero value."""
    ranks = _rank_foreground_values(labels, unlabeled)
    return bool(ranks.max() >= 2 and label_regions(ranks).max() == ranks.max())


def _rank_foreground_values(labels: Sequence[NDArray], unlabeled: float | None) -> NDArray:
    """Return the label image with the most values, with its nonzero ones renumbered from 1."""
    sample_values = [find_labeled_values([label], unlabeled) for label in labels]
    label, values = max(zip(labels, sample_values, strict=True), key=lambda pair: len(pair[1]))
    values = values[values != 0]
    is_foreground = np.isin(label, values)
    ranks = np.zeros(label.shape, np.int32)
    ranks[is_foreground] = values.searchsorted(label[is_foreground]) + 1
    return ranks


def _is_in_raster_order(labels: Sequence[NDArray], unlabeled: float | None) -> bool:
    """Return whether many values first occur in increasing order, as component labeling gives."""
    ranks = _rank_foreground_values(labels, unlabeled)
    _, first_indices = np.unique(ranks[ranks > 0], return_index=True)
    return len(first_indices) >= MANY_VALUES and bool((np.diff(first_indices) > 0).all())


def _has_renumbered_objects(inputs: MetricInputs) -> bool:
    """Return whether either argument holds object ids that the other does not reproduce."""
    pairs = zip(inputs.truths, inputs.predictions, strict=True)
    confusions = [count_value_combinations(*pair) for pair in pairs]
    for position, labels in enumerate((inputs.truths, inputs.predictions)):
        is_mismatched = [
            flag
            for confusion in confusions
            for flag in _find_mismatched_values(confusion, position, inputs.unlabeled)
        ]
        if not any(is_mismatched):
            continue
        is_systematic = 2 * sum(is_mismatched) >= len(is_mismatched)
        if (is_systematic or _is_in_raster_order(labels, inputs.unlabeled)) and has_object_ids(
            labels, inputs.unlabeled
        ):
            return True
    return False


def _find_mismatched_values(
    confusion: JointCounts, position: int, unlabeled: float | None
) -> list[bool]:
    """Return, for each value, whether most of the foreground that it overlaps has other values.

    ``position`` selects the values of the ground truth (0) or of the prediction (1).
    """
    overlaps: Counter[int] = Counter()
    for pair, pixel_count in confusion.items():
        if 0 not in pair and unlabeled not in pair:
            overlaps[pair[position]] += pixel_count
    return [2 * confusion[value, value] < overlap for value, overlap in overlaps.items()]


def _are_encodings_incompatible(true_values: list[int], predicted_values: list[int]) -> bool:
    """Return whether two sorted lists of label values cannot be of one encoding.

    That is so if they have no nonzero value in common, differ by a constant offset, or are those
    of a binary mask and of an image with many values.
    """
    true_foreground = set(true_values) - {0}
    predicted_foreground = set(predicted_values) - {0}
    if not (true_foreground and predicted_foreground):
        return False
    if true_foreground.isdisjoint(predicted_foreground):
        return True
    shorter, longer = sorted((true_values, predicted_values), key=len)
    if len(shorter) == len(longer):
        offsets = {first - second for first, second in zip(shorter, longer, strict=True)}
        return len(offsets) == 1 and 0 not in offsets
    is_mask = len(shorter) == 2 and shorter[0] == 0 and shorter[1] in MASK_VALUES
    return is_mask and len(longer) > MANY_VALUES
