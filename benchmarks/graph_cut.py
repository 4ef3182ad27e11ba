"""graph_cut beside plain PyMaxflow on ISBI probability maps: energy, time and memory (Linux)."""

import multiprocessing
import re
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import maxflow
import numpy as np
from common import ISBI_SPACING, build_parser, load_isbi, print_table, time_call

from skexpert.segmentation import graph_cut

SMOOTHNESS_GRID = (0.125, 0.25, 0.5, 1, 2, 4)
#: The sections cut, whether the cut uses the image, and the spacing.
CASES = {
    "512x512, Potts": (5, False, None),
    "512x512, image": (5, True, None),
    "16x512x512, Potts": (slice(16), False, None),
    "16x512x512, image and spacing": (slice(16), True, ISBI_SPACING),
}


def predict_out_of_fold_probabilities(volume, labels):
    from sklearn.ensemble import HistGradientBoostingClassifier

    from skexpert import PixelClassifier, PixelFeatures
    from skexpert.model_selection import cross_val_predict

    trees = HistGradientBoostingClassifier(max_iter=50, learning_rate=0.2, random_state=0)
    model = PixelClassifier(trees, features=PixelFeatures(), random_state=0)
    return cross_val_predict(model, volume, labels, cv=2, method="predict_proba")


def compute_costs(probabilities):
    return -np.log(np.maximum(probabilities, np.finfo(np.float32).eps))


def compute_edge_weights(ndim, image, smoothness, spacing):
    distances = np.ones(ndim) if spacing is None else np.divide(spacing, min(spacing))
    if image is None:
        return [smoothness / distance for distance in distances]
    squares = [np.diff(image.astype(np.float32), axis=axis) ** 2 for axis in range(ndim)]
    means = [square.mean(dtype=float) for square in squares]
    variance = np.average(means, weights=[square.size for square in squares] / distances)
    return [
        np.exp(square * np.float32(-0.5 / variance)) * np.float32(smoothness / distance)
        for square, distance in zip(squares, distances, strict=True)
    ]


def compute_reference_cut(probabilities, image, *, smoothness, spacing):
    """Cut the whole grid with PyMaxflow: preallocated, with one symmetric edge per pair."""
    shape = probabilities.shape[:-1]
    graph = maxflow.GraphFloat(np.prod(shape), np.prod(shape) * len(shape))
    nodes = graph.add_grid_nodes(shape)
    for axis, weights in enumerate(compute_edge_weights(len(shape), image, smoothness, spacing)):
        structure = np.zeros((3,) * len(shape))
        structure[tuple(1 + (a == axis) for a in range(len(shape)))] = 1
        if image is not None:
            weights = np.pad(weights, [(0, int(a == axis)) for a in range(len(shape))])
        graph.add_grid_edges(nodes, weights, structure, symmetric=True)
    graph.add_grid_tedges(
        nodes, compute_costs(probabilities[..., 1]), compute_costs(probabilities[..., 0])
    )
    graph.maxflow()
    return graph.get_grid_segments(nodes)


def compute_energy(labels, probabilities, image, *, smoothness, spacing):
    chosen = np.where(labels, probabilities[..., 1], probabilities[..., 0])
    total = compute_costs(chosen.astype(float)).sum()
    for axis, weights in enumerate(compute_edge_weights(labels.ndim, image, smoothness, spacing)):
        total += (weights * np.diff(labels.astype(bool), axis=axis)).sum(dtype=float)
    return total


def read_resident_mib(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def get_peak_child_mib():
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024


def measure_cut(cut, directory, case, smoothness):
    """Return the energy, best seconds and extra MiB of a cut. Needs a process of its own."""
    sections, with_image, spacing = CASES[case]
    probabilities, volume = (np.load(directory / name) for name in ("maps.npy", "volume.npy"))
    inputs = probabilities[sections], volume[sections] if with_image else None
    options = {"smoothness": smoothness, "spacing": spacing}
    cut(probabilities[0, :8, :8], volume[0, :8, :8], smoothness=1, spacing=None)  # loads the code
    baseline, child_baseline = (
        read_resident_mib("VmRSS"),
        get_peak_child_mib(),
    )  # an editable install runs its builder
    labels, seconds = time_call(cut, *inputs, **options)
    memory = (
        read_resident_mib("VmHWM")
        - baseline
        + (get_peak_child_mib() if get_peak_child_mib() > child_baseline else 0)
    )
    repeats = [time_call(cut, *inputs, **options)[1] for _ in range(9 if labels.ndim == 2 else 1)]
    return compute_energy(labels, *inputs, **options), min(seconds, *repeats), memory


def select_smoothness(case, probabilities, volume, labels):
    """Return the smoothness with the best F1 on all the out-of-fold maps."""
    from skexpert.metrics import f1_score

    sections, with_image, spacing = CASES[case]
    samples = range(len(volume)) if isinstance(sections, int) else [slice(None)]

    def compute_f1(smoothness):
        options = {"smoothness": smoothness, "spacing": spacing}
        cuts = [
            graph_cut(probabilities[s], volume[s] if with_image else None, **options)
            for s in samples
        ]
        return f1_score([labels[s] for s in samples], cuts)

    return max(SMOOTHNESS_GRID, key=compute_f1)


def main():
    parser = build_parser(__doc__)
    parser.add_argument("--cache", type=Path, help="a directory in which to keep the maps")
    parser.add_argument("--cases", nargs="*", type=int, default=range(len(CASES)))
    args = parser.parse_args()
    volume, labels = (stack[:20] for stack in load_isbi(args.data))
    spawn = multiprocessing.get_context("spawn")
    rows = []
    with (
        tempfile.TemporaryDirectory() as temporary,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        directory = args.cache or Path(temporary)
        directory.mkdir(parents=True, exist_ok=True)
        if not (directory / "volume.npy").exists():
            np.save(directory / "maps.npy", predict_out_of_fold_probabilities(volume, labels))
            np.save(directory / "volume.npy", volume)
        for case in (list(CASES)[i] for i in args.cases):
            best = select_smoothness(case, np.load(directory / "maps.npy"), volume, labels)
            for smoothness in sorted({best, 1, 4}):
                plain, ours = (
                    pool.submit(measure_cut, cut, directory, case, smoothness).result()
                    for cut in (compute_reference_cut, graph_cut)
                )
                rows.append(
                    [
                        case,
                        f"{smoothness}{' (cross-validated)' * (smoothness == best)}",
                        f"{ours[0] / plain[0] - 1:.0e}",
                        f"{plain[1]:.3f} / {ours[1]:.3f}",
                        f"{plain[1] / ours[1]:.1f}x",
                        f"{plain[2]:.0f} / {ours[2]:.0f}",
                        f"{ours[2] / plain[2]:.2f}",
                    ]
                )
    header = ["Case", "Smoothness", "Relative energy gap", "Seconds, plain / ours", "Speed-up"]
    print_table([*header, "MiB, plain / ours", "Memory ratio"], rows)


if __name__ == "__main__":
    main()
