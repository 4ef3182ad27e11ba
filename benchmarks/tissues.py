"""Tumor tissues: TissueForestSegmenter beside its peers, on alternate patients both ways."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from common import load_gliomas, print_table, run_cases, time_call
from numpy.typing import NDArray
from skimage.feature import multiscale_basic_features
from sklearn.ensemble import RandomForestClassifier

from skexpert import Image, TissueForestSegmenter, metrics
from skexpert.tissues import tissue_volumes

REGIONS = {"Whole": [1, 2, 3], "Core": [1, 3], "Enhancing": [3]}
EVEN, ODD = slice(0, None, 2), slice(1, None, 2)


class ForestPeer:
    """40 trees of depth 20 on filters of the channels, which are standardized inside the brain.

    It learns from 10,000 voxels of each brain, and classifies only the brain's voxels.
    """

    def __init__(self, random_state: int) -> None:
        self.rng = np.random.default_rng(random_state)
        self.forest = RandomForestClassifier(40, max_depth=20, n_jobs=-1, random_state=random_state)

    def fit(self, X: list[Image], y: list[NDArray]) -> ForestPeer:
        rows, targets = [], []
        for scan, labels in zip(X, y, strict=True):
            brain, features = self._compute_features(np.asarray(scan, np.float32))
            indices = self.rng.choice(len(features), min(len(features), 10_000), replace=False)
            rows.append(features[indices])
            targets.append(labels[brain][indices])
        self.forest.fit(np.concatenate(rows), np.concatenate(targets))
        return self

    def predict(self, X: list[Image]) -> list[NDArray]:
        results = []
        for scan in X:
            brain, features = self._compute_features(np.asarray(scan, np.float32))
            results.append(np.zeros(brain.shape, np.uint8))
            results[-1][brain] = self.forest.predict(features)
        return results

    @staticmethod
    def _compute_features(scan: NDArray) -> tuple[NDArray, NDArray]:
        brain = (scan > 0).any(axis=-1)
        inside = scan[brain]
        standard = (scan - inside.mean(axis=0)) / inside.std(axis=0) * brain[..., np.newaxis]
        maps = multiscale_basic_features(
            standard, texture=False, sigma_min=0.5, sigma_max=4, channel_axis=-1
        )
        return brain, maps[brain]


def compute_region_dice(predicted: list[Any], truth: list[NDArray]) -> NDArray:
    """Return the Dice of each patient's regions, as (n_patients, 3)."""
    return np.array(
        [
            [metrics.dice_score([np.isin(y, r)], [np.isin(p, r)]) for r in REGIONS.values()]
            for p, y in zip(predicted, truth, strict=True)
        ]
    )


def format_means(scores: NDArray) -> list[str]:
    return [f"{score:.3f}" for score in scores.mean(axis=0)]


def cross_validate_halves(
    make_model: Callable[..., Any], X: list[Image], y: list[NDArray]
) -> tuple[Any, ...]:
    """Return each patient's prediction, the longer fit's seconds, and those per patient."""
    predicted: list[Any] = [None] * len(X)
    fit_time = predict_time = 0.0
    for train, test in ((ODD, EVEN), (EVEN, ODD)):
        model, seconds = time_call(make_model(random_state=0).fit, X[train], y[train])
        fit_time = max(fit_time, seconds)
        predicted[test], seconds = time_call(model.predict, X[test])
        predict_time += seconds / len(X)
    return predicted, fit_time, predict_time


def print_accuracy(data: Path, methods: dict[str, Callable[..., Any]]) -> None:
    X, y = load_gliomas(data)
    rows = [
        [name, *format_means(compute_region_dice(cross_validate_halves(make_model, X, y)[0], y))]
        for name, make_model in methods.items()
    ]
    print_table(["Mean Dice", *REGIONS], rows)


def benchmark_glioma(data: Path) -> None:
    """The defaults beside the forest peer, with times."""
    X, y = load_gliomas(data)
    rows, halves, patients = [], [], []
    for name, make_model in (
        ("`TissueForestSegmenter`", TissueForestSegmenter),
        ("`postprocess=False`", partial(TissueForestSegmenter, postprocess=False)),
        ("Peer", ForestPeer),
    ):
        predicted, fit_time, predict_time = cross_validate_halves(make_model, X, y)
        scores, rate = (
            compute_region_dice(predicted, y),
            np.mean([t.size for t in y]) / predict_time / 1e6,
        )
        rows.append(
            [name, *format_means(scores), f"{fit_time:.1f}", f"{predict_time:.3f}", f"{rate:.2f}"]
        )
        halves += [
            [name, "even", *format_means(scores[EVEN])],
            [name, "odd", *format_means(scores[ODD])],
        ]
        true, estimated = (
            tissue_volumes([np.asarray(v) for v in group], spacing=2, classes=[1, 2, 3]).sum(axis=1)
            for group in (y, predicted)
        )
        spread = np.quantile(scores[:, 0], [0, 0.5, 1])
        patients.append(
            [name, *(f"{s:.3f}" for s in spread), f"{abs(estimated / true - 1).median():.1%}"]
        )
    print_table(["Mean Dice", *REGIONS, "Fit, s", "s a patient", "Mvoxel/s"], rows)
    print_table(["Mean Dice", "Patients", *REGIONS], halves)
    print_table(
        ["Whole tumor", "Lowest Dice", "Median", "Highest", "Median volume error"], patients
    )


def benchmark_ablations(data: Path) -> None:
    """The forest without post-processing, and without each of its other parts in turn."""
    changes: list[dict[str, Any]] = [
        {"n_components": None},
        {"n_stages": 1},
        {"bias_correction": False},
    ]
    make_forest = partial(TissueForestSegmenter, postprocess=False)
    print_accuracy(
        data,
        {
            "`{}={}`".format(*next(iter(change.items()))): partial(make_forest, **change)
            for change in changes
        },
    )


def downsample_scan(
    scan: Image, labels: NDArray, factors: tuple[int, ...]
) -> tuple[Image, NDArray]:
    """Average the brain's voxels over blocks, each of which takes its most frequent label."""
    counts = [n // f for n, f in zip(labels.shape, factors, strict=True)]
    region = tuple(slice(n * f) for n, f in zip(counts, factors, strict=True))
    blocks = [n for pair in zip(counts, factors, strict=True) for n in pair]

    def sum_blocks(volume: NDArray) -> NDArray:
        return volume[region].reshape(*blocks, -1).sum(axis=(1, 3, 5))

    values = sum_blocks(scan.data) / np.maximum(sum_blocks(scan.data.any(axis=-1)), 1)
    image = Image(values, np.multiply(scan.spacing, factors), "mm", channel_axis=-1)
    return image, sum_blocks(labels[..., np.newaxis] == np.arange(4)).argmax(axis=-1)


def upsample_scan(scan: Image, labels: NDArray) -> tuple[Image, NDArray]:
    """Split each voxel into eight."""
    values, labels = (a.repeat(2, 0).repeat(2, 1).repeat(2, 2) for a in (scan.data, labels))
    return Image(values, 1, "mm", channel_axis=-1), labels


def benchmark_voxels(data: Path) -> None:
    """A model of the even patients, on the odd ones with other voxels."""
    X, y = load_gliomas(data)
    model = TissueForestSegmenter(postprocess=False, random_state=0).fit(X[EVEN], y[EVEN])
    changes: dict[str, Callable[..., tuple[Image, NDArray]]] = {
        "2 x 2 x 2 mm, as trained": lambda scan, labels: (scan, labels),
        "Flipped, with the axes swapped": lambda scan, labels: (
            Image(scan.data[::-1].swapaxes(0, 2), 2, "mm", channel_axis=-1),
            labels[::-1].T,
        ),
        "1 x 1 x 1 mm": upsample_scan,
        "6 x 2 x 2 mm": partial(downsample_scan, factors=(3, 1, 1)),
        "4 x 4 x 4 mm": partial(downsample_scan, factors=(2, 2, 2)),
    }
    rows = []
    for name, change in changes.items():
        pairs = (change(*pair) for pair in zip(X[ODD], y[ODD], strict=True))
        scores = np.concatenate(
            [compute_region_dice(model.predict([scan]), [labels]) for scan, labels in pairs]
        )
        rows.append([name, *format_means(scores)])
    print_table(["Voxels", *REGIONS], rows)


if __name__ == "__main__":
    run_cases(__doc__, benchmark_glioma, benchmark_ablations, benchmark_voxels)
