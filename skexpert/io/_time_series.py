"""Time series as sequences of Images, and the list of a file's series."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from .._core.image import Image
from ._exceptions import wrap_read_errors
from ._headers import HeaderReader, find_series, list_image_indices
from ._paths import PathLike
from ._read import open_image, open_labels
from ._source import Paths, list_section_files


class TimeSeries(Sequence[Image]):
    """The images of consecutive time points, which may be read or computed only when indexed.

    `write_image` and `write_labels` write it one time point at a time, with a time axis.

    Parameters
    ----------
    images : sequence of Image
        The time points. They have one shape and one calibration.
    interval : float, optional
        The time between consecutive images. None means unknown.
    unit : str, optional
        The unit of ``interval``, such as "s" or "min".

    Examples
    --------
    >>> import numpy as np
    >>> from skexpert import Image
    >>> from skexpert.io import TimeSeries
    >>> series = TimeSeries([Image(np.full((4, 4), time)) for time in range(6)], 30, "s")
    >>> masks = series[::2].map(lambda image: image.result(image > 1))
    >>> masks.interval, [int(mask.sum()) for mask in masks]
    (60.0, [0, 16, 16])
    """

    def __init__(
        self, images: Sequence[Image], interval: float | None = None, unit: str | None = None
    ) -> None:
        if interval is not None and not 0 < interval < float("inf"):
            raise ValueError(f"interval must be a positive number or None, got {interval!r}.")
        self._images = images
        self.interval = None if interval is None else float(interval)
        self.unit = unit

    def __len__(self) -> int:
        return len(self._images)

    @overload
    def __getitem__(self, index: int) -> Image: ...
    @overload
    def __getitem__(self, index: slice) -> TimeSeries: ...
    def __getitem__(self, index: int | slice) -> Image | TimeSeries:
        if not isinstance(index, slice):
            return self._images[index]
        times = range(len(self))[index]
        interval = self.interval and self.interval * abs(times.step)
        return TimeSeries(MappedSequence(self.__getitem__, times), interval, self.unit)

    def __iter__(self) -> Iterator[Image]:
        # The inherited method would take an IndexError of a mapped function for the end.
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"TimeSeries(length={len(self)}, interval={self.interval}, unit={self.unit!r})"

    def _is_in_memory(self) -> bool:
        """Return whether all time points are NumPy arrays that exist already."""
        return isinstance(self._images, list | tuple) and all(
            isinstance(image, Image) and isinstance(image.data, np.ndarray)
            for image in self._images
        )

    def map(self, function: Callable[[Image], Image]) -> TimeSeries:
        """Return the series of a function's results, each computed whenever it is indexed.

        Parameters
        ----------
        function : callable
            Takes the Image of one time point, and returns an Image.

        Returns
        -------
        TimeSeries
            It has this series' ``interval`` and ``unit``.
        """
        return TimeSeries(MappedSequence(function, self), self.interval, self.unit)


class MappedSequence(Sequence[Any]):
    """Applies ``function`` to an item whenever it is indexed by an integer."""

    def __init__(self, function: Callable[[Any], Any], items: Sequence[Any]) -> None:
        self._function = function
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        return self._function(self._items[index])


def read_time_series(
    path: Paths | Sequence[Paths],
    *,
    labels: bool = False,
    channels: bool = False,
    axes: str | None = None,
    n_channels: int | None = None,
    spacing: Sequence[float] | float | None = None,
    unit: str | None = None,
    lazy: bool | int | None = None,
    reorient: bool = True,
    series: int | str | None = None,
    level: int = 0,
) -> TimeSeries:
    """Open a file's time points, each of which is read when it is indexed.

    A file without a time axis has one time point. The fourth axis of a NIfTI file is time.

    Parameters
    ----------
    path : str, Path or sequence of them
        As for `read_image`.
    labels : bool, default=False
        If True, the values are read as `read_labels` does, and otherwise as `read_image` does.
    channels : bool, default=False
        If True, the files are the channels of one time series.
    axes : str, optional
        The axes of the stored array, such as ``"TZYX"``, if those in the file are wrong or missing.
    n_channels : int, optional
        The expected number of channels.
    spacing : float or sequence of float, optional
        Replaces the spacing of each time point.
    unit : str, optional
        The unit of ``spacing``.
    lazy : bool or int, optional
        As for `read_image`, for each time point.
    reorient : bool, default=True
        Whether to apply the file's orientation.
    series : int or str, optional
        The index or name of the series, if the file has several.
    level : int, default=0
        The level of a resolution pyramid.

    Returns
    -------
    TimeSeries
        A sequence of Images, with the file's frame interval.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> from skexpert import Image
    >>> from skexpert.io import TimeSeries, read_time_series, write_image
    >>> stack = Image(np.zeros((3, 8, 8), np.uint8), spacing=(2, 0.5, 0.5), unit="um")
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     write_image(f"{directory}/movie.tif", TimeSeries([stack] * 5, 2, "min"))
    ...     movie = read_time_series(f"{directory}/movie.tif")
    ...     movie, movie[4].spacing
    (TimeSeries(length=5, interval=2.0, unit='min'), (2.0, 0.5, 0.5))
    """
    header_reader = HeaderReader(series=series, level=level, axes=axes, expects_time=not labels)
    options: dict[str, Any] = {"spacing": spacing, "unit": unit, "lazy": lazy, "reorient": reorient}
    if labels and (channels or n_channels):
        raise ValueError("Labels have no channels: omit channels and n_channels with labels=True.")
    if labels:
        label_paths: Any = path
        source = open_labels(label_paths, header_reader, "colors", by_time_point=True, **options)
    else:
        source = open_image(
            path, header_reader, channels, n_channels, by_time_point=True, **options
        )
    raster = source.raster
    images = MappedSequence(source.read_image, range(raster.time_count))
    return TimeSeries(images, raster.frame_interval, raster.time_unit)


@dataclass(frozen=True)
class SeriesInfo:
    """One of the separate images in a file, as `list_series` returns them.

    Parameters
    ----------
    index : int
        The ``series`` that selects it.
    name : str
        Empty if the file gives it none.
    shape : tuple of int
        The stored shape at full resolution.
    axes : str or None
        A letter for each stored axis, if the file names them.
    level_count : int
        The number of resolution levels.
    """

    index: int
    name: str
    shape: tuple[int, ...]
    axes: str | None
    level_count: int


def list_series(path: PathLike) -> list[SeriesInfo]:
    """List the series, scenes, stage positions or fields of a file, without its thumbnails.

    Parameters
    ----------
    path : str or Path
        An image file. Of a directory of sections, the first is listed.

    Returns
    -------
    list of SeriesInfo
        In the file's order. Most files have one.
    """
    file = list_section_files(path)[0]
    all_series = find_series(file)
    entries = []
    for index in list_image_indices(all_series):
        series = all_series[index]
        with wrap_read_errors(file):
            raster = series.read_level(0)
        entries.append(
            SeriesInfo(index, series.name, raster.shape, raster.axes, series.level_count)
        )
    return entries
