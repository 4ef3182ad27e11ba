from numpy.typing import NDArray

def diffuse_excess(
    excess: NDArray,
    residual: NDArray,
    strides: NDArray,
    start: int,
    depth: int,
    height: int,
    width: int,
    n_sweeps: int,
) -> None: ...
def mark_conflicts(
    is_source: NDArray, band: NDArray, residual: NDArray, strides: NDArray, start: int, out: NDArray
) -> None: ...
def widen_band(
    band: NDArray, residual: NDArray, strides: NDArray, seeds: NDArray, radius: int, queue: NDArray
) -> None: ...
def list_components(
    band: NDArray, residual: NDArray, strides: NDArray, seeds: NDArray, queue: NDArray
) -> NDArray: ...
