"""Reading and validating pairwise judgments: the parameters ``pairs`` and ``similar_pairs``."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ._labels import find_label_indices, format_values
from ._pairs import ListedPairs

#: From an attribute's name or index to sample identifiers of shape (n_pairs, 2).
type PairsByAttribute = dict[str, NDArray]


def read_pairs(pairs: Any, parameter: str, names: Sequence[str] | None = None) -> PairsByAttribute:
    """Return pairs by attribute, from one table, a sequence of tables or a mapping to tables.

    Unnamed tables are assigned ``names`` in order. Without ``names``, their indices are the keys.
    ``parameter`` is the parameter name for error messages.
    """
    if pairs is None:
        return {}
    if isinstance(pairs, Mapping):
        tables = {str(name): table for name, table in pairs.items()}
        if names is not None and (unknown := [name for name in tables if name not in names]):
            raise ValueError(
                f"{parameter} names {format_values(unknown)}, but the attributes are "
                f"{format_values(names)}."
            )
    else:
        pairs = pairs.tolist() if isinstance(pairs, pd.Series) else pairs
        has_multiple_tables = (
            not isinstance(pairs, pd.DataFrame) and len(pairs) and _is_table(pairs[0])
        )
        table_list = list(pairs) if has_multiple_tables else [pairs]
        if names is not None and len(table_list) != len(names):
            raise ValueError(
                f"{parameter} covers {len(table_list)} of the {len(names)} attribute(s)."
            )
        keys = map(str, range(len(table_list))) if names is None else names
        tables = dict(zip(keys, table_list, strict=True))
    return {key: _check_pair_table(table, parameter) for key, table in tables.items()}


def _is_table(value: Any) -> bool:
    """Return whether ``value`` is a table of pairs (possibly empty) rather than one pair."""
    array = np.asarray(value, dtype=object)
    return array.ndim > 1 or not array.size


def _check_pair_table(table: Any, parameter: str) -> NDArray:
    """Return ``table`` as an array of shape (n_pairs, 2), or raise ValueError."""
    array = table if isinstance(table, np.ndarray) else np.array(table, dtype=object)
    if not array.size:
        return array.reshape(0, 2)
    if array.ndim != 2 or array.shape[1] != 2:
        raise ValueError(
            f"{parameter} needs a table of shape (n_pairs, 2) for each attribute, got one of shape "
            f"{array.shape}."
        )
    if pd.isna(array).any():
        raise ValueError(
            f"{parameter} has a missing identifier in row {_find_first_row(pd.isna(array))}."
        )
    is_self_pair = array[:, :1] == array[:, 1:]
    if parameter == "pairs" and is_self_pair.any():
        raise ValueError(
            f"pairs ranks {format_values(array[_find_first_row(is_self_pair), :1])} above itself."
        )
    return array


def _find_first_row(mask: NDArray) -> int:
    """Return the index of the first row of ``mask`` with a true value."""
    return int(mask.any(axis=1).argmax())


def select_pairs(
    y: NDArray, names: Sequence[str], ordered: PairsByAttribute, similar: PairsByAttribute
) -> list[ListedPairs]:
    """Return, per attribute, the pairs whose two identifiers are both in ``y``."""
    identifiers = pd.Index(y)
    if identifiers.has_duplicates:
        raise ValueError(
            "With pairs, y must give each sample an identifier of its own, but it repeats "
            f"{format_values(identifiers[identifiers.duplicated()].unique())}. For class labels, "
            "use orderings."
        )

    def find_row_indices(table: NDArray) -> NDArray:
        row_indices = find_label_indices(table.ravel(), y).reshape(-1, 2)
        return row_indices[(row_indices >= 0).all(axis=1)]

    no_pairs = np.empty((0, 2), np.intp)
    return [
        ListedPairs(
            find_row_indices(ordered.get(name, no_pairs)),
            find_row_indices(similar.get(name, no_pairs)),
            len(y),
        )
        for name in names
    ]
