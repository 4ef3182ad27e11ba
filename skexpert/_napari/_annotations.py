"""Converting ImageJ's and QuPath's annotations to a layer of scribbles."""

from pathlib import Path
from typing import Any

import numpy as np

from .._core.image import Image
from .._core.lazy.dask_arrays import read_region
from .._core.runtime.progress import track_progress
from ..io import AnnotationFile, read_annotation_classes
from ._scene import Scene
from ._training import UNLABELED


def read_scribbles(path: Path, scene: Scene, file_grid: Image | None) -> tuple[Any, dict[str, int]]:
    """Return the annotations as labels of ``scene``'s shape, and each class name's label.

    ``file_grid`` describes the image's file, if the reader reoriented that. Annotations refer to
    the stored pixels.
    """
    file = AnnotationFile(path)
    classes = read_annotation_classes(path, scribbles=True, unlabeled=UNLABELED)
    labels = scene.allocate_array(np.min_scalar_type(max(classes.values(), default=0)))
    image = scene.get_image(0)
    if file_grid is not None and file_grid.spatial_shape == image.spatial_shape:
        image = file_grid
    has_samples = "T" in scene.axes
    for index in track_progress(range(scene.sample_count), "Reading the annotations", 0):
        sample = file.rasterize(
            image,
            kind="scribbles",
            classes=classes,
            time=index if has_samples else None,
            unlabeled=UNLABELED,
            downsample=scene.level_factors[-2:],
            lazy=scene.is_large,
        )
        for region in scene.list_storage_regions():
            scene.store_result(labels, index, region, read_region(sample.data, region))
    return labels, classes
