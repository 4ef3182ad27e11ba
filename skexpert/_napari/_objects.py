"""The objects of a scene, as ids and as a table."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._core.composition import get_last_step
from .._core.image import Image
from .._core.lazy.dask_arrays import read_region
from .._core.lazy.regions import Region
from .._core.object_ids import ID_DTYPE
from .._core.runtime.progress import track_progress
from ..objects import label_objects, measure_objects
from ..segmentation import InstanceSegmenter, predict_image
from ._model_input import ModelInput
from ._prediction import Prediction
from ._scene import Scene, View


class ObjectOptions(NamedTuple):
    """The parameters of `label_objects` that the panel sets."""

    pos_label: int
    min_size: float
    split: bool


class Objects:
    """Stores and measures the ids that ``compute_ids`` returns for each sample index.

    Attributes
    ----------
    scene : Scene
    ids : array
        It has the scene's shape. Each sample's ids start at 1.
    table : DataFrame
        The columns of `measure_objects` and ``unit``, after those of ``series``, and ``time`` or
        ``image``, that the scene has.
    """

    def __init__(self, scene: Scene, compute_ids: Callable[[int], Image]) -> None:
        self.scene = scene
        self.ids = scene.allocate_array(ID_DTYPE)
        tables = []
        for index in track_progress(range(scene.sample_count), "Finding objects", 0):
            sample_ids = compute_ids(index)
            for region in scene.list_storage_regions():
                scene.store_result(self.ids, index, region, read_region(sample_ids.data, region))
            tables.append(self._measure_sample(index))
        self.table = pd.concat(tables, ignore_index=True)
        self._first_rows = np.cumsum([0, *map(len, tables)])

    def find_row(self, sample_index: int, label: int) -> int | None:
        """Return the table row of an object, or None if the sample has no such ``label``."""
        start, stop = self._first_rows[sample_index : sample_index + 2]
        (offsets,) = np.nonzero(self.table["label"].to_numpy()[start:stop] == label)
        return int(start + offsets[0]) if len(offsets) else None

    def get_location(self, row: int) -> tuple[int, Region]:
        """Return the sample index and the bounding box of the object in a table row."""
        ndim = len(self.scene.spatial_shape)
        bounds = [int(self.table[f"bbox-{index}"].iloc[row]) for index in range(2 * ndim)]
        sample_index = int(self._first_rows.searchsorted(row, side="right")) - 1
        return sample_index, tuple(map(slice, bounds[:ndim], bounds[ndim:], strict=True))

    def _measure_sample(self, sample_index: int) -> pd.DataFrame:
        scene = self.scene
        image = _load_unless_large(scene.get_image(sample_index), scene)
        ids = image.result(scene.get_result_sample(self.ids, sample_index))
        table = measure_objects(_load_unless_large(ids, scene), image)
        if "T" in scene.axes:
            table.insert(0, "time" if scene.has_time else "image", sample_index)
        if scene.series is not None:
            table.insert(0, "series", scene.series)
        return table.assign(unit=table.attrs["unit"])


def is_instance_model(model: Any) -> bool:
    """Return whether ``model`` predicts object ids rather than classes."""
    return isinstance(get_last_step(model), InstanceSegmenter)


def find_class_objects(prediction: Prediction, view: View, options: ObjectOptions) -> Objects:
    """Compute the rest of ``prediction``, and return the objects of one of its classes."""
    scene = prediction.scene
    prediction.compute_remaining(view)

    def compute_ids(sample_index: int) -> Image:
        labels = scene.get_result_sample(prediction.labels, sample_index)
        image = _load_unless_large(Image(labels, scene.spacing, scene.unit), scene)
        return label_objects(image, classes=prediction.classes, **options._asdict())

    return Objects(scene, compute_ids)


def predict_objects(model: Any, scene: Scene) -> Objects:
    """Return the objects that an `InstanceSegmenter` finds in ``scene``."""
    model_input = ModelInput(model, scene)

    def compute_ids(sample_index: int) -> Image:
        return predict_image(model, _load_unless_large(model_input.get_image(sample_index), scene))

    return Objects(scene, compute_ids)


def _load_unless_large(image: Image, scene: Scene) -> Image:
    """Return ``image`` in memory, where it is processed faster, unless ``scene`` is large."""
    return image if scene.is_large else image.replace(data=np.asarray(image.data))
