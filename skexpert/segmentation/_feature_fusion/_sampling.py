"""The choice of the pixels on which a feature head is trained."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._core.labels import Labels
from ..._core.lazy.regions import Region, align_to_grid, compute_even_cell_shape, get_region_shape
from .._labels import ClassBalance, get_labels_at, sample_labeled_pixels
from .._sample_weights import Weights

_MAX_STROKE_PIXEL_COUNT = 4_000
_MAX_MASK_PIXEL_COUNT = 40_000
#: The number of random pixels that are added to strokes.
_UNLABELED_PIXEL_COUNT = 12_000
#: Pixels are sampled from the tiles of up to this shape, sections first, that hold any label.
_MAX_TILE_SHAPE = (1, 518, 518)
#: The total area of those tiles in pixels, which bounds the time spent on features.
_MAX_TILE_AREA = 2**23
_FOLD_COUNT = 5


class SampledPixels(NamedTuple):
    """Pixels in raster order. ``targets``, ``weights`` and ``folds`` are as in `TrainingRows`."""

    image_indices: NDArray
    #: Indices into the flattened images.
    flat_indices: NDArray
    targets: NDArray
    weights: NDArray
    folds: NDArray


class _Tile(NamedTuple):
    """A region of an image, and the sampled labeled pixels in it."""

    image_index: int
    region: Region
    flat_indices: NDArray
    targets: NDArray


def sample_training_pixels(
    labels: Sequence[Labels],
    sample_weights: Sequence[Weights] | None,
    balance: ClassBalance,
    rng: np.random.Generator,
) -> SampledPixels:
    """Sample labeled pixels and, for scribbles, random pixels of the tiles that hold them.

    The weights give each class of scribbles the same total, and other classes their proportions,
    and are then multiplied by ``sample_weights``.
    """
    max_count = _MAX_STROKE_PIXEL_COUNT if balance.is_scribbled else _MAX_MASK_PIXEL_COUNT
    pixels = sample_labeled_pixels(labels, balance.classes, balance.counts, max_count, rng)
    tiles = _limit_tile_area(_group_by_tile(labels, pixels, balance.classes), rng)
    total_area = sum(map(_get_tile_area, tiles))
    parts = []
    for tile in tiles:
        flat_indices = tile.flat_indices
        targets = tile.targets
        if balance.is_scribbled:
            area = _get_tile_area(tile)
            count = min(math.ceil(_UNLABELED_PIXEL_COUNT * area / total_area), area)
            points = tuple(rng.integers(span.start, span.stop, count) for span in tile.region)
            random_indices = np.ravel_multi_index(points, labels[tile.image_index].shape)
            flat_indices = np.append(flat_indices, random_indices)
            targets = np.append(targets, np.full(count, -1))
        parts.append(np.stack([np.full(len(targets), tile.image_index), flat_indices, targets]))
    table = np.hstack(parts)
    image_indices, flat_indices, targets = table[:, np.lexsort(table[1::-1])]

    class_totals = np.ones(len(balance.classes)) if balance.is_scribbled else balance.counts
    weights = (class_totals / np.bincount(targets[targets >= 0]))[targets]
    for image_index, image_weights in enumerate(sample_weights or []):
        is_weighted = (image_indices == image_index) & (targets >= 0)
        weights[is_weighted] *= get_labels_at(image_weights, flat_indices[is_weighted])
    folds = np.arange(len(targets)) * _FOLD_COUNT // len(targets)
    return SampledPixels(image_indices, flat_indices, targets, weights, folds)


def _get_tile_area(tile: _Tile) -> int:
    return math.prod(get_region_shape(tile.region))


def _group_by_tile(
    labels: Sequence[Labels], pixels: Sequence[NDArray], classes: NDArray
) -> list[_Tile]:
    """Return the tiles that hold any of ``pixels``, which are flat indices per image."""
    tiles = []
    for image_index, (label, flat_indices) in enumerate(zip(labels, pixels, strict=True)):
        tile_shape = compute_even_cell_shape(label.shape, _MAX_TILE_SHAPE[-len(label.shape) :])
        points = np.array(np.unravel_index(flat_indices, label.shape))
        tile_ids = np.ravel_multi_index(tuple(points // np.c_[list(tile_shape)]), label.shape)
        targets = np.searchsorted(classes, get_labels_at(label, flat_indices))
        for tile_id, first_index in zip(*np.unique(tile_ids, return_index=True), strict=True):
            pixel = tuple(slice(index, index + 1) for index in points[:, first_index].tolist())
            region = align_to_grid(pixel, tile_shape, label.shape)
            is_inside = tile_ids == tile_id
            tiles.append(_Tile(image_index, region, flat_indices[is_inside], targets[is_inside]))
    return tiles


def _limit_tile_area(tiles: list[_Tile], rng: np.random.Generator) -> list[_Tile]:
    """Return random tiles up to `_MAX_TILE_AREA`, and any more that are needed for every class."""
    selected_indices = []
    area = 0
    seen_classes: set[int] = set()
    for index in rng.permutation(len(tiles)):
        classes = set(tiles[index].targets.tolist())
        if area < _MAX_TILE_AREA or not classes <= seen_classes:
            selected_indices.append(index)
            area += _get_tile_area(tiles[index])
            seen_classes |= classes
    return [tiles[index] for index in sorted(selected_indices)]
