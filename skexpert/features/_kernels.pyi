from enum import IntEnum

from numpy.typing import NDArray

class Reduction(IntEnum):
    SUM = 0
    VARIANCE = 1
    BILATERAL = 2
    NORM = 3
    EIGENVALUES = 4

def apply_stencils(
    padded: NDArray,
    offsets: NDArray,
    weights: NDArray,
    ends: NDArray,
    reduction: Reduction,
    range_sigma: float,
    out: NDArray,
) -> None: ...
def correlate_columns(source: NDArray, start: int, weights: NDArray, out: NDArray) -> None: ...
def correlate_rows(source: NDArray, start: int, weights: NDArray, out: NDArray) -> None: ...
def update_argmin_values(
    scores: NDArray, values: NDArray, offsets: NDArray, min_scores: NDArray, best_values: NDArray
) -> None: ...
