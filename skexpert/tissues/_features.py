"""Random context features, and the quantized volumes that they read."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._core.runtime.threads import map_in_threads
from . import _voting

# The kinds of feature.
#: The difference between a voxel and another at an offset.
OFFSET = 0
#: The difference between the means of two cuboids.
CUBOID = 1
#: The maximum minus the minimum along a segment.
RANGE = 2
#: The difference between the means of a cuboid and of one reflected across the midplane.
ASYMMETRY = 3

#: The layout of ``Feature`` in _context.pxd. Lengths are in millimeters.
FEATURE_DTYPE = np.dtype(
    [
        ("kind", np.int32),
        ("center_channel", np.int32),
        ("channel", np.int32),
        ("offset", np.float32, 3),
        ("center_size", np.float32, 3),
        ("size", np.float32, 3),
    ]
)
#: The largest magnitude of a quantized value.
MAX_VALUE = 2**12 - 1
#: The largest cuboid whose sum of values fits in 32 bits.
_MAX_CUBOID_VOXELS = 2**19
#: The number of levels across a probability's range, or a brain's robust intensity range.
QUANTIZATION_LEVELS = 2**10
#: An int16 value and its uint32 cumulative sum.
BYTES_PER_VALUE = 6


class VolumeView(NamedTuple):
    """A `QuantizedVolume` in one orientation, as ``View`` in _context.pxd describes it."""

    values: NDArray
    sums: NDArray
    axes: list[int]
    scales: list[float]
    midplane_axis: int
    midplane_index_sum: int


def sample_features(
    count: int, n_channels: int, radius: float, spacing: Sequence[float], rng: np.random.Generator
) -> NDArray:
    """Return ``count`` random features with offsets of up to ``radius``, most of them short.

    ``spacing`` has two lengths for 2-D images, which are volumes of one section.
    """
    ndim = len(spacing)
    features = np.zeros(count, FEATURE_DTYPE)
    kind = rng.choice(4, count, p=[0.3, 0.47, 0.08, 0.15])
    channel, other_channel = rng.integers(n_channels, size=(2, count))
    # The value at the offset is compared with nothing, with the same channel or with a random one.
    comparison = rng.choice(3, count, p=[0.5, 0.35, 0.15])
    center_channel = np.choose(comparison, [-1, channel, other_channel])
    center_channel[kind == ASYMMETRY] = channel[kind == ASYMMETRY]
    features["kind"] = kind
    features["channel"] = channel
    features["center_channel"] = np.where(kind == RANGE, -1, center_channel)

    distance = radius * rng.random(count) ** 2
    has_offset = (rng.random(count) < 0.6) & (kind != ASYMMETRY)
    has_offset |= (kind == OFFSET) & (center_channel == channel)
    distance = np.where(kind == RANGE, min(spacing) + distance / 3, distance * has_offset)
    direction = rng.normal(size=(count, ndim))
    scale = distance / np.linalg.norm(direction, axis=1)
    features["offset"][:, -ndim:] = direction * scale[:, np.newaxis]

    max_voxel_length = math.floor(_MAX_CUBOID_VOXELS ** (1 / ndim)) - 2
    max_length = min(2 * radius, max_voxel_length * min(spacing))
    size = max_length * rng.uniform(0.3, 1, (count, 1)) ** 2 * rng.uniform(0.6, 1, (count, ndim))
    size[(kind == OFFSET) | (kind == RANGE)] = 0
    features["size"][:, -ndim:] = size
    size_ratio = np.where(kind == ASYMMETRY, rng.random(count) ** 0.5, rng.random(count) ** 2)
    features["center_size"][:, -ndim:] = size * size_ratio[:, np.newaxis]
    return features


def find_midplane(mask: NDArray) -> tuple[int, int]:
    """Return the axis along which ``mask`` is most symmetric, and twice its centroid along it."""
    candidates = []
    for axis, length in enumerate(mask.shape):
        sections = np.moveaxis(mask, axis, 0)
        areas = np.count_nonzero(sections, axis=(1, 2))
        index_sum = round(2 * (areas @ np.arange(length)) / max(areas.sum(), 1))
        centered = sections[max(index_sum - length + 1, 0) : index_sum + 1]
        symmetric_count = np.count_nonzero(centered & centered[::-1])
        candidates.append((length > 1, symmetric_count, axis, index_sum))
    return max(candidates)[2:]


class QuantizedVolume:
    """A brain's channels as integers, with their integral volumes.

    Integers make a cuboid's sum exact at any position. All channels are 0 outside ``mask``.
    """

    def __init__(self, mask: NDArray, n_channels: int, spacing: Sequence[float]) -> None:
        self.mask = mask
        self.ndim = len(spacing)
        self.scales = np.array([0, *(1 / length for length in spacing)][-3:])
        self.values = np.empty((n_channels, *mask.shape), np.int16)
        self.sums = np.zeros((n_channels, *np.add(mask.shape, 1)), np.uint32)
        self.flat_indices = np.flatnonzero(mask)
        self.midplane = find_midplane(mask)

    def write_channels(
        self, first_channel: int, rows: NDArray, centers: NDArray, gains: NDArray, n_threads: int
    ) -> None:
        """Write the columns of ``(rows - centers) * gains`` to the channels from ``first_channel``.

        ``rows`` has one row per voxel of the mask.
        """
        mask = self.mask.view(np.uint8)

        def write_column(column: int) -> None:
            values = self.values[first_channel + column]
            sums = self.sums[first_channel + column]
            _voting.quantize_and_integrate(
                rows[:, column], mask, centers[column], gains[column], MAX_VALUE, values, sums
            )

        map_in_threads(write_column, range(rows.shape[1]), n_threads)

    def get_voxels(self, selection: NDArray | slice) -> NDArray:
        """Return the selected voxels of the mask as (z, y, x, row), with rows counted from 0."""
        _, height, width = self.mask.shape
        flat_indices = self.flat_indices[selection]
        line_indices = flat_indices // width
        section_indices = line_indices // height
        voxels = np.empty((len(flat_indices), 4), np.int32)
        voxels[:, 0] = section_indices
        voxels[:, 1] = line_indices - section_indices * height
        voxels[:, 2] = flat_indices - line_indices * width
        voxels[:, 3] = np.arange(len(flat_indices))
        return voxels

    def make_view(self, rng: np.random.Generator | None = None) -> VolumeView:
        """Return a view for the kernels; with ``rng``, its axes are permuted and flipped."""
        axes = np.arange(3)
        scales = self.scales
        if rng is not None:
            rng.shuffle(axes[-self.ndim :])
            scales = scales * rng.choice([-1, 1], 3)
        return VolumeView(self.values, self.sums, axes.tolist(), scales.tolist(), *self.midplane)
