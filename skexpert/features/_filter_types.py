"""The two filter types, and the input block of a local filter."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .._core.lazy.operations import read_symmetric_padded
from .._core.lazy.regions import Region, get_region_shape

#: The pixel spacing along each filtered axis, divided by the smallest.
type RelativeSpacing = tuple[float, ...]


def compute_relative_spacing(spacing: Sequence[float] | None, ndim: int) -> RelativeSpacing:
    """Return the spacing of the last ``ndim`` axes divided by its minimum; ones if it is None."""
    lengths = (1.0,) * ndim if spacing is None else spacing[-ndim:]
    return tuple(length / min(lengths) for length in lengths)


def pad_to_3d(values: Sequence[int], fill_value: int = 0) -> tuple[int, ...]:
    """Return per-axis ``values`` for three axes, prepending ``fill_value`` for missing axes."""
    return (fill_value,) * (3 - len(values)) + tuple(values)


@dataclass(frozen=True)
class FilterBlock:
    """A ``region`` to filter, inside float32 ``data`` of shape (depth, height, width).

    ``data`` includes the filter's halo except at the image border, where padding is symmetric.
    """

    data: NDArray
    region: Region

    @classmethod
    def from_section(cls, section: NDArray) -> FilterBlock:
        """Return the block that covers all of a 2-D image."""
        return cls(section[np.newaxis], tuple(slice(0, n) for n in (1, *section.shape)))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of ``region``."""
        return get_region_shape(self.region)

    def read_padded(self, halo: Sequence[int]) -> NDArray:
        """Return a contiguous copy of ``region``, expanded by ``halo`` pixels per axis."""
        padded = read_symmetric_padded(self.data[..., np.newaxis], self.region, pad_to_3d(halo))
        return np.ascontiguousarray(padded[..., 0])


@dataclass(frozen=True)
class LocalFilter:
    """A group of features that are computed together from a bounded receptive field.

    Attributes
    ----------
    names : list of str
        The name of each feature.
    halo : tuple of int
        The receptive field's radius in pixels, per axis. A 2-D filter gets one section at a time.
    compute_features : callable
        Takes a `FilterBlock` and fills an array of shape ``(len(names), *block.shape)``.
    """

    names: list[str]
    halo: tuple[int, ...]
    compute_features: Callable[[FilterBlock, NDArray], None]


@dataclass(frozen=True)
class SectionFilter:
    """A group of features that depend on an entire section.

    ``compute_features`` takes the section and fills an array of shape (len(names), height, width).
    """

    names: list[str]
    compute_features: Callable[[NDArray, NDArray], None]
