"""Out-of-fold predictions for images."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import clone
from sklearn.model_selection import GroupKFold, KFold, check_cv
from sklearn.utils.parallel import Parallel, delayed

from .._core.runtime.context import SampleName, get_sample_name, use_sample_names
from .._core.runtime.progress import report_progress
from .._core.typing import Samples
from .._core.validation import check_labels, convert_to_input_container, split_samples


class _Subset(NamedTuple):
    """The training or test samples of a fold, with their names in the complete data."""

    X: list[Any]
    y: list[Any]
    image_names: list[SampleName]
    label_names: list[SampleName]

    @contextmanager
    def map_sample_indices(self) -> Iterator[None]:
        """Make messages and the ``sample_index`` of errors refer to the complete data."""
        with use_sample_names(self.image_names, self.label_names):
            try:
                yield
            except Exception as error:
                index = getattr(error, "sample_index", None)
                if index is not None and index < len(self.X):
                    vars(error)["sample_index"] = self.image_names[index].sample_index
                raise


def cross_val_predict(
    estimator: Any,
    X: Samples,
    y: Samples,
    *,
    groups: ArrayLike | None = None,
    cv: Any = None,
    method: str = "predict",
    params: dict[str, Any] | None = None,
    n_jobs: int | None = 1,
    verbose: int = 0,
) -> Any:
    """Segment each sample with a model that was fitted without it.

    Unlike scikit-learn's function, this takes images of different sizes and gives probabilities.

    Parameters
    ----------
    estimator : segmenter, or a Pipeline or search that ends in one
        It is cloned for each fold.
    X : sequence of arrays or Images
        One image or volume per sample. `split_stack` makes samples of a single volume.
    y : sequence of label images
        One per sample.
    groups : array-like of shape (n_samples,), optional
        Each sample's specimen, for a splitter such as ``GroupKFold``.
    cv : int, splitter or iterable of (train, test), optional
        Every sample must be tested exactly once. A number (by default 5) means that many
        unshuffled folds, which keep ``groups`` together if those are given.
    method : {"predict", "predict_proba"}, default="predict"
        The estimator method to call on the test samples.
    params : dict, optional
        Arguments of ``fit``. Those with one entry per sample are split as ``X`` is.
    n_jobs : int or None, default=1
        The number of folds fitted at once, each in a process; None or -1 means one per core.
        skexpert's estimators use all cores already, so more mostly costs memory.
    verbose : int, default=0
        Whether to show progress bars.

    Returns
    -------
    list or ndarray, as ``X`` is
        Per sample, in the order of ``X``, a label image or float32 probabilities of shape
        ``(*spatial, n_classes)``. The classes are those of all folds together, sorted; one that a
        fold's training samples lack has probability 0 there.
    """
    if method not in ("predict", "predict_proba"):
        raise ValueError(f"method must be 'predict' or 'predict_proba', got {method!r}.")
    samples = split_samples(X)
    labels = check_labels(y, lazy=True)
    if len(labels) != len(samples):
        raise ValueError(f"X holds {len(samples)} sample(s), but y holds {len(labels)}.")
    folds = _make_folds(cv, len(samples), groups)

    def select_subset(indices: NDArray) -> _Subset:
        return _Subset(
            X=_select_elements(samples, indices),
            y=_select_elements(labels, indices),
            image_names=[get_sample_name(index) for index in indices.tolist()],
            label_names=[get_sample_name(index, "y") for index in indices.tolist()],
        )

    tasks = (
        delayed(_fit_and_predict)(
            clone(estimator),
            select_subset(train),
            _select_fold_params(params or {}, len(samples), train),
            select_subset(test),
            method,
        )
        for train, test in folds
    )
    outputs = []
    with report_progress("Folds", len(folds), verbose) as advance:
        for output in Parallel(-1 if n_jobs is None else n_jobs, return_as="generator")(tasks):
            outputs.append(output)
            advance()
    classes = np.unique(np.concatenate([fold_classes for fold_classes, _ in outputs]))
    results: list[Any] = [None] * len(samples)
    for (_, test), (fold_classes, predictions) in zip(folds, outputs, strict=True):
        for index, prediction in zip(test, predictions, strict=True):
            results[index] = (
                prediction
                if method == "predict"
                else _expand_probabilities(prediction, fold_classes, classes)
            )
    return convert_to_input_container(X, results, channel_axis=None if method == "predict" else -1)


def _make_folds(cv: Any, n_samples: int, groups: Any) -> list[tuple[NDArray, NDArray]]:
    """Return the ``(train, test)`` indices of ``cv``, which must test each sample exactly once."""
    if cv is None or isinstance(cv, Integral):
        n_folds = 5 if cv is None else int(cv)
        if n_folds > n_samples:
            raise ValueError(
                f"cv={n_folds} needs {n_folds} samples or more, but X holds {n_samples}. Lower "
                "cv, or split a single volume into samples with split_stack."
            )
        cv = KFold(n_folds) if groups is None else GroupKFold(n_folds)
    indices = np.arange(n_samples)
    splits = check_cv(cv).split(indices, None, groups)
    folds = [(indices[np.asarray(train)], indices[np.asarray(test)]) for train, test in splits]
    if sorted(index for _, test in folds for index in test) != list(indices):
        raise ValueError("cv must test every sample exactly once, as KFold and GroupKFold do.")
    if any(np.intersect1d(train, test).size for train, test in folds):
        raise ValueError("cv has a fold that trains on a sample that it tests.")
    return folds


def _select_fold_params(params: dict[str, Any], n_samples: int, train: NDArray) -> dict[str, Any]:
    """Return ``params`` with each per-sample value reduced to the ``train`` indices."""

    def is_per_sample(value: Any) -> bool:
        is_sequence = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
        return is_sequence and len(value) == n_samples

    return {
        name: _select_elements(value, train) if is_per_sample(value) else value
        for name, value in params.items()
    }


def _select_elements(values: Any, indices: NDArray) -> list[Any]:
    """Return the elements of ``values`` at ``indices`` as a list."""
    values = list(values)
    return [values[index] for index in indices]


def _fit_and_predict(
    estimator: Any, train: _Subset, params: dict[str, Any], test: _Subset, method: str
) -> tuple[NDArray, list[NDArray]]:
    """Fit ``estimator`` on ``train``; return its ``classes_`` and its results on ``test``."""
    with train.map_sample_indices():
        estimator.fit(train.X, train.y, **params)
    with test.map_sample_indices():
        predictions = [np.asarray(result) for result in getattr(estimator, method)(test.X)]
    return estimator.classes_, predictions


def _expand_probabilities(
    probabilities: NDArray, fold_classes: NDArray, classes: NDArray
) -> NDArray:
    """Expand ``probabilities`` from ``fold_classes`` to ``classes``, filling with zeros."""
    if len(fold_classes) == len(classes):
        return probabilities
    expanded = np.zeros((*probabilities.shape[:-1], len(classes)), np.float32)
    expanded[..., np.searchsorted(classes, fold_classes)] = probabilities
    return expanded
