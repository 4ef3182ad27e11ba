"""Reading ImageJ and QuPath annotations as label images."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from ..._core.image import Image
from ..._core.typing import Array
from .annotation_file import AnnotationFile
from .naming import assign_class_values, collect_class_names

_KINDS = ("classes", "scribbles", "instances")


def read_annotations(
    path: str | os.PathLike[str],
    image: Image | Array | Sequence[int],
    *,
    kind: Literal["classes", "scribbles", "instances"] = "classes",
    classes: Mapping[str, int] | None = None,
    time: int | None = None,
    unlabeled: int = -1,
    skip_empty_sections: bool = False,
    nuclei: bool = False,
    downsample: float | Sequence[float] = 1,
    lazy: bool | None = None,
) -> Image:
    """Read an ImageJ ROI set or QuPath's GeoJSON as a label image.

    A pixel belongs to an area that contains its center. Lines have their stroke width, and a point
    is one pixel. Where annotations overlap, the smaller one is on top.

    Parameters
    ----------
    path : str or Path
        A ``.roi``, ``.zip``, ``.geojson``, ``.geojson.gz`` or ``.json`` file.
    image : Image, array or tuple of int
        The annotated image, or its spatial shape. A plain array has no channel axis.
    kind : {"classes", "scribbles", "instances"}, default="classes"
        "classes" gives each annotation its class's value, and all other pixels 0. "scribbles"
        leaves those ``unlabeled``. "instances" gives each annotation an id, from 1.
    classes : mapping of str to int, optional
        The label value of each class name; any other class is an error. By default, the result of
        `read_annotation_classes` for this file alone. Pass that of all files to label them alike.
    time : int, optional
        The time point of ``image``, from 0, if the file annotates a time series.
    unlabeled : int, default=-1
        The label value of unlabeled pixels.
    skip_empty_sections : bool, default=False
        If True, the sections of a stack that have no annotation are ``unlabeled`` instead of 0.
    nuclei : bool, default=False
        If True, QuPath's cell objects are reduced to their nuclei.
    downsample : float or (float, float), default=1
        The size of a pixel of ``image`` along y and x, in pixels of the annotated resolution.
    lazy : bool, optional
        Whether to return a Dask array that is drawn on demand. By default, only if the pixels of
        ``image`` are on disk.

    Returns
    -------
    Image
        Integers, with the spatial shape and calibration of ``image``.

    See Also
    --------
    read_annotation_classes : The label value of each class in some files.
    write_annotations : Write object ids as outlines.

    Examples
    --------
    >>> import tempfile
    >>> from skexpert.io import read_annotations, write_annotations
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     write_annotations(f"{directory}/RoiSet.zip", [[0, 7, 7], [3, 0, 7]])
    ...     mask = read_annotations(f"{directory}/RoiSet.zip", (2, 3))
    ...     ids = read_annotations(f"{directory}/RoiSet.zip", (2, 3), kind="instances")
    >>> mask.tolist(), ids.tolist()
    ([[0, 1, 1], [1, 0, 1]], [[0, 7, 7], [3, 0, 7]])
    """
    if kind not in _KINDS:
        raise ValueError(f"kind must be one of {_KINDS}, got {kind!r}.")
    if time is not None and time < 0:
        raise ValueError(f"time must be an index from 0, got {time!r}.")
    if np.shape(downsample) not in ((), (2,)) or not np.greater(downsample, 0).all():
        raise ValueError(f"downsample must be one or two positive numbers, got {downsample!r}.")
    if isinstance(image, tuple | list):
        image = np.broadcast_to(np.uint8(0), image)
    if not isinstance(image, Image):
        image = Image(image)
    if lazy is None:
        lazy = not isinstance(image.data, np.ndarray)
    return AnnotationFile(Path(path).expanduser()).rasterize(
        image,
        kind=kind,
        classes=classes,
        time=time,
        unlabeled=unlabeled,
        skip_empty_sections=skip_empty_sections,
        nuclei=nuclei,
        downsample=downsample,
        lazy=lazy,
    )


def read_annotation_classes(
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    scribbles: bool = False,
    unlabeled: int = -1,
) -> dict[str, int]:
    """Return a label value for each class in some ImageJ ROI sets or QuPath GeoJSON files.

    An annotation's class is its QuPath classification or ImageJ group, or else its name without a
    number that counts objects. "background" and "Ignore*" are 0, "group 3" is 3, and the other
    classes are numbered from 1 in alphabetical order.

    Parameters
    ----------
    paths : str, Path or sequence of them
        The files.
    scribbles : bool, default=False
        Whether the files are scribbles, which need at least two classes: "stroke 1" and
        "stroke 2" are then two, if there is no other.
    unlabeled : int, default=-1
        The label value of unlabeled pixels, which no class gets.

    Returns
    -------
    dict of str to int
        The ``classes`` of `read_annotations`, in ascending order of value.
    """
    files = [paths] if isinstance(paths, str | os.PathLike) else paths
    shapes = (AnnotationFile(Path(file).expanduser()).shapes for file in files)
    return assign_class_values(collect_class_names(shapes, scribbles), unlabeled)
