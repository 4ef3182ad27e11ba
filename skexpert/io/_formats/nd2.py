"""Nikon ND2 files, through nd2. Each stage position is a series."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._core.runtime.optional_dependencies import import_optional
from ..._core.units import MICROMETER
from .._raster import Raster, check_claimed_size
from .base import FileFormat, Series
from .frames import (
    format_series_name,
    iter_series_indices,
    lock_shared_file,
    open_frames,
    round_step,
)

#: The axes of one frame, in nd2's order. Any other is a loop of the experiment.
_FRAME_AXES = "CYXS"
#: Each index of any other loop is a series.
_IMAGE_LOOPS = "TZ"
_MILLISECONDS_PER_SECOND = 1000
#: The measured frame interval replaces a nominal one from which it differs by this fraction.
_INTERVAL_TOLERANCE = 0.05


def _import_nd2() -> Any:
    return import_optional("nd2", "ND2")


def _open_file(path: Path) -> Any:
    return _import_nd2().ND2File(path)


def _get_loop_sizes(file: Any) -> dict[str, int]:
    """Return the length of each loop, without the outermost one's incomplete iterations."""
    sizes = {axis: size for axis, size in file.sizes.items() if axis not in _FRAME_AXES}
    frame_count = file.attributes.sequenceCount
    # nd2 returns zeros for the frames that an interrupted experiment never acquired.
    if sizes and frame_count < math.prod(sizes.values()):
        outer_axis, *inner_axes = sizes
        sizes[outer_axis] = frame_count // math.prod(sizes[axis] for axis in inner_axes)
        if not sizes[outer_axis]:
            raise ValueError(f"it has {frame_count} frames of an experiment of {dict(file.sizes)}")
    return sizes


def list_series(path: Path) -> list[Series]:
    """Return each stage position, with its name if it has one."""
    with lock_shared_file(_open_file, path) as file:
        loop_sizes = _get_loop_sizes(file)
        position_loops = [loop for loop in file.experiment if loop.type == "XYPosLoop"]
    sizes = {axis: size for axis, size in loop_sizes.items() if axis not in _IMAGE_LOOPS}
    all_series = []
    for indices in iter_series_indices(sizes):
        name = None
        if list(indices) == ["P"]:
            name = position_loops[0].parameters.points[indices["P"]].name
        name = name or format_series_name("", indices, sizes)
        all_series.append(Series(partial(_read_level, path, indices), name))
    return all_series


def _read_level(path: Path, indices: dict[str, int], level: int) -> Raster:
    with lock_shared_file(_open_file, path) as file:
        loop_sizes = _get_loop_sizes(file)
        outer_sizes = {axis: size for axis, size in loop_sizes.items() if axis not in indices}
        frame_shape = [file.sizes.get(axis, 1) for axis in _FRAME_AXES]
        check_claimed_size(math.prod(frame_shape) * file.dtype.itemsize, path.stat().st_size)
        read_frame = partial(_read_frame, path, loop_sizes, indices)
        data = open_frames(read_frame, [*outer_sizes.values()], frame_shape, file.dtype)
        raster = Raster.from_region_array(data, "".join(outer_sizes) + _FRAME_AXES)
        raster.is_color = "S" in file.sizes and "C" not in file.sizes
        if raster.is_color:
            raster.convert_to_rgb = _convert_bgr_to_rgb
        channels = file.metadata.channels or []
        raster.channel_names = [channel.channel.name for channel in channels]
        x_step, y_step, z_step = map(round_step, file.voxel_size())
        is_calibrated = channels[0].volume.axesCalibrated if channels else (False,) * 3
        if is_calibrated[0] and is_calibrated[1]:
            raster.pixel_size = (y_step, x_step)
            raster.section_step = z_step if is_calibrated[2] else None
            raster.unit = MICROMETER
        if "T" in outer_sizes and (interval := _get_frame_interval(file)):
            raster.frame_interval = round_step(interval / _MILLISECONDS_PER_SECOND)
            raster.time_unit = "s"
    return raster


def _convert_bgr_to_rgb(block: NDArray) -> NDArray:
    return block[..., ::-1]


def _get_frame_interval(file: Any) -> float | None:
    """Return the time between frames in milliseconds, unless phases of the experiment differ."""
    phases = []
    for loop in file.experiment:
        if loop.type == "TimeLoop":
            phases.append(loop.parameters)
        elif loop.type == "NETimeLoop":
            phases += loop.parameters.periods
    if len({phase.periodMs for phase in phases}) != 1:
        return None
    nominal, measured = phases[0].periodMs, phases[0].periodDiff.avg
    if measured > 0 and not math.isclose(measured, nominal, rel_tol=_INTERVAL_TOLERANCE):
        return measured
    return nominal


def _read_frame(
    path: Path, loop_sizes: dict[str, int], indices: dict[str, int], index: tuple[int, ...]
) -> NDArray:
    remaining = iter(index)
    loop_indices = [indices[axis] if axis in indices else next(remaining) for axis in loop_sizes]
    number = np.ravel_multi_index(loop_indices, [*loop_sizes.values()]) if loop_sizes else 0
    with lock_shared_file(_open_file, path) as file:
        # The frame is a view of a memory map that closes with the file.
        return file.read_frame(number).copy()


FORMAT = FileFormat(
    name="ND2", suffixes=(".nd2",), list_series=list_series, import_library=_import_nd2
)
