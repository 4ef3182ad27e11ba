"""Ranking the regions in which a prediction is uncertain."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from skimage.measure import block_reduce

from .._core.lazy.regions import Region
from .._core.runtime.progress import track_progress
from ._prediction import Prediction

#: Square cells of this width in pixels count by their least uncertain pixel. This discards
#: outlines, along which two classes always tie.
_CELL_SIZE = 4
#: The weight of a cell's mean, which ranks speckled regions and thin structures after solid ones.
_MEAN_WEIGHT = 0.01
#: The distance in pixels from a region's center to its edges.
_REGION_RADIUS = 16
#: The standard deviation, in cells, of the window over which a region's score is averaged.
_WINDOW_SIGMA = _REGION_RADIUS / _CELL_SIZE / 2
#: A cell below this mean uncertainty counts as certain.
_MIN_UNCERTAINTY = 0.01


class UncertainRegion(NamedTuple):
    """A square in one section of a sample. ``center`` is its section, row and column."""

    sample_index: int
    region: Region
    center: tuple[int, int, int]


class UncertainRegionQueue:
    """Returns the regions of ``prediction`` in order of decreasing uncertainty.

    It skips those that overlap a visited one, or lie as close to it in a neighboring section.

    Attributes
    ----------
    visited : list of UncertainRegion
    """

    def __init__(self, prediction: Prediction) -> None:
        self._prediction = prediction
        self.visited: list[UncertainRegion] = []
        self._searched_pixel_count = 0
        # The columns are the score, sample index, section, row and column.
        self._peaks = np.empty((0, 5))
        spacing = prediction.scene.spacing or (1, 1)
        self._pixel_lengths = np.array([spacing[0] / spacing[-1] if len(spacing) == 3 else 1, 1, 1])

    def find_next(self) -> UncertainRegion | None:
        """Return the most uncertain region that is computed and not visited, or None."""
        if (pixel_count := self._prediction.computed_pixel_count) != self._searched_pixel_count:
            self._peaks = self._find_all_peaks()
            self._searched_pixel_count = pixel_count
        peaks = self._peaks
        for sample_index, _, center in self.visited:
            distances = (np.abs(peaks[:, 2:] - center) * self._pixel_lengths).max(axis=1)
            peaks = peaks[(peaks[:, 1] != sample_index) | (distances >= 2 * _REGION_RADIUS)]
        if not len(peaks):
            return None
        sample_index, section, row, column = map(int, peaks[peaks[:, 0].argmax(), 1:])
        shape = self._prediction.scene.spatial_shape
        square = (
            slice(max(index - _REGION_RADIUS, 0), min(index + _REGION_RADIUS, length))
            for index, length in zip((row, column), shape[-2:], strict=True)
        )
        region = (slice(section, section + 1), *square)[-len(shape) :]
        return UncertainRegion(sample_index, region, (section, row, column))

    def _find_all_peaks(self) -> NDArray:
        prediction = self._prediction
        sections = sorted(prediction.computed_sections)
        tables = []
        for sample_index, section in track_progress(sections, "Searching", 0):
            sample = prediction.scene.get_result_sample(prediction.uncertainty, sample_index)
            scores, rows, columns = find_peaks(sample[section] if sample.ndim == 3 else sample[:])
            indices = np.tile([sample_index, section], (len(scores), 1))
            tables.append(np.column_stack([scores, indices, rows, columns]))
        return np.concatenate(tables)


def find_peaks(uncertainty: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """Return the scores, rows and columns of the uncertain regions in a 2-D ``uncertainty``."""
    minima = block_reduce(uncertainty, _CELL_SIZE, np.min)
    means = block_reduce(uncertainty, _CELL_SIZE, np.mean)
    # The squares favor a few ties over the wide, faint flanks of outlines.
    cells = np.where(means < _MIN_UNCERTAINTY, 0, minima**2 + _MEAN_WEIGHT * means**2)
    scores = ndimage.gaussian_filter(cells, _WINDOW_SIGMA, mode="constant")
    maxima = ndimage.maximum_filter(scores, 2 * _REGION_RADIUS // _CELL_SIZE - 1)
    rows, columns = np.nonzero((scores == maxima) & (scores > 0))
    offset = _CELL_SIZE // 2
    return scores[rows, columns], rows * _CELL_SIZE + offset, columns * _CELL_SIZE + offset
