"""Candidate patches packed into one array, so that one graph cut segments many of them."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, special

from ..._core.lazy.regions import make_full_region
from ...features import FilterBlock, correlate_separably, make_gaussian_kernel
from ...segmentation import graph_cut
from ._candidates import Candidate
from ._config import SMOOTHING_SIGMA, OutlineConfig
from ._contrast import ContrastMap

_BATCH_SIZE = 32
# The maximum outline level, as a fraction of a plaque's peak contrast.
_MAX_OUTLINE_FRACTION = 0.6
# Close to the limit of the graph cut's unary costs.
_MAX_LOG_ODDS = 15.0


class PatchBatch:
    """Patches concatenated along the last axis, separated and surrounded by background."""

    def __init__(self, candidates: Sequence[Candidate], contrast_map: ContrastMap) -> None:
        self.candidates, self.grid = candidates, contrast_map.grid
        shapes = np.array([candidate.basin.shape for candidate in candidates])
        widths = shapes[:, 2] + 1
        starts = widths.cumsum() - widths
        shape = (*(shapes[:, :2].max(axis=0) + 2), widths.sum() + 1)
        #: The candidate index of each column.
        self.candidate_indices = np.append(0, np.repeat(np.arange(len(candidates)), widths))
        #: Per candidate, the offset from batch coordinates to volume coordinates.
        self.offsets = np.array([[s.start - 1 for s in c.region] for c in candidates])
        self.offsets[:, 2] -= starts
        self.peak_contrasts = np.array([candidate.peak_contrast for candidate in candidates])
        #: Per candidate and channel: the background, and the intensity of a contrast of 1.
        self.levels = np.array([candidate.levels for candidate in candidates])
        self.contrast_scales = np.maximum(self.levels, contrast_map.statistics.channel_noise_floors)

        self.contrast = np.full(shape, -np.inf, np.float32)
        self.basins = np.zeros(shape, bool)
        self.intensities = np.empty((*shape, self.levels.shape[1]), np.float32)
        self.intensities[...] = self.levels[self.candidate_indices]
        for candidate, (depth, height, width), x in zip(candidates, shapes, starts, strict=True):
            patch_region = np.s_[1 : 1 + depth, 1 : 1 + height, x + 1 : x + 1 + width]
            self.contrast[patch_region], self.basins[patch_region] = (
                candidate.contrast,
                candidate.basin,
            )
            self.intensities[patch_region] = candidate.intensities
        self._edge_features = self._smooth_channels(SMOOTHING_SIGMA * contrast_map.config.radius)

    def _smooth_channels(self, sigma: float) -> NDArray:
        """Return each channel's smoothed contrast, which gives the graph cut its edge weights."""
        if self.levels.shape[1] == 1:
            return self.contrast.clip(0)[..., np.newaxis]
        out = (self.intensities - self.levels[self.candidate_indices]) / self.contrast_scales[
            self.candidate_indices
        ]
        # The kernels do not cross the gaps, so a patch's result is independent of its batch.
        kernels = [make_gaussian_kernel(s, truncate=1 / s) for s in sigma / self.grid.spacing]
        for channel in np.moveaxis(out, -1, 0):
            block = FilterBlock(np.ascontiguousarray(channel), make_full_region(channel.shape))
            channel[...] = correlate_separably(block, kernels) * np.isfinite(self.contrast)
        return out

    def segment(self, outline_config: OutlineConfig) -> NDArray:
        """Return the flat indices of each candidate's largest component above the threshold."""
        threshold, spacing = outline_config.threshold, self.grid.spacing
        levels = compute_outline_levels(self.peak_contrasts, threshold).astype(np.float32)[
            self.candidate_indices
        ]
        log_odds = (self.contrast / levels - 1).clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)
        probabilities = special.expit(log_odds)
        mask = graph_cut(
            np.stack([1 - probabilities, probabilities], axis=-1),
            self._edge_features / levels[:, np.newaxis]
            if math.isnan(threshold)
            else self._edge_features,
            smoothness=outline_config.surface_cost / spacing.min(),
            sigma=1 if math.isnan(threshold) else threshold,
            spacing=tuple(spacing),
            n_jobs=1,
        )
        mask = mask.view(bool) & self.basins
        voxels = np.flatnonzero(mask)
        components = ndimage.label(mask)[0].ravel()[voxels] - 1
        sizes = np.bincount(components)
        candidate_indices = np.empty(len(sizes), int)
        candidate_indices[components] = self.get_candidate_indices(voxels)
        order = np.lexsort((-sizes, candidate_indices))
        is_largest = np.zeros(len(sizes), bool)
        is_largest[order[np.unique(candidate_indices[order], return_index=True)[1]]] = True
        return voxels[is_largest[components]]

    def get_candidate_indices(self, voxels: NDArray) -> NDArray:
        """Return the candidate index of each of the flat indices ``voxels``."""
        return self.candidate_indices[voxels % len(self.candidate_indices)]

    def convert_to_volume(self, voxels: NDArray) -> NDArray:
        """Convert the flat indices ``voxels`` to (n, 3) volume coordinates."""
        positions = np.column_stack(np.unravel_index(voxels, self.basins.shape))
        return positions + self.offsets[self.get_candidate_indices(voxels)]


def compute_outline_levels(peak_contrasts: NDArray, threshold: float | NDArray) -> NDArray:
    """Return the contrast at which each candidate is outlined, given ``peak_contrasts``.

    The level is ``threshold``, but at most 60% of a peak that exceeds it. If ``threshold`` is NaN,
    the level is half the peak.
    """
    levels = np.where(
        peak_contrasts > threshold,
        np.minimum(threshold, _MAX_OUTLINE_FRACTION * peak_contrasts),
        threshold,
    )
    return np.where(np.isnan(levels), peak_contrasts / 2, levels)


def group_by_patch_shape(candidates: Sequence[Candidate]) -> list[list[Candidate]]:
    """Group ``candidates`` of similar patch shape into batches, to minimize padding."""
    ordered = sorted(candidates, key=lambda candidate: (candidate.basin.shape, candidate.peak))
    return [ordered[i : i + _BATCH_SIZE] for i in range(0, len(ordered), _BATCH_SIZE)]
