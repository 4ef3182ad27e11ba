"""Zarr 2 and 3, plain or as OME-Zarr. This module writes, and `zarr_reading` reads."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..._core.image import Image
from ..._core.lazy.regions import split_into_chunk_groups
from .._region_arrays import RegionArray, permute_axes, wrap_chunked_array
from . import zarr_ome, zarr_pyramid
from .base import FileFormat, WriteOptions
from .zarr_reading import import_zarr, is_store, list_series

#: The Zarr format of each OME-Zarr version that can be written.
ZARR_FORMAT_BY_OME_VERSION = {"0.4": 2, "0.5": 3}
_VOLUME_CHUNK_SHAPE = (64, 128, 128)
_PLANE_CHUNK_SHAPE = (1024, 1024)


def create_array(path: Path, image: Image, chunks: Sequence[int], version: str) -> Any:
    """Create the empty array of an OME-Zarr. ``chunks`` has one length per spatial axis."""
    shape = [image.shape[axis] for axis in zarr_ome.get_axis_order(image)]
    return _create_level(
        path / "0", shape, image.dtype, zarr_ome.get_stored_axes(image), chunks, version
    )


def _create_level(
    path: Path,
    shape: Sequence[int],
    dtype: DTypeLike,
    axes: str,
    chunks: Sequence[int],
    version: str,
) -> Any:
    """Create the array of one resolution level, whose chunks have one time point and channel."""
    zarr = import_zarr()
    zarr_format = ZARR_FORMAT_BY_OME_VERSION[version]
    options: dict[str, Any]
    if zarr_format == 3:
        options = {
            "compressors": zarr.codecs.BloscCodec(cname="zstd", clevel=1),
            "dimension_names": list(axes.lower()),
        }
    else:
        options = {
            "compressors": {"id": "blosc", "cname": "zstd", "clevel": 1},
            "chunk_key_encoding": {"name": "v2", "separator": "/"},
        }
    return zarr.create_array(
        path,
        shape=shape,
        dtype=np.dtype(dtype).newbyteorder("="),
        chunks=[*[1] * (len(shape) - len(chunks)), *chunks],
        fill_value=0,
        zarr_format=zarr_format,
        overwrite=True,
        **options,
    )


def _choose_chunk_shape(spatial_shape: Sequence[int]) -> tuple[int, ...]:
    max_chunk_shape = _VOLUME_CHUNK_SHAPE if len(spatial_shape) == 3 else _PLANE_CHUNK_SHAPE
    return tuple(map(min, max_chunk_shape, spatial_shape, strict=True))


def reopen_array(path: Path) -> Any:
    """Open the array of `create_array` for writing."""
    return import_zarr().open_array(path / "0", mode="r+")


def wrap_stored_array(array: Any, image: Image) -> RegionArray:
    """Return the array of `create_array` with its axes in the order of ``image``."""
    inverse_order = np.argsort(zarr_ome.get_axis_order(image)).tolist()
    return permute_axes(wrap_chunked_array(array), inverse_order)


def complete_store(path: Path, image: Image, options: WriteOptions) -> None:
    """Add the lower resolutions and the metadata that make a filled array an OME-Zarr image."""
    version = options.ome_zarr_version
    axes = "T" * bool(options.time_points) + zarr_ome.get_stored_axes(image)
    arrays = [reopen_array(path)]
    level_factors = zarr_pyramid.plan_levels(image.spatial_shape, image.spacing)
    for level, factors in enumerate(level_factors, 1):
        data = zarr_pyramid.downsample_array(
            wrap_chunked_array(arrays[-1]), factors, options.is_labels
        )
        # With the previous level's chunk shape, each of its chunks is decoded once.
        chunks = tuple(map(min, arrays[-1].chunks, data.shape, strict=True))
        arrays.append(
            _create_level(path / str(level), data.shape, data.dtype, axes, chunks, version)
        )
        _fill_array(arrays[-1], data, zarr_pyramid.compute_max_block_size(factors))
    zarr_format = ZARR_FORMAT_BY_OME_VERSION[version]
    group = import_zarr().open_group(path, mode="a", zarr_format=zarr_format)
    full_data = wrap_chunked_array(arrays[0])
    group.attrs.put(zarr_ome.make_attributes(image, full_data, axes, level_factors, options))


def _fill_array(array: Any, data: Any, max_block_size: float | None = None) -> None:
    for region in split_into_chunk_groups(data, array.chunks, max_block_size):
        array[region] = data[region]


def write_file(path: Path, image: Image, options: WriteOptions) -> None:
    """Write an image that is in memory or a `RegionArray` as an OME-Zarr."""
    data, axes = options.arrange_pixels(image, "TCZYX")
    chunks = _choose_chunk_shape(image.spatial_shape)
    version = options.ome_zarr_version
    _fill_array(_create_level(path / "0", data.shape, data.dtype, axes, chunks, version), data)
    complete_store(path, image, options)


FORMAT = FileFormat(
    name="Zarr",
    suffixes=(".zarr",),
    list_series=list_series,
    is_image_directory=is_store,
    write_file=write_file,
    import_library=import_zarr,
)
