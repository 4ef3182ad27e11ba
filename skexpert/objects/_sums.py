"""Sums over the pixels of each object, from which its measurements follow.

Those of different blocks add up. Coordinates are relative to the object's bounding box and values
to its minimum, so sums of integers are exact and do not depend on the blocks.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .._core.lazy.regions import Region, expand_region
from .._core.object_ids import check_object_ids
from . import _measuring_kernels as kernels
from ._blocks import BlockReader

#: The pixels around a block that its outline measurements read, by the number of axes.
_HALOS = {2: (2, 2), 3: (1, 1, 1)}
#: The types that `sum_intensities` takes, from the smallest.
_VALUE_DTYPES = (np.uint8, np.uint16, np.float32, np.float64)
#: The two axes of each second moment.
MOMENT_AXES = tuple(itertools.combinations_with_replacement(range(3), 2))


class Moments(NamedTuple):
    """The results of `sum_moments`, a row per object. A 2-D image is a volume of one section."""

    sizes: NDArray
    starts: NDArray
    stops: NDArray
    first: NDArray
    second: NDArray


class ObjectSums(NamedTuple):
    """All sums, a row per object."""

    ids: NDArray
    moments: Moments
    #: `count_exits` along `list_directions`.
    exit_counts: NDArray
    #: `count_outline_steps`; no columns in 3-D.
    outline_steps: NDArray
    #: Per channel, the results of `sum_intensities`.
    intensities: list[NDArray]


def list_directions(ndim: int) -> NDArray:
    """Return the steps to a pixel's neighbors, one of each opposite pair: 4 in 2-D, 13 in 3-D."""
    steps = np.array(list(itertools.product((-1, 0, 1), repeat=ndim)))
    return steps[len(steps) // 2 + 1 :]


def sum_block(labels: BlockReader, image: BlockReader | None, region: Region) -> ObjectSums:
    """Return the sums over the pixels in ``region``."""
    ndim = len(region)
    block = _read_padded_ids(labels, region)
    id_dtype = block.dtype
    block = block.view(f"u{block.itemsize}").reshape((1, *block.shape)[-3:])
    padding = np.array((0, *_HALOS[ndim])[-3:], np.intp)
    runs, run_ids = kernels.find_runs(block, padding)
    objects, ids = pd.factorize(run_ids)
    ids = ids.view(id_dtype)
    check_object_ids(ids, "labels")
    count = len(ids)

    moments = Moments(*kernels.sum_moments(runs, objects, count))
    for bounds in (moments.starts, moments.stops):
        bounds[:, -ndim:] += [span.start for span in region]
    strides = np.array([block.shape[1] * block.shape[2], block.shape[2], 1])
    offsets = list_directions(ndim) @ strides[-ndim:]
    exit_counts = kernels.count_exits(block, padding, runs, objects, count, offsets)
    outline_steps = np.empty((count, 0), np.int64)
    if ndim == 2:
        outline_steps = kernels.count_outline_steps(block, padding, runs, objects, count)
    intensities = []
    if image is not None:
        # An image is not read where it has no objects.
        values = image.read(region) if count else np.empty((0,) * ndim + (image.n_channels,))
        dtype = next((t for t in _VALUE_DTYPES if np.can_cast(values.dtype, t)), np.float64)
        for channel in np.moveaxis(values, -1, 0):
            volume = channel.astype(dtype, copy=False).reshape((1, *channel.shape)[-3:])
            intensities.append(kernels.sum_intensities(volume, runs, objects, count))
    return ObjectSums(ids, moments, exit_counts, outline_steps, intensities)


def _read_padded_ids(labels: BlockReader, region: Region) -> NDArray:
    """Return the integer ids in ``region`` and its halo, with 0 outside the image."""
    halo = _HALOS[len(region)]
    expanded, crop = expand_region(region, halo, labels.shape)
    values = labels.read(expanded)[..., 0]
    dtype = np.dtype(np.uint8) if values.dtype == bool else values.dtype.newbyteorder("=")
    if dtype.kind == "f":
        check_object_ids(values, "labels")
        dtype = np.dtype(np.int64)
    axes = list(zip(crop, halo, values.shape, strict=True))
    block = np.zeros([span.stop - span.start + 2 * radius for span, radius, _ in axes], dtype)
    starts = [radius - span.start for span, radius, _ in axes]
    block[tuple(map(slice, starts, np.add(starts, values.shape), strict=True))] = values
    return block


class _Groups:
    """Reduces the rows of several blocks to one per id, in increasing order of id."""

    def __init__(self, block_ids: Sequence[NDArray]) -> None:
        self.ids, indices = np.unique(np.concatenate(block_ids), return_inverse=True)
        #: Per block, the result row of each of its rows. They are distinct within a block.
        self.rows = np.split(indices, np.cumsum([len(ids) for ids in block_ids[:-1]], dtype=int))

    def reduce(self, operation: np.ufunc, parts: Sequence[NDArray], initial: float = 0) -> NDArray:
        """Combine ``parts``, one per block, by ``operation``, whose identity is ``initial``."""
        result = np.full((len(self.ids), *parts[0].shape[1:]), initial, parts[0].dtype)
        for rows, part in zip(self.rows, parts, strict=True):
            result[rows] = operation(result[rows], part)
        return result


def add_sums(blocks: Sequence[ObjectSums]) -> ObjectSums:
    """Return the sums over all ``blocks``, in increasing order of id. It overwrites ``blocks``."""
    groups = _Groups([block.ids for block in blocks])
    moments = [block.moments for block in blocks]
    channels = zip(*(block.intensities for block in blocks), strict=True)
    return ObjectSums(
        groups.ids,
        _add_moments(moments, groups),
        groups.reduce(np.add, [block.exit_counts for block in blocks]),
        groups.reduce(np.add, [block.outline_steps for block in blocks]),
        [_add_intensities(parts, [part.sizes for part in moments], groups) for parts in channels],
    )


def _add_moments(parts: Sequence[Moments], groups: _Groups) -> Moments:
    """Shift the moments of each block to the start of the complete object, and add them."""
    starts = groups.reduce(np.minimum, [part.starts for part in parts], np.iinfo(np.int64).max)
    for part, rows in zip(parts, groups.rows, strict=True):
        shifts = (part.starts - starts[rows]).astype(float)
        shifted_first = part.first + part.sizes[:, np.newaxis] * shifts
        for column, (i, j) in enumerate(MOMENT_AXES):
            part.second[:, column] += shifts[:, i] * shifted_first[:, j]
            part.second[:, column] += shifts[:, j] * part.first[:, i]
        part.first[:] = shifted_first
    return Moments(
        groups.reduce(np.add, [part.sizes for part in parts]),
        starts,
        groups.reduce(np.maximum, [part.stops for part in parts]),
        groups.reduce(np.add, [part.first for part in parts]),
        groups.reduce(np.add, [part.second for part in parts]),
    )


def _add_intensities(
    parts: Sequence[NDArray], sizes: Sequence[NDArray], groups: _Groups
) -> NDArray:
    """Shift one channel's sums of each block to the complete object's minimum, and add them."""
    minima = groups.reduce(np.minimum, [part[:, 0] for part in parts], np.inf)
    maxima = groups.reduce(np.maximum, [part[:, 1] for part in parts], -np.inf)
    with np.errstate(invalid="ignore"):  # Infinite values give NaN.
        for part, size, rows in zip(parts, sizes, groups.rows, strict=True):
            shifts = part[:, 0] - minima[rows]
            part[:, 3] += shifts * (2 * part[:, 2] + size * shifts)
            part[:, 2] += size * shifts
    return np.column_stack([minima, maxima, groups.reduce(np.add, [part[:, 2:] for part in parts])])
