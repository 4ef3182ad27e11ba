"""The format-independent description of one file's pixels and metadata."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .._core.lazy.regions import Region
from ._nifti_geometry import NiftiGeometry
from ._region_arrays import RegionArray

type PixelFunction = Callable[[NDArray], NDArray]

#: A header may claim this many bytes, whatever the size of its file.
_PLAUSIBLE_BYTES = 2**30
#: The same limit for formats that omit empty chunks.
PLAUSIBLE_SPARSE_BYTES = 2**38
_MAX_COMPRESSION_RATIO = 40_000
_MAX_SPARSE_COMPRESSION_RATIO = 10**6


class CalibrationWarning(UserWarning):
    """A file's calibration is incomplete."""


@dataclass
class Raster:
    """One file's metadata, and two functions that return its pixels as they are stored.

    Attributes
    ----------
    shape : tuple of int
    dtype : dtype
    axes : str or None
        One letter per axis: Y and X, C or S for channels, T for time, and any other for sections.
    load_pixels : callable
        Returns the pixels as an array in memory.
    open_pixels : callable
        Returns the pixels as a `RegionArray`.
    is_chunked : bool
        Whether the file stores chunks whose shape was chosen for random access.
    pixel_size : (float, float), optional
        Along Y and X, in ``unit``.
    section_step : float, optional
        In ``unit``.
    axis_steps : sequence of float, optional
        An alternative to the previous two: one step per axis or per spatial axis, in stored order.
    unit : str, optional
    frame_interval : float, optional
        The time between consecutive time points, in ``time_unit``.
    time_unit : str, optional
        Such as "s", "ms", "min" or "second".
    origin : (float, float, float), optional
        The first pixel's coordinates along the sections, Y and X, in ``unit``.
    affine : ndarray of shape (4, 4), optional
        From (section, Y, X) indices to world coordinates.
    is_anatomical : bool
        Whether the directions of ``affine`` are anatomical, so that the image is reoriented.
    nifti_geometry : NiftiGeometry, optional
        The header fields from which ``affine`` was derived.
    exif_orientation : int
        The EXIF or TIFF orientation tag, from 1 to 8.
    channel_names : sequence of str, optional
        As the file states them, including placeholders.
    is_color : bool
        Whether the channels are gray or the components of one color, followed by any alpha.
    has_alpha : bool
        Whether the last channel is declared as opacity.
    palette : ndarray of shape (n_colors, 3) or (n_colors, 4), optional
        The RGB or RGBA colors that the pixels index.
    decode_values : callable, optional
        Converts stored values, with channels last, to the values that they represent.
    convert_to_rgb : callable, optional
        Converts another color model to RGB. It applies only while ``is_color`` is true.
    calibrate_intensities : callable, optional
        Converts stored values to physical quantities. It does not apply to labels.
    axes_inferred : bool
        Whether the writing program inferred the channel axis from an array's shape.
    axes_ambiguous : bool
        Whether it may have. The axis then holds channels, unless one channel is expected.
    as_time_series : Raster, optional
        The same pixels with a T axis in place of the channels, if the format uses one axis for
        both. Its ``axes_ambiguous`` is false only if the file shows that the axis is time.
    quantization_step : float
        The largest error that storage as scaled integers may have introduced.
    is_lossy : bool
        Whether compression has changed the values.
    member_files : set of Path
        The files that hold the image, if there are several.
    calibration_warnings : list of str
        Predicates of sentences whose subject is the file.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    axes: str | None
    load_pixels: Callable[[], NDArray]
    open_pixels: Callable[[], RegionArray]
    _: KW_ONLY
    is_chunked: bool = False
    pixel_size: tuple[float, float] | None = None
    section_step: float | None = None
    axis_steps: Sequence[float] | None = None
    unit: str | None = None
    frame_interval: float | None = None
    time_unit: str | None = None
    origin: Sequence[float] | None = None
    affine: NDArray | None = None
    is_anatomical: bool = False
    nifti_geometry: NiftiGeometry | None = None
    exif_orientation: int = 1
    channel_names: Sequence[str] | None = None
    is_color: bool = False
    has_alpha: bool = False
    palette: NDArray | None = None
    decode_values: PixelFunction | None = None
    convert_to_rgb: PixelFunction | None = None
    calibrate_intensities: PixelFunction | None = None
    axes_inferred: bool = False
    axes_ambiguous: bool = False
    as_time_series: Raster | None = None
    quantization_step: float = 0
    is_lossy: bool = False
    member_files: set[Path] = field(default_factory=set)
    calibration_warnings: list[str] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        """The size of the stored pixels once decompressed."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def time_count(self) -> int:
        """The number of time points: 1 without a time axis."""
        return self.shape[self.axes.index("T")] if self.axes and "T" in self.axes else 1

    @property
    def section_count(self) -> int:
        """The number of sections at each time point."""
        axes = zip(self.shape, self.axes or "", strict=False)
        return math.prod(length for length, letter in axes if letter not in "TCSYX")

    @classmethod
    def from_region_array(cls, data: RegionArray, axes: str | None, **fields: Any) -> Self:
        """Describe pixels that support random access."""
        return cls(data.shape, data.dtype, axes, data.__array__, lambda: data, **fields)

    @classmethod
    def from_decoded_plane(
        cls, pixels: NDArray, decode: Callable[[], NDArray], **fields: Any
    ) -> Self:
        """Describe a 2-D image, with any channels last, that can only be decoded as a whole.

        ``decode`` returns ``pixels`` again, so that a lazy array need not hold them.
        """
        data = RegionArray(
            partial(_decode_region, decode), pixels.shape, pixels.dtype, pixels.shape
        )
        if pixels.ndim == 3:
            fields |= {"is_color": True, "has_alpha": pixels.shape[-1] in (2, 4)}
        axes = "YXS"[: pixels.ndim]
        return cls(pixels.shape, pixels.dtype, axes, lambda: pixels, lambda: data, **fields)


def _decode_region(decode: Callable[[], NDArray], region: Region) -> NDArray:
    return np.ascontiguousarray(decode()[region])


def check_claimed_size(byte_count: int, file_size: int, is_sparse: bool = False) -> None:
    """Reject a header that claims more bytes than any compression could fit in ``file_size``.

    A format that ``is_sparse`` omits empty chunks, as in a large volume with a few scribbles.
    """
    if is_sparse:
        limit = max(PLAUSIBLE_SPARSE_BYTES, _MAX_SPARSE_COMPRESSION_RATIO * file_size)
    else:
        limit = max(_PLAUSIBLE_BYTES, _MAX_COMPRESSION_RATIO * file_size)
    if byte_count > limit:
        raise ValueError(f"its header claims {byte_count:,} bytes, but it has {file_size:,}")


def check_file_size(path: Path, expected_size: int) -> None:
    """Reject an uncompressed file that is shorter than ``expected_size`` bytes."""
    if (size := path.stat().st_size) < expected_size:
        raise ValueError(
            f"it is truncated: its header claims {expected_size:,} bytes, but it has {size:,}"
        )
