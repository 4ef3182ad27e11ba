"""Resolving which of a file's axes hold time, sections and channels, and putting them in order."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .._core.typing import Array
from ._raster import Raster
from ._region_arrays import concatenate_arrays, permute_axes, select_channels, select_index

#: Per EXIF orientation: whether Y and X are swapped, and which of them are then flipped.
_EXIF_TRANSFORMS = {
    2: (False, "X"),
    3: (False, "YX"),
    4: (False, "Y"),
    5: (True, ""),
    6: (True, "X"),
    7: (True, "YX"),
    8: (True, "Y"),
}
#: An unnamed last axis of at most this length may hold channels or color components.
_MAX_COLOR_COMPONENTS = 4


def resolve_axes(raster: Raster, file: Path, axes: str | None, n_channels: int | None) -> None:
    """Set ``raster.axes`` from ``axes``, the file's metadata or the shape, in that priority.

    ``n_channels`` is the expected number of channels, or 0 for labels.
    """
    expects_one_channel = n_channels in (0, 1)
    is_inferred = raster.axes_inferred or (raster.axes_ambiguous and expects_one_channel)
    if axes is not None:
        _override_axes(raster, axes.upper())
    elif raster.axes is None:
        raster.axes = _infer_axes(raster.shape, n_channels)
    elif is_inferred and raster.axes in ("SYX", "CYX") and n_channels != raster.shape[0]:
        if n_channels != 0:
            meaning, alternative = ("sections", "CYX") if n_channels == 1 else ("channels", "ZYX")
            warnings.warn(
                f"{file} was saved without axes; its {raster.shape[0]} planes are read as "
                f"{meaning}. If that is wrong, give its axes, {alternative}.",
                stacklevel=2,
            )
        if expects_one_channel:
            raster.axes = "ZYX"
            raster.is_color = raster.has_alpha = False
    long_axes = [str(raster.axes)[i] for i in _find_section_axes(raster) if raster.shape[i] > 1]
    if len(long_axes) - long_axes.count("T") > 1:
        raise ValueError(
            f"it has over three spatial axes (shape {raster.shape}, axes {raster.axes}). If one of "
            "them holds channels or time, give its axes, such as 'ZCYX' or 'TZYX'"
        )
    if raster.axis_steps is not None:
        _assign_axis_steps(raster, list(raster.axis_steps))


def assign_time_axis(raster: Raster) -> None:
    """Make the first axis of labels time, if they name no time axis but belong to a time series."""
    long_axes = [axis for axis, length in enumerate(raster.shape) if length > 1]
    if raster.time_count > 1 or len(long_axes) not in (3, 4):
        return
    letters = list(raster.axes or "?" * len(raster.shape))
    leading_axes = [axis for axis in long_axes if letters[axis] not in "YX"]
    if raster.axes is None:
        letters[long_axes[-2]], letters[long_axes[-1]] = "YX"
        leading_axes = long_axes[:-2]
    elif raster.is_color and not raster.axes_inferred:
        leading_axes = [axis for axis in leading_axes if letters[axis] != "S"]
    elif raster.dtype.kind == "f" and any(letters[axis] in "CS" for axis in leading_axes):
        return  # These are probabilities.
    elif leading_axes and leading_axes[-1] > letters.index("Y"):
        leading_axes.pop()  # A last axis holds color components.
    else:
        raster.is_color = raster.has_alpha = False
    letters = ["I" if letter in "?TZ" else letter for letter in letters]
    for axis, letter in zip(leading_axes, "TZ", strict=False):
        letters[axis] = letter
    raster.axes = "".join(letters)


def _override_axes(raster: Raster, axes: str) -> None:
    """Validate the user's ``axes``, and discard the metadata that they contradict."""
    if raster.is_anatomical:
        raise ValueError("its affine defines its axes, so they cannot be overridden")
    has_valid_letters = re.fullmatch("[TZCSYX]+", axes) and len(set(axes)) == len(axes)
    if not (has_valid_letters and "Y" in axes and "X" in axes and len(axes) == len(raster.shape)):
        raise ValueError(
            f"axes={axes!r} must name each axis of its shape {raster.shape} once, "
            "with Y, X, Z, T and C"
        )
    if raster.axes is None and "S" in axes:
        component_count = raster.shape[axes.index("S")]
        raster.is_color = component_count in (3, 4)
        raster.has_alpha = component_count == 4
    elif axes.replace("C", "S") != raster.axes:
        raster.is_color = False
    if axes != raster.axes:
        raster.affine = raster.origin = None
    if "T" not in (raster.axes or "T"):
        raster.frame_interval = raster.time_unit = None
    raster.axes = axes
    raster.axes_inferred = False
    raster.has_alpha = raster.has_alpha and raster.is_color and "S" in axes


def _infer_axes(shape: tuple[int, ...], n_channels: int | None) -> str:
    """Name the axes of an array without metadata, or raise ValueError if they are ambiguous."""
    nontrivial_axes = [axis for axis, length in enumerate(shape) if length > 1]
    if len(nontrivial_axes) < 2:
        nontrivial_axes = list(range(len(shape)))[-2:]
    lengths = [shape[axis] for axis in nontrivial_axes]
    ndim = len(lengths)
    letters = "ZYX"[-ndim:]
    if ndim > 2 and lengths[-1] == n_channels:
        letters = letters[1 - ndim :] + "C"
    elif ndim > 2 and lengths[0] == n_channels:
        letters = "C" + letters[1 - ndim :]
    elif ndim == 4 and lengths[3] < min(lengths[1:3]):
        letters = "ZYXC"
    elif ndim == 3 and n_channels != 0 and lengths[2] <= _MAX_COLOR_COMPONENTS < min(lengths[:2]):
        raise ValueError(
            f"it does not name the axes of its shape {shape}. Give its axes: 'YXC' if the last "
            "holds channels, 'YXS' if it holds colors, or else 'ZYX'"
        )
    if len(letters) != ndim:
        raise ValueError(
            f"it does not name the axes of its shape {shape}. Give its axes, such as 'CZYX'"
        )
    letter_by_axis = dict(zip(nontrivial_axes, letters, strict=True))
    return "".join(letter_by_axis.get(axis, "I") for axis in range(len(shape)))


def _find_section_axes(raster: Raster) -> list[int]:
    return [axis for axis, letter in enumerate(str(raster.axes)) if letter not in "CSYX"]


def _assign_axis_steps(raster: Raster, steps: Sequence[float]) -> None:
    """Set the pixel size and section step from one step per axis, or per spatial axis."""
    axes = str(raster.axes)
    letters = axes if len(steps) == len(axes) else re.sub("[^ZYX]", "", axes)
    if len(steps) == 3 and letters == "YX":  # Fiji stores three steps for a single plane too.
        letters = "ZYX"
    step_by_letter = dict(zip(letters, steps, strict=False))
    if len(steps) != len(letters) or not (step_by_letter["Y"] > 0 and step_by_letter["X"] > 0):
        raster.calibration_warnings.append(
            f"has a spacing, {steps}, that does not fit its axes {axes}."
        )
        return
    raster.pixel_size = (step_by_letter["Y"], step_by_letter["X"])
    section_step = step_by_letter.get("Z", 0)
    raster.section_step = section_step if section_step > 0 else None


def arrange_axes(raster: Raster, data: Array) -> Array:
    """Permute the stored pixels of ``raster`` to the axes (sections, Y, X, channels).

    The sections of all time points are concatenated.
    """
    axes = str(raster.axes)
    if raster.time_count > 1 and raster.section_count > 1:
        axis = axes.index("T")
        volume_shape = raster.shape[:axis] + raster.shape[axis + 1 :]
        volume = replace(raster, shape=volume_shape, axes=axes.replace("T", ""))
        times = range(raster.time_count)
        return concatenate_arrays(
            [arrange_axes(volume, select_index(data, axis, t)) for t in times], 0
        )
    section_axis = next((i for i in _find_section_axes(raster) if raster.shape[i] > 1), None)
    spatial_axes = [section_axis, axes.index("Y"), axes.index("X")]
    channel_axes = [i for i, letter in enumerate(axes) if letter in "CS" and raster.shape[i] > 1]
    if len(channel_axes) < 2:
        return permute_axes(data, [*spatial_axes, channel_axes[0] if channel_axes else None])
    # Each channel has several components: concatenate the components of all channels.
    data = permute_axes(data, [*spatial_axes, *channel_axes[::-1]])
    channels = (select_channels(data, slice(c, c + 1)) for c in range(data.shape[-1]))
    return concatenate_arrays([permute_axes(channel, range(4)) for channel in channels], 3)


def apply_exif_orientation(raster: Raster, data: Array) -> Array:
    """Rotate and flip (sections, Y, X, channels) as a viewer does, and update the calibration."""
    if raster.exif_orientation not in _EXIF_TRANSFORMS:
        return data
    is_transposed, flipped_letters = _EXIF_TRANSFORMS[raster.exif_orientation]
    raster.affine = raster.origin = None
    raster.is_anatomical = False
    if is_transposed and raster.pixel_size:
        raster.pixel_size = raster.pixel_size[::-1]
    order = [0, 2, 1, 3] if is_transposed else [0, 1, 2, 3]
    return permute_axes(data, order, ["ZYX".index(letter) for letter in flipped_letters])
