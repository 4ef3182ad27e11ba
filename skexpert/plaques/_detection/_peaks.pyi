from numpy.typing import NDArray

def flood_basins(
    density: NDArray,
    unsharpened: NDArray,
    order: NDArray,
    start: int,
    stop: int,
    merge_ratio: float,
    tolerance: float,
    rim_ratio: float,
    basins: NDArray,
    parents: NDArray,
    peaks: NDArray,
    maxima: NDArray,
    n_peaks: int,
) -> int: ...
def compress_paths(parents: NDArray) -> None: ...
def measure_ray_widths(
    values: NDArray,
    peaks: NDArray,
    levels: NDArray,
    steps: NDArray,
    max_steps: int,
    basins: NDArray,
    roots: NDArray,
) -> NDArray: ...
def sample_ray_minima(
    values: NDArray, peaks: NDArray, lengths: NDArray, rays: NDArray, n_steps: int
) -> NDArray: ...
