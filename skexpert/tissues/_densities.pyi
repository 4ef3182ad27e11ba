from numpy.typing import NDArray

def write_posteriors(
    pixels: NDArray,
    rows: NDArray,
    means: NDArray,
    factors: NDArray,
    log_scales: NDArray,
    class_indices: NDArray,
    out: NDArray,
) -> None: ...
