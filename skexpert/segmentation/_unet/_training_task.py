"""What a network is trained on: weighted labels, and the pixels around which patches lie."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from ..._core.labels import count_class_pixels
from .._labels import sample_labeled_pixels
from ._training_data import TrainingData

#: The number of labeled pixels that are sampled as patch anchors, and again for calibration.
_SAMPLED_PIXEL_COUNT = 2**16
#: Each class's scribbled pixels are weighted by their count to minus this power.
_CLASS_BALANCE_EXPONENT = 0.5
#: The same with an exterior, whose many pixels must keep the strokes' classes from spreading.
_EXTERIOR_BALANCE_EXPONENT = 0.25
#: A block's strokes of one class get half their share of the anchors at this many pixels.
_HALF_SHARE_PIXEL_COUNT = 40
#: The weight of a pseudo-label, relative to the mean weight of a block's labels.
_PSEUDO_LABEL_WEIGHT = 0.12
#: The fraction of the anchors that are pseudo-labeled pixels.
_PSEUDO_ANCHOR_FRACTION = 0.5
#: No pseudo-label lies within this many pixels of a label that the prediction contradicts.
_CONTRADICTION_RADIUS = 7


class TrainingTask(NamedTuple):
    """Training data, flat indices of candidate anchors, and their relative probabilities.

    ``is_pseudo_label`` marks the labels that are predictions, if there are any.
    """

    data: TrainingData
    anchors: NDArray
    anchor_weights: NDArray
    is_pseudo_label: NDArray | None = None

    def scale_pseudo_labels(self, weight_factor: float, anchor_factor: float) -> TrainingTask:
        """Return the task with the pseudo-labels' weights and anchor weights times the factors."""
        if self.is_pseudo_label is None:
            return self
        factors = np.where(self.is_pseudo_label, np.float32(weight_factor), np.float32(1))
        anchor_factors = np.where(self.is_pseudo_label[self.anchors], anchor_factor, 1)
        return self._replace(
            data=self.data._replace(weights=self.data.weights * factors),
            anchor_weights=self.anchor_weights * anchor_factors,
        )


def sample_pixels(
    labels: Sequence[NDArray], n_classes: int, rng: np.random.Generator
) -> list[NDArray]:
    """Return the flat indices of sampled pixels in each array of class indices."""
    classes = np.arange(n_classes, dtype=np.int16)
    counts = count_class_pixels(labels, classes)
    return sample_labeled_pixels(labels, classes, counts, _SAMPLED_PIXEL_COUNT, rng)


def build_mask_task(data: TrainingData, n_classes: int, rng: np.random.Generator) -> TrainingTask:
    """Return the task of labels whose counts reflect the images."""
    (anchors,) = sample_pixels([data.labels], n_classes, rng)
    anchor_weights = data.compute_block_weights()[data.get_block_indices(anchors)]
    return TrainingTask(data.normalize_block_weights(), anchors, anchor_weights.astype(float))


def build_scribble_task(
    data: TrainingData, n_classes: int, rng: np.random.Generator
) -> TrainingTask:
    """Return the task of strokes, in which each class of each block gets as many patches.

    Otherwise the corrections, which pile up in unusual images, would outweigh the typical ones.
    """
    task = _build_balanced_task(data, n_classes, _CLASS_BALANCE_EXPONENT, rng)
    groups = data.get_block_indices(task.anchors) * n_classes + data.labels[task.anchors]
    divisors = np.bincount(groups)[groups] + _HALF_SHARE_PIXEL_COUNT
    return task._replace(anchor_weights=task.anchor_weights / divisors)


def build_exterior_task(
    data: TrainingData, n_classes: int, rng: np.random.Generator
) -> TrainingTask:
    """Return the task of strokes and their labeled exterior, which gets most of the patches."""
    return _build_balanced_task(data, n_classes, _EXTERIOR_BALANCE_EXPONENT, rng)


def _build_balanced_task(
    data: TrainingData, n_classes: int, exponent: float, rng: np.random.Generator
) -> TrainingTask:
    """Return `build_mask_task`, with the classes balanced within each block."""
    task = build_mask_task(data, n_classes, rng)
    return task._replace(data=data.balance_classes(exponent).normalize_block_weights())


def add_pseudo_labels(
    task: TrainingTask, predictions: Mapping[int, NDArray], n_classes: int, rng: np.random.Generator
) -> TrainingTask:
    """Return a scribble task whose unlabeled pixels have the predicted class, at a small weight.

    ``predictions`` maps the indices of some blocks to their predicted class indices.
    """
    data = task.data
    pseudo_labels = np.full_like(data.labels, -1)
    label_blocks, pseudo_blocks = map(data.split_blocks, (data.labels, pseudo_labels))
    for index, predicted in predictions.items():
        is_labeled = label_blocks[index] >= 0
        is_contradicted = is_labeled & (label_blocks[index] != predicted)
        is_doubtful = ndimage.maximum_filter(is_contradicted, 2 * _CONTRADICTION_RADIUS + 1)
        np.copyto(pseudo_blocks[index], predicted, where=~(is_labeled | is_doubtful))
    counts = np.bincount(pseudo_labels[pseudo_labels >= 0], minlength=n_classes)
    if not counts.any():
        return task
    classes = np.flatnonzero(counts).astype(np.int16)
    (anchors,) = sample_labeled_pixels(
        [pseudo_labels], classes, counts[classes], _SAMPLED_PIXEL_COUNT, rng
    )
    anchor_classes = pseudo_labels[anchors]
    pseudo_weights = 1 / (np.bincount(anchor_classes)[anchor_classes] + _HALF_SHARE_PIXEL_COUNT)
    anchor_weights = [
        (1 - _PSEUDO_ANCHOR_FRACTION) * task.anchor_weights / task.anchor_weights.sum(),
        _PSEUDO_ANCHOR_FRACTION * pseudo_weights / pseudo_weights.sum(),
    ]
    is_pseudo_label = pseudo_labels >= 0
    data = data._replace(
        labels=np.where(is_pseudo_label, pseudo_labels, data.labels),
        weights=np.where(is_pseudo_label, np.float32(_PSEUDO_LABEL_WEIGHT), data.weights),
    )
    anchors = np.concatenate([task.anchors, anchors])
    return TrainingTask(data, anchors, np.concatenate(anchor_weights), is_pseudo_label)
