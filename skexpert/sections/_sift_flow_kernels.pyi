from numpy.typing import NDArray

LABEL_PADDING: int

def compute_matching_costs(
    fixed: NDArray,
    top: int,
    moving: NDArray,
    base_flow: NDArray,
    truncation: int,
    gamma: float,
    costs: NDArray,
) -> None: ...
def pass_messages(
    costs: NDArray,
    base_flow: NDArray,
    penalty: NDArray,
    axis: int,
    messages: NDArray,
    n_threads: int,
) -> None: ...
def add_best_labels(
    costs: NDArray, messages: NDArray, base_flow: NDArray, n_threads: int
) -> None: ...
