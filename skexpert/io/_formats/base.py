"""The interface that each file format implements."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..._core.image import Image
from ..._core.typing import Array
from .._raster import Raster
from .._region_arrays import permute_axes

#: The names that programs give to a slide's auxiliary images.
_THUMBNAIL_NAME = re.compile(r"(thumbnail|preview|overview|macro|label)( image)?", re.IGNORECASE)


@dataclass(frozen=True)
class TimePoints:
    """All time points of an image that is written.

    Attributes
    ----------
    data : array of shape (n_time_points, *image.shape)
    interval : float or None
    unit : str or None
    """

    data: Array
    interval: float | None
    unit: str | None


@dataclass(frozen=True)
class WriteOptions:
    """What a format's writer needs besides the image.

    Attributes
    ----------
    final_name : str
        The name to which the temporary file will be renamed.
    has_alpha : bool
        Whether the last channel is opacity.
    ome_zarr_version : str
    is_labels : bool
    time_points : TimePoints, optional
        If given, the image is the first of these, and supplies only their calibration.
    """

    final_name: str
    has_alpha: bool = False
    ome_zarr_version: str = "0.4"
    is_labels: bool = False
    time_points: TimePoints | None = None

    def arrange_pixels(self, image: Image, order: str = "TZYXC") -> tuple[Array, str]:
        """Return all pixels to write, with those of the axes ``order`` that they have."""
        axes = get_axis_letters(image)
        data = image.data
        if self.time_points:
            axes = "T" + axes
            data = self.time_points.data
        ordered_axes = "".join(letter for letter in order if letter in axes)
        if ordered_axes != axes:
            data = permute_axes(data, [axes.index(letter) for letter in ordered_axes])
        return data, ordered_axes


def get_axis_letters(image: Image) -> str:
    """Return one letter per axis of ``image``, such as ``"ZYXC"``."""
    return "ZYX"[-len(image.spatial_shape) :] + "C" * (image.channel_axis is not None)


def is_thumbnail_name(name: str) -> bool:
    """Return whether a series is named as a thumbnail, slide label or overview is."""
    return _THUMBNAIL_NAME.fullmatch(name.strip()) is not None


@dataclass(frozen=True)
class Series:
    """One of the separate images in a file: a series, scene, stage position, well or thumbnail.

    Attributes
    ----------
    read_level : callable
        Takes a pyramid level in ``range(level_count)``, where 0 is full resolution, and returns
        that level's `Raster`, with that level's pixel size. It is called after
        `FileFormat.list_series` has returned, so it opens the file itself.
    name : str
        As the file states it; empty if it has none.
    level_count : int
    is_thumbnail : bool
        Whether it is a preview, slide label or overview, which is read only if it is selected.
    """

    read_level: Callable[[int], Raster]
    name: str = ""
    level_count: int = 1
    is_thumbnail: bool = False


@dataclass(frozen=True, kw_only=True)
class FileFormat:
    """An adapter between a file format's library and `Raster`.

    An adapter only reports what a file states. Axis order, orientation, colors, stacking, lazy
    reading and atomic writing are handled for all formats by `_read` and `_write`.

    **Series and levels.** A format with one image at one resolution gives ``read_raster``. Any
    other gives ``list_series`` instead. Stage positions are series even if the library returns
    them as an axis: `_region_arrays.select_index` takes one. The caller validates the selection.

    **Time.** A `Raster` covers all time points of its series, along the letter T of its ``axes``,
    with ``frame_interval`` and ``time_unit`` if the file states them. ``section_step`` is the step
    along Z, never along T. The caller reads one time point at a time through ``open_pixels``, so
    that function must be cheap, and its ``chunks`` must be what the library decodes at once.

    **Directories.** With ``is_image_directory``, a directory is one image, as a DICOM series or a
    Zarr store is. ``read_raster`` or ``list_series`` then receives the directory.

    Attributes
    ----------
    name : str
    suffixes : tuple of str
        In lower case. The first is the default for outputs.
    read_raster : callable, optional
        Takes an absolute path, and returns its metadata and the accessors of its pixels.
    list_series : callable, optional
        Takes an absolute path, and returns every `Series` without reading pixels. They are in the
        file's order, thumbnails included, so that an index means what it does to other programs.
    is_image_directory : callable, optional
        Takes an existing directory, and returns whether it is one image of this format. It is
        called for every directory that is searched, so it must be fast, must not raise, and must
        not import an optional dependency for a directory of other files.
    write_file : callable, optional
        Takes a temporary path, an image in stored orientation, and `WriteOptions`. None for a
        read-only format.
    find_unsupported_feature : callable, optional
        Takes an image, and describes what the format cannot store of it, or returns None.
    find_member_files : callable, optional
        Takes a path, and returns the resolved files of an image that spans several.
    import_library : callable, optional
        Imports the format's optional dependency, or raises an ImportError that names the extra.
    """

    name: str
    suffixes: tuple[str, ...]
    read_raster: Callable[[Path], Raster] | None = None
    list_series: Callable[[Path], list[Series]] | None = None
    is_image_directory: Callable[[Path], bool] | None = None
    write_file: Callable[[Path, Image, WriteOptions], None] | None = None
    find_unsupported_feature: Callable[[Image], str | None] | None = None
    find_member_files: Callable[[Path], set[Path]] | None = None
    import_library: Callable[[], object] | None = None

    def find_series(self, path: Path) -> list[Series]:
        """Return the series of the absolute ``path``, whichever function the adapter gives."""
        if self.list_series:
            return self.list_series(path)
        read_raster = self.read_raster
        assert read_raster is not None
        return [Series(lambda level: read_raster(path))]
