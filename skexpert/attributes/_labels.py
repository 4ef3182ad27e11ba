"""Matching, validating and formatting class labels, sample identifiers and attribute names."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray


def format_values(values: Any, limit: int = 10) -> str:
    """Return the first ``limit`` values as comma-separated text, for an error message."""
    items = [repr(item) for item in np.asarray(values, dtype=object)[:limit].tolist()]
    return ", ".join(items + ["..."] * (len(values) > limit))


def find_label_indices(labels: ArrayLike, known_labels: NDArray) -> NDArray:
    """Return each label's index in the unique ``known_labels``, or -1. 7 matches "7"."""
    indices = pd.Index(known_labels).get_indexer(labels)
    # NumPy converts a list of numbers and text to text, and so does reading a column of both.
    is_missing = indices < 0
    if is_missing.any() and (_may_be_text(known_labels) or _may_be_text(labels)):
        index_by_text = {str(label): i for i, label in enumerate(known_labels.tolist())}
        codes, missing_labels = pd.factorize(np.asarray(labels, dtype=object)[is_missing])
        text_indices = np.array([index_by_text.get(str(label), -1) for label in missing_labels])
        indices[is_missing] = text_indices[codes]
    return indices


def _may_be_text(labels: ArrayLike) -> bool:
    """Return whether the dtype of ``labels`` can hold strings."""
    return np.asarray(labels).dtype.kind in "OUT"


def check_unique(values: Any, description: str) -> NDArray:
    """Return ``values`` as an array, or raise ValueError if any is repeated."""
    index = pd.Index(list(values))
    if index.has_duplicates:
        duplicates = format_values(index[index.duplicated()])
        raise ValueError(f"The {description} must be unique, but repeat {duplicates}.")
    return index.to_numpy(copy=True)


def resolve_attribute_names(
    parameter_names: Sequence[str] | None, data_names: Sequence[Any] | None, n_attributes: int
) -> NDArray:
    """Return the names from ``attribute_names``, from ``orderings`` or ``pairs``, or defaults."""
    if parameter_names is not None and data_names is not None:
        raise ValueError("orderings or pairs names the attributes, so leave attribute_names=None.")
    names = data_names if parameter_names is None else parameter_names
    if names is None:
        names = [f"attribute{i}" for i in range(n_attributes)]
    if len(names) != n_attributes:
        raise ValueError(f"attribute_names has {len(names)} names for {n_attributes} attribute(s).")
    return check_unique([str(name) for name in names], "attributes").astype(object)
