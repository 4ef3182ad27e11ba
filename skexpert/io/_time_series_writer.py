"""Writing a time series: each time point to a hidden file, and then all of them to the output.

So memory holds one time point at most, an interrupted write resumes at the first missing one, and
the output's dtype can depend on the values of all. Time points that are in memory already need no
hidden files.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from .._core import geometry
from .._core.image import Image
from .._core.lazy.dask_arrays import is_dask
from .._core.validation import split_samples
from ._formats.base import TimePoints, WriteOptions
from ._formats.registry import PLANAR_FORMATS, get_format_by_suffix
from ._headers import find_series
from ._output_checks import check_output_path
from ._region_arrays import RegionArray, permute_axes, select_index, stack_arrays
from ._staging import make_marker_directory, open_staging_directory
from ._storing import check_destination, publish_image, wrap_disk_errors

_LAZY_PART_SUFFIX = ".zarr"
#: This format needs no optional dependency.
_PART_SUFFIX = ".npy"


class TimeSeriesWriter:
    """Names the file of each time point, which the caller writes as it would any image."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        #: Each time point's file, or its image in stored orientation.
        self._parts: list[Path | Image] = []
        #: The calibration of the first time point, in stored orientation and without its pixels.
        self._grid: Image | None = None

    def add_time_point(self, grid: Image) -> Path:
        """Return the path to write the next time point to. It exists if an earlier run wrote it.

        ``grid`` is that time point, or the image on whose grid it is computed.
        """
        self._check_grid(grid)
        suffix = _LAZY_PART_SUFFIX if is_dask(grid.data) else _PART_SUFFIX
        path = self._find_written_part() or self._name_part(suffix)
        self._parts.append(path)
        return path

    def add_loaded_time_point(self, image: Image) -> None:
        """Add the next time point without a file. Its pixels are a NumPy array."""
        self._check_grid(image)
        split_samples([image.data], "image")
        self._parts.append(geometry.restore_file_orientation(image))

    def _check_grid(self, grid: Image) -> None:
        """Reject a time axis, and keep the calibration if ``grid`` is the first time point's."""
        if grid.time_axis is not None:
            raise ValueError(f"A time point cannot have a time axis itself, but got {grid}.")
        if self._grid is None:
            placeholder = np.broadcast_to(np.uint8(0), grid.spatial_shape)
            self._grid = geometry.restore_file_orientation(grid.result(placeholder))

    def reuse_time_point(self) -> bool:
        """Add the next time point if an earlier run wrote it, and return whether one did."""
        if path := self._find_written_part():
            self._parts.append(path)
        return path is not None

    def _find_written_part(self) -> Path | None:
        paths = map(self._name_part, (_PART_SUFFIX, _LAZY_PART_SUFFIX))
        return next(filter(Path.exists, paths), None)

    def _name_part(self, suffix: str) -> Path:
        return self._directory / f"{len(self._parts)}{suffix}"

    def open_parts(self) -> tuple[Image, RegionArray]:
        """Return the first time point and the pixels of all, in stored orientation."""
        assert self._grid is not None
        images = list(map(_open_part, self._parts))
        arrays = [image.data for image in images]
        for time, array in enumerate(arrays):
            if array.shape != arrays[0].shape:
                raise ValueError(
                    "The time points of a series have one shape, but the first has "
                    f"{arrays[0].shape} and time point {time} has {array.shape}."
                )
        data = stack_arrays(arrays)
        first = self._grid.result(select_index(data, 0, 0), images[0].channel_axis)
        return first.replace(channel_names=images[0].channel_names), data


def _open_part(part: Path | Image) -> Image:
    """Return a time point's channels, and its pixels as a `RegionArray`."""
    if isinstance(part, Image):
        return part.replace(data=RegionArray(part.data.__getitem__, part.shape, part.dtype))
    raster = find_series(part)[0].read_level(0)
    axes = str(raster.axes)
    order = [axes.index(letter) for letter in "ZYXC" if letter in axes]
    data = permute_axes(raster.open_pixels(), order)
    names = None if raster.channel_names is None else tuple(raster.channel_names)
    return Image(data, channel_axis=-1 if "C" in axes else None, channel_names=names)


@contextmanager
def open_time_series_writer(
    path: Path,
    interval: float | None,
    unit: str | None,
    is_labels: bool,
    resume: str | None = None,
    ome_zarr_version: str = "0.4",
) -> Iterator[TimeSeriesWriter]:
    """Yield a writer, and join its time points into ``path`` if the block ends without an error.

    ``interval`` and ``unit`` are as for `TimeSeries`, and the others as for `write_image`.
    """
    check_output_path(path)
    check_destination(path, ome_zarr_version)
    if (file_format := get_format_by_suffix(path)) in PLANAR_FORMATS:
        raise ValueError(
            f"Cannot write {path}: a {file_format.name} cannot hold a time series. Use .tif."
        )
    key = None if resume is None else (resume, "time series")
    with wrap_disk_errors(path), open_staging_directory(path, key) as job_directory:
        writer = TimeSeriesWriter(make_marker_directory(job_directory))
        yield writer
        first, data = writer.open_parts()
        options = WriteOptions(
            path.name,
            ome_zarr_version=ome_zarr_version,
            is_labels=is_labels,
            time_points=TimePoints(data, interval, unit),
        )
        publish_image(path, first, options, job_directory)
