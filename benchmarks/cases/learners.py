"""Estimators with one prediction per sample, and the tuner."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from sklearn.base import BaseEstimator
from sklearn.cluster import DBSCAN
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVC, LinearSVC

import skexpert
from skexpert.priors import foreground_fraction
from skexpert.transformations import Rotations

from . import inputs
from .case import Case, CaseData, Method, Metric, make_estimator_method, make_function_method
from .inputs import RANKS
from .segmenters import TORCH_IMPORTS
from .transformers import compute_gabor_energies

ACCURACY = Metric("Accuracy", accuracy_score)
EPOCH_COUNT = 1


def make_flattening_method(name: str, classifier: Any) -> Method:
    """Return a method that applies ``classifier`` to flattened patches."""
    flattener = FunctionTransformer(lambda X: X.reshape(len(X), -1))
    return make_estimator_method(name, lambda: make_pipeline(flattener, classifier))


def make_rotation_case(name: str, peer: Method, **options: Any) -> Case:
    """Return the case of the estimator class ``name``, invariant to eight rotations."""

    def make_estimator() -> Any:
        return getattr(skexpert, name)(transformations=Rotations(8), random_state=0, **options)

    option_text = "".join(f", `{option}={value!r}`" for option, value in options.items())
    return Case(
        inputs.make_patches,
        make_estimator_method(f"`{name}`, 8 rotations{option_text}", make_estimator),
        peer,
        ACCURACY,
    )


def run_augmented_cnn(data: CaseData, timer: Any) -> NDArray:
    """Time a small CNN with four augmented views per epoch, and eight views at inference."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = [
        layer
        for n_in, n_out, stride in [(1, 16, 2), (16, 32, 1), (32, 32, 2), (32, 64, 1), (64, 64, 2)]
        for layer in (nn.Conv2d(n_in, n_out, 3, stride, 1), nn.BatchNorm2d(n_out), nn.ReLU())
    ]
    network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 16, 2))
    network.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters())

    def transform_patches(patches: NDArray, k: int) -> Any:
        x = (torch.tensor(patches)[:, None] / 64 - 2).rot90(k, (2, 3))
        return x.flip(3) if k % 8 > 3 else x

    def fit(X: NDArray, y: NDArray) -> None:
        rng = np.random.default_rng(0)
        order = np.concatenate([rng.permutation(len(X)) for _ in range(4 * EPOCH_COUNT)])
        for start in range(0, len(order), 96):
            rows = order[start : start + 96]
            optimizer.param_groups[0]["lr"] = 4e-3 * (1 - start / len(order))
            optimizer.zero_grad()
            scores = network(transform_patches(X[rows], int(rng.integers(8))))
            nn.functional.cross_entropy(scores, torch.tensor(y[rows]).long()).backward()
            optimizer.step()

    @torch.no_grad()
    def predict(X: NDArray) -> NDArray:
        batches = (X[start : start + 256] for start in range(0, len(X), 256))
        scores = [sum(network(transform_patches(x, k)) for k in range(8)) for x in batches]
        return torch.cat(scores).argmax(1).numpy()

    timer("fit", fit, data.X, data.y)
    network.eval()
    return timer("predict", predict, data.X_test)


def make_pooling_network() -> Any:
    """Return a TIPoolingNet of eight rotations."""
    return skexpert.TIPoolingNet(Rotations(8), max_epochs=EPOCH_COUNT, random_state=0)


class PairSVM(BaseEstimator):
    """A linear SVM per attribute, on the differences of five random pairs a sample."""

    def __init__(self, ranks: NDArray) -> None:
        self.ranks = ranks

    def fit(self, X: NDArray, y: NDArray) -> PairSVM:
        pairs = np.random.default_rng(0).integers(len(X), size=(2, 5 * len(X)))
        first, second = pairs[:, y[pairs[0]] != y[pairs[1]]]
        differences = X[first] - X[second]
        svm = LinearSVC(C=0.05 / X.var(axis=0).sum(), fit_intercept=False, dual=True, tol=0.1)
        signs = self.ranks[:, y[first]] > self.ranks[:, y[second]]
        self.coef_ = np.array([svm.fit(differences, sign).coef_[0] for sign in signs])
        return self

    def transform(self, X: NDArray) -> NDArray:
        return X @ self.coef_.T


def make_pair_order_metric(ranks: NDArray) -> Metric:
    """Return the metric of correctly ordered pairs, given the classes' ``ranks``."""

    def compute_fraction(y: NDArray, strengths: NDArray) -> float:
        pairs = zip(ranks[:, y[:400]], strengths[:400].T, strict=True)
        return np.mean([np.mean((s[:, None] > s)[r[:, None] > r]) for r, s in pairs])

    return Metric("Pairs in order", compute_fraction)


class AttributePrediction:
    """Direct attribute prediction: a logistic regression for each binarized attribute."""

    def fit(self, X: NDArray, y: NDArray) -> AttributePrediction:
        self.models_ = [LogisticRegression(alpha=100).fit(X, high[y]) for high in RANKS > 3]
        return self

    def predict(self, X: NDArray) -> NDArray:
        odds = np.column_stack([model.decision_function(X) for model in self.models_])
        return (odds @ (RANKS > 3)).argmax(axis=1)


def exclude_last_class(method: Method) -> Method:
    """Return ``method`` with class 7 removed from its training data."""

    def time_steps(data: CaseData, timer: Any) -> Any:
        return method.run(data._replace(X=data.X[data.y < 7], y=data.y[data.y < 7]), timer)

    return Method(method.name, time_steps)


def make_zero_shot_classifier() -> Any:
    """Return a classifier that knows class 7 only by its neighbors' ranks in each attribute."""
    statements = [
        (7, relation, attribute, int(seen_class))
        for attribute, ranks in enumerate(RANKS)
        for relation, step in (("more", -1), ("less", 1))
        for seen_class in np.flatnonzero(ranks == ranks[7] + step)
    ]
    ranker = skexpert.RelativeAttributeRanker(RANKS[:, :7])
    return skexpert.RelativeZeroShotClassifier(ranker, statements)


def cluster_with_tuner(X: NDArray) -> NDArray:
    """Tune DBSCAN's ``eps`` until 90% of the points are clustered, and return the labels."""
    prior = skexpert.Prior("eps", (0.01, 3), foreground_fraction, 0.9)
    return skexpert.PriorFeedbackTuner(DBSCAN(), [prior]).fit_predict(X)


def cluster_with_brentq(X: NDArray) -> NDArray:
    """Compute the equivalent of `cluster_with_tuner` with SciPy's root finder."""

    def compute_residual(log_eps: float) -> float:
        fraction = np.mean(DBSCAN(np.exp(log_eps)).fit_predict(X) >= 0)
        return 0 if abs(fraction - 0.9) <= 0.018 else fraction - 0.9

    return DBSCAN(np.exp(brentq(compute_residual, *np.log([0.01, 3])))).fit_predict(X)


_SVM = make_flattening_method("`SVC`", SVC())
_FOREST = make_flattening_method(
    "`RandomForestClassifier`", RandomForestClassifier(n_jobs=-1, random_state=0)
)
_BINARY = np.array([[0, 1]])

CASES = [
    make_rotation_case("ConvolutionalDecisionTreeClassifier", _SVM),
    make_rotation_case("TIConvolutionalJungle", _SVM),
    make_rotation_case("ConvolutionalForestClassifier", _FOREST, n_estimators=5),
    make_rotation_case("ConvolutionalForestClassifier", _FOREST, basis="steerable"),
    Case(
        inputs.make_patches,
        make_estimator_method(
            f"`TIPoolingNet`, 8 rotations, {EPOCH_COUNT} epoch", make_pooling_network
        )._replace(imports=(*TORCH_IMPORTS, "skorch")),
        Method("CNN on as many rotated views", run_augmented_cnn, TORCH_IMPORTS),
        ACCURACY,
    ),
    Case(
        inputs.make_table,
        make_estimator_method(
            "`RelativeAttributeRanker`",
            lambda: skexpert.RelativeAttributeRanker(RANKS),
            "transform",
        ),
        make_estimator_method("`LinearSVC` on 5 pairs a row", lambda: PairSVM(RANKS), "transform"),
        make_pair_order_metric(RANKS),
    ),
    Case(
        inputs.make_table,
        exclude_last_class(
            make_estimator_method(
                "`RelativeZeroShotClassifier`, one class unseen", make_zero_shot_classifier
            )
        ),
        exclude_last_class(
            make_estimator_method("`LogisticRegression` per attribute", AttributePrediction)
        ),
        ACCURACY,
    ),
    Case(
        inputs.make_points,
        make_function_method(
            "`PriorFeedbackTuner` of `DBSCAN`, to cluster 0.9", cluster_with_tuner
        ),
        make_function_method("SciPy's `brentq`", cluster_with_brentq),
        Metric("Clustered", lambda _, labels: np.mean(labels >= 0)),
    ),
]

PIPELINES = [
    Case(
        inputs.make_patches,
        make_estimator_method(
            "A square root, then `TIConvolutionalJungle`, 8 rotations",
            lambda: make_pipeline(
                FunctionTransformer(partial(np.sqrt, dtype=np.float32)),
                skexpert.TIConvolutionalJungle(Rotations(8), random_state=0),
            ),
        ),
        _SVM,
        ACCURACY,
    ),
    Case(
        inputs.make_scenes,
        make_estimator_method(
            "`GistFeatures`, then `RelativeAttributeRanker`",
            lambda: make_pipeline(skexpert.GistFeatures(), skexpert.RelativeAttributeRanker()),
            "transform",
        ),
        make_estimator_method(
            "OpenCV's Gabor filters, then `LinearSVC`",
            lambda: make_pipeline(FunctionTransformer(compute_gabor_energies), PairSVM(_BINARY)),
            "transform",
        ),
        make_pair_order_metric(_BINARY),
    ),
]
