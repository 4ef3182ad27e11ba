"""Detecting truncated TIFF files, of which tifffile returns whatever it can parse."""

import math
import struct
from typing import Any

import numpy as np
import tifffile

from .._raster import check_claimed_size

#: Codes from this one on are private. An unreadable private tag does not affect the pixels.
_FIRST_PRIVATE_TAG = 32768
#: The private tags that hold calibration or channel names: Zeiss, FEI, TESCAN and ImageJ.
_METADATA_TAGS = (34118, 34680, 34682, 50431, 50839)


def check_page_chain(file: tifffile.TiffFile) -> None:
    """Reject a file whose linked list of pages breaks off instead of ending in a null offset."""
    if file.is_scanimage:  # tifffile extrapolates the pages of these files, which lack the list.
        return
    file.filehandle.seek(file.pages.next_page_offset or 0)
    if file.filehandle.read(file.tiff.offsetsize) != bytes(file.tiff.offsetsize):
        raise ValueError(f"it is truncated or corrupt after {len(file.pages)} page(s)")


def check_tag_values(page: Any) -> None:
    """Reject a page that has lost the value of a tag, such as its description."""
    layout = page.parent.tiff
    handle = page.parent.filehandle
    handle.seek(page.offset)
    (tag_count,) = struct.unpack(layout.tagnoformat, handle.read(layout.tagnosize))
    entries = handle.read(tag_count * layout.tagsize)
    for offset in range(0, len(entries), layout.tagsize):
        code, data_type, count, value = struct.unpack_from(layout.tagheaderformat, entries, offset)
        is_required = code < _FIRST_PRIVATE_TAG or code in _METADATA_TAGS
        if not is_required or code in page.tags or data_type not in tifffile.TIFF.DATA_FORMATS:
            continue
        value_size = count * struct.calcsize(tifffile.TIFF.DATA_FORMATS[data_type])
        if struct.unpack(layout.offsetformat, value)[0] + value_size > handle.size:
            raise ValueError(f"it is truncated: the value of its tag {code} is missing")


def check_series_data(series: Any) -> None:
    """Reject a series that lacks a page, or whose pixel data extends past the end of its file."""
    file_size = series.keyframe.parent.filehandle.size
    if not series.is_multifile:
        check_claimed_size(series.nbytes, file_size)
    if series.dataoffset is not None:
        is_complete = series.dataoffset + series.nbytes <= file_size
    else:
        is_complete = all(page is not None and _has_all_segments(page) for page in series)
    if not is_complete:
        cause = "sections or files" if series.kind == "ome" else "sections"
        raise ValueError(f"it is truncated, or some of its {cause} are missing")


def _has_all_segments(page: Any) -> bool:
    if not len(page.dataoffsets) == len(page.databytecounts) == math.prod(page.chunked):
        return False
    return np.add(page.dataoffsets, page.databytecounts).max() <= page.parent.filehandle.size
