"""Relative attributes on outdoor scenes: ranking, zero-shot recognition and speed."""

import warnings
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pandas as pd
from common import print_table, run_cases, time_call
from numpy.typing import NDArray
from scipy.stats import multivariate_normal
from sklearn.base import clone
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from skexpert import GistFeatures, RelativeAttributeRanker, RelativeZeroShotClassifier

N_SPLITS = 5
FOLDS = StratifiedKFold(5, shuffle=True, random_state=0)


@cache
def load_osr(data: Path) -> tuple[list[NDArray], NDArray, pd.DataFrame, pd.DataFrame]:
    """Return the images, their classes, and the classes' ranks and binary attributes."""
    directory = data / "relative_attributes"
    paths = sorted(directory.glob("osr/*/*.jpg"))
    ranks, binary = (
        pd.read_csv(directory / f"osr_{name}.csv", index_col=0)
        for name in ("relative_ordering", "binary_attributes")
    )
    return list(map(iio.imread, paths)), np.array([p.parent.name for p in paths]), ranks, binary


@cache
def compute_gist(data: Path, **params: int) -> NDArray:
    """Return the gist features of all images."""
    return GistFeatures(**params).fit_transform(load_osr(data)[0]).astype(float)


def iter_splits(y: NDArray) -> Iterator[tuple[NDArray, NDArray]]:
    """Yield splits with 30 training images per class. The first set, which chose the defaults, is
    never tested on.
    """
    training_sets = [
        np.concatenate(
            [rng.choice(np.flatnonzero(y == c), 30, replace=False) for c in np.unique(y)]
        )
        for rng in map(np.random.default_rng, range(N_SPLITS))
    ]
    for train in training_sets:
        yield train, np.setdiff1d(np.arange(len(y)), [*train, *training_sets[0]])


def compute_pair_accuracy(scores: NDArray, ranks: NDArray) -> float:
    """Return the fraction of differently ranked pairs that are strictly in order."""
    return (scores[:, None] > scores)[ranks[:, None] > ranks].mean()


def benchmark_ranking(data: Path) -> None:
    _, y, ranks, binary = load_osr(data)
    ranker = RelativeAttributeRanker(ranks)
    kernel = make_pipeline(Nystroem(gamma=0.25, n_components=240, random_state=0), ranker)
    svm = GridSearchCV(LinearSVC(dual=False), {"C": [0.1, 0.3, 1, 3]}, scoring="roc_auc", cv=FOLDS)

    def compute_classifier_scores(X: NDArray, train: NDArray) -> NDArray:
        labels = binary[y[train]].to_numpy()
        return np.transpose(
            [svm.fit(X[train], has_attribute).decision_function(X) for has_attribute in labels]
        )

    def make_strength_function(model: object):
        return lambda X, train: clone(model).fit(X[train], y[train]).transform(X)

    methods = {
        "Binary linear SVMs' scores": (compute_classifier_scores, compute_gist(data)),
        "Ranker": (make_strength_function(ranker), compute_gist(data)),
        "Ranker, `mirror=True`": (make_strength_function(ranker), compute_gist(data, mirror=True)),
        "The same after `Nystroem`": (
            make_strength_function(kernel),
            compute_gist(data, mirror=True),
        ),
    }
    rows = []
    for name, (method, X) in methods.items():
        percentages = 100 * np.array(
            [
                list(
                    map(
                        compute_pair_accuracy,
                        method(X, train)[test].T,
                        ranks[y[test]].to_numpy(),
                        strict=True,
                    )
                )
                for train, test in iter_splits(y)
            ]
        )
        means = percentages.mean(axis=1)
        figures = [f"{percentage:.1f}" for percentage in (*percentages.mean(axis=0), means.mean())]
        rows.append([name, *figures, f"{means.min():.1f}-{means.max():.1f}"])
    print_table(["Pairs in order, %", *ranks.index, "Mean", "Range over splits"], rows)


def iter_statements(label: str, ranks: pd.DataFrame, seen: NDArray) -> Iterator[tuple]:
    """Relate a class to a seen one of its rank, or else to the nearest on either side."""
    for attribute, row in ranks.iterrows():
        rank_differences = row[label] - row[seen]
        if (rank_differences == 0).any():
            yield label, "as", attribute, rank_differences.abs().idxmin()
            continue
        for relation, candidates in (
            ("more", rank_differences[rank_differences > 0]),
            ("less", rank_differences[rank_differences < 0]),
        ):
            if len(candidates):
                yield label, relation, attribute, candidates.abs().idxmin()


def score_with_gaussians(model: RelativeZeroShotClassifier, test: NDArray) -> NDArray:
    """Return the log likelihoods of the model's Gaussians, without its other terms."""
    strengths = model.ranker_.transform(test)
    gaussians = zip(model.means_, model.covariances_, strict=True)
    return np.transpose([multivariate_normal.logpdf(strengths, *pair) for pair in gaussians])


def score_with_paper_rule(
    model: RelativeZeroShotClassifier, X: NDArray, y: NDArray, test: NDArray
) -> NDArray:
    """Return log likelihoods with new means exactly where stated, and the mean seen covariance."""
    strengths = model.ranker_.transform(X)
    means = {c: strengths[y == c].mean(axis=0) for c in np.unique(y)}
    covariances = {c: np.cov(strengths[y == c].T) + 1e-6 * np.eye(6) for c in means}
    gaps, mean_covariance = (
        np.ptp([*means.values()], axis=0) / (len(means) - 1),
        np.mean([*covariances.values()], 0),
    )
    for label in model.unseen_classes_:
        means[label], covariances[label] = np.empty(6), mean_covariance
        for i, name in enumerate(model.ranker_.attribute_names_):
            relations = [(r, c) for new, r, a, c in model.statements if (new, a) == (label, name)]
            steps = [
                {"more": 1, "as": 0, "less": -1}[r] * gaps[i] + means[c][i] for r, c in relations
            ]
            means[label][i] = np.mean(steps)
    points = model.ranker_.transform(test)
    return np.transpose(
        [multivariate_normal.logpdf(points, means[c], covariances[c]) for c in model.classes_]
    )


def score_with_direct_prediction(
    X: NDArray, labels: NDArray, test: NDArray, binary: pd.DataFrame, Cs: list[float]
) -> NDArray:
    """Return each class's log posterior by direct attribute prediction (Lampert et al., 2009)."""
    total = np.zeros((len(test), binary.shape[1]))
    for has_attribute, signature, C in zip(
        binary[labels].to_numpy(), binary.to_numpy(), Cs, strict=True
    ):
        if has_attribute.min() < has_attribute.max():
            evidence = LogisticRegression(C=C).fit(X, has_attribute).predict_log_proba(test)
            total += (evidence - np.log(np.bincount(has_attribute) / len(has_attribute)))[
                :, signature
            ]
    return total


def compute_accuracies(scores: NDArray, codes: NDArray, unseen: NDArray) -> list[float]:
    """Return mean accuracies: of all classes, of the unseen, and of those among themselves."""

    def compute_class_accuracies(allowed: NDArray) -> NDArray:
        masked = np.where(allowed, scores, -np.inf)
        best = masked == masked.max(axis=1, keepdims=True)
        credit = best[np.arange(len(codes)), codes] / best.sum(axis=1)  # Ties split it.
        return np.bincount(codes, credit) / np.bincount(codes)

    class_accuracies = compute_class_accuracies(np.ones_like(unseen))
    return [
        class_accuracies.mean(),
        class_accuracies[unseen].mean() if unseen.any() else np.nan,
        compute_class_accuracies(unseen)[unseen].mean() if unseen.sum() > 1 else np.nan,
    ]


def benchmark_zero_shot(data: Path) -> None:
    _, y, ranks, binary = load_osr(data)
    X, (classes, codes) = compute_gist(data), np.unique(y, return_inverse=True)
    rng, results = np.random.default_rng(1), [[] for _ in range(6)]
    search = LogisticRegressionCV(
        Cs=[1, 3, 10, 30, 100],
        l1_ratios=[0],
        cv=FOLDS,
        scoring="neg_log_loss",
        use_legacy_attributes=False,
    )
    warnings.filterwarnings("ignore", "No two training samples|The statements do not distinguish")
    for train, test in iter_splits(y):
        Cs = [
            search.fit(X[train], has_attribute).C_ for has_attribute in binary[y[train]].to_numpy()
        ]
        for n_unseen in (0, *np.repeat(range(1, 6), 4)):
            unseen = rng.permutation(8) < n_unseen
            rows, seen = train[~unseen[codes[train]]], classes[~unseen]
            statements = [s for c in classes[unseen] for s in iter_statements(c, ranks, seen)]
            model = RelativeZeroShotClassifier(RelativeAttributeRanker(ranks[seen]), statements)
            scores = [
                model.fit(X[rows], y[rows]).predict_log_proba(X[test]),
                score_with_gaussians(model, X[test]),
                score_with_paper_rule(model, X[rows], y[rows], X[test]),
                score_with_direct_prediction(X[rows], y[rows], X[test], binary[classes], Cs),
            ]
            results[n_unseen].append([compute_accuracies(s, codes[test], unseen) for s in scores])
    means = 100 * np.transpose([np.mean(repeats, axis=0) for repeats in results])
    methods = [
        "Zero-shot classifier",
        "Its Gaussians alone",
        "The paper's rule",
        "Direct attribute prediction",
    ]
    for title, table in zip(["All 8", "Unseen", "Unseen, among themselves"], means, strict=True):
        cells = [["" if np.isnan(value) else f"{value:.1f}" for value in row] for row in table]
        print_table([title, *range(6)], [[m, *row] for m, row in zip(methods, cells, strict=True)])


def benchmark_speed(data: Path) -> None:
    images, y, ranks, _ = load_osr(data)
    rng = np.random.default_rng(0)
    chosen = rng.choice(len(y), 2000, replace=False)
    X, seconds = time_call(GistFeatures(n_scales=4).fit_transform, [images[i] for i in chosen])
    print(f"GistFeatures(n_scales=4): {len(X) / seconds:.0f} images/s\n")
    X, levels = X.astype(float), ranks.loc["open", y[chosen]].to_numpy()
    pairs = rng.choice(np.argwhere(levels[:, None] > levels), 100_000, replace=False)
    signs = np.resize([1, -1], len(pairs))  # LinearSVC needs two classes.
    differences = X[pairs[:, 0]]
    differences -= X[pairs[:, 1]]
    differences *= signs[:, None]
    svm = {"C": 0.05, "fit_intercept": False, "random_state": 0}
    models = {
        "Ranker": (RelativeAttributeRanker(pairs=pairs, C=0.05), X, np.arange(len(X))),
        "`LinearSVC`": (LinearSVC(**svm), differences, signs),
        "`LinearSVC(dual=True)`": (LinearSVC(dual=True, **svm), differences, signs),
        "`LinearSVC(dual=True, tol=0.1)`": (
            LinearSVC(dual=True, tol=0.1, **svm),
            differences,
            signs,
        ),
    }
    rows = []
    for name, (model, *arguments) in models.items():
        _, seconds = time_call(model.fit, *arguments)
        w = model.coef_[0]
        slack = np.maximum(1 - signs * (differences @ w), 0)
        rows.append([name, f"{seconds:.2f}", f"{w @ w / 2 + 0.05 * slack @ slack:.5f}"])
    print_table(["100,000 pairs", "Fit, s", "Objective"], rows)


if __name__ == "__main__":
    run_cases(__doc__, benchmark_ranking, benchmark_zero_shot, benchmark_speed)
