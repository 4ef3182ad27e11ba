"""Selection of one class from a mask, a label image or probabilities."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core.finite_values import check_finite
from .._core.image import Image
from .._core.lazy.dask_arrays import read_region
from .._core.lazy.file_arrays import iter_array_blocks
from .._core.object_ids import MASK_VALUES
from .._core.typing import Array
from .._core.validation import check_label_values

#: Maps a block ``(*spatial, n_channels)`` to the mask of the selected class.
type ForegroundSelector = Callable[[NDArray], NDArray]

_NAME = "segmentation"
_DEFAULT_THRESHOLD = 0.5
#: The rounding error that is accepted in probabilities and in their sum.
_PROBABILITY_TOLERANCE = 1e-2
#: The longest last axis of a 3-D array that is tested for holding classes.
_MAX_CLASS_COUNT = 64
#: The number of pixels along each axis at which that test reads the array.
_PROBE_LENGTH = 64


def has_class_axis(data: Array) -> bool:
    """Return whether a plain array is a result of ``predict_proba``, with classes last."""
    if data.dtype.kind != "f" or len(data.shape) not in (3, 4):
        return False
    if len(data.shape) == 4:
        return True
    if not 2 <= data.shape[-1] <= _MAX_CLASS_COUNT:
        return False
    probe = read_region(data, np.s_[:_PROBE_LENGTH, :_PROBE_LENGTH])
    return np.allclose(probe.sum(axis=-1), 1, rtol=0, atol=_PROBABILITY_TOLERANCE)


def make_foreground_selector(
    image: Image, pos_label: float | None, classes: ArrayLike | None, threshold: float | None
) -> ForegroundSelector:
    """Validate the parameters of `label_objects` that choose the class, and return its selector."""
    if image.n_channels > 1:
        class_values = _check_classes(np.arange(image.n_channels) if classes is None else classes)
        if len(class_values) != image.n_channels:
            raise ValueError(
                f"classes has {len(class_values)} values, but {_NAME} has {image.n_channels} "
                "channels."
            )
        channel = class_values.index(_choose_class(class_values, pos_label))
        return partial(_select_probable, channel=channel, threshold=threshold)
    if threshold is not None:
        _check_positive_class(pos_label, classes)
        return partial(_select_probable, channel=0, threshold=threshold)
    if image.dtype.kind == "b" and classes is None:
        return partial(_select_label, bool(_choose_class([0, 1], pos_label)), None)
    is_class_given = pos_label is not None or classes is not None
    if image.dtype.kind == "f" or not is_class_given:
        values = _find_first_values(image)
        if image.dtype.kind == "f" and _are_probabilities(values, is_class_given):
            _check_positive_class(pos_label, classes)
            return partial(_select_probable, channel=0, threshold=_DEFAULT_THRESHOLD)
    if classes is not None:
        class_values = _check_classes(classes)
        return partial(_select_label, _choose_class(class_values, pos_label), class_values)
    if pos_label is not None:
        return partial(_select_label, pos_label, None)
    if len(values) == 1:
        if values[0] != 0 and values[0] not in MASK_VALUES - {1}:
            raise ValueError(
                f"All of {_NAME} is {values[0]}, which may be the background or the objects. Set "
                "pos_label to the objects' class, or classes to the segmenter's classes_."
            )
        return partial(_select_label, values[0] or 1, None)
    if max(values) == 0:
        raise ValueError(
            f"{_NAME} holds only {values}, so its higher class is 0, which may be the background. "
            "Set pos_label to the objects' class."
        )
    return partial(_select_label, _choose_class(values, None), values)


def _check_positive_class(pos_label: float | None, classes: ArrayLike | None) -> None:
    """Raise ValueError if ``pos_label`` is the class that a single channel does not measure."""
    if pos_label == (0 if classes is None else min(_check_classes(classes))):
        raise ValueError(
            f"{_NAME} has one channel, which is taken for the probability of the higher class, but "
            f"pos_label={pos_label!r}. Pass 1 minus it, or omit pos_label if it is that class's."
        )


def _check_classes(classes: ArrayLike) -> list[float]:
    """Return ``classes`` as a list, if it holds distinct numbers."""
    values = np.asarray(classes)
    if (
        values.ndim != 1
        or values.dtype.kind not in "biuf"
        or len(set(values)) < max(values.size, 2)
    ):
        raise ValueError(f"classes must be two or more distinct numbers, got {classes!r}.")
    return values.tolist()


def _choose_class(classes: list[float], pos_label: float | None) -> float:
    """Return ``pos_label``, which must be one of ``classes``, or else the higher of two."""
    text = np.array2string(np.array(classes), separator=", ", threshold=8)
    if pos_label is None and len(classes) > 2:
        raise ValueError(
            f"{_NAME} has over two classes, including {text}: set pos_label to the objects' class."
        )
    if pos_label is not None and pos_label not in classes:
        raise ValueError(
            f"pos_label={pos_label!r} is not among the classes, {text}. For probabilities, it is "
            "a channel index unless classes is the segmenter's classes_."
        )
    return max(classes) if pos_label is None else pos_label


def _find_first_values(image: Image) -> list[float]:
    """Return the sorted values of the first blocks of ``image``, up to one that adds a second."""
    values = np.empty(0, image.dtype)
    for _, block in iter_array_blocks(image.data, _NAME, len(image.spatial_shape)):
        check_finite(block, _NAME)
        lowest, highest = block.min(), block.max()
        values = np.union1d(values, [lowest, highest])
        values = np.union1d(values, block[(block != lowest) & (block != highest)])
        if len(values) > 1:
            break
    return values.tolist()


def _are_probabilities(values: list[float], is_class_given: bool) -> bool:
    """Return whether the sorted ``values`` of a float image are probabilities, not labels."""
    if not all(value.is_integer() for value in values):
        return True
    return not is_class_given and values[0] >= 0 and values[-1] <= 1


def _select_label(label: float, classes: list[float] | None, block: NDArray) -> NDArray:
    """Return where ``block`` equals ``label``; raise if it holds a value outside ``classes``."""
    values = block[..., 0]
    check_label_values(values, _NAME)
    if classes is not None and not (is_known := np.isin(values, classes, kind="sort")).all():
        raise ValueError(
            f"{_NAME} holds the value {values[~is_known][0]} besides the classes {classes}: set "
            "pos_label to the objects' class, and leave classes unset."
        )
    return values == label


def _select_probable(block: NDArray, channel: int, threshold: float | None) -> NDArray:
    """Return where ``channel`` exceeds ``threshold`` or, if that is None, all other channels."""
    check_finite(block, _NAME)
    if block.min() < -_PROBABILITY_TOLERANCE or block.max() > 1 + _PROBABILITY_TOLERANCE:
        raise ValueError(
            f"{_NAME} holds values from {block.min()} to {block.max()}, but probabilities range "
            "from 0 to 1. For a label image set pos_label; for intensities pass a mask, such as "
            "image > level."
        )
    return (
        block.argmax(axis=-1) == channel if threshold is None else block[..., channel] > threshold
    )
