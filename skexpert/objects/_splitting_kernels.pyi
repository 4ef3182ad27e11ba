from numpy.typing import NDArray

def label_basins(
    distances: NDArray, labels: NDArray, steps: NDArray, inverse_lengths: NDArray
) -> NDArray: ...
def find_saddles(
    distances: NDArray, labels: NDArray, steps: NDArray
) -> tuple[NDArray, NDArray]: ...
def merge_across_saddles(
    pairs: NDArray,
    saddles: NDArray,
    peaks: NDArray,
    sizes: NDArray,
    max_neck_ratio: float,
    min_neck_depth: float,
    min_radius_ratio: float,
    min_size: int,
) -> NDArray: ...
