"""Volume-wide statistics that every block needs, estimated from the cells of a few sections."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from ..._core.lazy.regions import Region, expand_region, make_full_region, split_region
from ..._core.runtime.threads import map_in_threads
from ...features import local_percentile
from .._filters import apply_gaussian_filter, average_bins
from ._artifacts import compute_running_median
from ._background import (
    compute_z_score,
    estimate_voxel_noise,
    fit_gaussian_laplace_mixture,
    fit_robust_gaussian,
)
from ._config import SMOOTHING_SIGMA, CandidateConfig
from ._empty_space import find_empty_level, lower_level_below_tissue
from ._grid import DetectionGrid

_SECTION_COUNT = 7
_MAX_FIT_SAMPLES = 2**16
#: The minimum radius of the local median that finds empty space, in cells.
_MIN_MEDIAN_RADIUS = 2
#: A smaller change of the log intensity per plaque radius of depth hides few plaques.
_MIN_AXIAL_SLOPE = 0.11
# The pixels that are read at once.
_PIXELS_PER_READ = 2**20


class VolumeStatistics:
    """A volume's empty level, noise, stripe direction and channel weights."""

    def __init__(
        self, grid: DetectionGrid, config: CandidateConfig, disk_radius: float, n_threads: int
    ) -> None:
        depth = grid.shape[0]
        section_count = min(depth, _SECTION_COUNT)
        rows_per_read = grid.strides[1] * max(
            _PIXELS_PER_READ // (grid.strides[1] * grid.shape[2]), 1
        )
        section_indices = (2 * np.arange(section_count) + 1) * depth // (2 * section_count)
        regions = [
            region
            for z in section_indices
            for region in split_region(
                (slice(z, z + 1), *make_full_region(grid.shape[1:])),
                (1, rows_per_read, grid.shape[2]),
            )
        ]

        def assemble_sections(parts: Sequence[NDArray]) -> NDArray:
            cells = np.concatenate(parts, axis=1)
            return cells.reshape(section_count, -1, *cells.shape[2:])

        cells = map_in_threads(partial(_read_cell_samples, grid), regions, n_threads)
        values, differences, cell_means, noise_stds = map(
            assemble_sections, zip(*cells, strict=True)
        )
        median_radius = max(
            disk_radius * (config.structure_scale / config.radius), _MIN_MEDIAN_RADIUS
        )
        intensities = values.mean(axis=-1)
        medians = np.asarray(local_percentile(intensities, median_radius, 50, n_jobs=n_threads))
        level = config.empty_level
        if isinstance(level, str):
            level = find_empty_level(medians, min(map(estimate_voxel_noise, differences.T)))
            if level is not None:
                level = lower_level_below_tissue(level, medians, cell_means, noise_stds**2)
        #: The mixed intensity below which a voxel is empty space, or None.
        self.empty_level = level
        tissue = np.ones(medians.shape, bool)
        if level is not None and (medians > level).any():
            tissue = medians > level

        #: Per section, the relative illumination if it changes steeply with depth, and otherwise 1.
        self.axial_gains = _estimate_axial_gains(
            medians, tissue, section_indices, grid, config.radius
        )

        noise = np.array([estimate_voxel_noise(channel) for channel in differences[tissue].T])
        #: Per channel, the noise level: the lower bound of the background when dividing by it.
        self.channel_noise_floors = np.where(noise > 0, noise, 1).astype(np.float32)
        median_intensities = np.maximum(
            np.median(values[tissue], axis=0), self.channel_noise_floors
        )
        snr_weights = np.minimum(median_intensities / self.channel_noise_floors, 100) * (
            (noise > 0) | (not noise.any())
        )
        snr_weights = snr_weights / snr_weights.sum(dtype=float)
        #: Proportional to the signal-to-noise ratio, and scaled to preserve the mean intensity.
        self.weights = (
            snr_weights / median_intensities * median_intensities.mean(dtype=float)
        ).astype(np.float32)
        self.noise_floor = math.hypot(*self.weights * self.channel_noise_floors)
        #: The standard deviation of the unsmoothed contrast between neighboring voxels.
        self.relative_noise = float(np.linalg.norm(snr_weights * noise / median_intensities))
        #: The axis of a section along which its stripes run, if it has any.
        self.stripe_axis = _find_stripe_axis(np.where(tissue, self.mix_channels(values), np.nan))

        def read_smoothed_cells(region: Region) -> NDArray:
            context_region, crop = expand_region(
                region, grid.count_voxels(3 * SMOOTHING_SIGMA * config.radius), grid.shape
            )
            sigmas = SMOOTHING_SIGMA * config.radius / grid.spacing
            return grid.sample_cells(
                apply_gaussian_filter(grid.read(context_region, self.mix_channels), sigmas, 1)[crop]
            )

        #: The background, candidate level and standard deviation of an evenly lit volume.
        self.levels = None
        if config.background != "percentile":
            sample = assemble_sections(map_in_threads(read_smoothed_cells, regions, n_threads))[
                tissue
            ]
            fit = (
                fit_robust_gaussian
                if config.background == "gaussian"
                else fit_gaussian_laplace_mixture
            )
            mean, std = fit(sample[:: len(sample) // _MAX_FIT_SAMPLES + 1])
            candidate_level = mean + std * compute_z_score(config.percentiles[1])
            self.levels = mean, candidate_level, std

    def mix_channels(self, channels: NDArray) -> NDArray:
        """Return the weighted sum over the last axis, as float32."""
        mixed = np.multiply(channels[..., 0], self.weights[0], dtype=np.float32)
        for channel, weight in enumerate(self.weights[1:], 1):
            mixed += np.multiply(channels[..., channel], weight, dtype=np.float32)
        return mixed


def _read_cell_samples(grid: DetectionGrid, region: Region) -> tuple[NDArray, ...]:
    """Return four arrays over the cells of ``region``.

    They hold the channels of the center voxel, their absolute differences from the neighboring
    voxel, the cell's mean over voxels and channels, and the white noise of that mean.
    """
    block = grid.read(region)
    centers = grid.sample_cells(block).astype(np.float32)
    neighbors = grid.sample_cells(np.roll(block, 1, axis=2)).astype(np.float32)
    differences = centers - neighbors
    means = block.mean(axis=-1, dtype=np.float32)
    for axis in (1, 2):
        means = average_bins(means, grid.strides[axis], axis)
    # The last cell of a row or column can have fewer voxels, so its mean is noisier.
    heights, widths = (
        np.minimum(length - np.arange(0, length, stride), stride)
        for length, stride in zip(block.shape[1:3], grid.strides[1:], strict=True)
    )
    noise = differences.mean(axis=-1, dtype=float) / np.sqrt(2 * np.outer(heights, widths))
    return centers, np.abs(differences), means, noise


def _estimate_axial_gains(
    medians: NDArray, tissue: NDArray, section_indices: NDArray, grid: DetectionGrid, radius: float
) -> NDArray:
    """Return each section's gain, from an exponential fit to the sampled sections' ``medians``."""
    gains = np.ones(grid.shape[0])
    levels = np.array(
        [
            np.percentile(section[mask], 90) if mask.any() else 0
            for section, mask in zip(medians, tissue, strict=True)
        ]
    )
    is_valid = levels > 0
    if np.count_nonzero(is_valid) < 3:
        return gains
    slope = stats.theilslopes(np.log(levels[is_valid]), section_indices[is_valid]).slope
    if abs(slope) * radius / grid.spacing[0] < _MIN_AXIAL_SLOPE:
        return gains
    return np.exp(slope * (np.arange(grid.shape[0]) - grid.shape[0] / 2))


def _find_stripe_axis(cells: NDArray) -> int:
    """Return the section axis (0 or 1) along which transverse second differences persist most."""
    strengths = []
    for along, across in (1, 2), (2, 1):
        levels = compute_running_median(np.diff(cells, 2, axis=across), along)
        strengths.append(np.abs(levels).sum() / max(np.count_nonzero(levels), 1))
    return int(strengths[1] >= strengths[0])
