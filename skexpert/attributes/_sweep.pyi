from numpy.typing import NDArray

def sum_weaker_partners(
    strengths: NDArray, levels: NDArray, margin: float, values: NDArray, tree: NDArray, out: NDArray
) -> None: ...
