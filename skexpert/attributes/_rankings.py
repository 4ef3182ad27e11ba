"""Reading the order of the classes, from ``orderings``, ``classes`` or the labels in ``y``."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from ._labels import check_unique, find_label_indices, format_values


class ClassRanks(NamedTuple):
    """The rank of each class in each attribute."""

    #: Shape (n_attributes, n_classes). NaN is an unknown rank.
    ranks: NDArray
    classes: NDArray
    #: The attribute names, if ``orderings`` has any.
    attribute_names: list[Any] | None


def get_ordered_categories(values: Any) -> list[Any] | None:
    """Return the categories of an ordered categorical, lowest first, or None for other values.

    A DataFrame counts if all its columns have the same ordered categorical dtype.
    """
    is_table = isinstance(values, pd.DataFrame)
    dtypes = set(values.dtypes) if is_table else {getattr(values, "dtype", None)}
    dtype = dtypes.pop() if len(dtypes) == 1 else None
    if dtype is None or not (isinstance(dtype, pd.CategoricalDtype) and dtype.ordered):
        return None
    return list(dtype.categories)


def rank_labels(labels: NDArray) -> NDArray:
    """Return the dense rank of each label, from 0. Numbers stored as text rank as numbers.

    Raises ValueError for other text, whose order is unknown.
    """
    sort_keys = _compute_sort_keys(labels)
    if sort_keys is None:
        raise ValueError(
            f"y holds text ({format_values(pd.unique(labels))}), whose order is unknown. List "
            "the labels from lowest to highest in RelativeAttributeRanker(classes=[...]), or fit "
            "on an ordered categorical: pandas.Categorical(y, [...], ordered=True)."
        )
    return np.unique(sort_keys, return_inverse=True)[1]


def _compute_sort_keys(labels: NDArray) -> NDArray | None:
    """Return ``labels`` with any text parsed as numbers, or None if some text is not a number."""
    if labels.dtype.kind not in "OSUT":
        return labels
    objects = labels.astype(object)
    if not any(isinstance(label, str | bytes) for label in objects):
        return labels
    numbers = pd.to_numeric(objects, errors="coerce")
    return None if np.isnan(numbers).any() else numbers


def read_orderings(
    orderings: Any, classes: ArrayLike | None, y: NDArray, categories: list[Any] | None
) -> ClassRanks:
    """Validate the parameters ``orderings`` and ``classes``, and complete them from ``y``.

    ``categories`` is the order of ``y`` if it was an ordered categorical.
    """
    if isinstance(classes, set | frozenset):
        raise ValueError("classes is a set, which has no order. Pass a list.")
    if orderings is None:
        return _rank_classes(categories if classes is None else classes, y)
    values, attribute_names, column_labels = _split_table(orderings)
    if column_labels is not None:
        if classes is not None:
            raise ValueError("orderings names its classes, so leave classes=None.")
        classes = column_labels
    ranks = _convert_ranks(values)
    if classes is None:
        class_labels = _infer_column_classes(ranks, y, categories)
    else:
        class_labels = check_unique(classes, "classes")
    if ranks.ndim != 2 or not len(ranks) or ranks.shape[1] != len(class_labels):
        source = "y" if classes is None else "classes"
        remedy = " Where y may lack a class, name the columns with classes=."
        raise ValueError(
            f"orderings has shape {ranks.shape}, but needs a row per attribute and a column for "
            f"each of the {len(class_labels)} classes in {source} ({format_values(class_labels)})."
            + (remedy if classes is None else "")
        )
    return ClassRanks(ranks, class_labels, attribute_names)


def _rank_classes(classes: ArrayLike | None, y: NDArray) -> ClassRanks:
    """Return the single attribute given by the order of ``classes``, or by the values of ``y``."""
    if classes is not None:
        class_labels = check_unique(classes, "classes")
        ranks = np.arange(len(class_labels))
    else:
        class_labels = pd.unique(y)
        ranks = rank_labels(class_labels)
        order = np.argsort(ranks, kind="stable")
        class_labels = class_labels[order]
        ranks = ranks[order]
    return ClassRanks(ranks[np.newaxis].astype(float), class_labels, None)


def _infer_column_classes(ranks: NDArray, y: NDArray, categories: list[Any] | None) -> NDArray:
    """Return the class of each column of a rank table that does not name its columns.

    Text labels are sorted, as ``classes_`` is in scikit-learn. Raises ValueError if an attribute
    would then rank them alphabetically, since its ranks presumably list them in another order.
    """
    if categories is not None:
        class_labels = check_unique(categories, "classes")
        if len(class_labels) == ranks.shape[-1]:
            return class_labels
        return class_labels[np.unique(find_label_indices(y, class_labels))]
    if _compute_sort_keys(y) is not None:
        return _rank_classes(None, y).classes
    class_labels = np.unique(y)
    steps = np.diff(ranks)
    is_monotonic = (steps > 0).all(axis=-1) | (steps < 0).all(axis=-1)
    if ranks.shape[-1] == len(class_labels) > 1 and is_monotonic.any():
        raise ValueError(
            "orderings does not name its columns, and would rank the text labels of y "
            f"alphabetically ({format_values(class_labels)}). Give the class of each column in "
            "classes=[...]."
        )
    return class_labels


def _split_table(orderings: Any) -> tuple[Any, list[Any] | None, list[Any] | None]:
    """Return the values of ``orderings``, its row labels or None, and its column labels or None."""
    orderings = _encode_categorical(orderings)
    if isinstance(orderings, Mapping | pd.Series):
        keys = list(orderings.keys())
        rows = [_encode_categorical(row) for row in dict(orderings).values()]
        if all(isinstance(row, Mapping | pd.Series) for row in rows):
            orderings = pd.DataFrame(list(map(dict, rows)), index=keys)
        elif all(map(np.isscalar, rows)):
            return rows, None, keys
        else:
            return rows, keys, None
    if isinstance(orderings, list | tuple):
        return list(map(_encode_categorical, orderings)), None, None
    if not isinstance(orderings, pd.DataFrame):
        return orderings, None, None
    has_default_index = list(orderings.index) == list(range(len(orderings)))
    row_labels = None if has_default_index else list(orderings.index)
    return orderings.to_numpy(object, na_value=np.nan), row_labels, list(orderings.columns)


def _encode_categorical(values: Any) -> Any:
    """Replace an ordered categorical by its codes, with NaN if missing. Return others unchanged."""
    if get_ordered_categories(values) is None:
        return values
    if isinstance(values, pd.DataFrame):
        return values.apply(_encode_categorical)
    codes = pd.Categorical(values).codes
    ranks = np.where(codes < 0, np.nan, codes)
    return pd.Series(ranks, values.index) if isinstance(values, pd.Series) else ranks


def _convert_ranks(values: Any) -> NDArray:
    """Return the values of ``orderings`` as a float array with at least two dimensions."""
    try:
        return np.array(values, dtype=float, ndmin=2)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"orderings must be a table of ranks, attributes by classes, but: {error}. Replace "
            "text ratings by numbers or by an ordered categorical. The attribute names belong in "
            "a DataFrame's index, as with read_csv(..., index_col=0)."
        ) from None


def get_sample_ranks(ranks: NDArray, classes: NDArray, y: NDArray) -> NDArray:
    """Return each sample's rank in each attribute, with shape (n_attributes, n_samples)."""
    columns = find_label_indices(y, classes)
    if (columns < 0).any():
        raise ValueError(
            f"y holds {format_values(np.unique(y[columns < 0]))}, but the classes with a rank are "
            f"{format_values(classes)}."
        )
    return ranks[:, columns]
