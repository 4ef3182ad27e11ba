from numpy.typing import NDArray

def build_sampling_plan(half_flow: NDArray, n_threads: int) -> NDArray: ...
def compute_gradient(
    x: NDArray,
    sections: NDArray | None,
    n_subframes: int,
    half_flow: NDArray,
    plan: NDArray,
    temporal_weights: NDArray,
    spatial_weights: NDArray,
    out: NDArray,
    n_threads: int,
) -> float: ...
def apply_cg_step(
    step: float,
    direction: NDArray,
    inverse_diagonal: NDArray,
    n_subframes: int,
    x: NDArray,
    residual: NDArray,
    work: NDArray,
    n_threads: int,
) -> float: ...
def update_direction(beta: float, work: NDArray, direction: NDArray, n_threads: int) -> None: ...
def add_moments(
    x: NDArray, half_flow: NDArray, plan: NDArray, bin_size: int, out: NDArray, n_threads: int
) -> None: ...
