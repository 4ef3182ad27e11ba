"""NIfTI-1 and NIfTI-2 files. Their axes (x, y, z, time, channel) are read in reverse order."""

import gzip
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ..._core.image import Image
from ..._core.lazy.regions import Region, get_region_shape
from ..._core.runtime.optional_dependencies import import_optional
from ..._core.units import (
    MICROMETER,
    MICROSECOND,
    convert_length,
    convert_to_seconds,
    get_time_symbol,
    get_unit_symbol,
)
from .._nifti_geometry import NiftiGeometry
from .._raster import Raster, check_claimed_size, check_file_size
from .._region_arrays import (
    RegionArray,
    iter_contiguous_blocks,
    map_pixels,
    open_raw_array,
    permute_axes,
    select_range,
    stack_arrays,
)
from .base import FileFormat, TimePoints, WriteOptions

#: The spatial unit, by its code in ``xyzt_units``.
_UNIT_BY_CODE = {1: "m", 2: "mm", 3: MICROMETER}
_SPATIAL_UNIT_MASK = 0b111
_TIME_UNIT_BY_CODE = {8: "s", 16: "ms", 24: MICROSECOND}
_TIME_UNIT_MASK = 0b111000
_TIME_SERIES_INTENT_CODE = 2001
#: The distance between the points at which a lazy read can enter a gzip stream, in bytes.
_SEEK_POINT_SPACING = 2**20
_GZIP_READ_BYTES = 2**24
_MAX_NIFTI1_LENGTH = 2**15 - 1
#: Reorders an affine's columns between (x, y, z) and (section, row, column) indices.
_REVERSED_COLUMNS = [2, 1, 0, 3]


def _import_nibabel() -> Any:
    return import_optional("nibabel", "NIfTI")


def _is_compressed(name: str) -> bool:
    return name.lower().endswith(".gz")


def read_raster(path: Path) -> Raster:
    """Read the header. All axes after the third hold channels, except in ``as_time_series``."""
    is_compressed = _is_compressed(path.name)
    header = _read_header(path, is_compressed)
    width, height, depth, *channel_shape = (*map(int, header.get_data_shape()), 1, 1)
    shape: tuple[int, ...] = (math.prod(channel_shape), depth, height, width)
    dtype = header.get_data_dtype()
    offset = int(header.get_data_offset())
    if is_color := dtype.names is not None:
        shape = (*shape, len(dtype.names))
        dtype = np.dtype(np.uint8)
    byte_count = math.prod(shape) * dtype.itemsize
    if is_compressed:
        check_claimed_size(byte_count, path.stat().st_size)
    else:
        check_file_size(path, offset + byte_count)
    slope, intercept = header.get_slope_inter()
    is_scaled = not is_color and slope is not None and (slope, intercept) != (1, 0)

    def get_pixels(lazy: bool) -> Any:
        data: Any = open_raw_array(path, offset, shape, dtype)
        if is_compressed:
            data = (_open_gzip if lazy else _load_gzip)(path, offset, shape, dtype)
        elif not lazy:
            data = data[:]
        if not is_scaled:
            return data
        # With a last axis of length one, a region is scaled without reading the rest of its rows.
        data = permute_axes(data, [0, 1, 2, 3, None])
        return permute_axes(map_pixels(partial(_scale_values, slope, intercept), data), range(4))

    raster = Raster(
        shape,
        np.promote_types(dtype, np.float32) if is_scaled else dtype,
        "CZYXS"[: len(shape)],
        partial(get_pixels, lazy=False),
        partial(get_pixels, lazy=True),
        is_color=is_color,
        has_alpha=is_color and shape[-1] == 4,
        quantization_step=abs(slope) if is_scaled and dtype.kind in "iu" else 0,
    )
    _read_calibration(raster, header)
    if channel_shape[0] > 1:
        raster.as_time_series = _describe_time_series(raster, header, channel_shape[0])
    return raster


def _describe_time_series(raster: Raster, header: Any, time_count: int) -> Raster:
    """Return ``raster`` with the file's fourth axis as time, and only later ones as channels."""
    channel_count = raster.shape[0] // time_count

    def split_first_axis(data: Any) -> Any:
        starts = range(0, raster.shape[0], time_count)
        return stack_arrays([select_range(data, 0, slice(i, i + time_count)) for i in starts])

    unit = _TIME_UNIT_BY_CODE.get(header["xyzt_units"] & _TIME_UNIT_MASK)
    step = float(f"{header['pixdim'][4]:.6g}")
    interval = step if unit and 0 < step < math.inf else None
    # ITK and FSL write a step of one second for any fourth axis, as for several MR contrasts.
    has_true_interval = interval is not None and (interval, unit) != (1, "s")
    return replace(
        raster,
        shape=(channel_count, time_count, *raster.shape[1:]),
        axes="CT" + str(raster.axes)[1:],
        load_pixels=lambda: split_first_axis(raster.load_pixels()),
        open_pixels=lambda: split_first_axis(raster.open_pixels()),
        frame_interval=interval,
        time_unit=unit,
        axes_ambiguous=not (has_true_interval or header["intent_code"] == _TIME_SERIES_INTENT_CODE),
    )


def _read_header(path: Path, is_compressed: bool) -> Any:
    nibabel = _import_nibabel()
    with gzip.open(path) if is_compressed else path.open("rb") as file:
        prefix = file.read(nibabel.Nifti2Header.sizeof_hdr)
    for header_class in (nibabel.Nifti1Header, nibabel.Nifti2Header):
        if header_class.may_contain_header(prefix):
            # nibabel's checks would replace a voxel size of 0, which means unknown, with 1.
            header = header_class(prefix[: header_class.sizeof_hdr], check=False)
            has_pixels = min(header.get_data_shape()) > 0
            if has_pixels and header.get_data_offset() >= header_class.sizeof_hdr:
                return header
    raise ValueError("it is truncated, or does not start with a valid NIfTI header")


def _scale_values(slope: float, intercept: float, block: NDArray) -> NDArray:
    values = np.multiply(block, slope, dtype=np.float64)
    values += intercept
    return values.astype(np.promote_types(block.dtype, np.float32), copy=False)


def _load_gzip(path: Path, offset: int, shape: Sequence[int], dtype: np.dtype) -> NDArray:
    """Decompress the array that starts at byte ``offset`` of a gzip stream."""
    data = np.empty(shape, dtype)
    buffer = data.reshape(-1).view(np.uint8).data
    with gzip.open(path) as file:
        file.seek(offset)
        byte_count = sum(
            file.readinto(buffer[start : start + _GZIP_READ_BYTES])
            for start in range(0, len(buffer), _GZIP_READ_BYTES)
        )
        file.read(1)  # gzip verifies the checksum only at the end of the stream.
    if byte_count < data.nbytes:
        raise ValueError("it is truncated")
    return data


def _open_gzip(path: Path, offset: int, shape: Sequence[int], dtype: np.dtype) -> RegionArray:
    """Index a gzip stream in one pass, and return the array at ``offset`` for random access."""
    indexed_gzip = import_optional("indexed_gzip", "Reading a .nii.gz file lazily")
    file = indexed_gzip.IndexedGzipFile(
        str(path), spacing=_SEEK_POINT_SPACING, buffer_size=_SEEK_POINT_SPACING
    )
    file.build_full_index()
    if not file.pread(1, offset + math.prod(shape) * dtype.itemsize - 1):
        raise ValueError("it is truncated")
    read_region = partial(_read_gzip_region, file, offset, shape, dtype)
    rows_per_chunk = max(_SEEK_POINT_SPACING // (math.prod(shape[3:]) * dtype.itemsize), 1)
    return RegionArray(read_region, shape, dtype, (1, 1, rows_per_chunk, *shape[3:]))


def _read_gzip_region(
    file: Any, offset: int, shape: Sequence[int], dtype: np.dtype, region: Region
) -> NDArray:
    out = np.empty(get_region_shape(region), dtype)
    row_bytes = math.prod(shape[3:]) * dtype.itemsize
    for channel, section in itertools.product(*map(range, out.shape[:2])):
        plane_index = (region[0].start + channel) * shape[1] + region[1].start + section
        first_row = plane_index * shape[2] + region[2].start
        rows = file.pread(out.shape[2] * row_bytes, offset + first_row * row_bytes)
        out[channel, section] = np.frombuffer(rows, dtype).reshape(-1, *shape[3:])[:, *region[3:]]
    return out


def _get_unit(header: Any) -> str | None:
    return _UNIT_BY_CODE.get(header["xyzt_units"] & _SPATIAL_UNIT_MASK)


def _read_calibration(raster: Raster, header: Any) -> None:
    """Set the spacing, unit and affine of ``raster``."""
    voxel_sizes = np.abs(header["pixdim"][1:4])
    raster.unit = _get_unit(header)
    if header["sform_code"] or header["qform_code"]:
        geometry = NiftiGeometry.from_header(header)
        raster.nifti_geometry = geometry
        raster.affine = geometry.affine[:, _REVERSED_COLUMNS]
        raster.is_anatomical = True
        voxel_sizes = np.linalg.norm(geometry.affine[:3, :3], axis=0)
    x_step, y_step, z_step = (float(f"{size:.6g}") for size in voxel_sizes)
    if min(x_step, y_step) > 0 and (raster.unit or (x_step, y_step, z_step) != (1, 1, 1)):
        raster.pixel_size = (y_step, x_step)
        raster.section_step = z_step or None
        raster.unit = raster.unit or ("mm" if raster.is_anatomical else None)


def write_file(path: Path, image: Image, options: WriteOptions) -> None:
    """Write a stack. Without an affine it has no orientation, and ITK positions it as a TIFF."""
    nibabel = _import_nibabel()
    data, _ = options.arrange_pixels(image, "CTZYX")
    shape = data.shape[::-1]
    header = nibabel.Nifti1Header() if max(shape) <= _MAX_NIFTI1_LENGTH else nibabel.Nifti2Header()
    header.set_data_shape(shape)
    header.set_data_dtype(image.dtype)
    header.set_slope_inter(1, 0)
    header.set_data_offset(header.single_vox_offset)
    if not _copy_input_geometry(header, image):
        _set_geometry(header, image)
    if options.time_points:
        _set_frame_interval(header, options.time_points)

    with path.open("wb") as raw_file:
        file: IO[bytes] | gzip.GzipFile = raw_file
        if _is_compressed(options.final_name):
            file = gzip.GzipFile("", "wb", compresslevel=1, fileobj=raw_file, mtime=0)
        with file:
            header.write_to(file)
            for block in iter_contiguous_blocks(data):
                file.write(block.data)


def _set_frame_interval(header: Any, time_points: TimePoints) -> None:
    """Declare the fourth axis as time. An unknown interval is 0, and a longer unit is converted."""
    interval = time_points.interval
    unit = get_time_symbol(time_points.unit)
    if unit not in _TIME_UNIT_BY_CODE.values():
        interval, unit = convert_to_seconds(interval, unit), "s"
    header["xyzt_units"] |= next(code for code, name in _TIME_UNIT_BY_CODE.items() if name == unit)
    header["pixdim"][4] = interval or 0
    if interval is None or (interval, unit) == (1, "s"):
        header["intent_code"] = _TIME_SERIES_INTENT_CODE


def _copy_input_geometry(header: Any, image: Image) -> bool:
    """Repeat the geometry of the file that ``image`` derives from; return whether it applies."""
    geometry = image.file_geometry
    if not isinstance(geometry, NiftiGeometry) or image.affine is None:
        return False
    input_unit = _get_unit(geometry.header)
    if (get_unit_symbol(image.unit) or "mm") != (input_unit or "mm"):
        return False
    # Without a unit, a spacing of 1 would read as unknown.
    needs_unit = input_unit is None and image.spacing == (1, 1, 1)
    shape = header.get_data_shape()
    if len(geometry.header.get_data_shape()) == 2 and shape[2:] == (1,):
        header.set_data_shape(shape[:2])
    if not geometry.copy_to_header(header, image.affine[:, _REVERSED_COLUMNS]):
        header.set_data_shape(shape)
        return False
    header["xyzt_units"] = geometry.header["xyzt_units"] & _SPATIAL_UNIT_MASK
    if needs_unit and image.unit:
        header.set_xyzt_units("mm")
    return True


def _set_geometry(header: Any, image: Image) -> None:
    """Set the unit, and both forms from ``image.affine`` or else pixdim from ``image.spacing``."""
    scale = 1.0
    unit = get_unit_symbol(image.unit)
    if unit and (image.spacing or image.affine is not None):
        nearest_unit = "mm" if convert_length(1, unit, "mm") >= 1 else MICROMETER
        code = next(code for code, name in _UNIT_BY_CODE.items() if name in (unit, nearest_unit))
        header["xyzt_units"] = code
        scale = convert_length(1, unit, _UNIT_BY_CODE[code])
    if image.affine is not None:
        affine = np.diag([scale] * 3 + [1]) @ image.affine[:, _REVERSED_COLUMNS]
        header.set_qform(affine, "scanner")
        header.set_sform(affine, "scanner")
    elif image.spacing:
        header["pixdim"][1:4] = np.multiply(image.spacing[::-1], scale)


FORMAT = FileFormat(
    name="NIfTI",
    suffixes=(".nii", ".nii.gz"),
    read_raster=read_raster,
    write_file=write_file,
    import_library=_import_nibabel,
)
