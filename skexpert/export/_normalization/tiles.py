"""The mean, contrast, texture class and weight of a bounded sample of an image's tiles."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._core.intensity import tiles as core
from ..._core.intensity.tiles import CELL_TEXTURE, CONSTANT_TEXTURE, TILE_SIZE
from .._functions import (
    arange,
    compute_quantiles,
    compute_weighted_quantile,
    concatenate,
    count_smaller,
    find_extremes,
    full_like,
    lexsort,
    log,
    maximum,
    ptp,
    reflect_indices,
    sqrt,
    square,
    where,
)
from .._graph import Tensor
from .probing import RUN_COUNT, SPARSE_RUN_COUNT, read_runs, sample_volume

#: The length of a run in a 2-D image, in pixels.
_IMAGE_RUN_LENGTH = 64
#: The number of planes that are sampled from a stack, and per axis from an isotropic volume.
_STACK_PLANE_COUNT = 8
_VOLUME_PLANE_COUNT = 6
#: ``CLIPPING_RANK`` of ``_tile_kernels.pyx``.
_CLIPPING_RANK = 4
#: The length of the cells whose means give a tile's coarse variance, in pixels.
_CELL_SIZE = 4


class Tiles(NamedTuple):
    """The fields of `_core.intensity.tiles.Tiles`, for one channel or with a row for each."""

    textures: Tensor
    means: Tensor
    contrasts: Tensor
    weights: Tensor


class _Moments(NamedTuple):
    """The statistics of `compute_tile_moments`, with one value per tile."""

    means: Tensor
    variances: Tensor
    third_moments: Tensor
    coarse_variances: Tensor
    fine_variances: Tensor
    cell_means: Tensor
    cell_variances: Tensor


def sample_tiles(image: Tensor, ndim: int, plane_axes: Sequence[int]) -> Tiles:
    """Return the (n_channels, n_tiles) statistics of a (channel, *spatial) ``image``."""
    if ndim == 2:
        mosaic = _read_mosaic(image, RUN_COUNT, [_IMAGE_RUN_LENGTH] * 2)
        return _describe_mosaic(mosaic[:, None], (0,))

    def read_mosaic(run_count: int) -> Tensor:
        run_lengths = [TILE_SIZE] * 3
        if run_count != SPARSE_RUN_COUNT and len(plane_axes) == 1:
            run_lengths = [1 if axis in plane_axes else 2 * TILE_SIZE for axis in range(3)]
        return _read_mosaic(image, run_count, run_lengths)

    def measure_padding(mosaic: Tensor) -> Tensor:
        textures = _describe_mosaic(mosaic, plane_axes).textures
        return (textures >= CONSTANT_TEXTURE).astype(np.float64).mean()

    return _describe_mosaic(sample_volume(image, read_mosaic, measure_padding), plane_axes)


def emphasize_structures(tiles: Tiles) -> Tiles:
    """Scale one channel's weights by the contrast."""
    _, _, contrasts, weights = tiles
    top_contrast = compute_weighted_quantile(contrasts, core._TOP_CONTRAST_QUANTILE, weights)
    factors = contrasts / where(top_contrast > 0, top_contrast, 1)
    return tiles._replace(weights=weights * factors.clip(core._MIN_CONTRAST_WEIGHT, 1))


def _read_mosaic(image: Tensor, run_count: int, run_lengths: Sequence[int]) -> Tensor:
    """Return the joined runs of each axis, without the constant planes at its ends."""
    mosaic = read_runs(image, [run_count * length for length in run_lengths], run_count)
    axes = range(1, len(run_lengths) + 1)
    for axis, run_length in zip(axes, run_lengths, strict=True):
        length = mosaic.get_length(axis)
        step = where(length < image.get_length(axis), min(run_length, TILE_SIZE), 1)
        is_varying = ptp(mosaic, [other for other in axes if other != axis]).max(0) > 0
        counts = is_varying.astype(np.int64).cumsum()
        leading_count = (counts < 1).sum()
        trailing_count = ((counts >= counts[-1]) & ~is_varying).sum()
        start = (leading_count + step - 1) // step * step
        stop = length - (trailing_count + step - 1) // step * step
        is_cropped = stop - start >= 2 * TILE_SIZE
        mosaic = mosaic.crop(where(is_cropped, start, 0), where(is_cropped, stop, length), axis)
    return mosaic


def _describe_mosaic(mosaic: Tensor, plane_axes: Sequence[int]) -> Tiles:
    """Return the tiles of a (channel, z, y, x) ``mosaic``."""
    plane_count = _STACK_PLANE_COUNT if len(plane_axes) == 1 else _VOLUME_PLANE_COUNT

    def describe_channel(volume: Tensor) -> Tiles:
        parts = []
        for axis in plane_axes:
            planes = volume.transpose(axis, *(other for other in range(3) if other != axis))
            planes = planes[_spread_indices(planes.get_length(), plane_count)]
            parts.append(_extract_tiles(_clip_fill_values(planes.astype(np.float64))))
        return _classify_tiles(_compute_moments(concatenate(parts)))

    return Tiles(*mosaic.graph.map_slices(describe_channel, mosaic))


def _spread_indices(length: Tensor, count: int) -> Tensor:
    def compute_centers() -> Tensor:
        first_half = np.arange(1, count, 2) * length // (2 * count)
        return concatenate(
            [first_half, length - 1 - first_half.take(np.arange(count // 2)[::-1], 0)]
        )

    return length.graph.select_branch(length <= count, lambda: arange(length), compute_centers)


def _clip_fill_values(planes: Tensor) -> Tensor:
    lowest = planes.min()
    highest = planes.max()
    is_interior = (planes > lowest) & (planes < highest)
    low = where(is_interior, planes, highest).min()
    high = where(is_interior, planes, lowest).max()
    min_gap = core._MIN_FILL_GAP * (high - low)
    return planes.clip(
        where((min_gap > 0) & (lowest < low - min_gap), low, lowest),
        where((min_gap > 0) & (highest > high + min_gap), high, highest),
    )


def _extract_tiles(planes: Tensor) -> Tensor:
    """Return the tiles of (n_planes, y, x) ``planes``, with one row of pixels per tile."""
    rows, columns = (_compute_tile_indices(planes.get_length(axis)) for axis in (1, 2))
    tiles = planes.take(columns, 2).take(rows, 1)
    return tiles.transpose(0, 1, 3, 2, 4).reshape(-1, TILE_SIZE**2)


def _compute_tile_indices(length: Tensor) -> Tensor:
    """Return the (n_tiles, TILE_SIZE) indices along an axis, which is reflected if too short."""
    margin = maximum(TILE_SIZE + 1 - length, 0) // 2
    last_start = length + 2 * margin - TILE_SIZE
    stride = where(length < 10 * TILE_SIZE, TILE_SIZE // 2, TILE_SIZE)
    count = (last_start + stride - 1) // stride + 1
    first_half = arange((count + 1) // 2) * last_start // maximum(count - 1, 1)
    starts = concatenate([first_half, last_start - first_half]).apply("Unique")
    return reflect_indices(starts[:, None] + np.arange(TILE_SIZE) - margin, length)


def _split_into_cells(tiles: Tensor, size: int) -> Tensor:
    """Return the pixels of ``tiles`` as (n_tiles, n_cells, size**2)."""
    count = TILE_SIZE // size
    cells = tiles.reshape(-1, count, size, count, size).transpose(0, 1, 3, 2, 4)
    return cells.reshape(-1, count**2, size**2)


def _compute_moments(tiles: Tensor) -> _Moments:
    origins, highs = (
        find_extremes(tiles, _CLIPPING_RANK, largest)[0][:, -1:] for largest in (False, True)
    )
    tiles = tiles.clip(origins, highs) - origins
    centers = tiles.mean(1)
    tiles = tiles - centers[:, None]
    means = origins[:, 0] + centers
    squares = square(tiles)
    variances = squares.mean(1)
    pair_variances = square(_split_into_cells(tiles, 2).mean(2)).mean(1)

    cells = _split_into_cells(tiles, _CELL_SIZE)
    cell_means = cells.mean(2)
    cell_squares = square(cells - cells[:, :, :1]).mean(2)
    cell_variances = maximum(cell_squares - square(cell_means - cells[:, :, 0]), 0)
    tie_breaks = 1e-7 * cell_means * (cell_means + sqrt(squares.sum(1))[:, None] / 7)
    flattest = (-(cell_variances + tie_breaks)).argmax(1)[:, None]
    return _Moments(
        means=means,
        variances=variances,
        third_moments=(squares * tiles).mean(1),
        coarse_variances=square(cell_means).mean(1),
        fine_variances=maximum(variances - pair_variances, 0),
        cell_means=means + cell_means.apply("GatherElements", flattest, axis=1)[:, 0],
        cell_variances=cell_variances.apply("GatherElements", flattest, axis=1)[:, 0],
    )


def _find_bins(values: Tensor, edges: Sequence[float]) -> Tensor:
    """Return ``np.searchsorted(edges, values)``, which puts NaN in the last bin."""
    return len(edges) - (values[:, None] <= edges).sum(1)


def _classify_tiles(moments: _Moments) -> Tiles:
    coarseness = log(moments.coarse_variances / moments.fine_variances)
    skewness = moments.third_moments / (moments.variances * sqrt(moments.variances))
    textures = _find_bins(coarseness, core._COARSENESS_EDGES) * core.SKEWNESS_BIN_COUNT
    textures = textures + _find_bins(skewness, core._SKEWNESS_EDGES)
    textures = concatenate([textures, full_like(textures, CELL_TEXTURE)])
    means = concatenate([moments.means, moments.cell_means])
    contrasts = sqrt(concatenate([moments.variances, moments.cell_variances]))
    textures = where(contrasts > 0, textures, CONSTANT_TEXTURE)
    order = lexsort([contrasts, (means - means.min()).astype(np.float32), textures])
    textures, means, contrasts = textures[order], means[order], contrasts[order]
    return Tiles(textures, means, contrasts, _compute_weights(textures, means, contrasts))


def _compute_weights(textures: Tensor, means: Tensor, contrasts: Tensor) -> Tensor:
    mean_range = ptp(compute_quantiles(means, (0.01, 0.99)))
    radii = core._SIMILAR_MEAN_DISTANCE * contrasts + core._MIN_SIMILAR_FRACTION * mean_range
    spacing = 2 * (ptp(means) + radii.max())
    keys = means - means.min() + textures.astype(np.float64) * where(spacing > 0, spacing, 1)
    distant_counts = count_smaller(keys, keys - radii) + count_smaller(-keys, -(keys + radii))
    counts = (keys.get_length() - distant_counts).astype(np.float64)
    return 1 / (1 + counts / core._MAX_GROUP_WEIGHT)
