"""The blockwise search of a volume, on threads or on a Dask cluster.

A plaque belongs to the block that contains its peak, and is segmented and measured whole there.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ..._core.lazy.dask_arrays import get_active_client, is_lazy, map_tasks
from ..._core.lazy.regions import (
    Region,
    convert_to_local,
    get_region_shape,
    get_working_memory,
    intersect_regions,
    make_full_region,
    split_shape_evenly,
)
from ..._core.runtime.progress import map_with_progress, report_progress
from ..._core.runtime.threads import get_thread_count, map_in_threads
from .._units import MM3_PER_UM3
from ._candidates import Candidate, estimate_memory_bytes, find_candidates
from ._config import OutlineConfig
from ._contrast import ContrastMap
from ._grid import convert_cells_to_voxels, convert_voxels_to_cells, upsample_cells
from ._outlines import Outlines
from ._patch_batch import PatchBatch, group_by_patch_shape
from ._plaques import Plaques

_BLOCK_SHAPE = (72, 384, 384)
# Smaller parts of a block are not split, because their halo dominates their memory.
_MIN_BLOCK_SHAPE = (24, 96, 96)
# The blocks that are sampled together.
_BLOCKS_PER_BATCH = 8
# The fraction of the working memory that cached candidates may use.
_CACHE_MEMORY_FRACTION = 0.15


class BlockSearch:
    """A volume's blocks, which are independent of memory and threads, and cached results."""

    def __init__(self, contrast_map: ContrastMap) -> None:
        self.contrast_map, self.grid = contrast_map, contrast_map.grid
        grid = self.grid
        shape_per_cell = np.maximum(np.floor_divide(_BLOCK_SHAPE, self.grid.strides), 1)
        self._cells = split_shape_evenly(
            get_region_shape(grid.convert_to_cells(make_full_region(grid.shape))), shape_per_cell
        )
        self._blocks = [
            convert_cells_to_voxels(cells, grid.strides, grid.shape) for cells in self._cells
        ]
        self._candidates: dict[int, list[Candidate]] = {}
        self._cached_bytes = 0
        #: By block: its packed tissue mask, and its tissue volume in cubic millimeters.
        self._tissue: dict[int, tuple[NDArray, float]] = {}

    def sample_candidates(
        self, min_confident_count: int, n_jobs: int | None, verbose: int
    ) -> tuple[list[Candidate], float]:
        """Return the candidates and tissue volume (mm^3) of blocks spread over the volume.

        Blocks are added until they contain ``min_confident_count`` confident candidates.
        """
        golden_ratio = (math.sqrt(5) - 1) / 2
        order = np.argsort((np.arange(len(self._blocks)) * golden_ratio + 0.5) % 1).tolist()
        sample, volume = [], 0.0
        for start in range(0, len(order), _BLOCKS_PER_BATCH):
            blocks = order[start : start + _BLOCKS_PER_BATCH]
            block_candidates = {
                block: self._candidates[block] for block in blocks if block in self._candidates
            }
            missing = [block for block in blocks if block not in block_candidates]
            results = self._map_blocks(
                partial(_search_block, self.contrast_map), missing, n_jobs, "Sampling", verbose
            )
            for block, (block_candidates[block], tissue) in zip(missing, results, strict=True):
                self._cache_block(block, block_candidates[block], tissue)
            sample += [candidate for block in blocks for candidate in block_candidates[block]]
            volume += sum(self._tissue[block][1] for block in blocks)
            if sum(candidate.is_confident for candidate in sample) >= min_confident_count:
                break
        return sample, volume

    def find_plaques(
        self,
        outline_config: OutlineConfig,
        n_jobs: int | None,
        verbose: int,
        cache_candidates: bool,
    ) -> Plaques:
        """Segment all blocks. With ``cache_candidates``, cache their candidates."""
        cached_candidates = [
            candidate
            for block_candidates in self._candidates.values()
            for candidate in block_candidates
        ]
        parts = [
            outline_candidates(
                self.contrast_map, cached_candidates, outline_config, get_thread_count(n_jobs)
            )
        ]
        missing = [block for block in range(len(self._blocks)) if block not in self._candidates]
        cache_bytes = (
            cache_candidates * _CACHE_MEMORY_FRACTION * get_working_memory() / len(self._blocks)
        )
        task = partial(_search_and_outline, self.contrast_map, outline_config, cache_bytes)
        results = self._map_blocks(task, missing, n_jobs, "Finding plaques", verbose)
        for block, (outlines, candidates, tissue) in zip(missing, results, strict=True):
            parts.append(outlines)
            self._cache_block(block, candidates, tissue)
        search_size = self.compute_search_size(self.get_tissue_volume())
        return Plaques(self.grid, parts, outline_config, search_size)

    def compute_search_size(self, tissue_volume: float) -> float:
        """Convert ``tissue_volume`` from mm^3 to units of ``structure_scale`` cubed."""
        return tissue_volume / (self.contrast_map.config.structure_scale**3 * MM3_PER_UM3)

    def get_tissue_volume(self) -> float:
        """Return the tissue volume of the blocks searched so far, in cubic millimeters."""
        return math.fsum(volume for _, volume in self._tissue.values())

    def find_tissue(self, n_jobs: int | None, verbose: int) -> Callable[[Region], NDArray]:
        """Return a function that maps a region of the image to its tissue mask."""
        missing = [block for block in range(len(self._blocks)) if block not in self._tissue]
        task = partial(_find_tissue, self.contrast_map)
        results = self._map_blocks(task, missing, n_jobs, "Finding tissue", verbose)
        self._tissue.update(zip(missing, results, strict=True))
        bits = [(cells, self._tissue[block][0]) for block, cells in enumerate(self._cells)]
        return partial(_unpack_tissue_mask, bits, (self.grid.bins * self.grid.strides).tolist())

    def _cache_block(
        self, block: int, candidates: list[Candidate] | None, tissue: tuple[NDArray, float]
    ) -> None:
        self._tissue[block] = tissue
        if (
            candidates is not None
            and self._cached_bytes + _count_patch_bytes(candidates)
            <= _CACHE_MEMORY_FRACTION * get_working_memory()
        ):
            self._candidates[block] = candidates
            self._cached_bytes += _count_patch_bytes(candidates)

    def _map_blocks[R](
        self,
        task: Callable[[Region, int], R],
        blocks: Sequence[int],
        n_jobs: int | None,
        title: str,
        verbose: int,
    ) -> list[R]:
        """Call ``task(region, n_threads)`` for ``blocks``, as many at once as fit in memory."""
        regions = [self._blocks[block] for block in blocks]
        if not regions:
            return []
        if is_lazy(self.grid.image.data) and get_active_client():
            with report_progress(title, None, verbose):
                return map_tasks(lambda region: task(region, get_thread_count(n_jobs)), regions)
        n_threads = get_thread_count(n_jobs)
        max_parallel_blocks = int(
            get_working_memory()
            // max(estimate_memory_bytes(self.contrast_map, b) for b in regions)
        )
        worker_count = max(min(max_parallel_blocks, n_threads, len(regions)), 1)
        threads_per_worker = -(-n_threads // worker_count)
        return map_with_progress(
            lambda region: task(region, threads_per_worker), regions, worker_count, title, verbose
        )


def _split_to_fit_memory(contrast_map: ContrastMap, region: Region) -> list[Region]:
    """Bisect ``region`` recursively until its parts fit in the working memory."""
    shape, strides = get_region_shape(region), contrast_map.grid.strides
    axis = int(np.argmax(np.divide(shape, _MIN_BLOCK_SHAPE)))
    half = shape[axis] // (2 * strides[axis]) * strides[axis]
    if (
        estimate_memory_bytes(contrast_map, region) <= get_working_memory()
        or shape[axis] <= _MIN_BLOCK_SHAPE[axis]
        or not half
    ):
        return [region]
    start, stop = region[axis].start, region[axis].stop
    halves = slice(start, start + half), slice(start + half, stop)
    return [
        p
        for extent in halves
        for p in _split_to_fit_memory(contrast_map, (*region[:axis], extent, *region[axis + 1 :]))
    ]


def _search_block(
    contrast_map: ContrastMap, region: Region, n_threads: int
) -> tuple[list[Candidate], tuple[NDArray, float]]:
    """Return a block's candidates, sorted by peak, and its packed tissue mask and volume."""
    candidates, tissue = [], []
    for part in _split_to_fit_memory(contrast_map, region):
        block_candidates, cells = find_candidates(contrast_map, part, n_threads)
        candidates += block_candidates
        tissue.append((part, cells))
    return sorted(candidates, key=lambda candidate: candidate.peak), _pack_tissue_mask(
        contrast_map, region, tissue
    )


def _search_and_outline(
    contrast_map: ContrastMap,
    outline_config: OutlineConfig,
    cache_bytes: float,
    region: Region,
    n_threads: int,
) -> tuple[Outlines, list[Candidate] | None, tuple[NDArray, float]]:
    """Return a block's outlines, its candidates if they fit in ``cache_bytes``, and its tissue."""
    candidates, tissue = _search_block(contrast_map, region, n_threads)
    outlines = outline_candidates(contrast_map, candidates, outline_config, n_threads)
    return outlines, candidates if _count_patch_bytes(candidates) <= cache_bytes else None, tissue


def outline_candidates(
    contrast_map: ContrastMap,
    candidates: list[Candidate],
    outline_config: OutlineConfig,
    n_threads: int,
) -> Outlines:
    """Segment each of ``candidates`` within its patch."""
    parts = map_in_threads(
        lambda batch: Outlines.from_batch(PatchBatch(batch, contrast_map), outline_config),
        group_by_patch_shape(candidates),
        n_threads,
    )
    return Outlines.concatenate(parts, contrast_map.grid)


def _count_patch_bytes(candidates: list[Candidate]) -> int:
    """Return the memory of the patches of ``candidates``, in bytes."""
    return sum(c.contrast.nbytes + c.basin.nbytes + c.intensities.nbytes for c in candidates)


def _find_tissue(
    contrast_map: ContrastMap, region: Region, n_threads: int
) -> tuple[NDArray, float]:
    """Return a block's packed tissue mask and tissue volume, without searching it."""
    parts = _split_to_fit_memory(contrast_map, region)
    return _pack_tissue_mask(
        contrast_map,
        region,
        [(part, contrast_map.compute_tissue_mask(part, n_threads)) for part in parts],
    )


def _pack_tissue_mask(
    contrast_map: ContrastMap, region: Region, parts: list[tuple[Region, NDArray]]
) -> tuple[NDArray, float]:
    """Return a block's tissue mask with one bit per cell, and its tissue volume in mm^3."""
    grid = contrast_map.grid
    cells = np.empty(get_region_shape(grid.convert_to_cells(region)), bool)
    for part, values in parts:
        cells[grid.convert_to_cells(convert_to_local(part, region))] = values
    lengths = zip(
        get_region_shape(grid.convert_to_image(region)), grid.bins * grid.strides, strict=True
    )
    cell_lengths = [np.minimum(n - np.arange(0, n, extent), extent) for n, extent in lengths]
    n_voxels = np.einsum("zyx,z,y,x", cells, *cell_lengths)
    return np.packbits(cells, axis=-1), float(
        n_voxels * (grid.spacing / grid.bins).prod() * MM3_PER_UM3
    )


def _unpack_tissue_mask(
    blocks: list[tuple[Region, NDArray]], shape_per_cell: list[int], region: Region
) -> NDArray:
    """Return the mask of the image region ``region``, from the packed masks of ``blocks``."""
    requested_cells = convert_voxels_to_cells(region, shape_per_cell)
    mask = np.empty(get_region_shape(requested_cells), bool)
    for cells, bits in blocks:
        intersection = intersect_regions(requested_cells, cells)
        if min(get_region_shape(intersection)) > 0:
            zs, ys, xs = convert_to_local(intersection, cells)
            mask[convert_to_local(intersection, requested_cells)] = np.unpackbits(
                bits[zs, ys], axis=-1
            )[..., xs]
    return upsample_cells(mask, region, shape_per_cell)
