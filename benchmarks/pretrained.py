"""Pretrained features: in the segmenter on the 2-D suite, and for relative attributes."""

import argparse
import copy
import sys
import time
from itertools import zip_longest
from pathlib import Path

import attributes
import joblib
import numpy as np
import protocols
from common import build_parser, print_table
from numpy.typing import NDArray
from sklearn.kernel_approximation import Nystroem
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer
from sparse_labels import add_corrections, simulate_scribbles

from skexpert import ConvolutionalSegmenter, PretrainedFeatures, RelativeAttributeRanker

#: The multiple of DINOv2's patch size that is nearest to the scenes' 128 pixels.
SCENE_SIZE = 126


def score_with_and_without_head(
    model: ConvolutionalSegmenter, dataset: protocols.Dataset
) -> list[float]:
    """Return the test Dice of the fitted network alone, and with its feature head.

    Features do not affect the network's training, so the first is the Dice of ``features=None``.
    """
    network_only = copy.copy(model)
    network_only.feature_head_ = None
    expected = dataset.convert_to_classes(dataset.test_labels)
    predictions = (item.predict(dataset.test_images) for item in (network_only, model))
    return [
        protocols.compute_mean_dice(expected, dataset.convert_to_classes(labels))
        for labels in predictions
    ]


def score_scribbles(dataset: protocols.Dataset, seed: int, round_count: int) -> list[float]:
    """Return the scores from the suite's first strokes, then those after any corrections."""
    train_labels = dataset.convert_to_classes(dataset.train_labels)
    indices, scribbles = simulate_scribbles(train_labels, seed)
    images = [dataset.train_images[index] for index in indices]
    labels = [train_labels[index] for index in indices]
    model = ConvolutionalSegmenter(features=PretrainedFeatures(), random_state=0)
    scores = score_with_and_without_head(model.fit(images, scribbles), dataset)
    for round_index in range(round_count):
        scribbles = add_corrections(scribbles, labels, model.predict(images), (seed, round_index))
        model.fit(images, scribbles)
    return scores + score_with_and_without_head(model, dataset) if round_count else scores


def score_masks(dataset: protocols.Dataset, seed: int) -> list[float]:
    """Return the scores from the suite's dense labels."""
    labels = dataset.train_labels
    if dataset.has_instances:
        labels = list(map(protocols.encode_boundaries, labels))
    model = ConvolutionalSegmenter(features=PretrainedFeatures(), random_state=seed)
    return score_with_and_without_head(model.fit(dataset.train_images, labels), dataset)


def benchmark_suite(arguments: argparse.Namespace) -> None:
    """Print the Dice on each 2-D data set, without and with features."""
    results = {}
    for path in sorted((arguments.data / "suite").glob("*/meta.json")):
        name = path.parent.name
        dataset = protocols.load_dataset(path.parent)
        if dataset.spatial_ndim != 2 or name not in (arguments.datasets or [name]):
            continue
        if arguments.validation:
            dataset = dataset.split_for_validation(protocols.FOLD_COUNT - 1)
        runs = []
        for seed in arguments.seeds:
            if arguments.dense:
                runs.append(score_masks(dataset, seed))
            else:
                round_count = protocols.CORRECTION_ROUND_COUNT * (seed in arguments.corrected_seeds)
                runs.append(score_scribbles(dataset, seed, round_count))
            print(name, "seed", seed, np.round(runs[-1], 4), file=sys.stderr, flush=True)
        results[f"`{name}`"] = np.nanmean(list(zip_longest(*runs, fillvalue=np.nan)), axis=1)
    results["Mean"] = np.mean(list(results.values()), axis=0)
    titles = ["No features", "Features", "Corrected: no features", "Features"]
    rows = [[name, *(f"{score:.3f}" for score in scores)] for name, scores in results.items()]
    print_table(["Data set", *titles[: len(results["Mean"])]], rows)


def compute_scene_features(data_directory: Path) -> tuple[NDArray, float, float]:
    """Return the scenes' features, and the wall-clock and CPU seconds per scene.

    With a fixed ``normalize``, ``fit`` learns nothing from the images, so all splits share them.
    """
    images = attributes.load_osr(data_directory)[0]
    transformer = PretrainedFeatures(pooling="mean", size=SCENE_SIZE, normalize=(0, 255))
    transformer.fit(images[:1])
    start_times = np.array([time.perf_counter(), time.process_time()])
    features = transformer.transform(images)
    durations = np.array([time.perf_counter(), time.process_time()]) - start_times
    return features.astype(float), *(durations / len(images))


def benchmark_attributes(arguments: argparse.Namespace) -> None:
    """Print the fraction of test pairs that a ranker orders correctly."""
    _, y, ranks, _ = attributes.load_osr(arguments.data)
    memory = joblib.Memory(arguments.cache_directory, verbose=0)
    X, seconds, cpu_seconds = memory.cache(compute_scene_features)(arguments.data)
    print(f"Per scene: {seconds:.3f} s, and {cpu_seconds:.3f} s of CPU time\n")
    ranker = RelativeAttributeRanker(ranks)
    kernel = Nystroem(gamma=1, n_components=240, random_state=0)
    models = {"Ranker": ranker, "After `Nystroem`": make_pipeline(Normalizer(), kernel, ranker)}
    rows = []
    for name, model in models.items():
        accuracies = []
        for train, test in attributes.iter_splits(y):
            strengths = model.fit(X[train], y[train]).transform(X[test]).T
            pairs = zip(strengths, ranks[y[test]].to_numpy(), strict=True)
            accuracies.append([attributes.compute_pair_accuracy(*pair) for pair in pairs])
        percentages = 100 * np.array(accuracies)
        means = percentages.mean(axis=1)
        figures = [f"{value:.1f}" for value in (*percentages.mean(axis=0), means.mean())]
        rows.append([name, *figures, f"{means.min():.1f}-{means.max():.1f}"])
    print_table(["Pairs in order, %", *ranks.index, "Mean", "Range over splits"], rows)


def main() -> None:
    """Run the selected cases."""
    cases = {"suite": benchmark_suite, "attributes": benchmark_attributes}
    parser = build_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--datasets", nargs="+", metavar="NAME", help="by default, all in 2-D")
    parser.add_argument("--dense", action="store_true", help="fit on masks instead of scribbles")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument(
        "--corrected-seeds", nargs="*", type=int, default=[0], help="the seeds to correct"
    )
    parser.add_argument(
        "--validation", action="store_true", help="score on the last third of the training images"
    )
    parser.add_argument("--cache-directory", type=Path, help="where to cache the scenes' features")
    arguments = parser.parse_args()
    for name in arguments.cases:
        cases[name](arguments)


if __name__ == "__main__":
    main()
