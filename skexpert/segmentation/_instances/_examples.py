"""The annotated parts of the training images, in memory and with one id per connected object."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from skimage.measure import label as label_components

from ..._core.image import Image
from ..._core.label_checks import ZeroBackgroundScribblesError, check_training_labels
from ..._core.lazy.file_arrays import ensure_channel_axis, get_channel_array
from ..._core.lazy.regions import (
    Region,
    convert_to_global,
    expand_region,
    make_full_region,
    split_shape_evenly,
)
from ..._core.lazy.tiling import materialize_array
from ..._core.object_ids import check_object_ids
from ..._core.runtime.context import get_sample_name
from ..._core.typing import Array
from .._labels import find_labeled_region

UNLABELED = -1
#: A sample with more pixels is split into cells.
_MAX_SAMPLE_PIXELS = 2**23
#: The largest cell, by the number of axes.
_CELL_SHAPES = {2: (1024, 1024), 3: (64, 192, 192)}
#: The context that is read around the labels of a cell, in pixels, by the number of axes.
_MARGINS = {2: 48, 3: 16}
#: Examples are read until they hold this many labeled pixels, or this many pixels.
_MAX_LABELED_PIXELS = 2**24
_MAX_PIXELS = 2**26
#: A connected component under this fraction of its id's largest one is no object of its own.
_MIN_COMPONENT_FRACTION = 0.1


class Example(NamedTuple):
    """An image in memory, and its int32 ids: 0 is background, and -1 unlabeled."""

    image: Image
    ids: NDArray


class _Candidate(NamedTuple):
    """A region of a sample that has labels."""

    sample_index: int
    region: Region
    labeled_count: int
    has_objects: bool


def read_examples(
    images: Sequence[Image],
    labels: Sequence[Array],
    unlabeled: int | None,
    rng: np.random.Generator,
) -> list[Example]:
    """Read all annotated regions or, if they exceed the memory budget, a random subset."""
    arrays = [
        ensure_channel_axis(label, len(label.shape), get_sample_name(index, "y"))
        for index, label in enumerate(labels)
    ]
    candidates = [
        candidate
        for index, array in enumerate(arrays)
        for candidate in _iter_candidates(index, array, unlabeled)
    ]
    if not candidates:
        raise ValueError(f"There are no labels: every pixel of y is unlabeled={unlabeled}.")
    if not any(candidate.has_objects for candidate in candidates):
        raise ValueError("There are no objects: every labeled pixel of y is 0, the background.")
    examples = []
    for index, region, *_ in _select_candidates(candidates, rng):
        image = images[index]
        pixels = materialize_array(get_channel_array(image), region=region)
        crop = Image(pixels, channel_axis=-1, normalized=image.normalized)
        values = materialize_array(arrays[index], region=region)[..., 0]
        examples.append(Example(crop, _number_objects(values, unlabeled)))
    return examples


def check_complete_annotation(
    images: Sequence[Image], labels: Sequence[Array], unlabeled: int | None
) -> None:
    """Raise `PartialAnnotationError` if labels in memory are 0 in a whole part with objects."""
    arrays = [label for label in labels if isinstance(label, np.ndarray)]
    if len(arrays) < len(labels) or any((array == unlabeled).any() for array in arrays):
        return
    masks = [(array > 0).view(np.uint8) for array in arrays]
    with suppress(ZeroBackgroundScribblesError):  # Objects may be as thin as strokes.
        check_training_labels(images, masks, unlabeled)


def _iter_candidates(index: int, labels: Array, unlabeled: int | None) -> Iterator[_Candidate]:
    """Validate sample ``index``, and yield all of it or, if it is large, its annotated regions."""
    shape = labels.shape[:-1]
    is_large = math.prod(shape) > _MAX_SAMPLE_PIXELS
    cells = [make_full_region(shape)]
    if is_large:
        cells = split_shape_evenly(shape, _CELL_SHAPES[len(shape)])
    for cell in cells:
        values = materialize_array(labels, region=cell)[..., 0]
        is_labeled = values != unlabeled if unlabeled is not None else np.ones(values.shape, bool)
        labeled_values = values[is_labeled]
        if not labeled_values.size:
            continue
        check_object_ids(labeled_values, get_sample_name(index, "y"))
        region = cell
        if is_large:
            bounds = convert_to_global(find_labeled_region(is_labeled, False)[0], cell)
            region, _ = expand_region(bounds, (_MARGINS[len(shape)],) * len(shape), shape)
        yield _Candidate(index, region, labeled_values.size, bool(labeled_values.any()))


def _select_candidates(candidates: list[_Candidate], rng: np.random.Generator) -> list[_Candidate]:
    """Return a random subset within the budget, which prefers the candidates with objects."""
    has_objects = np.array([candidate.has_objects for candidate in candidates])
    # An empty region follows at least one with objects, and at most half of the subset is empty.
    ranks = np.empty(len(candidates))
    ranks[has_objects] = rng.permutation(has_objects.sum())
    empty_count = len(candidates) - has_objects.sum()
    stride = max(has_objects.sum() / max(empty_count, 1), 1)
    ranks[~has_objects] = stride * rng.permutation(empty_count) + 0.5
    selected = []
    labeled_count = pixel_count = 0
    for index in ranks.argsort():
        if labeled_count >= _MAX_LABELED_PIXELS or pixel_count >= _MAX_PIXELS:
            break
        selected.append(index)
        labeled_count += candidates[index].labeled_count
        pixel_count += math.prod(span.stop - span.start for span in candidates[index].region)
    return [candidates[index] for index in sorted(selected)]


def _number_objects(values: NDArray, unlabeled: int | None) -> NDArray:
    """Give each connected region of one value an id, so that masks and reused ids are valid.

    A small detached part keeps the id of its value's largest region.
    """
    is_unlabeled = values == unlabeled if unlabeled is not None else np.zeros(values.shape, bool)
    values = np.where(is_unlabeled, 0, values.astype(np.int64))
    components = label_components(values)
    sizes = np.bincount(components.ravel())
    component_values = np.zeros(len(sizes), np.int64)
    component_values[components] = values
    order = np.argsort(-sizes, kind="stable")
    distinct_values, first_indices = np.unique(component_values[order], return_index=True)
    largest = order[first_indices][distinct_values.searchsorted(component_values)]
    is_object = sizes >= _MIN_COMPONENT_FRACTION * sizes[largest]
    value_count = np.count_nonzero(distinct_values)
    if value_count == 1 or np.count_nonzero(is_object[1:]) > 2 * value_count:
        is_object[:] = True  # The values are not ids, and a small region is a small object.
    ids = np.where(is_object, np.arange(len(sizes)), largest).astype(np.int32)[components]
    ids[is_unlabeled] = UNLABELED
    return ids


def split_into_sections(ids: NDArray) -> NDArray:
    """Give each connected region of an object in each section an id. Sections come first."""
    result = np.minimum(ids, 0)
    count = 0
    for section, target in zip(ids, result, strict=True):
        components = label_components(np.maximum(section, 0))
        np.add(components, count, out=target, where=components > 0, casting="unsafe")
        count += components.max()
    return result
