"""Single trees and jungles, and their ensembles, as classifiers of patches and of pixels."""

import time
from pathlib import Path

import numpy as np
import peers
from common import compute_best_f1, load_horses, load_isbi, print_table, run_cases, time_call
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter
from sklearn.datasets import load_breast_cancer, load_digits, load_wine, make_moons
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import AdaBoostClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC

from skexpert import ConvolutionalDecisionTreeClassifier as Tree
from skexpert import ConvolutionalForestClassifier as Forest
from skexpert import PixelClassifier, metrics
from skexpert import TIConvolutionalJungle as Jungle
from skexpert.segmentation import graph_cut
from skexpert.transformations import Illumination, Reflections, Rotations, Shifts

TRAINING_HORSE_COUNT = 164
HORSE_SMOOTHNESS = 8  # as chosen for the cascade by ablation.py, on the training images
#: Greedy growth with early stopping and hard routing.
UNREFINED = {"growth": "greedy", "penalty": "smoothness", "refine": 0}


def sample_balanced_patches(X: NDArray, y: NDArray, sample_count: int) -> tuple[NDArray, NDArray]:
    """Sample 31 x 31 patches and their labels, half of them centered on membrane."""
    rng = np.random.default_rng(0)
    labels = y[:, 15:-15, 15:-15]
    indices_by_class = [
        rng.choice(np.flatnonzero(labels == label), sample_count // 2, replace=False)
        for label in (0, 1)
    ]
    index = np.unravel_index(rng.permutation(np.concatenate(indices_by_class)), labels.shape)
    return sliding_window_view(X, (31, 31), axis=(1, 2))[index], labels[index]


def compare_on_isbi(data_directory: Path, sample_count: int, models: dict) -> None:
    """Fit each of ``models`` to ``sample_count`` ISBI patches; print its error and fit time."""
    X, y = load_isbi(data_directory)
    train_patches, y_train = sample_balanced_patches(X[:20], y[:20], sample_count)
    test_patches, y_test = sample_balanced_patches(X[20:], y[20:], 20_000)
    X_train = train_patches.reshape(len(y_train), -1)
    X_test = test_patches.reshape(len(y_test), -1)
    rows = []
    for name, model in models.items():
        _, seconds = time_call(model.set_params(random_state=0).fit, X_train, y_train)
        n_kernels = sum(len(member.kernels_) for member in getattr(model, "estimators_", [model]))
        error_percent = 100 * (1 - model.score(X_test, y_test))
        rows.append([name, f"{error_percent:.1f}", n_kernels, f"{seconds:.1f}"])
    print_table([f"{sample_count:,} patches", "Error, %", "Kernels", "Fit, s"], rows)


def benchmark_single(data_directory: Path) -> None:
    """Compare single trees and jungles, with and without rotations, on ISBI patches."""
    base_params = {"patch_shape": (31, 31), **UNREFINED}
    rotation_params = {**base_params, "transformations": Rotations(24)}
    models = {
        "Tree": Tree(**base_params),
        "Tree, 24 rotations": Tree(**rotation_params),
        "Jungle": Jungle(**base_params),
        "Jungle, 24 rotations": Jungle(**rotation_params),
        "Jungle, 24 rotations, no merging": Jungle(**rotation_params, width=10**6),
        "Tree, 24 rotations, steerable basis": Tree(**rotation_params, basis="steerable"),
        "Jungle, 24 rotations, steerable basis": Jungle(**rotation_params, basis="steerable"),
        "The same, no merging": Jungle(**rotation_params, basis="steerable", width=10**6),
    }
    compare_on_isbi(data_directory, 50_000, models)


def benchmark_ensembles(data_directory: Path) -> None:
    """Compare bagging, boosting and joint refinement on ISBI patches."""
    common_params = {"patch_shape": (31, 31), "transformations": Rotations(8), "basis": "steerable"}
    models = {
        "30 bagged jungles": Forest(**common_params),
        "30 bagged trees": Forest(**common_params, member="tree"),
        "30 boosted jungles (AdaBoost)": AdaBoostClassifier(
            Jungle(**common_params, **UNREFINED), n_estimators=30
        ),
        "30 boosted trees of depth 3 (AdaBoost)": AdaBoostClassifier(
            Tree(**common_params, **UNREFINED, max_depth=3), n_estimators=30
        ),
        "6 jungles of depth 2, refined": Forest(6, **common_params, max_depth=2, refine=20),
    }
    compare_on_isbi(data_directory, 20_000, models)


def divide_by_blur(rows: NDArray) -> NDArray:
    """Divide each flattened 32 x 32 face by its Gaussian blur, to normalize illumination."""
    faces = rows.reshape(-1, 32, 32).astype(float)
    return (faces / gaussian_filter(faces, (0, 8, 8))).reshape(rows.shape)


def benchmark_yale(data_directory: Path) -> None:
    """Compare the learners with baselines on the Yale faces, with 5 training images per person."""
    faces, splits = (
        np.load(data_directory / "yale/yale_32x32.npz"),
        np.load(data_directory / "yale/splits.npz"),
    )
    X, y = faces["X"].reshape(-1, 1024), faces["y"]
    common_params = {"patch_shape": (32, 32), "random_state": 0}
    invariance = Shifts(2) * Illumination((8, 16))
    normalizer = FunctionTransformer(divide_by_blur)
    models = {
        "Forest": Forest(transformations=invariance, **common_params),
        "One jungle": Jungle(invariance, **common_params),
        "One tree": Tree(invariance, **common_params),
        "scikit-learn's random forest": RandomForestClassifier(random_state=0),
        "Logistic regression, divided by blur": make_pipeline(
            normalizer, LogisticRegression(max_iter=1000)
        ),
        "Shrinkage LDA, divided by blur": make_pipeline(
            normalizer, LinearDiscriminantAnalysis("lsqr", "auto")
        ),
    }
    rows = []
    for name, model in models.items():
        split_indices = zip(splits["train_5"], splits["test_5"], strict=True)
        errors = [
            100 * (1 - model.fit(X[train], y[train]).score(X[test], y[test]))
            for train, test in split_indices
        ]
        rows.append([name, f"{np.mean(errors):.1f}", f"{np.std(errors):.1f}"])
    print_table(["Yale", "Error, %", "Standard deviation over splits"], rows)


def benchmark_tables(data_directory: Path) -> None:
    """Compare the default learners with baselines on small tables, in five shuffled folds."""
    tables = {
        "`load_digits`": load_digits(return_X_y=True),
        "`load_wine`": load_wine(return_X_y=True),
        "`load_breast_cancer`": load_breast_cancer(return_X_y=True),
        "`make_moons` (synthetic)": make_moons(500, noise=0.2, random_state=0),
    }
    models = {
        "Jungle": Jungle(random_state=0),
        "Tree": Tree(random_state=0),
        "Forest": Forest(random_state=0),
        "`SVC`": SVC(),
        "`SVC`, standardized": make_pipeline(StandardScaler(), SVC()),
    }
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    rows = []
    for name, (X, y) in tables.items():
        accuracies = [cross_val_score(model, X, y, cv=folds).mean() for model in models.values()]
        rows.append([name, *(f"{100 * (1 - accuracy):.1f}" for accuracy in accuracies)])
    print_table(["Error, %", *models], rows)


def benchmark_membranes(data_directory: Path) -> None:
    """Print the best F1 of one jungle and one tree as pixel classifiers on ISBI sections."""
    X, y = load_isbi(data_directory)
    rows = []
    cases = {
        "One jungle": (Jungle, {}),
        "One tree": (Tree, {}),
        'One jungle, `normalize="robust"`': (Jungle, {"normalize": "robust"}),
    }
    for name, (learner, options) in cases.items():
        model = PixelClassifier(learner(Rotations(24)), random_state=0, **options)
        start_time = time.process_time()
        _, seconds = time_call(model.fit, X[:20], y[:20])
        cpu_seconds = time.process_time() - start_time
        f1 = compute_best_f1(np.asarray(model.predict_proba(X[20:]))[..., 1], y[20:])
        rows.append(
            [name, f"{f1:.3f}", len(model.kernels_), f"{seconds:.0f}", f"{cpu_seconds:.0f}"]
        )
    print_table(["ISBI", "Best F1", "Kernels", "Fit, s", "Fit, CPU s"], rows)


def print_horse_scores(name: str, maps: list[NDArray], images: list, masks: list) -> None:
    """Print the mean IoU of the probability ``maps``, without and with the graph cut."""
    plain = [probabilities.argmax(axis=-1) for probabilities in maps]
    cuts = [
        graph_cut(probabilities, image, smoothness=HORSE_SMOOTHNESS)
        for probabilities, image in zip(maps, images, strict=True)
    ]
    scores = [f"{metrics.iou_score(masks, labels, pooled=False):.3f}" for labels in (plain, cuts)]
    print_table(["Horses", "IoU", "IoU with the cut"], [[name, *scores]])


def benchmark_horses(data_directory: Path) -> None:
    """Score one tree on the second half of the horses."""
    X, y = load_horses(data_directory)
    count = TRAINING_HORSE_COUNT
    model = PixelClassifier(Tree(Reflections()), random_state=0).fit(X[:count], y[:count])
    print_horse_scores("One tree", model.predict_proba(X[count:]), X[count:], y[count:])


def benchmark_horses_forest(data_directory: Path) -> None:
    """Score the forest peer on the same horses."""
    X, y = load_horses(data_directory)
    count = TRAINING_HORSE_COUNT
    maps = peers.fit_forest(X[:count], y[:count])(X[count:])
    print_horse_scores("100-tree forest", maps, X[count:], y[count:])


if __name__ == "__main__":
    run_cases(
        __doc__,
        benchmark_yale,
        benchmark_tables,
        benchmark_membranes,
        benchmark_horses,
        benchmark_horses_forest,
        benchmark_single,
        benchmark_ensembles,
    )
