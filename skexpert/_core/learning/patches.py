"""Input validation and sample weights for the classifiers that predict one label per patch."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, gen_batches
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

from ..base import COMMON_CONSTRAINTS
from ..exceptions import SampleError
from ..image import check_channel_axis
from ..runtime.context import get_sample_name
from ..runtime.threads import get_thread_count
from ..sklearn_compat import StrOptions, check_sample_weight

#: The maximum number of input values in a batch.
_MAX_BATCH_VALUES = 2**21
#: The maximum number of samples in a batch.
_MAX_BATCH_SIZE = 2048


class PatchClassifier(ClassifierMixin, BaseEstimator):
    """Base class of the classifiers whose samples are patches of one shape."""

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **COMMON_CONSTRAINTS,
        "patch_shape": ["array-like", None],
        "class_weight": [dict, StrOptions({"balanced"}), None],
    }

    patch_shape: Sequence[int] | None
    channel_axis: int | None
    class_weight: dict | str | None
    n_jobs: int | None

    def predict(self, X: ArrayLike) -> NDArray:
        """Return each patch's most probable class.

        Parameters
        ----------
        X : array-like
            Patches, shaped as in ``fit`` or flattened.

        Returns
        -------
        ndarray of shape (n_samples,)
            The predicted classes.
        """
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]

    def _check_params(self) -> None:
        self._validate_params()
        check_channel_axis(self.channel_axis)
        get_thread_count(self.n_jobs)

    def _check_patch_shape(self) -> tuple[int, ...] | None:
        """Return ``patch_shape`` as a tuple of positive integers, or None if it is not set."""
        if self.patch_shape is None:
            return None
        if not all(isinstance(n, Integral) and n > 0 for n in self.patch_shape):
            raise ValueError(f"patch_shape must hold positive integers, got {self.patch_shape!r}.")
        return tuple(map(int, self.patch_shape))

    def _get_patch_layout(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], int]:
        """Return the spatial shape and the number of channels of samples of ``shape``."""
        patch_shape = self._check_patch_shape()
        if patch_shape is not None and patch_shape != shape:
            if shape != (math.prod(patch_shape),):
                raise ValueError(
                    f"patch_shape={self.patch_shape!r} does not match samples of shape {shape}. "
                    "It is the shape of one sample, with its channel axis if it has one."
                )
            shape = patch_shape
        spatial_shape, n_channels = (shape[:-1], shape[-1]) if self.channel_axis else (shape, 1)
        if not 1 <= len(spatial_shape) <= 3 or 0 in shape:
            raise ValueError(
                f"Samples need 1 to 3 spatial axes, none empty; got shape {shape} with "
                f"channel_axis={self.channel_axis}."
            )
        return spatial_shape, n_channels

    def _check_fit_samples(
        self, X: Any, y: Any, sample_weight: Any
    ) -> tuple[NDArray, NDArray, NDArray]:
        """Validate the parameters and the arguments of ``fit``."""
        self._check_params()
        _check_equal_shapes(X)
        X, y = validate_data(self, X, y, allow_nd=True, dtype="numeric")
        check_classification_targets(y)
        weights = check_sample_weight(sample_weight, X, dtype=np.float64, ensure_non_negative=True)
        return X, y, weights

    def _check_rows(self, X: Any, layout: tuple[int, ...]) -> NDArray:
        """Validate patches against the fitted ``(*spatial, n_channels)``, and flatten each."""
        _check_equal_shapes(X)
        shape = get_input_shape(X)
        if len(shape) > 2:
            if layout not in (shape[1:], (*shape[1:], 1)):
                raise ValueError(
                    f"X holds samples of shape {shape[1:]}, but the model was fitted with "
                    f"{layout[:-1]} and {layout[-1]} channel(s)."
                )
            X = np.reshape(X, (shape[0], self.n_features_in_))
        elif shape == layout[:-1] and len(shape) == 2 and shape[1] != self.n_features_in_:
            raise ValueError(f"X is a single patch of shape {shape}: pass [image].")
        return validate_data(self, X, reset=False, dtype="numeric")

    def _apply_class_weights(self, y: NDArray, weights: NDArray, classes: NDArray) -> NDArray:
        """Return ``weights`` multiplied by ``class_weight``; reject fewer than two classes."""
        present_classes = np.unique(y)
        if len(classes) < 2:
            raise ValueError(f"There is only one class, {classes[0]}, in y: two are needed.")
        class_weight = self.class_weight
        if isinstance(class_weight, dict):
            # As in scikit-learn, a name may be absent from y only if every class has a weight.
            unknown_classes = set(class_weight) - set(classes.tolist())
            unweighted_classes = set(classes.tolist()) - set(class_weight)
            if unknown_classes and unweighted_classes:
                raise ValueError(f"class_weight names {unknown_classes}, which y does not hold.")
            class_weight = {c: class_weight.get(c, 1) for c in present_classes.tolist()}
        factors = compute_class_weight(
            class_weight, classes=present_classes, y=y, sample_weight=weights
        )
        weights = weights * factors[np.searchsorted(present_classes, y)]
        if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
            raise ValueError(f"class_weight must be non-negative, and not all zero: {class_weight}")
        return weights

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags


def _check_equal_shapes(X: Any) -> None:
    """Raise `SampleError` if ``X`` is a list or tuple of arrays that differ in shape."""
    shapes = [getattr(x, "shape", None) for x in X] if isinstance(X, list | tuple) else []
    for index, shape in enumerate(shapes):
        if shape and shapes[0] and shape != shapes[0]:
            name = get_sample_name(index)
            raise SampleError(
                f"{name} has shape {shape}, but {get_sample_name(0)} has {shapes[0]}. This "
                "classifier takes patches of one shape: crop or resize them.",
                name,
            )


def get_input_shape(X: Any) -> tuple[int, ...]:
    """Return the shape of an array-like that has not been validated yet."""
    return getattr(X, "shape", None) or np.asarray(X).shape


def make_batch_slices(n_samples: int, values_per_sample: int) -> list[slice]:
    """Split ``n_samples`` into batches within `_MAX_BATCH_VALUES` and `_MAX_BATCH_SIZE`."""
    batch_size = int(np.clip(_MAX_BATCH_VALUES // values_per_sample, 1, _MAX_BATCH_SIZE))
    return list(gen_batches(n_samples, batch_size))


def convert_to_patches(rows: NDArray, layout: tuple[int, ...]) -> NDArray:
    """Return validated samples as float32, each of shape ``layout``."""
    with np.errstate(over="ignore"):
        patches = rows.astype(np.float32, copy=False)
    if rows.dtype.itemsize > 4 and not np.isfinite(patches).all():
        raise ValueError("X contains a value too large for float32.")
    return patches.reshape(len(rows), *layout)


def deduplicate_samples(X: NDArray, y: NDArray, weights: NDArray) -> tuple[NDArray, NDArray]:
    """Return one index per group of equal samples, in hash order, and each group's total weight.

    A weight of 2 is thus equivalent to a repeated sample, and no duplicate of a training sample
    can end up in the validation set.
    """
    if not weights.any():
        raise ValueError("sample_weight must contain at least one non-zero weight.")
    sample_size = math.prod(X.shape[1:])
    rng = np.random.default_rng(0)
    odd_multipliers = rng.integers(2**63, size=sample_size, dtype=np.uint64) * 2 + 1
    hashes = np.unique(y, return_inverse=True)[1].astype(np.uint64)
    for batch in make_batch_slices(len(X), sample_size):
        with np.errstate(over="ignore"):
            bits = X[batch].astype(np.float32, order="C").view(np.uint32)
        hashes[batch] += (bits ^ (bits >> 16)).reshape(-1, sample_size) @ odd_multipliers
    indices = np.flatnonzero(weights)
    _, first_indices, group_ids = np.unique(hashes[indices], return_index=True, return_inverse=True)
    return indices[first_indices], np.bincount(group_ids, weights[indices])
