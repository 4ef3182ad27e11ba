"""Recognizing annotation files by name."""

import re
import zipfile
from pathlib import Path

from .._exceptions import wrap_read_errors

IMAGEJ_SUFFIXES = (".roi", ".zip")
QUPATH_SUFFIXES = (".geojson", ".geojson.gz", ".json")
#: How much of a ``.json`` file is searched for a GeoJSON key, in bytes.
_JSON_PROBE_BYTES = 4096
_GEOJSON_MARKER = re.compile(rb'"(FeatureCollection|Feature|geometry|coordinates)"')


def get_annotation_suffix(path: Path) -> str | None:
    """Return the extension of ``path`` in lower case if annotation files have it, or else None."""
    name = path.name.lower()
    return next(filter(name.endswith, IMAGEJ_SUFFIXES + QUPATH_SUFFIXES), None)


def is_annotation_file(path: Path) -> bool:
    """Return whether ``path`` is an annotation file, rather than any other ZIP or JSON file."""
    suffix = get_annotation_suffix(path)
    if suffix is None or not path.is_file():
        return False
    if suffix == ".json":
        with path.open("rb") as file:
            return bool(_GEOJSON_MARKER.search(file.read(_JSON_PROBE_BYTES)))
    if suffix == ".zip":
        with wrap_read_errors(path), zipfile.ZipFile(path) as archive:
            names = archive.namelist()
        return not names or any(name.lower().endswith(".roi") for name in names)
    return True
