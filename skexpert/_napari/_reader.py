"""Opening files with `read_image`, which keeps the calibration that napari's reader drops."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from .._core.geometry import get_grid_origin
from .._core.image import Image
from .._core.typing import Array
from .._core.units import get_time_name, get_time_symbol, get_unit_name, get_unit_symbol
from ..io import (
    SampleFiles,
    SampleReader,
    TimeSeries,
    convert_to_path,
    find_samples,
    get_stem,
    read_image,
    read_time_series,
)

#: The key in a layer's ``metadata`` of the name that the file gives its channel.
CHANNEL_NAME_KEY = "channel_name"
#: The key of the index of its series, if the file has several.
SERIES_KEY = "series"
#: The key of an `Image` without pixels that has the file's axis order, if the layer has another.
GRID_KEY = "file_grid"

type LayerData = tuple[Array, dict[str, Any], str]


def get_reader(path: str | list[str]) -> Callable[[str | list[str]], list[LayerData]]:
    """Return the function that reads a file, or the files of a stack."""
    return _read_layers


def _read_layers(path: str | list[str]) -> list[LayerData]:
    """Read each series of a file, or of the files of a stack."""
    if isinstance(path, str):
        (sample,) = find_samples(path, stack=True)
    else:
        sections = tuple(map(convert_to_path, path))
        sample = SampleFiles(sections[0], sections)
    name = get_stem(Path(path if isinstance(path, str) else path[0]))
    reader = SampleReader()
    layers = []
    for position, files in enumerate(reader.expand_series([sample])):
        has_time = reader.read_time_layout(files).count > 1
        # The threshold 0 keeps the pixels on disk if Dask is installed.
        lazy = 0 if has_time or files.series is not None else None
        if has_time:
            time_series = read_time_series(files.files, series=files.series, lazy=lazy)
            image = time_series[0]
            data = np.stack([time_point.data for time_point in time_series])
            options = _add_time_axis(_describe_grid(image), time_series)
        else:
            image = read_image(files.files, series=files.series, lazy=lazy)
            data = image.data
            options = _describe_grid(image)
        options |= _describe_channels(image, name, files.series)
        options["visible"] = position == 0  # A later series would cover the first.
        options = {key: value for key, value in options.items() if value is not None}
        layers.append((data, options, "image"))
    return layers


def _describe_grid(image: Image) -> dict[str, Any]:
    """Return the layer arguments that calibrate the spatial axes; None where it is unknown."""
    ndim = len(image.spatial_shape)
    unit = get_unit_symbol(image.unit)
    return {
        "axis_labels": tuple("zyx"[-ndim:]),
        "scale": image.spacing,
        "translate": get_grid_origin(image),
        "units": (get_unit_name(unit),) * ndim if unit else None,
    }


def _add_time_axis(grid: dict[str, Any], time_series: TimeSeries) -> dict[str, Any]:
    """Prepend the time axis to the arguments of `_describe_grid`."""
    ndim = len(grid["axis_labels"])
    unit = get_time_symbol(time_series.unit) if time_series.interval else None
    return {
        "axis_labels": ("t", *grid["axis_labels"]),
        "scale": (time_series.interval if unit else 1, *(grid["scale"] or [1] * ndim)),
        "translate": None if grid["translate"] is None else (0, *grid["translate"]),
        "units": (get_time_name(unit) if unit else "pixel", *(grid["units"] or ["pixel"] * ndim)),
    }


def _describe_channels(image: Image, name: str, series: int | None) -> dict[str, Any]:
    """Return the layer arguments of one RGB or gray layer, or of one layer per channel."""
    common_metadata: dict[str, Any] = {} if series is None else {SERIES_KEY: series}
    if image.file_orientation is not None:
        common_metadata[GRID_KEY] = image.result(np.broadcast_to(np.uint8(0), image.spatial_shape))
    name = name if series is None else f"{name} series {series}"
    metadata = [{CHANNEL_NAME_KEY: each, **common_metadata} for each in image.channel_names or ()]
    if image.channel_axis is None:
        return {"name": name, "metadata": metadata[0] if metadata else common_metadata}
    if image.n_channels == 3 and image.dtype == "uint8" and not metadata:
        return {"name": name, "metadata": common_metadata, "rgb": True}
    channels = image.channel_names or range(image.n_channels)
    return {
        "name": [f"{name} {channel}" for channel in channels],
        "metadata": metadata or [dict(common_metadata) for _ in channels],
        "channel_axis": -1,
    }
