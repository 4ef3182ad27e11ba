"""Writing object ids as outlines for ImageJ and QuPath."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from numpy.typing import ArrayLike

from ..._core import geometry
from ..._core.files import open_atomic_path
from ..._core.image import Image
from .._region_arrays import permute_axes
from .paths import QUPATH_SUFFIXES, get_annotation_suffix
from .shapes import Shape

if TYPE_CHECKING:
    import pandas as pd

type _Labels = Image | ArrayLike

_OUTPUT_SUFFIXES = (".zip", *QUPATH_SUFFIXES)
_OBJECT_TYPES = ("detection", "annotation")
_ID_COLUMN = "label"
_TIME_COLUMN = "time"


def write_annotations(
    path: str | os.PathLike[str],
    labels: _Labels | Mapping[int, _Labels],
    *,
    measurements: pd.DataFrame | None = None,
    class_column: str | None = None,
    object_type: Literal["detection", "annotation"] = "detection",
) -> None:
    """Write the outline of each object, as an ImageJ ROI set or as GeoJSON for QuPath.

    Outlines follow the pixels' edges, with holes and separate parts, so that `read_annotations`
    with ``kind="instances"`` returns the same ids pixel for pixel. A 3-D object has one outline
    per section. The file appears only once it is complete.

    Parameters
    ----------
    path : str or Path
        A name that ends in ``.zip`` for ImageJ, or in ``.geojson`` or ``.geojson.gz`` for QuPath.
    labels : Image, array or mapping of int to them
        Positive integer ids on a background of 0, in 2-D or 3-D; or one such image for each time
        point, keyed by its index from 0.
    measurements : DataFrame, optional
        One row per object, identified by the column ``label`` and, in a time series, ``time``.
        The other numeric columns become QuPath measurements or ImageJ ROI properties.
    class_column : str, optional
        The column of ``measurements`` that holds each object's class name.
    object_type : {"detection", "annotation"}, default="detection"
        The type of QuPath's objects. Annotations can be edited, but many of them slow it down.

    See Also
    --------
    read_annotations : Read such a file as a label image.
    """
    path = Path(path).expanduser()
    suffix = get_annotation_suffix(path)
    if suffix not in _OUTPUT_SUFFIXES:
        raise ValueError(
            f"Cannot write outlines to {path}: the name must end in .zip (ImageJ) or .geojson "
            "(QuPath)."
        )
    if object_type not in _OBJECT_TYPES:
        raise ValueError(f"object_type must be one of {_OBJECT_TYPES}, got {object_type!r}.")
    frames = labels.items() if isinstance(labels, Mapping) else [(None, labels)]
    rows = _index_rows(measurements, class_column, has_time=isinstance(labels, Mapping))
    shapes = []
    for time, frame in frames:
        for object_id, shape in _trace_objects(frame, None if time is None else int(time)):
            shape.name = shape.format_object_name(object_id)
            shape.class_name, shape.measurements = rows.get((time, object_id), (None, {}))
            shapes.append(shape)
    # These import Shapely and roifile, which most programs do not need.
    from . import imagej, qupath

    with open_atomic_path(path) as temporary_path:
        if suffix == ".zip":
            imagej.write_shapes(temporary_path, shapes)
        else:
            qupath.write_shapes(temporary_path, shapes, object_type)


def _index_rows(
    table: pd.DataFrame | None, class_column: str | None, has_time: bool
) -> dict[tuple[int | None, int], tuple[str | None, dict[str, float]]]:
    """Map each (time, object id) in ``table`` to its class name and its finite measurements."""
    if table is None:
        if class_column is not None:
            raise ValueError("class_column names a column of measurements: give both.")
        return {}
    key_columns = [_TIME_COLUMN, _ID_COLUMN] if has_time else [_ID_COLUMN]
    for column in filter(None, [*key_columns, class_column]):
        if column not in table:
            raise ValueError(f"measurements has no column {column!r}, only {list(table)}.")
    if table.duplicated(key_columns).any():
        raise ValueError(
            f"measurements has several rows with the same {' and '.join(key_columns)}: select "
            "the rows of one image."
        )
    times: Sequence[int | None] = table[_TIME_COLUMN].tolist() if has_time else [None] * len(table)
    class_names: list[str | None] = [None] * len(table)
    if class_column is not None:
        class_names = table[class_column].astype("string").to_numpy(object, na_value=None).tolist()
    numbers = table.drop(columns=key_columns).select_dtypes(["number", "bool"]).astype(float)
    finite_rows = (
        {str(name): value for name, value in zip(numbers, row, strict=True) if math.isfinite(value)}
        for row in numbers.to_numpy().tolist()
    )
    keys = zip(times, table[_ID_COLUMN].tolist(), strict=True)
    return dict(zip(keys, zip(class_names, finite_rows, strict=True), strict=True))


def _trace_objects(labels: _Labels, time: int | None) -> Iterator[tuple[int, Shape]]:
    """Yield each object's id and outline in each section, in the orientation of the source file."""
    from .polygons import trace_plane

    image = labels if isinstance(labels, Image) else Image(labels)
    if image.dtype.kind not in "biu" or image.channel_axis is not None:
        raise ValueError(f"labels must be integers without a channel axis, got {image!r}.")
    if time is not None and time < 0:
        raise ValueError(f"The keys of labels must be time indices from 0, got {time}.")
    data = geometry.restore_file_orientation(image, permute_axes).data
    for section in range(data.shape[0]) if image.ndim == 3 else [None]:
        plane = data if section is None else data[section]
        for object_id, areas in trace_plane(plane):
            yield object_id, Shape(areas=areas, section=section, time=time)
