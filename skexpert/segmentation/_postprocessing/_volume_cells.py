"""Cells in a volume or a stack, whose membranes are never closed everywhere."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from ..._core.typing import Array
from ...objects import label_blocks
from ._agglomeration import (
    BLOCK_BYTES_PER_PIXEL,
    agglomerate_nodes,
    choose_blocks,
    compute_overlap_fractions,
    find_edges,
    find_fragments,
    link_sections,
)

#: The fall of the watershed's heights per voxel of distance from the membranes.
_HEIGHT_PER_VOXEL = 0.02
_BLUR_VOXELS = 1.0
#: Fragments merge while the mean probability between them is under this fraction of the threshold.
_MERGE_THRESHOLD_FRACTION = 0.9
#: Those of a binary mask merge while membranes cover under this fraction of their interface.
_MASK_MERGE_THRESHOLD = 0.55
#: The length of the window in which a mask's membranes are compared with their ridge, in voxels.
_RIDGE_WINDOW_LENGTH = 5
#: A ridge is this much deeper at a junction or a step of the grid, in voxels.
_RIDGE_TOLERANCE = 0.8
#: A gap separates two cells only if each is as large as a square or cube of this length in voxels.
_MIN_PART_LENGTH = 5
#: The area of a membrane of one pixel in a section, relative to one pixel of overlap.
_SECTION_THICKNESS = 3


class CellOptions(NamedTuple):
    """The parameters of `label_cells`."""

    threshold: float
    min_size: int
    min_overlap: float
    keep_membranes: bool


def label_large_components(mask: NDArray, min_size: int, out: NDArray) -> int:
    """Label the components of at least ``min_size`` pixels from 1 in ``out``; return the count."""
    components, _ = ndimage.label(mask)
    is_large = np.bincount(components.ravel()) >= min_size
    is_large[0] = False
    out[...] = (np.cumsum(is_large) * is_large).astype(out.dtype)[components]
    return int(is_large.sum())


def label_volume(
    membranes: NDArray, section_axis: int | None, options: CellOptions, n_threads: int
) -> Array:
    """Agglomerate the cells of a volume block by block, and number them from 1."""
    threshold, min_size, min_overlap, keep_membranes = options
    is_mask = all(np.array_equal(section, section > 0) for section in membranes)
    is_planar = section_axis is not None

    def label_block(block: NDArray) -> NDArray:
        values = np.moveaxis(block[..., 0], section_axis or 0, 0)
        cells = _agglomerate_cells(
            values, threshold, min_size, is_mask, min_overlap if is_planar else None
        )
        if keep_membranes:
            regions = np.empty_like(cells)
            parts = zip(values, regions, strict=True) if is_planar else [(values, regions)]
            for part, target in parts:
                label_large_components(part <= threshold, min_size, target)
            cells[regions == 0] = 0
        return np.moveaxis(cells, 0, section_axis or 0)

    block_shape, halo = choose_blocks(membranes.shape, section_axis)
    return label_blocks(
        label_block,
        membranes,
        halo,
        block_shape,
        bytes_per_pixel=BLOCK_BYTES_PER_PIXEL,
        n_jobs=n_threads,
    )


def _agglomerate_cells(
    membranes: NDArray, threshold: float, min_size: int, is_mask: bool, min_overlap: float | None
) -> NDArray:
    """Return ids, with gaps, that cover a volume of float32 probabilities; 0 if it has no cell.

    The volume is split at every gap in a membrane and at every neck. Parts are joined again where
    most of their interface is open. ``is_mask`` says that all probabilities are 0 or 1. Unless
    ``min_overlap`` is None, this is done in each section, and the results are linked.
    """
    is_membrane = membranes > threshold
    if is_membrane.all() or not is_membrane.any():
        has_cell = np.count_nonzero(~is_membrane) >= max(min_size, 1)
        return np.full(membranes.shape, has_cell, np.uint32)
    is_planar = min_overlap is not None
    axes = (1, 2) if is_planar else (0, 1, 2)
    costs = _taper_membranes(is_membrane, axes) if is_mask else membranes
    heights = costs - _HEIGHT_PER_VOXEL * _compute_depths(~is_membrane, axes)
    heights = ndimage.gaussian_filter(heights, _BLUR_VOXELS, axes=axes)
    # No path may descend through a membrane, however thin it is.
    heights[is_membrane] += np.ptp(heights) + 1
    fragments, node_count = find_fragments(heights, is_planar)
    edges = find_edges(fragments, node_count, costs, dict.fromkeys(axes, 1))
    sizes = np.bincount(fragments[~is_membrane], minlength=node_count)
    merge_threshold = _MASK_MERGE_THRESHOLD if is_mask else _MERGE_THRESHOLD_FRACTION * threshold
    groups = agglomerate_nodes(edges, merge_threshold, sizes, max(min_size, 1))
    # A small part with any opening is a corner of the cell that it opens into most widely.
    openings = find_edges(fragments * ~is_membrane, node_count, costs, dict.fromkeys(axes, 1))
    openings = openings.contract(groups)
    openings = openings.replace_costs(1 / openings.areas)
    group_sizes = np.bincount(groups, sizes, node_count)
    groups = agglomerate_nodes(openings, 0, group_sizes, _MIN_PART_LENGTH ** len(axes))[groups]
    is_cell = np.bincount(groups, sizes) >= max(min_size, 1)
    cells = (groups * is_cell[groups])[fragments]
    return cells if min_overlap is None else _link_cells(cells, node_count, costs, min_overlap)


def _link_cells(cells: NDArray, node_count: int, costs: NDArray, min_overlap: float) -> NDArray:
    """Join the cells of different sections. ``min_overlap`` is the IoU of two of equal size."""
    sizes = np.bincount(cells.ravel(), minlength=node_count)
    edges = find_edges(cells, node_count, costs, dict.fromkeys((1, 2), _SECTION_THICKNESS))
    links = find_edges(cells, node_count, costs, {0: 1})
    links = links.replace_costs(1 - compute_overlap_fractions(links, sizes))
    min_fraction = 2 * min_overlap / (1 + min_overlap)
    return link_sections(edges, links, 1 - min_fraction, sizes, 0)[cells]


def _compute_depths(mask: NDArray, axes: tuple[int, ...]) -> NDArray:
    """Return each voxel's distance, along ``axes``, to the nearest one outside ``mask``."""
    if len(axes) == mask.ndim:
        return ndimage.distance_transform_edt(mask).astype(np.float32)
    return np.array([ndimage.distance_transform_edt(section) for section in mask], np.float32)


def _taper_membranes(is_membrane: NDArray, axes: tuple[int, ...]) -> NDArray:
    """Return 1 on a mask's ridges and less on its flanks, so that thick membranes close no neck."""
    depths = _compute_depths(is_membrane, axes)
    ridge_depths = ndimage.maximum_filter(depths, _RIDGE_WINDOW_LENGTH, axes=axes)
    return np.minimum(depths / np.maximum(ridge_depths - _RIDGE_TOLERANCE, 1), 1) ** 2
