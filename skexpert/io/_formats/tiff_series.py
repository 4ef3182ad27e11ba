"""Which of tifffile's series are separate images, sections, thumbnails or stage positions."""

import itertools
from dataclasses import dataclass
from typing import Any

import tifffile

from .._raster import Raster
from .base import is_thumbnail_name

#: tifffile's letters for a stage position or region, and for a mosaic tile.
_POSITION_LETTERS = "RM"
_LSM_POSITION_LETTER = "P"


@dataclass(frozen=True)
class SeriesLayout:
    """Where one image is in a TIFF file.

    Attributes
    ----------
    indices : tuple of int
        Its indices in ``TiffFile.series``: several if each section was appended separately.
    position : tuple of (int, int)
        Each axis of the series that enumerates stage positions, and this image's index along it.
    name, level_count, is_thumbnail
        As for `Series`.
    """

    indices: tuple[int, ...]
    position: tuple[tuple[int, int], ...] = ()
    name: str = ""
    level_count: int = 1
    is_thumbnail: bool = False

    def get_series(self, file: tifffile.TiffFile, level: int) -> list[Any]:
        """Return tifffile's series, at one resolution ``level``."""
        return [file.series[index].levels[level] for index in self.indices]

    def describe_pixels(self, series: Any) -> tuple[tuple[int, ...], str]:
        """Return the image's shape and axes, given the first of `get_series`."""
        if len(self.indices) > 1:
            return (len(self.indices), *series.shape), "I" + series.axes
        axes = [axis for axis in range(series.ndim) if axis not in dict(self.position)]
        return tuple(series.shape[a] for a in axes), "".join(series.axes[a] for a in axes)


def list_layouts(file: tifffile.TiffFile) -> list[SeriesLayout]:
    """Return the separate images of ``file``, in its order."""
    all_series = list(file.series)
    if not all_series:
        raise ValueError("it is truncated or holds no image")
    # tifffile falls back on the pages, though one page may be the header of a whole ImageJ stack.
    declared_plane_count = (file.imagej_metadata or {}).get("images", 0)
    if all_series[0].kind == "generic" and declared_plane_count > len(file.pages):
        raise ValueError("it is truncated: some of the sections that its header lists are missing")
    largest_plane_size = max(map(_get_plane_size, all_series))
    images = {
        index: series
        for index, series in enumerate(all_series)
        if not _is_thumbnail(series, largest_plane_size)
    }
    are_sections = (
        len(images) > 1
        and not file.is_ome
        and len({(series.shape, series.dtype, series.axes) for series in images.values()}) == 1
    )
    position_letters = _POSITION_LETTERS + _LSM_POSITION_LETTER * file.is_lsm
    layouts = []
    for index, series in enumerate(all_series):
        if are_sections and index in images:
            if index == min(images):
                level_count = min(len(each.levels) for each in images.values())
                layouts.append(SeriesLayout(tuple(images), level_count=level_count))
            continue
        axes = [axis for axis, letter in enumerate(series.axes) if letter in position_letters]
        for position in itertools.product(*(range(series.shape[axis]) for axis in axes)):
            layouts.append(
                SeriesLayout(
                    (index,),
                    tuple(zip(axes, position, strict=True)),
                    name="" if axes else series.name,
                    level_count=len(series.levels),
                    is_thumbnail=index not in images,
                )
            )
    return layouts


def _get_plane_size(series: Any) -> int:
    return series.keyframe.imagelength * series.keyframe.imagewidth


def _is_thumbnail(series: Any, largest_plane_size: int) -> bool:
    is_smaller = _get_plane_size(series) < largest_plane_size
    return series.keyframe.is_reduced or (is_smaller and is_thumbnail_name(series.name))


def scale_calibration(raster: Raster, full_series: Any, level_series: Any) -> None:
    """Convert the calibration of ``raster``, which is that of ``full_series``, to a lower level."""
    raster.affine = None
    raster.is_anatomical = False
    full_page = full_series.keyframe
    page = level_series.keyframe
    if raster.pixel_size:
        raster.pixel_size = (
            raster.pixel_size[0] * _compute_factor(full_page.imagelength, page.imagelength),
            raster.pixel_size[1] * _compute_factor(full_page.imagewidth, page.imagewidth),
        )


def _compute_factor(full_length: int, length: int) -> float:
    """Return the ratio of two lengths, as an integer if ``length`` was rounded from that."""
    factor = round(full_length / length)
    is_rounded = factor > 0 and abs(full_length / factor - length) < 1
    return factor if is_rounded else full_length / length
