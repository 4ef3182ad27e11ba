"""The opened files of one image, from which it or any of its time points is read."""

import math
import os
import uuid
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import NDArray

from .._core import geometry
from .._core.image import Image
from .._core.lazy.regions import CHUNK_GROUP_MEMORY_FRACTION, Region, get_working_memory
from .._core.runtime.optional_dependencies import import_optional
from .._core.typing import Array
from ._assembly import (
    build_image,
    build_time_stack,
    concatenate_channels,
    recalibrate_frames,
    stack_sections,
)
from ._axes import apply_exif_orientation, arrange_axes
from ._channel_names import filter_channel_names
from ._decode_cache import cache_decoded_chunks
from ._exceptions import wrap_read_errors
from ._formats import dicom, zarr
from ._formats.registry import detect_format, find_member_files
from ._headers import HeaderReader, check_index
from ._paths import PathLike, find_images, select_section_files
from ._raster import CalibrationWarning, Raster
from ._region_arrays import RegionArray, permute_axes, select_channels, select_range
from ._samples.errors import TIME, SampleSelectionError
from ._urls import convert_to_path

type Paths = PathLike | Sequence[PathLike]

#: The approximate number of values in a Dask chunk, unless the file has chunks of its own.
_DASK_CHUNK_ELEMENT_COUNT = 2**21
#: Dask's graphs are slow beyond this number of chunks.
_MAX_CHUNK_COUNT = 2**16


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read an image. The fields without a comment are as for `read_image`."""

    header_reader: HeaderReader
    #: Converts stored values to intensities or labels.
    interpret_values: Callable[[Raster, Array], Array]
    lazy: bool | int | None
    time: int | None = None
    #: Whether the time points are to be read one at a time, so that ``lazy`` applies to each.
    by_time_point: bool = False
    reorient: bool = True
    spacing: Sequence[float] | float | None = None
    unit: str | None = None


@dataclass(frozen=True)
class _OpenFile:
    """A file's metadata, and its pixels with the axes (time and sections, Y, X, channels)."""

    path: Path
    raster: Raster
    data: Array

    def get_sections(self, time: int | None) -> Array:
        """Return the sections of one time point, or of all if ``time`` is None."""
        if time is None:
            return self.data
        count = self.raster.section_count
        return select_range(self.data, 0, slice(time * count, (time + 1) * count))


class ImageSource:
    """Opens one file or stack per item of ``channel_paths``, whose channels are concatenated.

    Decisions that depend on the values, such as whether colors are gray, are made once for all
    time points.

    Attributes
    ----------
    raster : Raster
        The metadata of the first file.
    """

    def __init__(self, channel_paths: Sequence[Paths], options: ReadOptions) -> None:
        file_groups = [list_section_files(path) for path in channel_paths]
        if not (file_groups and all(file_groups)):
            raise ValueError("There are no files to read: the list is empty.")
        first_files = [files[0] for files in file_groups]
        if first_files[1:] and first_files[1].resolve() in find_member_files(first_files[0]):
            raise ValueError(
                f"{first_files[0]} and {first_files[1].name} are parts of one image by their "
                "metadata: name either alone, which reads all the channels."
            )
        if options.time is not None:
            check_index(options.time, "time")
        self._options = options
        self._lazy = options.lazy
        self._file_count = sum(map(len, file_groups))
        self._has_warned = False
        self._stacks = [self._open_stack(files) for files in file_groups]
        self.raster = self._stacks[0][0].raster
        if options.by_time_point:
            self._check_time_counts()

    def read_image(self, time: int | None = None) -> Image:
        """Read one time point if ``by_time_point`` is set, and otherwise the whole image."""
        options = self._options
        images = [self._read_stack(files, time) for files in self._stacks]
        self._has_warned = True
        image = concatenate_channels(images, [files[0].path for files in self._stacks])
        has_channels = image.n_channels > 1
        data = image.data if has_channels else permute_axes(image.data, range(image.ndim - 1))
        if self._lazy:
            data = _wrap_in_dask(data, self.raster.is_chunked and self._file_count == 1)
        else:  # A time point must not share memory with the loaded file.
            is_shared = options.by_time_point and isinstance(data, np.ndarray)
            data = np.array(data, order="C") if is_shared else np.ascontiguousarray(data)
        image = image.replace(data=data, channel_axis=-1 if has_channels else None)
        if options.spacing is None:
            return image.replace(unit=options.unit or image.unit)
        if image.time_axis and np.size(options.spacing) == 2:
            return recalibrate_frames(image, options.spacing, options.unit)
        return geometry.recalibrate_image(image, options.spacing, options.unit)

    def _check_time_counts(self) -> None:
        first, *others = (file for files in self._stacks for file in files)
        for other in others:
            if other.raster.time_count != first.raster.time_count:
                raise ValueError(
                    f"{first.path} has {first.raster.time_count} time point(s), but {other.path} "
                    f"has {other.raster.time_count}."
                )

    def _open_stack(self, files: list[Path]) -> list[_OpenFile]:
        header_reader = self._options.header_reader
        if dicom.are_slices(files):
            # The slices are one image, with the order and geometry that their headers state.
            with wrap_read_errors(files[0]):
                all_series = dicom.group_series([file.absolute() for file in files])
            self._file_count -= len(files) - 1
            header_reader = replace(header_reader, find_series=lambda _: all_series)
            return [self._open_file(files[0], header_reader)]
        first = self._open_file(files[0], header_reader)
        if len(files) == 1 or first.raster.member_files.issuperset(map(Path.resolve, files)):
            return [first]  # The first file of a multi-file image includes the others.
        return [first, *(self._open_file(file, header_reader) for file in files[1:])]

    def _open_file(self, file: Path, header_reader: HeaderReader) -> _OpenFile:
        options = self._options
        raster = header_reader.read_header(file)
        self._check_time_selection(raster, file)
        total_bytes = raster.nbytes * (1 if raster.member_files else self._file_count)
        reads_all = options.time is None and not options.by_time_point
        byte_count = total_bytes if reads_all else total_bytes // raster.time_count
        if not isinstance(self._lazy, bool):
            self._lazy = self._should_read_lazily(byte_count, detect_format(file) is zarr.FORMAT)
        if not self._lazy and byte_count > _get_total_memory():
            raise MemoryError(f"{file} does not fit in memory: it can be read lazily.")
        is_small = total_bytes <= CHUNK_GROUP_MEMORY_FRACTION * get_working_memory()
        loads_file = byte_count == total_bytes or (options.by_time_point and is_small)
        with wrap_read_errors(file):
            data = _get_stored_pixels(raster, file, loads_file and not self._lazy)
            if options.time is not None and raster.time_count > 1:
                span = slice(options.time, options.time + 1)
                data = select_range(data, str(raster.axes).index("T"), span)
                raster.shape = data.shape
            data = arrange_axes(raster, data)
            if options.reorient:
                data = apply_exif_orientation(raster, data)
            data = options.interpret_values(raster, data)
        names = raster.channel_names if options.header_reader.n_channels != 0 else None
        raster.channel_names = filter_channel_names(names, data.shape[-1])
        return _OpenFile(file, raster, data)

    def _check_time_selection(self, raster: Raster, file: Path) -> None:
        time = self._options.time
        if time is not None and time >= raster.time_count:
            raise SampleSelectionError(
                t"{TIME} is {time}, but {file} has only {raster.time_count} time point(s), counted "
                t"from 0."
            )
        is_volume_series = raster.time_count > 1 and raster.section_count > 1
        if is_volume_series and time is None and not self._options.by_time_point:
            raise SampleSelectionError(
                t"{file} holds a stack at each of {raster.time_count} time points (shape "
                t"{raster.shape}, axes {raster.axes}): select one with {TIME}. "
                t"skexpert.io.read_time_series reads them all."
            )

    def _should_read_lazily(self, byte_count: int, is_zarr: bool) -> bool:
        threshold = self._lazy
        if threshold is None:
            threshold = 0 if is_zarr else _get_total_memory() // 2
        return byte_count > threshold and find_spec("dask") is not None

    def _read_stack(self, files: list[_OpenFile], time: int | None) -> Image:
        """Read one file or a stack of them, as an image that always has a channel axis."""
        first = files[0]
        raster = replace(first.raster)
        data = first.get_sections(time)
        if len(files) > 1:
            sections = [_order_channels(file, time, first.raster, raster) for file in files]
            is_image = self._options.header_reader.n_channels != 0
            data = stack_sections(sections, [file.path for file in files], is_image)
            raster.affine = raster.origin = None
            raster.is_anatomical = False
        is_time_stack = time is None and raster.time_count > 1
        messages = [f"{first.path} {warning}" for warning in raster.calibration_warnings]
        if raster.pixel_size and len({file.raster.pixel_size for file in files}) > 1:
            messages.append(f"The files from {first.path} on differ in pixel size.")
            raster.pixel_size = None
        elif raster.pixel_size and data.shape[0] > 1 and not (raster.section_step or is_time_stack):
            messages.append(
                f"{first.path} has a pixel size, {raster.pixel_size} {raster.unit or ''}, but no "
                "distance between sections, so its spacing is unknown until you give it."
            )
            raster.pixel_size = None
        if self._options.spacing is None and not self._has_warned:
            for message in messages:
                warnings.warn(message, CalibrationWarning, stacklevel=4)
        with wrap_read_errors(first.path):
            build = build_time_stack if is_time_stack else build_image
            return build(raster, data, self._options.reorient)


@cache
def _get_total_memory() -> int:
    """Return the machine's memory in bytes. Querying it takes as long as reading a small file."""
    return psutil.virtual_memory().total


def _order_channels(file: _OpenFile, time: int | None, first: Raster, stack: Raster) -> Array:
    """Return a section with its channels in the order of ``first``.

    If its channels have other names, those of ``stack`` are cleared.
    """
    section = file.get_sections(time)
    names = file.raster.channel_names
    if not (first.channel_names and names) or names == first.channel_names:
        return section
    if set(names) == set(first.channel_names):
        return select_channels(section, [names.index(name) for name in first.channel_names])
    stack.channel_names = None
    return section


def list_section_files(path: Paths) -> list[Path]:
    """Return the files of one image or stack, in the order of its sections."""
    if isinstance(path, str | os.PathLike):
        return select_section_files(find_images(path))
    return [convert_to_path(file) for file in path]


def _get_stored_pixels(raster: Raster, file: Path, load: bool) -> Array:
    if load:
        data = raster.load_pixels()
        return data.astype(data.dtype.newbyteorder("="), copy=False)
    stored = raster.open_pixels()
    read_region = partial(_read_region_of_file, file, stored)
    return RegionArray(read_region, stored.shape, stored.dtype, stored.chunks)


def _read_region_of_file(file: Path, data: RegionArray, region: Region) -> NDArray:
    with wrap_read_errors(file):
        return data[region]


def _wrap_in_dask(data: RegionArray, is_chunked: bool) -> Array:
    """Return a Dask array whose chunks are groups of the chunks of ``data``.

    If the file ``is_chunked`` for random access, its own chunks are kept.
    """
    dask_array = import_optional("dask.array", "Reading lazily")
    size = math.prod(data.shape)
    target_size = 1 if is_chunked else _DASK_CHUNK_ELEMENT_COUNT
    min_chunk_size = max(target_size, size // _MAX_CHUNK_COUNT)
    chunks = list(data.chunks)
    while math.prod(chunks) < min(min_chunk_size, size):
        split_axes = [axis for axis, length in enumerate(data.shape) if chunks[axis] < length]
        axis = min(reversed(split_axes), key=chunks.__getitem__)
        chunks[axis] = min(2 * chunks[axis], data.shape[axis])
    return dask_array.from_array(
        cache_decoded_chunks(data),
        tuple(chunks),
        name=f"read-{uuid.uuid4().hex}",
        fancy=False,
        meta=np.empty((0,) * data.ndim, data.dtype),
    )
