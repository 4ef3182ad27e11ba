"""Converting an image to its stored form, and writing it atomically."""

import errno
import os
import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .._core import geometry
from .._core.files import open_atomic_path
from .._core.image import Image
from .._core.lazy.dask_arrays import is_dask, wrap_in_dask
from .._core.object_ids import ID_DTYPE
from .._core.typing import Array
from .._core.validation import find_label_values, split_samples
from ._assembly import get_frame
from ._color_labels import COLOR_FLAG, decode_colors, has_color_codes
from ._formats import nifti, png, tiff, zarr
from ._formats.base import TimePoints, WriteOptions
from ._formats.registry import PLANAR_FORMATS, get_format_by_suffix
from ._output_checks import check_format_support, check_writable, needs_downcast
from ._pixel_values import downcast_integers
from ._region_arrays import (
    RegionArray,
    cast_array,
    iter_pixel_blocks,
    map_pixels,
    permute_axes,
    select_index,
    wrap_chunked_array,
)
from ._staging import STAGED_STORE_NAME, compute_blocks, open_staging_directory, publish_store


def store_image(
    path: Path, image: Image, is_labels: bool, resume: str | None, version: str, verbose: int
) -> None:
    """Validate ``image``, compute it if it is lazy, and write it atomically to ``path``."""
    (data,) = split_samples([image.data], "labels" if is_labels else "image")
    check_writable(path, image, is_labels)
    check_destination(path, version)
    is_zarr = get_format_by_suffix(path) is zarr.FORMAT
    options = WriteOptions(path.name, ome_zarr_version=version, is_labels=is_labels)
    job_directory = None
    with wrap_disk_errors(path), ExitStack() as stack:
        if is_zarr or is_dask(data):
            is_resumable = resume is not None and is_dask(data)
            key = (resume, image.shape, image.dtype.str, version) if is_resumable else None
            job_directory = stack.enter_context(open_staging_directory(path, key))
        if job_directory and is_dask(data):
            # The workers fill a Zarr store, which becomes the output or is copied into it.
            image = image.replace(data=wrap_in_dask(data).astype(_get_storage_dtype(data.dtype)))
            data = compute_blocks(job_directory, image, version, verbose)
            if is_zarr and _is_stored_as_is(image, is_labels):
                zarr.complete_store(
                    job_directory / STAGED_STORE_NAME, _match_affine(image), options
                )
                publish_store(job_directory / STAGED_STORE_NAME, path)
                return
        elif type(data).__module__.partition(".")[0] in ("zarr", "h5py"):
            data = wrap_chunked_array(data)
        elif not isinstance(data, RegionArray):
            data = np.asarray(data)
        image = image.replace(data=data)
        if time_axis := image.time_axis:
            options = replace(
                options, time_points=TimePoints(data, time_axis.interval, time_axis.unit)
            )
            image = get_frame(image, 0)
        publish_image(path, image, options, job_directory)


def check_destination(path: Path, version: str) -> None:
    """Reject an unknown OME-Zarr ``version``, or a ``path`` in a missing directory."""
    if version not in zarr.ZARR_FORMAT_BY_OME_VERSION:
        raise ValueError(f"ome_zarr_version must be '0.4' or '0.5', got {version!r}.")
    if not path.resolve().parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the directory {path.parent} does not exist.")


def _is_stored_as_is(image: Image, is_labels: bool) -> bool:
    """Return whether the staged blocks of ``image`` have the output's dtype and axes."""
    changes_dtype = needs_downcast(image.dtype) or (is_labels and image.dtype.kind == "f")
    is_reoriented = geometry.restore_file_orientation(image) is not image
    return not (changes_dtype or is_reoriented or image.time_axis)


def _match_affine(image: Image) -> Image:
    """Scale the affine of ``image`` to its spacing."""
    return geometry.recalibrate_image(image, image.spacing, image.unit) if image.spacing else image


def publish_image(
    path: Path, image: Image, options: WriteOptions, job_directory: Path | None
) -> None:
    """Write pixels that are in memory or a `RegionArray`. A Zarr needs a ``job_directory``."""
    file_format = get_format_by_suffix(path)
    assert file_format.write_file is not None
    image, options = _convert_values(path, _match_affine(image), options)
    image, options = _convert_orientation(path, image, options)
    if file_format is zarr.FORMAT:
        assert job_directory is not None
        store = job_directory / "copy"
        shutil.rmtree(store, ignore_errors=True)
        file_format.write_file(store, image, options)
        publish_store(store, path)
    else:
        with open_atomic_path(path) as temporary_path:
            file_format.write_file(temporary_path, image, options)


@contextmanager
def stage_lazy_image(
    path: Path, image: Image, resume: str, verbose: int, thin: bool
) -> Iterator[RegionArray]:
    """Compute a Dask image once, in the staging directory of ``path``, and yield its values.

    ``resume`` is as for `write_image`; the blocks are also kept if the ``with`` block fails.
    ``thin`` selects chunks of few sections, for files that are written section by section.
    """
    key = (resume, image.shape, image.dtype.str)
    with wrap_disk_errors(path), open_staging_directory(path, key) as job_directory:
        yield compute_blocks(job_directory, image, "0.4", verbose, thin)


@contextmanager
def wrap_disk_errors(path: Path) -> Iterator[None]:
    """Name the output in the error of a full disk or an exceeded quota."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            message = f"Cannot write {path}: {os.strerror(error.errno)}."
            raise OSError(error.errno, message) from error
        raise


def _get_storage_dtype(dtype: np.dtype) -> np.dtype:
    if dtype.kind == "f":
        return np.dtype(np.float32 if dtype.itemsize <= 4 else np.float64)
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype.newbyteorder("=")


def _convert_values(path: Path, image: Image, options: WriteOptions) -> tuple[Image, WriteOptions]:
    """Convert all time points to the dtype to store, or labels to the colors that they encode."""
    time_points = options.time_points
    data = time_points.data if time_points else image.data
    keeps_ids = data.dtype == ID_DTYPE and get_format_by_suffix(path) not in PLANAR_FORMATS
    if (options.is_labels and not keeps_ids) or needs_downcast(data.dtype):
        data = downcast_integers(data)
    data = cast_array(data, _get_storage_dtype(data.dtype))
    channel_axis = image.channel_axis
    holds_colors = get_format_by_suffix(path) in (tiff.FORMAT, png.FORMAT)
    if (
        options.is_labels
        and holds_colors
        and data.dtype == np.int32
        and (colors := _convert_labels_to_colors(data))
    ):
        data, has_alpha = colors
        channel_axis = -1
        options = replace(options, has_alpha=has_alpha)
    if time_points:
        options = replace(options, time_points=replace(time_points, data=data))
        data = select_index(data, 0, 0)
    image = image.replace(data=data, channel_axis=channel_axis)
    if not options.has_alpha:
        check_format_support(path, image)
    return image, options


def _convert_orientation(
    path: Path, image: Image, options: WriteOptions
) -> tuple[Image, WriteOptions]:
    """Permute and flip all time points to the orientation to store."""
    file_format = get_format_by_suffix(path)
    time_points = options.time_points

    def permute_all(data: Any, order: Sequence[int | None], flips: Sequence[int]) -> Any:
        nonlocal time_points
        if time_points:
            shifted_order = [0, *(None if axis is None else axis + 1 for axis in order)]
            permuted = permute_axes(time_points.data, shifted_order, [axis + 1 for axis in flips])
            time_points = replace(time_points, data=permuted)
        return permute_axes(data, order, flips)

    if file_format is nifti.FORMAT:
        image = geometry.convert_to_volume(image, permute_all)
    image = geometry.restore_file_orientation(image, permute_all)
    if file_format in PLANAR_FORMATS and image.spacing is not None:
        warnings.warn(f"{path.name} loses its spacing, which a TIFF would hold.", stacklevel=6)
    return image, replace(options, time_points=time_points)


def _convert_labels_to_colors(labels: Array) -> tuple[Array, bool] | None:
    """Return RGB or RGBA values and whether they have alpha, if all ``labels`` encode colors."""
    values = np.empty(0, labels.dtype)
    for block in iter_pixel_blocks(labels):
        values = np.union1d(values, find_label_values(block))
        if ((values < 0) | (values > 255)).any() and not has_color_codes(values):
            return None
    has_alpha = COLOR_FLAG in values
    data = permute_axes(labels, [*range(labels.ndim), None])
    return map_pixels(partial(decode_colors, has_alpha), data), has_alpha
