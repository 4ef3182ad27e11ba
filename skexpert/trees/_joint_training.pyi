from numpy.typing import NDArray

from ._preconditioner import Preconditioner
from ._space import KernelSpace

def compute_head_scores(
    sizes: NDArray, head: NDArray, responses: NDArray, children: NDArray | None = None
) -> NDArray: ...

class JointTrainer:
    def __init__(
        self,
        space: KernelSpace,
        preconditioner: Preconditioner,
        scale: NDArray,
        samples: NDArray,
        labels: NDArray,
        sizes: NDArray,
        points: NDArray,
        head: NDArray,
        gains: NDArray,
        noise: NDArray,
        children: NDArray | None = None,
    ) -> None: ...
    def run_steps(
        self,
        batches: NDArray,
        augmentations: NDArray,
        learning_rates: NDArray,
        kernel_decay: float,
        head_decay: float,
        n_threads: int,
        kernel_rate: float = 1,
    ) -> None: ...
    def compute_objective(
        self, batch: NDArray, augmentation: NDArray
    ) -> tuple[float, NDArray, NDArray]: ...
