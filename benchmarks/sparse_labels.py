"""Sparse labels, simulated from dense 2-D label images."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

UNLABELED = -1
STROKE_LENGTH_PIXELS = 40
BRUSH_WIDTH_PIXELS = 3
#: The directions in which a stroke may start.
_INITIAL_ANGLE_COUNT = 16
#: The changes of direction that `trace_path` tries, in radians and in order of preference.
_PATH_ANGLE_OFFSETS = np.array([0, 0.3, -0.3, 0.6, -0.6, 0.9, -0.9])
#: The changes of direction among which `trace_ridge` chooses, in radians.
_RIDGE_ANGLE_OFFSETS = np.linspace(-0.6, 0.6, 7)


def simulate_scribbles(
    labels: Sequence[NDArray], seed: int, stroke_count: int = 10, image_count: int = 5
) -> tuple[NDArray, list[NDArray]]:
    """Paint ``stroke_count`` strokes per class on ``image_count`` evenly spaced label images.

    Even strokes follow the interior of a class, and odd strokes stay 2-5 pixels from its boundary.
    The brush is clipped to the class. Returns the images' indices and their sparse labels.
    """
    rng = np.random.default_rng(seed)
    indices = np.unique(np.linspace(0, len(labels) - 1, image_count).round().astype(int))
    selected_labels = [labels[index] for index in indices]
    scribbles = [np.full(label.shape, UNLABELED, np.int16) for label in selected_labels]
    for value in np.unique(np.concatenate([np.unique(label) for label in selected_labels])):
        masks = [label == value for label in selected_labels]
        distance_maps = {
            index: ndimage.distance_transform_edt(mask)
            for index, mask in enumerate(masks)
            if mask.any()
        }
        image_order = rng.permutation(list(distance_maps))
        for stroke_index in range(stroke_count):
            index = image_order[stroke_index % len(image_order)]
            allowed = select_stroke_region(distance_maps[index], stroke_index % 2 == 1)
            path = trace_path(allowed if allowed.any() else masks[index], rng)
            scribbles[index][apply_brush(path) & masks[index]] = value
    return indices, scribbles


def select_stroke_region(distances: NDArray, is_near_boundary: bool) -> NDArray:
    """Return where a stroke may run, given each pixel's distance from the class boundary."""
    thin_structure_distance = np.percentile(distances[distances > 0], 70)
    if is_near_boundary:
        return (distances >= min(2, thin_structure_distance)) & (distances <= 5)
    return distances >= min(3, thin_structure_distance)


def add_corrections(
    scribbles: Sequence[NDArray],
    labels: Sequence[NDArray],
    predictions: Sequence[NDArray],
    seed: int | Sequence[int],
    stroke_count: int = 10,
) -> list[NDArray]:
    """Return ``scribbles`` plus a stroke in each of the ``stroke_count`` largest error regions."""
    regions = []
    for index, (label, prediction) in enumerate(zip(labels, predictions, strict=True)):
        is_error = (prediction != label) & (scribbles[index] == UNLABELED)
        for value in np.unique(label):
            components, _ = ndimage.label(is_error & (label == value))
            sizes = np.bincount(components.ravel())[1:]
            for component in np.argsort(-sizes)[:stroke_count]:
                regions.append((sizes[component], index, value, components, component + 1))
    regions.sort(key=lambda region: -region[0])

    rng = np.random.default_rng(seed)
    corrected = [scribble.copy() for scribble in scribbles]
    for _, index, value, components, component_id in regions[:stroke_count]:
        distances = ndimage.distance_transform_edt(components == component_id)
        min_distance = min(3, np.median(distances[distances > 0]))
        path = trace_path(distances >= min_distance, rng)
        corrected[index][apply_brush(path) & (labels[index] == value)] = value
    return corrected


def trace_path(allowed: NDArray, rng: np.random.Generator) -> NDArray:
    """Return the mask of a smooth random path that ends where it would leave ``allowed``."""
    path = np.zeros(allowed.shape, bool)
    position = rng.choice(np.argwhere(allowed)).astype(float)
    initial_offsets = np.arange(_INITIAL_ANGLE_COUNT) * 2 * np.pi / _INITIAL_ANGLE_COUNT
    angles = rng.uniform(0, 2 * np.pi) + initial_offsets
    for _ in range(STROKE_LENGTH_PIXELS):
        path[tuple(position.round().astype(int))] = True
        steps = np.array([np.sin(angles), np.cos(angles)])
        lookahead = position[:, np.newaxis] + 2 * steps
        is_allowed = ndimage.map_coordinates(allowed.view(np.uint8), lookahead, order=0)
        if not is_allowed.any():
            break
        choice = is_allowed.argmax()
        position = position + steps[:, choice]
        angles = angles[choice] + rng.normal(0, 0.1) + _PATH_ANGLE_OFFSETS
    return path


def apply_brush(path: NDArray) -> NDArray:
    """Dilate the mask of a path to the brush's width."""
    return ndimage.maximum_filter(path, BRUSH_WIDTH_PIXELS)


def sample_labeled_pixels(masks: NDArray, pixel_count: int, seed: int) -> NDArray:
    """Keep the labels of ``pixel_count`` randomly sampled pixels."""
    labels = np.full(masks.shape, UNLABELED)
    indices = np.random.default_rng(seed).choice(labels.size, pixel_count, replace=False)
    labels.flat[indices] = masks.flat[indices]
    return labels


def simulate_strokes(masks: NDArray, stroke_count: int, seed: int) -> NDArray:
    """Paint ``stroke_count`` strokes per class on ``masks``, round-robin, with label noise.

    Unlike in `simulate_scribbles`, the brush is not clipped, so it overruns thin structures.
    """
    rng = np.random.default_rng(seed)
    labels = np.full(masks.shape, UNLABELED)
    for value in np.unique(masks):
        distance_maps = [
            ndimage.distance_transform_edt(np.pad(mask == value, 1))[1:-1, 1:-1] for mask in masks
        ]
        for stroke_index in range(stroke_count):
            index = stroke_index % len(masks)
            path = trace_ridge(np.minimum(distance_maps[index], 4), rng)
            labels[index][apply_brush(path)] = value
    return labels


def trace_ridge(distances: NDArray, rng: np.random.Generator) -> NDArray:
    """Return the mask of a random path that follows high ``distances`` from a class boundary."""
    path = np.zeros(distances.shape, bool)
    position = rng.choice(np.argwhere(distances >= 2)).astype(float)
    angles = rng.uniform(0, 2 * np.pi, _INITIAL_ANGLE_COUNT)
    for _ in range(STROKE_LENGTH_PIXELS):
        path[tuple(position.round().astype(int))] = True
        steps = np.array([np.sin(angles), np.cos(angles)])
        lookahead = position[:, np.newaxis] + 3 * steps
        next_distances = ndimage.map_coordinates(distances, lookahead, order=1)
        choice = np.argmax(next_distances + 0.2 * rng.standard_normal(len(angles)))
        if next_distances[choice] < 1:
            break
        position = position + steps[:, choice]
        angles = angles[choice] + _RIDGE_ANGLE_OFFSETS
    return path
