"""Score InstanceSegmenter on nuclei, cells, mitochondria and neurons, beside its peers.

Choose settings with --validation, which never scores a test image.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import instance_peers
import numpy as np
import protocols
import tifffile
from common import build_parser, print_table
from numpy.typing import NDArray
from protocols import Dataset
from skimage.measure import label as label_components
from skimage.metrics import adapted_rand_error

from skexpert import InstanceSegmenter
from skexpert.metrics import instance_accuracy_score

SEGMENTER = "skexpert"
#: Each peer's function, and the package that it needs.
PEERS = {
    "unet": (instance_peers.fit_unet_watershed, "torch"),
    "cellpose": (instance_peers.fit_cellpose, "cellpose"),
}
FEW_IMAGE_COUNT = 3
#: The slices of fibsem_neurons below this train, and the rest test.
NEURON_TRAIN_SLICE_COUNT = 60
#: The stack keeps one of this many planes of fibsem_neurons, along its last axis.
SECTION_STEP = 5
IOU_THRESHOLDS = (0.5, 0.75)


class Duration(NamedTuple):
    """The seconds of a call: on the wall clock, and summed over all threads."""

    wall_seconds: float
    cpu_seconds: float


def measure_call[T](function: Callable[..., T], *args: Any) -> tuple[T, Duration]:
    """Return a call's result and its duration."""
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    result = function(*args)
    return result, Duration(time.perf_counter() - wall_start, time.process_time() - cpu_start)


def load_suite_dataset(directory: Path, validation: bool, image_count: int | None) -> Dataset:
    """Read a data set of the suite, and keep ``image_count`` evenly spaced training images."""
    dataset = protocols.load_dataset(directory)
    if validation:
        dataset = dataset.split_for_validation(1)
    if image_count is None:
        return dataset
    indices = np.linspace(0, len(dataset.train_images) - 1, image_count).round().astype(int)
    return dataset._replace(
        train_images=[dataset.train_images[index] for index in indices],
        train_labels=[dataset.train_labels[index] for index in indices],
    )


def load_neurons(directory: Path, validation: bool, section_step: int) -> Dataset:
    """Read the neurons. A ``section_step`` above 1 makes a stack of distant sections of them."""
    volume = tifffile.imread(directory / "volume.tif")
    neurons = tifffile.imread(directory / "neurons.tif")
    train = np.s_[:NEURON_TRAIN_SLICE_COUNT]
    test = np.s_[NEURON_TRAIN_SLICE_COUNT:]
    if validation:
        half = volume.shape[1] // 2
        train, test = np.s_[train, :half], np.s_[train, half:]
    # A narrow crop disconnects neurons that no method could then join.
    test_neurons = label_components(neurons[test], connectivity=1) if validation else neurons[test]
    arrays = [volume[train], neurons[train], volume[test], test_neurons]
    if section_step > 1:
        arrays = [np.moveaxis(array[..., ::section_step], -1, 0) for array in arrays]
    return Dataset(*([array] for array in arrays), True, [section_step, 1, 1])


def load_case(name: str, data_directory: Path, validation: bool) -> Dataset:
    """Return the data set of one of `CASES`."""
    dataset_name, _, variant = name.partition(":")
    if dataset_name == "fibsem_neurons":
        section_step = SECTION_STEP if variant else 1
        return load_neurons(data_directory / dataset_name, validation, section_step)
    image_count = FEW_IMAGE_COUNT if variant else None
    return load_suite_dataset(data_directory / "suite" / dataset_name, validation, image_count)


CASES = (
    "dsb_nuclei",
    "phase_fibroblasts",
    "dsb_nuclei:three",
    "phase_fibroblasts:three",
    "urocell_mitochondria",
    "fibsem_neurons",
    "fibsem_neurons:stack",
)


def count_objects(id_arrays: Sequence[NDArray]) -> int:
    return sum(len(np.unique(ids[ids > 0])) for ids in id_arrays)


def format_duration(duration: Duration) -> str:
    return f"{duration.wall_seconds:.0f} / {duration.cpu_seconds:.0f}"


def format_rate(dataset: Dataset, duration: Duration) -> str:
    megapixels = sum(ids.size for ids in dataset.test_labels) / 1e6
    return " / ".join(f"{megapixels / seconds:.2f}" for seconds in duration)


def score_method(method: str, dataset: Dataset, arguments: argparse.Namespace) -> list[str]:
    """Fit and score ``method``, and return the cells of its row."""
    data = dataset.train_images, dataset.train_labels
    probability_rate = ""
    if method == SEGMENTER:
        model = InstanceSegmenter(
            spacing=dataset.spacing, n_jobs=arguments.n_jobs, random_state=arguments.seed
        )
        _, fit_duration = measure_call(model.fit, *data)
        predict = model.predict
        _, duration = measure_call(model.predict_proba, dataset.test_images)
        probability_rate = format_rate(dataset, duration)
    else:
        predict, fit_duration = measure_call(PEERS[method][0], *data, arguments.seed)
    predictions, duration = measure_call(predict, dataset.test_images)
    expected = dataset.test_labels
    accuracies = instance_accuracy_score(expected, predictions, iou_threshold=IOU_THRESHOLDS)
    rand_error = ""
    if np.mean(expected[0] > 0) > 0.99:
        rand_error = f"{adapted_rand_error(expected[0], predictions[0])[0]:.3f}"
    return [
        *(f"{accuracy:.3f}" for accuracy in accuracies),
        f"{count_objects(predictions)} of {count_objects(expected)}",
        rand_error,
        format_duration(fit_duration),
        format_rate(dataset, duration),
        probability_rate,
    ]


def main() -> None:
    """Print a row for each selected case and method."""
    installed_peers = [name for name, (_, package) in PEERS.items() if find_spec(package)]
    parser = build_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument(
        "--methods",
        nargs="+",
        choices=[SEGMENTER, *installed_peers],
        default=[SEGMENTER, *installed_peers],
        help="the peers run on dsb_nuclei and phase_fibroblasts",
    )
    parser.add_argument("--validation", action="store_true", help="score on held-out training data")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--n-jobs", type=int, help="the segmenter's threads; by default, all")
    arguments = parser.parse_args()
    rows = []
    for name in arguments.cases:
        dataset = load_case(name, arguments.data, arguments.validation)
        has_peers = dataset.spatial_ndim == 2 and ":" not in name
        for method in arguments.methods:
            if method == SEGMENTER or has_peers:
                rows.append([f"`{name}`", method, *score_method(method, dataset, arguments)])
    header = [
        "Case",
        "Method",
        *(f"Accuracy at {threshold}" for threshold in IOU_THRESHOLDS),
        "Objects",
        "Adapted Rand error",
        "Fit, s (wall / CPU)",
        "Ids, Mpixel/s",
        "Probabilities, Mpixel/s",
    ]
    print_table(header, rows)


if __name__ == "__main__":
    main()
