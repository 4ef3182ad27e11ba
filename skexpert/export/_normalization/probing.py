"""The grid on which a bounded sample of an image is read."""

from collections.abc import Callable, Sequence

import numpy as np

from ..._core.intensity.probing import LARGE_VOXEL_COUNT
from .._functions import arange, concatenate, sort
from .._graph import Index, Tensor

#: The number of runs per axis, and that of a large volume.
RUN_COUNT = 8
SPARSE_RUN_COUNT = 4


def get_spatial_shape(image: Tensor, ndim: int) -> list[Tensor]:
    """Return the lengths of the spatial axes of a (channel, *spatial) ``image``."""
    return [image.get_length(axis) for axis in range(1, ndim + 1)]


def read_runs(image: Tensor, index_counts: Sequence[Index], run_count: int) -> Tensor:
    """Return about ``index_counts[i]`` indices of each spatial axis, in ``run_count`` runs."""
    for axis, index_count in enumerate(index_counts, 1):
        count = image.graph.convert_to_tensor(index_count, np.int64)
        image = image.take(_spread_runs(image.get_length(axis), count, run_count), axis)
    return image


def sample_volume(
    volume: Tensor,
    read_sample: Callable[[int], Tensor],
    measure_padding: Callable[[Tensor], Tensor],
) -> Tensor:
    """Return ``read_sample(run_count)``, with fewer runs for a large volume.

    ``measure_padding`` returns the fraction of such a sample that is padding. Above one half, the
    volume is read like a small one.
    """
    graph = volume.graph
    depth, height, width = get_spatial_shape(volume, 3)

    def read_large_volume() -> Tensor:
        sample = read_sample(SPARSE_RUN_COUNT)
        is_padded = measure_padding(sample) > 0.5
        return graph.select_branch(is_padded, lambda: read_sample(RUN_COUNT), lambda: sample)

    is_large = depth * height * width > LARGE_VOXEL_COUNT
    return graph.select_branch(is_large, read_large_volume, lambda: read_sample(RUN_COUNT))


def _spread_runs(length: Tensor, index_count: Tensor, run_count: int) -> Tensor:
    def compute_run_indices() -> Tensor:
        run_length = index_count // run_count
        if run_count == RUN_COUNT:
            starts = np.arange(1, run_count, 2) * length // (2 * run_count) - run_length // 2
        else:
            starts = (length - index_count) * [15, 40] // 100 + run_length * [0, 1]
        starts = concatenate([starts, length - run_length - starts])
        return sort((starts[:, None] + arange(run_length)).reshape(-1))

    is_short = length <= index_count
    return length.graph.select_branch(is_short, lambda: arange(length), compute_run_indices)
