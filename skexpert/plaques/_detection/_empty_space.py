"""The intensity level that separates empty space from tissue, including dimly lit tissue."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

#: Typical tissue is at least this many times brighter than empty space.
_MIN_TISSUE_RATIO = 2.5
#: A gap in a histogram is below this fraction of the peaks on both sides.
_GAP_FRACTION = 0.25
#: The position of the level between empty space (0) and the dimmest tissue (1).
_LEVEL_POSITION = 0.4
#: The dark cells are tested in bands of intensity, whose limits have this ratio.
_BAND_RATIO = 1.25
_BAND_COUNT = 24
#: A band needs this many cells, and this fraction of all cells, to be tested.
_MIN_BAND_CELLS = 64
_MIN_BAND_FRACTION = 0.005
#: The window, in cells, of the local median and of the margin around brighter tissue.
_WINDOW = (1, 5, 5)
#: Texture is significant if the cells vary by this multiple of what white noise explains.
_MIN_TEXTURE_RATIO = 1.2
#: A blob exceeds its local median by this many standard deviations.
_MIN_BLOB_Z_SCORE = 6
#: Dim tissue has the texture or blobs of bright tissue to within this factor.
_MAX_STRUCTURE_RATIO = 5


def find_empty_level(medians: NDArray, noise: float) -> float | None:
    """Return the level that separates the darkest mode of the local ``medians``, or None.

    The mode must be followed by a gap in the histogram, and the rest must be much brighter.
    ``noise`` is the standard deviation of the voxel noise.
    """
    low, high = np.percentile(medians, [0.2, 99.8])
    floor = max(noise, 0.01 * high)
    if high <= _MIN_TISSUE_RATIO * max(low, floor):
        return None
    log_medians = np.log(medians.clip(floor, high))
    counts, edges = np.histogram(log_medians, 64)
    density = ndimage.gaussian_filter1d(counts.astype(float), 1.5, mode="constant")
    peaks = np.minimum(np.maximum.accumulate(density), np.maximum.accumulate(density[::-1])[::-1])
    gaps = np.flatnonzero(density < _GAP_FRACTION * peaks)
    if not len(gaps):
        return None
    is_dark = log_medians < edges[gaps[0] + 1]
    empty = math.exp(np.median(log_medians[is_dark]))
    dim, typical = np.exp(np.percentile(log_medians[~is_dark], [10, 50]))
    if typical <= _MIN_TISSUE_RATIO * empty:
        return None
    return empty + _LEVEL_POSITION * (dim - empty)


def lower_level_below_tissue(
    level: float, medians: NDArray, cell_means: NDArray, noise_variances: NDArray
) -> float | None:
    """Lower ``level`` below all dim tissue; return None if no empty space remains.

    Intensity alone cannot distinguish a shadow from empty space. Structure can: illumination is a
    factor, so dim tissue has about the relative texture and blobs of bright tissue. The arrays have
    one value per cell: the local median, the mean, and the white-noise variance of that mean.
    """
    structure = _CellStructure(cell_means, noise_variances)
    is_bright = ndimage.minimum_filter(medians, _WINDOW) > level
    if not is_bright.any():
        return level
    local_maxima = ndimage.maximum_filter(medians, _WINDOW)
    min_count = max(_MIN_BAND_CELLS, _MIN_BAND_FRACTION * medians.size)
    darkest = max(np.percentile(medians, 0.5), 0)
    band_top = level
    result = level
    for _ in range(_BAND_COUNT):
        band_bottom = band_top / _BAND_RATIO
        # The margin excludes the bright edge of the tissue found so far.
        in_band = (medians > band_bottom) & (medians <= band_top) & (local_maxima <= level)
        band_top = band_bottom
        if np.count_nonzero(in_band) < min_count or not structure.is_similar(in_band, is_bright):
            continue
        dim = np.percentile(medians[in_band], 10)
        is_darker = local_maxima < dim / _BAND_RATIO**0.5
        if np.count_nonzero(is_darker) < min_count:
            return None
        # The following bands are tested away from everything that may be tissue.
        level = float(darkest + _LEVEL_POSITION * (dim - darkest))
        # Empty space can be unevenly lit too, so the result lies above its brighter parts.
        empty = np.percentile(medians[is_darker], 90)
        result = float(empty + _LEVEL_POSITION * (dim - empty))
    return result


class _CellStructure:
    """The variation of the cell means around their local median, at the scale of a plaque."""

    def __init__(self, cell_means: NDArray, noise_variances: NDArray) -> None:
        self._background = ndimage.median_filter(cell_means, _WINDOW)
        self._residuals = cell_means - self._background
        self._noise_variances = noise_variances
        self._is_local_maximum = cell_means == ndimage.maximum_filter(cell_means, (1, 3, 3))

    def is_similar(self, is_dark: NDArray, is_bright: NDArray) -> bool:
        """Return whether the cells ``is_dark`` have the texture or the blobs of ``is_bright``."""
        dark_texture, dark_blobs = self._measure(is_dark)
        bright_texture, bright_blobs = self._measure(is_bright)
        if _is_comparable(dark_texture, bright_texture):
            return True
        if not (len(dark_blobs) and len(bright_blobs)):
            return False
        # Debris in empty space is rarer than plaques, or has another contrast.
        expected_count = len(bright_blobs) * is_dark.sum() / is_bright.sum()
        is_frequent = len(dark_blobs) * _MAX_STRUCTURE_RATIO > expected_count
        return bool(is_frequent and _is_comparable(np.median(dark_blobs), np.median(bright_blobs)))

    def _measure(self, mask: NDArray) -> tuple[float, NDArray]:
        """Return the texture's relative standard deviation and the blobs' contrasts in ``mask``."""
        background = float(np.median(self._background[mask]))
        if background <= 0:
            return 0.0, np.empty(0)
        residuals = self._residuals[mask] / background
        noise = math.sqrt(self._noise_variances[mask].mean()) / background
        std = float(np.percentile(np.abs(residuals), 68))
        is_blob = self._is_local_maximum[mask] & (residuals > _MIN_BLOB_Z_SCORE * max(std, noise))
        texture = math.sqrt(std**2 - noise**2) if std > _MIN_TEXTURE_RATIO * noise else 0.0
        return texture, residuals[is_blob]


def _is_comparable(value: float, reference: float) -> bool:
    """Return whether ``value`` is within `_MAX_STRUCTURE_RATIO` of a positive ``reference``."""
    return reference / _MAX_STRUCTURE_RATIO < value < reference * _MAX_STRUCTURE_RATIO
