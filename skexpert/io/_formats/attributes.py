"""Axes, calibration and channel names in free-form attributes, as in HDF5, Zarr and NPY."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..._core.geometry import get_volume_affine
from ..._core.image import Image
from ..._core.units import MICROMETER, convert_length, get_time_symbol, get_unit_symbol
from .._raster import Raster
from .base import TimePoints, get_axis_letters

#: The metadata key under which files store the record of `encode_affine`.
AFFINE_KEY = "skexpert"
#: What programs write as the unit of an uncalibrated image.
_PLACEHOLDER_UNITS = ("", "pixel", "pixels", "px", "null", "reference frame")
_AXIS_LETTERS = {"CHANNEL": "C", "CHANNELS": "C", "C^": "C", "TIME": "T"} | {
    letter: letter for letter in "TZYXCS"
}
_MAX_LISTED_ARRAYS = 8


def parse_axis_names(names: object, ndim: int) -> str | None:
    """Return the letters of ``ndim`` distinct axis names that include Y and X, or else None."""
    if not isinstance(names, str | list | tuple):
        return None
    axes = "".join(_AXIS_LETTERS.get(str(name).upper(), "?") for name in names)
    is_complete = len(set(axes)) == len(axes) == ndim and {"Y", "X"} <= set(axes)
    return axes if is_complete and "?" not in axes else None


def parse_unit(text: object) -> str | None:
    """Return a unit as a string, or None if it is missing or a placeholder such as "pixel"."""
    unit = str(text or "").strip()
    return None if unit.lower() in _PLACEHOLDER_UNITS else unit


def encode_affine(image: Image) -> dict[str, str]:
    """Return the metadata item that stores ``image.affine``; no item if it is None."""
    if image.affine is None:
        return {}
    record = {
        "affine": get_volume_affine(image).tolist(),
        "oriented": image.file_orientation is not None,
        "shape": [length for length in image.spatial_shape if length > 1],
    }
    return {AFFINE_KEY: json.dumps(record)}


def decode_affine(raster: Raster, metadata: Mapping[str, Any]) -> None:
    """Set ``raster.affine`` from `encode_affine`'s item, unless the shape has since changed."""
    if AFFINE_KEY not in metadata or raster.axes is None:
        return
    record = json.loads(_convert_to_builtin(metadata[AFFINE_KEY]))
    axes = zip(raster.shape, raster.axes, strict=True)
    if record["shape"] == [length for length, letter in axes if length > 1 and letter not in "TCS"]:
        raster.affine = np.array(record["affine"], float).reshape(4, 4)
        raster.is_anatomical = bool(record["oriented"])


def encode_attributes(image: Image, time_points: TimePoints | None) -> dict[str, Any]:
    """Return the array attributes that `decode_attributes` reads."""
    attributes = {
        "axes": "T" * bool(time_points) + get_axis_letters(image),
        "frame_interval": time_points and time_points.interval,
        "time_unit": time_points and time_points.unit,
        "spacing": image.spacing,
        "unit": image.unit,
        "channel_names": image.channel_names,
    }
    return {name: value for name, value in attributes.items() if value} | encode_affine(image)


def decode_attributes(raster: Raster, attributes: Mapping[str, Any]) -> None:
    """Set the axes, calibration and channel names from attributes with conventional names."""
    axis_names = _get_first(attributes, "axes", "axis_names", "_ARRAY_DIMENSIONS")
    axis_names = axis_names or _get_first(attributes, "DIMENSION_LABELS")
    ilastik_axes = json.loads(_get_first(attributes, "axistags") or "{}").get("axes", ())
    if ilastik_axes:
        axis_names = [axis["key"] for axis in ilastik_axes]
    raster.axes = parse_axis_names(axis_names, len(raster.shape)) or raster.axes

    steps = _get_first(attributes, "spacing", "resolution", "voxel_size")
    units = _get_first(attributes, "unit", "units")
    ilastik_units = _get_first(attributes, "axis_units") if ilastik_axes else None
    unit_by_key = json.loads(ilastik_units) if isinstance(ilastik_units, str) else {}
    for axis in ilastik_axes:
        if axis["key"] == "t" and (time_unit := parse_unit(unit_by_key.get("t"))):
            set_frame_interval(raster, axis.get("resolution"), time_unit)
    if "frame_interval" in attributes:
        time_unit = parse_unit(_get_first(attributes, "time_unit"))
        set_frame_interval(raster, _get_first(attributes, "frame_interval"), time_unit)
    if steps is None:
        steps, units = _get_ilastik_steps(ilastik_axes, unit_by_key)
    if steps is None:
        steps, units = _get_first(attributes, "element_size_um"), MICROMETER  # Fiji's convention
    if isinstance(steps, int | float) and units:
        steps = [steps] * len(raster.shape)
    if isinstance(steps, list) and all(isinstance(step, int | float) for step in steps):
        _set_axis_steps(raster, steps, units if isinstance(units, list) else [units] * len(steps))

    if isinstance(names := _get_first(attributes, "channel_names"), list):
        raster.channel_names = names
    decode_affine(raster, attributes)


def set_frame_interval(raster: Raster, interval: object, unit: str | None) -> None:
    """Set the frame interval and its unit, if ``interval`` is a positive number."""
    if isinstance(interval, int | float) and 0 < interval < float("inf"):
        raster.frame_interval = float(interval)
        raster.time_unit = unit


def _get_first(attributes: Mapping[str, Any], *names: str) -> Any:
    """Return the value of the first of ``names`` that is in ``attributes``, or None."""
    return next((_convert_to_builtin(attributes[n]) for n in names if n in attributes), None)


def _get_ilastik_steps(
    axes: Sequence[Mapping[str, Any]], unit_by_key: Mapping[str, str]
) -> tuple[list[float] | None, list[str | None]]:
    """Return the step and unit of each axis in ilastik's ``axistags`` and ``axis_units``.

    The steps are None if the image is uncalibrated; ilastik stores an unknown step as 0.
    """
    steps = [axis.get("resolution", 0) for axis in axes]
    units = [parse_unit(unit_by_key.get(a["key"])) if a["key"] in "zyx" else None for a in axes]
    spatial_steps = {step for axis, step in zip(axes, steps, strict=True) if axis["key"] in "zyx"}
    is_calibrated = any(spatial_steps) and (any(units) or not spatial_steps <= {0, 1})
    if not is_calibrated:
        return None, []
    if any(units):  # Beside axes with a unit, a step without one is a placeholder.
        steps = [step if unit else 0 for step, unit in zip(steps, units, strict=True)]
    return steps, units


def _set_axis_steps(raster: Raster, steps: list[float], units: list[Any]) -> None:
    """Set ``raster.axis_steps``, converted to the unit of X if the ``units`` differ."""
    time_axis = (raster.axes or "").find("T")
    has_step_per_axis = len(units) == len(steps) == len(raster.shape)
    if time_axis >= 0 and has_step_per_axis and get_time_symbol(str(units[time_axis])):
        set_frame_interval(raster, steps[time_axis], units[time_axis])
        units = [None if axis == time_axis else unit for axis, unit in enumerate(units)]
    distinct_units = {str(unit) for unit in units if unit}
    length_units = [unit for unit in units if unit and get_unit_symbol(str(unit))]
    if len(distinct_units) <= 1:
        raster.axis_steps = steps
        raster.unit = next(iter(distinct_units), None)
    elif len(units) == len(steps) and set(length_units) == distinct_units:
        unit_by_letter = dict(zip(raster.axes or "", units, strict=False))
        raster.unit = unit_by_letter.get("X") or length_units[-1]
        raster.axis_steps = [
            convert_length(step, unit or raster.unit, raster.unit)
            for step, unit in zip(steps, units, strict=True)
        ]
    else:
        raster.calibration_warnings.append(
            f"has units that cannot be compared, {units}, so its spacing is unknown until you "
            "give it."
        )


def _convert_to_builtin(value: Any) -> Any:
    """Convert NumPy values and bytes to lists, numbers and strings."""
    if isinstance(value, np.ndarray | np.generic):
        # Converting through text keeps a float32 0.1 at 0.1.
        value = (value.astype(str).astype(float) if value.dtype.kind == "f" else value).tolist()
    if isinstance(value, list | tuple):
        return [_convert_to_builtin(item) for item in value]
    return value.decode() if isinstance(value, bytes) else value


def find_only_image(shapes: Mapping[str, tuple[int, ...]], container_name: str) -> str:
    """Return the name of a container's only image, given the ``shapes`` of its numeric arrays."""
    names = sorted(name for name, shape in shapes.items() if len(shape) > 1)
    if not names:
        raise ValueError("it holds no image")
    if len(names) > 1:
        listing = ", ".join(f"{name} {shapes[name]}" for name in names[:_MAX_LISTED_ARRAYS])
        raise ValueError(
            f"it holds {len(names)} arrays ({listing}): name one, as in {container_name}/{names[0]}"
        )
    return names[0]
