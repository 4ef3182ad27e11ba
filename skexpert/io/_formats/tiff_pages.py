"""Reading a region of a TIFF file from only the strips or tiles that it intersects."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from ..._core.lazy.regions import Region, get_region_shape
from .._region_arrays import RegionArray, open_raw_array

#: The path of a page's file, and the byte offset of its image file directory (IFD).
type PageLocation = tuple[str, int]

#: tifffile's normalized page shape is (separate samples, depth, Y, X, contiguous samples).
_PAGE_NDIM = 5


def find_raw_layout(series: Any) -> tuple[Path, int, tuple[int, ...], np.dtype] | None:
    """Return the file, offset, shape and dtype of an uncompressed contiguous series, or None."""
    if series.dataoffset is None or series.is_multifile or series.transform:
        return None
    file = series.keyframe.parent
    dtype = series.dtype.newbyteorder(file.byteorder)
    return Path(file.filehandle.path), series.dataoffset, series.shape, dtype


def open_series(series: Any) -> RegionArray:
    """Return a tifffile series as an array that keeps no file open."""
    if raw_layout := find_raw_layout(series):
        return open_raw_array(*raw_layout)
    keyframe = series.keyframe
    locations = [(page.parent.filehandle.path, page.offset) for page in series]
    # The leading axes of a series enumerate its pages. The rest are a page's, partly squeezed.
    outer_ndim = next(
        (ndim for ndim in range(series.ndim) if math.prod(series.shape[:ndim]) == len(locations)),
        series.ndim,
    )
    series_axes = [axis for axis in range(outer_ndim, series.ndim) if series.shape[axis] > 1]
    page_axes = [axis for axis, length in enumerate(keyframe.shaped) if length > 1]
    if [series.shape[a] for a in series_axes] != [keyframe.shaped[a] for a in page_axes]:
        raise ValueError(f"its pages of shape {keyframe.shape} cannot be read lazily")
    series_axis_by_page_axis = dict(zip(page_axes, series_axes, strict=True))
    chunks = [1] * series.ndim
    for page_axis, series_axis in series_axis_by_page_axis.items():
        chunks[series_axis] = _get_segment_shape(keyframe)[page_axis]
    read_region = partial(
        _read_region, locations, series.shape[:outer_ndim], series_axis_by_page_axis, series.dtype
    )
    return RegionArray(read_region, series.shape, series.dtype, chunks)


def _get_segment_shape(page: Any) -> tuple[int, ...]:
    """Return the normalized shape of one strip or tile."""
    if page.is_tiled:
        return (1, page.tiledepth, page.tilelength, page.tilewidth, page.shaped[4])
    return (1, page.tiledepth, page.rowsperstrip, page.imagewidth, page.shaped[4])


def _read_region(
    locations: Sequence[PageLocation],
    outer_shape: Sequence[int],
    series_axis_by_page_axis: dict[int, int],
    dtype: np.dtype,
    region: Region,
) -> NDArray:
    """Read ``region`` of a series whose pages, at ``locations``, form a grid of ``outer_shape``."""
    page_region = tuple(
        region[series_axis_by_page_axis[axis]] if axis in series_axis_by_page_axis else slice(0, 1)
        for axis in range(_PAGE_NDIM)
    )
    page_grid = np.arange(len(locations)).reshape(outer_shape)
    page_indices = page_grid[region[: len(outer_shape)]].ravel().tolist()
    out = np.zeros((len(page_indices), *get_region_shape(page_region)), dtype)
    targets = zip(page_indices, out, strict=True)
    for path, file_targets in itertools.groupby(targets, lambda target: locations[target[0]][0]):
        with tifffile.TiffFile(path) as file:
            for page_index, page_out in file_targets:
                file.filehandle.seek(locations[page_index][1])
                _read_page(tifffile.TiffPage(file, page_index), page_region, page_out)
    return out.reshape(get_region_shape(region))


def _read_page(page: Any, region: Region, out: NDArray) -> None:
    """Decode the segments of ``page`` that intersect ``region`` into ``out``."""
    segment_shape = _get_segment_shape(page)
    grid_shape = [math.ceil(n / step) for n, step in zip(page.shaped, segment_shape, strict=True)]
    grid_ranges = (
        range(span.start // step, math.ceil(span.stop / step))
        for span, step in zip(region, segment_shape, strict=True)
    )
    for grid_index in itertools.product(*grid_ranges):
        index = int(np.ravel_multi_index(grid_index, grid_shape))
        if not page.databytecounts[index]:
            continue
        page.parent.filehandle.seek(page.dataoffsets[index])
        encoded = page.parent.filehandle.read(page.databytecounts[index])
        segment, corner, _ = page.decode(encoded, index, jpegtables=page.jpegtables)
        source = []
        target = []
        for span, offset, length in zip(region, corner, (1, *segment.shape), strict=True):
            start = max(span.start, offset)
            stop = min(span.stop, offset + length)
            source.append(slice(start - offset, stop - offset))
            target.append(slice(start - span.start, stop - span.start))
        out[tuple(target)] = segment[np.newaxis][tuple(source)]
