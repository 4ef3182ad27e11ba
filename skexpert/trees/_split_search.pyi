from numpy.typing import NDArray

from ._preconditioner import Preconditioner
from ._space import KernelSpace

class SplitSearch:
    def __init__(
        self,
        space: KernelSpace,
        preconditioner: Preconditioner,
        samples: NDArray,
        rows: NDArray,
        labels: NDArray,
        weights: NDArray,
    ) -> None: ...
    def compute_objective(
        self, point: NDArray, alpha: float, penalty: float
    ) -> tuple[float, NDArray]: ...
    def minimize(
        self, point: NDArray, alpha: float, penalty: float, max_iter: int, tol: float
    ) -> tuple[NDArray, float]: ...
    def get_split(self, point: NDArray) -> tuple[NDArray, float]: ...
