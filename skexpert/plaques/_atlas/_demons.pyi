from numpy.typing import NDArray

def warp_volume(
    values: NDArray, displacements: NDArray, margin: float, start: int, stop: int, out: NDArray
) -> None: ...
def add_forces(
    fixed: NDArray,
    gradients: NDArray,
    warped: NDArray,
    start: int,
    stop: int,
    displacements: NDArray,
) -> None: ...
