"""Estimators that label pixels, alone and at the end of a Pipeline."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
from graph_cut import compute_reference_cut
from numpy.typing import NDArray
from peers import fit_unet
from skimage.feature import multiscale_basic_features
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.pipeline import make_pipeline
from tissues import ForestPeer

import skexpert
from skexpert import PixelClassifier, PixelFeatures, metrics
from skexpert.transformations import Rotations

from . import inputs
from .case import Case, CaseData, Method, Metric, make_estimator_method
from .organ_peers import AffineAtlas
from .transformers import GaussianMixtures, align_neighbors

F1 = Metric(
    "F1",
    lambda y, predicted: metrics.f1_score(
        list(y), [np.asarray(image_values) for image_values in predicted]
    ),
)
TRAINING_PIXEL_COUNT = 30_000
TREE_COUNT = 10
#: The U-Net peer trains for this CPU time, whatever its number of threads.
UNET_SECONDS = 20
#: torch imports the second when the first optimizer is created.
TORCH_IMPORTS = ("torch", "torch._dynamo")
BOOSTING = HistGradientBoostingClassifier(max_iter=20, learning_rate=0.3, random_state=0)
SCALES = (1, 2, 4, 8)


def compute_filter_bank(image: NDArray) -> NDArray:
    """Return scikit-image's equivalent of `PixelFeatures`, for an image with channels or not."""
    channel_axis = -1 if image.ndim == 3 else None
    return multiscale_basic_features(image, sigma_min=1, sigma_max=8, channel_axis=channel_axis)


class BoostedTreesPeer:
    """Boosted trees on the features of randomly sampled pixels, using only scikit-learn."""

    classifier: Any = BOOSTING

    def __init__(self, features: Callable[[Any], NDArray] = compute_filter_bank) -> None:
        self.features = features

    def fit(self, X: Any, y: Any) -> BoostedTreesPeer:
        rng = np.random.default_rng(0)
        rows = []
        targets = []
        for image, labels in zip(X, y, strict=True):
            indices = rng.permutation(labels.size)[: TRAINING_PIXEL_COUNT // len(X)]
            rows.append(self.features(image).reshape(labels.size, -1)[indices])
            targets.append(labels.ravel()[indices])
        self.trees_ = clone(self.classifier).fit(np.concatenate(rows), np.concatenate(targets))
        return self

    def predict_proba(self, X: Any) -> list[NDArray]:
        return [
            self.trees_.predict_proba(image_values.reshape(-1, image_values.shape[-1])).reshape(
                *image_values.shape[:-1], -1
            )
            for image_values in map(self.features, X)
        ]

    def predict(self, X: Any) -> list[NDArray]:
        return [probabilities.argmax(axis=-1) for probabilities in self.predict_proba(X)]


class AutoContextPeer:
    """Auto-context in two stages; the second stage learns from out-of-fold probabilities."""

    def fit(self, X: NDArray, y: NDArray) -> AutoContextPeer:
        half = len(X) // 2
        maps = BoostedTreesPeer().fit(X[half:], y[half:]).predict_proba(X[:half])
        maps += BoostedTreesPeer().fit(X[:half], y[:half]).predict_proba(X[half:])
        self.first_ = BoostedTreesPeer().fit(X, y)
        self.second_ = BoostedTreesPeer().fit(self._stack_channels(X, maps), y)
        return self

    def predict(self, X: NDArray) -> list[NDArray]:
        return self.second_.predict(self._stack_channels(X, self.first_.predict_proba(X)))

    @staticmethod
    def _stack_channels(X: NDArray, maps: list[NDArray]) -> NDArray:
        return np.stack([X / 255, np.array(maps)[..., 1]], axis=-1, dtype=np.float32)


class GraphCutPeer(BoostedTreesPeer):
    def predict(self, X: NDArray) -> list[NDArray]:
        cut = partial(compute_reference_cut, smoothness=1, spacing=None)
        return list(map(cut, self.predict_proba(X), X, strict=True))


def use_cpu_clock() -> AbstractContextManager:
    """Make `fit_unet` count CPU time, so that other processes do not shorten its training."""
    return mock.patch("peers.time", wraps=time, perf_counter=time.process_time)


def run_unet(data: CaseData, timer: Any) -> list[NDArray]:
    """Time the U-Net peer's training and inference, and return its labels."""
    with use_cpu_clock():
        predict = timer("fit", fit_unet, data.X, data.y, seconds=UNET_SECONDS)
    return [
        probabilities.argmax(axis=-1) for probabilities in timer("predict", predict, data.X_test)
    ]


class TissuePeer(ForestPeer):
    def __init__(self) -> None:
        super().__init__(random_state=0)
        self.forest.set_params(n_estimators=TREE_COUNT)


class MixtureForestPeer(BoostedTreesPeer):
    """A random forest on the mixtures' posteriors. `BOOSTING` is unstable on the rare tissues."""

    classifier = RandomForestClassifier(20, min_samples_leaf=5, n_jobs=-1, random_state=0)

    def fit(self, X: Any, y: Any) -> BoostedTreesPeer:
        mixtures = GaussianMixtures().fit(X, y)
        self.features = lambda scan: mixtures.transform([scan])[0]
        return super().fit(X, y)


def make_pixel_classifier(features: Any = None) -> PixelClassifier:
    """Return a PixelClassifier of boosted trees on ``features``."""
    return PixelClassifier(BOOSTING, features, max_samples=TRAINING_PIXEL_COUNT, random_state=0)


def make_filter_classifier() -> PixelClassifier:
    """Return a PixelClassifier of boosted trees on the default filter bank."""
    return make_pixel_classifier(PixelFeatures(scales=SCALES))


def make_jungle_classifier() -> PixelClassifier:
    """Return a PixelClassifier of six jointly refined jungles on patches."""
    forest = skexpert.ConvolutionalForestClassifier(
        6, transformations=Rotations(8), max_depth=2, refine=10
    )
    return PixelClassifier(forest, max_samples=TRAINING_PIXEL_COUNT, random_state=0)


def compute_neighbor_filter_bank(stack: Any) -> NDArray:
    """Return the filter bank of each section and its two aligned neighbors."""
    return np.array(
        [compute_filter_bank(section) for section in align_neighbors(np.asarray(stack))]
    )


ORGAN_ATLAS = make_estimator_method("`match_template`, affine atlas", AffineAtlas)
UNET = Method("U-Net", run_unet, TORCH_IMPORTS)
TISSUE_FOREST = make_estimator_method("Filters, random forest", TissuePeer)
_BOOSTED = make_estimator_method("Filters, boosted trees", BoostedTreesPeer)
_NEIGHBORS = make_estimator_method(
    "DIS flow, filters, boosted trees", lambda: BoostedTreesPeer(compute_neighbor_filter_bank)
)

CASES = [
    Case(
        inputs.make_sections,
        make_estimator_method(
            "`ConvolutionalSegmenter`", lambda: skexpert.ConvolutionalSegmenter(random_state=0)
        ),
        UNET,
        F1,
    ),
    Case(
        inputs.make_sections,
        make_estimator_method(
            "`ConvolutionalSegmenter`, `n_stages=2`",
            lambda: skexpert.ConvolutionalSegmenter(n_stages=2, random_state=0),
        ),
        UNET,
        F1,
    ),
    Case(
        inputs.make_organs,
        make_estimator_method(
            "`EquivariantUNet`, `effort=0.25`",
            lambda: skexpert.EquivariantUNet(effort=0.25, random_state=0),
        ),
        ORGAN_ATLAS,
        F1,
    ),
    Case(
        inputs.make_sections,
        make_estimator_method(
            "`PixelClassifier` of 20 boosted trees on filters", make_filter_classifier
        ),
        _BOOSTED,
        F1,
    ),
    Case(
        inputs.make_sections,
        make_estimator_method(
            "`AutoContextSegmenter` of that, 2 stages",
            lambda: skexpert.AutoContextSegmenter(make_filter_classifier(), 2, random_state=0),
        ),
        make_estimator_method("The same by hand", AutoContextPeer),
        F1,
    ),
    Case(
        inputs.make_sections,
        make_estimator_method(
            "`GraphCutSegmenter` of that",
            lambda: skexpert.GraphCutSegmenter(make_filter_classifier()),
        ),
        make_estimator_method("The same with PyMaxflow", GraphCutPeer),
        F1,
    ),
    Case(
        inputs.make_sections,
        make_estimator_method(
            "`PixelClassifier` of 6 refined jungles on patches", make_jungle_classifier
        ),
        _BOOSTED,
        F1,
    ),
    Case(
        inputs.make_tumors,
        make_estimator_method(
            f"`TissueForestSegmenter`, {TREE_COUNT} trees",
            lambda: skexpert.TissueForestSegmenter(TREE_COUNT, random_state=0),
        ),
        TISSUE_FOREST,
        F1,
    ),
]

PIPELINES = [
    Case(
        inputs.make_sections,
        make_estimator_method(
            "`PixelFeatures`, then `PixelClassifier`",
            lambda: make_pipeline(PixelFeatures(scales=SCALES), make_pixel_classifier()),
        ),
        _BOOSTED,
        F1,
    ),
    Case(
        inputs.make_stacks,
        make_estimator_method(
            "`NeighborSectionFeatures`, then `PixelClassifier`",
            lambda: make_pipeline(
                skexpert.NeighborSectionFeatures(),
                make_pixel_classifier(PixelFeatures(scales=SCALES, per_section=True)),
            ),
        ),
        _NEIGHBORS,
        F1,
    ),
    Case(
        inputs.make_stacks,
        make_estimator_method(
            "`SuperSlicingTransformer`, then `PixelClassifier`",
            lambda: make_pipeline(
                skexpert.SuperSlicingTransformer(output="channels"),
                make_pixel_classifier(PixelFeatures(scales=SCALES, per_section=True)),
            ),
        ),
        _NEIGHBORS,
        F1,
    ),
    Case(
        inputs.make_tumors,
        make_estimator_method(
            "`GMMPosteriorFeatures`, then `PixelClassifier`",
            lambda: make_pipeline(
                skexpert.GMMPosteriorFeatures(random_state=0), make_pixel_classifier()
            ),
        ),
        make_estimator_method("`GaussianMixture`, random forest", MixtureForestPeer),
        F1,
    ),
]
