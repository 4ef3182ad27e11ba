"""Plaque candidates: the peaks of the contrast that are significant, wide and compact.

Nothing here depends on the threshold. Each candidate keeps a small patch, so the cost of all later
steps grows with the number of plaques and not with the volume.
"""

import itertools
import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..._core.lazy.regions import (
    Region,
    convert_to_global,
    convert_to_local,
    expand_region,
    get_region_shape,
    make_full_region,
)
from ..._core.runtime.threads import map_in_threads
from ...features import make_gaussian_kernel
from .._filters import apply_gaussian_filter, apply_opening, compute_median
from ._annulus import ANNULUS_HALO, AnnulusSampler
from ._basins import compute_watershed
from ._config import SMOOTHING_SIGMA
from ._contrast import ContrastMap
from ._grid import upsample_cells
from ._peak_map import RAY_LENGTH, PeakMap

#: The standard deviation of the Gaussian that smooths the density, in plaque radii.
_DENSITY_SIGMA = 0.15
#: The standard deviation of the unsharp mask, in plaque radii.
_SHARPENING_SIGMA = 0.5
_SHARPENING_WEIGHT = 0.8
#: In plaque radii.
_MAX_RADIUS = 3.0
#: In plaque radii. Narrower objects may be cells or ends of vessels, and are not used for tuning.
MIN_COUNTED_RADIUS = 0.5
#: The radius of the morphological opening, as a multiple of ``min_radius``.
_OPENING_RADIUS = 1.2
#: A plaque excludes voxels whose contrast is below this fraction of its peak's.
MIN_PEAK_FRACTION = 0.15
_MIN_CONTRAST = 0.02
_MAX_ELONGATION = 2.5
#: The fraction of its height by which a peak must decrease on every line through it.
_MIN_DROP_FRACTION = 0.4
#: The factor on the axial ray length, since the point spread function has long axial tails.
_AXIAL_RAY_FACTOR = 1.5
#: The fraction of its height that a low-confidence peak must retain after the opening.
_MIN_SOLIDITY = 0.4
#: A candidate is confident at this multiple of ``significance``.
_CONFIDENCE_FACTOR = 2
#: At this multiple of ``significance``, a candidate is not attributed to a vessel.
_CONCLUSIVE_FACTOR = 4
#: The maximum half width of a crossing of vessels after smoothing, in plaque radii.
_MAX_CROSSING_RADIUS = 0.7
#: The factor on that width at the volume's border, where the end of a vessel appears wider.
_TRUNCATED_WIDTH_FACTOR = 1.2
#: In standard deviations of the background. Lower voxels belong to no basin.
_BASIN_FLOOR = 0.3
#: In standard deviations of the voxel noise. A shallower saddle does not separate two peaks.
_SADDLE_TOLERANCE = 0.6
_BATCH_SIZE = 128


@dataclass
class Candidate:
    """A peak of the contrast, and the voxels that may belong to its plaque."""

    region: Region
    #: The peak's voxel in the volume.
    peak: tuple[int, ...]
    #: The contrast in ``region``, and the mask of the peak's watershed basin.
    contrast: NDArray
    basin: NDArray
    #: The local standard deviation of the contrast.
    noise: float
    #: The half width at half maximum, in micrometers.
    radius: float
    #: Whether noise is unlikely to produce such a peak even once in a whole brain.
    is_confident: bool
    #: The peak's height in standard deviations of the local noise, including correlated noise.
    z_score: float
    #: Whether its shape does not rule out a vessel: it is narrow, or near the volume's border.
    is_ambiguous: bool
    #: Whether it is confident, and too significant or too wide for a crossing or end of a vessel.
    is_conclusive: bool
    #: The intensities in ``region``, channels last, and the local background of each channel.
    intensities: NDArray = field(init=False)
    levels: NDArray = field(init=False)

    @property
    def peak_contrast(self) -> float:
        """The maximum contrast in the basin."""
        return float(self.contrast[self.basin].max())


def compute_context_region(contrast_map: ContrastMap, region: Region) -> Region:
    """Return the region whose contrast determines the candidates of ``region``."""
    config = contrast_map.config
    extent = (
        ANNULUS_HALO + 3 * _DENSITY_SIGMA
    ) * config.radius + 2 * _OPENING_RADIUS * config.min_radius
    return contrast_map.grid.expand_to_cells(region, contrast_map.grid.count_voxels(extent))


def estimate_memory_bytes(contrast_map: ContrastMap, region: Region) -> int:
    """Estimate the peak memory of `find_candidates` on ``region``, in bytes."""
    grid, context_region = contrast_map.grid, compute_context_region(contrast_map, region)
    voxel_count, read_count = (
        math.prod(get_region_shape(b))
        for b in (context_region, grid.expand_to_cells(context_region, contrast_map.halo))
    )
    bytes_per_voxel = grid.image.n_channels * (
        4 if grid.bins.max() > 1 else grid.image.dtype.itemsize
    )
    return max(10 * read_count, 21 * voxel_count, (2 + bytes_per_voxel) * voxel_count)


def find_candidates(
    contrast_map: ContrastMap, region: Region, n_threads: int
) -> tuple[list[Candidate], NDArray]:
    """Return the candidates whose peaks lie in ``region``, and the tissue mask of its cells."""
    grid, context_region = contrast_map.grid, compute_context_region(contrast_map, region)
    block = _PeakAnalysis(contrast_map, context_region, n_threads)
    crop = convert_to_local(region, context_region)
    annulus, tissue = block.annulus, block.contrast.tissue[grid.convert_to_cells(crop)]
    candidates = list(
        itertools.chain(
            *map_in_threads(block.select_candidates, block.batch_peaks(crop), n_threads)
        )
    )
    # The channels are read again after the block's memory is released.
    del block
    channels = grid.read(context_region) if candidates else np.empty(0)
    for start in range(0, len(candidates), _BATCH_SIZE):
        batch = candidates[start : start + _BATCH_SIZE]
        peaks = np.array([candidate.peak for candidate in batch]) - [
            s.start for s in context_region
        ]
        for candidate, levels in zip(
            batch, annulus.estimate_background(channels, peaks), strict=True
        ):
            candidate.intensities = channels[
                convert_to_local(candidate.region, context_region)
            ].copy()
            candidate.levels = levels
    return candidates, tissue


class _PeakAnalysis:
    """The contrast of a region, and the peaks of its density: the contrast after an opening."""

    def __init__(self, contrast_map: ContrastMap, region: Region, n_threads: int) -> None:
        self.grid = contrast_map.grid
        self.config = contrast_map.config
        self.region = region
        self.contrast = contrast = contrast_map.compute_block(region, n_threads)
        spacing, radius = self.grid.spacing, self.config.radius
        density = apply_opening(
            contrast.values, _OPENING_RADIUS * self.config.min_radius / spacing, n_threads
        )
        density = apply_gaussian_filter(density, _DENSITY_SIGMA * radius / spacing, n_threads)
        # Sharpening gives a separate peak to a small plaque that is adjacent to a large one.
        sharpened = apply_gaussian_filter(density, _SHARPENING_SIGMA * radius / spacing, n_threads)
        sharpened *= -_SHARPENING_WEIGHT
        sharpened += density
        floor = np.maximum(_BASIN_FLOOR * contrast.std, MIN_PEAK_FRACTION * _MIN_CONTRAST)
        voxels = np.flatnonzero(
            sharpened > upsample_cells(floor, make_full_region(sharpened.shape), self.grid.strides)
        )
        self.sigmas = math.hypot(SMOOTHING_SIGMA, _DENSITY_SIGMA) * radius / spacing
        noise_gain = math.prod(np.linalg.norm(make_gaussian_kernel(sigma)) for sigma in self.sigmas)
        self.relative_noise = contrast_map.statistics.relative_noise * noise_gain
        basins, roots, self.peaks = compute_watershed(
            sharpened, density, voxels, _SADDLE_TOLERANCE * self.relative_noise
        )
        self.peak_map = PeakMap(density, basins, roots, spacing, radius)
        self.annulus = AnnulusSampler(self.grid, radius, contrast.tissue)

    def batch_peaks(self, region: Region) -> list[NDArray]:
        """Return batches of the ids of the peaks in ``region`` that exceed the candidate level."""
        ids = np.flatnonzero(self.peak_map.roots == np.arange(len(self.peaks)))[1:]
        peaks, contrast = self.peaks[ids], self.contrast
        indices = tuple(peaks.T)
        cells = tuple((peaks // self.grid.strides).T)
        is_kept = ((peaks >= [s.start for s in region]) & (peaks < [s.stop for s in region])).all(
            axis=1
        )
        is_kept &= contrast.values[indices] > np.maximum(
            contrast.candidate_level[cells], _MIN_CONTRAST
        )
        ids = ids[is_kept & contrast.tissue[cells]]
        return [ids[start : start + _BATCH_SIZE] for start in range(0, len(ids), _BATCH_SIZE)]

    def select_candidates(self, ids: NDArray) -> list[Candidate]:
        """Return a candidate for each peak in ``ids`` that is significant, wide and compact."""
        peak_map = self.peak_map
        config = self.config
        peaks = self.peaks[ids]
        widths, axial_factor = peak_map.correct_axial_blur(
            peak_map.measure_half_widths(peak_map.density, peaks, np.zeros(len(ids)))
        )
        distances = (
            1.3 * np.fmin(compute_median(widths), _MAX_RADIUS * peak_map.radius)
            + 0.4 * peak_map.radius
        )
        baselines, _ = peak_map.sample_surroundings(
            peak_map.density, peaks, distances, axial_factor
        )
        noise = np.fmax(self.annulus.estimate_noise(peak_map.density, peaks), self.relative_noise)
        heights = peak_map.density[tuple(peaks.T)] - baselines
        is_kept = heights > config.significance * noise * self._compute_border_factor(
            peaks, self.sigmas
        )
        ids, peaks, distances, axial_factor, baselines, noise, heights = (
            x[is_kept] for x in (ids, peaks, distances, axial_factor, baselines, noise, heights)
        )
        # High confidence also allows for noise that is correlated at the scale of a plaque.
        conservative_noise = np.fmax(noise, self.annulus.estimate_std(peak_map.density, peaks))
        conservative_noise = conservative_noise * self._compute_border_factor(
            peaks, peak_map.radius / peak_map.spacing
        )
        is_confident = heights > _CONFIDENCE_FACTOR * config.significance * conservative_noise

        widths = peak_map.measure_half_widths(peak_map.density, peaks, baselines)
        radii = compute_median(widths)
        is_kept = (
            np.fmax.reduce(peak_map.correct_axial_blur(widths)[0], axis=1)
            <= _MAX_ELONGATION * radii
        )
        is_kept &= (radii > 0) & (radii <= _MAX_RADIUS * peak_map.radius)
        # The opening can split a ridge into several peaks, so the other tests use the contrast.
        values = self.contrast.values
        baselines, ray_minima = peak_map.sample_surroundings(
            values, peaks, distances, _AXIAL_RAY_FACTOR * axial_factor
        )
        contrast_radii = compute_median(peak_map.measure_half_widths(values, peaks, baselines))
        peak_values = values[tuple(peaks.T)]
        is_high_ray = (
            ray_minima
            > (peak_values - _MIN_DROP_FRACTION * (peak_values - baselines))[:, np.newaxis]
        )
        is_kept &= ~np.logical_and(*np.split(is_high_ray, 2, axis=1)).any(axis=1)
        # A single high ray leads to an adjacent plaque, or along a vessel from its end.
        is_kept &= (contrast_radii >= MIN_COUNTED_RADIUS * peak_map.radius) | ~is_high_ray.any(
            axis=1
        )
        is_kept &= contrast_radii >= config.min_radius
        positions = peaks + [axis.start for axis in self.region]
        is_truncated = self.grid.compute_border_distances(positions).min(axis=1) < config.radius
        is_ambiguous = is_truncated | (contrast_radii < MIN_COUNTED_RADIUS * config.radius)
        max_vessel_radii = np.where(is_truncated, _TRUNCATED_WIDTH_FACTOR, 1.0)
        max_vessel_radii *= _MAX_CROSSING_RADIUS * config.radius
        is_conclusive = heights > _CONCLUSIVE_FACTOR * config.significance * conservative_noise
        is_conclusive |= is_confident & (contrast_radii > max_vessel_radii)
        candidates = {
            i: Candidate(
                *self._extract_patch(ids[i], radii[i], axial_factor[i]),
                float(noise[i]),
                float(contrast_radii[i]),
                is_confident[i],
                float(heights[i]) / float(conservative_noise[i])
                if conservative_noise[i]
                else math.inf,
                bool(is_ambiguous[i]),
                bool(is_conclusive[i]),
            )
            for i in np.flatnonzero(is_kept)
        }
        # The opening removes most of the height of a cell cluster or a vessel crossing.
        return [
            c
            for i, c in candidates.items()
            if c.is_confident or heights[i] >= _MIN_SOLIDITY * (c.peak_contrast - baselines[i])
        ]

    def _compute_border_factor(self, peaks: NDArray, sigmas: NDArray) -> NDArray:
        """Return the noise factor near the border, where symmetric padding repeats voxels."""
        border_distances = np.minimum(
            peaks + 0.5, np.subtract(self.peak_map.density.shape, peaks) - 0.5
        )
        return np.sqrt(1 + np.exp(-((border_distances / sigmas) ** 2))).prod(axis=1)

    def _extract_patch(
        self, peak_id: int, radius: float, axial_factor: float
    ) -> tuple[Region, tuple[int, ...], NDArray, NDArray]:
        """Return the region, position, contrast and basin of a peak with half width ``radius``."""
        peak, values = self.peaks[peak_id], self.contrast.values
        extent = min(1.8 * radius, RAY_LENGTH * self.config.radius)
        voxel = tuple(slice(i, i + 1) for i in peak.tolist())
        depth = min(extent * axial_factor, RAY_LENGTH * self.config.radius)
        spacing = self.grid.spacing * (extent / depth, 1, 1)
        region, _ = expand_region(
            voxel, tuple(np.ceil(extent / spacing).astype(int).tolist()), values.shape
        )
        dz, dy, dx = (
            ((np.arange(s.start, s.stop) - i) * step) ** 2
            for s, i, step in zip(region, peak, spacing, strict=True)
        )
        basin = dz[:, None, None] + dy[:, None] + dx <= extent**2
        basin &= self.peak_map.roots.take(self.peak_map.basins[region]) == peak_id
        basin &= values[region] >= MIN_PEAK_FRACTION * values[tuple(peak)]
        bounding_box = _compute_bounding_box(basin)
        region = convert_to_global(bounding_box, region)
        position = tuple(s.start for s in convert_to_global(voxel, self.region))
        return (
            convert_to_global(region, self.region),
            position,
            values[region].copy(),
            basin[bounding_box].copy(),
        )


def _compute_bounding_box(mask: NDArray) -> Region:
    """Return the smallest region that contains all true voxels of ``mask``."""
    spans = (np.flatnonzero(mask.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1)))
    return tuple(slice(int(span[0]), int(span[-1]) + 1) for span in spans)
