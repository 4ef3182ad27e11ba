"""TIFF files: plain, ImageJ, OME and BigTIFF."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from ..._core.image import Image
from .._header_cache import cache_by_file, is_header_cache_open
from .._raster import Raster
from .._region_arrays import iter_contiguous_blocks, load_raw_array, select_index, stack_arrays
from . import tiff_imagej, tiff_integrity, tiff_ome, tiff_photometric, tiff_resolution, tiff_series
from .base import FileFormat, Series, WriteOptions
from .tiff_pages import find_raw_layout, open_series

#: Classic TIFF has 32-bit offsets. The margin is for metadata.
_MAX_CLASSIC_TIFF_BYTES = 2**32 - 2**26
_PAGE_HEADER_BYTES = 256
#: Parsing the header of a file up to this size can take longer than reading its pixels.
_MAX_SMALL_FILE_BYTES = 2**22


@contextmanager
def _open_file(path: Path) -> Iterator[tuple[tifffile.TiffFile, set[Path]]]:
    """Open a TIFF with the OME-XML that describes it. Also yield any file that holds that XML."""
    with tifffile.TiffFile(path) as file:
        if not file.pages:
            raise ValueError("it is truncated or holds no image")
        tiff_integrity.check_tag_values(file.pages.first)
        xml, metadata_files = None, set[Path]()
        if file.is_ome:
            xml, metadata_files = tiff_ome.resolve_metadata(path, file.ome_metadata or "")
        if xml is None:
            yield file, metadata_files
            return
    with tifffile.TiffFile(path, omexml=xml) as file:
        yield file, metadata_files


@cache_by_file
def _read_small_file(path: Path) -> tuple[tiff_series.SeriesLayout, Raster] | None:
    """Return all that is needed of the header of a small file with one image, or else None."""
    if not is_header_cache_open() or path.stat().st_size > _MAX_SMALL_FILE_BYTES:
        return None
    with _open_file(path) as (file, metadata_files):
        if _may_span_files(file):
            return None
        layouts = tiff_series.list_layouts(file)
        if len(layouts) > 1 or layouts[0].level_count > 1:
            return None
        try:
            return layouts[0], _describe_level(path, file, metadata_files, layouts[0], 0)
        except ValueError:
            return None  # The error is raised when the image is read, not when it is listed.


def _may_span_files(file: tifffile.TiffFile) -> bool:
    return bool(file.is_ome or file.is_mmstack or file.is_ndtiff)


def list_series(path: Path) -> list[Series]:
    """List the file's images and thumbnails, and each stage position of an image that has many."""
    if header := _read_small_file(path):
        layouts = [header[0]]
    else:
        with _open_file(path) as (file, _):
            layouts = tiff_series.list_layouts(file)
    return [
        Series(
            partial(_read_raster, path, layout),
            layout.name,
            layout.level_count,
            layout.is_thumbnail,
        )
        for layout in layouts
    ]


def _read_raster(path: Path, layout: tiff_series.SeriesLayout, level: int) -> Raster:
    """Describe one resolution level of an image or stack. The caller may modify the result."""
    if header := _read_small_file(path):
        raster = header[1]
        return replace(raster, calibration_warnings=[*raster.calibration_warnings])
    with _open_file(path) as (file, metadata_files):
        return _describe_level(path, file, metadata_files, layout, level)


def _describe_level(
    path: Path,
    file: tifffile.TiffFile,
    metadata_files: set[Path],
    layout: tiff_series.SeriesLayout,
    level: int,
) -> Raster:
    """Describe one resolution level of an image or stack in the open ``file``."""
    series_list = layout.get_series(file, level)
    series = series_list[0]
    page = series.keyframe
    full_series = layout.get_series(file, 0)[0]
    # ImageJ reads contiguous planes without their pages, and omits those in large files.
    if not (series.kind == "imagej" and series.dataoffset is not None):
        tiff_integrity.check_page_chain(file)
    for each_series in series_list:
        tiff_integrity.check_series_data(each_series)
    shape, axes = layout.describe_pixels(series)
    open_pixels = partial(_get_pixels, path, layout, level, open_series)
    load_pixels = partial(_get_pixels, path, layout, level, tifffile.TiffPageSeries.asarray)
    if len(series_list) == 1 and (raw_layout := find_raw_layout(series)):
        load_pixels = partial(load_raw_array, *raw_layout)  # It does not parse the header again.
    raster = Raster(
        shape,
        series.dtype,
        axes,
        (lambda: open_pixels()[:]) if layout.position else load_pixels,
        open_pixels,
        exif_orientation=_read_orientation(series_list),
        is_lossy=page.compression in tiff_photometric.JPEG_COMPRESSIONS,
        member_files=_list_member_files(path, [full_series], metadata_files),
    )
    if "C" not in series.axes:
        tiff_photometric.read_color_model(raster, page)
    # In ImageJ and OME files, a palette is a lookup table that only affects the display. So is
    # white-is-zero in ImageJ, whose binary masks mark objects with 255 under either table.
    if file.is_ome:
        tiff_photometric.read_inversion(raster, page)
        tiff_ome.read_metadata(raster, file, layout.indices[0])
    elif file.is_imagej:
        tiff_imagej.read_metadata(raster, file, full_series.keyframe)
    else:
        tiff_photometric.read_inversion(raster, page)
        tiff_photometric.read_palette(raster, page)
        tiff_resolution.read_calibration(raster, file, full_series.keyframe)
        shaped_metadata = file.shaped_metadata or ()
        descriptions = shaped_metadata[layout.indices[0] :]
        has_inferred_axes = len(descriptions) > 0 and "axes" not in descriptions[0]
        is_default_color = raster.is_color and not raster.convert_to_rgb
        raster.axes_inferred = has_inferred_axes and is_default_color and "S" in series.axes
    if level:
        tiff_series.scale_calibration(raster, full_series, series)
    return raster


def _read_orientation(series_list: list[Any]) -> int:
    """Return the Orientation tag, on which all pages must agree, as on their color model."""
    pages = [series.keyframe for series in series_list]
    if series_list[0].kind in ("generic", "uniform"):
        pages = [page.aspage() for series in series_list for page in series.pages]
    settings = {(int(page.tags.valueof("Orientation", 1)), page.photometric) for page in pages}
    if len(settings) > 1:
        raise ValueError(
            "its pages differ in orientation or photometric interpretation; save one per file"
        )
    return settings.pop()[0]


def _get_pixels(
    path: Path,
    layout: tiff_series.SeriesLayout,
    level: int,
    get_series_pixels: Callable[[Any], Any],
) -> Any:
    """Apply ``get_series_pixels`` to each series of ``layout``, and stack several results."""
    with _open_file(path) as (file, _):
        arrays = [get_series_pixels(series) for series in layout.get_series(file, level)]
    data = stack_arrays(arrays) if len(arrays) > 1 else arrays[0]
    for axis, index in reversed(layout.position):
        data = select_index(data, axis, index)
    return data


def find_member_files(path: Path) -> set[Path]:
    """Return all files of an image that spans several, or else an empty set."""
    if _read_small_file(path.absolute()):
        return set()
    with _open_file(path) as (file, metadata_files):
        if not _may_span_files(file):
            return set()
        return _list_member_files(path, file.series, metadata_files)


def _list_member_files(path: Path, all_series: Any, metadata_files: set[Path]) -> set[Path]:
    if multifile_series := [series for series in all_series if series.is_multifile]:
        names = {
            page.parent.filehandle.path for series in multifile_series for page in series if page
        }
        return {Path(name).resolve() for name in names} | _select_companions(metadata_files)
    companions = _select_companions(metadata_files)
    return companions and companions | {path.resolve()}


def _select_companions(metadata_files: set[Path]) -> set[Path]:
    """Drop master TIFFs, which are either among the planes' files or hold another image."""
    return {file for file in metadata_files if file.suffix.lower() not in FORMAT.suffixes}


def find_unsupported_feature(image: Image) -> str | None:
    """Describe what a TIFF cannot store of ``image``, or return None."""
    is_64_bit_integer = image.dtype.kind in "iu" and image.dtype.itemsize == 8
    return "integers that need more than 32 bits" if is_64_bit_integer else None


def write_file(path: Path, image: Image, options: WriteOptions) -> None:
    """Write an ImageJ TIFF if that can store ``image``, and otherwise an OME-TIFF."""
    is_rgb = image.n_channels == 3 and image.dtype == np.uint8 and not image.channel_names
    if is_rgb or options.has_alpha:
        data, axes = options.arrange_pixels(image)
        axes = axes.replace("C", "S")
    else:
        data, axes = options.arrange_pixels(image, "TZCYX")
    page_count = math.prod(data.shape[: axes.index("Y")])
    file_size = math.prod(data.shape) * data.dtype.itemsize + _PAGE_HEADER_BYTES * page_count
    is_bigtiff = file_size >= _MAX_CLASSIC_TIFF_BYTES
    requires_ome = is_bigtiff or options.has_alpha or ".ome." in options.final_name.lower()
    if requires_ome or not tiff_imagej.can_store(image):
        arguments = tiff_ome.make_write_options(image, axes, options.time_points)
    else:
        arguments = tiff_imagej.make_write_options(image, axes, options.time_points)
    tifffile.imwrite(
        path,
        (block.tobytes() for block in iter_contiguous_blocks(data)),
        shape=data.shape,
        dtype=data.dtype,
        photometric="rgb" if "S" in axes else "minisblack",
        bigtiff=is_bigtiff,
        **arguments,
    )


FORMAT = FileFormat(
    name="TIFF",
    suffixes=(".tif", ".tiff", ".btf", ".tf8"),
    list_series=list_series,
    write_file=write_file,
    find_unsupported_feature=find_unsupported_feature,
    find_member_files=find_member_files,
)
