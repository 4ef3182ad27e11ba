"""The shapes of one annotation file, and their label images."""

import uuid
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from ..._core import geometry
from ..._core.image import Image
from ..._core.lazy.regions import make_full_region
from ..._core.runtime.optional_dependencies import import_optional
from .._exceptions import ImageReadError, wrap_read_errors
from .._region_arrays import RegionArray, permute_axes
from . import naming
from .paths import IMAGEJ_SUFFIXES, QUPATH_SUFFIXES, get_annotation_suffix, is_annotation_file
from .rasterization import ShapeRasterizer
from .shapes import AnnotationWarning, Shape

type AnnotationKind = Literal["classes", "scribbles", "instances"]

#: The (section, row, column) shape of a lazy label image's chunks.
_CHUNK_SHAPE = (1, 2048, 2048)
_LABEL_DTYPES = (np.uint8, np.int8, np.uint16, np.int16, np.int32, np.int64)
#: The largest plausible coordinate, in pixels.
_MAX_COORDINATE = 2**24


class AnnotationFile:
    """An ImageJ or QuPath file, parsed once for any number of time points.

    Attributes
    ----------
    path : Path
    shapes : list of Shape
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        suffix = get_annotation_suffix(path)
        if suffix is None:
            raise ValueError(
                f"{path} is not named as an ImageJ ROI file ({', '.join(IMAGEJ_SUFFIXES)}) or a "
                f"GeoJSON file ({', '.join(QUPATH_SUFFIXES)})."
            )
        # These import Shapely and roifile, which most programs do not need.
        from . import imagej, qupath

        with wrap_read_errors(path):
            self.shapes = (imagej if suffix in IMAGEJ_SUFFIXES else qupath).read_shapes(path)
            if suffix == ".zip" and not is_annotation_file(path):
                raise ValueError("it is a ZIP archive without .roi files")
            for shape in self.shapes:
                if not (np.abs(shape.compute_bounds()) <= _MAX_COORDINATE).all():
                    raise ValueError(f"a coordinate is not a number within ±{_MAX_COORDINATE:,}")
        self._object_ids: dict[Shape, int] = {}

    def list_times(self, image: Image) -> list[int] | None:
        """Return the annotated time points of a time series of ``image``; None if all are."""
        times = {time for time, _ in self._resolve_planes(_convert_to_stored_volume(image), True)}
        return None if None in times else sorted(time for time in times if time is not None)

    def rasterize(
        self,
        image: Image,
        *,
        kind: AnnotationKind,
        classes: Mapping[str, int] | None = None,
        time: int | None = None,
        unlabeled: int = -1,
        skip_empty_sections: bool = False,
        is_partial: bool = False,
        nuclei: bool = False,
        downsample: float | Sequence[float] = 1,
        lazy: bool = False,
    ) -> Image:
        """Return labels on the grid of ``image``. The parameters are as for `read_annotations`.

        With ``is_partial``, instances leave the pixels outside all shapes unlabeled, as scribbles
        do, and a region that contains objects is their background.
        """
        is_partial = is_partial or kind == "scribbles"
        stored_image = geometry.restore_file_orientation(image, permute_axes)
        volume = _convert_to_stored_volume(image)
        volume_shape = volume.spatial_shape
        selected = self._select_shapes(volume, time, kind, is_partial, nuclei)
        if kind == "instances":
            values = self._get_object_ids(list(selected))
        else:
            values = self._get_class_values(list(selected), classes, unlabeled, kind == "scribbles")
        shapes = list(selected.values())
        fill_values = np.full(volume_shape[0], unlabeled if is_partial else 0)
        sections = {shape.section for shape in shapes}
        if skip_empty_sections and sections and None not in sections:
            fill_values[[index not in sections for index in range(len(fill_values))]] = unlabeled
        dtype = _choose_dtype([*values, *fill_values.tolist()])
        pixel_size = np.broadcast_to(np.asarray(downsample, float), 2)[::-1]
        rasterizer = ShapeRasterizer(shapes, values, fill_values, pixel_size, dtype)
        self._check_extent(rasterizer.count_outside(volume_shape), len(shapes), volume_shape)
        if lazy:
            data = import_optional("dask.array", "Reading lazily").from_array(
                RegionArray(rasterizer.draw_region, volume_shape, dtype),
                _CHUNK_SHAPE,
                name=f"rasterize-{uuid.uuid4().hex}",
                fancy=False,
                meta=np.empty((0, 0, 0), dtype),
            )
        else:
            data = rasterizer.draw_region(make_full_region(volume_shape))
        labels = stored_image.result(data if len(image.spatial_shape) == 3 else data[0])
        if stored_image is image:
            return labels
        return geometry.reorient_image(labels, geometry.get_orientation(image))

    def _resolve_planes(self, volume: Image, has_time: bool) -> list[tuple[int | None, int | None]]:
        """Return the time point and section of each shape, for a stack in stored orientation."""
        section_count = volume.spatial_shape[0]
        is_rgb = volume.n_channels == 3 and volume.dtype == np.uint8 and not volume.channel_names
        channel_count = 1 if is_rgb else volume.n_channels
        planes = [
            (shape.time, shape.section)
            if shape.stack_index is None
            else divmod(shape.stack_index // channel_count, section_count)
            for shape in self.shapes
        ]
        uses_time = any(time for time, _ in planes)
        uses_sections = any(section for _, section in planes)
        # A viewer may have taken a stack's sections for time points, or the reverse.
        if uses_time and not uses_sections and section_count > 1 and not has_time:
            return [(section, time) for time, section in planes]
        if uses_sections and not uses_time and section_count == 1 and has_time:
            return [(section, time) for time, section in planes]
        return planes

    def _select_shapes(
        self, volume: Image, time: int | None, kind: AnnotationKind, is_partial: bool, nuclei: bool
    ) -> dict[Shape, Shape]:
        """Map each shape of a time point to a copy that has its section and the areas to draw."""
        section_count = volume.spatial_shape[0]
        if nuclei and self.shapes and all(shape.nucleus is None for shape in self.shapes):
            raise ImageReadError(
                self.path, "nuclei=True selects nuclei, but it has no cell objects"
            )
        selected = {}
        planes = self._resolve_planes(volume, time is not None)
        for shape, (shape_time, section) in zip(self.shapes, planes, strict=True):
            if (section or 0) >= section_count or (time is None and shape_time):
                raise ImageReadError(
                    self.path,
                    f"it annotates section {section or 0} of time point {shape_time or 0} (from "
                    f"0), but the image has {section_count} section(s)"
                    + (" and no time point was selected" if time is None else ""),
                )
            if section is None and section_count > 1 and kind == "scribbles":
                raise ImageReadError(
                    self.path,
                    f"the ROI {shape.name!r} has no slice position, but the image is a stack. "
                    "Set its position in the ROI Manager, under Properties",
                )
            draws_region = is_partial if kind == "instances" else bool(shape.class_name)
            if (shape.is_container and not draws_region) or shape_time not in (None, time or 0):
                continue
            if not nuclei or shape.nucleus is None:
                selected[shape] = replace(shape, section=section)
            elif shape.nucleus:
                selected[shape] = replace(shape, section=section, areas=shape.nucleus)
        return selected

    def _get_object_ids(self, shapes: list[Shape]) -> list[int]:
        if not self._object_ids:
            objects = [shape for shape in self.shapes if not shape.is_container]
            self._object_ids = dict(zip(objects, naming.assign_object_ids(objects), strict=True))
        return [
            0 if shape.is_container or naming.is_background(shape) else self._object_ids[shape]
            for shape in shapes
        ]

    def _get_class_values(
        self,
        shapes: list[Shape],
        classes: Mapping[str, int] | None,
        unlabeled: int,
        scribbles: bool,
    ) -> list[int]:
        if classes is None:
            all_names = naming.collect_class_names([self.shapes], scribbles)
            classes = naming.assign_class_values(all_names, unlabeled)
        names = [naming.find_class_name(shape, classes) for shape in shapes]
        unknown_names = set(names) - set(classes)
        if unknown_names - {naming.UNCLASSIFIED}:
            raise ImageReadError(
                self.path,
                f"it has the class {min(unknown_names - {naming.UNCLASSIFIED})!r}, which is not "
                f"among the expected classes, {list(classes)}",
            )
        if unknown_names:
            warnings.warn(
                f"{names.count(naming.UNCLASSIFIED)} of {len(names)} annotations in {self.path} "
                "have no class, so their pixels are unlabeled.",
                AnnotationWarning,
                stacklevel=4,
            )
        return [int(classes.get(name, unlabeled)) for name in names]

    def _check_extent(self, outside_count: int, shape_count: int, shape: Sequence[int]) -> None:
        """Reject a file most of whose shapes lie outside the image, and warn if any does."""
        problem = (
            f"{outside_count} of {shape_count} annotations lie outside the image of "
            f"{shape[1]} x {shape[2]} pixels"
        )
        if 2 * outside_count > shape_count:
            raise ImageReadError(
                self.path, f"{problem}. They belong to another image, crop or resolution"
            )
        if outside_count:
            warnings.warn(f"In {self.path}, {problem}.", AnnotationWarning, stacklevel=4)


def _convert_to_stored_volume(image: Image) -> Image:
    """Return ``image`` with the axes of its file, as a stack."""
    stored_image = geometry.restore_file_orientation(image, permute_axes)
    return geometry.convert_to_volume(stored_image, permute_axes)


def _choose_dtype(values: list[int]) -> type[np.integer]:
    """Return the smallest integer type that holds all ``values``."""
    for dtype in _LABEL_DTYPES:
        if np.iinfo(dtype).min <= min(values) and max(values) <= np.iinfo(dtype).max:
            return dtype
    raise ValueError(f"Label values must fit in int64, got {min(values)} to {max(values)}.")
