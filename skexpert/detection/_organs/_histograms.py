"""Local histogram matching, which gives a candidate the training objects' contrast."""

import numpy as np
from numpy.typing import NDArray

from ._pose import PoseBatch, make_ball_grid
from ._scans import Grid

_PATTERNS = {2: make_ball_grid(2, 28, 0.5, 0.5), 3: make_ball_grid(3, 16, 0.5, 0.5)}
_QUANTILE_LEVELS = np.linspace(0.02, 0.98, 9)


def compute_intensity_quantiles(grid: Grid, pose: PoseBatch) -> NDArray:
    """Return the (n_channels, n_levels) quantiles of a feature grid in one pose's ellipsoid.

    The grid's last channel, the gradient magnitude, is left out.
    """
    points = pose.get_pose(0).to_image(_PATTERNS[pose.centers.shape[1]])
    is_inside = grid.contains_points(points)
    values = grid.sample_points(points[is_inside] if is_inside.any() else pose.centers)
    return np.quantile(values[:-1], _QUANTILE_LEVELS, axis=1).T


def match_histograms(grid: Grid, source: NDArray, target: NDArray, step: float) -> Grid:
    """Return a feature grid with each channel's ``source`` quantiles mapped to ``target``.

    Values beyond them are clipped. The gradient magnitude is recomputed for the grid's ``step``.
    """
    channels = [
        np.interp(grid.data[..., channel], source[channel], target[channel])
        for channel in range(len(source))
    ]
    data = np.stack(channels, axis=-1, dtype=np.float32)
    return grid._replace(data=data).append_gradient_magnitude(step)
