"""The suite's data sets, and the protocols that train and score a method on one of them."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from common import time_call
from numpy.typing import NDArray
from scipy import ndimage
from sparse_labels import UNLABELED, add_corrections, simulate_scribbles

type LabelPredictor = Callable[[Sequence[NDArray]], Sequence[NDArray]]
#: Takes images, labels and a seed.
type FitFunction = Callable[[Sequence[NDArray], Sequence[NDArray], int], LabelPredictor]
type Scores = dict[str, float]

FOLD_COUNT = 3
CORRECTION_ROUND_COUNT = 3
BOUNDARY_WIDTH_PIXELS = 2
#: The value of unlabeled pixels in extra.npz.
_STORED_UNLABELED = 255


class Dataset(NamedTuple):
    """Images (channels last) and their labels: class indices or, with ``has_instances``, ids."""

    train_images: list[NDArray]
    train_labels: list[NDArray]
    test_images: list[NDArray]
    test_labels: list[NDArray]
    has_instances: bool = False
    spacing: list[float] | None = None
    #: The scribbles that people drew on ``train_images``, if the data set has any.
    manual_scribbles: list[NDArray] | None = None

    @property
    def spatial_ndim(self) -> int:
        return self.train_labels[0].ndim

    def convert_to_classes(self, labels: Sequence[NDArray]) -> list[NDArray]:
        """Reduce object ids to foreground and background; class indices are unchanged."""
        return [(label > 0).astype(np.uint8) if self.has_instances else label for label in labels]

    def split_for_validation(self, fold: int) -> Self:
        """Replace the test images with third number ``fold`` of the training images.

        The thirds are contiguous, because adjacent images often show the same specimen.
        """
        indices = np.arange(len(self.train_images))
        validation_indices = np.array_split(indices, FOLD_COUNT)[fold]
        train_indices = np.setdiff1d(indices, validation_indices)
        scribbles = self.manual_scribbles
        return self._replace(
            train_images=[self.train_images[index] for index in train_indices],
            train_labels=[self.train_labels[index] for index in train_indices],
            test_images=[self.train_images[index] for index in validation_indices],
            test_labels=[self.train_labels[index] for index in validation_indices],
            manual_scribbles=scribbles and [scribbles[index] for index in train_indices],
        )


def load_dataset(directory: Path) -> Dataset:
    """Read meta.json, data.npz and, if it exists, extra.npz from ``directory``."""
    metadata = json.loads((directory / "meta.json").read_text())
    with np.load(directory / "data.npz") as arrays:
        parts = {
            f"{split}_{name}s": [arrays[f"{name}_{index:03}"] for index in metadata[split]]
            for split in ("train", "test")
            for name in ("image", "label")
        }
    scribbles = None
    if (directory / "extra.npz").exists():
        with np.load(directory / "extra.npz") as arrays:
            stored = [arrays[f"scribble_{index:03}"] for index in metadata["train"]]
        scribbles = [
            np.where(array == _STORED_UNLABELED, UNLABELED, array.astype(np.int16))
            for array in stored
        ]
    return Dataset(
        **parts,
        has_instances=metadata["kind"] == "instances",
        spacing=metadata.get("spacing"),
        manual_scribbles=scribbles,
    )


def compute_mean_dice(labels: Sequence[NDArray], predictions: Sequence[NDArray]) -> float:
    """Return the Dice of each true class but 0, pooled over all pixels, averaged over classes."""
    expected = np.concatenate([np.ravel(label) for label in labels])
    predicted = np.concatenate([np.ravel(prediction) for prediction in predictions])
    scores = []
    for value in np.unique(expected[expected > 0]):
        is_expected = expected == value
        is_predicted = predicted == value
        overlap = np.sum(is_expected & is_predicted)
        scores.append(2 * overlap / (is_expected.sum() + is_predicted.sum()))
    return float(np.mean(scores))


def encode_boundaries(object_ids: NDArray) -> NDArray:
    """Return 0 for background, 1 for object interiors and 2 for their 2-pixel inner boundaries."""
    size = 2 * BOUNDARY_WIDTH_PIXELS + 1
    is_boundary = ndimage.morphological_gradient(object_ids, size) > 0
    return np.where(object_ids > 0, 1 + is_boundary, 0).astype(np.uint8)


def fit_and_score(fit: FitFunction, dataset: Dataset, labels: list[NDArray], seed: int) -> Scores:
    """Fit on ``labels`` for all training images, and return the test Dice and the speed."""
    predict, fit_seconds = time_call(fit, dataset.train_images, labels, seed)
    predictions, predict_seconds = time_call(predict, dataset.test_images)
    expected = dataset.convert_to_classes(dataset.test_labels)
    pixel_count = sum(label.size for label in expected)
    return {
        "dice": compute_mean_dice(expected, dataset.convert_to_classes(predictions)),
        "fit_seconds": fit_seconds,
        "megapixels_per_second": pixel_count / predict_seconds / 1e6,
    }


def run_dense_protocol(fit: FitFunction, dataset: Dataset, seed: int) -> Scores:
    """Score a fit on the dense labels. Objects are learned as interiors and boundaries."""
    labels = dataset.train_labels
    if dataset.has_instances:
        labels = [encode_boundaries(object_ids) for object_ids in labels]
    return fit_and_score(fit, dataset, labels, seed)


def run_manual_protocol(fit: FitFunction, dataset: Dataset, seed: int) -> Scores:
    """Score a fit on the data set's manual scribbles."""
    return fit_and_score(fit, dataset, dataset.manual_scribbles, seed)


def run_scribble_protocol(fit: FitFunction, dataset: Dataset, seed: int) -> Scores:
    """Score a fit on simulated scribbles, and a fit after three rounds of corrections.

    ``seed`` determines the strokes. The method's own seed is always 0.
    """
    train_labels = dataset.convert_to_classes(dataset.train_labels)
    expected = dataset.convert_to_classes(dataset.test_labels)
    indices, scribbles = simulate_scribbles(train_labels, seed)
    images = [dataset.train_images[index] for index in indices]
    labels = [train_labels[index] for index in indices]
    predict, fit_seconds = time_call(fit, images, scribbles, 0)
    first_dice = compute_mean_dice(expected, predict(dataset.test_images))
    for round_index in range(CORRECTION_ROUND_COUNT):
        scribbles = add_corrections(scribbles, labels, predict(images), (seed, round_index))
        predict = fit(images, scribbles, 0)
    corrected_dice = compute_mean_dice(expected, predict(dataset.test_images))
    return {"dice": first_dice, "corrected_dice": corrected_dice, "fit_seconds": fit_seconds}


def fit_peer(
    fit_2d: Callable, images: Sequence[NDArray], labels: Sequence[NDArray], seed: int
) -> LabelPredictor:
    """Fit a function of peers.py, on volumes section by section, and predict its argmax."""
    has_volumes = labels[0].ndim == 3
    if has_volumes:
        pairs = zip(images, labels, strict=True)
        sections = [section for pair in pairs for section in zip(*pair, strict=True)]
        images = [image for image, label in sections if (label != UNLABELED).any()]
        labels = [label for _, label in sections if (label != UNLABELED).any()]
    predict_proba = fit_2d(images, labels, seed)

    def predict_image(image: NDArray) -> NDArray:
        if has_volumes:
            return np.argmax(predict_proba(list(image)), axis=-1)
        return predict_proba([image])[0].argmax(axis=-1)

    return lambda test_images: [predict_image(image) for image in test_images]
