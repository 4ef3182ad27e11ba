"""Downsampled, normalized copies of a brain and a template, for registration."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from skimage.filters import threshold_otsu

from ..._core.finite_values import check_finite
from ..._core.image import Image
from ..._core.lazy.dask_arrays import get_chunk_shape, read_region
from ..._core.lazy.regions import get_region_shape, make_full_region, split_region
from ..._core.runtime.context import get_sample_name
from ..._core.runtime.threads import raise_if_cancelled
from ...features import correlate_along_axis, make_gaussian_kernel
from .._detection._grid import convert_voxels_to_cells
from .._filters import apply_gaussian_filter

# The voxels that are read at once.
_VOXELS_PER_READ = 2**23
#: The standard deviation of the local contrast's window, in grid steps of each level.
_CONTRAST_SIGMA = 1.5


@dataclass(frozen=True)
class IsotropicVolume:
    """Values on an isotropic grid with spacing ``step``, whose first point is at ``origin``."""

    values: NDArray
    origin: NDArray
    step: float

    def downsample(self, factor: int) -> IsotropicVolume:
        """Return the volume smoothed and subsampled by ``factor``."""
        if factor == 1:
            return self
        values = smooth_volume(self.values, factor / 2, 3)[::factor, ::factor, ::factor]
        return IsotropicVolume(values.copy(), self.origin, self.step * factor)

    def resample_onto(self, grid: IsotropicVolume, matrix: NDArray) -> NDArray:
        """Return the values at the points of ``grid``, mapped by the 3x4 ``matrix``."""
        offset = (matrix @ np.append(grid.origin, 1) - self.origin) / self.step
        linear = matrix[:, :3] * grid.step / self.step
        return ndimage.affine_transform(self.values, linear, offset, grid.values.shape, order=1)


class DownsampledVolume:
    """One channel of a volume, block-averaged to about ``size`` voxels along its longest axis.

    Attributes
    ----------
    center : ndarray of shape (3,)
        The centroid of the tissue, in voxels of the original image.
    radius : float
        The tissue's root-mean-square distance from there, in the unit of ``spacing``.
    spacing : ndarray of shape (3,)
        The original spacing, divided by its maximum.
    """

    def __init__(self, image: Image, channel: int, size: int) -> None:
        spacing = np.array(image.spacing or (1.0, 1.0, 1.0))
        # Rounding keeps the result the same in any unit of length.
        self.spacing = (spacing / spacing.max()).round(9)
        self._shape = shape = np.array(image.spatial_shape)
        block_shape = (shape * self.spacing).max() / size / self.spacing
        self._block_shape = block_shape.astype(int).clip(1, shape)
        self._values = _rescale_intensity(_compute_block_means(image, channel, self._block_shape))
        smoothed = ndimage.uniform_filter(self._values, 3)
        # The square root makes Otsu's method group dim tissue with bright tissue.
        square_roots = np.sqrt(smoothed.clip(0))
        tissue = square_roots >= threshold_otsu(square_roots.ravel())
        self.center = np.zeros(3)
        variance = np.zeros(3)
        for axis in range(3):
            weights = tissue.sum(axis=tuple({0, 1, 2} - {axis}))
            voxels = (np.arange(len(weights)) + 0.5) * self._block_shape[axis] - 0.5
            self.center[axis] = np.average(voxels, weights=weights)
            variance[axis] = np.average((voxels - self.center[axis]) ** 2, weights=weights)
        self.radius = float(np.sqrt((variance + self._block_shape**2 / 12) @ self.spacing**2))

    def resample(self, step: float, max_extent: float) -> IsotropicVolume:
        """Resample to an isotropic grid, up to ``max_extent`` steps from the tissue's centroid.

        The result's coordinates count steps from that centroid.
        """
        voxels = step / self.spacing
        low = np.maximum(-self.center / voxels, -max_extent)
        high = np.minimum((self._shape - 1 - self.center) / voxels, max_extent)
        shape = np.maximum(np.rint(high - low).astype(int) + 1, 4)
        origin = (low + high - (shape - 1)) / 2
        zoom = voxels / self._block_shape
        smoothed = ndimage.gaussian_filter(self._values, np.sqrt((zoom**2 - 1).clip(0) / 8))
        offset = (self.center + origin * voxels + 0.5) / self._block_shape - 0.5
        values = ndimage.affine_transform(
            smoothed, np.diag(zoom), offset, tuple(shape), order=1, mode="nearest"
        )
        return IsotropicVolume(values, origin, 1.0)


def _compute_block_means(image: Image, channel: int, block_shape: NDArray) -> NDArray:
    """Average ``channel`` over whole blocks of shape ``block_shape``, a few chunks at a time."""
    channels = () if image.channel_axis is None else (channel,)
    sums = np.zeros(image.spatial_shape // block_shape)
    depth, *in_plane_chunks = (get_chunk_shape(image.data) or (1, 1, 1))[:3]
    counts = np.ceil(
        np.maximum(in_plane_chunks, math.sqrt(_VOXELS_PER_READ / depth)) / block_shape[1:]
    ).astype(int)
    for region in split_region(
        make_full_region(sums.shape * block_shape), (depth, *(counts * block_shape[1:]))
    ):
        raise_if_cancelled()
        _, rows, columns = cells = convert_voxels_to_cells(region, block_shape.tolist())
        _, height, width = get_region_shape(cells)
        for z, values in enumerate(read_region(image.data, (*region, *channels)), region[0].start):
            section = np.ascontiguousarray(values, np.float32)
            lines = section.reshape(height, block_shape[1], -1).sum(axis=1, dtype=float)
            sums[z // block_shape[0], rows, columns] += lines.reshape(
                height, width, block_shape[2]
            ).sum(axis=2)
    sums /= block_shape.prod()
    check_finite(sums, get_sample_name())
    return sums


def _rescale_intensity(values: NDArray) -> NDArray:
    """Rescale to [0, 1], clipping bright voxels such as plaques, which the template lacks."""
    low, mean = np.percentile(values, 1), values.mean()
    bright = values[values > mean]
    high = np.percentile(bright, 97) if len(bright) else low
    return ((values - low) / (high - low or 1)).clip(0, 1).astype(np.float32)


def smooth_volume(values: NDArray, sigma: float, truncate: float) -> NDArray:
    """Return ``values`` under a Gaussian filter of ``sigma`` voxels, with edge padding."""
    weights = make_gaussian_kernel(sigma, truncate)
    values = np.pad(values, len(weights) // 2, "edge")
    for axis in range(3):
        raise_if_cancelled()
        values = correlate_along_axis(values, axis, weights)
    return values


def compute_local_contrast(values: NDArray) -> NDArray:
    """Return ``values`` standardized in a Gaussian window, which cancels shading and gain."""
    residual = values - apply_gaussian_filter(values, [_CONTRAST_SIGMA] * 3, 1)
    variance = apply_gaussian_filter(residual**2, [_CONTRAST_SIGMA] * 3, 1)
    return residual / np.sqrt(variance + 0.05 * variance.mean() + np.float32(1e-12))


def compute_correlation(first: NDArray, second: NDArray) -> float:
    """Return the Pearson correlation coefficient, or 0 if either array is constant."""
    if not first.size:
        return 0.0
    a, b = (values - values.mean(dtype=float) for values in (first, second))
    return float((a * b).sum() / (np.sqrt((a * a).sum() * (b * b).sum()) + 1e-9))
