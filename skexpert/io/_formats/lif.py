"""Leica LIF files, through liffile. Each image, and each tile of an unmerged scan, is a series."""

from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ..._core.runtime.optional_dependencies import import_optional
from ..._core.units import MICROMETER, convert_length, get_unit_symbol
from .._raster import Raster, check_claimed_size
from .base import FileFormat, Series
from .frames import (
    format_series_name,
    iter_series_indices,
    lock_shared_file,
    open_frames,
    round_step,
)

#: Mosaic tiles, rotations, loops and slices of a scan. liffile's other axes are those of one image.
_SERIES_AXES = ("M", "A", "L", "N", "Q")
#: The DimID attribute of each axis.
_DIMENSION_IDS = {"X": 1, "Y": 2, "Z": 3, "T": 4}
_COLOR_NAMES = ["Red", "Green", "Blue"]


def _import_liffile() -> Any:
    return import_optional("liffile", "LIF")


def _open_file(path: Path) -> Any:
    return _import_liffile().LifFile(path)


def list_series(path: Path) -> list[Series]:
    """Return each image. Those that are FLIM histograms or scans of one line are not samples."""
    all_series = []
    with lock_shared_file(_open_file, path) as file:
        for number, image in enumerate(file.images):
            sizes = {axis: size for axis, size in image.sizes.items() if axis in _SERIES_AXES}
            for indices in iter_series_indices(sizes):
                read_level = partial(_read_level, path, number, indices)
                name = format_series_name(image.path, indices, sizes)
                all_series.append(Series(read_level, name, is_thumbnail=not _is_image(image)))
    return all_series


def _is_image(image: Any) -> bool:
    return not image.is_flim and "X" in image.sizes and bool({"Y", "Z"} & set(image.sizes))


def _read_level(path: Path, number: int, indices: dict[str, int], level: int) -> Raster:
    with lock_shared_file(_open_file, path) as file:
        image = file.images[number]
        if not _is_image(image):
            raise ValueError(f"{image.path!r} is a FLIM histogram or a line scan, not an image")
        check_claimed_size(image.nbytes, path.stat().st_size)
        frame_sizes = image.frames.frame_sizes
        outer_sizes = {
            axis: size for axis, size in image.sizes.items() if axis not in {*frame_sizes, *indices}
        }
        read_frame = partial(_read_frame, path, number, indices, tuple(outer_sizes))
        data = open_frames(
            read_frame, [*outer_sizes.values()], [*frame_sizes.values()], image.dtype
        )
        # The rows of an XZ scan run along Z. Wavelengths are channels.
        row_axis = "Y" if "Y" in image.sizes else "Z"
        letters = {axis: axis for axis in "TZXS"} | {row_axis: "Y"}
        axes = "".join(letters.get(axis, "C") for axis in (*outer_sizes, *frame_sizes))
        raster = Raster.from_region_array(data, axes)
        names = [str(name) for name in image.coords.get("C", image.coords.get("S", []))]
        raster.is_color = "S" in axes and names == _COLOR_NAMES
        raster.channel_names = None if raster.is_color else names
        y_step, x_step = _get_length(image, row_axis), _get_length(image, "X")
        if y_step and x_step:
            raster.pixel_size = (y_step, x_step)
            raster.section_step = _get_length(image, "Z") if "Z" in axes else None
            raster.unit = MICROMETER
        interval, time_unit = _get_step(image, "T")
        if interval and time_unit:
            raster.frame_interval = interval
            raster.time_unit = time_unit
    return raster


def _get_step(image: Any, axis: str) -> tuple[float, str]:
    """Return the step along ``axis``, or 0 if it is unknown, and its unit."""
    coordinates = image.coords.get(axis, ())
    if len(coordinates) < 2:
        return 0, ""
    description = image.xml_element.find(
        f"Data/Image/ImageDescription/Dimensions/*[@DimID='{_DIMENSION_IDS[axis]}']"
    )
    step = abs(coordinates[-1] - coordinates[0]) / (len(coordinates) - 1)
    return round_step(step), description.get("Unit", "")


def _get_length(image: Any, axis: str) -> float | None:
    """Return the step along ``axis`` in micrometers, or None if it is not a known length."""
    step, unit = _get_step(image, axis)
    return convert_length(step, unit, MICROMETER) if step and get_unit_symbol(unit) else None


def _read_frame(
    path: Path, number: int, indices: dict[str, int], axes: tuple[str, ...], index: tuple[int, ...]
) -> NDArray:
    with lock_shared_file(_open_file, path) as file:
        return file.images[number].frame(**indices, **dict(zip(axes, index, strict=True)))


FORMAT = FileFormat(
    name="LIF", suffixes=(".lif",), list_series=list_series, import_library=_import_liffile
)
