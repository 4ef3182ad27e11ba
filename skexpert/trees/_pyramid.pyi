from collections.abc import Sequence

from numpy.typing import NDArray

from ._space import KernelSpace

def blur_volume(
    volume: NDArray, stencils: NDArray, dilations: NDArray, n_threads: int
) -> NDArray: ...
def gather_channels_first(
    block: NDArray, z_indices: NDArray, y_indices: NDArray, x_indices: NDArray, n_threads: int
) -> NDArray: ...

class Pyramid:
    def __init__(
        self,
        arrays: Sequence[NDArray],
        shape: Sequence[int],
        dilations: NDArray,
        filters: NDArray,
        gains: NDArray,
        stencils: NDArray,
        n_threads: int,
    ) -> None: ...
    def encode_pixels(self, pixels: NDArray) -> NDArray: ...
    def compute_scores(
        self,
        space: KernelSpace,
        kernels: NDArray,
        sizes: NDArray,
        children: NDArray | None,
        head: NDArray,
        start: int,
        stop: int,
        out: NDArray,
    ) -> None: ...
