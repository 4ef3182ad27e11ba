"""Reading files as Images."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np

from .._core.image import Image
from ._color_labels import PaletteMode
from ._headers import HeaderReader
from ._paths import find_images
from ._pixel_values import interpret_intensities, interpret_labels
from ._source import ImageSource, Paths, ReadOptions


def read_image(
    path: Paths | Sequence[Paths],
    *,
    channels: bool = False,
    axes: str | None = None,
    n_channels: int | None = None,
    spacing: Sequence[float] | float | None = None,
    unit: str | None = None,
    lazy: bool | int | None = None,
    reorient: bool = True,
    time: int | None = None,
    series: int | str | None = None,
    level: int = 0,
) -> Image:
    """Read an image or a stack from TIFF, PNG, JPEG, NIfTI, HDF5, Zarr or NPY files.

    The file's metadata determines the axes, the orientation and the meaning of the stored values.
    Axes of length one and alpha are dropped, a palette or another color model becomes RGB, and
    gray saved as RGB becomes gray.

    Parameters
    ----------
    path : str, Path or sequence of them
        One file; or the sections of one stack, as a directory or glob pattern (read in natural
        order; a gap in their numbers is an error) or as a list of files (read in that order). One
        of several arrays in a file is named like ``file.h5/raw``. A Zarr may be an HTTP URL.
    channels : bool, default=False
        If True, the files are the channels of one image instead, and must lie on one grid. Each
        item of a list may then be the sections of its channel.
    axes : str, optional
        The axes of the stored array, such as ``"ZYX"`` or ``"YXC"``, if those in the file are
        wrong or missing.
    n_channels : int, optional
        The expected number of channels. With 3, a gray image is returned as RGB. It also resolves
        the axes of an array that was saved without any.
    spacing : float or sequence of float, optional
        Replaces the file's spacing and unit. It describes the axes of the result, or with two
        lengths the frames of a 2-D time series.
    unit : str, optional
        The unit of ``spacing``.
    lazy : bool or int, optional
        Whether the pixels stay on disk, as a Dask array; or the number of bytes above which they
        do. By default, those of a Zarr do, and any that would fill over half the memory.
    reorient : bool, default=True
        Whether to apply an EXIF or TIFF orientation tag, as viewers do, and to flip and permute a
        NIfTI volume to a standard orientation: toward superior, anterior and right, but with an
        axis of thick sections first. The writers restore a NIfTI file's orientation.
    time : int, optional
        The time point to read, counted from 0. It is required for a time series of stacks. Without
        it, the frames of a 2-D time series are the sections of a stack that has a ``time_axis``.
    series : int or str, optional
        The index or name of the series, scene or stage position to read. It is required if the
        file has several that are not thumbnails.
    level : int, default=0
        The level of a resolution pyramid. 0 is full resolution.

    Returns
    -------
    Image
        Sections first, channels last. Its ``spacing`` is None unless every axis has one, and its
        ``channel_names`` are None unless the file names every channel.

    See Also
    --------
    read_time_series : Read each time point as an image.
    list_series : List the separate images in a file.
    """
    header_reader = HeaderReader(
        series=series, level=level, axes=axes, expects_time=time is not None
    )
    options = {"spacing": spacing, "unit": unit, "lazy": lazy, "reorient": reorient, "time": time}
    return open_image(path, header_reader, channels, n_channels, **options).read_image()


def read_labels(
    path: Paths,
    *,
    axes: str | None = None,
    spacing: Sequence[float] | float | None = None,
    unit: str | None = None,
    lazy: bool | int | None = None,
    reorient: bool = True,
    palette: Literal["colors", "indices"] = "colors",
    time: int | None = None,
    series: int | str | None = None,
    level: int = 0,
) -> Image:
    """Read a label image or a stack of them, from the files that `read_image` accepts.

    Values are never renumbered: 0/255 stays 0/255. Booleans and integer-valued floats become
    integers. In a color image, gray is its level, transparency is 0 and any other color is
    ``0x1RRGGBB``, which `write_labels` converts back to that color.

    Parameters
    ----------
    path : str, Path or sequence of them
        One file, or the sections of one stack, as for `read_image`.
    axes : str, optional
        The axes of the stored array, if those in the file are wrong or missing.
    spacing : float or sequence of float, optional
        Replaces the file's spacing and unit.
    unit : str, optional
        The unit of ``spacing``.
    lazy : bool or int, optional
        Whether the pixels stay on disk, or the number of bytes above which they do.
    reorient : bool, default=True
        Whether to apply the file's orientation, as for `read_image`.
    palette : {"colors", "indices"}, default="colors"
        How to read a palette image. With "colors", the order of the palette does not matter, and
        the PASCAL VOC colors give their class indices. "indices" returns the stored indices, as
        `read_samples` does for files that share one palette.
    time : int, optional
        The time point to read, as for `read_image`.
    series : int or str, optional
        The index or name of the series to read.
    level : int, default=0
        The level of a resolution pyramid.

    Returns
    -------
    Image
        Integers, without a channel axis.
    """
    if palette not in ("colors", "indices"):
        raise ValueError(f"palette must be 'colors' or 'indices', got {palette!r}.")
    header_reader = HeaderReader(series=series, level=level, axes=axes)
    options = {"spacing": spacing, "unit": unit, "lazy": lazy, "reorient": reorient, "time": time}
    return open_labels(path, header_reader, palette, **options).read_image()


def open_image(
    path: Paths | Sequence[Paths],
    header_reader: HeaderReader,
    channels: bool,
    n_channels: int | None,
    **options: Any,
) -> ImageSource:
    """Open intensities, as for `read_image`. ``options`` are fields of `ReadOptions`."""
    channel_paths: Sequence[Any] = [path]
    if channels:
        channel_paths = find_images(path) if isinstance(path, str | os.PathLike) else path
    read_options = ReadOptions(
        header_reader=replace(header_reader, n_channels=1 if channels else n_channels),
        interpret_values=partial(
            interpret_intensities, n_channels=None if channels else n_channels
        ),
        **options,
    )
    return ImageSource(channel_paths, read_options)


def open_labels(
    path: Paths, header_reader: HeaderReader, palette: PaletteMode, **options: Any
) -> ImageSource:
    """Open labels, as for `read_labels`. ``options`` are fields of `ReadOptions`."""
    read_options = ReadOptions(
        header_reader=replace(header_reader, n_channels=0),
        interpret_values=partial(interpret_labels, palette=palette),
        **options,
    )
    return ImageSource([path], read_options)


def convert_gray_to_rgb(image: Image) -> Image:
    """Repeat the only channel of a gray image three times; return any other image unchanged."""
    if image.channel_axis is not None:
        return image
    return image.replace(data=np.stack([image.data] * 3, axis=-1), channel_axis=-1)
