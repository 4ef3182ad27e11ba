"""Conversion between label images, Shapely geometries and rings."""

from collections.abc import Iterator

import numpy as np
import shapely
from numpy.typing import NDArray

from ..._core.typing import Array
from .shapes import Area

#: A lazy image is read in strips of about this many pixels.
_STRIP_PIXEL_COUNT = 2**26


def convert_to_areas(geometry: shapely.Geometry) -> list[Area]:
    """Return the exterior ring and the holes of each polygon of a polygon or multipolygon."""
    return [
        [shapely.get_coordinates(ring) for ring in shapely.get_rings(polygon)]
        for polygon in shapely.get_parts(geometry)
        if not polygon.is_empty
    ]


def trace_plane(labels: Array) -> Iterator[tuple[int, list[Area]]]:
    """Yield each positive id of a 2-D image, with valid polygons along its pixels' edges."""
    height, width = labels.shape
    if not (height and width):
        return
    strip_height = max(_STRIP_PIXEL_COUNT // width, 1)
    runs = np.concatenate(
        [
            _find_runs(np.asarray(labels[top : top + strip_height]), top)
            for top in range(0, height, strip_height)
        ]
    )
    runs = runs[np.argsort(runs[:, 0], kind="stable")]
    object_ids, first_indices = np.unique(runs[:, 0], return_index=True)
    for object_id, object_runs in zip(object_ids, np.split(runs, first_indices)[1:], strict=True):
        areas = _merge_runs(*object_runs[:, 1:].T)
        yield int(object_id), [list(map(_remove_collinear_vertices, area)) for area in areas]


def _merge_runs(rows: NDArray, starts: NDArray, stops: NDArray) -> list[Area]:
    """Return the union of horizontal runs that are in raster order."""
    touches_next = (np.diff(rows) == 1) & (starts[1:] < stops[:-1]) & (starts[:-1] < stops[1:])
    if not touches_next.all():
        return convert_to_areas(shapely.union_all(shapely.box(starts, rows, stops, rows + 1)))
    # Most objects have one run per row, whose ends give the outline many times faster.
    y = np.column_stack([rows, rows + 1]).ravel()
    right_edge = np.column_stack([stops.repeat(2), y])
    left_edge = np.column_stack([starts.repeat(2), y])
    ring = np.concatenate([right_edge, left_edge[::-1], right_edge[:1]]).astype(float)
    return [[ring[np.append(True, np.diff(ring, axis=0).any(axis=1))]]]


def _find_runs(strip: NDArray, top: int) -> NDArray[np.int64]:
    """Return the (id, row, start, stop) of each horizontal run in a strip from row ``top``."""
    is_start = np.ones(strip.shape, bool)
    is_start[:, 1:] = strip[:, 1:] != strip[:, :-1]
    offsets = np.flatnonzero(is_start)
    rows, starts = np.divmod(offsets, strip.shape[1])
    stops = starts + np.diff(offsets, append=strip.size)
    object_ids = strip[rows, starts].astype(np.int64)
    if object_ids.min() < 0:
        raise ValueError(f"labels must be object ids from 0 to 2**63 - 1, got {object_ids.min()}.")
    return np.column_stack([object_ids, rows + top, starts, stops])[object_ids > 0]


def _remove_collinear_vertices(ring: NDArray[np.float64]) -> NDArray[np.float64]:
    """Keep the corners of a closed ring whose edges are horizontal or vertical."""
    is_horizontal = ring[1:, 1] == ring[:-1, 1]
    corners = ring[:-1][is_horizontal != np.roll(is_horizontal, 1)]
    return np.concatenate([corners, corners[:1]])
