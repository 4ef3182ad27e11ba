"""Filters whose result at a voxel is independent of the region that it is computed in."""

import math
from collections.abc import Callable, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from .._core.lazy.regions import Region, split_shape_evenly
from .._core.runtime.opencv import limit_opencv_threads
from .._core.runtime.threads import map_in_threads
from ..features import FilterBlock, correlate_separably, make_gaussian_kernel

# The voxels that are filtered in one call.
_VOXELS_PER_CALL = 2**20


def average_bins(block: NDArray, size: int, axis: int) -> NDArray:
    """Average bins of ``size`` values along ``axis``; the last bin may be shorter."""
    block = np.moveaxis(block, axis, 0)
    total = block[::size].astype(np.float32)
    for start in range(1, size):
        offsets = block[start::size]
        total[: len(offsets)] += offsets.astype(np.float32, copy=False)
    total[:-1] /= size
    total[-1] /= len(block) - (len(total) - 1) * size
    return np.moveaxis(total, 0, axis)


def interpolate_bins(plane: NDArray, size: int, axis: int, length: int) -> NDArray:
    """Interpolate linearly between the centers of bins of ``size`` pixels, to ``length`` pixels."""
    lower_indices, offsets = np.divmod(np.arange(length) - size // 2, size)
    differences = np.diff(plane, axis=axis, append=plane.take([-1], axis))
    out = differences.take(lower_indices, axis, mode="clip")
    out *= np.expand_dims(offsets * (lower_indices >= 0) / size, 1 - axis).astype(np.float32)
    out += plane.take(lower_indices, axis, mode="clip")
    return out


def compute_quantiles(values: NDArray, fractions: Sequence[float]) -> list[NDArray]:
    """Return the quantiles at ``fractions`` along the last axis, ignoring NaN unless all are."""
    ordered = np.sort(values, axis=-1)
    valid_counts = np.count_nonzero(~np.isnan(ordered), axis=-1, keepdims=True)
    return [
        np.take_along_axis(ordered, (valid_counts * q).astype(np.intp), -1)[..., 0]
        for q in fractions
    ]


def compute_median(values: NDArray) -> NDArray:
    """Return the upper median along the last axis, ignoring NaN."""
    return compute_quantiles(values, [0.5])[0]


def apply_gaussian_filter(
    data: NDArray, sigmas: Sequence[float] | NDArray, n_threads: int
) -> NDArray:
    """Return a float32 volume smoothed by a Gaussian with ``sigmas`` in voxels."""
    kernels = [make_gaussian_kernel(sigma, truncate=3) for sigma in sigmas]
    out = np.empty(data.shape, np.float32)

    def filter_part(region: Region) -> None:
        out[region] = correlate_separably(FilterBlock(data, region), kernels)

    depth = max(_VOXELS_PER_CALL // math.prod(data.shape[1:]), 1)
    map_in_threads(filter_part, split_shape_evenly(data.shape, (depth, *data.shape[1:])), n_threads)
    return out


def apply_opening(data: NDArray, radii: Sequence[float] | NDArray, n_threads: int) -> NDArray:
    """Return the grayscale opening by a disk and its axis, with ``radii`` in voxels per axis."""
    dy, dx = (np.arange(-int(r), int(r) + 1) / max(r, 1) for r in radii[1:])
    disk = (dy[:, np.newaxis] ** 2 + dx**2 <= 1).astype(np.uint8)
    axial_radius = int(radii[0])

    def apply_morphology(
        source: NDArray, in_plane: Callable[..., NDArray], reduction: np.ufunc
    ) -> NDArray:
        out = np.empty_like(source)

        def filter_part(z: int) -> None:
            out[z] = in_plane(source[z], disk)
            for section in source[max(z - axial_radius, 0) : z + axial_radius + 1]:
                reduction(out[z], section, out=out[z])

        map_in_threads(filter_part, range(len(source)), n_threads)
        return out

    with limit_opencv_threads(1):
        return apply_morphology(
            apply_morphology(data, cv2.erode, np.minimum), cv2.dilate, np.maximum
        )
