"""Bounded reads of training images and their labels, in memory or lazy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ..image import Image
from ..labels import Labels, SparseLabels
from ..lazy.file_arrays import ensure_channel_axis, get_channel_array
from ..lazy.regions import Region
from ..lazy.tiling import materialize_array
from ..typing import Array
from ._appearance import compute_features

#: The maximum length of a plane's window, in pixels.
_PLANE_LENGTH = 384
_MAX_CHANNEL_COUNT = 4
#: The length of the window in which principal axes are fitted, in pixels, by the number of axes.
_PROJECTION_LENGTHS = {2: 64, 3: 16}


@dataclass
class LabeledSample:
    """An image with its loaded ``labels``. A mark is a pixel that is neither 0 nor unlabeled."""

    image: Image
    labels: Labels
    label_source: Array | SparseLabels
    unlabeled: int
    #: The result of `fit_channel_projection`.
    channel_projection: NDArray | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.labels.shape)

    def has_unlabeled_pixels(self) -> bool:
        """Return whether `SparseLabels` omit pixels for another reason than subsampling."""
        labels = self.labels
        if not isinstance(labels, SparseLabels) or labels.is_subsampled:
            return False
        return len(labels.indices) < math.prod(self.shape)

    def is_marked(self, labels: NDArray) -> NDArray:
        return (labels != 0) & (labels != self.unlabeled)

    @cached_property
    def _marked_points(self) -> NDArray:
        assert isinstance(self.labels, SparseLabels)
        return self.labels.select(self.is_marked(self.labels.values)).points

    @cached_property
    def profiles(self) -> list[NDArray]:
        """For each axis, the number of marks at each index."""
        if isinstance(self.labels, SparseLabels):
            return [
                np.bincount(coordinates, minlength=length)
                for coordinates, length in zip(self._marked_points, self.shape, strict=True)
            ]
        profiles = [np.zeros(length, np.int64) for length in self.shape]
        step = max(2**22 // math.prod(self.shape[1:]), 1)
        for start in range(0, self.shape[0], step):
            is_marked = self.is_marked(self.labels[start : start + step])
            for axis, profile in enumerate(profiles):
                other_axes = tuple(set(range(len(self.shape))) - {axis})
                target = profile if axis else profile[start : start + step]
                target += is_marked.sum(axis=other_axes, dtype=np.int32)
        return profiles

    @property
    def has_marks(self) -> bool:
        return bool(self.profiles[0].any())

    @property
    def section_axis(self) -> int | None:
        """In a volume, the axis along which the fewest sections hold marks."""
        if len(self.shape) == 2:
            return None
        if not self.has_marks:
            return int(np.argmin(self.shape))
        return int(np.argmin([np.count_nonzero(profile) for profile in self.profiles]))

    def find_window(self, length: int, axis: int | None = None, index: int = 0) -> Region:
        """Return a window of at most ``length`` pixels per axis, around a mark if there is one.

        With ``axis``, the window lies in section ``index`` along it.
        """
        center = np.array(self.shape) // 2
        if max(self.shape) > length:
            points = self._find_marked_points(axis, index)
            if points.size:
                offsets = points - np.median(points, axis=1, keepdims=True)
                center = points[:, np.abs(offsets).sum(axis=0).argmin()]
        starts = np.clip(center - length // 2, 0, np.maximum(np.array(self.shape) - length, 0))
        window = [
            slice(start, min(start + length, stop))
            for start, stop in zip(starts.tolist(), self.shape, strict=True)
        ]
        if axis is not None:
            window[axis] = slice(index, index + 1)
        return tuple(window)

    def _find_marked_points(self, axis: int | None, index: int) -> NDArray:
        """Return the coordinates of a section's marks; by default, the most marked section's."""
        if axis is None and len(self.shape) == 3:
            axis = 0
            index = int(self.profiles[0].argmax())
        if isinstance(self.labels, SparseLabels):
            points = self._marked_points
            return points if axis is None else points[:, points[axis] == index]
        plane = self.labels if axis is None else np.moveaxis(self.labels, axis, 0)[index]
        flat_indices = np.flatnonzero(self.is_marked(plane))
        flat_indices = flat_indices[:: len(flat_indices) // 2**16 + 1]
        points = np.array(np.unravel_index(flat_indices, plane.shape))
        return points if axis is None else np.insert(points, axis, index, axis=0)

    def read_labels(self, region: Region) -> NDArray:
        if not (isinstance(self.labels, SparseLabels) and self.labels.is_subsampled):
            return self.labels[region]
        if isinstance(self.label_source, SparseLabels):
            return self.label_source[region]
        source = ensure_channel_axis(self.label_source, len(self.shape))
        return materialize_array(source, region=region)[..., 0]

    def read_image(self, region: Region) -> NDArray:
        """Return finite float32 values, channels last, after `channel_projection`."""
        block = materialize_array(get_channel_array(self.image), region=region)
        values = block.astype(np.float32).clip(-1e15, 1e15)
        return values if self.channel_projection is None else values @ self.channel_projection

    def find_plane_window(self, axis: int | None, index: int) -> Region:
        return self.find_window(_PLANE_LENGTH, axis, index)

    def read_plane(self, axis: int | None, index: int) -> Plane:
        """Read a window of section ``index`` along ``axis``, or of a 2-D image."""
        window = self.find_plane_window(axis, index)
        labels = self.read_labels(window)
        return Plane(self, window, axis, labels if axis is None else labels.squeeze(axis))

    def list_sections(self, marked: bool) -> list[int]:
        """Return the indices along `section_axis` that hold marks, or those that hold none."""
        if self.section_axis is None:
            return [0] if self.has_marks == marked else []
        return np.flatnonzero((self.profiles[self.section_axis] > 0) == marked).tolist()


@dataclass
class Plane:
    """A 2-D window of a sample. Its image is read on request."""

    sample: LabeledSample
    window: Region
    axis: int | None
    labels: NDArray

    @cached_property
    def image(self) -> NDArray:
        return self.read_image()

    @cached_property
    def features(self) -> NDArray:
        return compute_features(self.image)

    def read_image(self, offset: int = 0) -> NDArray:
        """Return (height, width, n_channels) values, from ``offset`` sections further on."""
        if self.axis is None:
            return self.sample.read_image(self.window)
        window = list(self.window)
        index = window[self.axis].start + offset
        window[self.axis] = slice(index, index + 1)
        return self.sample.read_image(tuple(window)).squeeze(self.axis)


def select_evenly[T](items: Sequence[T], count: int) -> list[T]:
    """Return up to ``count`` items, from the centers of equal parts of the sequence."""
    count = min(count, len(items))
    return [items[(2 * i + 1) * len(items) // (2 * count)] for i in range(count)]


def fit_channel_projection(samples: Sequence[LabeledSample]) -> NDArray | None:
    """Return the first `_MAX_CHANNEL_COUNT` principal axes as columns; None if no more channels.

    In a spectrum, objects can be invisible in each single channel.
    """
    if get_channel_array(samples[0].image).shape[-1] <= _MAX_CHANNEL_COUNT:
        return None
    sample = next((sample for sample in samples if sample.has_marks), samples[0])
    block = sample.read_image(sample.find_window(_PROJECTION_LENGTHS[len(sample.shape)]))
    pixels = block.reshape(-1, block.shape[-1]).astype(float)
    _, _, axes = np.linalg.svd(pixels - pixels.mean(axis=0), full_matrices=False)
    return axes[:_MAX_CHANNEL_COUNT].T.astype(np.float32)


def read_marked_planes(samples: Sequence[LabeledSample], count: int) -> list[Plane]:
    """Return up to ``count`` evenly spaced planes that hold marks."""
    sections = [(sample, index) for sample in samples for index in sample.list_sections(True)]
    return [
        sample.read_plane(sample.section_axis, index)
        for sample, index in select_evenly(sections, count)
    ]
