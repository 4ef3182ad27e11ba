"""Shape measurements that distinguish a plaque from noise, a speck, a vessel or the brain's edge.

Every measurement casts rays from the peak. A plaque decreases along all of them; a vessel or a
sheet stays high in both directions of some line.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .._filters import compute_median
from . import _peaks

#: The maximum length of a ray, in plaque radii.
RAY_LENGTH = 4.0
#: In plaque radii.
_RAY_STEP = 0.2
#: The samples per ray in `PeakMap.sample_surroundings`.
_SAMPLES_PER_RAY = 6
#: The maximum ratio of axial to lateral width that is attributed to the point spread function.
_MAX_AXIAL_FACTOR = 3.5
_LINE_COUNT = 48
GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


@dataclass
class PeakMap:
    """A block's density and its watershed. Lengths are in micrometers."""

    density: NDArray
    #: The basin of each voxel, and the root that each basin is merged into.
    basins: NDArray
    roots: NDArray
    spacing: NDArray
    radius: float

    def measure_half_widths(self, values: NDArray, peaks: NDArray, baselines: NDArray) -> NDArray:
        """Return the half width at half maximum above ``baselines``, per peak and line.

        A ray ends at another peak's basin. If it leaves the volume, the opposite ray replaces it.
        """
        step = _RAY_STEP * self.radius
        rays = (self._make_ray_directions() * step / self.spacing).astype(np.float32)
        levels = ((values[tuple(peaks.T)] + baselines) / 2).astype(np.float32)
        n_steps = round(RAY_LENGTH / _RAY_STEP)
        widths = _peaks.measure_ray_widths(
            values, peaks, levels, rays, n_steps, self.basins, self.roots
        )
        first, second = np.split(step * widths, 2, axis=1)
        return (np.fmin(first, second) + np.fmax(first, second)) / 2

    def correct_axial_blur(self, widths: NDArray) -> tuple[NDArray, NDArray]:
        """Return ``widths`` corrected for axial blur, and the ratio of axial to lateral width."""
        axial_components = self._make_ray_directions()[:_LINE_COUNT, 0]
        lateral = compute_median(widths[:, axial_components < 0.25])
        axial_factor = np.nan_to_num(widths[:, -1] / lateral.clip(1e-6)).clip(1, _MAX_AXIAL_FACTOR)
        return widths * np.sqrt(
            1 - axial_components**2 * (1 - axial_factor[:, np.newaxis] ** -2)
        ), axial_factor

    def sample_surroundings(
        self, values: NDArray, peaks: NDArray, distances: NDArray, axial_factor: NDArray
    ) -> tuple[NDArray, NDArray]:
        """Return the median on a sphere around each peak, and the minimum on each ray to it.

        The spheres have the radii ``distances``. Rays that leave the volume give NaN.
        """
        lengths = distances[:, np.newaxis] / self.spacing
        lengths[:, 0] *= axial_factor
        rays = self._make_ray_directions().astype(np.float32)
        ray_minima, end_values = _peaks.sample_ray_minima(
            values, peaks, lengths.astype(np.float32), rays, _SAMPLES_PER_RAY
        )
        return np.nan_to_num(compute_median(end_values)), ray_minima

    def _make_ray_directions(self) -> NDArray:
        """Return unit vectors on a hemisphere (one section: a semicircle), then their negatives."""
        i = np.arange(_LINE_COUNT) + 0.5
        z, angle = i / _LINE_COUNT, i * GOLDEN_ANGLE
        if len(self.density) == 1:
            z, angle = 0 * i, i * math.pi / _LINE_COUNT
        lateral_components = np.sqrt(1 - z**2)
        lines = np.column_stack(
            [z, lateral_components * np.sin(angle), lateral_components * np.cos(angle)]
        )
        return np.concatenate([lines, -lines])
