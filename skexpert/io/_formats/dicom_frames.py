"""Finding DICOM files, and reading the position and time of their frames with pydicom."""

import os
import re
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from ..._core.runtime.optional_dependencies import import_optional

SUFFIXES = (".dcm", ".dicom", ".ima")
#: The extension of any other kind of file. DICOM files often have none, or end in a number.
_OTHER_SUFFIX = re.compile(r"\.[a-z][a-z0-9]{0,6}")
_MAGIC = b"DICM"
_MAGIC_OFFSET = 128
#: The number of files whose headers decide whether a directory holds a series.
_PROBE_COUNT = 16
#: Direction cosines that agree to this many decimals are one orientation.
_ORIENTATION_DECIMALS = 2
#: The slope and intercept that change no value.
IDENTITY_RESCALE = (1, 0)
#: The uncompressed little-endian transfer syntaxes: with implicit and with explicit types.
_RAW_SYNTAXES = ("1.2.840.10008.1.2", "1.2.840.10008.1.2.1")
_PIXEL_DATA_TAG = 0x7FE00010
_UNDEFINED_LENGTH = 0xFFFFFFFF


@dataclass(frozen=True, kw_only=True)
class Frame:
    """One plane of a DICOM file. Lengths are in millimeters, and times in milliseconds.

    Attributes
    ----------
    path : Path
    index : int
        Among the frames of the file.
    header : pydicom.Dataset
    pixel_span : range, optional
        The bytes of the file that hold all its frames, if they are uncompressed and little-endian.
    stack_key : hashable
        Equal for the frames of one volume or time series.
    position : tuple of float, optional
        Of the first pixel, toward left, posterior and superior.
    orientation : tuple of float, optional
        The directions along a row and along a column.
    pixel_size : (float, float), optional
        Between rows and between columns.
    rescale : (float, float)
        The slope and intercept.
    trigger_time : float, optional
    time_key : tuple
        Orders the frames of one position.
    """

    path: Path
    index: int
    header: Any
    pixel_span: range | None
    stack_key: Hashable
    position: tuple[float, ...] | None
    orientation: tuple[float, ...] | None
    pixel_size: tuple[float, ...] | None
    rescale: tuple[float, float]
    trigger_time: float | None
    time_key: tuple[float, ...]


def import_pydicom() -> Any:
    """Import pydicom, or raise an ImportError that names its extra."""
    return import_optional("pydicom", "DICOM")


def _list_candidates(directory: Path) -> tuple[list[Path], int]:
    """Return the files that may be DICOM images by their names, and the number of other files."""
    with os.scandir(directory) as entries:
        files = [Path(entry) for entry in entries if entry.is_file() and entry.name[0] != "."]
    candidates = [
        file
        for file in files
        if file.suffix.lower() in SUFFIXES or not _OTHER_SUFFIX.fullmatch(file.suffix.lower())
        if file.stem.upper() != "DICOMDIR"
    ]
    return sorted(candidates), len(files) - len(candidates)


def _is_dicom_file(path: Path) -> bool:
    if path.suffix.lower() in SUFFIXES:
        return True
    with path.open("rb") as file:
        return file.read(_MAGIC_OFFSET + len(_MAGIC))[_MAGIC_OFFSET:] == _MAGIC


def list_files(directory: Path) -> list[Path]:
    """Return the DICOM files in ``directory``."""
    return list(filter(_is_dicom_file, _list_candidates(directory)[0]))


def is_series_directory(directory: Path) -> bool:
    """Return whether ``directory`` holds DICOM series, rather than unrelated images.

    It does if most files are DICOM, and either some share a series or they have no extension.
    """
    with suppress(OSError):
        return _probe_directory(directory.absolute(), directory.stat().st_mtime_ns)
    return False


@lru_cache
def _probe_directory(directory: Path, modification_time: int) -> bool:
    candidates, other_count = _list_candidates(directory)
    if len(candidates) <= other_count:
        return False
    files = list(filter(_is_dicom_file, candidates[:: max(len(candidates) // _PROBE_COUNT, 1)]))
    if any(file.suffix.lower() not in SUFFIXES for file in files):
        return True
    try:
        uids = [_read_header(file).get("SeriesInstanceUID") for file in files]
    except Exception:  # Reading the series reports a corrupt file or a missing extra.
        return True
    return len(set(uids)) < len(uids)


def _read_header(file: Path | BinaryIO) -> Any:
    return import_pydicom().dcmread(file, stop_before_pixels=True, force=True)


def _find_pixel_span(file: BinaryIO, header: Any) -> range | None:
    """Return `Frame.pixel_span`, given a ``file`` whose position is the end of its ``header``."""
    if header.file_meta.get("TransferSyntaxUID") not in _RAW_SYNTAXES:
        return None
    iter_elements = import_pydicom().filereader.data_element_generator
    element = next(iter_elements(file, *header.original_encoding, defer_size=0), None)
    if element is None or element.tag != _PIXEL_DATA_TAG or element.length == _UNDEFINED_LENGTH:
        return None
    return range(element.value_tell, element.value_tell + element.length)


def read_frames(path: Path) -> list[Frame]:
    """Return the frames of a file: none for a report, structure set or other non-image object."""
    with path.open("rb") as file:
        header = _read_header(file)
        pixel_span = _find_pixel_span(file, header)
    if "SOPClassUID" not in header and "Rows" not in header:
        raise ValueError(f"{path.name} is truncated, or is not a DICOM file")
    if "Rows" not in header:
        if "Image Storage" in header.SOPClassUID.name:
            raise ValueError(f"{path.name} is truncated")
        return []
    frame_count = int(header.get("NumberOfFrames") or 1)
    return [_read_frame(path, header, pixel_span, i, frame_count) for i in range(frame_count)]


def _read_frame(
    path: Path, header: Any, pixel_span: range | None, index: int, frame_count: int
) -> Frame:
    # An enhanced file has its frames' attributes in functional groups.
    groups = [
        *header.get("PerFrameFunctionalGroupsSequence", [])[index : index + 1],
        *header.get("SharedFunctionalGroupsSequence", []),
    ]
    sources = [
        element.value[0]
        for group in groups
        for element in group
        if element.VR == "SQ" and element.value
    ]

    def get_numbers(*keywords: str) -> tuple[float, ...] | None:
        for keyword in keywords:
            for source in (*sources, header):
                if keyword in source and not (element := source[keyword]).is_empty:
                    return tuple(map(float, element.value if element.VM > 1 else [element.value]))
        return None

    def get_number(*keywords: str, default: Any = 0) -> Any:
        return (get_numbers(*keywords) or [default])[0]

    orientation = get_numbers("ImageOrientationPatient")
    has_position = frame_count == 1 or "PerFrameFunctionalGroupsSequence" in header
    position = get_numbers("ImagePositionPatient") if has_position and orientation else None
    pixel_size = get_numbers("PixelSpacing", "ImagerPixelSpacing")
    trigger_time = get_number("TriggerTime", "NominalCardiacTriggerDelayTime", default=None)
    stack_key = (
        header.get("SeriesInstanceUID"),
        str(header.get("ImageType")),
        (header.Rows, header.Columns, pixel_size),
        orientation and tuple(round(cosine, _ORIENTATION_DECIMALS) for cosine in orientation),
        get_number("EchoNumbers", "EffectiveEchoTime"),
        get_number("ReferencedSegmentNumber"),
        None if position else path,
    )
    return Frame(
        path=path,
        index=index,
        header=header,
        pixel_span=pixel_span,
        stack_key=stack_key,
        position=position,
        orientation=orientation,
        pixel_size=pixel_size if pixel_size and min(pixel_size) > 0 else None,
        rescale=(get_number("RescaleSlope", default=1), get_number("RescaleIntercept")),
        trigger_time=trigger_time,
        time_key=(
            get_number("TemporalPositionIndex", "TemporalPositionIdentifier"),
            trigger_time or 0,
            get_number("AcquisitionNumber"),
            get_number("InstanceNumber"),
            index,
        ),
    )
