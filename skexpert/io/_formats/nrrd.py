"""NRRD files (and NHDR headers with a separate data file), through pynrrd."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._core.runtime.optional_dependencies import import_optional
from ..._core.units import get_unit_symbol
from .._raster import Raster, check_claimed_size, check_file_size
from .._region_arrays import open_raw_array
from .anatomical import LPS_TO_RAS, set_anatomical_geometry
from .base import FileFormat
from .frames import open_deferred, round_step

#: Per anatomical space, the signs that convert its coordinates to NIfTI's.
_SIGNS_BY_SPACE = {
    "right-anterior-superior": (1, 1, 1),
    "ras": (1, 1, 1),
    "left-anterior-superior": (-1, 1, 1),
    "las": (-1, 1, 1),
    "left-posterior-superior": LPS_TO_RAS,
    "lps": LPS_TO_RAS,
}
_SPATIAL_KINDS = ("domain", "space", "none", "???")
_COLOR_KINDS = ("rgb-color", "rgba-color")
#: 3D Slicer labels the axis of a sequence with one of these.
_TIME_LABELS = ("time", "frame", "t")


def _import_nrrd() -> Any:
    return import_optional("nrrd", "NRRD")


def _read_header(path: Path) -> tuple[dict[str, Any], Path, int]:
    """Return the header, the file that holds the pixels, and the offset at which they start."""
    with path.open("rb") as file:
        header = _import_nrrd().read_header(file)
        if data_file := header.get("data file", header.get("datafile")):
            return header, path.parent / data_file, 0
        return header, path, file.tell()


def read_raster(path: Path) -> Raster:
    """Read the header. The axes are in reverse order, so that the fastest is last."""
    header, data_file, offset = _read_header(path)
    shape = tuple(map(int, header["sizes"][::-1]))
    # pynrrd has no public function for the dtype, short of reading the pixels.
    dtype = _import_nrrd().reader._determine_datatype(header)
    byte_count = math.prod(shape) * dtype.itemsize
    check_claimed_size(byte_count, data_file.stat().st_size)
    load = partial(_load_pixels, path)
    data = open_deferred(load, shape, dtype)
    has_skips = any(header.get(key) for key in ("byte skip", "byteskip", "line skip", "lineskip"))
    if header["encoding"] == "raw" and not has_skips:
        check_file_size(data_file, offset + byte_count)
        data = open_raw_array(data_file, offset, shape, dtype)
    kinds = [kind.lower() for kind in _get_axis_field(header, "kinds", "domain")]
    axes = _name_axes(header, kinds)
    raster = Raster(shape, dtype, axes, load, lambda: data)
    raster.is_color = any(kind in _COLOR_KINDS for kind in kinds)
    raster.has_alpha = "rgba-color" in kinds
    if axes is not None:
        _read_calibration(raster, header, axes)
    return raster


def _get_axis_field(header: dict[str, Any], name: str, default: Any) -> list[Any]:
    """Return the value of a field for each axis, slowest first."""
    return list(header.get(name, [default] * header["dimension"]))[::-1]


def _name_axes(header: dict[str, Any], kinds: list[str]) -> str | None:
    """Return a letter for each axis, or None if the header does not tell which are spatial."""
    labels = _get_axis_field(header, "labels", "")
    directions = _get_axis_field(header, "space directions", 0)
    letters = []
    for kind, label, direction in zip(kinds, labels, directions, strict=True):
        if kind == "time" or label.lower() in _TIME_LABELS:
            letters.append("T")
        elif kind in _COLOR_KINDS:
            letters.append("S")
        elif kind not in _SPATIAL_KINDS or direction is None or np.isnan(direction).any():
            letters.append("C")
        else:
            letters.append("")
    spatial_count = letters.count("")
    is_described = "kinds" in header or "space directions" in header
    if not is_described and spatial_count != 2 and not {"spacings", "labels"} & set(header):
        return None
    if not 2 <= spatial_count <= 4 - letters.count("T"):
        raise ValueError(f"it has {spatial_count} spatial axes; expected 2 or 3")
    # ITK writes a time series as four spatial axes.
    spatial_letters = iter("TZYX"[-spatial_count:])
    return "".join(letter or next(spatial_letters) for letter in letters)


def _read_calibration(raster: Raster, header: dict[str, Any], axes: str) -> None:
    """Set the spacing and frame interval and, in an anatomical space, the affine."""
    steps = np.abs(_get_axis_field(header, "spacings", np.nan))
    units = _get_axis_field(header, "units", "")
    unit = next(iter(header.get("space units", [])), "") or units[axes.index("X")]
    unit = get_unit_symbol(unit) or unit or None
    directions = _get_axis_field(header, "space directions", None)
    for index, direction in enumerate(directions):
        if direction is not None and not np.isnan(direction).any():
            steps[index] = np.linalg.norm(direction)
    step_by_letter = {
        letter: round_step(step) for letter, step in zip(axes, steps, strict=True) if step > 0
    }
    if "T" in step_by_letter and (step_by_letter["T"] != 1 or units[axes.index("T")]):
        raster.frame_interval = step_by_letter["T"]
        raster.time_unit = units[axes.index("T")] or None
    space = header.get("space", "").lower().removesuffix("-time")
    # ITK names no space in a time series, whose coordinates are nevertheless its own.
    signs = LPS_TO_RAS if header.get("space dimension") == 4 else _SIGNS_BY_SPACE.get(space)
    if signs and "Z" in axes and "space directions" in header:
        vectors = [directions[axes.index(letter)][:3] for letter in "ZYX"]
        origin = np.nan_to_num(header.get("space origin", np.zeros(3))[:3])
        set_anatomical_geometry(raster, vectors, origin, signs, unit or "mm")
    elif {"Y", "X"} <= set(step_by_letter):
        z_step, y_step, x_step = (step_by_letter.get(letter) for letter in "ZYX")
        if unit or {z_step or 1, y_step, x_step} != {1}:
            raster.pixel_size = (step_by_letter["Y"], step_by_letter["X"])
            raster.section_step = z_step
            raster.unit = unit


def _load_pixels(path: Path) -> NDArray:
    return np.require(_import_nrrd().read(str(path), index_order="C")[0], requirements="W")


def find_member_files(path: Path) -> set[Path]:
    """Return the header and its data file, if that is a separate one."""
    data_file = _read_header(path)[1]
    return set() if data_file == path else {path.resolve(), data_file.resolve()}


FORMAT = FileFormat(
    name="NRRD",
    suffixes=(".nrrd", ".nhdr"),
    read_raster=read_raster,
    find_member_files=find_member_files,
    import_library=_import_nrrd,
)
