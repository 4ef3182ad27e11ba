"""An array with its calibration."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike, NDArray

#: The distance between pixel centers along each spatial axis, sections first.
type Spacing = tuple[float, ...]


def check_spacing(spacing: Sequence[float] | float | None, ndim: int) -> Spacing | None:
    """Return one positive length per spatial axis, or None if ``spacing`` is None."""
    if spacing is None:
        return None
    message = f"spacing must be {ndim} positive lengths, one per spatial axis; got {spacing!r}."
    try:
        lengths = np.asarray(spacing, dtype=float)
    except TypeError, ValueError:
        raise ValueError(message) from None
    if lengths.shape not in ((), (ndim,)) or not (np.isfinite(lengths) & (lengths > 0)).all():
        raise ValueError(message)
    return tuple(np.broadcast_to(lengths, ndim).tolist())


def check_channel_axis(channel_axis: int | None) -> None:
    """Raise ValueError unless ``channel_axis`` is None or -1."""
    if channel_axis not in (None, -1):
        raise ValueError(
            f"channel_axis must be None or -1, got {channel_axis!r}. Channels come last: "
            "move them there with numpy.moveaxis."
        )


def check_channel_names(channel_names: Sequence[str], n_channels: int) -> tuple[str, ...]:
    """Return ``channel_names`` as a tuple, if it holds ``n_channels`` distinct strings."""
    names = (channel_names,) if isinstance(channel_names, str) else tuple(channel_names)
    are_strings = all(isinstance(name, str) for name in names)
    if not (are_strings and len(names) == len(set(names)) == n_channels):
        raise ValueError(
            f"channel_names must be {n_channels} distinct strings, one per channel; "
            f"got {channel_names!r}."
        )
    return tuple(map(str, names))


class FileGeometry(Protocol):
    """The geometry in a file's header, which may have several conflicting affines."""

    def overrides_affines(self, other: Self) -> bool:
        """Return whether the two files lie on one grid, even if their images' affines differ."""


@dataclass(frozen=True, eq=False)
class TimeAxis:
    """The calibration of a stack whose sections are time points, and so has no ``spacing``.

    Attributes
    ----------
    interval : float or None
        The time between consecutive frames, in ``unit``.
    unit : str or None
    pixel_size : (float, float) or None
        The spacing of each frame, in ``pixel_unit``.
    pixel_unit : str or None
    affine : ndarray or None
        The affine of each frame.
    """

    interval: float | None = None
    unit: str | None = None
    pixel_size: Spacing | None = None
    pixel_unit: str | None = None
    affine: NDArray[np.float64] | None = None

    def subdivide(self, subframe_count: int) -> Self:
        """Return the axis that has ``subframe_count`` frames for each of this one's."""
        return replace(self, interval=self.interval and self.interval / subframe_count)


@dataclass(frozen=True, eq=False, repr=False)
class Image(NDArrayOperatorsMixin):
    """A 2-D image or 3-D volume with its calibration.

    Indexing, arithmetic, NumPy functions and array methods act on ``data`` and give plain arrays.

    Parameters
    ----------
    data : array-like of shape (*spatial) or (*spatial, n_channels)
        The pixels, sections first. An object with ``shape``, ``dtype`` and slicing is not copied.
    spacing : sequence of float, optional
        The distance between pixels along each spatial axis. None means unknown.
    unit : str, optional
        The unit of ``spacing``.
    channel_axis : {None, -1}, default=None
        -1 if the last axis holds channels.
    affine : ndarray, optional
        The matrix from pixel indices to world coordinates, which are (x, y, z) in ``unit``.
    normalized : bool, default=False
        Whether the values are normalized already, so that later steps do not rescale them.
    source : array-like of shape (*spatial, n_channels), optional
        The normalized intensities that ``data`` was computed from.
    file_orientation : str, optional
        The directions of the spatial axes in the source file, such as ``"SPL"``, if the reader
        reoriented the image. The writers restore this orientation.
    file_geometry : object, optional
        Set by the reader: the sform, qform and pixdim of a NIfTI source file, which the writers
        repeat. `skexpert.save` does not store it.
    channel_names : sequence of str, optional
        A distinct name for each channel. Estimators match named channels by name, not by position.
    time_axis : object, optional
        Set by the reader if the sections are the frames of a 2-D time series. It has their
        ``interval`` in ``unit``, and their ``pixel_size`` in ``pixel_unit``, which the writers
        store. ``spacing`` is then None, since time has no length.
    """

    data: Any
    spacing: Spacing | None = None
    unit: str | None = None
    channel_axis: int | None = None
    affine: NDArray[np.float64] | None = None
    _: KW_ONLY
    normalized: bool = False
    source: Any = None
    file_orientation: str | None = None
    file_geometry: FileGeometry | None = None
    channel_names: tuple[str, ...] | None = None
    time_axis: TimeAxis | None = None

    def __post_init__(self) -> None:
        if isinstance(self.data, Image):
            raise TypeError("data is already an Image: use image.replace(...) to recalibrate it.")
        if not (hasattr(self.data, "shape") and hasattr(self.data, "dtype")):
            object.__setattr__(self, "data", np.asarray(self.data))
        check_channel_axis(self.channel_axis)
        ndim = len(self.spatial_shape)
        if ndim not in (2, 3):
            raise ValueError(
                f"An Image has 2 or 3 spatial axes, but shape {self.shape} with "
                f"channel_axis={self.channel_axis} has {ndim}."
            )
        object.__setattr__(self, "spacing", check_spacing(self.spacing, ndim))
        if self.time_axis is not None and not self._can_have_time_axis():
            raise ValueError("time_axis requires a stack that has neither spacing nor affine.")
        if self.channel_names is not None:
            names = check_channel_names(self.channel_names, self.n_channels)
            object.__setattr__(self, "channel_names", names)
        if self.affine is not None:
            affine = np.array(self.affine, dtype=float)
            if affine.shape not in ((ndim + 1, ndim + 1), (4, 4)):
                raise ValueError(f"affine must have shape {(ndim + 1,) * 2}, got {affine.shape}.")
            object.__setattr__(self, "affine", affine)

    def _can_have_time_axis(self) -> bool:
        return len(self.spatial_shape) == 3 and self.spacing is None and self.affine is None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of ``data``."""
        return tuple(self.data.shape)

    @property
    def ndim(self) -> int:
        """The number of axes of ``data``, the channel axis included."""
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The type of the pixels."""
        return np.dtype(self.data.dtype)

    @property
    def spatial_shape(self) -> tuple[int, ...]:
        """The shape without the channel axis."""
        return self.shape if self.channel_axis is None else self.shape[:-1]

    @property
    def n_channels(self) -> int:
        """The number of channels: 1 without a channel axis."""
        return 1 if self.channel_axis is None else self.shape[-1]

    def replace(self, **changes: Any) -> Image:
        """Return an Image with some fields replaced, which shares the others.

        ``channel_names`` are dropped if the number of channels changes, and ``time_axis`` if the
        result has a ``spacing``, an ``affine`` or frames of another shape.

        Parameters
        ----------
        **changes : dict
            The new values, by field name.

        Returns
        -------
        Image
            The modified copy.
        """
        if self.time_axis is not None and "time_axis" not in changes:
            image = self.replace(time_axis=None, **changes)
            has_same_frames = image.spatial_shape[1:] == self.spatial_shape[1:]
            keeps_time_axis = has_same_frames and image._can_have_time_axis()
            return replace(image, time_axis=self.time_axis) if keeps_time_axis else image
        if self.channel_names is None or "channel_names" in changes:
            return replace(self, **changes)
        unnamed = replace(self, channel_names=None, **changes)
        if unnamed.n_channels != self.n_channels:
            return unnamed
        return replace(unnamed, channel_names=self.channel_names)

    def result(self, data: Any, channel_axis: int | None = None) -> Image:
        """Return an Image of other values on the same grid, such as labels.

        Parameters
        ----------
        data : array-like of shape (*spatial) or (*spatial, n_channels)
            The values.
        channel_axis : {None, -1}, default=None
            -1 if the last axis of ``data`` holds channels.

        Returns
        -------
        Image
            ``data`` with this image's calibration, time axis, file orientation and file geometry.
        """
        return self.replace(
            data=data, channel_axis=channel_axis, normalized=False, source=None, channel_names=None
        )

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray:
        return np.array(self.data, dtype=dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        def unwrap_images(values: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(np.asarray(v) if isinstance(v, Image) else v for v in values)

        if "out" in kwargs:
            kwargs["out"] = unwrap_images(kwargs["out"])
        return getattr(ufunc, method)(*unwrap_images(inputs), **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "data":
            raise AttributeError(name)
        return getattr(self.data, name)

    def __getitem__(self, index: Any) -> Any:
        return self.data[index]

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self.data[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return (
            f"Image(shape={self.shape}, dtype={self.dtype}, spacing={self.spacing}, "
            f"unit={self.unit!r}, channel_axis={self.channel_axis})"
        )
