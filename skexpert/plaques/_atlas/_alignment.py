"""The map from one brain into an atlas."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage

from ..._core.image import Image, Spacing
from ..._core.lazy.dask_arrays import wrap_in_dask
from ..._core.runtime.threads import raise_if_cancelled
from ..._core.typing import Array
from .._units import MM3_PER_UM3


@dataclass(frozen=True, eq=False, repr=False)
class Alignment:
    """The map from one brain into an atlas, as `AtlasRegistration.register` returns it.

    The voxel ``i`` maps to the atlas voxel ``matrix @ (*i, 1) + displacement(i)``.

    Parameters
    ----------
    shape : tuple of int
        The brain's spatial shape.
    spacing : tuple of float or None
        Its voxel size in micrometers, if known.
    matrix : ndarray of shape (3, 4)
        The affine part.
    displacement : ndarray of shape (*grid, 3)
        The deformable part, in atlas voxels, on a coarse grid.
    origin, step : ndarray of shape (3,)
        That grid's first point and spacing, in the brain's voxels.
    correlation : float
        The correlation between the local contrast of the brain and of the aligned template.
    annotation : ndarray
        The atlas's region ids.
    """

    shape: tuple[int, ...]
    spacing: Spacing | None
    matrix: NDArray
    displacement: NDArray
    origin: NDArray
    step: NDArray
    correlation: float
    annotation: NDArray

    def to_atlas(self, points: ArrayLike) -> NDArray:
        """Map points of the brain into the atlas.

        Parameters
        ----------
        points : array-like of shape (n, 3)
            In micrometers from the first voxel's center, as the columns ``z``, ``y`` and ``x`` of
            `PlaqueDetector.measure`. In voxels if the spacing is unknown.

        Returns
        -------
        ndarray of shape (n, 3)
            In the atlas's voxels.
        """
        voxels = np.asarray(points, dtype=float)
        if voxels.ndim != 2 or voxels.shape[1] != 3 or not np.isfinite(voxels).all():
            raise ValueError(f"points must be finite and of shape (n, 3), got {voxels.shape}.")
        voxels = voxels / (self.spacing or 1)
        grid_coordinates = ((voxels - self.origin) / self.step).T
        displacements = [
            ndimage.map_coordinates(
                self.displacement[..., axis], grid_coordinates, order=1, mode="nearest"
            )
            for axis in range(3)
        ]
        return voxels @ self.matrix[:, :3].T + self.matrix[:, 3] + np.stack(displacements, axis=-1)

    def regions_at(self, points: ArrayLike) -> NDArray:
        """Look up the atlas region at points of the brain.

        Parameters
        ----------
        points : array-like of shape (n, 3)
            As for `to_atlas`.

        Returns
        -------
        ndarray of shape (n,)
            The region ids; 0 outside the atlas.
        """
        return self._look_up_ids(self.to_atlas(points).T)

    def regions(self, axes: Sequence[ArrayLike] | None = None) -> NDArray:
        """Look up the atlas regions on a grid in the brain.

        Parameters
        ----------
        axes : sequence of 3 array-likes, optional
            The voxel coordinates along each axis. By default, every voxel.

        Returns
        -------
        ndarray
            The region ids; 0 outside the atlas.
        """
        grid = [np.asarray(axis, float) for axis in axes or map(np.arange, self.shape)]
        regions = np.empty([len(axis) for axis in grid], self.annotation.dtype)
        for i, plane in enumerate(self._iter_section_ids(grid)):
            regions[i] = plane
        return regions

    def region_volumes(self, tissue: Array | None = None) -> pd.Series:
        """Measure the imaged volume of each region in this brain.

        Parameters
        ----------
        tissue : array of bool, optional
            A mask of the brain's shape, which may be lazy. Only these voxels count, so missing
            tissue does not lower a density.

        Returns
        -------
        pandas.Series
            Cubic millimeters by region id, without the regions' descendants.
        """
        if self.spacing is None:
            raise ValueError(
                "Region volumes need the brain's spacing: set it in AtlasRegistration."
            )
        if tissue is not None and np.shape(tissue) != self.shape:
            raise ValueError(f"tissue has shape {np.shape(tissue)}, but the brain {self.shape}.")
        # Sample at half the grid's step, where the grid and the volume overlap.
        low = np.maximum(self.origin - self.step, -0.5)
        ends = self.origin + self.step * self.displacement.shape[:3]
        extent = np.minimum(ends, np.subtract(self.shape, 0.5)) - low
        counts = np.ceil(2 * extent / self.step).astype(int)
        axes = [
            a + (np.arange(count) + 0.5) * b / count
            for a, b, count in zip(low, extent, counts, strict=True)
        ]
        regions = self.regions(axes)
        if tissue is not None:
            mask = tissue.data if isinstance(tissue, Image) else tissue
            mask = wrap_in_dask(mask) if hasattr(mask, "chunks") else np.asarray(mask)
            for axis, positions in enumerate(axes):
                mask = mask[(slice(None),) * axis + (np.rint(positions).astype(int),)]
            regions[np.asarray(mask) == 0] = 0
        points = pd.Series(regions[regions != 0]).value_counts().sort_index()
        volumes = points * math.prod(extent / counts * self.spacing) * MM3_PER_UM3
        return volumes.rename("volume").rename_axis("id")

    def _iter_section_ids(self, axes: Sequence[NDArray]) -> Iterator[NDArray]:
        """Yield the region ids of each section of the grid with coordinates ``axes``."""
        z, y, x = ((a - o) / s for a, o, s in zip(axes, self.origin, self.step, strict=True))
        columns = self.matrix.T[..., np.newaxis, np.newaxis]
        in_plane = columns[1] * axes[1][:, np.newaxis] + columns[2] * axes[2] + columns[3]
        displacement = np.ascontiguousarray(np.moveaxis(self.displacement, -1, 0))
        for position, index in zip(z, axes[0], strict=True):
            raise_if_cancelled()
            shift = interpolate_along_axis(displacement, position[np.newaxis], 1)[:, 0]
            shift = interpolate_along_axis(interpolate_along_axis(shift, x, 2), y, 1)
            yield self._look_up_ids(in_plane + columns[0] * index + shift)

    def _look_up_ids(self, positions: NDArray) -> NDArray:
        """Return the annotation at the atlas voxel nearest to each position; 0 outside."""
        indices = np.floor(positions + 0.5).astype(np.intp)
        limits = zip(indices, self.annotation.shape, strict=True)
        is_inside = np.logical_and.reduce(
            [(index >= 0) & (index < count) for index, count in limits]
        )
        return self.annotation[tuple(indices * is_inside)] * is_inside

    def __repr__(self) -> str:
        return f"Alignment(shape={self.shape}, correlation={self.correlation:.2f})"


def interpolate_along_axis(values: NDArray, positions: NDArray, axis: int) -> NDArray:
    """Interpolate ``values`` linearly at ``positions`` along ``axis``, with edge padding."""
    last = values.shape[axis] - 1
    positions = positions.clip(0, last)
    lower_indices = positions.astype(np.intp)
    shape = (-1,) + (1,) * (values.ndim - axis - 1)
    weights = (positions - lower_indices).astype(np.float32).reshape(shape)
    low, high = (
        values.take(lower_indices, axis),
        values.take(np.minimum(lower_indices + 1, last), axis),
    )
    return low + weights * (high - low)
