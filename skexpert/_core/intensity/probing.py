"""Reading a bounded sample of an image, on a grid that flips and transpositions preserve."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ..lazy.tiling import WindowCachedArray, materialize_array
from ..typing import Array

#: Volumes of more voxels are probed in 4 runs per axis instead of 8, since each run costs a chunk.
LARGE_VOXEL_COUNT = 2**24


def spread_runs(length: int, index_count: int, run_count: int) -> NDArray:
    """Return about ``index_count`` sorted indices of an axis, in 4 or 8 runs of equal length.

    The runs are symmetric about the middle. An axis no longer than ``index_count`` is taken whole.
    """
    if length <= index_count:
        return np.arange(length)
    run_length = index_count // run_count
    if run_count == 8:
        starts = [(2 * i + 1) * length // 16 - run_length // 2 for i in range(4)]
    else:  # These percentages avoid the simple fractions at which chunks meet.
        slack = length - index_count
        starts = [slack * 15 // 100, slack * 40 // 100 + run_length]
    starts += [length - run_length - start for start in starts]
    return np.sort(np.add.outer(starts, np.arange(run_length)), axis=None)


def iter_grid_blocks(
    array: Array, indices: Sequence[NDArray]
) -> Iterator[tuple[tuple[slice, ...], NDArray]]:
    """Read the pixels at the outer product of sorted ``indices``, each chunk at most once.

    Yield each block of shape ``(*spatial, n_channels)`` after its region within that product.
    """
    source = array.array if isinstance(array, WindowCachedArray) else array
    chunk_shape = getattr(source, "chunk_shape", None) or (1,) * len(indices)
    groups = map(_group_by_read, indices, chunk_shape, strict=True)
    for target in itertools.product(*groups):
        selected = [axis_indices[part] for axis_indices, part in zip(indices, target, strict=True)]
        region = tuple(slice(int(part[0]), int(part[-1]) + 1) for part in selected)
        block = materialize_array(array, region=region)
        for axis, part in enumerate(selected):
            if len(part) != block.shape[axis] or np.diff(part).max(initial=1) > 1:
                block = block.take(part - part[0], axis)
        yield target, block


def _group_by_read(indices: NDArray, chunk_length: int) -> list[slice]:
    """Split sorted ``indices`` at each gap that also crosses a chunk boundary."""
    is_split = (np.diff(indices) > 1) & (np.diff(indices // chunk_length) > 0)
    bounds = [0, *(1 + np.flatnonzero(is_split)).tolist(), len(indices)]
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))
