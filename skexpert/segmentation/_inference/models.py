"""What a fitted segmenter expects and returns, through any Pipelines and searches around it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._core.base import ImageEstimator
from ..._core.composition import get_first_step, get_last_step, iter_estimators
from ..._core.object_ids import ID_DTYPE
from ...io import downcast_integers
from .._instances._targets import PROBABILITY_COUNT


def check_segmenter(model: Any, name: str) -> None:
    """Raise ValueError unless ``model`` is a fitted segmenter. ``name`` identifies it."""
    if not hasattr(get_last_step(model), "unlabeled_"):
        raise ValueError(f"{name} holds a {type(model).__name__}, which is not a fitted segmenter.")


def reset_runtime_params[T](model: T) -> T:
    """Set ``n_jobs=None`` and ``verbose=0``, in place, in all image estimators of ``model``."""
    for estimator in _find_estimators_with(model, "n_jobs"):
        estimator.n_jobs = None
    for estimator in _find_estimators_with(model, "verbose"):
        estimator.verbose = 0
    return model


@contextmanager
def enable_progress(model: Any) -> Iterator[None]:
    """Set ``verbose=1`` in all image estimators of ``model`` for the duration of the block."""
    with ExitStack() as stack:
        for estimator in _find_estimators_with(model, "verbose"):
            stack.callback(setattr, estimator, "verbose", estimator.verbose)
            estimator.verbose = 1
        yield


def _find_estimators_with(model: Any, attribute: str) -> list[Any]:
    """Return the image estimators in ``model`` that have the instance attribute ``attribute``."""
    return [
        estimator
        for estimator in iter_estimators(model)
        if isinstance(estimator, ImageEstimator) and attribute in vars(estimator)
    ]


def get_channel_files(model: Any) -> list[str] | None:
    """Return the channel names in order, if ``model`` was fitted on one file per channel."""
    return getattr(model, "channel_files_", None)


def get_expected_channel_count(model: Any) -> int | None:
    """Return the ``n_channels`` with which to read images for ``model``.

    It is None for three named channels or for channel files: unlike RGB, those must not be filled
    in from a grayscale image.
    """
    estimator = get_first_step(model)
    channel_count = getattr(estimator, "n_channels_in_", None)
    has_names = bool(getattr(estimator, "channel_names_", None))
    return None if get_channel_files(model) or (has_names and channel_count == 3) else channel_count


def predicts_instances(model: Any) -> bool:
    """Return whether ``model`` predicts object ids, and so has no ``classes_``."""
    return getattr(get_last_step(model), "_predicts_instances", False)


def get_compact_classes(model: Any) -> NDArray:
    """Return ``classes_`` in the smallest integer dtype that holds them."""
    classes = get_last_step(model).classes_
    return classes.astype(downcast_integers(classes[np.newaxis]).dtype)


def get_result_layout(model: Any, probabilities: bool) -> tuple[int, np.dtype]:
    """Return the number of values per pixel of the labels or probabilities, and their dtype."""
    if predicts_instances(model):
        return (PROBABILITY_COUNT, np.dtype(np.float32)) if probabilities else (1, ID_DTYPE)
    classes = get_compact_classes(model)
    return (len(classes), np.dtype(np.float32)) if probabilities else (1, classes.dtype)
