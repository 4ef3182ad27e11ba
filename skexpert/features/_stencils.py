"""Weighted sums over windows.

OpenCV's linear filters are 2-D only, and their rounding differs near the end of a tile. These
results are bitwise independent of a pixel's position in its tile.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core.lazy.regions import expand_region
from ._filter_types import FilterBlock, pad_to_3d
from ._kernels import Reduction, apply_stencils, correlate_columns, correlate_rows


class Stencils:
    """One or more pairs of offsets from a pixel, of shape (n, 3), and their weights."""

    def __init__(self, *pairs: tuple[NDArray, ArrayLike]) -> None:
        self.offsets = np.ascontiguousarray(np.concatenate([pair[0] for pair in pairs]), np.intp)
        self.weights = np.concatenate([pair[1] for pair in pairs], dtype=np.float32)
        self.ends = np.cumsum([len(pair[0]) for pair in pairs], dtype=np.intp)
        self.halo = tuple(np.abs(self.offsets).max(axis=0).tolist())

    @classmethod
    def from_kernels(cls, *kernels: NDArray) -> Stencils:
        """Build one stencil from the nonzero entries of each centered 2-D or 3-D kernel."""
        kernels_3d = [kernel.reshape(pad_to_3d(kernel.shape, 1)) for kernel in kernels]
        pairs = [
            (np.argwhere(kernel) - np.array(kernel.shape) // 2, kernel[kernel != 0])
            for kernel in kernels_3d
        ]
        return cls(*pairs)

    @classmethod
    def from_axis_weights(cls, axis: int, weights: NDArray, step: int = 1) -> Stencils:
        """Build a centered 1-D stencil along ``axis``, with ``weights`` ``step`` pixels apart."""
        offsets = np.zeros((len(weights), 3), np.intp)
        offsets[:, axis] = step * (np.arange(len(weights)) - len(weights) // 2)
        return cls((offsets, weights))

    def apply(
        self,
        padded: NDArray,
        out: NDArray,
        reduction: Reduction = Reduction.SUM,
        range_sigma: float = 0,
    ) -> NDArray:
        """Filter the center of ``padded`` into ``out``, shaped (n_outputs, depth, height, width).

        ``range_sigma`` is the intensity standard deviation of `Reduction.BILATERAL`.
        """
        padded = np.ascontiguousarray(padded)
        apply_stencils(padded, self.offsets, self.weights, self.ends, reduction, range_sigma, out)
        return out


def make_gaussian_kernel(sigma: float, truncate: float = 4) -> NDArray:
    """Return a 1-D Gaussian kernel that sums to 1, with a radius of ``truncate * sigma`` pixels."""
    radius = int(truncate * sigma + 0.5)
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return weights / weights.sum()


def correlate_along_axis(
    data: NDArray, axis: int, weights: NDArray, span: slice | None = None
) -> NDArray:
    """Correlate 3-D ``data`` with ``weights`` along ``axis``, with symmetric padding.

    The output covers ``span`` of that axis; by default, the positions that need no padding.
    """
    span = span or slice(len(weights) // 2, data.shape[axis] - len(weights) // 2)
    out = np.empty(
        (*data.shape[:axis], span.stop - span.start, *data.shape[axis + 1 :]), np.float32
    )
    source, target = (data.swapaxes(0, 1), out.swapaxes(0, 1)) if axis == 0 else (data, out)
    kernel = correlate_rows if axis == 2 else correlate_columns
    kernel(source, span.start, weights.astype(np.float32), target)
    return out


def correlate_separably(block: FilterBlock, kernels: Sequence[NDArray], border: int = 0) -> NDArray:
    """Correlate with one kernel per axis, over ``block.region`` expanded by ``border`` pixels."""
    halo = pad_to_3d([len(kernel) // 2 + border for kernel in kernels])
    expanded, crop = expand_region(block.region, halo, block.data.shape)
    data = block.data[expanded]
    for axis, kernel in enumerate(kernels, start=3 - len(kernels)):
        span = slice(crop[axis].start - border, crop[axis].stop + border)
        data = correlate_along_axis(data, axis, kernel, span)
    return data
