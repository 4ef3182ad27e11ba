"""Dense SIFT descriptors."""

import cv2
import numpy as np
from numpy.typing import DTypeLike, NDArray

from ._filter_types import FilterBlock, LocalFilter, RelativeSpacing
from ._sift_kernels import compute_orientation_votes, gather_descriptors
from ._stencils import Stencils, correlate_along_axis

#: The descriptor length: 4 x 4 cells of 8 orientations.
SIFT_SIZE = 128
#: The distance between cells, in pixels.
_CELL_SIZE = 4
#: Added to a descriptor's norm, so that normalization does not amplify noise in flat regions.
_NORM_FLOOR = 0.01


def compute_dense_sift(
    block: FilterBlock,
    cell_size: int = _CELL_SIZE,
    relative_spacing: RelativeSpacing = (1, 1),
    dtype: DTypeLike = np.float32,
) -> NDArray:
    """Return SIFT descriptors of shape (height, width, 128) for a block of one section.

    Each has 4 x 4 cells, ``cell_size`` pixels apart, of 8 gradient orientations. Float descriptors
    have a norm just under 1; uint8 descriptors are scaled by 512.
    """
    (rows, window_y), (columns, window_x) = (
        _compute_cell_layout(cell_size / axis_spacing) for axis_spacing in relative_spacing
    )
    padded = block.read_padded(_compute_halo(cell_size, relative_spacing))
    height = padded.shape[1] - 2
    width = padded.shape[2] - 2
    derivative = np.array([[-0.5, 0, 0.5]])
    gradient_stencils = Stencils.from_kernels(
        derivative.T / relative_spacing[0], derivative / relative_spacing[1]
    )
    dy, dx = gradient_stencils.apply(padded, np.empty((2, 1, height, width), np.float32))[:, 0]
    votes = np.empty((height, width, 8), np.float32)
    compute_orientation_votes(dy, dx, votes)
    pooled = correlate_along_axis(votes.reshape(1, height, -1), 1, window_y)
    cells = np.empty((pooled.shape[1], width - len(window_x) + 1, 8), np.float32)
    Stencils.from_axis_weights(2, window_x, step=8).apply(
        pooled, cells.reshape(1, 1, len(cells), -1)
    )
    offsets = np.add.outer((rows - rows[0]) * cells.shape[1], columns - columns[0]).ravel()
    out = np.empty((*block.shape[1:], SIFT_SIZE), dtype)
    gather_descriptors(cells, offsets, _NORM_FLOOR, out)
    return out


def make_sift_filter(relative_spacing: RelativeSpacing) -> LocalFilter:
    """Return a filter whose features are the components of the dense SIFT descriptor."""

    def compute_features(block: FilterBlock, out: NDArray) -> None:
        for y, row in enumerate(compute_dense_sift(block, _CELL_SIZE, relative_spacing)):
            cv2.transpose(row, dst=out[:, 0, y])

    return LocalFilter(
        [f"sift_{k}" for k in range(SIFT_SIZE)],
        _compute_halo(_CELL_SIZE, relative_spacing),
        compute_features,
    )


def _compute_cell_layout(size: float) -> tuple[NDArray, NDArray]:
    """Return the cells' offsets along one axis, and the triangular pooling window of a cell."""
    radius = int(np.ceil(size - 1e-6)) - 1 if size > 1 else 0
    window = 1 - np.abs(np.arange(-radius, radius + 1)) / size
    return np.rint(size * (np.arange(4) - 1.5)).astype(np.intp), window / window.sum()


def _compute_halo(cell_size: int, relative_spacing: RelativeSpacing) -> tuple[int, ...]:
    """Return the (y, x) radius of a descriptor's receptive field, in pixels."""
    layouts = (_compute_cell_layout(cell_size / axis_spacing) for axis_spacing in relative_spacing)
    return tuple(int(offsets[-1]) + len(window) // 2 + 1 for offsets, window in layouts)
