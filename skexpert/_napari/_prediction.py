"""A model's results on a scene, computed tile by tile, starting with the visible plane."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core.composition import get_first_step
from .._core.geometry import select_sections
from .._core.lazy.block_planning import compute_block_alignment, plan_blocks
from .._core.lazy.regions import (
    Region,
    align_to_grid,
    get_region_shape,
    make_full_region,
    split_region,
)
from .._core.lazy.tiling import LazyArray, iter_prefetched_tiles
from .._core.runtime.progress import report_progress
from ..segmentation import (
    add_section_axis,
    extract_prediction,
    get_compact_classes,
    predict_with_uncertainty,
)
from ._model_input import ModelInput
from ._scene import TILE_SIZE, Scene, View


class Prediction:
    """The labels and uncertainty that `predict_image` would return; 0 until they are computed.

    Attributes
    ----------
    model : fitted segmenter
    scene : Scene
    labels, uncertainty : array
        They have the scene's shape.
    computed_pixel_count : int
        The number of their pixels that have been computed.
    computed_sections : frozenset of (int, int)
        The sample and section indices at which any pixel has been computed.
    classes : ndarray
        The model's ``classes_``, in the dtype of ``labels``.
    """

    def __init__(self, model: Any, scene: Scene) -> None:
        self.model = model
        self.scene = scene
        self.computed_pixel_count = 0
        first_step = get_first_step(model)
        self._model_ndim = getattr(first_step, "n_spatial_dims_", len(scene.spatial_shape))
        self._input = ModelInput(model, scene)
        self.classes = get_compact_classes(model)
        self.computed_sections: frozenset[tuple[int, int]] = frozenset()
        self._class_counts = np.zeros(len(self.classes), np.int64)
        self.labels = scene.allocate_array(self.classes.dtype)
        self.uncertainty = scene.allocate_array(np.float32)
        self._is_computed = scene.allocate_array(bool)
        self._cache: tuple[tuple[int, int | None], LazyArray] | None = None

    def is_computed(self, sample_index: int, region: Region) -> bool:
        """Return whether all of ``region`` in a sample has been computed."""
        return bool(self._is_computed[self.scene.get_layer_index(sample_index, region)].all())

    def guess_background(self) -> int:
        """Return 0 if that is a class, and otherwise the class with the most pixels so far."""
        return 0 if 0 in self.classes else int(self.classes[self._class_counts.argmax()])

    def compute_first_tile(self, view: View) -> Prediction:
        """Compute the tile at the center of ``view``, and return ``self``."""
        with report_progress("Predicting", None, 0) as advance:
            self._compute_region(view.sample_index, _list_view_tiles(view)[0], advance)
        return self

    def compute_remaining(self, view: View, only_view: bool = False) -> None:
        """Compute ``view`` from its center outward, and then the rest unless ``only_view``."""
        scene = self.scene
        if self.computed_pixel_count == math.prod(scene.shape):
            return
        tasks = [(view.sample_index, tile) for tile in _list_view_tiles(view)]
        if only_view:
            plane_index = scene.get_layer_index(view.sample_index, view.plane)
            total_count = math.prod(get_region_shape(plane_index))
            initial_count = 0
        else:
            tasks += self._list_all_blocks(view)
            total_count = math.prod(scene.shape)
            initial_count = self.computed_pixel_count
        with report_progress("Predicting", total_count, 0) as advance:
            advance(initial_count)
            for sample_index, region in tasks:
                self._compute_region(sample_index, region, advance)

    def _list_all_blocks(self, view: View) -> list[tuple[int, Region]]:
        """Return every sample index and block, in order of their distance from ``view``."""
        shape = self.scene.spatial_shape
        plan = plan_blocks(self._get_lazy_result(view.sample_index, view.center[0]))
        block_shape = (1, *plan.block_shape)[-len(shape) :]
        blocks = _sort_by_distance(split_region(make_full_region(shape), block_shape), view)
        indices = sorted(range(self.scene.sample_count), key=lambda i: abs(i - view.sample_index))
        return [(sample_index, block) for sample_index in indices for block in blocks]

    def _compute_region(
        self, sample_index: int, region: Region, advance: Callable[[int], None]
    ) -> None:
        """Compute the missing tiles of ``region``. The model may have one axis more or fewer."""
        ndim = len(region)
        is_sectionwise = self._model_ndim < ndim
        parts = split_region(region, (1, *self.scene.shape[-2:])) if is_sectionwise else [region]
        for part in parts:
            if self.is_computed(sample_index, part):
                continue
            array = self._get_lazy_result(sample_index, part[0].start)
            model_region = (slice(0, 1), *part)[-self._model_ndim :]
            aligned = align_to_grid(model_region, compute_block_alignment(array), array.shape[:-1])
            tiles = [
                tile
                for tile in array.get_tiles(aligned)
                if not self.is_computed(sample_index, (part[0], *tile)[-ndim:])
            ]
            for tile in iter_prefetched_tiles(array, tiles):
                advance(self._store_tile(sample_index, (part[0], *tile)[-ndim:], array[tile]))

    def _store_tile(self, sample_index: int, region: Region, values: NDArray) -> int:
        """Store `predict_with_uncertainty`'s values, and return the number of new pixels."""
        scene = self.scene
        labels = extract_prediction(self.classes, values)
        scene.store_result(self.labels, sample_index, region, labels)
        scene.store_result(self.uncertainty, sample_index, region, values[..., -1])
        class_indices = values[..., 0].astype(np.intp).ravel()
        self._class_counts += np.bincount(class_indices, minlength=len(self.classes))
        sections = range(region[0].start, region[0].stop) if len(region) == 3 else [0]
        self.computed_sections |= {(sample_index, section) for section in sections}
        index = scene.get_layer_index(sample_index, region)
        new_pixel_count = int(np.count_nonzero(~self._is_computed[index]))
        self._is_computed[index] = True
        self.computed_pixel_count += new_pixel_count
        return new_pixel_count

    def _get_lazy_result(self, sample_index: int, section_index: int) -> LazyArray:
        """Return the lazy result for a sample, or for one section if the model is 2-D."""
        ndim = len(self.scene.spatial_shape)
        key = (sample_index, section_index if self._model_ndim < ndim else None)
        if self._cache is None or self._cache[0] != key:
            image = self._input.get_image(sample_index)
            if self._model_ndim < ndim:
                image = select_sections(image, section_index)
            elif self._model_ndim > ndim:
                image = add_section_axis(image, self.model)
            self._cache = (key, predict_with_uncertainty(self.model, image))
        return self._cache[1]


def _list_view_tiles(view: View) -> list[Region]:
    """Return the tiles of the visible plane, from its center outward."""
    return _sort_by_distance(split_region(view.plane, [TILE_SIZE] * len(view.plane)), view)


def _sort_by_distance(regions: list[Region], view: View) -> list[Region]:
    """Sort ``regions`` by the distance of their nearest pixel from the center of ``view``."""

    def compute_distance(region: Region) -> float:
        offsets = (
            max(span.start - center, center - span.stop + 1, 0)
            for span, center in zip(region, view.center, strict=True)
        )
        return math.hypot(*offsets)

    return sorted(regions, key=compute_distance)
