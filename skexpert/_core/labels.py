"""A sparse representation of large label images, and pixel counts of label values."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .lazy.regions import Region, get_region_shape, make_full_region

#: The number of pixels that are processed at once.
_CHUNK_PIXELS = 2**22


@dataclass(frozen=True, eq=False)
class SparseLabels:
    """A label image, stored as the indices and values of its labeled pixels.

    Attributes
    ----------
    shape : tuple of int
    indices : ndarray
        The sorted flat indices of the labeled pixels.
    values : ndarray
        Their labels.
    fill_value : int
        The value of all other pixels.
    is_subsampled : bool
        Whether the stored pixels are a random sample of the labeled ones.
    """

    shape: tuple[int, ...]
    indices: NDArray
    values: NDArray
    fill_value: int
    is_subsampled: bool = False

    @property
    def dtype(self) -> np.dtype:
        """A dtype that holds the labels and ``fill_value``."""
        return np.result_type(self.values.dtype, np.min_scalar_type(self.fill_value))

    @property
    def points(self) -> NDArray:
        """The labeled pixels' coordinates, of shape (n_axes, n_pixels)."""
        return np.array(np.unravel_index(self.indices, self.shape))

    def select(self, selection: NDArray) -> SparseLabels:
        """Return the labeled pixels that a boolean mask or an index array selects."""
        return replace(self, indices=self.indices[selection], values=self.values[selection])

    def crop(self, region: Region) -> SparseLabels:
        """Return the labels in ``region``, in its own coordinates."""
        row_size = math.prod(self.shape[1:])
        flat_bounds = [region[0].start * row_size, region[0].stop * row_size]
        rows = self.select(np.arange(*self.indices.searchsorted(flat_bounds)))
        shape = get_region_shape(region)
        points = rows.points - np.array([[part.start] for part in region])
        is_inside = ((points >= 0) & (points < np.array(shape)[:, np.newaxis])).all(axis=0)
        indices = np.ravel_multi_index(tuple(points[:, is_inside]), shape)
        return replace(self, shape=shape, indices=indices, values=rows.values[is_inside])

    def __getitem__(self, region: Region) -> NDArray:
        part = self.crop(region)
        dense = np.full(part.shape, self.fill_value, self.dtype)
        dense.flat[part.indices] = part.values
        return dense

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray:
        return np.asarray(self[make_full_region(self.shape)], dtype=dtype)


type Labels = NDArray | SparseLabels


def iter_label_chunks(labels: Sequence[Labels]) -> Iterator[tuple[int, int, NDArray]]:
    """Yield (sample index, offset, flat values) in raster order. Offsets count stored pixels."""
    for sample_index, label in enumerate(labels):
        if isinstance(label, SparseLabels):
            yield sample_index, 0, label.values
            continue
        row_size = math.prod(label.shape[1:])
        step = max(_CHUNK_PIXELS // row_size, 1)
        for start in range(0, len(label), step):
            yield sample_index, start * row_size, label[start : start + step].ravel()


def count_label_values(labels: Sequence[Labels]) -> tuple[NDArray, NDArray]:
    """Return the sorted distinct values of label arrays, and each one's number of stored pixels."""
    dtypes = [(y.values if isinstance(y, SparseLabels) else y).dtype for y in labels]
    chunk_values = [np.empty(0, np.result_type(*dtypes))]
    chunk_counts = [np.empty(0, np.int64)]
    for *_, flat in iter_label_chunks(labels):
        if not len(flat):
            continue
        # Labels come in runs, so run-length encoding leaves far fewer values to sort.
        starts = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1])
        values, counts = _sum_by_value(flat[starts], np.diff(starts, append=len(flat)))
        chunk_values.append(values)
        chunk_counts.append(counts)
    return _sum_by_value(np.concatenate(chunk_values), np.concatenate(chunk_counts))


def _sum_by_value(values: NDArray, counts: NDArray) -> tuple[NDArray, NDArray]:
    distinct = np.unique(values)
    totals = np.bincount(distinct.searchsorted(values), counts, len(distinct))
    return distinct, totals.astype(np.int64)


def count_class_pixels(labels: Sequence[Labels], classes: NDArray) -> NDArray:
    """Return the number of pixels of each of ``classes``."""
    values, counts = count_label_values(labels)
    count_by_value = dict(zip(values.tolist(), counts.tolist(), strict=True))
    return np.array([count_by_value.get(value, 0) for value in classes.tolist()], np.int64)
