from numpy.typing import NDArray

def search_hypotheses(
    locations: NDArray,
    candidates: NDArray,
    gains: NDArray,
    means: NDArray,
    whiteners: NDArray,
    constants: NDArray,
    gate: float,
    margin: float,
    n_kept: int,
) -> tuple[NDArray, NDArray]: ...
