"""The supported formats, and finding the format of a path."""

import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from .._exceptions import ImageReadError, wrap_read_errors
from .._header_cache import cache_by_file
from .._urls import is_url
from . import (
    bmp,
    czi,
    dicom,
    hdf5,
    jpeg,
    lif,
    metaimage,
    mrc,
    nd2,
    nifti,
    npy,
    nrrd,
    png,
    tiff,
    zarr,
)
from .base import FileFormat

_ALL_FORMATS = (
    tiff.FORMAT,
    png.FORMAT,
    jpeg.FORMAT,
    nifti.FORMAT,
    hdf5.FORMAT,
    zarr.FORMAT,
    npy.FORMAT,
    bmp.FORMAT,
    czi.FORMAT,
    nd2.FORMAT,
    lif.FORMAT,
    dicom.FORMAT,
    nrrd.FORMAT,
    metaimage.FORMAT,
    mrc.FORMAT,
)
#: The format of each suffix.
FORMATS = {suffix: file_format for file_format in _ALL_FORMATS for suffix in file_format.suffixes}
_DOUBLE_SUFFIXES = [suffix for suffix in FORMATS if suffix.count(".") > 1]
#: The formats that hold one 2-D image without calibration.
PLANAR_FORMATS = (png.FORMAT, jpeg.FORMAT, bmp.FORMAT)
#: The read-only formats that may have a patient orientation.
_MEDICAL_FORMATS = (dicom.FORMAT, nrrd.FORMAT, metaimage.FORMAT)
#: The formats' names, enumerated for messages.
FORMAT_NAMES = f"{', '.join(each.name for each in _ALL_FORMATS[:-1])} or {_ALL_FORMATS[-1].name}"
#: Listing, pairing and reading split each file's name dozens of times.
_CACHED_NAME_COUNT = 2**15

_is_store = cache_by_file(zarr.is_store)


def get_suffix(path: Path) -> str:
    """Return the extension of ``path`` in lower case; one like ``.nii.gz`` counts as one."""
    return _split_name(path.name)[1]


def get_stem(path: Path) -> str:
    """Return the name of ``path`` without its image extension and a preceding ``.ome``."""
    return _split_name(path.name)[0]


@lru_cache(_CACHED_NAME_COUNT)
def _split_name(name: str) -> tuple[str, str]:
    """Return the results of `get_stem` and `get_suffix` for a file's ``name``."""
    double_suffixes = filter(name.lower().lstrip(".").endswith, _DOUBLE_SUFFIXES)
    suffix = next(double_suffixes, None) or Path(name).suffix.lower()
    if suffix not in FORMATS:
        return name, suffix
    return re.sub(r"\.ome$", "", name[: -len(suffix)], flags=re.IGNORECASE), suffix


def has_image_suffix(path: Path) -> bool:
    """Return whether ``path`` has the extension of a supported format."""
    return get_suffix(path) in FORMATS


def is_image(path: Path) -> bool:
    """Return whether an existing ``path`` is one image, rather than a directory or other file."""
    return _find_directory_format(path) is not None if path.is_dir() else has_image_suffix(path)


def _find_directory_format(directory: Path) -> FileFormat | None:
    """Return the format in which ``directory`` is one image, or None."""
    for file_format in _ALL_FORMATS:
        if file_format.is_image_directory and file_format.is_image_directory(directory):
            return file_format
    return None


def find_container(path: Path) -> Path:
    """Return the HDF5 file or outermost Zarr store that contains ``path``, or else ``path``."""
    while _is_store(parent := path.parent) and parent != path:
        path = parent
    return hdf5.split_dataset_path(path)[0]


def find_member_files(path: Path) -> set[Path]:
    """Return the resolved files of a multi-file image, or an empty set for any other image."""
    file_format = FORMATS.get(get_suffix(find_container(path)))
    if file_format and file_format.find_member_files:
        # Reading the image reports any error.
        with suppress(OSError, ImageReadError), wrap_read_errors(path):
            return file_format.find_member_files(path)
    return set()


def detect_format(path: Path) -> FileFormat:
    """Return the format of an existing image, which may be inside an HDF5 file or Zarr store."""
    if is_url(path):
        return zarr.FORMAT
    if path.is_dir() and (file_format := _find_directory_format(path)):
        return file_format
    return get_format_by_suffix(hdf5.split_dataset_path(path)[0])


def choose_result_suffix(path: Path) -> str:
    """Return the extension for results of the existing image ``path``: that of its own format.

    For a read-only format, it is NIfTI's if the image has a patient orientation, or else TIFF's.
    """
    file_format = detect_format(path)
    if file_format.write_file:
        return ".nii.gz" if get_suffix(path) == ".nii.gz" else file_format.suffixes[0]
    if file_format in _MEDICAL_FORMATS:
        # Reading the image reports any error.
        with suppress(ImageReadError), wrap_read_errors(path):
            all_series = file_format.find_series(path.absolute())
            if any(series.read_level(0).is_anatomical for series in all_series):
                return ".nii.gz"
    return tiff.FORMAT.suffixes[0]


def get_format_by_suffix(path: Path) -> FileFormat:
    """Return the format that the extension of ``path`` denotes."""
    if not has_image_suffix(path):
        raise ValueError(f"{path} is not named as a {FORMAT_NAMES} file ({', '.join(FORMATS)}).")
    return FORMATS[get_suffix(path)]
