"""Strokes that encircle all other strokes, and the exterior that they imply.

To mark one organ or cell per image, people scribble inside it and draw a background stroke around
it. The distant background then has no labels, although it may look like anything.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.spatial import ConvexHull, KDTree

from .._core.labels import Labels, SparseLabels
from ._scribbles import find_plane_axes

#: Enclosures count only if at least this many planes have one.
_MIN_PLANE_COUNT = 5
#: They must also be in this fraction of the planes that have strokes of the enclosed classes.
_MIN_PLANE_FRACTION = 0.6
#: A stroke encircles if it runs along this fraction of the convex hull of a plane's strokes.
_MIN_PERIMETER_FRACTION = 0.6
#: A stroke runs along the hull within this fraction of the hull's perimeter, or 2 pixels.
_PERIMETER_TOLERANCE = 0.015
#: The exterior extends this many pixels beyond the bounding box of a plane's strokes.
_EXTERIOR_MARGIN = 192
#: The number of exterior pixels that are labeled, per scribbled pixel.
_EXTERIOR_PIXELS_PER_LABEL = 2
#: The last planes, this fraction of them, are held out to validate the exterior.
_HELD_OUT_FRACTION = 0.2


class _Plane(NamedTuple):
    """The labeled pixels of one section: their (n_axes, n_pixels) coordinates and values."""

    sample_index: int
    axes: list[int]
    points: NDArray
    values: NDArray


class Enclosures(NamedTuple):
    """Label images derived from encircling strokes of the class ``value``.

    Attributes
    ----------
    value : int
    labels : list of SparseLabels
        The strokes, and ``value`` at random pixels outside each encircling one.
    training_labels : list of SparseLabels
        The same, without the held-out planes.
    held_out_labels : list of SparseLabels
        The encircled strokes of the held-out planes.
    """

    value: int
    labels: list[Labels]
    training_labels: list[Labels]
    held_out_labels: list[SparseLabels]


def find_enclosures(
    labels: Sequence[Labels], classes: NDArray, fill_value: int, rng: np.random.Generator
) -> Enclosures | None:
    """Return the enclosures, if in most planes one class's stroke encircles all the others."""
    planes = list(_iter_planes(labels, fill_value))
    if len(planes) < _MIN_PLANE_COUNT:
        return None
    outer_values = [_find_encircling_class(plane) for plane in planes]
    value = max(classes.tolist(), key=outer_values.count)
    mixed_indices = [i for i, plane in enumerate(planes) if (plane.values != value).any()]
    enclosed_indices = [i for i in mixed_indices if outer_values[i] == value]
    if len(enclosed_indices) < max(_MIN_PLANE_COUNT, _MIN_PLANE_FRACTION * len(mixed_indices)):
        return None
    held_out_count = round(_HELD_OUT_FRACTION * len(enclosed_indices))
    held_out_indices = set(enclosed_indices[-held_out_count:])
    extended = [
        _add_exterior(plane, labels[plane.sample_index].shape, value, rng)
        if outer_value == value
        else plane
        for plane, outer_value in zip(planes, outer_values, strict=True)
    ]
    training = [plane for i, plane in enumerate(extended) if i not in held_out_indices]
    if len(np.unique(np.concatenate([plane.values for plane in training]))) < len(classes):
        return None
    label_sets = [
        _merge_planes(part, labels, fill_value)
        for part in (extended, training, [planes[i] for i in sorted(held_out_indices)])
    ]
    held_out_labels = [label.select(label.values != value) for label in label_sets[2]]
    return Enclosures(value, [*label_sets[0]], [*label_sets[1]], held_out_labels)


def _iter_planes(labels: Sequence[Labels], fill_value: int) -> Iterator[_Plane]:
    """Yield the labeled planes. A volume is cut into the fewest sections that hold its labels."""
    for sample_index, label in enumerate(labels):
        if isinstance(label, SparseLabels):
            points, values = label.points, label.values
        else:
            points = np.array(np.nonzero(label != fill_value))
            values = label[tuple(points)]
        if not len(values):
            continue
        axes, _ = find_plane_axes(points)
        sections = np.delete(points, axes, axis=0).sum(axis=0)
        order = np.argsort(sections, kind="stable")
        for members in np.split(order, np.flatnonzero(np.diff(sections[order])) + 1):
            yield _Plane(sample_index, axes, points[:, members], values[members])


def _get_contour_points(plane: _Plane) -> NDArray:
    """Return the in-plane coordinates as OpenCV's (n_points, 2) array."""
    return np.ascontiguousarray(plane.points[plane.axes].T, np.int32)


def _find_encircling_class(plane: _Plane) -> int | None:
    """Return the class whose strokes follow most of the convex hull of all the plane's strokes."""
    points = _get_contour_points(plane)
    corner_indices = cv2.convexHull(points, returnPoints=False).ravel()
    value = plane.values[corner_indices[0]]
    corners = points[corner_indices]
    if len(corners) < 3 or (plane.values[corner_indices] != value).any():
        return None
    perimeter = cv2.arcLength(corners, closed=True)
    closed_corners = np.vstack([corners, corners[:1]])
    arc_lengths = np.append(0, np.hypot(*np.diff(closed_corners, axis=0).T).cumsum())
    positions = np.linspace(0, perimeter, 64, endpoint=False)
    probes = np.column_stack([np.interp(positions, arc_lengths, axis) for axis in closed_corners.T])
    distances, _ = KDTree(points[plane.values == value]).query(probes)
    is_covered = distances <= max(_PERIMETER_TOLERANCE * perimeter, 2)
    # A single straight stroke is its own hull, but encircles nothing.
    is_round = cv2.contourArea(corners) > (perimeter / 8) ** 2
    return int(value) if is_round and is_covered.mean() >= _MIN_PERIMETER_FRACTION else None


def _add_exterior(
    plane: _Plane, shape: Sequence[int], value: int, rng: np.random.Generator
) -> _Plane:
    """Return the plane with ``value`` at random pixels outside the convex hull of its strokes."""
    points = _get_contour_points(plane)
    low = np.maximum(points.min(axis=0) - _EXTERIOR_MARGIN, 0)
    high = np.minimum(points.max(axis=0) + _EXTERIOR_MARGIN + 1, np.take(shape, plane.axes))
    candidates = rng.integers(low, high, (_EXTERIOR_PIXELS_PER_LABEL * len(points), 2))
    equations = ConvexHull(points).equations
    distances = (candidates @ equations[:, :2].T + equations[:, 2]).max(axis=1)
    exterior = np.unique(candidates[distances > 1], axis=0)
    new_points = np.repeat(plane.points[:, :1], len(exterior), axis=1)
    new_points[plane.axes] = exterior.T
    return plane._replace(
        points=np.hstack([plane.points, new_points]),
        values=np.append(plane.values, np.full(len(exterior), value, plane.values.dtype)),
    )


def _merge_planes(
    planes: Sequence[_Plane], labels: Sequence[Labels], fill_value: int
) -> list[SparseLabels]:
    """Return, in the shapes of ``labels``, label images that hold only ``planes``."""
    merged = []
    for sample_index, label in enumerate(labels):
        own = [plane for plane in planes if plane.sample_index == sample_index]
        points = np.hstack([np.empty((len(label.shape), 0), int), *(p.points for p in own)])
        values = np.concatenate([np.empty(0, label.dtype), *(p.values for p in own)])
        indices = np.ravel_multi_index(tuple(points), label.shape)
        order = np.argsort(indices)
        merged.append(SparseLabels(tuple(label.shape), indices[order], values[order], fill_value))
    return merged
