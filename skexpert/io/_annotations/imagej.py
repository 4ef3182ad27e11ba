"""ImageJ's ROI files and ROI sets, through roifile."""

import math
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import shapely
from roifile import ROI_OPTIONS, ROI_SUBTYPE, ROI_TYPE, ImagejRoi, roiwrite
from scipy.interpolate import CubicSpline

from .polygons import convert_to_areas
from .shapes import Shape, Vertices

_POLYGON_TYPES = (ROI_TYPE.POLYGON, ROI_TYPE.FREEHAND, ROI_TYPE.TRACED)
_LINE_TYPES = (ROI_TYPE.LINE, ROI_TYPE.POLYLINE, ROI_TYPE.FREELINE, ROI_TYPE.ANGLE)
#: Overlay elements that mark no pixels.
_DECORATION_SUBTYPES = (ROI_SUBTYPE.TEXT, ROI_SUBTYPE.ARROW, ROI_SUBTYPE.IMAGE)
#: ImageJ's integer coordinates are pixel corners for areas, but pixel centers for lines and points.
_CENTER_OFFSET = 0.5
#: The ROI Manager's default name in a stack: slice, y and x.
_NAME_WITH_SLICE = re.compile(r"(\d{4,})-\d{4,}-\d{4,}(-\d{1,3})*")
#: The ROI property that holds a class name.
_CLASS_PROPERTY = "class"
#: ImageJ evaluates a spline about this often, in pixels along its polygon.
_SPLINE_STEP = 2
_MIN_SPLINE_POINT_COUNT = 100
_MAX_ROI_BYTES = 2**28
#: The codes of java.awt.geom.PathIterator.
_MOVE_TO = 0
_LINE_TO = 1
_CLOSE_PATH = 4
#: The largest coordinate that ImageJ reads from a 16-bit field.
_MAX_INTEGER_COORDINATE = 60_535


def read_shapes(path: Path) -> list[Shape]:
    """Return the ROIs of a ``.roi`` or ``.zip`` file. Each point of a multi-point ROI is one."""
    rois: Iterable[Any] = (
        _read_roi_set(path) if path.suffix.lower() == ".zip" else [ImagejRoi.fromfile(path)]
    )
    return [
        shape
        for roi in rois
        if roi.subtype not in _DECORATION_SUBTYPES
        for shape in _convert_roi(roi)
    ]


def _read_roi_set(path: Path) -> Iterator[ImagejRoi]:
    """Yield the ROIs of an archive. As in ImageJ, one without a name has that of its entry."""
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            name = PurePosixPath(entry.filename)
            # macOS adds a hidden entry for each file that it compresses.
            if name.suffix.lower() != ".roi" or name.name.startswith("._"):
                continue
            if entry.file_size > _MAX_ROI_BYTES:
                raise ValueError(f"its entry {name} has {entry.file_size:,} bytes")
            roi = ImagejRoi.frombytes(archive.read(entry))
            roi.name = roi.name or name.stem
            yield roi


def _convert_roi(roi: ImagejRoi) -> Iterator[Shape]:
    shape = _describe_roi(roi)
    if roi.composite:
        try:
            rings = roi.coordinates(multi=True)
        except NotImplementedError:
            raise ValueError(
                f"the composite ROI {roi.name!r} has Bezier curves. In ImageJ, replace it with "
                "Edit > Selection > Create Mask, then Create Selection"
            ) from None
        shape.areas = [[ring.astype(float) for ring in rings]]
    elif roi.roitype in (ROI_TYPE.RECT, ROI_TYPE.OVAL):
        shape.areas = [[_make_rounded_rectangle(roi)]]
    elif roi.roitype not in (*_POLYGON_TYPES, *_LINE_TYPES, ROI_TYPE.POINT):
        raise ValueError(f"the ROI {roi.name!r} has the unknown type {roi.roitype.value}")
    elif not len(vertices := np.asarray(roi.coordinates(), float)):
        return
    elif roi.roitype == ROI_TYPE.POINT:
        yield from _split_points(roi, shape, vertices + _CENTER_OFFSET)
        return
    elif roi.roitype in _POLYGON_TYPES:
        shape.areas = [[_apply_spline(roi, vertices, is_closed=True)]]
    else:
        line = _apply_spline(roi, vertices, is_closed=False) + _CENTER_OFFSET
        shape.lines = [line]
        if (width := roi.float_stroke_width or roi.stroke_width) > 1:
            shape.areas = convert_to_areas(_widen_line(line, width))
    yield shape


def _describe_roi(roi: ImagejRoi) -> Shape:
    """Return a shape with the name, class and position of ``roi``, but no geometry."""
    shape = Shape(name=roi.name)
    if _CLASS_PROPERTY in roi.properties:
        shape.class_name = str(roi.properties[_CLASS_PROPERTY])
    elif roi.group:
        shape.class_name = f"group {roi.group}"
    if roi.c_position or roi.z_position or roi.t_position:
        shape.section = roi.z_position - 1 if roi.z_position > 0 else None
        shape.time = roi.t_position - 1 if roi.t_position > 0 else None
    elif roi.position > 0:
        shape.stack_index = roi.position - 1
    elif (match := _NAME_WITH_SLICE.fullmatch(roi.name)) and int(match[1]):
        shape.stack_index = int(match[1]) - 1
    return shape


def _split_points(roi: ImagejRoi, shape: Shape, points: Vertices) -> Iterator[Shape]:
    """Yield a copy of ``shape`` for each point, with the point's own counter and slice."""
    has_counters = roi.counters is not None and bool(roi.counters.any())
    for index, point in enumerate(points):
        point_shape = replace(shape, lines=[point[np.newaxis]])
        if has_counters and roi.counters is not None and shape.class_name is None:
            point_shape.class_name = f"counter {roi.counters[index]}"
        if roi.counter_positions is not None and roi.counter_positions[index]:
            point_shape.section = point_shape.time = None
            point_shape.stack_index = int(roi.counter_positions[index]) - 1
        yield point_shape


def _make_rounded_rectangle(roi: ImagejRoi) -> Vertices:
    """Return a ring that is exact at every row's center, for a rectangle or an oval."""
    corner = np.array([roi.left, roi.top], float)
    width = roi.right - roi.left
    height = roi.bottom - roi.top
    if roi.roitype == ROI_TYPE.OVAL:
        x_radius, y_radius = width / 2, height / 2
    else:
        x_radius = min(roi.rounded_rect_arc_size, width) / 2
        y_radius = min(roi.rounded_rect_arc_size, height) / 2
    if min(x_radius, y_radius) <= 0:
        return np.array([[0, 0], [width, 0], [width, height], [0, height]]) + corner
    y = np.concatenate([[0], np.arange(height) + _CENTER_OFFSET, [height]])
    corner_depths = np.maximum(np.abs(y - height / 2) - (height / 2 - y_radius), 0) / y_radius
    insets = x_radius * (1 - np.sqrt(1 - np.minimum(corner_depths, 1) ** 2))
    left_edge = np.column_stack([insets, y])
    right_edge = np.column_stack([width - insets, y])
    return np.concatenate([left_edge, right_edge[::-1]]) + corner


def _apply_spline(roi: ImagejRoi, vertices: Vertices, is_closed: bool) -> Vertices:
    """Return points on the spline through ``vertices`` if ``roi`` is spline-fitted."""
    if not roi.options & ROI_OPTIONS.SPLINE_FIT:
        return vertices
    nodes = np.concatenate([vertices, vertices[:1]]) if is_closed else vertices
    nodes = nodes[np.append(True, np.diff(nodes, axis=0).any(axis=1))]
    if len(nodes) <= 2:
        return vertices
    lengths = np.linalg.norm(np.diff(nodes, axis=0), axis=1)
    knots = np.append(0, np.cumsum(np.sqrt(lengths)))
    spline = CubicSpline(knots, nodes, bc_type="periodic" if is_closed else "natural")
    point_count = max(_MIN_SPLINE_POINT_COUNT, math.floor(lengths.sum() / _SPLINE_STEP))
    return spline(np.linspace(0, knots[-1], point_count))


def _widen_line(line: Vertices, width: float) -> shapely.Geometry:
    """Return the area of a stroke ``width`` pixels wide, which includes its end pixels."""
    line = line[np.append(True, np.diff(line, axis=0).any(axis=1))]
    if len(line) == 1:
        return shapely.Point(line[0]).buffer(width / 2)
    directions = line[[0, -1]] - line[[1, -2]]
    line[[0, -1]] += _CENTER_OFFSET * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    return shapely.LineString(line).buffer(width / 2, cap_style="flat", join_style="bevel")


def write_shapes(path: Path, shapes: Sequence[Shape]) -> None:
    """Write areas with integer vertices as a ROI set."""
    roiwrite(path, (_make_roi(shape) for shape in shapes), mode="w")


def _make_roi(shape: Shape) -> ImagejRoi:
    rings = [ring[:-1] for area in shape.areas for ring in area]
    (left, top), (right, bottom) = shape.compute_bounds().astype(int).tolist()
    roi = ImagejRoi(name=shape.name, left=left, top=top, right=right, bottom=bottom)
    if len(rings) == 1 and max(right, bottom) <= _MAX_INTEGER_COORDINATE:
        roi.roitype = ROI_TYPE.TRACED
        roi.integer_coordinates = (rings[0] - (left, top)).astype(np.int32)
        roi.n_coordinates = len(rings[0])
    else:
        roi.roitype = ROI_TYPE.RECT
        roi.multi_coordinates = np.concatenate([_encode_ring(ring) for ring in rings])
        roi.shape_roi_size = len(roi.multi_coordinates)
    roi.z_position = 0 if shape.section is None else shape.section + 1
    roi.t_position = 0 if shape.time is None else shape.time + 1
    # ImageJ loads these lines as Java properties, whose keys end at a space, colon or equals sign.
    properties: dict[str, object] = {
        re.sub(r"[\s:=\\]+", "_", name): value for name, value in shape.measurements.items()
    }
    if shape.class_name is not None:
        properties[_CLASS_PROPERTY] = " ".join(shape.class_name.splitlines())
    roi.properties = properties
    return roi


def _encode_ring(ring: Vertices) -> np.ndarray:
    """Return the path segments that draw ``ring``, as a flat float32 array."""
    segments = np.column_stack([np.full(len(ring), _LINE_TO), ring])
    segments[0, 0] = _MOVE_TO
    return np.append(segments, _CLOSE_PATH).astype(np.float32)
