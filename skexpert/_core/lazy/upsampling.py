"""Lazy arrays that are interpolated from a coarse grid, which later steps may read instead."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from ..typing import Array
from .file_arrays import read_point_values
from .operations import cache_array, crop_array, get_bytes_per_pixel, get_halo, map_overlap
from .points import compute_point_bounding_box
from .regions import make_full_region
from .resampling import resize_array
from .tiling import LazyArray, materialize_array


class UpsampledArray(LazyArray):
    """The linear interpolation of values at the centers of a grid's cells.

    Parameters
    ----------
    grid : LazyArray of shape (*grid_shape, n_channels)
        One value per cell. The last cell along an axis may extend beyond the image.
    cell_shape : sequence of int
        The shape of a cell, in pixels.
    spatial_shape : sequence of int
        The shape of the image.
    """

    def __init__(
        self, grid: LazyArray, cell_shape: Sequence[int], spatial_shape: Sequence[int]
    ) -> None:
        self.grid = grid
        self.cell_shape = tuple(cell_shape)
        padded_shape = [
            count * length for count, length in zip(grid.shape[:-1], cell_shape, strict=True)
        ]
        array = crop_array(resize_array(grid, padded_shape), make_full_region(spatial_shape))
        super().__init__(
            array.__getitem__,
            array.shape,
            get_halo(array),
            get_bytes_per_pixel(array),
            array.dtype,
            inputs=[(array, lambda region: region)],
        )


def map_affine(function: Callable[[NDArray], NDArray], array: Array, n_channels: int) -> LazyArray:
    """Lazily apply an affine ``function`` of each pixel's channels, before any upsampling."""
    if isinstance(array, UpsampledArray):
        grid = map_affine(function, cache_array(array.grid), n_channels)
        return UpsampledArray(grid, array.cell_shape, array.shape[:-1])
    return map_overlap(function, array, n_channels, (0,) * (len(array.shape) - 1))


def interpolate_point_values(array: Array, points: NDArray) -> NDArray:
    """Return what `read_point_values` returns, without upsampling the pixels between the points."""
    if not isinstance(array, UpsampledArray):
        return read_point_values(array, points)
    centers = (points + 0.5) / np.array(array.cell_shape)[:, np.newaxis] - 0.5
    centers = centers.clip(0, np.array(array.grid.shape[:-1])[:, np.newaxis] - 1)
    fractions = centers - np.floor(centers)
    corners = np.array(list(itertools.product([False, True], repeat=len(points))))[..., np.newaxis]
    weights = np.where(corners, fractions, 1 - fractions).prod(axis=1).astype(array.dtype)
    cells = np.where(corners, np.ceil(centers), np.floor(centers)).astype(np.intp)
    distinct_cells, indices = np.unique(np.hstack(list(cells)), axis=1, return_inverse=True)
    cell_values = _read_cells(array.grid, distinct_cells)
    result = np.zeros((points.shape[1], array.shape[-1]), array.dtype)
    for corner_indices, corner_weights in zip(indices.reshape(weights.shape), weights, strict=True):
        result += corner_weights[:, np.newaxis] * cell_values[corner_indices]
    return result


def _read_cells(grid: LazyArray, cells: NDArray) -> NDArray:
    """Return the values of ``cells``, computing only the chunks of ``grid`` that hold any."""
    chunk_shape = np.array(grid.chunk_shape or grid.shape[:-1])[:, np.newaxis]
    _, chunk_ids = np.unique(cells // chunk_shape, axis=1, return_inverse=True)
    values = np.empty((cells.shape[1], grid.shape[-1]), grid.dtype)
    for chunk_id in np.unique(chunk_ids):
        is_in_chunk = chunk_ids == chunk_id
        chunk_cells = cells[:, is_in_chunk]
        block = materialize_array(grid, region=compute_point_bounding_box(chunk_cells))
        values[is_in_chunk] = block[tuple(chunk_cells - chunk_cells.min(axis=1, keepdims=True))]
    return values
