"""Exact percentiles in a disk around each pixel."""

import math
from collections.abc import Sequence
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core.image import Image
from .._core.lazy.regions import Region, expand_region, get_region_shape, split_shape_evenly
from .._core.runtime.threads import get_thread_count, map_in_threads, raise_if_cancelled
from .._core.validation import split_samples
from ._disk_ranks import compute_disk_percentiles

#: The maximum disk radius, in pixels.
_MAX_RADIUS = 1024
#: The number of percentiles per kernel call, which bounds the latency of cancellation.
_PERCENTILES_PER_CALL = 8


def local_percentile(
    image: ArrayLike | Image,
    radius: float,
    q: float | Sequence[float],
    *,
    mask: ArrayLike | None = None,
    n_jobs: int | None = None,
) -> NDArray | Image | list[Image]:
    """Return exact percentiles of the disk around each pixel, section by section.

    Of a disk's ``n`` sorted values, percentile ``q`` is the one at index ``floor(n * q / 100)``, or
    the last: nothing is interpolated, as in SciPy's and scikit-image's percentile filters. At the
    image's border the disk is truncated.

    Parameters
    ----------
    image : array-like of shape (..., height, width), or Image
        Integers or floats, without NaN. Each plane of the last two axes is filtered separately; in
        an Image with channels, each section of each channel.
    radius : float
        The disk contains the pixels at most this many pixels away; from 0 to 1024.
    q : float or sequence of float
        Percentiles from 0 to 100. The pixels are sorted once for all of them.
    mask : bool array-like, optional
        The pixels to include, in a shape that broadcasts to the image's (without an Image's
        channel axis). Others may be NaN. A pixel whose disk contains none keeps its value.
    n_jobs : int, optional
        The number of threads. None uses every core.

    Returns
    -------
    ndarray of shape ``image.shape``, or ``(len(q), *image.shape)`` for a sequence
        In the image's dtype. An Image gives an Image, or a list of them.

    Examples
    --------
    >>> import numpy as np
    >>> from skexpert.features import local_percentile
    >>> low, high = local_percentile(np.arange(25).reshape(5, 5), 1, [0, 100])
    >>> int(low[2, 2]), int(high[2, 2])
    (7, 17)
    """
    if not (isinstance(radius, Real) and 0 <= float(radius) <= _MAX_RADIUS):
        raise ValueError(f"radius must be from 0 to {_MAX_RADIUS} pixels, got {radius!r}.")
    percentiles = np.asarray(q)
    is_numeric = percentiles.dtype.kind in "iuf" and percentiles.ndim <= 1 and percentiles.size
    if not (is_numeric and ((percentiles >= 0) & (percentiles <= 100)).all()):
        raise ValueError(f"q must be one or more percentiles from 0 to 100, got {q!r}.")
    if np.ndim(image) < 2:
        raise ValueError(f"image must have at least two axes, got shape {np.shape(image)}.")
    data = np.asarray(split_samples([image], "image")[0])
    has_channels = isinstance(image, Image) and image.channel_axis is not None
    if has_channels:
        data = np.moveaxis(data, -1, 0)
    valid_mask = None if mask is None else _check_mask(mask, data.shape)
    if data.dtype.kind == "f":
        minimum = data.min(where=True if valid_mask is None else valid_mask, initial=np.inf)
        if np.isnan(minimum):
            raise ValueError("image contains NaN: exclude those pixels with mask.")

    out = _compute_percentiles(
        data, valid_mask, radius, percentiles.astype(float).ravel(), get_thread_count(n_jobs)
    )
    if not isinstance(image, Image):
        return out if percentiles.ndim else out[0]
    images = [
        image.replace(data=np.moveaxis(result, 0, -1) if has_channels else result) for result in out
    ]
    return images if percentiles.ndim else images[0]


def _check_mask(mask: ArrayLike, shape: tuple[int, ...]) -> NDArray:
    """Return ``mask`` as booleans broadcast to ``shape``, or raise ValueError."""
    try:
        return np.broadcast_to(np.asarray(mask, bool), shape)
    except ValueError:
        raise ValueError(f"mask has shape {np.shape(mask)}, but the image has {shape}.") from None


def _compute_percentiles(
    data: NDArray, mask: NDArray | None, radius: float, q: NDArray, n_threads: int
) -> NDArray:
    """Return percentiles ``q`` of each plane of ``data``, of shape ``(len(q), *data.shape)``."""
    shape = data.shape[-2:]
    squared_radius = int(radius * radius)
    halo = tuple(min(int(radius), n - 1) for n in shape)
    x_offsets = range(-halo[1], halo[1] + 1)
    half_heights = np.array(
        [min(math.isqrt(squared_radius - x * x), halo[0]) for x in x_offsets], np.intc
    )
    out = np.empty((len(q), *data.shape), data.dtype.newbyteorder("="))
    # Larger tiles sort fewer halo pixels twice, but skip more ranks that lie outside a disk.
    tile_size = 64 if radius < 24 else 96 if radius < 86 else 192

    def compute_block(task: tuple[tuple[int, ...], Region]) -> None:
        plane_index, region = task
        expanded, crop = expand_region(region, halo, shape)
        keys, values = _compute_sort_keys(
            np.ascontiguousarray(data[plane_index][expanded], out.dtype)
        )
        if mask is not None:
            keys[~mask[plane_index][expanded]] = -1
        top = crop[0].start
        left = crop[1].start
        for start in range(0, len(q), _PERCENTILES_PER_CALL):
            raise_if_cancelled()
            batch = slice(start, start + _PERCENTILES_PER_CALL)
            result_keys = np.empty((len(q[batch]), *get_region_shape(region)), np.intc)
            compute_disk_percentiles(
                keys, top, left, tile_size, half_heights, squared_radius, q[batch], result_keys
            )
            target = np.moveaxis(out[batch], 0, -3)[plane_index][:, region[0], region[1]]
            target[...] = result_keys if values is None else values.take(result_keys)
            if mask is not None:
                np.copyto(target, data[plane_index][region], where=result_keys < 0)

    regions = split_shape_evenly(shape, (256, 256) if radius < 200 else (tile_size, tile_size))
    tasks = [
        (plane_index, region) for plane_index in np.ndindex(data.shape[:-2]) for region in regions
    ]
    map_in_threads(compute_block, tasks, n_threads)
    return out


def _compute_sort_keys(block: NDArray) -> tuple[NDArray, NDArray | None]:
    """Return integer keys that sort like ``block``, and the table from key to value.

    The table is None if the keys equal the values.
    """
    if block.dtype.kind in "bu" and block.itemsize <= 2:
        return block.astype(np.intc), None
    order = block.argsort(axis=None)
    keys = np.empty(block.size, np.intc)
    keys[order] = np.arange(block.size, dtype=np.intc)
    return keys.reshape(block.shape), block.take(order)
