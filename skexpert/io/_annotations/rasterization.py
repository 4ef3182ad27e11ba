"""Drawing shapes into any region of a label image."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..._core.lazy.regions import Region, get_region_shape
from .shapes import Area, Shape, Vertices

#: From a pixel's corner to its center, in pixels.
_CENTER_OFFSET = 0.5
#: An outline that passes a pixel's center by less than this many pixels passes through it.
_TIE_TOLERANCE = 1e-8


class ShapeRasterizer:
    """Draws shapes with their ``values`` into a (section, row, column) image, smaller ones on top.

    ``fill_values`` holds each section's value outside the shapes. ``downsample`` is the (x, y) size
    of a pixel in the shapes' coordinates.
    """

    def __init__(
        self,
        shapes: Sequence[Shape],
        values: Sequence[int],
        fill_values: NDArray[np.integer],
        downsample: NDArray[np.float64],
        dtype: DTypeLike,
    ) -> None:
        order = np.argsort([-shape.compute_enclosed_area() for shape in shapes], kind="stable")
        self._shapes = [shapes[index] for index in order]
        self._values = [values[index] for index in order]
        self._fill_values = fill_values.astype(dtype)
        self._downsample = downsample
        bounds = np.reshape([shape.compute_bounds() for shape in self._shapes], (-1, 2, 2))
        pixel_bounds = np.floor(bounds / downsample)[..., ::-1]
        section_ranges = [
            (0, len(fill_values) - 1) if shape.section is None else (shape.section,) * 2
            for shape in self._shapes
        ]
        first_sections, last_sections = np.reshape(section_ranges, (-1, 2)).T
        self._starts = np.column_stack([first_sections, pixel_bounds[:, 0]]).astype(np.int64)
        self._stops = np.column_stack([last_sections, pixel_bounds[:, 1]]).astype(np.int64) + 1

    def count_outside(self, shape: Sequence[int]) -> int:
        """Return the number of shapes whose bounding box lies outside an image of ``shape``."""
        return int(((self._stops <= 0) | (self._starts >= shape)).any(axis=1).sum())

    def draw_region(self, region: Region) -> NDArray:
        """Return the labels of ``region``."""
        labels = np.empty(get_region_shape(region), self._fill_values.dtype)
        labels[...] = self._fill_values[region[0], np.newaxis, np.newaxis]
        origin = np.array([span.start for span in region])
        starts = np.maximum(self._starts, origin)
        stops = np.minimum(self._stops, [span.stop for span in region])
        for index in np.flatnonzero((starts < stops).all(axis=1)):
            spans = map(slice, starts[index] - origin, stops[index] - origin, strict=True)
            window = labels[tuple(spans)]
            mask = self._draw_mask(self._shapes[index], starts[index, 1:], stops[index, 1:])
            np.copyto(window, self._values[index], where=mask)
        return labels

    def _draw_mask(self, shape: Shape, start: NDArray, stop: NDArray) -> NDArray[np.bool_]:
        """Return the pixels of ``shape`` between the (row, column) indices ``start``, ``stop``."""
        mask = np.zeros(stop - start, bool)
        for area in shape.areas:
            _fill_area(mask, [ring / self._downsample for ring in area], start)
        for line in shape.lines:
            indices = _list_line_pixels(line / self._downsample) - start
            is_inside = ((indices >= 0) & (indices < mask.shape)).all(axis=1)
            mask[*indices[is_inside].T] = True
        return mask


def _fill_area(mask: NDArray[np.bool_], rings: Area, origin: NDArray) -> None:
    """Set the pixels whose centers lie in an odd number of rings. ``mask`` starts at ``origin``.

    As in ImageJ, a center on the outline is inside at a right or bottom edge only, so that adjacent
    areas neither overlap nor leave a gap. The fills of scikit-image, OpenCV and Pillow include both
    edges.
    """
    first = np.concatenate(rings)
    second = np.concatenate([np.roll(ring, -1, axis=0) for ring in rings])
    is_downward = (first[:, 1] < second[:, 1])[:, np.newaxis]
    upper = np.where(is_downward, first, second)
    lower = np.where(is_downward, second, first)
    height, width = mask.shape
    first_rows = np.clip(_find_next_center(upper[:, 1]) - origin[0], 0, height)
    stop_rows = np.clip(_find_next_center(lower[:, 1]) - origin[0], 0, height)
    edges, row_offsets = _enumerate_repeats(stop_rows - first_rows)
    if not len(edges):
        return
    rows = first_rows[edges] + row_offsets
    x, y = upper[edges].T
    x_step, y_step = (lower - upper)[edges].T
    crossings = x + (rows + origin[0] + _CENTER_OFFSET - y) * x_step / y_step
    columns = np.clip(_find_next_center(crossings) - origin[1], 0, width)
    top, left, right = rows.min(), columns.min(), columns.max()
    toggles = np.zeros((rows.max() + 1 - top, right + 1 - left), bool)
    np.logical_xor.at(toggles, (rows - top, columns - left), True)
    is_inside = np.logical_xor.accumulate(toggles[:, :-1], axis=1)
    mask[top : top + len(toggles), left:right] |= is_inside


def _find_next_center(coordinates: NDArray[np.float64]) -> NDArray[np.int64]:
    """Return the index of the first pixel whose center lies beyond each coordinate."""
    return np.floor(coordinates + (_CENTER_OFFSET + _TIE_TOLERANCE)).astype(np.int64)


def _list_line_pixels(vertices: Vertices) -> NDArray[np.int64]:
    """Return the (row, column) indices of an 8-connected path through the vertices' pixels."""
    differences = np.diff(vertices, axis=0)
    step_counts = np.ceil(np.abs(differences).max(axis=1)).astype(np.int64)
    segments, steps = _enumerate_repeats(step_counts)
    offsets = differences[segments] * steps[:, np.newaxis] / step_counts[segments, np.newaxis]
    points = np.concatenate([vertices[segments] + offsets, vertices[-1:]])
    return np.floor(points[:, ::-1]).astype(np.int64)


def _enumerate_repeats(counts: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return every pair ``(i, j)`` with ``0 <= j < counts[i]``, as two arrays."""
    indices = np.repeat(np.arange(len(counts)), counts)
    return indices, np.arange(len(indices)) - (np.cumsum(counts) - counts)[indices]
