"""Checking, before any values are computed, that an image can be written to a path."""

import errno
import math
import shutil
from pathlib import Path

import numpy as np

from .._core.image import Image
from .._core.lazy.dask_arrays import is_dask
from .._core.lazy.regions import get_working_memory
from ._formats import hdf5, jpeg, tiff, zarr
from ._formats.registry import PLANAR_FORMATS, get_format_by_suffix, get_suffix
from ._urls import convert_to_path, is_url


def check_output_path(path: Path) -> None:
    """Reject a path to which no image can be written."""
    if is_url(path):
        raise ValueError(f"Cannot write {convert_to_path(path)}: URLs are read-only.")
    if any(p.suffix.lower() in hdf5.SUFFIXES and not p.is_dir() for p in path.parents):
        raise ValueError(f"Cannot write {path}: a result is a whole file, not a part of one.")
    file_format = get_format_by_suffix(path)
    if file_format.write_file is None:
        raise ValueError(f"Cannot write {path}: {file_format.name} files are read-only. Use .tif.")
    if file_format.import_library:
        file_format.import_library()
    if file_format is zarr.FORMAT and path.exists() and not _is_replaceable_by_store(path):
        raise FileExistsError(f"Cannot overwrite {path}: it exists and is not a Zarr store.")


def check_writable(path: Path, image: Image, labels: bool) -> None:
    """Reject an image that cannot be written to ``path``, without computing its values."""
    check_output_path(path)
    file_format = get_format_by_suffix(path)
    if labels and file_format is jpeg.FORMAT:
        raise ValueError(f"Cannot write {path}: a JPEG would blur the labels. Use .png or .tif.")
    dtype = np.dtype(np.uint8) if labels or needs_downcast(image.dtype) else image.dtype
    check_format_support(path, image.replace(data=np.broadcast_to(dtype.type(0), image.shape)))
    byte_count = math.prod(image.shape) * dtype.itemsize
    if file_format in PLANAR_FORMATS and is_dask(image.data) and byte_count > get_working_memory():
        raise ValueError(f"Cannot write {path} block by block, as its size requires. Use .tif.")
    is_compressed = file_format in (zarr.FORMAT, hdf5.FORMAT, *PLANAR_FORMATS)
    if not is_compressed and get_suffix(path) != ".nii.gz":
        directory = next(parent for parent in path.resolve().parents if parent.exists())
        free_bytes = shutil.disk_usage(directory).free
        if byte_count > free_bytes:
            raise OSError(
                errno.ENOSPC,
                f"Cannot write {path}: it needs {byte_count:,} bytes, and {free_bytes:,} are free.",
            )


def _is_replaceable_by_store(path: Path) -> bool:
    return path.is_dir() and (zarr.is_store(path) or not any(path.iterdir()))


def needs_downcast(dtype: np.dtype) -> bool:
    """Return whether values of ``dtype`` are stored in the smallest dtype that holds them."""
    return dtype.kind == "b" or (dtype.kind in "iu" and dtype.itemsize == 8)


def check_format_support(path: Path, image: Image) -> None:
    """Reject an image whose shape or dtype the format of ``path`` cannot store."""
    file_format = get_format_by_suffix(path)
    find_feature = file_format.find_unsupported_feature
    if find_feature and (feature := find_feature(image)):
        alternative = ".zarr or .h5" if file_format is tiff.FORMAT else ".tif"
        raise ValueError(
            f"Cannot write {path}: a {file_format.name} cannot hold {feature}. Use {alternative}."
        )
