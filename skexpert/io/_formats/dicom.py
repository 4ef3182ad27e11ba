"""DICOM files and directories. pydicom reads the headers, and SimpleITK decompresses pixels."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .._exceptions import wrap_read_errors
from .._raster import Raster, check_claimed_size
from . import dicom_frames, itk
from .anatomical import LPS_TO_RAS, set_anatomical_geometry
from .base import FileFormat, Series
from .dicom_frames import Frame
from .dicom_pixels import find_raw_frame
from .frames import DeferredArray, open_frames, round_step

type FrameReader = Callable[[], NDArray]

_IMAGE_IO = "GDCMImageIO"
#: Transfer syntaxes.
_RLE_LOSSLESS = "1.2.840.10008.1.2.5"
_BIG_ENDIAN = "1.2.840.10008.1.2.2"
#: Frames that are at most this far apart, in millimeters, are at one position.
_POSITION_TOLERANCE_MM = 0.005
#: How far a slice may be from a regular grid, as a fraction of the distance between slices.
_GRID_TOLERANCE = 0.1


def list_series(path: Path) -> list[Series]:
    """Return each stack of a directory or file, by series number. Localizers are thumbnails."""
    return group_series(dicom_frames.list_files(path) if path.is_dir() else [path])


def are_slices(files: Sequence[Path]) -> bool:
    """Return whether ``files`` are several DICOM files, of which the first states its position."""
    if len(files) < 2 or any(file.suffix.lower() not in dicom_frames.SUFFIXES for file in files):
        return False
    with wrap_read_errors(files[0]):
        return any(frame.position for frame in dicom_frames.read_frames(files[0]))


def sort_slices(files: Sequence[Path]) -> list[Path]:
    """Return the files of one series in the order of its sections; of several, as they are."""
    with wrap_read_errors(files[0]):
        frames = [frame for file in files for frame in dicom_frames.read_frames(file)]
        if len({frame.stack_key for frame in frames}) > 1:
            return list(files)
        return [frame.path for frame in _arrange_frames(frames)[0]]


def group_series(files: Sequence[Path]) -> list[Series]:
    """Return each stack among ``files``, as `list_series` does."""
    stacks: dict[Hashable, dict[Hashable, Frame]] = {}
    for file in files:
        for frame in dicom_frames.read_frames(file):
            # Copies of a file have the same UID. Some anonymizers give it to all files.
            identity = (frame.header.get("SOPInstanceUID"), frame.position, frame.time_key)
            stacks.setdefault(frame.stack_key, {})[identity] = frame
    all_frames = [list(stack.values()) for stack in stacks.values()]
    all_frames.sort(key=lambda frames: int(frames[0].header.get("SeriesNumber") or 0))
    return [
        Series(
            partial(_read_level, frames),
            str(frames[0].header.get("SeriesDescription") or ""),
            is_thumbnail="LOCALIZER" in (frames[0].header.get("ImageType") or ()),
        )
        for frames in all_frames
    ]


def _read_level(frames: list[Frame], level: int) -> Raster:
    first = frames[0]
    if feature := _find_unsupported_feature(frames):
        raise ValueError(f"it has {feature}, which is not supported: convert it to NIfTI or TIFF")
    grid = _arrange_frames(frames)
    frames_by_rescale = {frame.rescale: frame for frame in frames}
    dtypes, component_counts = zip(*map(_describe_values, frames_by_rescale.values()), strict=True)
    dtype = np.result_type(*dtypes)
    frame_shape = (first.header.Rows, first.header.Columns, component_counts[0])
    check_claimed_size(int(np.prod(frame_shape)), first.path.stat().st_size)
    multiframe_files = {
        frame.path: DeferredArray(partial(_decode_file, frame.path))
        for frame in frames
        if frame.index
    }
    readers = [[_make_frame_reader(frame, multiframe_files) for frame in volume] for volume in grid]
    data = open_frames(
        partial(_read_frame, readers),
        (len(grid), len(grid[0])),
        frame_shape,
        np.float32 if dtype.kind == "f" else dtype,
    )
    raster = Raster.from_region_array(data, "TZYXS", is_color=frame_shape[-1] == 3)
    _read_calibration(raster, grid)
    return raster


def _describe_values(frame: Frame) -> tuple[np.dtype, int]:
    """Return the type of the rescaled values of ``frame``, and their count per pixel."""
    if frame.rescale == dicom_frames.IDENTITY_RESCALE and (raw_frame := find_raw_frame(frame)):
        return raw_frame.dtype, 1
    reader = itk.open_reader(frame.path, _IMAGE_IO)
    return itk.get_dtype(reader), reader.GetNumberOfComponents()


def _find_unsupported_feature(frames: list[Frame]) -> str | None:
    """Describe what SimpleITK would decode to wrong values without an error, or return None."""
    header = frames[0].header
    syntax = header.file_meta.get("TransferSyntaxUID")
    bit_count = header.get("BitsAllocated") or 0
    rescales = {(frame.path, frame.rescale) for frame in frames}
    if "MOSAIC" in (header.get("ImageType") or ()):
        return "slices that are tiled as a Siemens mosaic"
    if len(rescales) > len({frame.path for frame in frames}):
        return "a rescale slope per frame"
    if syntax == _RLE_LOSSLESS and header.get("SamplesPerPixel", 1) > 1 and bit_count > 8:
        return f"run-length encoded {bit_count}-bit color"
    if syntax == _BIG_ENDIAN and bit_count > 16:
        return f"big-endian {bit_count}-bit values"
    return None


def _arrange_frames(frames: list[Frame]) -> list[list[Frame]]:
    """Return the frames by time point and section. Frames at one position are time points."""
    first = frames[0]
    if first.position is None or first.orientation is None:
        has_time = {"FrameTime", "FrameTimeVector", "CineRate"} & set(first.header.dir())
        return [[frame] for frame in frames] if has_time else [frames]
    normal = np.cross(first.orientation[:3], first.orientation[3:])
    depths = np.array([frame.position for frame in frames]) @ normal
    order = np.argsort(depths)
    boundaries = np.flatnonzero(np.diff(depths[order]) > _POSITION_TOLERANCE_MM) + 1
    sections = [
        sorted((frames[index] for index in indices), key=lambda frame: frame.time_key)
        for indices in np.split(order, boundaries)
    ]
    fewest, most = min(sections, key=len), max(sections, key=len)
    if len(fewest) != len(most):
        raise ValueError(
            f"it has {len(most)} slices at the position of {most[0].path.name}, but {len(fewest)} "
            f"at that of {fewest[0].path.name}: the series is incomplete, or mixes acquisitions"
        )
    return [list(volume) for volume in zip(*sections, strict=True)]


def _read_calibration(raster: Raster, grid: list[list[Frame]]) -> None:
    """Set the spacing, frame interval and affine. A single plane keeps its stored orientation."""
    first = grid[0][0]
    if first.pixel_size:
        raster.pixel_size = (first.pixel_size[0], first.pixel_size[1])
        raster.unit = "mm"
    if len(grid[0]) > 1 and first.position and first.orientation and first.pixel_size:
        row_step = np.multiply(first.orientation[3:], first.pixel_size[0])
        column_step = np.multiply(first.orientation[:3], first.pixel_size[1])
        steps = [_compute_section_step(grid[0]), row_step, column_step]
        set_anatomical_geometry(raster, steps, first.position, LPS_TO_RAS)
    elif len(grid[0]) > 1:
        raster.section_step = abs(float(first.header.get("SpacingBetweenSlices") or 0)) or None
    if len(grid) > 1:
        interval = float(first.header.get("FrameTime") or 0)
        times = [volume[0].trigger_time for volume in grid]
        if None not in times:
            interval = interval or float(np.median(np.diff(times)))
        if interval > 0:
            raster.frame_interval = round_step(interval)
            raster.time_unit = "ms"


def _compute_section_step(volume: Sequence[Frame]) -> NDArray:
    """Return the vector between consecutive slices; reject slices that are not evenly spaced."""
    positions = np.array([frame.position for frame in volume])
    step = (positions[-1] - positions[0]) / (len(volume) - 1)
    deviations = positions - positions[0] - np.outer(range(len(volume)), step)
    if np.linalg.norm(deviations, axis=1).max() > _GRID_TOLERANCE * np.linalg.norm(step):
        distances = np.linalg.norm(np.diff(positions, axis=0), axis=1)
        index = int(distances.argmax())
        raise ValueError(
            f"{volume[index].path.name} and {volume[index + 1].path.name} are "
            f"{distances[index]:.4g} mm apart, but other slices {distances.min():.4g} mm: a slice "
            "is missing, or the series must be resampled to even steps"
        )
    return step


def _decode_file(path: Path) -> NDArray:
    """Return all frames of a file, with its rescale slope and intercept applied."""
    return itk.read_pixels(itk.open_reader(path, _IMAGE_IO))


def _make_frame_reader(frame: Frame, multiframe_files: dict[Path, DeferredArray]) -> FrameReader:
    """Return a function that reads ``frame``. It is picklable, and does not hold the header."""
    if raw_frame := find_raw_frame(frame):
        return raw_frame.read_values
    if frame.path in multiframe_files:
        return partial(multiframe_files[frame.path].__getitem__, frame.index)
    return partial(_decode_file, frame.path)


def _read_frame(readers: list[list[FrameReader]], index: tuple[int, ...]) -> NDArray:
    time, section = index
    return readers[time][section]()


FORMAT = FileFormat(
    name="DICOM",
    suffixes=dicom_frames.SUFFIXES,
    list_series=list_series,
    is_image_directory=dicom_frames.is_series_directory,
    import_library=dicom_frames.import_pydicom,
)
