from numpy.typing import NDArray

def sample_patterns(volume: NDArray, frames: NDArray, pattern: NDArray) -> NDArray: ...
def compute_steerable_features(
    volume: NDArray, bounds: NDArray, frames: NDArray, pattern: NDArray, n_extra: int
) -> NDArray: ...
def compute_haar_features(
    integrals: NDArray,
    channels: NDArray,
    boxes: NDArray,
    weights: NDArray,
    starts: NDArray,
    run_length: int,
) -> NDArray: ...
