"""NumPy's NPY files. The metadata follows the pixels as a second array, which holds JSON text."""

import json
import math
from functools import partial
from pathlib import Path

import numpy as np
from numpy.lib import format as npy_format

from ..._core.image import Image
from .._raster import Raster, check_file_size
from .._region_arrays import iter_contiguous_blocks, load_raw_array, open_raw_array, permute_axes
from .attributes import decode_attributes, encode_attributes
from .base import FileFormat, WriteOptions

#: Distinguishes the metadata from a second array that the user saved.
_METADATA_PREFIX = b"skexpert:"
_NPY_HEADER_BYTES = 128
_MAX_METADATA_BYTES = 2**16


def read_raster(path: Path) -> Raster:
    """Read the header, and the metadata if `write_file` stored any."""
    with path.open("rb") as file:
        if npy_format.read_magic(file) == (1, 0):
            shape, is_fortran_order, dtype = npy_format.read_array_header_1_0(file)
        else:
            shape, is_fortran_order, dtype = npy_format.read_array_header_2_0(file)
        if dtype.kind not in "biuf":
            raise ValueError(f"it holds {dtype}, not real numbers")
        data_start = file.tell()
        data_end = data_start + math.prod(shape) * dtype.itemsize
        check_file_size(path, data_end)
        file.seek(data_end)
        trailer = file.read(_MAX_METADATA_BYTES)
    data = open_raw_array(path, data_start, shape[::-1] if is_fortran_order else shape, dtype)
    if is_fortran_order:
        data = permute_axes(data, range(len(shape))[::-1])
    raster = Raster.from_region_array(data, None)
    if not is_fortran_order:
        raster.load_pixels = partial(load_raw_array, path, data_start, shape, dtype)
    if 0 < len(trailer) < _NPY_HEADER_BYTES + len(_METADATA_PREFIX):
        raise ValueError("it is truncated after its pixels")
    _, prefix, text = trailer.partition(_METADATA_PREFIX)
    if prefix:
        try:
            decode_attributes(raster, json.loads(text))
        except json.JSONDecodeError:
            raise ValueError("it is truncated after its pixels") from None
    return raster


def write_file(path: Path, image: Image, options: WriteOptions) -> None:
    """Write the pixels, then the metadata."""
    data, _ = options.arrange_pixels(image)
    header = {"descr": data.dtype.str, "fortran_order": False, "shape": data.shape}
    attributes = encode_attributes(image, options.time_points)
    with path.open("wb") as file:
        npy_format.write_array_header_1_0(file, header)
        for block in iter_contiguous_blocks(data):
            file.write(block.data)
        np.save(file, np.bytes_(_METADATA_PREFIX + json.dumps(attributes).encode()))


FORMAT = FileFormat(name="NPY", suffixes=(".npy",), read_raster=read_raster, write_file=write_file)
