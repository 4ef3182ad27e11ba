"""Labeling of the cells that membranes enclose."""

from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage
from skimage.segmentation import watershed

from ..._core.anisotropy import estimate_relative_spacing
from ..._core.image import Image
from ..._core.lazy.regions import Region, expand_region, split_shape
from ..._core.runtime.threads import get_thread_count, map_in_threads
from ..._core.sklearn_compat import Interval, StrOptions, validate_params
from ..._core.typing import Array
from ._agglomeration import find_section_axis
from ._membranes import check_membrane_probabilities
from ._volume_cells import CellOptions, label_large_components, label_volume

#: The length of the 2-D watershed's blocks, which bounds the time of one call, and their halo.
_BLOCK_LENGTH = 1024
_HALO_WIDTH = 32


@validate_params(
    {
        "threshold": [Interval(Real, 0, 1, closed="both")],
        "min_size": [Interval(Integral, 0, None, closed="left")],
        "mode": [StrOptions({"auto", "linked", "sections", "stack", "volume"})],
        "min_overlap": [Interval(Real, 0, 1, closed="both")],
        "keep_membranes": ["boolean"],
        "membrane_channel": [Interval(Integral, 0, None, closed="left")],
    },
    prefer_skip_nested_validation=True,
)
def label_cells(
    probabilities: Array | ArrayLike,
    *,
    threshold: float = 0.5,
    min_size: int = 10,
    mode: str = "auto",
    min_overlap: float = 0.25,
    keep_membranes: bool = False,
    membrane_channel: int = 1,
    channel_axis: int | None = None,
    n_jobs: int | None = None,
) -> NDArray | Image:
    """Number the cells that membranes enclose, in one image or volume.

    In an image, each face-connected region at or below the threshold is a cell. The
    cells then grow into the membranes, and meet where the probability is highest (a watershed). A
    volume is oversegmented, and parts are joined where most of their interface is open, so
    that a gap in a membrane merges no cells.

    Parameters
    ----------
    probabilities : array-like or Image of shape (*spatial) or (*spatial, n_classes)
        Membrane probabilities, a mask of 0 and 1, or one result of ``predict_proba``.
    threshold : float, default=0.5
        Lower it to close more gaps, at the cost of splitting cells.
    min_size : int, default=10
        Regions with fewer pixels count as membrane.
    mode : {"auto", "volume", "stack", "linked", "sections"}, default="auto"
        How to treat a volume. "volume" agglomerates in 3-D. "stack" does so in each section, and
        then across the sections by overlap. "auto" is "stack" if sections are over 2.5 pixels
        thick; without a spacing, it measures that. "sections" labels each section as an image, with
        numbers of its own. "linked" then gives one number to cells of consecutive sections that
        are each other's best match.
    min_overlap : float, default=0.25
        The minimum intersection over union of two linked cells. "stack" takes less if their sizes
        differ, as at a branch.
    keep_membranes : bool, default=False
        Leave the membranes 0 instead of assigning them to cells.
    membrane_channel : int, default=1
        Which channel holds the membranes, if there are several.
    channel_axis : {None, -1}, default=None
        -1 if plain arrays have channels.
    n_jobs : int, optional
        The number of threads. None uses every core.

    Returns
    -------
    ndarray or Image of shape (*spatial)
        Cells numbered from 1 without gaps, as uint32, or uint64 from 2**32 pixels up. A section
        without any cell is 0.
    """
    is_image = isinstance(probabilities, Image)
    if isinstance(probabilities, Image):
        image = probabilities
    else:
        image = Image(probabilities, channel_axis=channel_axis)
    membranes = check_membrane_probabilities(image, membrane_channel, "probabilities")
    if _has_undeclared_class_axis(image):
        raise ValueError(
            f"probabilities of shape {image.shape} sums to 1 over its last axis. If that axis "
            "holds classes, set channel_axis=-1."
        )
    n_threads = get_thread_count(n_jobs)
    cells = np.zeros(membranes.shape, np.uint32 if membranes.size < 2**32 else np.uint64)

    def label_section(section: tuple[NDArray, NDArray], n_threads: int = 1) -> int:
        values, ids = section
        count = label_large_components(values <= threshold, min_size, ids)
        if count and not keep_membranes:
            _grow_cells(values, ids, n_threads)
        return count

    if cells.ndim == 2:
        label_section((membranes, cells), n_threads)
    elif mode in ("linked", "sections"):
        counts = map_in_threads(label_section, zip(membranes, cells, strict=True), n_threads)
        _renumber_sections(cells, counts, min_overlap if mode == "linked" else None)
    else:
        options = CellOptions(threshold, min_size, min_overlap, keep_membranes)
        axis = _choose_section_axis(image, membranes, mode)
        cells[...] = label_volume(membranes, axis, options, n_threads)
    return image.result(cells) if is_image else cells


def _choose_section_axis(image: Image, membranes: NDArray, mode: str) -> int | None:
    """Return the axis across which to link the cells of sections, or None to find them in 3-D."""
    if mode == "volume":
        return None
    if mode == "stack" or image.time_axis:
        return 0
    return find_section_axis(estimate_relative_spacing([Image(membranes, image.spacing)]))


def _has_undeclared_class_axis(image: Image) -> bool:
    """Return whether an apparent volume is a 2-D result of ``predict_proba``."""
    if image.channel_axis or image.ndim != 3 or image.dtype.kind != "f":
        return False
    return all(np.allclose(np.sum(row, axis=-1), 1, atol=1e-3) for row in image)


def _grow_cells(membranes: NDArray, cells: NDArray, n_threads: int) -> None:
    """Assign every 0 in ``cells`` to a cell by watershed, in place. There must be a cell."""
    halo = (_HALO_WIDTH, _HALO_WIDTH)

    def grow_block(region: Region) -> NDArray:
        padded_region, crop = expand_region(region, halo, cells.shape)
        markers = cells[padded_region]
        mask = ndimage.binary_dilation(markers == 0)
        return np.maximum(watershed(membranes[padded_region], markers, mask=mask), markers)[crop]

    regions = split_shape(cells.shape, (_BLOCK_LENGTH, _BLOCK_LENGTH))
    while regions := [region for region in regions if not cells[region].all()]:
        blocks = map_in_threads(grow_block, regions, n_threads)
        for region, block in zip(regions, blocks, strict=True):
            cells[region] = block


def _renumber_sections(cells: NDArray, cell_counts: list[int], min_overlap: float | None) -> None:
    """Replace each section's ids, in place, with ids that are unique in the volume.

    Unless ``min_overlap`` is None, matching cells of consecutive sections get the same id.
    """
    total_count = 0
    previous_section = cells[0]
    previous_ids = np.zeros(1, cells.dtype)
    for index, cell_count in enumerate(cell_counts):
        section = cells[index].copy()
        global_ids = np.zeros(cell_count + 1, cells.dtype)
        if index and min_overlap is not None:
            previous_cells, current_cells = _match_cells(previous_section, section, min_overlap)
            global_ids[current_cells] = previous_ids[previous_cells]
        unmatched = np.flatnonzero(global_ids == 0)[1:]
        global_ids[unmatched] = total_count + 1 + np.arange(len(unmatched))
        total_count += len(unmatched)
        cells[index] = global_ids[section]
        previous_section, previous_ids = section, global_ids


def _match_cells(first: NDArray, second: NDArray, min_overlap: float) -> tuple[NDArray, NDArray]:
    """Return the pairs of cells that are each other's best match by intersection over union."""
    first_ids = first.ravel().astype(np.int64)
    second_ids = second.ravel().astype(np.int64)
    first_areas = np.bincount(first_ids)
    second_areas = np.bincount(second_ids)
    pixel_keys = (first_ids * len(second_areas) + second_ids)[(first_ids > 0) & (second_ids > 0)]
    pair_keys, intersections = np.unique(pixel_keys, return_counts=True)
    first_ids, second_ids = np.divmod(pair_keys, len(second_areas))
    iou = intersections / (first_areas[first_ids] + second_areas[second_ids] - intersections)
    order = np.argsort(-iou, kind="stable")
    best_for_first = order[np.unique(first_ids[order], return_index=True)[1]]
    best_for_second = order[np.unique(second_ids[order], return_index=True)[1]]
    mutual = np.intersect1d(best_for_first, best_for_second)
    mutual = mutual[iou[mutual] >= min_overlap]
    return first_ids[mutual], second_ids[mutual]
