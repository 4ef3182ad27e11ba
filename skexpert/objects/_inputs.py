"""Validation of arguments that hold one image or volume."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core.image import Image, check_channel_axis, check_spacing

#: The relative difference up to which two spacings are equal.
SPACING_TOLERANCE = 1e-4


def check_array(data: Any, name: str) -> Any:
    """Return the argument ``name`` as an Image or array of real numbers, without reading it."""
    if isinstance(data, list | tuple) and len(data) and np.ndim(data[0]) >= 2:
        raise ValueError(
            f"{name} is a list of {len(data)} sample(s), but must be one image or volume. Pass "
            "one element, or stack sections with numpy.stack."
        )
    if not (hasattr(data, "shape") and hasattr(data, "dtype")):
        data = np.asarray(data)
    if data.dtype.kind not in "biuf":
        raise ValueError(f"{name} has dtype {data.dtype}; it must hold real numbers.")
    if 0 in data.shape:
        raise ValueError(f"{name} is empty: its shape is {data.shape}.")
    return data


def convert_to_image(
    data: Any, name: str, spacing: Sequence[float] | float | None, channel_axis: int | None = None
) -> Image:
    """Return a result of `check_array` as an Image; raise if its own spacing is not ``spacing``."""
    check_channel_axis(channel_axis)
    if not isinstance(data, Image):
        if len(data.shape) - (channel_axis is not None) not in (2, 3):
            raise ValueError(f"{name} has shape {data.shape}, but must have 2 or 3 spatial axes.")
        return Image(data, spacing, channel_axis=channel_axis)
    if channel_axis is not None and data.channel_axis is None:
        raise ValueError(f"channel_axis=-1 contradicts {name}, an Image without a channel axis.")
    lengths = check_spacing(spacing, len(data.spatial_shape))
    if lengths and data.spacing and not np.allclose(lengths, data.spacing, SPACING_TOLERANCE, 0):
        raise ValueError(f"spacing={spacing!r} contradicts {name}.spacing={data.spacing}.")
    return data.replace(spacing=data.spacing or lengths)


def get_spacing(image: Image) -> tuple[float, ...]:
    """Return the spacing of ``image``, or ones if it is unknown."""
    return image.spacing or (1.0,) * len(image.spatial_shape)
