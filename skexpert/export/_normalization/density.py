"""The likelihood of an image's tiles under the density of the training images' tiles."""

from typing import NamedTuple

import numpy as np

from ..._core.intensity import density as core
from .._functions import arange, count_smaller, log, minimum, where
from .._graph import Tensor
from .tiles import Tiles

#: The offset of a systematic sample, as a fraction of its step.
_SAMPLING_PHASE = 0.4321
#: Positions are clipped to this many cells before the table's end, to leave a cell to interpolate.
_TABLE_MARGIN = 1.001


class TileDensity(NamedTuple):
    """One channel's `_core.intensity.density.TileDensity`, with a flattened ``table``."""

    table: Tensor
    min_mean: Tensor
    mean_step: Tensor
    mean_quantiles: Tensor

    def compute_log_likelihoods(self, tiles: Tiles, gains: Tensor, offsets: Tensor) -> Tensor:
        """Return the weighted log-likelihood of ``tiles`` under each pair of gain and offset."""
        # The rows of the constant texture are all equal, so its contrast is arbitrary.
        log_contrasts = log(where(tiles.contrasts > 0, tiles.contrasts, 1))
        rows = (log_contrasts - core._MIN_LOG_CONTRAST) / core._LOG_CONTRAST_STEP
        rows = rows - (log(gains) / core._LOG_CONTRAST_STEP)[:, None]
        slopes = 1 / (gains * self.mean_step)
        intercepts = -offsets * slopes - self.min_mean / self.mean_step
        columns = slopes[:, None] * tiles.means + intercepts[:, None]
        totals = (self._interpolate_table(tiles.textures, rows, columns) * tiles.weights).sum(1)
        return totals * minimum(core._MAX_IMAGE_WEIGHT / tiles.weights.sum(), 1)

    def _interpolate_table(self, textures: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """Return the bilinear interpolation of the table at clipped positions."""
        top, row_fractions = _split_positions(rows, core._ROW_COUNT)
        left, column_fractions = _split_positions(columns, core._COLUMN_COUNT)
        corners = (textures * core._ROW_COUNT + top) * core._COLUMN_COUNT + left

        def interpolate_row(indices: Tensor) -> Tensor:
            values = self.table[indices]
            differences = self.table[indices + 1] - values
            return values.astype(np.float64) + column_fractions * differences.astype(np.float64)

        upper = interpolate_row(corners)
        return upper + row_fractions * (interpolate_row(corners + core._COLUMN_COUNT) - upper)


def resample_tiles(tiles: Tiles, count: int) -> Tiles:
    """Return a systematic sample of at most ``count`` tiles, in which a tile may repeat."""
    tile_count = tiles.weights.get_length()
    is_sampled = tile_count > count
    indices = arange(minimum(tile_count, count))
    cumulative_weights = tiles.weights.cumsum()
    step = cumulative_weights[-1] / count
    positions = (indices.astype(np.float64) + _SAMPLING_PHASE) * step
    indices = where(is_sampled, count_smaller(cumulative_weights, positions), indices)
    sample = Tiles(*(field[indices] for field in tiles))
    return sample._replace(weights=where(is_sampled, step, sample.weights))


def _split_positions(positions: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Return the integer and fractional parts of ``positions``, clipped to a table axis."""
    positions = positions.clip(0, length - _TABLE_MARGIN)
    indices = positions.astype(np.int64)
    return indices, positions - indices.astype(np.float64)
