from collections.abc import Sequence

from numpy.typing import NDArray

class TreeGrower:
    def __init__(
        self,
        views: Sequence[tuple],
        features: NDArray,
        voxels: NDArray,
        labels: NDArray,
        view_indices: NDArray,
        n_classes: int,
        max_depth: int,
        min_leaf: int,
        n_candidates: int,
        seed: int,
    ) -> None: ...
    def grow(self, budget: int) -> bool: ...
    def get_tree(self) -> tuple[NDArray, NDArray, NDArray, NDArray]: ...
