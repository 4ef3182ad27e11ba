from numpy.typing import NDArray

from ._space import KernelSpace

def compute_responses(
    space: KernelSpace, kernels: NDArray, samples: NDArray, rows: NDArray
) -> NDArray: ...
def compute_leaf_average(
    space: KernelSpace,
    kernels: NDArray,
    intercepts: NDArray,
    children: NDArray,
    roots: NDArray,
    leaves: NDArray,
    samples: NDArray,
) -> NDArray: ...
