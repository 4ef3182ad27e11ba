"""Conversion of intensities to contrast against the background, region by region."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from ..._core.image import Image
from ..._core.lazy.regions import Region, convert_to_local, get_region_shape
from ..._core.runtime.opencv import limit_opencv_threads
from ..._core.runtime.threads import map_in_threads
from ...features import local_percentile
from .._filters import apply_gaussian_filter
from ._artifacts import (
    EDGE_WINDOW_RADIUS,
    STRIPE_WINDOW_RADIUS,
    compute_edge_median,
    estimate_stripes,
)
from ._background import compute_z_score
from ._config import SMOOTHING_SIGMA, CandidateConfig
from ._grid import DetectionGrid
from ._volume_statistics import VolumeStatistics

#: The cells per radius of the background's disk.
_CELLS_PER_RADIUS = 6
# Depth is the fraction of tissue around a voxel, so it is 0.5 at the brain's surface.
#: The contrast is 0 below this depth.
_MIN_PLAQUE_DEPTH = 0.2
#: A cell counts as tissue above this depth.
_MIN_TISSUE_DEPTH = 0.4
#: Stripes are estimated above this depth.
_MIN_STRIPE_DEPTH = 0.7
#: The bright edge is removed below this depth.
_MAX_EDGE_DEPTH = 0.85


@dataclass
class ContrastBlock:
    """A region's contrast, ``intensity / background - 1``, and the minimum for a peak."""

    values: NDArray
    #: The remaining fields have one value per cell.
    candidate_level: NDArray
    std: NDArray
    tissue: NDArray


class ContrastMap:
    """The contrast of one volume, computed on demand for regions that consist of whole cells."""

    def __init__(self, image: Image, config: CandidateConfig, n_threads: int) -> None:
        self.config = config
        radius = config.radius
        self.grid = grid = DetectionGrid(
            image, radius, config.background_radius / _CELLS_PER_RADIUS
        )
        self._cell_size = (grid.spacing * grid.strides)[1:]
        self._disk_radius = config.background_radius / math.sqrt(self._cell_size.prod())
        self._disk_radius = min(max(self._disk_radius, 2), 4 * _CELLS_PER_RADIUS)
        self.statistics = statistics = VolumeStatistics(grid, config, self._disk_radius, n_threads)

        cells = np.array([0, 1, 1]) * (math.ceil(self._disk_radius) + 2)
        self._tissue_halo = (
            cells * grid.strides + grid.count_voxels(3 * SMOOTHING_SIGMA * radius)
        ).tolist()
        artifact_halo = np.array([0, *grid.count_voxels(EDGE_WINDOW_RADIUS * radius)[1:]])
        artifact_halo *= statistics.empty_level is not None
        artifact_halo[1 + statistics.stripe_axis] += (STRIPE_WINDOW_RADIUS + 1) * grid.strides[
            1 + statistics.stripe_axis
        ]
        #: The receptive field's radius per axis, in voxels.
        self.halo = (artifact_halo + self._tissue_halo).tolist()

    def compute_tissue_mask(self, region: Region, n_threads: int) -> NDArray:
        """Return the tissue mask of the cells of ``region``."""
        grid = self.grid
        if self.statistics.empty_level is None:
            return np.ones(get_region_shape(grid.convert_to_cells(region)), bool)
        context_region = grid.expand_to_cells(region, self._tissue_halo)
        depths = self._compute_depths(
            grid.sample_cells(self._read_smoothed(context_region, n_threads))
        )
        return (
            depths[grid.convert_to_cells(convert_to_local(region, context_region))]
            > _MIN_TISSUE_DEPTH
        )

    def compute_block(self, region: Region, n_threads: int) -> ContrastBlock:
        """Compute the contrast in ``region``."""
        grid, context_region = self.grid, self.grid.expand_to_cells(region, self.halo)
        crop, smoothed = (
            convert_to_local(region, context_region),
            self._read_smoothed(context_region, n_threads),
        )
        smoothed = smoothed[crop[0]]
        cell_values = grid.sample_cells(smoothed)
        depths = self._compute_depths(cell_values)
        background, candidate_level, std = self._estimate_levels(cell_values, region[0], n_threads)
        values = np.zeros(get_region_shape(region), np.float32)

        def compute_section(z: int) -> None:
            if depths[z].max() > _MIN_PLAQUE_DEPTH:
                levels = background[z], std[z], depths[z]
                values[z] = self._compute_section(smoothed[z], *levels, crop[1:])

        with limit_opencv_threads(1):
            map_in_threads(compute_section, range(len(values)), n_threads)
        cells = (slice(None), *grid.convert_to_cells(crop)[1:])
        scale = np.maximum(background[cells], self.statistics.noise_floor)
        candidate_level = (candidate_level - background)[cells] / scale
        return ContrastBlock(
            values, candidate_level, std[cells] / scale, depths[cells] > _MIN_TISSUE_DEPTH
        )

    def _read_smoothed(self, region: Region, n_threads: int) -> NDArray:
        sigmas = SMOOTHING_SIGMA * self.config.radius / self.grid.spacing
        return apply_gaussian_filter(
            self.grid.read(region, self.statistics.mix_channels), sigmas, n_threads
        )

    def _compute_depths(self, cell_values: NDArray) -> NDArray:
        """Return the fraction of tissue around each cell, which excludes specks in empty space."""
        level = self.statistics.empty_level
        if level is None or cell_values.min() > level:
            return np.ones(cell_values.shape, np.float32)
        bright = (cell_values > level).astype(np.float32)
        return ndimage.gaussian_filter(
            bright, self._disk_radius / 3, mode="nearest", truncate=3, axes=(1, 2)
        )

    def _estimate_levels(
        self, cell_values: NDArray, sections: slice, n_threads: int
    ) -> list[NDArray]:
        """Return each cell's background, candidate level and standard deviation."""
        if self.statistics.levels:
            return [
                np.full(cell_values.shape, level, np.float32) for level in self.statistics.levels
            ]
        mask = None
        if self.statistics.empty_level is not None:  # The outermost cells hold the bright edge.
            mask = ndimage.minimum_filter(cell_values > self.statistics.empty_level, (1, 3, 3))
        background_percentile, candidate_percentile = self.config.percentiles
        low, background, candidate_level = local_percentile(
            cell_values,
            self._disk_radius,
            (background_percentile / 4, background_percentile, candidate_percentile),
            mask=mask,
            n_jobs=n_threads,
        )
        # The standard deviation comes from the lower tail, which plaques do not affect.
        low_z, background_z, high_z = map(
            compute_z_score,
            (background_percentile / 4, background_percentile, candidate_percentile),
        )
        std = (background - low) / np.float32(background_z - low_z)
        # A large, bright plaque must not raise the candidate level of its neighbors.
        np.minimum(
            candidate_level, background + 3 * (high_z - background_z) * std, out=candidate_level
        )
        # In a tangential section the brain is a blob, but no brighter than in adjacent sections.
        # Attenuation with depth is divided out, so that it is not mistaken for this.
        window = 2 * self.grid.count_voxels(2 * self.config.radius)[0] + 1
        gains = self.statistics.axial_gains[sections, np.newaxis, np.newaxis]
        adjacent = gains * ndimage.maximum_filter1d(background / gains, window, axis=0)
        np.maximum(candidate_level, adjacent, out=candidate_level)
        return [background, candidate_level, std]

    def _compute_section(
        self, smoothed: NDArray, levels: NDArray, std: NDArray, depths: NDArray, crop: Region
    ) -> NDArray:
        """Return the contrast in part of a section, without its stripes and bright edge."""
        grid, axis = self.grid, self.statistics.stripe_axis
        background = grid.interpolate_cells(levels, smoothed.shape)
        depth = (
            grid.interpolate_cells(depths, smoothed.shape)
            if depths.min() < _MAX_EDGE_DEPTH
            else None
        )
        residual = smoothed - background
        if depth is not None:
            residual[depth < _MIN_STRIPE_DEPTH] = np.nan
        # Stripes are shadows: a row that is much brighter than the background consists of plaques.
        limit = grid.interpolate_cells(2 * std, smoothed.shape)
        background += np.minimum(
            estimate_stripes(residual, axis, grid.strides[1 + axis]), limit, out=limit
        )
        np.subtract(smoothed, background, out=residual)
        residual /= np.maximum(background, self.statistics.noise_floor, out=background)
        if depth is None:
            return residual[crop]
        contrast = np.where(depth[crop] > _MIN_PLAQUE_DEPTH, residual[crop], 0)
        band = np.nonzero((depth[crop] > _MIN_PLAQUE_DEPTH) & (depth[crop] < _MAX_EDGE_DEPTH))
        if len(band[0]):
            pixels = np.array([i + s.start for i, s in zip(band, crop, strict=True)])
            cells = pixels[0] // grid.strides[1], pixels[1] // grid.strides[2]
            dy, dx = (
                ndimage.correlate1d(depths, np.array([-1, 0, 1]) / cell_size, i, mode="nearest")[
                    cells
                ]
                for i, cell_size in enumerate(self._cell_size)
            )
            radii = self.config.radius / grid.spacing[1:]
            contrast[band] -= compute_edge_median(residual, pixels, np.arctan2(dy, dx), radii)
        return contrast
