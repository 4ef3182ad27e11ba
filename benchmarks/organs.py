"""Organ detection and shape models: real hearts, and synthetic organs in every pose."""

import copy
import warnings
from pathlib import Path

import numpy as np
from common import load_gliomas, load_hearts, print_table, run_cases, time_call
from scipy import ndimage

from skexpert import Image, MarginalSpaceDetector, ShapeModelSegmenter
from skexpert.datasets import make_organs
from skexpert.detection._organs._pose import compute_angles_between
from skexpert.detection._organs._presence import CONFIDENT_MATCH
from skexpert.metrics import dice_score

HEART_PARTS = {3: "Left cavity", 2: "Myocardium", 1: "Right cavity"}
ERRORS = ["Center, voxels", "Orientation, degrees", "Size, %"]


def copy_with_params(model, **parameters):
    """Return a copy of a fitted model, with other inference parameters."""
    return copy.copy(model).set_params(**parameters)


def benchmark_heart(data: Path) -> None:
    """Train on two patients of every three, and test on the third."""
    images, labels = load_hearts(data)
    train = [i for i in range(len(images)) if i % 3 != 2]
    model, seconds = time_call(
        ShapeModelSegmenter(random_state=0).fit,
        [images[i] for i in train],
        [labels[i] for i in train],
    )
    images = images[2::3]
    labels = labels[2::3]
    print(f"Fit on {len(train)} patients: {seconds:.0f} s. Tested on {len(images)}.\n")

    centroids = [
        np.multiply(ndimage.center_of_mass(label > 0), image.spacing)
        for image, label in zip(images, labels, strict=True)
    ]
    rows = []
    for name, refine in {"Default": True, "`refine=False`": False}.items():
        detector = copy_with_params(model.detector_, refine=refine, min_match=0)
        poses = detector.predict(images)
        errors = np.linalg.norm([pose.center for pose in poses] - np.array(centroids), axis=1)
        within = f"{(errors <= 5).sum()} of {len(errors)}"
        rows.append([name, within, f"{np.median(errors):.1f}", f"{errors.max():.1f}"])
    print_table(["Detector", "Center within 5 mm", "Median, mm", "Worst, mm"], rows)

    rows = []
    for name, flexibility in {"Default": 1, "`flexibility=0`": 0}.items():
        results = copy_with_params(model, flexibility=flexibility).predict(images)
        pairs = list(zip(labels, results, strict=True))
        scores = [[dice_score([a], [b], pos_label=k) for a, b in pairs] for k in HEART_PARTS]
        rows.append([name, *(f"{np.mean(s):.3f} ({min(s):.2f})" for s in scores)])
    print_table(["Segmenter", *HEART_PARTS.values()], rows)


def crop_beside_heart(image, labels, axis):
    """Return the larger of the two parts of a scan that lie beyond the heart along ``axis``."""
    indices = np.nonzero(labels)[axis]
    before, _, after = np.split(np.asarray(image), [indices.min(), indices.max() + 1], axis)
    return Image(max(before, after, key=np.size), image.spacing, image.unit)


def make_noise_scan(image, sigma):
    """Return a scan with the geometry of ``image``, of noise smoothed by ``sigma`` pixels."""
    noise = np.random.default_rng(sigma).random(image.shape)
    return Image(ndimage.gaussian_filter(noise, (0, sigma, sigma)), image.spacing, image.unit)


def benchmark_absent(data: Path) -> None:
    """Train on 12 hearts, and search 25 others and scans without a heart."""
    images, labels = load_hearts(data)
    train = [i for i in range(len(images)) if i % 3][::4][:12]
    model = MarginalSpaceDetector(random_state=0)
    model.fit([images[i] for i in train], [labels[i] for i in train])
    test_cases = list(zip(images[::3], labels[::3], strict=True))
    groups = {
        "Hearts": images[::3],
        "Crops left or right of the heart": [crop_beside_heart(*case, 2) for case in test_cases],
        "Crops above or below the heart": [crop_beside_heart(*case, 1) for case in test_cases],
        "Brains": [
            Image(scan[..., i % 4], 2, "mm") for i, scan in enumerate(load_gliomas(data)[0][1::2])
        ],
        "Synthetic noise": [make_noise_scan(images[0], sigma) for sigma in (0, 1, 2, 4, 8)],
    }
    rows = []
    for name, scans in groups.items():
        with warnings.catch_warnings(action="ignore"):
            table = model.measure(scans)
        is_confident = table["match"] >= CONFIDENT_MATCH
        outcomes = is_confident, table["found"] & ~is_confident, ~table["found"]
        match_range = f"{table['match'].min():.2f} to {table['match'].max():.2f}"
        rows.append([name, *(outcome.sum() for outcome in outcomes), match_range])
    print_table(["Scans", "Found", "Found, with a warning", "Not found", "`match`"], rows)


def compute_pose_errors(predicted, truth, voxel):
    """Return each pose's errors: in voxels, degrees, and percent for its worst axis."""
    return np.array(
        [
            [
                np.linalg.norm(a.center - b.center) / voxel,
                np.degrees(compute_angles_between(a.rotation, b.rotation)),
                100 * np.abs(a.size / b.size - 1).max(),
            ]
            for a, b in zip(predicted, truth, strict=True)
        ]
    )


def benchmark_synthetic(data: Path) -> None:
    """Train on 100 volumes and their poses, and test on 40 others."""
    images, _, poses = make_organs(100, random_state=100)
    model, seconds = time_call(MarginalSpaceDetector(random_state=0).fit, images, poses)
    images, _, poses = make_organs(40, random_state=101)
    search = model.search_
    voxel = images[0].spacing[0]
    n_positions = int(np.rint(np.multiply(images[0].shape, voxel) / search["step"]).prod())
    n_rotations, n_sizes = len(search["rotations"]), len(search["sizes"])
    full = n_positions * n_rotations * n_sizes
    print(
        f"Fit: {seconds:.0f} s. A full search tests {n_positions:,} positions x {n_rotations} "
        f"orientations x {n_sizes} sizes = {full:.2g} hypotheses.\n"
    )
    rows = []
    for n, refine in [(1, True), (3, True), (10, True), (30, True), (100, True), (100, False)]:
        detector = copy_with_params(model, n_candidates=n, refine=refine, min_match=0)
        predicted = detector.predict(images)
        errors, n_hypotheses = (
            compute_pose_errors(predicted, poses, voxel),
            n_positions + n * (n_rotations + n_sizes),
        )
        cells = [f"{np.median(e):.2f} ({np.quantile(e, 0.9):.1f})" for e in errors.T]
        name = f"{n}{'' if refine else ', not refined'}"
        rows.append([name, *cells, f"{n_hypotheses:,}", f"{full // n_hypotheses:,}"])
    print_table(["Candidates", *ERRORS, "Hypotheses, at most", "Times fewer"], rows)


if __name__ == "__main__":
    run_cases(__doc__, benchmark_heart, benchmark_absent, benchmark_synthetic)
