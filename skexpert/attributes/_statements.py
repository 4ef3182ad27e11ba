"""Validating statements such as ("street", "more", "open", "forest"), and their strength bounds."""

import itertools
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from ._descriptions import format_comparison
from ._labels import format_values

_SIGNS = {"more": 1, "less": -1, "as": 0}


class Statement(NamedTuple):
    """A validated statement. ``attribute`` and ``reference`` (the known class) are indices."""

    relation: str
    attribute: int
    reference: int
    text: str


def read_statements(
    statements: ArrayLike | None, classes: NDArray, attributes: NDArray
) -> dict[Any, list[Statement]]:
    """Check statements against the known classes and attributes, and group them by new class."""
    index_by_class = {label: i for i, label in enumerate(classes.tolist())}
    names = attributes.tolist()
    rows: Any = statements.to_numpy(object) if isinstance(statements, pd.DataFrame) else statements
    grouped: dict[Any, list[Statement]] = {}
    for row in () if rows is None else rows:
        fields = np.array(row, dtype=object)
        if fields.shape != (4,) or pd.isna(fields).any() or fields[1] not in list(_SIGNS):
            raise ValueError(
                "Each of statements must be (new class, 'more', 'less' or 'as', attribute, known "
                f"class), but one is {row!r}."
            )
        subject, relation, attribute, reference = fields
        if str(attribute) in names:  # A name may be a number, and takes precedence over an index.
            attribute = str(attribute)
        elif isinstance(attribute, Integral) and 0 <= int(attribute) < len(names):
            attribute = names[attribute]
        text = f"{subject} is {format_comparison(relation, attribute, reference)}"
        if attribute not in names:
            reason = f"{attribute!r} is unknown. The attributes are {format_values(attributes)}."
        elif reference not in index_by_class:
            reason = f"{reference!r} is unknown. The classes in y are {format_values(classes)}."
        elif subject in index_by_class:
            reason = f"y has samples of {subject!r}. Statements describe classes that have none."
        elif _describe_label_type(subject) != _describe_label_type(reference):
            label_type = _describe_label_type(reference)
            reason = f"the label {subject!r} must be {label_type}, as those in y are."
        else:
            statement = Statement(relation, names.index(attribute), index_by_class[reference], text)
            grouped.setdefault(subject, []).append(statement)
            continue
        raise ValueError(f'In the statement "{text}", {reason}')
    return grouped


def _describe_label_type(label: Any) -> str:
    """Return the type of ``label`` as text, for comparisons and error messages."""
    if isinstance(label, str):
        return "text"
    return "an integer" if isinstance(label, Real) and label % 1 == 0 else type(label).__name__


def check_consistency(statements: list[Statement], ranks: NDArray, own_ranks: NDArray) -> None:
    """Raise ValueError if statements on one class contradict each other or ``own_ranks``.

    ``ranks`` is (n_attributes, n_known_classes) and ``own_ranks`` (n_attributes,); NaN is unknown.
    """
    for low, high in itertools.permutations(statements, 2):
        if low.attribute != high.attribute or low.relation == "less" or high.relation == "more":
            continue
        # The class lies from low's reference up to high's, strictly unless both are "as".
        rank_gap = ranks[low.attribute, high.reference] - ranks[low.attribute, low.reference]
        is_same_reference = low.reference == high.reference
        is_strict = (low.relation, high.relation) != ("as", "as")
        if rank_gap < 0 or (is_strict and (is_same_reference or rank_gap == 0)):
            raise ValueError(
                f'The statements "{low.text}" and "{high.text}" contradict each other'
                + ("." if is_same_reference else ", given how the known classes are ordered.")
            )
    for relation, attribute, reference, text in statements:
        rank_difference = own_ranks[attribute] - ranks[attribute, reference]
        if not np.isnan(rank_difference) and np.sign(rank_difference) != _SIGNS[relation]:
            raise ValueError(f'The statement "{text}" contradicts orderings.')


def estimate_strength_interval(
    statements: list[Statement], ranks: NDArray, means: NDArray
) -> tuple[float, float]:
    """Return the midpoint and width of the strength interval that ``statements`` give a class.

    All statements concern one attribute, in which the known classes have ``ranks`` and the mean
    strengths ``means``.
    """
    if np.isnan(ranks[[s.reference for s in statements]]).any():
        ranks = means
    lower_ranks, upper_ranks, equal_ranks = (
        ranks[[s.reference for s in statements if s.relation == relation]] for relation in _SIGNS
    )
    is_ranked = ~np.isnan(ranks)
    gap = np.ptp(means[is_ranked]) / max(len(np.unique(ranks[is_ranked])) - 1, 1)
    if len(equal_ranks):
        return means[np.isin(ranks, equal_ranks)].mean(), gap
    if not len(upper_ranks):
        return means[ranks == lower_ranks.max()].mean() + gap, 2 * gap
    if not len(lower_ranks):
        return means[ranks == upper_ranks.min()].mean() - gap, 2 * gap
    low = means[ranks == lower_ranks.max()].mean()
    high = means[ranks == upper_ranks.min()].mean()
    return (low + high) / 2, abs(high - low)


def derive_statements(ranks: NDArray, own_ranks: NDArray, attributes: set[int]) -> list[Statement]:
    """Return the tightest statements in ``attributes`` on a class that has ``own_ranks``.

    ``ranks`` is (n_attributes, n_known_classes) and ``own_ranks`` (n_attributes,); NaN is unknown.
    """
    statements = []
    for attribute in sorted(attributes):
        differences = own_ranks[attribute] - ranks[attribute]
        for relation in ["as"] if (differences == 0).any() else ["more", "less"]:
            candidates = np.flatnonzero(np.sign(differences) == _SIGNS[relation])
            if len(candidates):
                nearest = candidates[np.abs(differences[candidates]).argmin()]
                statements.append(Statement(relation, attribute, int(nearest), ""))
    return statements
