"""Learning from scribbles on the 2-D suite: accuracy, stability, outlines and refitting time."""

import argparse
from collections.abc import Sequence

import numpy as np
import protocols
from common import build_parser, print_table, time_call
from numpy.typing import NDArray
from protocols import Dataset, LabelPredictor
from scipy import ndimage
from sparse_labels import UNLABELED, add_corrections, simulate_scribbles

from skexpert import ConvolutionalSegmenter

#: The least distance of the interior strokes from an edge, in pixels.
EDGE_DISTANCE = 3


def fit_model(
    images: Sequence[NDArray], scribbles: Sequence[NDArray], seed: int
) -> ConvolutionalSegmenter:
    """Return the default segmenter, fitted on ``scribbles``."""
    return ConvolutionalSegmenter(random_state=seed).fit(images, scribbles)


def flatten_labels(labels: Sequence[NDArray]) -> NDArray:
    """Return the pixels of all label images as one vector."""
    return np.concatenate([label.ravel() for label in labels])


def select_scribbled_images(
    dataset: Dataset, seed: int
) -> tuple[list[NDArray], list[NDArray], list[NDArray]]:
    """Return the images that get the first strokes, their class labels, and those strokes."""
    labels = dataset.convert_to_classes(dataset.train_labels)
    indices, scribbles = simulate_scribbles(labels, seed)
    return [dataset.train_images[i] for i in indices], [labels[i] for i in indices], scribbles


def benchmark_accuracy(datasets: dict[str, Dataset], seeds: Sequence[int]) -> None:
    """Print the scribble protocol's Dice, and the least accuracy of any fit on its own strokes."""
    rows = []
    for name, dataset in datasets.items():
        accuracies = []

        def fit(
            images: Sequence[NDArray],
            scribbles: Sequence[NDArray],
            seed: int,
            accuracies: list[float] = accuracies,
        ) -> LabelPredictor:
            model = fit_model(images, scribbles, seed)
            strokes = flatten_labels(scribbles)
            is_correct = flatten_labels(model.predict(images)) == strokes
            accuracies.append(is_correct[strokes != UNLABELED].mean())
            return model.predict

        runs = [protocols.run_scribble_protocol(fit, dataset, seed) for seed in seeds]
        dice = [np.mean([run[key] for run in runs]) for key in ("dice", "corrected_dice")]
        rows.append([f"`{name}`", *(f"{value:.3f}" for value in dice), f"{min(accuracies):.1%}"])
        print(*rows[-1], flush=True)
    print_table(["Data set", "First", "Corrected", "Own strokes"], rows)


def benchmark_stability(datasets: dict[str, Dataset], seeds: Sequence[int]) -> None:
    """Print the fraction of test pixels that one more labeled pixel, or another seed, changes."""
    rows = []
    for name, dataset in datasets.items():
        images, labels, scribbles = select_scribbled_images(dataset, seeds[0])
        extended = [scribble.copy() for scribble in scribbles]
        pixel = np.random.default_rng(0).choice(np.flatnonzero(scribbles[0] == UNLABELED))
        extended[0].flat[pixel] = labels[0].flat[pixel]
        expected, *others = (
            flatten_labels(fit_model(images, strokes, seed).predict(dataset.test_images))
            for strokes, seed in [(scribbles, 0), (extended, 0), (scribbles, 1)]
        )
        rows.append([f"`{name}`", *(f"{np.mean(other != expected):.1%}" for other in others)])
        print(*rows[-1], flush=True)
    print_table(["Data set", "One more pixel", "Another seed"], rows)


def benchmark_outlines(datasets: dict[str, Dataset], seeds: Sequence[int]) -> None:
    """Print the area of nuclei learned from interior strokes, and their outlines' column parity."""
    dataset = datasets["dsb_nuclei"]
    expected = dataset.convert_to_classes(dataset.test_labels)
    band_value = 2
    banded_labels = [
        np.where(
            ndimage.distance_transform_edt(y) + ndimage.distance_transform_edt(1 - y)
            >= EDGE_DISTANCE,
            y,
            band_value,
        )
        for y in dataset.convert_to_classes(dataset.train_labels)
    ]
    rows = []
    for seed in seeds:
        indices, scribbles = simulate_scribbles(banded_labels, seed)
        scribbles = [np.where(strokes == band_value, UNLABELED, strokes) for strokes in scribbles]
        model = fit_model([dataset.train_images[i] for i in indices], scribbles, 0)
        predictions = model.predict(dataset.test_images)
        area_ratio = flatten_labels(predictions).sum() / flatten_labels(expected).sum()
        columns = np.concatenate([np.nonzero(np.diff(y, axis=1))[1] for y in predictions])
        dice = protocols.compute_mean_dice(expected, predictions)
        rows.append([seed, f"{dice:.3f}", f"{area_ratio:.2f}", f"{np.mean(columns % 2):.0%}"])
    print_table(["Seed", "Dice", "Area / true area", "Edges in odd columns"], rows)


def benchmark_refit(datasets: dict[str, Dataset], seeds: Sequence[int]) -> None:
    """Print the time to fit and predict one image, and again with corrections and a warm start."""
    rows = []
    for name, dataset in datasets.items():
        image, label = dataset.train_images[0], dataset.convert_to_classes(dataset.train_labels)[0]
        if label.shape != (512, 512):
            continue
        for seed in seeds:
            _, scribbles = simulate_scribbles([label], seed)
            model = ConvolutionalSegmenter(warm_start=True, random_state=0)
            cells = []
            for _ in range(2):
                fitted, fit_seconds = time_call(model.fit, [image], scribbles)
                predictions, predict_seconds = time_call(fitted.predict, [image])
                dice = protocols.compute_mean_dice([label], predictions)
                cells += [f"{fit_seconds + predict_seconds:.1f}", f"{dice:.3f}"]
                scribbles = add_corrections(scribbles, [label], predictions, seed)
            rows.append([f"`{name}`", seed, *cells])
    print_table(["Data set", "Seed", "First, s", "Dice", "Warm, s", "Dice"], rows)


CASES = {
    "accuracy": benchmark_accuracy,
    "stability": benchmark_stability,
    "outlines": benchmark_outlines,
    "refit": benchmark_refit,
}


def load_planar_datasets(arguments: argparse.Namespace) -> dict[str, Dataset]:
    """Return the selected 2-D data sets, split for validation if requested."""
    directory = arguments.data / "suite"
    names = arguments.datasets or sorted(p.parent.name for p in directory.glob("*/meta.json"))
    datasets = {name: protocols.load_dataset(directory / name) for name in names}
    return {
        name: dataset.split_for_validation(2) if arguments.validation else dataset
        for name, dataset in datasets.items()
        if dataset.spatial_ndim == 2
    }


def main() -> None:
    """Print the table of each selected case."""
    parser = build_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--datasets", nargs="+", help="by default, all")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="of the strokes")
    parser.add_argument("--validation", action="store_true", help="score held-out training images")
    arguments = parser.parse_args()
    datasets = load_planar_datasets(arguments)
    for case_name in arguments.cases:
        CASES[case_name](datasets, arguments.seeds)


if __name__ == "__main__":
    main()
