"""The ``sample_weight`` of ``fit``: one weight per image, or one per pixel."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core.exceptions import SampleError
from .._core.geometry import align_to_grid_of
from .._core.image import Image
from .._core.labels import Labels, SparseLabels
from .._core.lazy.file_arrays import ensure_channel_axis, read_point_values
from .._core.lazy.resampling import resize_labels
from .._core.lazy.tiling import materialize_array
from .._core.runtime.context import get_sample_name
from .._core.typing import Array

#: The float32 weights of one sample's labels, stored as those labels are.
type Weights = NDArray | SparseLabels


def check_sample_weight(sample_weight: Any, images: Sequence[Image]) -> list[Array]:
    """Return, per sample, a 0-D array or an array of its spatial shape, without reading it."""
    is_sequence = hasattr(sample_weight, "__getitem__") and not isinstance(sample_weight, Image)
    if not is_sequence or getattr(sample_weight, "shape", None) == ():
        raise ValueError(
            "sample_weight must hold one number or array per sample, got "
            f"{type(sample_weight).__name__}. For one image, pass [weights]."
        )
    if len(sample_weight) != len(images):
        raise ValueError(
            f"X holds {len(images)} sample(s), but sample_weight holds {len(sample_weight)}. "
            "For one image, pass [weights]."
        )
    arrays = []
    for index, (weight, image) in enumerate(zip(sample_weight, images, strict=True)):
        name = get_sample_name(index, "sample_weight")
        shape = image.spatial_shape
        if isinstance(weight, Image):
            weight = align_to_grid_of(image, weight, (get_sample_name(index), name)).data
        array = weight if hasattr(weight, "shape") else np.asarray(weight)
        if array.dtype.kind not in "biuf" or tuple(array.shape) not in ((), tuple(shape)):
            raise SampleError(
                f"{name} must be a number or a real array of the image's spatial shape {shape}, "
                f"got shape {array.shape} and dtype {array.dtype}.",
                name,
            )
        arrays.append(array)
    return arrays


def load_weights(arrays: Sequence[Array], labels: Sequence[Labels]) -> list[Weights]:
    """Read the results of `check_sample_weight` on the grids of ``labels``, scaled to at most 1."""
    stored = []
    for index, (array, label) in enumerate(zip(arrays, labels, strict=True)):
        if not array.shape:
            values = np.asarray(array)
        elif isinstance(label, SparseLabels):
            values = read_point_values(resize_labels(array, label.shape, 0), label.points)
        else:
            resized = ensure_channel_axis(resize_labels(array, label.shape, 0), label.ndim)
            values = materialize_array(resized)[..., 0]
        if not (np.isfinite(values) & (values >= 0)).all():
            name = get_sample_name(index, "sample_weight")
            raise SampleError(f"{name} must be finite and not negative.", name)
        stored.append(values)
    largest = max(np.float64(values.max(initial=0)) for values in stored)
    if largest == 0:
        raise ValueError("sample_weight is zero everywhere, so no labeled pixel remains.")
    weights: list[Weights] = []
    for values, label in zip(stored, labels, strict=True):
        values = np.broadcast_to(np.float32(values / largest), _get_stored_values(label).shape)
        is_sparse = isinstance(label, SparseLabels)
        weights.append(replace(label, values=values, fill_value=0) if is_sparse else values)
    return weights


def remove_unweighted_labels(
    labels: Sequence[Labels], weights: Sequence[Weights], fill_value: int
) -> tuple[list[Labels], list[Weights]]:
    """Return the labels with ``fill_value`` wherever the weight is 0, and the matching weights."""
    kept_labels: list[Labels] = []
    kept_weights: list[Weights] = []
    for label, weight in zip(labels, weights, strict=True):
        is_kept = _get_stored_values(weight) > 0
        if isinstance(label, SparseLabels):
            kept_labels.append(replace(label.select(is_kept), fill_value=fill_value))
            kept_weights.append(weight.select(is_kept))
        else:
            fill = np.min_scalar_type(fill_value).type(fill_value)
            kept_labels.append(np.where(is_kept, label, fill))
            kept_weights.append(weight)
    return kept_labels, kept_weights


def has_reduced_weights(weights: Weights) -> bool:
    """Return whether any pixel of a result of `load_weights` has less than the largest weight."""
    return isinstance(weights, SparseLabels) or bool((weights < 1).any())


def sample_labels_by_weight(
    labels: Sequence[Labels], weights: Sequence[Weights], fill_value: int, rng: np.random.Generator
) -> list[Labels]:
    """Keep each label with its weight as the probability, for learners that take no weights."""
    masks: list[Weights] = []
    for weight in weights:
        values = _get_stored_values(weight)
        is_kept = rng.random(values.shape, np.float32) < values
        masks.append(
            replace(weight, values=is_kept) if isinstance(weight, SparseLabels) else is_kept
        )
    return remove_unweighted_labels(labels, masks, fill_value)[0]


def sum_class_weights(
    labels: Sequence[Labels], weights: Sequence[Weights], classes: NDArray
) -> NDArray:
    """Return the total weight of each of ``classes``."""
    totals = np.zeros(len(classes))
    for label, weight in zip(labels, weights, strict=True):
        for index, value in enumerate(classes):
            is_member = _get_stored_values(label) == value
            totals[index] += _get_stored_values(weight).sum(dtype=np.float64, where=is_member)
    return totals


def _get_stored_values(array: Labels) -> NDArray:
    return array.values if isinstance(array, SparseLabels) else array
