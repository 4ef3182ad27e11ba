"""Splitting one volume into samples."""

from numbers import Integral
from typing import Any

import numpy as np
from sklearn.utils import check_scalar

from .._core.image import Image
from .._core.lazy.dask_arrays import is_lazy, wrap_in_dask
from .._core.typing import Array


def split_stack(
    volume: Array, labels: Array | None = None, n_splits: int = 5, *, gap: int = 0, axis: int = 0
) -> Any:
    """Split one volume, and its labels if given, into contiguous samples for cross-validation.

    Parameters
    ----------
    volume : array or Image of shape (n_sections, height, width[, n_channels])
        The stack.
    labels : array or Image of shape (n_sections, height, width), optional
        Its labels.
    n_splits : int, default=5
        The number of samples. Their lengths differ by one section at most, the longer first.
    gap : int, default=0
        The number of sections left out between neighboring samples. Adjacent sections are
        nearly identical, so scores without a gap are optimistically biased.
    axis : {0, 1, 2}, default=0
        The spatial axis to split.

    Returns
    -------
    X : list of arrays or Images
        Views of ``volume``, which are Dask arrays if it is not in memory. An Image keeps its
        calibration, and its ``affine`` is shifted so that every voxel keeps its world coordinates.
    y : list of arrays or Images
        Views of ``labels``; only returned if they were given.

    Examples
    --------
    >>> import numpy as np
    >>> from skexpert.model_selection import split_stack
    >>> [part.shape for part in split_stack(np.zeros((10, 8, 8)), n_splits=3, gap=1)]
    [(3, 8, 8), (3, 8, 8), (2, 8, 8)]
    """
    if isinstance(labels, Integral):
        raise TypeError(f"labels is the number {labels}: did you mean n_splits={labels}?")
    check_scalar(n_splits, "n_splits", Integral, min_val=1)
    check_scalar(gap, "gap", Integral, min_val=0)
    check_scalar(axis, "axis", Integral, min_val=0, max_val=2)
    volume = _check_volume(volume, "volume")
    spans = _compute_spans(volume.shape[axis], n_splits, gap)
    X = [_slice_volume(volume, axis, span) for span in spans]
    if labels is None:
        return X
    labels = _check_volume(labels, "labels")
    if tuple(labels.shape) != tuple(volume.shape[:3]):
        raise ValueError(
            f"labels has shape {labels.shape}, but volume has spatial shape {volume.shape[:3]}."
        )
    return X, [_slice_volume(labels, axis, span) for span in spans]


def _check_volume(volume: Array, name: str) -> Array:
    """Validate the argument called ``name``, and wrap its data in Dask if it is not in memory."""
    if not hasattr(volume, "shape"):
        raise TypeError(
            f"{name} must be one array or Image, not a {type(volume).__name__}. "
            "Join a list of sections with numpy.stack."
        )
    shape = volume.spatial_shape if isinstance(volume, Image) else volume.shape
    if len(shape) not in (3, 4):
        raise ValueError(f"{name} must have 3 spatial axes, sections first; got {tuple(shape)}.")
    data = volume.data if isinstance(volume, Image) else volume
    if not is_lazy(data):
        return volume
    data = wrap_in_dask(data)  # Slicing a Zarr or h5py array would read it.
    return volume.replace(data=data) if isinstance(volume, Image) else data


def _compute_spans(length: int, n_splits: int, gap: int) -> list[slice]:
    """Return ``n_splits`` slices of ``length`` that are ``gap`` apart, the longer ones first."""
    size, n_longer = divmod(length - gap * (n_splits - 1), n_splits)
    if size < 1:
        raise ValueError(
            f"n_splits={n_splits} with gap={gap} needs {n_splits + gap * (n_splits - 1)} sections "
            f"or more, but the stack has {length}."
        )
    starts = [index * (size + gap) + min(index, n_longer) for index in range(n_splits)]
    return [slice(start, start + size + (index < n_longer)) for index, start in enumerate(starts)]


def _slice_volume(volume: Array, axis: int, span: slice) -> Array:
    """Return ``span`` of ``volume`` along ``axis``; an Image keeps its world coordinates."""
    region = tuple(span if index == axis else slice(None) for index in range(3))
    if not isinstance(volume, Image):
        return volume[region]
    affine = volume.affine
    if affine is not None:
        affine = np.array(affine)
        affine[:, -1] += span.start * affine[:, axis]
    source = None if volume.source is None else volume.source[region]
    return volume.replace(data=volume.data[region], affine=affine, source=source)
