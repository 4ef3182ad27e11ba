"""OME-TIFF metadata, which may be in the file itself, in a master file or in a companion file."""

from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from ..._core.image import Image
from ..._core.units import (
    MICROMETER,
    convert_length,
    convert_to_seconds,
    get_time_symbol,
    get_unit_symbol,
)
from .._raster import Raster
from .attributes import decode_affine, encode_affine, parse_unit, set_frame_interval
from .base import TimePoints

#: OME's name for a length in arbitrary units.
_ARBITRARY_UNIT = "reference frame"


def resolve_metadata(path: Path, xml: str) -> tuple[str | None, set[Path]]:
    """Return the OME-XML that describes the image in ``path``, and the other file that holds it.

    The XML is None if it is the file's own ``xml``. A file may instead refer to another for its
    metadata (BinaryOnly), or describe the images of other files too, such as a plate's wells.
    """
    root = ElementTree.fromstring(xml)
    own_uuid = root.get("UUID")
    metadata_files = set()
    if (reference := root.find("{*}BinaryOnly")) is not None:
        metadata_path = path.parent / reference.get("MetadataFile", "")
        root = _read_referenced_metadata(metadata_path, reference.get("UUID"))
        metadata_files.add(metadata_path.resolve())
        # tifffile takes the root's UUID for that of the open file.
        root.attrib.pop("UUID", None)
        if own_uuid:
            root.set("UUID", own_uuid)
    images = root.findall("{*}Image")
    other_images = [image for image in images if not _refers_to_file(image, path.name, own_uuid)]
    if 0 < len(other_images) < len(images):
        for image in other_images:
            root.remove(image)
    elif not metadata_files:
        return None, set()
    return ElementTree.tostring(root, "unicode"), metadata_files


def _read_referenced_metadata(path: Path, expected_uuid: str | None) -> ElementTree.Element:
    """Parse the OME-XML of a companion file, or of a master TIFF."""
    if not path.is_file():
        raise ValueError(
            f"it is one part of a multi-file OME-TIFF whose metadata file, {path}, is missing: "
            "copy all of its files"
        )
    if path.suffix.lower() in (".ome", ".xml"):
        root = ElementTree.parse(path).getroot()
    else:
        with tifffile.TiffFile(path) as file:
            root = ElementTree.fromstring(file.ome_metadata or "")
        # Planes without a UUID are in the master file.
        for planes in root.findall(".//{*}TiffData"):
            if planes.find("{*}UUID") is None:
                element = ElementTree.SubElement(planes, "UUID", FileName=path.name)
                element.text = root.get("UUID", path.name)
    actual_uuid = root.get("UUID")
    if expected_uuid and actual_uuid and expected_uuid.lower() != actual_uuid.lower():
        raise ValueError(f"its metadata file, {path}, belongs to another image by its UUID")
    return root


def _refers_to_file(image: ElementTree.Element, file_name: str, uuid: str | None) -> bool:
    """Return whether an Image element has planes in a file. Those without a UUID always are."""
    references = [planes.find("{*}UUID") for planes in image.iterfind(".//{*}TiffData")]
    return any(
        reference is None
        or reference.get("FileName") == file_name
        or (reference.text or "").strip() == uuid
        for reference in references
    )


def read_metadata(raster: Raster, file: tifffile.TiffFile, series_index: int) -> None:
    """Set the calibration and channel names of one of the series of ``file``."""
    root = ElementTree.fromstring(file.ome_metadata or "")
    if (image := _find_image(root, file.series, series_index)) is None:
        return
    key, _, record = image.findtext("{*}Description", "").partition("=")
    decode_affine(raster, {key: record})
    pixels = image.find("{*}Pixels")
    if pixels is None:
        return
    raster.channel_names = [channel.get("Name", "") for channel in pixels.iterfind("{*}Channel")]
    # tifffile declares the first of three axes as channels, unless it is given the axes.
    is_from_tifffile = root.get("Creator", "").startswith("tifffile")
    raster.axes_ambiguous = is_from_tifffile and not any(raster.channel_names)
    unit = pixels.get("PhysicalSizeXUnit", MICROMETER)

    def get_step(axis: str) -> float | None:
        step = float(pixels.get(f"PhysicalSize{axis}", 0))
        axis_unit = pixels.get(f"PhysicalSize{axis}Unit", MICROMETER)
        return convert_length(step, axis_unit, unit) if step > 0 else None

    if (height := get_step("Y")) and (width := get_step("X")):
        raster.pixel_size = (height, width)
        raster.unit = parse_unit(unit)
        raster.section_step = get_step("Z")
    if "TimeIncrement" in pixels.attrib:
        time_unit = pixels.get("TimeIncrementUnit", "s")
        set_frame_interval(raster, float(pixels.attrib["TimeIncrement"]), time_unit)
    if raster.frame_interval is None:
        set_frame_interval(raster, _measure_frame_interval(pixels), "s")


def _find_image(
    root: ElementTree.Element, all_series: Any, index: int
) -> ElementTree.Element | None:
    """Return the Image element of a series. tifffile omits the images that have no planes."""
    images = root.findall("{*}Image")
    if len(images) == len(all_series):
        return images[index]
    name = all_series[index].name
    named_images = [image for image in images if image.get("Name", "") == name]
    if len(named_images) == 1:
        return named_images[0]
    stored_images = [image for image in images if image.find(".//{*}TiffData") is not None]
    return stored_images[index] if index < len(stored_images) else None


def _measure_frame_interval(pixels: ElementTree.Element) -> float | None:
    """Return the median seconds between the time stamps of the time points' first planes."""
    seconds_by_time: dict[int, float] = {}
    for plane in pixels.iterfind("{*}Plane[@DeltaT]"):
        seconds = convert_to_seconds(float(plane.attrib["DeltaT"]), plane.get("DeltaTUnit", "s"))
        time = int(plane.get("TheT", 0))
        if seconds is not None:
            seconds_by_time[time] = min(seconds, seconds_by_time.get(time, seconds))
    if len(seconds_by_time) < 2:
        return None
    steps = np.diff(sorted(seconds_by_time.items()), axis=0)
    return float(f"{np.median(steps[:, 1] / steps[:, 0]):.9g}")


def make_write_options(image: Image, axes: str, time_points: TimePoints | None) -> dict[str, Any]:
    """Return the arguments of `tifffile.imwrite` for an OME-TIFF with the stored ``axes``."""
    metadata: dict[str, Any] = {"axes": axes, "Creator": "skexpert"}
    for key, record in encode_affine(image).items():
        metadata["Description"] = f"{key}={record}"
    if image.channel_names:
        metadata["Channel"] = {"Name": list(image.channel_names)}
    for axis, step in zip("XYZ", reversed(image.spacing or ()), strict=False):
        metadata[f"PhysicalSize{axis}"] = step
        metadata[f"PhysicalSize{axis}Unit"] = get_unit_symbol(image.unit) or _ARBITRARY_UNIT
    if time_points and time_points.interval and (symbol := get_time_symbol(time_points.unit)):
        metadata["TimeIncrement"] = time_points.interval
        metadata["TimeIncrementUnit"] = symbol
    return {"ome": True, "metadata": metadata}
