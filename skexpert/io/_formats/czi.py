"""Zeiss CZI files, through czifile. Each scene is a series, in which mosaic tiles are assembled."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._core.lazy.regions import Region, get_region_shape
from ..._core.runtime.optional_dependencies import import_optional
from ..._core.units import MICROMETER, convert_length
from .._raster import Raster
from .._region_arrays import RegionArray, permute_axes, select_range
from .base import FileFormat, Series
from .frames import format_series_name, iter_series_indices, lock_shared_file, round_step

#: Each index along any other axis, such as a view, phase or illumination, is a series.
_IMAGE_AXES = "TCZYXS"


def _import_czifile() -> Any:
    return import_optional("czifile", "CZI")


def _open_file(path: Path) -> Any:
    return _import_czifile().CziFile(path, squeeze=False)


def list_series(path: Path) -> list[Series]:
    """Return each scene. Slide labels and previews are attachments, which are not listed."""
    all_series = []
    with lock_shared_file(_open_file, path) as file:
        for key, scene in file.scenes.items():
            name = _get_scene_name(file, key)
            sizes = {axis: size for axis, size in scene.sizes.items() if axis not in _IMAGE_AXES}
            for indices in iter_series_indices(sizes):
                read_level = partial(_read_level, path, key, indices)
                series_name = format_series_name(name, indices, sizes)
                all_series.append(Series(read_level, series_name, len(scene.levels)))
    return all_series


def _get_scene_name(file: Any, key: int) -> str:
    if file.xml_element is None:
        return ""
    element = file.xml_element.find(f".//Dimensions/S/Scenes/Scene[@Index='{key}']")
    return "" if element is None else element.get("Name", "")


def _read_level(path: Path, key: int, indices: dict[str, int], level: int) -> Raster:
    with lock_shared_file(_open_file, path) as file:
        scene = file.scenes[key]
        image = scene.levels[level]
        if not {"Y", "X"} <= set(image.dims):
            raise ValueError(f"it is a point or line scan with the axes {image.axes}, not an image")
        chunks = [image.subblock_sizes.get(axis, 1) for axis in image.dims]
        if "S" in image.dims:
            chunks[image.dims.index("S")] = image.sizes["S"]
        data = RegionArray(
            partial(_read_region, path, key, level), image.shape, image.dtype, chunks
        )
        for axis, index in indices.items():
            data = select_range(data, image.dims.index(axis), slice(index, index + 1))
        kept_axes = [index for index, axis in enumerate(image.dims) if axis in _IMAGE_AXES]
        component_count = image.sizes.get("S", 1)
        raster = Raster.from_region_array(
            permute_axes(data, kept_axes),
            "".join(image.dims[index] for index in kept_axes),
            channel_names=_list_channel_names(scene),
            is_color=component_count > 1 and image.sizes.get("C", 1) == 1,
            has_alpha=component_count == 4 and image.sizes.get("C", 1) == 1,
        )
        _read_calibration(raster, file, scene, _get_downsampling(image))
    return raster


def _list_channel_names(scene: Any) -> list[str]:
    first_channel = dict(zip(scene.dims, scene.start, strict=True)).get("C", 0)
    return list(scene.channels)[first_channel : first_channel + scene.sizes.get("C", 1)]


def _get_downsampling(image: Any) -> dict[str, float]:
    """Return the size of a level's pixels along Y and X, in pixels of full resolution."""
    if not image.is_pyramid_level:
        return {"Y": 1, "X": 1}
    entry = max(image.directory_entries, key=lambda entry: np.prod(entry.stored_shape))
    factors = np.divide(entry.shape, entry.stored_shape)
    return {axis: float(factors[entry.dims.index(axis)]) for axis in "YX"}


def _read_calibration(raster: Raster, file: Any, scene: Any, factors: dict[str, float]) -> None:
    """Set the spacing and frame interval. CZI's lengths are in meters, and its times in seconds."""
    steps = {
        axis: convert_length(
            scene.coord_scales.get(axis, 0) * factors.get(axis, 1), "m", MICROMETER
        )
        for axis in "ZYX"
    }
    if steps["Y"] > 0 and steps["X"] > 0:
        raster.pixel_size = (steps["Y"], steps["X"])
        raster.section_step = abs(steps["Z"]) or None
        raster.unit = MICROMETER
    time_count = scene.sizes.get("T", 1)
    interval = scene.coord_scales.get("T", 0)
    # The nominal interval is absent, or too short, if frames were acquired as fast as possible.
    if time_count > 1 and file.timestamps is not None and len(file.timestamps) == time_count:
        interval = float(np.median(np.diff(file.timestamps)))
    if interval > 0:
        raster.frame_interval = round_step(interval)
        raster.time_unit = "s"


def _read_region(path: Path, key: int, level: int, region: Region) -> NDArray:
    """Return a region of a scene's level. Pixels that no tile covers are 0."""
    with lock_shared_file(_open_file, path) as file:
        image = file.scenes[key].levels[level]
        factors = _get_downsampling(image)
        axes = zip(image.dims, image.start, region, strict=True)
        starts = {axis: start + span.start for axis, start, span in axes}
        sizes = dict(zip(image.dims, get_region_shape(region), strict=True))
        # czifile selects tiles, and crops them, by their coordinates at full resolution.
        spans = {
            axis: (round(starts[axis] * factors.get(axis, 1)), round(size * factors.get(axis, 1)))
            for axis, size in sizes.items()
            if axis != "S"
        }
        out = np.zeros(tuple(sizes.values()), image.dtype)
        entries = tuple(entry for entry in image.directory_entries if _overlaps_spans(entry, spans))
        if not entries:
            return out
        (left, width), (top, height) = spans["X"], spans["Y"]
        part = _import_czifile().CziImage(
            file, entries, squeeze=False, roi=(left, top, width, height), pixeltype=image.pixeltype
        )
        block = part.asarray(maxworkers=1)
        block_starts = dict(zip(part.dims, part.start, strict=True))
    # The block has only the planes that exist, and all of those that a tile holds.
    block_starts |= {"Y": starts["Y"], "X": starts["X"], "S": 0}
    source, target = [], []
    for (axis, size), block_size in zip(sizes.items(), block.shape, strict=True):
        offset = block_starts[axis] - starts[axis]
        start, stop = max(offset, 0), min(offset + block_size, size)
        source.append(slice(start - offset, stop - offset))
        target.append(slice(start, stop))
    out[tuple(target)] = block[tuple(source)]
    return out


def _overlaps_spans(entry: Any, spans: dict[str, tuple[int, int]]) -> bool:
    """Return whether a tile intersects the (start, length) of each axis in ``spans``."""
    return all(
        start < spans[axis][0] + spans[axis][1] and spans[axis][0] < start + length
        for axis, start, length in zip(entry.dims, entry.start, entry.shape, strict=True)
        if axis in spans
    )


FORMAT = FileFormat(
    name="CZI", suffixes=(".czi",), list_series=list_series, import_library=_import_czifile
)
