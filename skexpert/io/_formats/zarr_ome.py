"""The group attributes of OME-Zarr, which is read up to version 0.6."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np

from ..._core.geometry import get_grid_origin
from ..._core.image import Image
from ..._core.lazy.regions import split_into_chunk_groups
from ..._core.typing import Array
from ..._core.units import (
    convert_length,
    get_time_name,
    get_time_symbol,
    get_unit_name,
    get_unit_symbol,
)
from .._raster import Raster
from .attributes import encode_affine, parse_axis_names, set_frame_interval
from .base import WriteOptions, get_axis_letters
from .zarr_pyramid import Factors

type Attributes = Mapping[str, Any]

#: Display colors of the written channels, which ``omero`` metadata requires.
_CHANNEL_COLORS = ("00FF00", "FF00FF", "00FFFF", "FFFF00", "FF0000", "0000FF")
_AXIS_TYPES = {"T": "time", "C": "channel"}


def get_ome_attributes(group_attributes: Attributes) -> Attributes:
    """Return the OME metadata, which version 0.5 nests under ``ome``."""
    return group_attributes.get("ome", group_attributes)


def get_axis_order(image: Image) -> list[int]:
    """Return the axes of ``image`` in OME's order, which has channels first."""
    spatial_ndim = len(image.spatial_shape)
    return [*range(spatial_ndim, image.ndim), *range(spatial_ndim)]


def get_stored_axes(image: Image) -> str:
    """Return the letters of the axes of ``image``, in OME's order."""
    return "".join(get_axis_letters(image)[axis] for axis in get_axis_order(image))


def read_metadata(
    raster: Raster, ome: Attributes, multiscale: Attributes, level: Attributes
) -> None:
    """Set the axes, calibration and channel names of one resolution ``level``."""
    transformations = _flatten_sequences(level.get("coordinateTransformations", ()))
    if "coordinateSystems" in multiscale:
        # From version 0.6, the group's own transformations lead to optional further systems.
        axes = _find_intrinsic_axes(multiscale, level)
    else:
        # Before version 0.4, the axes are bare names, or are always these five.
        axes = [a if isinstance(a, dict) else {"name": a} for a in multiscale.get("axes", "tczyx")]
        transformations += multiscale.get("coordinateTransformations", ())
    letters = parse_axis_names(_assign_axis_letters(axes), len(raster.shape))
    if letters is None:
        raise ValueError(f"its OME axes {axes} do not describe its shape {raster.shape}")
    raster.axes = letters
    if channels := ome.get("omero", {}).get("channels"):
        raster.channel_names = [channel.get("label") for channel in channels]
    if any("path" in transformation for transformation in transformations):
        raster.calibration_warnings.append(
            "stores its scale in a separate array, so its spacing is unknown until you give it."
        )
        return
    for transformation in transformations:
        if transformation.get("type", "scale") not in ("scale", "translation", "identity"):
            raise ValueError(
                f"its level has a transformation of the type {transformation['type']!r}, but "
                "OME-Zarr allows only a scale and a translation there"
            )
    _read_calibration(raster, axes, transformations)


def _flatten_sequences(transformations: Sequence[Attributes]) -> list[Attributes]:
    """Replace each transformation of the type "sequence" by its members."""
    return [
        member
        for item in transformations
        for member in (
            _flatten_sequences(item["transformations"])
            if item.get("type") == "sequence"
            else [item]
        )
    ]


def _find_intrinsic_axes(multiscale: Attributes, level: Attributes) -> list[Attributes]:
    """Return the axes of the coordinate system to which a level's transformation leads."""
    output = level["coordinateTransformations"][0].get("output")
    name = output.get("name") if isinstance(output, dict) else output  # Drafts had a bare name.
    for system in multiscale["coordinateSystems"]:
        if system["name"] == name:
            return system["axes"]
    raise ValueError(f"its OME metadata does not define the coordinate system {name!r}")


def _assign_axis_letters(axes: Sequence[Attributes]) -> list[str]:
    """Return a letter per axis, by type or else by name. A custom axis holds channels."""
    declares_space = any(axis.get("type") == "space" for axis in axes)
    letters = []
    spatial_indices = []
    for index, axis in enumerate(axes):
        name = str(axis["name"]).upper()
        axis_type = axis.get("type") or {"T": "time", "C": "channel"}.get(name)
        if not axis_type and (name in ("Z", "Y", "X") or not declares_space):
            axis_type = "space"
        if axis_type == "space":
            spatial_indices.append(index)
            letters.append(name)
        elif axis_type == "time":
            letters.append("T")
        else:
            letters.append("S" if "C" in letters else "C")
    standard_letters = "ZYX"[-len(spatial_indices) :]
    if {letters[index] for index in spatial_indices} != set(standard_letters):
        # Spatial axes may have any names, and are then in z, y, x order.
        for index, letter in zip(spatial_indices, standard_letters, strict=False):
            letters[index] = letter
    return letters


def _read_calibration(
    raster: Raster, axes: Sequence[Attributes], transformations: Sequence[Attributes]
) -> None:
    """Set the spacing, unit and origin from a sequence of scales and translations."""
    scale = np.ones(len(axes))
    origin = np.zeros(len(axes))
    for transformation in transformations:
        factor = np.array(transformation.get("scale", 1))
        scale = scale * factor
        origin = origin * factor + transformation.get("translation", 0)
    letters = str(raster.axes)
    if (time_axis := letters.find("T")) >= 0:
        time_unit = axes[time_axis].get("unit")
        if time_unit or scale[time_axis] != 1:
            set_frame_interval(
                raster, float(scale[time_axis]), get_time_symbol(time_unit) or time_unit
            )
    spatial_axes = [letters.index(letter) for letter in "ZYX" if letter in letters]
    units = {axis: axes[axis].get("unit") for axis in spatial_axes}
    if not any(units.values()) and (scale[spatial_axes] == 1).all():
        return
    unit = units[spatial_axes[-1]]
    if unit and len(spatial_axes) == 3 and not units[spatial_axes[0]]:
        spatial_axes = spatial_axes[1:]  # The step along z is a placeholder.
    steps = [convert_length(float(scale[axis]), units[axis], unit) for axis in spatial_axes]
    offsets = [convert_length(float(origin[axis]), units[axis], unit) for axis in spatial_axes]
    raster.axis_steps = None
    raster.unit = get_unit_symbol(unit) or unit
    raster.pixel_size = (steps[-2], steps[-1])
    raster.origin = [0, *offsets][-3:]
    if len(steps) == 3 and raster.shape[spatial_axes[0]] > 1:
        raster.section_step = steps[0]


def make_attributes(
    image: Image, data: Array, axes: str, level_factors: Sequence[Factors], options: WriteOptions
) -> dict[str, Any]:
    """Return the group attributes for ``image``, whose first level is ``data`` with ``axes``."""
    time_points = options.time_points
    interval = time_points and time_points.interval
    units: dict[str, Any] = dict.fromkeys(
        "ZYX", image.spacing and image.unit and get_unit_name(image.unit)
    )
    units["T"] = time_points and interval and time_points.unit and get_time_name(time_points.unit)
    leading_scale = [
        (interval or 1.0) if letter == "T" else 1.0 for letter in axes if letter in "TC"
    ]
    multiscale: dict[str, Any] = {
        "axes": [
            {"name": letter.lower(), "type": _AXIS_TYPES.get(letter, "space")}
            | ({"unit": units[letter]} if units.get(letter) else {})
            for letter in axes
        ],
        "datasets": _describe_levels(image, leading_scale, level_factors, options.is_labels),
    }
    if level_factors:
        multiscale["type"] = "nearest" if options.is_labels else "mean"
    version = options.ome_zarr_version
    ome: dict[str, Any] = {"multiscales": [multiscale]}
    if options.is_labels:
        ome["image-label"] = {"version": version}
    if image.channel_names:
        ome["omero"] = {"channels": _describe_channels(image, data, axes)}
    if version == "0.4":
        multiscale["version"] = version
        return ome | encode_affine(image)
    return {"ome": {"version": version, **ome}} | encode_affine(image)


def _describe_levels(
    image: Image, leading_scale: list[float], level_factors: Sequence[Factors], is_labels: bool
) -> list[dict[str, Any]]:
    """Return the ``datasets`` entry of each level. ``leading_scale`` is that of T and C."""
    ndim = len(image.spatial_shape)
    spacing = np.array(image.spacing or [1.0] * ndim)
    origin = get_grid_origin(image) if image.spacing else None
    datasets = []
    for level, factors in enumerate(np.cumprod([[1] * ndim, *level_factors], axis=0)):
        scale = leading_scale + (spacing * factors).tolist()
        transformations: list[dict[str, Any]] = [{"type": "scale", "scale": scale}]
        # A mean lies at the center of its block, and a label at the block's first pixel.
        offset = np.zeros(ndim) if is_labels else spacing * (factors - 1) / 2
        if origin is not None or offset.any():
            translation = offset if origin is None else offset + origin
            transformations.append(
                {
                    "type": "translation",
                    "translation": [0.0] * len(leading_scale) + translation.tolist(),
                }
            )
        datasets.append({"path": str(level), "coordinateTransformations": transformations})
    return datasets


def _describe_channels(image: Image, data: Array, axes: str) -> list[dict[str, Any]]:
    """Return the ``omero`` entry of each channel. ``data`` has the stored ``axes``."""
    minima = np.full(image.n_channels, np.inf)
    maxima = np.full(image.n_channels, -np.inf)
    other_axes = tuple(axis for axis, letter in enumerate(axes) if letter != "C")
    for region in split_into_chunk_groups(data, data.chunks):  # type: ignore[attr-defined]
        span = region[axes.index("C")] if "C" in axes else slice(None)
        values = np.nan_to_num(data[region], copy=False, posinf=0, neginf=0)
        minima[span] = np.minimum(minima[span], values.min(axis=other_axes))
        maxima[span] = np.maximum(maxima[span], values.max(axis=other_axes))
    channels = zip(image.channel_names or (), cycle(_CHANNEL_COLORS), minima, maxima, strict=False)
    return [
        {
            "label": name,
            "color": color,
            "active": True,
            "window": {"min": low, "max": high, "start": low, "end": high},
        }
        for name, color, low, high in channels
    ]
