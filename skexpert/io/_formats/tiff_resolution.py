"""The pixel size of a plain TIFF: from a microscope vendor's tag, or from its resolution."""

import re
from typing import Any

import tifffile
from tifffile import RESUNIT

from ..._core.units import MICROMETER, convert_length, get_unit_symbol
from .._raster import Raster

type PixelSize = tuple[float, float]

#: In micrometers. A larger pixel in the resolution tags is that of a screen or printer.
MAX_MICROSCOPE_PIXEL_SIZE = 10
#: Zeiss states its nominal pixel size for an image of this width.
_ZEISS_REFERENCE_WIDTH = 1024
_TESCAN_TAG = 50431


def read_resolution(page: Any) -> PixelSize | None:
    """Return the reciprocals of YResolution and XResolution, or None if they are unset."""
    ratios = [page.tags.valueof(name) for name in ("YResolution", "XResolution")]
    if not all(isinstance(ratio, tuple) and min(ratio) > 0 for ratio in ratios):
        return None
    height, width = (float(f"{ratio[1] / ratio[0]:.9g}") for ratio in ratios)
    return height, width


def get_resolution_unit(page: Any) -> str | None:
    """Return the symbol of the ResolutionUnit tag, or None if it names no length."""
    return {RESUNIT.INCH: "in", RESUNIT.CENTIMETER: "cm"}.get(page.resolutionunit)


def convert_pixel_size(size: PixelSize, unit: str | None, target_unit: str | None) -> PixelSize:
    """Express a (height, width) pair in ``target_unit``."""
    # Rounding removes the error of the resolution's rounded reciprocal.
    height, width = (float(f"{convert_length(n, unit, target_unit):.8g}") for n in size)
    return height, width


def read_calibration(raster: Raster, file: tifffile.TiffFile, page: Any) -> None:
    """Set the pixel size, unless the file has only a print resolution."""
    vendor_size = _read_fei_size(file) or _read_zeiss_size(file) or _read_tescan_size(page)
    if vendor_size and min(vendor_size) > 0:
        raster.pixel_size = convert_pixel_size(vendor_size, "m", "nm")
        raster.unit = "nm"
    elif (size := read_resolution(page)) and (unit := get_resolution_unit(page)):
        size = convert_pixel_size(size, unit, MICROMETER)
        if max(size) < MAX_MICROSCOPE_PIXEL_SIZE:
            raster.pixel_size = size
            raster.unit = MICROMETER


def _read_fei_size(file: tifffile.TiffFile) -> PixelSize | None:
    """Return the pixel size, in meters, that an FEI or Thermo Fisher SEM stored."""
    metadata = file.fei_metadata or {}
    for section_name in ("Scan", "EScan", "IScan"):
        section = metadata.get(section_name, {})
        width = section.get("PixelWidth")
        if width and isinstance(width, int | float):
            return section.get("PixelHeight") or width, width
    return None


def _read_zeiss_size(file: tifffile.TiffFile) -> PixelSize | None:
    """Return the pixel size, in meters, that a Zeiss SEM stored."""
    metadata = file.sem_metadata or {}
    for key in ("ap_image_pixel_size", "ap_pixel_size"):
        match metadata.get(key):
            case (_, int() | float() as value, str() as unit) if get_unit_symbol(unit):
                size = convert_length(value, unit, "m")
                store_size = str(metadata.get("dp_image_store", ("", ""))[1])  # "2048 * 1536"
                if key == "ap_pixel_size" and (store_width := re.match(r"[1-9]\d*", store_size)):
                    size *= _ZEISS_REFERENCE_WIDTH / int(store_width[0])
                return size, size
    return None


def _read_tescan_size(page: Any) -> PixelSize | None:
    """Return the pixel size, in meters, that a TESCAN SEM stored."""
    header = page.tags.valueof(_TESCAN_TAG)
    if not isinstance(header, bytes):
        return None
    sizes = dict(re.findall(rb"PixelSize([XY])=([\d.eE+-]+)", header))
    return (float(sizes[b"Y"]), float(sizes[b"X"])) if len(sizes) == 2 else None
