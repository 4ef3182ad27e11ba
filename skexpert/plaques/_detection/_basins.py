"""The watershed that assigns the voxels of a density to its peaks."""

import numpy as np
from numpy.typing import NDArray

from ..._core.runtime.threads import raise_if_cancelled
from . import _peaks

#: Two peaks merge if their saddle exceeds this fraction of the lower peak, minus the tolerance.
_MERGE_RATIO = 0.96
#: A peak that only sharpening creates merges at this fraction of its neighbor's height.
_RIM_RATIO = 0.85
#: The voxels per compiled call, which bounds the latency of cancellation.
_VOXELS_PER_CALL = 2**20


def compute_watershed(
    density: NDArray, unsharpened: NDArray, voxels: NDArray, tolerance: float
) -> tuple[NDArray, NDArray, NDArray]:
    """Assign ``voxels``, flat indices with positive ``density``, to peaks.

    ``unsharpened`` is the density before sharpening, and ``tolerance`` the saddle depth that noise
    can cause. Return the basin of each voxel, the root that each basin is merged into, and the (n,
    3) peak coordinates.
    """
    # Positive floats sort like their bit patterns. The index in the low bits breaks ties.
    keys = (~density.take(voxels).view(np.uint32)).astype(np.uint64) << np.uint64(32)
    keys |= voxels.view(np.uint64)
    keys.sort()
    keys &= np.uint64(2**32 - 1)
    order = keys.view(np.intp)
    basins = np.zeros(density.shape, np.intc)
    parents = np.zeros(len(order) + 1, np.intc)
    peaks = np.zeros(len(order) + 1, np.intp)
    maxima = np.zeros(len(order) + 1, np.float32)
    peak_count = 0
    merge_parameters = _MERGE_RATIO, tolerance, _RIM_RATIO
    for start in range(0, len(order), _VOXELS_PER_CALL):
        raise_if_cancelled()
        stop = min(start + _VOXELS_PER_CALL, len(order))
        peak_count = _peaks.flood_basins(
            density,
            unsharpened,
            order,
            start,
            stop,
            *merge_parameters,
            basins,
            parents,
            peaks,
            maxima,
            peak_count,
        )
    roots = parents[: peak_count + 1].copy()
    _peaks.compress_paths(roots)
    peak_positions = np.column_stack(np.unravel_index(peaks[: peak_count + 1], density.shape))
    # The maximum of a plateau can lie anywhere on it, so the weighted centroid is used.
    groups = roots[basins.take(voxels)]
    weights = density.take(voxels) - density.take(peaks[: peak_count + 1])[groups] / 2
    voxels, groups, weights = (x[weights > 0] for x in (voxels, groups, weights))
    totals = np.bincount(groups, weights, peak_count + 1).clip(1e-30)
    positions = zip(np.unravel_index(voxels, basins.shape), peak_positions.T, strict=True)
    sums = [
        np.bincount(groups, weights * (x - peak_position[groups]), peak_count + 1)
        for x, peak_position in positions
    ]
    centroids = peak_positions.T + np.rint(np.array(sums) / totals).astype(np.intp)
    is_inside = roots[basins[tuple(centroids)]] == np.arange(peak_count + 1)
    return (
        basins,
        roots,
        np.where(is_inside[:, np.newaxis], centroids.T, peak_positions).copy(order="C"),
    )
