"""Reading uncompressed gray DICOM frames at their offsets, without parsing the headers again.

The values are those that SimpleITK decodes, which reads all other files.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .dicom_frames import IDENTITY_RESCALE, Frame

_BITS_PER_BYTE = 8
#: By the number of allocated bits, the numbers of stored bits that are read here.
_STORED_BIT_COUNTS = {8: range(8, 9), 16: range(9, 17)}
#: The attributes from which GDCM may take another rescale slope: RT Dose's, and Philips's.
_OTHER_SLOPE_TAGS = ("DoseGridScaling", (0x2005, 0x140A))


class RawFrame(NamedTuple):
    """The location and encoding of an uncompressed frame. ``offset`` is in bytes."""

    path: Path
    offset: int
    pixel_count: int
    dtype: np.dtype
    unused_bit_count: int
    rescale: tuple[float, float]

    def read_values(self) -> NDArray:
        """Return the flattened values, with the rescale slope and intercept applied."""
        values = np.fromfile(self.path, self.dtype, self.pixel_count, offset=self.offset)
        if len(values) < self.pixel_count:
            raise ValueError(f"the pixels of {self.path.name} are truncated")
        if self.unused_bit_count:  # They may hold an overlay. Clear them, or extend the sign.
            values <<= self.unused_bit_count
            values >>= self.unused_bit_count
        slope, intercept = self.rescale
        return values if self.rescale == IDENTITY_RESCALE else values * slope + intercept


def find_raw_frame(frame: Frame) -> RawFrame | None:
    """Return how ``frame`` is stored, or None if it needs a decoder."""
    header = frame.header
    if frame.pixel_span is None or not (_is_plain_gray(header) and _has_plain_rescale(frame)):
        return None
    kind = "i" if header.PixelRepresentation else "u"
    dtype = np.dtype(f"<{kind}{header.BitsAllocated // _BITS_PER_BYTE}")
    pixel_count = header.Rows * header.Columns
    frame_bytes = pixel_count * dtype.itemsize
    offset = frame.pixel_span.start + frame.index * frame_bytes
    if offset + frame_bytes > frame.pixel_span.stop:
        return None
    unused_bit_count = header.BitsAllocated - header.BitsStored
    return RawFrame(frame.path, offset, pixel_count, dtype, unused_bit_count, frame.rescale)


def _is_plain_gray(header: Any) -> bool:
    """Return whether each pixel is an integer in the low bits of one or two bytes."""
    return (
        header.get("PhotometricInterpretation") == "MONOCHROME2"
        and header.get("SamplesPerPixel") == 1
        and header.get("PixelRepresentation") in (0, 1)
        and header.get("BitsStored") in _STORED_BIT_COUNTS.get(header.get("BitsAllocated"), ())
        and header.get("HighBit") == header.BitsStored - 1
    )


def _has_plain_rescale(frame: Frame) -> bool:
    """Return whether the header's top level states the only rescale slope and intercept, if any."""
    header = frame.header
    if any(tag in header for tag in _OTHER_SLOPE_TAGS) or frame.rescale[0] == 0:
        return False
    stated = (header.get("RescaleSlope"), header.get("RescaleIntercept"))
    return frame.rescale in (IDENTITY_RESCALE, stated)
