from numpy.typing import NDArray

def compute_disk_percentiles(
    keys: NDArray,
    top: int,
    left: int,
    tile_size: int,
    half_heights: NDArray,
    squared_radius: int,
    q: NDArray,
    out: NDArray,
) -> None: ...
