"""Validation of the arguments that all metrics share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core.exceptions import SampleError
from .._core.finite_values import check_finite
from .._core.image import Image
from .._core.object_ids import MASK_VALUES
from .._core.runtime.context import get_sample_name
from .._core.runtime.threads import get_thread_count, map_in_threads
from .._core.typing import Array, Samples
from .._core.validation import check_labels, find_label_values, split_samples

#: The number of label values that a message lists.
_MAX_FORMATTED_LABELS = 8
#: The rounding error that is accepted in probabilities outside [0, 1].
_PROBABILITY_TOLERANCE = 1e-3


@dataclass(frozen=True)
class MetricInputs:
    """Validated ground truths and predictions, one of each per sample.

    With a ``threshold``, the predictions are probabilities of ``pos_label``. ``weights`` gives
    the number of pixels that each element represents.
    """

    truths: list[NDArray]
    predictions: list[NDArray]
    classes: NDArray
    pos_label: float | None
    threshold: float | None
    unlabeled: float | None
    weights: list[NDArray] | None = None

    @property
    def positive_label(self) -> float:
        """The class that a binary metric scores."""
        if self.pos_label is not None:
            return self.pos_label
        if len(self.classes) > 2:
            raise ValueError(
                f"There are {len(self.classes)} classes, {format_labels(self.classes)}: "
                "set pos_label to the one to score (the membranes, for a metric on cells). "
                "If the values are object ids, pass binary masks such as labels > 0, or set "
                "instances=True for v_rand and v_info."
            )
        return 1 if self.classes.tolist() == [0] else self.classes[-1]

    def is_labeled(self, truth: NDArray) -> NDArray:
        """Return the mask of the pixels of ``truth`` that differ from ``unlabeled``."""
        return np.ones(truth.shape, bool) if self.unlabeled is None else truth != self.unlabeled

    def is_predicted_positive(self, prediction: NDArray) -> NDArray:
        """Return the mask of the pixels at which the positive class is predicted."""
        if self.threshold is None:
            return prediction == self.positive_label
        return prediction > self.threshold

    def map_sections[R](
        self, function: Callable[[NDArray, NDArray], R], n_jobs: int | None
    ) -> list[R]:
        """Apply ``function`` to each 2-D section's ground truth and prediction."""
        return map_in_threads(
            lambda pair: function(*pair), self._iter_sections(), get_thread_count(n_jobs)
        )

    def _iter_sections(self) -> Iterator[tuple[NDArray, NDArray]]:
        for truth, prediction in zip(self.truths, self.predictions, strict=True):
            for index in np.ndindex(truth.shape[:-2]):
                yield truth[index], prediction[index]


def check_metric_inputs(
    y_true: Samples,
    y_pred: Samples,
    pos_label: float | None,
    threshold: float | None,
    unlabeled: float | None,
    classes: ArrayLike | None = None,
) -> MetricInputs:
    """Validate a metric's arguments, and give binary masks one common foreground value."""
    true_samples = wrap_single_sample(y_true)
    predicted_samples = wrap_single_sample(y_pred)
    if len(true_samples) != len(predicted_samples):
        raise ValueError(
            f"y_true holds {len(true_samples)} sample(s), but y_pred holds "
            f"{len(predicted_samples)}. The first axis of an array counts samples."
        )
    truths = check_labels(true_samples, name="y_true")
    predictions = _check_predicted_labels(predicted_samples, truths) if threshold is None else []
    labels = truths + predictions
    sample_values = [find_labeled_values([label], unlabeled) for label in labels]
    if not any(map(len, sample_values[: len(truths)])):
        raise ValueError(f"There is nothing to score: all of y_true is unlabeled={unlabeled}.")
    mask_value = _choose_mask_value(sample_values, classes, pos_label)
    if mask_value is not None:
        for index, values in enumerate(sample_values):
            if values.any() and values[-1] != mask_value:
                labels[index] = _replace_value(labels[index], values[-1], mask_value)
                sample_values[index] = _replace_value(values, values[-1], mask_value)
    truths, predictions = labels[: len(truths)], labels[len(truths) :]
    all_classes = np.unique(np.concatenate(sample_values))
    if classes is not None:
        all_classes = np.union1d(all_classes, classes)
    if threshold is not None:
        if not 0 <= threshold <= 1:
            raise ValueError(f"threshold must be between 0 and 1, got {threshold!r}.")
        predictions = _check_probabilities(predicted_samples, truths, all_classes, pos_label)
    if pos_label is not None:
        _check_pos_label(pos_label, all_classes)
    return MetricInputs(truths, predictions, all_classes, pos_label, threshold, unlabeled)


def find_labeled_values(labels: Sequence[NDArray], unlabeled: float | None) -> NDArray:
    """Return the sorted distinct values of label images, without ``unlabeled``."""
    values = np.unique(np.concatenate([find_label_values(label) for label in labels]))
    return values if unlabeled is None else values[values != unlabeled]


def format_labels(values: NDArray) -> str:
    """Format label values as a list for a message, truncated if it is long."""
    text = ", ".join(map(str, values[:_MAX_FORMATTED_LABELS].tolist()))
    return f"[{text}, ...]" if len(values) > _MAX_FORMATTED_LABELS else f"[{text}]"


def wrap_single_sample(y: Any) -> Any:
    """Wrap a 2-D array, a list of rows or an Image in a list; return other input unchanged."""
    if isinstance(y, list | tuple) and len(y) and np.ndim(y[0]) == 1:
        return [np.asarray(y)]
    return [y] if isinstance(y, Image) or getattr(y, "ndim", None) == 2 else y


def convert_to_arrays(samples: Samples, name: str) -> list[Array]:
    """Return each sample as an array, without reading a lazy one."""
    items = split_samples(wrap_single_sample(samples), name)
    return [item.data if isinstance(item, Image) else item for item in items]


def check_sample_pairs(truths: Sequence[Array], predictions: Sequence[Array]) -> None:
    """Raise ValueError unless there is one prediction per ground truth, with the same shape."""
    if len(truths) != len(predictions):
        raise ValueError(
            f"y_true holds {len(truths)} sample(s), but y_pred holds {len(predictions)}."
        )
    for index, (truth, prediction) in enumerate(zip(truths, predictions, strict=True)):
        if truth.shape != prediction.shape:
            name = get_sample_name(index, "y_pred")
            raise SampleError(
                f"{name} has shape {prediction.shape}, but "
                f"{get_sample_name(index, 'y_true')} has {truth.shape}.",
                name,
            )


def _choose_mask_value(
    sample_values: list[NDArray], classes: ArrayLike | None, pos_label: float | None
) -> int | None:
    """Return a common foreground value if all samples are binary masks, and otherwise None.

    It is that of ``classes``, else ``pos_label`` if it occurs, else that of the first mask.
    """
    value_sets = sample_values if classes is None else [np.unique(classes), *sample_values]
    foregrounds = [values[values != 0].tolist() for values in value_sets]
    mask_values = [value for foreground in foregrounds for value in foreground]
    if max(map(len, foregrounds)) != 1 or not MASK_VALUES.issuperset(mask_values):
        return None
    if classes is None and pos_label is not None and pos_label in mask_values:
        return int(pos_label)
    return int(mask_values[0])


def _replace_value(labels: NDArray, old_value: float, new_value: int) -> NDArray:
    """Return a copy of ``labels`` with ``new_value`` for ``old_value``, widening the dtype."""
    result = labels.astype(np.result_type(labels.dtype, np.min_scalar_type(new_value)))
    result[labels == old_value] = new_value
    return result


def _check_pos_label(pos_label: float, classes: NDArray) -> None:
    """Raise ValueError if ``pos_label`` belongs to another encoding than ``classes``."""
    # A constant image may lack the positive class, unless it is a mask of another bit depth.
    is_required = len(classes) > 1 or {pos_label, classes[0]} <= MASK_VALUES
    if is_required and pos_label not in classes:
        raise ValueError(
            f"pos_label={pos_label!r} is not among the labels, {format_labels(classes)}. "
            "Set it to one of them."
        )


def _check_predicted_labels(y_pred: Samples, truths: list[NDArray]) -> list[NDArray]:
    """Validate ``y_pred`` as label images with the shapes of ``truths``."""
    try:
        return check_labels(y_pred, [truth.shape for truth in truths], "y_pred")
    except ValueError as error:
        error.args = (f"{error} To score probabilities, give a threshold.",)
        raise


def _check_probabilities(
    y_pred: Samples, truths: list[NDArray], classes: NDArray, pos_label: float | None
) -> list[NDArray]:
    """Validate ``y_pred`` as probabilities, and return those of the positive class."""
    results = []
    samples = split_samples(y_pred, "y_pred")
    for index, (sample, truth) in enumerate(zip(samples, truths, strict=True)):
        name = get_sample_name(index, "y_pred")
        values = np.asarray(sample)
        if values.shape == (*truth.shape, len(classes)) and len(classes) > 1:
            values = values[..., -1 if pos_label is None else np.argmax(classes == pos_label)]
        if values.shape != truth.shape:
            raise SampleError(
                f"{name} has shape {values.shape}, but {get_sample_name(index, 'y_true')} has "
                f"{truth.shape} and {len(classes)} class(es). Pass the probabilities of one "
                "class, or of each.",
                name,
            )
        check_finite(values, name)
        if values.min() < -_PROBABILITY_TOLERANCE or values.max() > 1 + _PROBABILITY_TOLERANCE:
            raise SampleError(
                f"{name} ranges from {values.min()} to {values.max()}, but with a threshold it "
                "must hold probabilities, from 0 to 1.",
                name,
            )
        results.append(values)
    return results
