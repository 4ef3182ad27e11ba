"""Noise and background estimates from an annulus around each peak."""

import math

import numpy as np
from numpy.typing import NDArray

from .._filters import compute_median, compute_quantiles
from ._grid import DetectionGrid
from ._peak_map import GOLDEN_ANGLE

#: The outer radius of the annulus, in plaque radii.
_RADIUS = 3.2
#: The lag of the second differences, in plaque radii.
_LAG = 1.2
#: In plaque radii.
ANNULUS_HALO = _RADIUS + _LAG
_SAMPLE_COUNT = 256


class AnnulusSampler:
    """Samples voxels of an annular slab around peaks, within the cell mask ``tissue``."""

    def __init__(self, grid: DetectionGrid, radius: float, tissue: NDArray) -> None:
        i = np.arange(_SAMPLE_COUNT) + 0.5
        depth = min((grid.shape[0] - 1) * grid.spacing[0] / (8 * radius), 0.7)
        radial_distance, angle = np.sqrt(0.15 + 0.85 * i / len(i)), i * GOLDEN_ANGLE
        z = depth * (2 * (i * math.sqrt(2) % 1) - 1)
        unit_offsets = np.array(
            [z, radial_distance * np.sin(angle), radial_distance * np.cos(angle)]
        )
        self._offsets = np.rint(
            unit_offsets * _RADIUS * radius / grid.spacing[:, np.newaxis]
        ).astype(int)
        self._lags = np.diag(np.rint(_LAG * radius / grid.spacing).clip(1).astype(int))[1:]
        self._tissue, self._strides = tissue, np.reshape(grid.strides, (3, 1, 1))

    def estimate_noise(self, density: NDArray, peaks: NDArray) -> NDArray:
        """Return the standard deviation at plaque scale, from second differences."""
        center_values = self._sample_annuli(density, peaks)
        second_differences = [
            np.abs(
                self._sample_annuli(density, peaks - lag)
                - 2 * center_values
                + self._sample_annuli(density, peaks + lag)
            )
            for lag in self._lags
        ]
        return compute_median(np.hstack(second_differences)) / (0.6745 * math.sqrt(6))

    def estimate_std(self, density: NDArray, peaks: NDArray) -> NDArray:
        """Return the standard deviation from the lower tail, which includes correlated noise."""
        low, median = compute_quantiles(self._sample_annuli(density, peaks), (0.16, 0.5))
        return median - low

    def estimate_background(self, channels: NDArray, peaks: NDArray) -> NDArray:
        """Return each channel's median, as (n_peaks, n_channels)."""
        return np.nan_to_num(
            compute_median(np.moveaxis(self._sample_annuli(channels, peaks), -1, 1))
        )

    def _sample_annuli(self, values: NDArray, peaks: NDArray) -> NDArray:
        """Return ``values`` on the annuli; NaN outside the volume and in empty space."""
        positions = peaks.T[..., np.newaxis] + self._offsets[:, np.newaxis]
        voxels = positions.clip(0, np.reshape(values.shape[:3], (3, 1, 1)) - 1)
        samples = values[tuple(voxels)].astype(np.float32, copy=False)
        is_outside = (voxels != positions).any(axis=0)
        samples[is_outside | ~self._tissue[tuple(voxels // self._strides)]] = np.nan
        return samples
