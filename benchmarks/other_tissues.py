"""Score ConvolutionalSegmenter's defaults on photographs and MR scans."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import peers
from common import load_gliomas, load_hearts, load_horses, print_table, run_cases, time_call
from numpy.typing import NDArray

from skexpert import ConvolutionalSegmenter
from skexpert.transformations import Reflections

SETTINGS = {"Defaults": {}, "`n_stages=3`": {"n_stages": 3}}
TRAINING_HORSE_COUNT = 164
TRAINING_HEART_COUNT = 50


def compute_mean_iou(predictions: Sequence[NDArray], labels: Sequence[NDArray]) -> list[float]:
    """Return the foreground IoU, averaged over images, as a list of one score."""
    pairs = zip(predictions, labels, strict=True)
    scores = [(mask & expected).sum() / (mask | expected).sum() for mask, expected in pairs]
    return [float(np.mean(scores))]


def compute_region_dice(
    predictions: Sequence[NDArray], labels: Sequence[NDArray], regions: Sequence[Sequence[int]]
) -> list[float]:
    """Return the Dice of each of ``regions``, a set of label values, averaged over images."""
    scores = np.empty((len(labels), len(regions)))
    for image_index, region_index in np.ndindex(scores.shape):
        mask = np.isin(predictions[image_index], regions[region_index])
        expected = np.isin(labels[image_index], regions[region_index])
        overlap = (mask & expected).sum()
        scores[image_index, region_index] = 2 * overlap / (mask.sum() + expected.sum())
    return scores.mean(axis=0).tolist()


def compare_settings(
    X: Sequence[Any],
    y: Sequence[NDArray],
    train: slice,
    test: slice,
    compute_scores: Callable[..., list[float]],
    **params: Any,
) -> list[list[str]]:
    """Return a table row of scores and times for each of `SETTINGS`."""
    rows = []
    for name, setting in SETTINGS.items():
        model = ConvolutionalSegmenter(random_state=0, **params, **setting)
        _, fit_seconds = time_call(model.fit, X[train], y[train])
        predictions, predict_seconds = time_call(model.predict, X[test])
        scores = [f"{score:.3f}" for score in compute_scores(predictions, y[test])]
        rows.append([name, *scores, f"{fit_seconds:.0f}", f"{predict_seconds:.1f}"])
    return rows


def benchmark_horses(data_directory: Path) -> None:
    """Print the segmenter's IoU on the second half of the horses."""
    X, y = load_horses(data_directory)
    train = np.s_[:TRAINING_HORSE_COUNT]
    test = np.s_[TRAINING_HORSE_COUNT:]
    rows = compare_settings(X, y, train, test, compute_mean_iou, transformations=Reflections())
    print_table(["Horses", "IoU", "Fit, s", "Predict, s"], rows)


def benchmark_horses_forest(data_directory: Path) -> None:
    """Print the forest peer's IoU on the same horses."""
    X, y = load_horses(data_directory)
    predict_proba = peers.fit_forest(X[:TRAINING_HORSE_COUNT], y[:TRAINING_HORSE_COUNT])
    masks = [proba.argmax(axis=-1) for proba in predict_proba(X[TRAINING_HORSE_COUNT:])]
    (iou,) = compute_mean_iou(masks, y[TRAINING_HORSE_COUNT:])
    print_table(["Horses", "IoU"], [["100-tree forest", f"{iou:.3f}"]])


def benchmark_gliomas(data_directory: Path) -> None:
    """Print the Dice of the three tumor regions on alternate patients."""
    compute_dice = partial(compute_region_dice, regions=[[1, 2, 3], [1, 3], [3]])
    rows = compare_settings(*load_gliomas(data_directory), np.s_[::2], np.s_[1::2], compute_dice)
    print_table(["Gliomas", "Whole", "Core", "Enhancing", "Fit, s", "Predict, s"], rows)


def benchmark_hearts(data_directory: Path) -> None:
    """Print the Dice of the three cardiac structures on the last 25 patients."""
    compute_dice = partial(compute_region_dice, regions=[[3], [2], [1]])
    train = np.s_[:TRAINING_HEART_COUNT]
    test = np.s_[TRAINING_HEART_COUNT:]
    rows = compare_settings(*load_hearts(data_directory), train, test, compute_dice)
    print_table(["Hearts", "Left cavity", "Muscle", "Right cavity", "Fit, s", "Predict, s"], rows)


if __name__ == "__main__":
    run_cases(
        __doc__, benchmark_horses, benchmark_horses_forest, benchmark_gliomas, benchmark_hearts
    )
