from numpy.typing import NDArray

def grow_cells(
    cells: NDArray, width: int, queue: NDArray, head: int, tail: int
) -> tuple[int, int]: ...
def flip_simple_points(
    image: NDArray,
    width: int,
    order: NDArray,
    ranks: NDArray,
    is_pending: NDArray,
    is_simple: NDArray,
    start: int,
    stop: int,
) -> None: ...
