"""Options, data loading, timing and table output for all benchmarks."""

import argparse
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import imageio.v3 as iio
import numpy as np
import tifffile
from numpy.typing import ArrayLike, NDArray

from skexpert import Image
from skexpert.io import read_image, read_labels

#: The voxel size of the ISBI 2012 stack, in nanometers.
ISBI_SPACING = (50.0, 4.0, 4.0)


def build_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the option ``--data``."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="the directory of data sets")
    return parser


def get_case_name(function_name: str) -> str:
    """Return the name by which ``--cases`` selects a function: its own, without "benchmark_"."""
    return function_name.removeprefix("benchmark_")


def run_cases(description: str | None, *functions: Callable[[Path], None]) -> None:
    """Call the ``functions`` that ``--cases`` selects, by default all, on the data directory."""
    cases = {get_case_name(function.__name__): function for function in functions}
    parser = build_parser(description)
    parser.add_argument("--cases", nargs="+", type=get_case_name, choices=cases, default=cases)
    arguments = parser.parse_args()
    for case_name in arguments.cases:
        cases[case_name](arguments.data)


def time_call[T](function: Callable[..., T], *args: Any, **kwargs: Any) -> tuple[T, float]:
    """Return a call's result and its wall-clock duration in seconds."""
    start_time = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - start_time


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Print a Markdown table."""
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


def load_isbi(data_directory: Path) -> tuple[NDArray, NDArray]:
    """Return the 30 sections and their labels (1 is membrane)."""
    directory = data_directory / "isbi2012"
    return tifffile.imread(directory / "volume.tif"), tifffile.imread(directory / "labels.tif")


def load_horses(data_directory: Path) -> tuple[list[NDArray], list[NDArray]]:
    """Return the 328 color images and their masks (1 is horse)."""
    directory = data_directory / "weizmann_horse"
    paths = sorted((directory / "images").glob("*.png"))
    masks = [(iio.imread(directory / "masks" / path.name) > 0).astype(np.uint8) for path in paths]
    return [iio.imread(path) for path in paths], masks


def load_hearts(data_directory: Path) -> tuple[list[Image], list[NDArray]]:
    """Return the 75 patients' scans and labels: 1 right cavity, 2 myocardium, 3 left cavity."""
    directories = sorted((data_directory / "heart").glob("patient*"))
    scans = [read_image(directory / "image.nii.gz") for directory in directories]
    return scans, [np.asarray(read_labels(directory / "seg.nii.gz")) for directory in directories]


def load_gliomas(data_directory: Path) -> tuple[list[Image], list[NDArray]]:
    """Return the 20 patients' T1, enhanced T1, T2 and FLAIR scans, and their labels.

    1 is necrotic and non-enhancing core, 2 edema and 3 enhancing tumor.
    """
    directories = sorted(path for path in (data_directory / "glioma").iterdir() if path.is_dir())
    file_names = ["t1.nii.gz", "t1c.nii.gz", "t2.nii.gz", "flair.nii.gz"]
    scans = [
        read_image([directory / name for name in file_names], channels=True)
        for directory in directories
    ]
    return scans, [np.asarray(read_labels(directory / "seg.nii.gz")) for directory in directories]


def compute_best_f1(probabilities: ArrayLike, labels: ArrayLike) -> float:
    """Return the foreground F1 at the best threshold among 0.20, 0.25, ..., 0.80."""
    expected = np.asarray(labels, bool)
    masks = (np.asarray(probabilities) > threshold for threshold in np.linspace(0.2, 0.8, 13))
    return max(2 * (mask & expected).sum() / (mask.sum() + expected.sum()) for mask in masks)
