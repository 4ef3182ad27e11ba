from numpy.typing import NDArray

def sample_bilinear(
    source: NDArray, flow: NDArray, top: int, left: int, out: NDArray, n_threads: int
) -> None: ...
