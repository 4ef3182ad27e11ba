"""Compare exported models under ONNX Runtime with ``predict_proba``, on validation images.

Usage: python benchmarks/export_agreement.py SUITE/dsb_nuclei ... [--normalize auto robust]
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from protocols import Dataset, load_dataset

from skexpert import ConvolutionalSegmenter, export_model

EFFORT = 0.1
#: A dim copy of an image has its intensities divided by this, and rounded.
DIMMING_FACTOR = 8
CROP_LENGTH_PIXELS = 63


def iter_variants(image: NDArray, mask: NDArray) -> Iterator[NDArray]:
    """Yield an image, a dim copy, and its emptiest, sparsest and most confluent crops."""
    yield image
    yield np.round(image / DIMMING_FACTOR)
    if mask.ndim == 2:
        shape = (CROP_LENGTH_PIXELS,) * 2
        step = CROP_LENGTH_PIXELS // 4
        windows = np.lib.stride_tricks.sliding_window_view(mask > 0, shape)[::step, ::step]
        counts = windows.sum(axis=(2, 3))
        positive_counts = np.where(counts > 0, counts, np.inf)
        for index in (counts.argmin(), positive_counts.argmin(), counts.argmax()):
            top, left = step * np.array(np.unravel_index(index, counts.shape))
            yield image[top : top + CROP_LENGTH_PIXELS, left : left + CROP_LENGTH_PIXELS]


def measure_agreement(dataset: Dataset, normalize: str) -> str:
    """Fit and export a model, and return its worst agreement and its times as text."""
    parameters = {"range": (0, max(image.max() for image in dataset.train_images)), "none": None}
    model = ConvolutionalSegmenter(
        effort=EFFORT,
        normalize=parameters.get(normalize, normalize),
        spacing=dataset.spacing,
        n_jobs=1,
        random_state=0,
    ).fit(dataset.train_images, dataset.convert_to_classes(dataset.train_labels))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as directory:
        export_model(model, f"{directory}/model.onnx")
        session = onnxruntime.InferenceSession(f"{directory}/model.onnx", options)
    agreements = []
    differences = []
    seconds = np.zeros(2)
    for image, mask in zip(dataset.test_images, dataset.test_labels, strict=True):
        for variant in iter_variants(image, mask):
            start = np.array([time.process_time(), time.perf_counter()])
            channels = variant.reshape(*variant.shape[: mask.ndim], -1).astype(np.float32)
            (result,) = session.run(None, {"image": np.moveaxis(channels, -1, 0)[np.newaxis]})
            seconds += np.array([time.process_time(), time.perf_counter()]) - start
            actual = np.moveaxis(result[0], 0, -1)
            expected = model.predict_proba([variant])[0]
            agreements.append(np.mean(actual.argmax(-1) == expected.argmax(-1)))
            differences.append(np.abs(actual - expected).max())
    return (
        f"{len(agreements)} inputs, worst agreement {min(agreements):.4%}, largest difference "
        f"{max(differences):.1e}, {seconds[0]:.1f} CPU s, {seconds[1]:.1f} wall-clock s"
    )


def main() -> None:
    """Print one line per data set and normalization."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path)
    choices = ["auto", "robust", "range", "none"]
    parser.add_argument("--normalize", nargs="+", default=["auto"], choices=choices)
    arguments = parser.parse_args()
    for directory in arguments.directories:
        dataset = load_dataset(directory).split_for_validation(0)
        for normalize in arguments.normalize:
            print(directory.name, normalize, measure_agreement(dataset, normalize), flush=True)


if __name__ == "__main__":
    main()
