"""Selecting a file's series and pyramid level, and resolving the axes of its header."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

from ._axes import assign_time_axis, resolve_axes
from ._exceptions import wrap_read_errors
from ._formats.base import Series
from ._formats.registry import detect_format
from ._raster import Raster
from ._samples.errors import LEVEL, SERIES, SampleSelectionError

_MAX_LISTED_SERIES = 6


def find_series(file: Path) -> list[Series]:
    """Return all series of ``file``, thumbnails included."""
    file_format = detect_format(file)
    with wrap_read_errors(file):
        if not (all_series := file_format.find_series(file.absolute())):
            raise ValueError("it holds no image")
    return all_series


def list_image_indices(all_series: Sequence[Series]) -> list[int]:
    """Return the indices of the series that are not thumbnails, or of all if each is one."""
    indices = [index for index, series in enumerate(all_series) if not series.is_thumbnail]
    return indices or list(range(len(all_series)))


def find_series_index(file: Path, all_series: Sequence[Series], key: int | str | None) -> int:
    """Return the index of the series that has the index or name ``key``; if None, the only one."""
    if key is None:
        indices = list_image_indices(all_series)
        if len(indices) == 1:
            return indices[0]
        raise SampleSelectionError(
            t"{file} holds {len(indices)} separate images ({_describe_series(all_series)}): "
            t"select one with {SERIES}."
        )
    if not isinstance(key, str):
        check_index(key, "series")
    indices = [index for index, each in enumerate(all_series) if key in (index, each.name or None)]
    if len(indices) != 1:
        raise SampleSelectionError(
            t"{SERIES} is {repr(key)}, which matches {len(indices)} of the series of {file} "
            t"({_describe_series(all_series)})."
        )
    return indices[0]


def _describe_series(all_series: Sequence[Series]) -> str:
    listed = enumerate(all_series[:_MAX_LISTED_SERIES])
    listing = ", ".join(
        f"{index} {each.name!r}" if each.name else str(index) for index, each in listed
    )
    return listing + (", ..." if len(all_series) > _MAX_LISTED_SERIES else "")


def check_index(index: object, name: str) -> None:
    """Raise ValueError unless ``index``, the parameter ``name``, is a non-negative integer."""
    if isinstance(index, bool) or not isinstance(index, Integral) or int(index) < 0:
        raise ValueError(f"{name} must be a non-negative integer, got {index!r}.")


@dataclass(frozen=True, kw_only=True)
class HeaderReader:
    """Reads a file's metadata. The fields without a comment are as for `read_image`."""

    series: int | str | None = None
    level: int = 0
    axes: str | None = None
    #: 0 for labels.
    n_channels: int | None = None
    #: The axes of a file that names none, if it has as many.
    default_axes: str = ""
    #: Whether an axis that may hold time does: NIfTI's fourth, or the first of labels.
    expects_time: bool = False
    #: A cached `find_series` may replace it.
    find_series: Callable[[Path], list[Series]] = find_series

    def select_series(self, file: Path) -> Series:
        """Return the selected series of ``file``."""
        all_series = self.find_series(file)
        return all_series[find_series_index(file, all_series, self.series)]

    def read_header(self, file: Path) -> Raster:
        """Return the selected series and level of ``file``, with a letter for each axis."""
        check_index(self.level, "level")
        series = self.select_series(file)
        if self.level >= series.level_count:
            raise SampleSelectionError(
                t"{LEVEL} is {self.level}, but {file} has only {series.level_count} resolution "
                t"level(s), counted from 0."
            )
        with wrap_read_errors(file):
            raster = series.read_level(int(self.level))
            if raster.dtype.kind not in "biuf" or len(raster.shape) < 2 or 0 in raster.shape:
                raise ValueError(f"it holds {raster.dtype} of shape {raster.shape}, not an image")
            axes = self.axes
            if raster.as_time_series and (axes or "").upper() in ("", "TZYX", "CZYX"):
                raster = raster.as_time_series if self._selects_time(raster) else raster
                axes = None
            if raster.axes is None and len(self.default_axes) == len(raster.shape):
                raster.axes = self.default_axes
            if self.expects_time and self.n_channels == 0 and axes is None:
                assign_time_axis(raster)
            resolve_axes(raster, file, axes, self.n_channels)
        return raster

    def _selects_time(self, raster: Raster) -> bool:
        """Return whether to read an axis that may hold either time or channels as time."""
        assert raster.as_time_series is not None
        if self.axes:
            return "T" in self.axes.upper()
        has_time_unit = raster.as_time_series.time_unit is not None
        return self.expects_time or (self.n_channels == 0 and has_time_unit)
