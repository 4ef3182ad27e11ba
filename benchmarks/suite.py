"""Score ConvolutionalSegmenter beside its peers on every data set in DATA/suite.

Choose settings with --validation, which never scores a test image. The peers' scores are cached.
"""

import argparse
import ast
import os
import platform
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import numpy as np
import peers
import protocols
import sparse_labels
from common import build_parser, print_table
from numpy.typing import NDArray
from protocols import Dataset, FitFunction, LabelPredictor, Scores

from skexpert import ConvolutionalSegmenter

SEGMENTER = "skexpert"


class Protocol(NamedTuple):
    """A way to train and score a method, the data sets that allow it, and its defaults."""

    run: Callable[[FitFunction, Dataset, int], Scores]
    is_applicable: Callable[[Dataset], bool]
    default_peers: tuple[str, ...]
    default_seeds: tuple[int, ...] = (0,)


class Peer(NamedTuple):
    """A function of peers.py, and the distributions whose versions affect its scores."""

    fit: Callable[..., peers.Predictor]
    distributions: tuple[str, ...]


PROTOCOLS = {
    "dense": Protocol(protocols.run_dense_protocol, lambda _: True, ("unet", "forest")),
    "scribbles": Protocol(
        protocols.run_scribble_protocol,
        lambda dataset: dataset.spatial_ndim == 2,
        ("forest", "convpaint", "dinov2"),
        (0, 1),
    ),
    "manual": Protocol(
        protocols.run_manual_protocol,
        lambda dataset: dataset.manual_scribbles is not None,
        ("unet", "forest"),
    ),
}
PEERS = {
    "forest": Peer(peers.fit_forest, ("scikit-image", "scikit-learn")),
    "unet": Peer(peers.fit_unet, ("torch",)),
    "convpaint": Peer(
        peers.fit_convpaint,
        ("napari-convpaint", "catboost", "scikit-image", "timm", "torch", "torchvision"),
    ),
    "dinov2": Peer(peers.fit_dinov2, ("catboost", "timm", "torch")),
}
#: The column title of each of the segmenter's speed figures.
SPEED_COLUMNS = {"fit_seconds": "Fit, s", "megapixels_per_second": "Mpixel/s"}


def fit_segmenter(
    params: dict[str, Any], images: Sequence[NDArray], labels: Sequence[NDArray], seed: int
) -> LabelPredictor:
    """Fit a ConvolutionalSegmenter with ``params``, and return its ``predict``."""
    model = ConvolutionalSegmenter(random_state=seed).set_params(**params)
    return model.fit(images, labels).predict


def describe_environment(peer_name: str) -> dict[str, Any]:
    """Return what a peer's scores depend on besides the data, the protocol and the seed."""
    distributions = ("numpy", "scipy", *PEERS[peer_name].distributions)
    modules = (peers, protocols, sparse_labels)
    return {
        "versions": {name: version(name) for name in distributions},
        "sources": joblib.hash([Path(module.__file__).read_bytes() for module in modules]),
        # The U-Net trains for a fixed time, so its score depends on the hardware.
        "hardware": (platform.node(), platform.machine(), os.process_cpu_count()),
    }


def score_peer(
    peer_name: str, protocol_name: str, dataset: Dataset, seed: int, environment: dict[str, Any]
) -> Scores:
    """Run a protocol with a peer. ``environment`` serves only as part of the cache key."""
    fit = partial(protocols.fit_peer, PEERS[peer_name].fit)
    return PROTOCOLS[protocol_name].run(fit, dataset, seed)


def score_method(
    method: str, protocol_name: str, dataset: Dataset, seed: int, arguments: argparse.Namespace
) -> Scores:
    """Run a protocol with the segmenter, or with a peer unless its scores are in the cache."""
    if method == SEGMENTER:
        params = {"spacing": dataset.spacing, **dict(arguments.params)}
        return PROTOCOLS[protocol_name].run(partial(fit_segmenter, params), dataset, seed)
    cached_score_peer = joblib.Memory(arguments.cache_directory, verbose=0).cache(score_peer)
    return cached_score_peer(method, protocol_name, dataset, seed, describe_environment(method))


def average_scores(runs: Sequence[Scores]) -> Scores:
    """Return the mean of each score over ``runs``."""
    return {name: float(np.mean([run[name] for run in runs])) for name in runs[0]}


def format_dice(scores: Scores) -> str:
    """Return the Dice and, if the protocol has one, the Dice after corrections."""
    return ", ".join(f"{scores[name]:.3f}" for name in ("dice", "corrected_dice") if name in scores)


def print_scores(results: dict[str, dict[str, Scores]], datasets: dict[str, Dataset]) -> None:
    """Print ``results[data set][method]`` as a table, with the mean of the 2-D data sets."""
    methods = list(next(iter(results.values())))
    rows = {f"`{name}`": scores for name, scores in results.items()}
    planar = [scores for name, scores in results.items() if datasets[name].spatial_ndim == 2]
    if len(planar) > 1:
        rows["Mean of 2-D"] = {
            method: average_scores([scores[method] for scores in planar]) for method in methods
        }
    # The peers' times may come from another run, so only the segmenter's are shown.
    segmenter_scores = next(iter(results.values())).get(SEGMENTER, {})
    speed_names = [name for name in SPEED_COLUMNS if name in segmenter_scores]
    print_table(
        ["Data set", *methods, *(SPEED_COLUMNS[name] for name in speed_names)],
        [
            [
                title,
                *(format_dice(scores[method]) for method in methods),
                *(f"{scores[SEGMENTER][name]:.1f}" for name in speed_names),
            ]
            for title, scores in rows.items()
        ],
    )


def get_methods(protocol_name: str, arguments: argparse.Namespace) -> list[str]:
    """Return ``--methods``, or the segmenter and the protocol's default peers."""
    return arguments.methods or [SEGMENTER, *PROTOCOLS[protocol_name].default_peers]


def run_protocol(
    protocol_name: str, datasets: dict[str, Dataset], arguments: argparse.Namespace
) -> None:
    """Score the selected methods on ``datasets``, log each run and print the table of means."""
    seeds = arguments.seeds or PROTOCOLS[protocol_name].default_seeds
    results: dict[str, dict[str, Scores]] = {name: {} for name in datasets}
    for name, dataset in datasets.items():
        for method in get_methods(protocol_name, arguments):
            runs = []
            for seed in seeds:
                runs.append(score_method(method, protocol_name, dataset, seed, arguments))
                run_name = f"{protocol_name} {name} {method} seed {seed}"
                print(f"{run_name}: {format_dice(runs[-1])}", file=sys.stderr, flush=True)
            results[name][method] = average_scores(runs)
    split = "test images" if arguments.validation is None else f"fold {arguments.validation}"
    print(f"### {protocol_name}: {split}, seeds {', '.join(map(str, seeds))}\n")
    print_scores(results, datasets)


def parse_param(text: str) -> tuple[str, Any]:
    """Parse NAME=VALUE. A VALUE that is not a Python literal is a string."""
    name, separator, value = text.partition("=")
    names = ConvolutionalSegmenter().get_params()
    if not separator or name not in names:
        raise argparse.ArgumentTypeError(
            f"expected NAME=VALUE with a NAME among {', '.join(names)}; got {text!r}"
        )
    try:
        return name, ast.literal_eval(value)
    except ValueError, SyntaxError:
        return name, value


def build_suite_parser() -> argparse.ArgumentParser:
    """Return the parser of this script's options."""
    parser = build_parser(__doc__)
    parser.add_argument("--datasets", nargs="+", metavar="NAME", help="by default, all")
    parser.add_argument("--protocols", nargs="+", choices=PROTOCOLS, default=list(PROTOCOLS))
    parser.add_argument(
        "--methods",
        nargs="+",
        choices=[SEGMENTER, *PEERS],
        help="by default, skexpert and each protocol's own peers",
    )
    parser.add_argument(
        "--seeds", nargs="+", type=int, help="by default, 0 and 1 for scribbles, and otherwise 0"
    )
    parser.add_argument(
        "--validation",
        nargs="?",
        type=int,
        const=protocols.FOLD_COUNT - 1,
        choices=range(protocols.FOLD_COUNT),
        help="hold out this third of the training images (by default the last), and score on it",
    )
    parser.add_argument(
        "--params",
        nargs="+",
        type=parse_param,
        default=[],
        metavar="NAME=VALUE",
        help="parameters of ConvolutionalSegmenter",
    )
    parser.add_argument(
        "--cache-directory",
        type=Path,
        default=Path(__file__).resolve().parents[1] / "build" / "suite",
        help="where the peers' scores are cached",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Run each selected protocol on the selected data sets that allow it."""
    parser = build_suite_parser()
    arguments = parser.parse_args(argv)
    suite_directory = arguments.data / "suite"
    available_names = sorted(path.parent.name for path in suite_directory.glob("*/meta.json"))
    names = arguments.datasets or available_names
    if not names or not set(names) <= set(available_names):
        parser.error(f"{suite_directory} holds the data sets {available_names}; expected {names}")
    datasets = {name: protocols.load_dataset(suite_directory / name) for name in names}
    if arguments.validation is not None:
        for name, dataset in datasets.items():
            datasets[name] = dataset.split_for_validation(arguments.validation)

    jobs = {}
    for protocol_name in arguments.protocols:
        is_applicable = PROTOCOLS[protocol_name].is_applicable
        if applicable := {name: item for name, item in datasets.items() if is_applicable(item)}:
            jobs[protocol_name] = applicable
    if not jobs:
        parser.error(f"none of the protocols {arguments.protocols} applies to {names}")
    for method in PEERS.keys() & {item for name in jobs for item in get_methods(name, arguments)}:
        try:
            describe_environment(method)
        except PackageNotFoundError as error:
            parser.error(
                f"{method} needs {error.name}: run `pip install --group benchmarks`, "
                "or omit it with --methods"
            )
    for protocol_name, applicable in jobs.items():
        run_protocol(protocol_name, applicable, arguments)


if __name__ == "__main__":
    main()
