"""The pixels, axes and calibration of a single layer."""

from typing import Any

import numpy as np
from napari.layers import Layer
from numpy.typing import NDArray

from .._core.image import Spacing
from .._core.lazy.dask_arrays import get_chunk_shape, read_region
from .._core.lazy.regions import Region
from .._core.runtime.threads import raise_if_cancelled
from .._core.typing import Array
from .._core.units import get_time_symbol, get_unit_symbol
from ..io import RegionArray, permute_axes

_AXIS_BY_LABEL = {"t": "T", "time": "T", "z": "Z", "c": "C", "channel": "C"}


def list_declared_axes(layer: Layer) -> list[str | None]:
    """Return "T", "Z" or "C" for each axis whose label or unit declares it, and otherwise None."""
    return [
        "T" if get_time_symbol(str(unit)) else _AXIS_BY_LABEL.get(label.casefold())
        for label, unit in zip(layer.axis_labels, layer.units, strict=True)
    ]


def get_level_shapes(layer: Layer) -> list[tuple[int, ...]]:
    """Return the shape of each resolution level of ``layer``, without an RGB axis."""
    arrays = list(layer.data) if layer.multiscale else [layer.data]
    return [tuple(array.shape[: layer.ndim]) for array in arrays]


def is_uncalibrated(layer: Layer) -> bool:
    """Return whether ``layer`` has neither units nor a transform, as after napari reopens it."""
    has_units = any(get_unit_symbol(str(unit)) for unit in layer.units)
    return not has_units and np.array_equal(compute_affine(layer, 0), np.eye(layer.ndim + 1))


def get_level_shape(layer: Layer, level: int) -> tuple[int, ...]:
    return tuple(get_level_data(layer, level).shape[: layer.ndim])


def get_level_data(layer: Layer, level: int) -> Array:
    return layer.data[min(level, len(layer.data) - 1)] if layer.multiscale else layer.data


def compute_affine(layer: Layer, level: int) -> NDArray[np.float64]:
    """Return the matrix from a level's pixels to the world. All levels cover the same extent."""
    ndim = layer.ndim
    factors = np.divide(get_level_shape(layer, 0), get_level_shape(layer, level))
    probe_pixels = np.vstack([np.eye(ndim), np.zeros(ndim)]) * factors + (factors - 1) / 2
    *unit_points, origin = (np.array(layer.data_to_world(pixel)) for pixel in probe_pixels)
    matrix = np.eye(ndim + 1)
    matrix[:ndim] = np.column_stack([*(point - origin for point in unit_points), origin])
    return matrix


def convert_calibration(steps: list[float], units: list[Any]) -> tuple[Spacing | None, str | None]:
    """Return an `Image`'s spacing and unit. Steps of one pixel, napari's default, mean unknown."""
    are_lengths = all(get_unit_symbol(str(unit)) for unit in units)
    if are_lengths:
        steps = [(step * unit).m_as(units[-1]) for step, unit in zip(steps, units, strict=True)]
    spacing = tuple(float(f"{step:.10g}") for step in steps)
    if not are_lengths and (len(set(units)) > 1 or set(spacing) == {1}):
        return None, None
    return spacing, get_unit_symbol(str(units[-1]))


def wrap_sample(data: Array, axes: str, sample_index: int, is_rgb: bool) -> RegionArray:
    """Return one sample of a layer's data, with the axes (*spatial, channels). Reads are copies."""
    has_sample_axis = "T" in axes

    def read_copy(region: Region) -> NDArray:
        raise_if_cancelled()
        if has_sample_axis:
            region = (slice(sample_index, sample_index + 1), *region[1:])
        return np.array(read_region(data, region))

    first_length = 1 if has_sample_axis else data.shape[0]
    last_length = 3 if is_rgb else data.shape[-1]
    shape = (first_length, *data.shape[1:-1], last_length)
    target_axes = "ZYXC" if "Z" in axes else "YXC"
    order = [axes.index(axis) if axis in axes else None for axis in target_axes]
    return permute_axes(RegionArray(read_copy, shape, data.dtype, get_chunk_shape(data)), order)
