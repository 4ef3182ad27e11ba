"""Writing Images to files."""

from pathlib import Path

from numpy.typing import ArrayLike

from .._core.image import Image
from .._core.runtime.progress import track_progress
from .._core.typing import Array
from ._paths import PathLike
from ._storing import store_image
from ._time_series import TimeSeries
from ._time_series_writer import open_time_series_writer


def write_image(
    path: PathLike,
    image: Image | TimeSeries | Array | ArrayLike,
    *,
    channel_axis: int | None = None,
    resume: str | None = None,
    ome_zarr_version: str = "0.4",
    verbose: int = 0,
) -> None:
    """Write an image, stack or time series, with its axes, spacing, unit, affine and channel names.

    The write is atomic: the file appears only once it is complete, and then replaces any of the
    same name. Values are never scaled; booleans and 64-bit integers are stored in the smallest
    dtype that holds them. An image that derives from a NIfTI file gets that file's orientation. A
    Dask array is computed block by block, on the active scheduler.

    Parameters
    ----------
    path : str or Path
        Its extension selects the format: ``.tif``, ``.ome.tif``, ``.nii``, ``.nii.gz``, ``.h5``,
        ``.zarr`` (OME-Zarr) or ``.npy``; or, for one uncalibrated gray or RGB image, ``.png`` or
        ``.jpg``.
    image : Image, TimeSeries or array-like
        The pixels, sections first and channels last. A `TimeSeries` is computed one time point at
        a time, and stored with its frame interval.
    channel_axis : {None, -1}, default=None
        -1 if a plain array has channels.
    resume : str, optional
        A key that identifies everything that a Dask array depends on, such as the `fingerprint`
        of the model's and the input's files. After an interrupted write, a call with the same key
        computes only the missing blocks, or the missing time points of a `TimeSeries`.
    ome_zarr_version : {"0.4", "0.5"}, default="0.4"
        These are stored as Zarr 2 and Zarr 3.
    verbose : int, default=0
        Whether to show the progress of a Dask array.
    """
    _write_output(
        Path(path).expanduser(), image, channel_axis, False, resume, ome_zarr_version, verbose
    )


def write_labels(
    path: PathLike,
    labels: Image | TimeSeries | Array | ArrayLike,
    *,
    resume: str | None = None,
    ome_zarr_version: str = "0.4",
    verbose: int = 0,
) -> None:
    """Write a label image or stack in the smallest integer dtype that holds it.

    uint32, the dtype of object ids, is kept in every format but PNG. In TIFF and PNG files, labels
    that `read_labels` derived from colors become those colors.

    Parameters
    ----------
    path : str or Path
        As for `write_image`, but not a JPEG.
    labels : Image, TimeSeries or array-like
        Integer values, without a channel axis.
    resume : str, optional
        The key with which an interrupted write continues, as for `write_image`.
    ome_zarr_version : {"0.4", "0.5"}, default="0.4"
        These are stored as Zarr 2 and Zarr 3.
    verbose : int, default=0
        Whether to show the progress of a Dask array.
    """
    _write_output(Path(path).expanduser(), labels, None, True, resume, ome_zarr_version, verbose)


def _write_output(
    path: Path,
    values: Image | TimeSeries | Array | ArrayLike,
    channel_axis: int | None,
    is_labels: bool,
    resume: str | None,
    version: str,
    verbose: int,
) -> None:
    """Write one image, or each time point of a series in turn."""
    if isinstance(values, TimeSeries) and len(values) == 1:
        values = values[0]
    if not isinstance(values, TimeSeries):
        store_image(
            path, _check_image(values, channel_axis, is_labels), is_labels, resume, version, verbose
        )
        return
    if not values:
        raise ValueError(f"Cannot write {path}: the time series is empty.")
    with open_time_series_writer(
        path, values.interval, values.unit, is_labels, resume, version
    ) as writer:
        if values._is_in_memory():
            for image in values:
                writer.add_loaded_time_point(_check_image(image, channel_axis, is_labels))
            return
        for time in track_progress(range(len(values)), "Time points", verbose):
            if time > 0 and writer.reuse_time_point():
                continue
            image = _check_image(values[time], channel_axis, is_labels)
            if not (part_path := writer.add_time_point(image)).exists():
                store_image(part_path, image, is_labels, resume, version, 0)


def _check_image(
    values: Image | Array | ArrayLike, channel_axis: int | None, is_labels: bool
) -> Image:
    """Return ``values`` as an Image, which has no channels if ``is_labels``."""
    image = values if isinstance(values, Image) else Image(values, channel_axis=channel_axis)
    if channel_axis not in (None, image.channel_axis):
        raise ValueError(f"channel_axis={channel_axis} contradicts {image}.")
    if is_labels and image.channel_axis is not None:
        raise ValueError(f"Labels have no channel axis, but got {image}.")
    return image.replace(channel_names=None) if is_labels else image
