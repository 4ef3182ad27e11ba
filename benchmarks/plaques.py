"""Plaque detection from the prior alone, beside labels, Otsu's threshold and blob_log."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import tifffile
from common import build_parser, print_table
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial.distance import cdist
from skimage.feature import blob_log
from skimage.filters import threshold_otsu
from skimage.segmentation import find_boundaries

from skexpert import Image, PlaqueDetector
from skexpert.datasets import make_plaques
from skexpert.plaques._detection._matching import compute_equivalent_spheres, count_matches
from skexpert.priors import TuningError, enable_memoization

PRIOR = 6.5e-5
SHAPE = (48, 224, 224)
#: That of cortex_a. cortex_b's is not stated, and is taken to be the same.
SPACING = (5.0, 2.0, 2.0)
#: From a volume to the centers detected in it, in micrometers.
type Finder = Callable[[Image], NDArray]


def read_background(data: Path, name: str) -> Image:
    return Image(tifffile.imread(data / "lightsheet" / f"{name}.tif"), SPACING, "um")


def make_center_finder(detector: PlaqueDetector) -> Finder:
    return lambda volume: detector.measure([volume])[["z", "y", "x"]].to_numpy()


def smooth_and_subsample(volume: Image) -> tuple[NDArray, NDArray]:
    """Return the channel mean, smoothed by 5 um and subsampled to about that, and its spacing."""
    gray = np.asarray(volume, np.float32).reshape(*volume.spatial_shape, -1).mean(axis=-1)
    spacing = np.array(volume.spacing)
    steps = (5 // spacing).clip(1).astype(int)
    gray = ndimage.gaussian_filter(gray, 5 / spacing, truncate=3)
    return gray[:: steps[0], :: steps[1], :: steps[2]], spacing * steps


def fit_otsu_finder(volume: Image) -> Finder:
    """Return a detector that thresholds the tissue and drops objects under 10 um in radius."""
    gray, _ = smooth_and_subsample(volume)
    level = threshold_otsu(gray[gray > np.median(gray) / 3])

    def detect_objects(image: Image) -> NDArray:
        gray, spacing = smooth_and_subsample(image)
        centers, radii = compute_equivalent_spheres(gray > level, spacing)
        return centers[radii >= 10]

    return detect_objects


def detect_blobs(volume: Image) -> tuple[NDArray, NDArray]:
    """Return blob_log's centers at plaque scale, and their responses relative to the median."""
    gray, spacing = smooth_and_subsample(volume)
    gray, sigma = gray / np.median(gray), 25 / np.sqrt(3) / spacing
    detections = blob_log(gray, sigma, sigma, 1, threshold=0.03)[:, :3].astype(int)
    response = -ndimage.gaussian_laplace(gray, sigma) * sigma.mean() ** 2
    return detections * spacing, response[tuple(detections.T)]


def count_detections(detections: NDArray, background_objects: NDArray, truth) -> NDArray:
    """Count matches, detections and plaques, excluding the background's own objects."""
    centers, radii = truth[["z", "y", "x"]].to_numpy(), truth["radius"].to_numpy()
    is_background = (cdist(detections, background_objects) < 10).any(axis=1) & ~(
        cdist(detections, centers) <= radii
    ).any(axis=1)
    return np.array(
        [
            count_matches(detections[~is_background], centers, radii),
            np.sum(~is_background),
            len(truth),
        ]
    )


def compute_f1(counts: NDArray) -> float:
    return 2 * counts[0] / (counts[1] + counts[2])


def iter_cases(data: Path) -> Iterator[tuple[str, Image | None, list]]:
    """Yield each case's name, its real background or None, and its synthetic volumes."""
    for i, contrast in enumerate((0.75, 1, 1.5, 3)):
        volumes = [make_plaques(SHAPE, contrast=contrast, random_state=10 * i + j) for j in (0, 1)]
        yield f"Synthetic, contrast {contrast}", None, volumes
    volumes = [make_plaques(SHAPE, n_channels=3, random_state=j) for j in (40, 41)]
    yield "Synthetic, 1.5, three channels", None, volumes
    for name, seeds in ("cortex_a", range(50, 53)), ("cortex_b", range(60, 68)):
        background = read_background(data, name)
        volumes = [make_plaques(background=background, random_state=seed) for seed in seeds]
        yield f"Planted in `{name}`", background, volumes


def report_accuracy(data: Path) -> None:
    """Print the F1 and count error of each method on each case."""
    no_centers = np.empty((0, 3))
    training_volume, labels, truth = make_plaques(SHAPE, random_state=99)
    with enable_memoization():
        fixed = [
            PlaqueDetector(threshold=t).fit([training_volume]) for t in np.geomspace(0.1, 1.5, 12)
        ]
        supervised_threshold = max(
            fixed, key=lambda detector: detector.score([training_volume], [labels])
        ).threshold_
    detections, responses = detect_blobs(training_volume)
    levels = np.geomspace(0.03, 1, 40)
    level = max(
        levels,
        key=lambda t: compute_f1(count_detections(detections[responses > t], no_centers, truth)),
    )
    print(f"With labels: threshold {supervised_threshold:.2f}; blob_log's {level:.2f}\n")

    def detect_strong_blobs(volume: Image) -> NDArray:
        detections, responses = detect_blobs(volume)
        return detections[responses > level]

    priors = {"Prior": 1, "Prior -20%": 0.8, "Prior +20%": 1.2}
    methods = [*priors, "With labels", "Otsu", "`blob_log`"]
    rows = []
    for name, background, volumes in iter_cases(data):
        counts, error_counts = defaultdict(lambda: np.zeros(3)), defaultdict(int)
        for volume, _, truth in volumes:
            with enable_memoization():
                finders = {
                    "With labels": make_center_finder(
                        PlaqueDetector(threshold=supervised_threshold).fit([volume])
                    ),
                    "Otsu": fit_otsu_finder(volume),
                    "`blob_log`": detect_strong_blobs,
                }
                for method in methods:
                    try:
                        find = finders.get(method) or make_center_finder(
                            PlaqueDetector(PRIOR * priors[method]).fit([volume])
                        )
                    except TuningError:
                        error_counts[method] += 1
                        counts[method] += count_detections(no_centers, no_centers, truth)
                        continue
                    background_objects = no_centers if background is None else find(background)
                    counts[method] += count_detections(find(volume), background_objects, truth)
        cells = [
            f"{compute_f1(counts[m]):.2f} ({counts[m][1] / counts[m][2] - 1:+.0%})"
            + "*" * error_counts[m]
            for m in methods
        ]
        rows.append([name, int(counts["Prior"][2]), *cells])
    print_table(["F1 (error of the count)", "Plaques", *methods], rows)


def plot_overlays(data: Path, path: Path) -> None:
    """Outline the real cells, from an estimate of their volume. They have no ground truth."""
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(2, 2, figsize=(16, 13), layout="constrained")
    for row, (name, radius) in zip(panels, [("cortex_a", 8), ("cortex_b", 10)], strict=True):
        volume = read_background(data, name)
        size = 4 / 3 * np.pi * radius**3 * 1e-9
        detector = PlaqueDetector(size, min_radius=0.4 * radius)
        labels = np.asarray(detector.fit_predict([volume])[0])
        for panel, z in zip(row, (8, 18), strict=True):
            gray = (volume[z] / np.percentile(volume[z], 99.7)).clip(0, 1) ** 0.7
            overlay = np.stack([gray] * 3, axis=-1)
            overlay[find_boundaries(labels[z], mode="outer")] = 1, 0.2, 0
            panel.imshow(overlay)
            panel.set_title(f"{name}, section {z}; {labels.max()} objects in the volume")
    figure.savefig(path, dpi=100)


def main() -> None:
    options = build_parser(__doc__)
    options.add_argument("--overlays", type=Path, help="an image file for the real cells")
    args = options.parse_args()
    report_accuracy(args.data)
    if args.overlays:
        plot_overlays(args.data, args.overlays)


if __name__ == "__main__":
    main()
