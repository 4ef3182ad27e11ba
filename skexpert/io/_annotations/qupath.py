"""GeoJSON with QuPath's properties, through Shapely."""

import gzip
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import shapely
import shapely.geometry

from .polygons import convert_to_areas
from .shapes import Shape

type _Json = dict[str, Any]

_DETECTION_TYPES = ("detection", "cell", "PathDetectionObject", "PathCellObject")
_CELL_TYPES = ("cell", "PathCellObject")
#: Objects that only subdivide an image, unless they are classified.
_LAYOUT_TYPES = ("tile", "tmaCore", "root", "PathTileObject", "TMACoreObject", "PathRootObject")
#: QuPath's class for a region of interest.
_REGION_CLASS = "Region*"
#: Between the parts of a derived class, as in "Tumor: Positive".
_CLASS_SEPARATOR = ": "
#: An unclassified annotation around this many others is a region, and not an object.
_MIN_CHILD_COUNT = 2


def read_shapes(path: Path) -> list[Shape]:
    """Return the objects of a GeoJSON file. Each point of a multi-point object is one."""
    content = path.read_bytes()
    document = json.loads(gzip.decompress(content) if path.suffix.lower() == ".gz" else content)
    shapes: list[Shape] = []
    geometries = []
    is_detection = []
    for feature in _iter_features(document):
        properties = feature.get("properties") or {}
        object_type = (
            properties.get("objectType") or properties.get("object_type") or feature.get("id")
        )
        class_name = _get_class_name(properties.get("classification"))
        is_layout = object_type in _LAYOUT_TYPES and class_name is None
        if is_layout or class_name == _REGION_CLASS or not feature.get("geometry"):
            continue
        plane = feature["geometry"].get("plane") or {}
        shape = Shape(
            name=str(properties.get("name") or ""),
            class_name=class_name,
            section=int(plane.get("z", 0)),
            time=int(plane.get("t", 0)),
        )
        if nucleus := feature.get("nucleusGeometry"):
            shape.nucleus = convert_to_areas(shapely.geometry.shape(nucleus))
        elif object_type in _CELL_TYPES:
            shape.nucleus = []
        geometry = shapely.geometry.shape(feature["geometry"])
        for part in _iter_parts(geometry) if geometry.geom_type == "MultiPoint" else [geometry]:
            if not part.is_empty:
                shapes.append(_add_geometry(shape, part))
                geometries.append(part)
                is_detection.append(object_type in _DETECTION_TYPES)
    _mark_containers(shapes, np.array(geometries, object), np.array(is_detection, bool))
    return shapes


def _iter_features(node: Any) -> Iterator[_Json]:
    """Yield the features of a collection, array, feature or geometry, and all their children."""
    if isinstance(node, list):
        for item in node:
            yield from _iter_features(item)
    elif not isinstance(node, dict) or "type" not in node:
        raise ValueError("it is JSON, but not GeoJSON: an item has no 'type'")
    elif node["type"] == "FeatureCollection":
        yield from _iter_features(node["features"])
    elif node["type"] == "Feature":
        yield node
        yield from _iter_features((node.get("properties") or {}).get("childObjects", []))
    else:
        yield {"geometry": node}


def _get_class_name(classification: Any) -> str | None:
    """Return the full name of a classification, which is a string, a list or an object."""
    if isinstance(classification, dict):
        classification = classification.get("names") or classification.get("name")
    if isinstance(classification, list):
        return _CLASS_SEPARATOR.join(classification) or None
    return None if classification in (None, "") else str(classification)


def _iter_parts(geometry: shapely.Geometry) -> Iterator[shapely.Geometry]:
    """Yield the polygons, lines and points of any geometry."""
    if hasattr(geometry, "geoms"):
        for part in geometry.geoms:
            yield from _iter_parts(part)
    elif not geometry.is_empty:
        yield geometry


def _add_geometry(shape: Shape, geometry: shapely.Geometry) -> Shape:
    """Return a copy of ``shape`` that has ``geometry``."""
    shape = replace(shape, areas=[], lines=[])
    for part in _iter_parts(geometry):
        if isinstance(part, shapely.Polygon):
            shape.areas += convert_to_areas(part)
        else:
            shape.lines.append(shapely.get_coordinates(part))
    return shape


def _mark_containers(shapes: list[Shape], geometries: np.ndarray, is_detection: np.ndarray) -> None:
    """Set ``is_container`` on the annotations that are parents in QuPath's object hierarchy."""
    candidates = [
        index for index, shape in enumerate(shapes) if shape.areas and not is_detection[index]
    ]
    if not candidates:
        return
    # QuPath assigns a detection to the annotation around its centroid.
    extents = np.where(is_detection, shapely.centroid(geometries), shapely.make_valid(geometries))
    areas = shapely.area(geometries)
    children_by_parent: dict[int, list[int]] = {}
    for position, child in shapely.STRtree(extents).query(extents[candidates], "covers").T:
        parent = candidates[position]
        if shapes[parent].plane == shapes[child].plane and 0 < areas[child] < areas[parent]:
            children_by_parent.setdefault(parent, []).append(child)
    for parent, children in children_by_parent.items():
        has_classified_child = any(shapes[child].class_name for child in children)
        is_region = has_classified_child or len(children) >= _MIN_CHILD_COUNT
        is_unclassified = shapes[parent].class_name is None
        shapes[parent].is_container = is_detection[children].any() or (
            is_unclassified and is_region
        )


def write_shapes(path: Path, shapes: Sequence[Shape], object_type: str) -> None:
    """Write areas with integer vertices as a FeatureCollection of ``object_type`` objects."""
    features = [_make_feature(shape, object_type) for shape in shapes]
    content = json.dumps({"type": "FeatureCollection", "features": features}, separators=(",", ":"))
    is_compressed = path.suffix.lower() == ".gz"
    path.write_bytes(gzip.compress(content.encode()) if is_compressed else content.encode())


def _make_feature(shape: Shape, object_type: str) -> _Json:
    polygons = [[ring.astype(int).tolist() for ring in area] for area in shape.areas]
    geometry: _Json = {"type": "MultiPolygon", "coordinates": polygons}
    if len(polygons) == 1:
        geometry = {"type": "Polygon", "coordinates": polygons[0]}
    if shape.section or shape.time:
        geometry["plane"] = {"c": -1, "z": shape.section or 0, "t": shape.time or 0}
    properties: _Json = {"objectType": object_type, "name": shape.name}
    if shape.class_name is not None:
        names = shape.class_name.split(_CLASS_SEPARATOR)
        properties["classification"] = {"names": names} if names[1:] else {"name": names[0]}
    if shape.measurements:
        properties["measurements"] = dict(shape.measurements)
    return {"type": "Feature", "geometry": geometry, "properties": properties}
