"""Sets of pairs of samples, as graphs that act on one number per sample.

For a pair (i, j), i is the stronger sample, and the pair's difference is ``v[i] - v[j]``.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from ._sweep import sum_weaker_partners


class PairGraph(NamedTuple):
    """A set of pairs, represented by its node degrees and its graph Laplacian."""

    #: Per sample, the numbers of pairs in which it is the stronger, and the weaker.
    wins: NDArray
    losses: NDArray
    #: Maps one value per sample to the gradient of half the sum of the pairs' squared differences.
    laplacian: Callable[[NDArray], NDArray]


class ListedPairs:
    """Ordered and similar pairs, each an array (n_pairs, 2) of row indices."""

    def __init__(self, ordered: NDArray, similar: NDArray, n_samples: int) -> None:
        self._stronger, self._weaker = np.ascontiguousarray(ordered.T)
        self._n_samples = n_samples
        self.n_ordered = len(ordered)
        self.n_involved = np.count_nonzero(np.bincount(ordered.ravel()))
        self.similar = self._build_graph(*similar.T)

    def select_within_margin(self, strengths: NDArray, margin: float) -> PairGraph:
        """Return the ordered pairs whose difference is below the margin."""
        close = np.flatnonzero(strengths[self._stronger] - strengths[self._weaker] < margin)
        return self._build_graph(self._stronger[close], self._weaker[close])

    def _build_graph(self, stronger: NDArray, weaker: NDArray) -> PairGraph:
        n_samples = self._n_samples
        wins = np.bincount(stronger, minlength=n_samples)
        losses = np.bincount(weaker, minlength=n_samples)
        adjacency = sparse.coo_array(
            (np.ones(len(stronger)), (stronger, weaker)), shape=(n_samples, n_samples)
        )
        transposed = adjacency.T
        degrees = wins + losses
        return PairGraph(
            wins, losses, lambda vector: degrees * vector - adjacency @ vector - transposed @ vector
        )


class RankedPairs:
    """All pairs of samples with a rank: ordered if the ranks differ, else similar.

    A sample whose rank is NaN is in no pair. Time and memory grow with the samples, not the pairs.
    """

    def __init__(self, ranks: NDArray) -> None:
        self._n_samples = len(ranks)
        self._rows = np.flatnonzero(~np.isnan(ranks))
        _, self._levels, self._level_counts = np.unique(
            ranks[self._rows], return_inverse=True, return_counts=True
        )
        self.n_involved = len(self._rows)
        self.n_ordered = (self.n_involved**2 - int(self._level_counts @ self._level_counts)) // 2
        half_degrees = self._scatter_rows(self._rows, (self._level_counts[self._levels] - 1) / 2)
        self.similar = PairGraph(half_degrees, half_degrees, self._apply_similar_laplacian)

    def select_within_margin(self, strengths: NDArray, margin: float) -> PairGraph:
        """Return the ordered pairs whose difference is below the margin."""
        order = np.argsort(-strengths[self._rows])
        rows = self._rows[order]
        levels = self._levels[order]
        n_levels = len(self._level_counts)
        descending = strengths[rows]
        # With strengths and levels both negated, a sample's stronger partners are weaker ones.
        negated = -descending[::-1], n_levels - 1 - levels[::-1]

        def sum_partners(values: NDArray) -> tuple[NDArray, NDArray]:
            weaker, stronger = np.empty((2, len(rows)))
            sum_weaker_partners(descending, levels, margin, values, np.zeros(n_levels), weaker)
            sum_weaker_partners(*negated, margin, values[::-1], np.zeros(n_levels), stronger[::-1])
            return weaker, stronger

        wins, losses = sum_partners(np.ones(len(rows)))

        def apply_laplacian(vector: NDArray) -> NDArray:
            values = vector[rows]
            return self._scatter_rows(
                rows, (wins + losses) * values - np.add(*sum_partners(values))
            )

        return PairGraph(
            self._scatter_rows(rows, wins), self._scatter_rows(rows, losses), apply_laplacian
        )

    def _apply_similar_laplacian(self, vector: NDArray) -> NDArray:
        values = vector[self._rows]
        levels = self._levels
        totals = np.bincount(levels, values)
        return self._scatter_rows(self._rows, self._level_counts[levels] * values - totals[levels])

    def _scatter_rows(self, rows: NDArray, values: NDArray) -> NDArray:
        out = np.zeros(self._n_samples)
        out[rows] = values
        return out


type Pairs = ListedPairs | RankedPairs


def count_concordant_pairs(pairs: Pairs, strengths: NDArray) -> float:
    """Return the number of ordered pairs that ``strengths`` ranks correctly; a tie counts 0.5."""
    concordant, discordant = (
        pairs.select_within_margin(s, 0).wins.sum() for s in (-strengths, strengths)
    )
    return (pairs.n_ordered + concordant - discordant) / 2


def compute_pair_accuracy(pairs: Pairs, strengths: NDArray) -> float:
    """Return the fraction of ordered pairs ranked correctly, or NaN if there are none."""
    return count_concordant_pairs(pairs, strengths) / pairs.n_ordered if pairs.n_ordered else np.nan
