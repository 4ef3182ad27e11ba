"""MetaImage files (MHA, and MHD with a separate data file), through SimpleITK."""

import re
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..._core.lazy.regions import Region, get_region_shape
from .._raster import Raster, check_claimed_size
from .._region_arrays import RegionArray
from . import itk
from .anatomical import LPS_TO_RAS, set_anatomical_geometry
from .base import FileFormat
from .frames import open_deferred, round_step

_IMAGE_IO = "MetaImageIO"
#: The most bytes that are searched for the two header fields that SimpleITK does not report.
_MAX_HEADER_BYTES = 2**20
_COMPRESSION_FIELD = re.compile(rb"^CompressedData\s*=\s*[Tt1]", re.MULTILINE)
_DATA_FILE_FIELD = re.compile(rb"^ElementDataFile\s*=\s*(.*?)\s*$", re.MULTILINE)


def read_raster(path: Path) -> Raster:
    """Read the header. A fourth axis is time, and a pixel's components are channels."""
    reader = itk.open_reader(path, _IMAGE_IO)
    ndim = reader.GetDimension()
    if not 2 <= ndim <= 4:
        raise ValueError(f"it has {ndim} axes; expected 2, 3 or 4")
    shape = (*reader.GetSize()[::-1], reader.GetNumberOfComponents())
    dtype = itk.get_dtype(reader)
    is_compressed, data_file = _find_storage(path)
    load = partial(_load_pixels, path, shape)
    data = open_deferred(load, shape, dtype)
    if data_file and not is_compressed:
        data = RegionArray(partial(_read_region, path), shape, dtype, (*[1] * ndim, shape[-1]))
    raster = Raster(shape, dtype, "TZYX"[-ndim:] + "C", load, lambda: data)
    if data_file:
        check_claimed_size(raster.nbytes, data_file.stat().st_size)
    raster.is_color = ndim == 2 and shape[-1] == 3 and dtype == np.uint8
    spacing = np.array(reader.GetSpacing())
    if ndim > 2:
        steps = (np.reshape(reader.GetDirection(), (ndim, ndim)) * spacing)[:3, :3].T
        set_anatomical_geometry(raster, steps[::-1], reader.GetOrigin()[:3], LPS_TO_RAS)
    elif (spacing != 1).any():
        raster.pixel_size = (round_step(spacing[1]), round_step(spacing[0]))
        raster.unit = "mm"
    if ndim == 4 and spacing[3] != 1:
        raster.frame_interval = round_step(spacing[3])
    return raster


def _find_storage(path: Path) -> tuple[bool, Path | None]:
    """Return whether the pixels are compressed, and their file unless they are in several."""
    with path.open("rb") as file:
        prefix = file.read(_MAX_HEADER_BYTES)
    if not (match := _DATA_FILE_FIELD.search(prefix)):
        raise ValueError("its header has no ElementDataFile")
    name = match[1].decode(errors="surrogateescape")
    data_file = path if name.upper() == "LOCAL" else path.parent / name
    is_list = name.startswith("LIST") or "%" in name
    return bool(_COMPRESSION_FIELD.search(prefix, 0, match.start())), None if is_list else data_file


def find_member_files(path: Path) -> set[Path]:
    """Return the header and its data file, if that is a separate one."""
    data_file = _find_storage(path)[1]
    return set() if data_file in (None, path) else {path.resolve(), data_file.resolve()}


def _load_pixels(path: Path, shape: tuple[int, ...]) -> NDArray:
    return itk.read_pixels(itk.open_reader(path, _IMAGE_IO)).reshape(shape)


def _read_region(path: Path, region: Region) -> NDArray:
    reader = itk.open_reader(path, _IMAGE_IO)
    shape = get_region_shape(region[:-1])
    reader.SetExtractIndex([int(span.start) for span in reversed(region[:-1])])
    reader.SetExtractSize([int(length) for length in reversed(shape)])
    return itk.read_pixels(reader).reshape(*shape, -1)[..., region[-1]]


FORMAT = FileFormat(
    name="MetaImage",
    suffixes=(".mha", ".mhd"),
    read_raster=read_raster,
    find_member_files=find_member_files,
    import_library=itk.import_simpleitk,
)
