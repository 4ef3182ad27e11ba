"""Measure how crops, a surround, exposure and bit depth change the Dice on the suite."""

from collections.abc import Callable, Sequence

import numpy as np
import protocols
from common import build_parser, print_table, time_call
from numpy.typing import NDArray
from protocols import Dataset, compute_mean_dice

from skexpert import ConvolutionalSegmenter

type Region = tuple[slice, ...]

#: A crop has half the height and width, but at least this many pixels of each.
MIN_CROP_SIZE = 32
CROP_COUNT = 4
#: The mean of the surround, as a fraction of the image's median.
SURROUND_LEVEL = 0.05
#: The noise of the surround, as a fraction of the image's standard deviation.
SURROUND_NOISE = 0.05


def sample_crop(shape: Sequence[int], rng: np.random.Generator) -> Region:
    """Return a random region that is cropped along the last two axes of ``shape``."""
    region = [slice(None)] * (len(shape) - 2)
    for length in shape[-2:]:
        size = min(max(length // 2, MIN_CROP_SIZE), length)
        start = int(rng.integers(length - size + 1))
        region.append(slice(start, start + size))
    return tuple(region)


def add_surround(image: NDArray, ndim: int, rng: np.random.Generator) -> tuple[NDArray, Region]:
    """Return ``image`` in dark noise of twice its height and width, and its region there."""
    margins = np.zeros(image.ndim, int)
    margins[ndim - 2 : ndim] = np.array(image.shape[ndim - 2 : ndim]) // 2
    shape = image.shape + 2 * margins
    noise = rng.normal(SURROUND_LEVEL * np.median(image), SURROUND_NOISE * image.std(), shape)
    framed = np.abs(noise).round().astype(image.dtype)
    region = tuple(map(slice, margins[:ndim], margins[:ndim] + image.shape[:ndim], strict=True))
    framed[region] = image
    return framed, region


def score_perturbations(predict: Callable[[NDArray], NDArray], dataset: Dataset) -> list[str]:
    """Return the Dice on the test images, its changes, and the pixels changed by bit depth."""
    rng = np.random.default_rng(0)
    images = dataset.test_images
    labels = dataset.convert_to_classes(dataset.test_labels)
    predictions = list(map(predict, images))
    dice = compute_mean_dice(labels, predictions)

    crops = [
        (i, sample_crop(y.shape, rng)) for i, y in enumerate(labels) for _ in range(CROP_COUNT)
    ]
    crop_labels = [labels[i][region] for i, region in crops]
    crop_dice = compute_mean_dice(crop_labels, [predict(images[i][region]) for i, region in crops])
    crop_dice -= compute_mean_dice(crop_labels, [predictions[i][region] for i, region in crops])

    surrounds = (add_surround(image, dataset.spatial_ndim, rng) for image in images)
    perturbed_predictions = [
        [predict(framed)[region] for framed, region in surrounds],
        [predict(image // 2) for image in images],
        [predict(image * 2.0) for image in images],
    ]
    changes = [compute_mean_dice(labels, items) - dice for items in perturbed_predictions]
    changed_count = sum(
        np.count_nonzero(predict(image * 257.0) != prediction)
        for image, prediction in zip(images, predictions, strict=True)
    )
    return [f"{dice:.3f}", *(f"{x:+.3f}" for x in (crop_dice, *changes)), str(changed_count)]


def benchmark_dataset(dataset: Dataset, normalize: str) -> list[str]:
    """Fit on the dense labels as the suite does, and return the data set's table cells."""
    labels = dataset.train_labels
    if dataset.has_instances:
        labels = list(map(protocols.encode_boundaries, labels))
    model = ConvolutionalSegmenter(normalize=normalize, spacing=dataset.spacing, random_state=0)
    _, fit_seconds = time_call(model.fit, dataset.train_images, labels)

    def predict(image: NDArray) -> NDArray:
        return dataset.convert_to_classes(model.predict([image]))[0]

    return [*score_perturbations(predict, dataset), f"{fit_seconds:.0f}"]


def main() -> None:
    """Print a row for each selected data set."""
    parser = build_parser(__doc__)
    parser.add_argument("--datasets", nargs="+", help="by default, all")
    parser.add_argument("--normalize", choices=["auto", "robust"], default="auto")
    parser.add_argument("--validation", action="store_true", help="score held-out training images")
    arguments = parser.parse_args()
    directory = arguments.data / "suite"
    rows = []
    for name in arguments.datasets or sorted(p.parent.name for p in directory.glob("*/meta.json")):
        dataset = protocols.load_dataset(directory / name)
        if arguments.validation:
            dataset = dataset.split_for_validation(2)
        rows.append([f"`{name}`", *benchmark_dataset(dataset, arguments.normalize)])
        print(*rows[-1], flush=True)
    header = ["Data set", "Dice", "Crop", "Surround", "Half", "Double", "x 257, pixels", "Fit, s"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
