"""Splitting of touching objects by a watershed of the distance to the background.

Each pixel belongs to the basin of the peak that its steepest ascent reaches. That needs only the
adjacent distances, so the basins are the same however the image is split into blocks. Basins are
then merged on their adjacency graph, unless a neck separates them. Distances are in units of the
finest spacing.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._core.lazy.regions import Region, expand_region, get_region_shape
from .._core.runtime.threads import raise_if_cancelled
from ._distance_passes import extend_across_rows, fill_small_holes, scan_rows
from ._splitting_kernels import find_saddles, label_basins, merge_across_saddles
from ._stitching import StitchedLabels

#: The peak memory of `BasinLabeler`.
SPLITTING_BYTES_PER_PIXEL = 24

#: A neck is at most this fraction as wide as the smaller of the two objects.
_MAX_NECK_RATIO = 0.88
#: Its half width is also this many pixels below that object's radius, so it is no rounding error.
_MIN_NECK_DEPTHS = (0.75, 1.5)
#: The ratios of the coarsest to the finest spacing at which those depths apply.
_ANISOTROPIES = (1, 4)
#: A part under this fraction of its neighbor's radius is a protrusion, not an object.
_MIN_RADIUS_RATIO = 0.2
#: Holes of up to this many pixels count as foreground in the distance transform.
_MAX_HOLE_PIXELS = 4
#: The value around a mask, which is neither foreground nor background.
_PADDING_VALUE = 2
#: The distance that a block's first halo covers, by the number of axes.
_INITIAL_DISTANCES = {2: 32, 3: 12}
#: Distances are clipped to this, which bounds the halo. Thicker necks are not split.
_MAX_DISTANCES = {2: 512, 3: 96}


class _BasinGraph(NamedTuple):
    """The highest distance of each basin, and of each boundary between two of them."""

    peaks: NDArray
    #: Of shape (2, n_saddles).
    pairs: NDArray
    saddles: NDArray


class BasinLabeler:
    """Labels the basins in regions of the mask of ``shape`` that ``read_mask`` reads."""

    def __init__(
        self,
        read_mask: Callable[[Region], NDArray],
        shape: Sequence[int],
        spacing: Sequence[float],
        connectivity: int,
    ) -> None:
        self._read_mask = read_mask
        self._shape = shape
        self._spacing = np.divide(spacing, min(spacing))
        self._connectivity = connectivity

    def label_region(self, region: Region) -> tuple[NDArray, _BasinGraph]:
        """Return the labels of the basins within ``region``, and their graph."""
        expanded, crop = expand_region(region, (1,) * len(region), self._shape)
        distances = self._compute_distances(expanded)
        axes = zip(crop, distances.shape, strict=True)
        distances = np.pad(
            distances, [(1 - span.start, 1 - length + span.stop) for span, length in axes]
        )
        interior = (slice(1, -1),) * distances.ndim
        labels = np.full(distances.shape, -1, np.int32)
        labels[interior] = 0
        steps, inverse_lengths = self._list_steps(distances.shape)
        peaks = label_basins(distances.ravel(), labels.ravel(), steps, inverse_lengths)
        pairs, saddles = find_saddles(distances.ravel(), labels.ravel(), steps[len(steps) // 2 :])
        return labels[interior], _BasinGraph(peaks, *_select_highest_saddles(pairs, saddles))

    def _list_steps(self, shape: Sequence[int]) -> tuple[NDArray, NDArray]:
        """Return the steps to a pixel's neighbors in raster order, and their inverse lengths.

        A step has three flat offsets: of the neighbor, and of two pixels that must be foreground
        for the neighbor to be connected.
        """
        strides = np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
        vectors = np.array([v for v in itertools.product((-1, 0, 1), repeat=len(shape)) if any(v)])
        steps = np.zeros((len(vectors), 3), np.intp)
        for step, vector in zip(steps, vectors, strict=True):
            path = np.cumsum((vector * strides)[vector != 0])
            waypoints = path[self._connectivity - 1 : -1]
            step[0] = path[-1]
            step[1 : 1 + len(waypoints)] = waypoints
        return steps, (1 / np.linalg.norm(vectors * self._spacing, axis=1)).astype(np.float32)

    def _compute_distances(self, region: Region) -> NDArray:
        """Return the clipped distance to the background in ``region``, reading enough halo."""
        max_distance = _MAX_DISTANCES[len(region)]
        covered_distance: float = _INITIAL_DISTANCES[len(region)]
        while True:
            halo = tuple(math.ceil(covered_distance / length) for length in self._spacing)
            expanded, crop = expand_region(region, halo, self._shape)
            mask, filled_mask = self._read_filled_mask(expanded)
            if not mask[crop].any():
                return np.zeros(get_region_shape(region), np.float32)
            distances = compute_distance_transform(filled_mask, crop, self._spacing, max_distance)
            distances *= mask[crop]
            is_complete = get_region_shape(expanded) == tuple(self._shape)
            if is_complete or distances.max() <= covered_distance:
                return distances
            covered_distance = float(distances.max())

    def _read_filled_mask(self, region: Region) -> tuple[NDArray, NDArray]:
        """Return the mask in ``region``, as it is and with its small holes filled."""
        expanded, crop = expand_region(region, (_MAX_HOLE_PIXELS,) * len(region), self._shape)
        mask = self._read_mask(expanded)
        interior = (slice(1, -1),) * mask.ndim
        filled = np.full(np.add(mask.shape, 2), _PADDING_VALUE, np.uint8)
        filled[interior] = mask
        steps, _ = self._list_steps(filled.shape)
        fill_small_holes(filled.ravel(), steps[:, 0].copy(), _MAX_HOLE_PIXELS)
        return mask[crop], filled[interior][crop]


def merge_basins(basins: StitchedLabels, spacing: Sequence[float], min_size: int) -> NDArray:
    """Return, for each of ``basins``, the first basin of its object.

    A part with under ``min_size`` pixels joins a neighbor, if it has one.
    """
    peaks = np.zeros(len(basins.sizes), np.float32)
    pair_parts = []
    for objects, graph in zip(basins.block_objects, basins.block_details, strict=True):
        np.maximum.at(peaks, objects, graph.peaks)
        pair_parts.append(objects[graph.pairs])
    saddles = np.concatenate([graph.saddles for graph in basins.block_details])
    pairs, saddles = _select_highest_saddles(np.concatenate(pair_parts, axis=1), saddles)
    order = np.argsort(-saddles, kind="stable")
    return merge_across_saddles(
        np.ascontiguousarray(pairs[:, order], np.intp),
        saddles[order],
        peaks,
        basins.sizes.copy(),
        _MAX_NECK_RATIO,
        float(np.interp(max(spacing) / min(spacing), _ANISOTROPIES, _MIN_NECK_DEPTHS)),
        _MIN_RADIUS_RATIO,
        min_size,
    )


def compute_distance_transform(
    mask: NDArray, crop: Region, spacing: NDArray, max_distance: float
) -> NDArray:
    """Return the float32 distances to the zeros of the uint8 ``mask`` in ``crop``, clipped."""
    *_, rows, columns = crop
    sections = []
    for section in mask if mask.ndim == 3 else [mask]:
        raise_if_cancelled()
        squares = scan_rows(np.ascontiguousarray(section), spacing[-1], max_distance)
        squares = np.ascontiguousarray(squares[:, columns])
        sections.append(extend_across_rows(squares, spacing[-2], rows.start, rows.stop))
    if mask.ndim == 2:
        return np.sqrt(sections[0])
    planes = [
        extend_across_rows(plane, spacing[0], crop[0].start, crop[0].stop)
        for plane in np.stack(sections, axis=1)
    ]
    return np.sqrt(np.stack(planes, axis=1))


def _select_highest_saddles(pairs: NDArray, saddles: NDArray) -> tuple[NDArray, NDArray]:
    """Return the distinct unordered ``pairs`` in sorted order, each with its highest saddle."""
    base = int(pairs.max(initial=0)) + 1
    keys = pairs.min(axis=0).astype(np.int64) * base + pairs.max(axis=0)
    keys, indices = np.unique(keys, return_inverse=True)
    highest = np.zeros(len(keys), np.float32)
    np.maximum.at(highest, indices, saddles)
    return np.array(np.divmod(keys, base)), highest
