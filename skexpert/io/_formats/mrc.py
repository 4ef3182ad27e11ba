"""MRC and CCP4 maps, through mrcfile. Each volume of a volume stack is a series."""

import math
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._core.runtime.optional_dependencies import import_optional
from ..._core.units import get_unit_symbol
from .._raster import Raster, check_claimed_size, check_file_size
from .._region_arrays import open_raw_array, select_index
from .base import FileFormat, Series
from .frames import open_deferred, round_step

#: IMOD marks its files with a stamp and flags, which are two int32 at this offset of the header.
_IMOD_FIELDS_OFFSET = 152
_IMOD_STAMP = 1146047817
_IMOD_SIGNED_BYTES_FLAG = 1


def _import_mrcfile() -> Any:
    return import_optional("mrcfile", "MRC")


def _open_file(path: Path, header_only: bool) -> Any:
    # Much acquisition software omits the map ID or the machine stamp, about which mrcfile warns.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return _import_mrcfile().open(path, permissive=True, header_only=header_only)


def list_series(path: Path) -> list[Series]:
    """Read the header. The sections keep their stored order and orientation."""
    utils = _import_mrcfile().utils
    with _open_file(path, header_only=True) as file:
        header = file.header
    shape = tuple(map(int, utils.data_shape_from_header(header)))
    if min(shape) < 1 or header.nsymbt < 0:
        raise ValueError(f"it is not an MRC file: its header gives the shape {shape}")
    shape = (1, 1, *shape)[-4:]
    dtype = utils.data_dtype_from_header(header)
    if dtype == np.int8 and _has_unsigned_bytes(header):
        dtype = np.dtype(np.uint8)
    byte_count = math.prod(shape) * dtype.itemsize
    offset = header.nbytes + int(header.nsymbt)
    if path.suffix.lower() == ".gz":
        check_claimed_size(byte_count, path.stat().st_size)
    else:
        check_file_size(path, offset + byte_count)

    def read_level(index: int, level: int) -> Raster:
        data = open_raw_array(path, offset, shape, dtype)
        if path.suffix.lower() == ".gz":
            data = open_deferred(partial(_load_pixels, path, shape, dtype), shape, dtype)
        raster = Raster.from_region_array(select_index(data, 0, index), "ZYX")
        _read_calibration(raster, header)
        return raster

    return [Series(partial(read_level, index)) for index in range(shape[0])]


def _has_unsigned_bytes(header: Any) -> bool:
    """Return whether IMOD wrote the file with unsigned bytes, as it did before MRC2014."""
    stamp, flags = np.frombuffer(header.tobytes(), header.mode.dtype, 2, _IMOD_FIELDS_OFFSET)
    return stamp == _IMOD_STAMP and not flags & _IMOD_SIGNED_BYTES_FLAG


def _read_calibration(raster: Raster, header: Any) -> None:
    """Set the spacing, unless it is 0 or 1, which programs write for an unknown one."""
    sample_counts = [int(header.mx), int(header.my), int(header.mz)]
    steps = [
        round_step(length / count) if count > 0 else 0
        for length, count in zip(header.cella.item(), sample_counts, strict=True)
    ]
    # The columns, rows and sections may run along any of the cell's axes, numbered from 1.
    cell_axes = [int(header.mapc), int(header.mapr), int(header.maps)]
    if sorted(cell_axes) == [1, 2, 3]:
        steps = [steps[axis - 1] for axis in cell_axes]
    x_step, y_step, z_step = steps
    if x_step > 0 and y_step > 0 and not set(steps) <= {0, 1}:
        raster.pixel_size = (y_step, x_step)
        raster.section_step = z_step if z_step > 0 else None
        raster.unit = get_unit_symbol("angstrom")


def _load_pixels(path: Path, shape: tuple[int, ...], dtype: np.dtype) -> NDArray:
    with _open_file(path, header_only=False) as file:
        if file.data is None:
            raise ValueError("it is truncated")
        return file.data.view(dtype).reshape(shape)


FORMAT = FileFormat(
    name="MRC",
    suffixes=(".mrc", ".mrcs", ".map", ".rec", ".mrc.gz", ".map.gz"),
    list_series=list_series,
    import_library=_import_mrcfile,
)
