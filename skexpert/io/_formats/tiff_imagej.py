"""ImageJ's TIFF metadata: spatial calibration, value calibration and channel labels."""

import math
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from ..._core.geometry import get_grid_origin
from ..._core.image import Image
from ..._core.units import MICROMETER, convert_length, get_time_symbol, get_unit_symbol
from .._raster import Raster
from . import tiff_resolution
from .attributes import decode_affine, encode_affine, parse_unit, set_frame_interval
from .base import TimePoints
from .tiff_imagej_functions import compute_calibration_table
from .tiff_resolution import MAX_MICROSCOPE_PIXEL_SIZE, PixelSize, convert_pixel_size

type Metadata = Mapping[str, Any]

#: The Software tag of the files that are written here.
SOFTWARE = "skexpert"
#: ImageJ holds signed 16-bit pixels as unsigned ones, shifted by this value.
_SIGNED_OFFSET = 32768
_MAX_COEFFICIENT_COUNT = 5
_ATOM_DIAMETER_NM = 0.1
#: The steps whose reciprocals a TIFF's 32-bit rationals represent accurately.
_MIN_STEP = 1e-6
_MAX_STEP = 1e6


def read_metadata(raster: Raster, file: tifffile.TiffFile, page: Any) -> None:
    """Apply the ImageJ or SCIFIO description of ``file`` to ``raster``."""
    metadata = file.imagej_metadata or {}
    if "scales" in metadata and "axes" in metadata:
        _read_scifio_calibration(raster, metadata)
    else:
        _read_spatial_calibration(raster, metadata, file, page)
    if raster.frame_interval is None:
        set_frame_interval(raster, metadata.get("finterval"), _get_unit(metadata, "tunit") or "s")
    _read_value_calibration(raster, metadata, page)
    _read_channel_names(raster, metadata, page)
    decode_affine(raster, metadata)
    if page.software == "tifffile.py" and raster.axes == "CYX" and "Labels" not in metadata:
        # tifffile's default mode was grayscale until version 2026.11.26, and is now composite.
        raster.axes_inferred = metadata.get("mode") == "grayscale"
        raster.axes_ambiguous = metadata.get("mode") == "composite"


def _read_scifio_calibration(raster: Raster, metadata: Metadata) -> None:
    """Read SCIFIO's step and unit per axis. Its resolution tags assume micrometers."""
    names = str(metadata["axes"]).split(",")
    steps = dict(zip(names, map(float, str(metadata["scales"]).split(",")), strict=False))
    unit_names = str(metadata.get("units", "")).split(",")
    units = dict(zip(names, map(parse_unit, unit_names), strict=False))
    if units.get("Time"):
        set_frame_interval(raster, steps.get("Time"), units["Time"])
    unit = units.get("X")
    if unit is None and all(steps.get(name, 1) == 1 for name in "ZYX"):
        return
    raster.unit = unit
    raster.pixel_size = (convert_length(steps["Y"], units.get("Y") or unit, unit), steps["X"])
    if "Z" in steps and (units.get("Z") or not unit):
        raster.section_step = convert_length(steps["Z"], units.get("Z"), unit)


def _read_spatial_calibration(
    raster: Raster, metadata: Metadata, file: tifffile.TiffFile, page: Any
) -> None:
    """Set the spacing, unit and origin. Without ``spacing``, the section step is unknown."""
    size = tiff_resolution.read_resolution(page)
    tag_unit = tiff_resolution.get_resolution_unit(page)
    unit = _get_unit(metadata, "unit")
    section_step = metadata.get("spacing")
    if unit is None and tag_unit:
        # Bio-Formats writes no ImageJ version and no unit, and gives pixels per centimeter.
        if metadata.get("ImageJ") == "" and tag_unit == "cm" and size and size != (1, 1):
            raster.pixel_size = convert_pixel_size(size, tag_unit, MICROMETER)
            raster.unit = MICROMETER
        elif "SCIFIO" not in metadata:
            tiff_resolution.read_calibration(raster, file, page)
        return
    if size is None or (unit is None and size == (1, 1) and section_step is None):
        return
    if unit == "inch" and section_step is None and not _is_microscopic(size, unit):
        # ImageJ adopts the dots per inch of any file that it opens.
        raster.calibration_warnings.append(
            f"has {1 / size[1]:.4g} pixels per inch, which is interpreted as a print resolution "
            "and ignored. If it is the true calibration, give the spacing."
        )
        return
    raster.unit = unit
    if _is_resolution_in_tag_unit(size, tag_unit, unit):
        raster.pixel_size = convert_pixel_size(size, tag_unit, unit)
    else:
        y_unit = _get_unit(metadata, "yunit") or unit
        raster.pixel_size = (convert_length(size[0], y_unit, unit), size[1])
    if section_step:
        z_unit = _get_unit(metadata, "zunit") or unit
        raster.section_step = convert_length(abs(float(section_step)), z_unit, unit)
    # ImageJ stores the index of the pixel at which the coordinates are zero.
    steps = zip("zyx", (raster.section_step or 0, *raster.pixel_size), strict=True)
    raster.origin = [-float(metadata.get(f"{axis}origin", 0)) * step for axis, step in steps]


def _get_unit(metadata: Metadata, key: str) -> str | None:
    """Return a unit, decoding the escapes that programs apply before tifffile applies its own."""
    text = str(metadata.get(key, ""))
    return parse_unit(re.sub(r"\\u([0-9A-Fa-f]{4})", lambda match: chr(int(match[1], 16)), text))


def _is_microscopic(size: PixelSize, unit: str) -> bool:
    return convert_length(max(size), unit, MICROMETER) < MAX_MICROSCOPE_PIXEL_SIZE


def _is_resolution_in_tag_unit(size: PixelSize, tag_unit: str | None, unit: str | None) -> bool:
    """Return whether the resolution refers to ResolutionUnit rather than to the described ``unit``.

    ImageJ assumes so for centimeters and "um" only. Otherwise centimeters apply if they give a
    microscope's pixel size. Inches are the tag's default, so they apply only if ``unit`` would
    also give a pixel that is smaller than an atom.
    """
    if tag_unit is None or get_unit_symbol(unit) in (None, tag_unit):
        return False
    if tag_unit == "cm":
        return unit == "um" or _is_microscopic(size, tag_unit)
    is_subatomic = convert_length(max(size), unit, "nm") < _ATOM_DIAMETER_NM
    return is_subatomic and _is_microscopic(size, tag_unit)


def _read_value_calibration(raster: Raster, metadata: Metadata, page: Any) -> None:
    """Apply the calibration function, which ImageJ defines for 8-bit and 16-bit gray pixels."""
    if "cf" not in metadata or raster.dtype.char not in "BHh" or page.samplesperpixel > 1:
        return
    keys = [f"c{index}" for index in range(_MAX_COEFFICIENT_COUNT)]
    coefficients = [float(metadata[key]) for key in keys if key in metadata]
    if metadata["cf"] == 0 and coefficients == [-_SIGNED_OFFSET, 1] and raster.dtype.itemsize == 2:
        if raster.dtype.kind == "u":
            raster.decode_values = _convert_to_signed
        return
    table = compute_calibration_table(
        metadata["cf"],
        coefficients,
        level_count=256**raster.dtype.itemsize,
        has_inverted_lut=page.photometric == tifffile.PHOTOMETRIC.MINISWHITE,
    )
    if table is None:
        return
    if metadata.get("zeroclip"):
        table = table.clip(min=0)
    if raster.dtype.kind == "i":  # Negative values index the table from its end.
        table = np.roll(table, _SIGNED_OFFSET)
    raster.calibrate_intensities = partial(np.take, table)


def _convert_to_signed(block: NDArray) -> NDArray:
    return (block - np.uint16(_SIGNED_OFFSET)).astype(np.int16)


def _read_channel_names(raster: Raster, metadata: Metadata, page: Any) -> None:
    """Use the plane labels as channel names, if all planes of a channel have the same label."""
    labels = metadata.get("Labels")
    if labels is None:
        return
    # ImageJ displays only the first line of a label.
    titles = [
        label.partition("\n")[0] for label in ([labels] if isinstance(labels, str) else labels)
    ]
    axes = str(raster.axes)
    if "C" not in axes:
        # In other programs' files, the label of a single channel describes the plane.
        if page.software == SOFTWARE:
            raster.channel_names = titles[:1]
        return
    plane_grid_shape = raster.shape[: axes.index("Y")]
    n_channels = raster.shape[axes.index("C")]
    if len(titles) == n_channels:
        raster.channel_names = titles
    elif len(titles) == math.prod(plane_grid_shape):
        grid = np.moveaxis(np.reshape(titles, plane_grid_shape), axes.index("C"), -1)
        rows = grid.reshape(-1, n_channels)
        if (rows == rows[0]).all():
            raster.channel_names = rows[0].tolist()


def can_store(image: Image) -> bool:
    """Return whether ImageJ's format preserves the dtype and calibration of ``image``."""
    has_representable_steps = all(_MIN_STEP < step < _MAX_STEP for step in image.spacing or ())
    # A calibration in inches would be read back as a print resolution.
    return image.dtype.char in "BHhf" and image.unit != "inch" and has_representable_steps


def make_write_options(image: Image, axes: str, time_points: TimePoints | None) -> dict[str, Any]:
    """Return the arguments of `tifffile.imwrite` for an ImageJ file with the stored ``axes``."""
    metadata: dict[str, Any] = {"axes": axes}
    options = {"imagej": True, "software": SOFTWARE, "metadata": metadata}
    if "C" in axes:
        metadata["mode"] = "composite"
    if image.channel_names:
        time_count = time_points.data.shape[0] if time_points else 1
        plane_count = time_count * math.prod(image.spatial_shape[:-2])
        metadata["Labels"] = list(image.channel_names) * plane_count
    if time_points and time_points.interval and time_points.unit:
        metadata["finterval"] = time_points.interval
        if get_time_symbol(time_points.unit) != "s":  # Seconds are the default.
            metadata["tunit"] = time_points.unit
    if spacing := image.spacing:
        options["resolution"] = (1 / spacing[-1], 1 / spacing[-2])
        metadata["unit"] = image.unit or "pixel"  # tifffile escapes non-ASCII characters.
        if len(spacing) == 3:
            metadata["spacing"] = spacing[0]
        if (origin := get_grid_origin(image)) is not None:
            for axis, offset in zip("xyz", (origin / spacing)[::-1].tolist(), strict=False):
                metadata[f"{axis}origin"] = 0 - offset  # Negation would give a negative zero.
    metadata |= encode_affine(image)
    return options
