from numpy.typing import NDArray

def quantize_and_integrate(
    column: NDArray,
    mask: NDArray,
    center: float,
    gain: float,
    max_value: float,
    values: NDArray,
    sums: NDArray,
) -> None: ...
def compute_responses(view: tuple, features: NDArray, voxels: NDArray) -> NDArray: ...
def add_tree_votes(
    view: tuple, features: NDArray, tree: tuple, voxels: NDArray, votes: NDArray
) -> None: ...
def select_undecided(voxels: NDArray, votes: NDArray, min_votes: float) -> NDArray: ...
