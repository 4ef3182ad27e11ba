"""Comparing a sample's attribute strengths with those of references."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

#: ("more", "less" or "as", the attribute's name, the reference's name).
type Comparison = tuple[str, str, Any]

_N_QUANTILES = 64
#: The distance between two samples that are clearly different, in quantiles.
_QUANTILE_GAP = 8


def compute_min_differences(strengths: NDArray) -> NDArray:
    """Return, per attribute, the mean difference between strengths 12.5 percentiles apart."""
    quantiles = np.quantile(strengths, (np.arange(_N_QUANTILES) + 0.5) / _N_QUANTILES, axis=0)
    return (quantiles[_QUANTILE_GAP:] - quantiles[:-_QUANTILE_GAP]).mean(axis=0)


def compare_to_references(
    strengths: NDArray, attributes: NDArray, gaps: NDArray, references: NDArray, names: Sequence
) -> list[list[Comparison]]:
    """Compare each sample with the nearest references that are weaker and stronger by ``gaps``.

    If neither exists, the relation is "as", with the nearest reference. References whose strength
    is NaN are skipped.
    """
    results: list[list[Comparison]] = [[] for _ in strengths]
    for attribute, gap, sample_strengths, reference_strengths in zip(
        attributes, gaps, strengths.T, references.T, strict=True
    ):
        order = np.argsort(reference_strengths, kind="stable")[
            : np.isfinite(reference_strengths).sum()
        ]
        if not gap:
            continue
        sorted_strengths = reference_strengths[order]
        below = np.searchsorted(sorted_strengths, sample_strengths - gap, side="right") - 1
        above = np.searchsorted(sorted_strengths, sample_strengths + gap)
        nearest = np.searchsorted(
            (sorted_strengths[1:] + sorted_strengths[:-1]) / 2, sample_strengths
        )
        for result, low, high, closest in zip(results, below, above, nearest, strict=True):
            bounds = [
                (relation, i)
                for relation, i in (("more", low), ("less", high))
                if 0 <= i < len(order)
            ]
            result += [
                (relation, attribute, names[order[i]])
                for relation, i in bounds or [("as", closest)]
            ]
    return results


def format_comparison(relation: str, attribute: str, reference: Any) -> str:
    """Return a comparison as text, such as "more open than forest"."""
    return f"{relation} {attribute} {'as' if relation == 'as' else 'than'} {reference}"
