"""Saved-model fixtures that need more realistic data than the common checks provide.

Each function fits a tiny model on synthetic data through the public API, and returns it with an
input array whose outputs vary.
"""

from functools import partial

import numpy as np
from sklearn.datasets import load_digits

from skexpert import (
    ConstellationClassifier,
    ConvolutionalForestClassifier,
    ConvolutionalSegmenter,
    EquivariantUNet,
    GistFeatures,
    MarginalSpaceDetector,
    PixelFeatures,
    PlaqueDetector,
    ShapeModelSegmenter,
    TIConvolutionalJungle,
)
from skexpert.datasets import make_objects, make_organs, make_plaques, make_sections

PLAQUE_SPACING_UM = (12, 10, 10)
ORGAN_SPACING_MM = 3.0
SCRIBBLE_ROW_STEP = 8


def fit_plaque_detector(**params):
    """Fit a PlaqueDetector on a volume with about twenty plaques."""
    volume, _, _ = make_plaques(
        (16, 64, 64), spacing=PLAQUE_SPACING_UM, empty_space=False, density=300, random_state=0
    )
    X = np.asarray(volume.data)[np.newaxis]
    return PlaqueDetector(spacing=PLAQUE_SPACING_UM, **params).fit(X), X


def fit_organ_model(estimator_class, **params):
    """Fit on enough images to learn the presence check; the last input image has no organ."""
    images, labels, _ = make_organs(16, (48, 48), spacing=ORGAN_SPACING_MM, random_state=0)
    X = np.stack([image.data for image in images])
    model = estimator_class(effort=0.05, spacing=(ORGAN_SPACING_MM,) * 2, random_state=0, **params)
    model.fit(X[3:], labels[3:])
    noise = np.random.default_rng(0).normal(X.mean(), X.std(), X[:1].shape)
    return model, np.concatenate([X[:3], noise.clip(X.min(), X.max()).astype(X.dtype)])


def fit_on_scribbles(estimator_class, **params):
    """Fit a segmenter on sections in which only every eighth row is labeled."""
    images, masks = make_sections(3, (48, 48), cell_size=16, random_state=0)
    scribbles = np.full(masks.shape, -1)
    scribbles[:, 4::SCRIBBLE_ROW_STEP, 4:-4] = masks[:, 4::SCRIBBLE_ROW_STEP, 4:-4]
    model = estimator_class(effort=0.2, random_state=0, **params)
    return model.fit(images[:2], scribbles[:2]), images[2:, :32, :36]


def fit_on_digits(estimator_class, **params):
    """Fit a classifier on 90 images of three digits."""
    X, y = load_digits(n_class=3, return_X_y=True)
    X = X.reshape(-1, 8, 8)
    return estimator_class(random_state=0, **params).fit(X[:90], y[:90]), X[90:110]


def fit_on_volume(estimator_class, spacing, **params):
    """Fit a segmenter on one densely labeled volume with the voxel size ``spacing``."""
    volume, masks = make_sections(12, (32, 48), cell_size=16, drift=0.5, random_state=0)
    model = estimator_class(effort=0.1, spacing=spacing, random_state=0, **params)
    model.fit([volume[..., :32]], [masks[..., :32]])
    return model, volume[np.newaxis, :8, :16, 32:]


def fit_constellation_classifier():
    """Fit on images with and without an object; the input has four of each."""
    X, y = make_objects(40, random_state=0)
    test_indices = np.concatenate([np.flatnonzero(y == label)[:4] for label in np.unique(y)])
    model = ConstellationClassifier(4, n_init=2, max_iter=10, random_state=0)
    return model.fit(X, y), X[test_indices]


def fit_gist_features():
    """Fit GistFeatures, which returns one row per image, with four input images."""
    images, _ = make_sections(4, (32, 32), cell_size=16, random_state=0)
    return GistFeatures(size=32, n_scales=3, n_orientations=4, grid=2).fit(images), images


#: The function that fits each fixture, by class name and case name.
CASES = {
    "ConstellationClassifier": {"objects": fit_constellation_classifier},
    "ConvolutionalForestClassifier": {
        "digits": partial(fit_on_digits, ConvolutionalForestClassifier, n_estimators=3),
    },
    "ConvolutionalSegmenter": {
        "features": partial(
            fit_on_scribbles, ConvolutionalSegmenter, features=PixelFeatures("gaussian", 2)
        ),
        "scribbles": partial(fit_on_scribbles, ConvolutionalSegmenter),
        "volume": partial(fit_on_volume, ConvolutionalSegmenter, (1, 1, 1)),
        "stack": partial(fit_on_volume, ConvolutionalSegmenter, (10, 1, 1)),
    },
    "EquivariantUNet": {
        "scribbles": partial(fit_on_scribbles, EquivariantUNet, n_levels=2, width=8),
        "volume": partial(fit_on_volume, EquivariantUNet, (1, 1, 1), n_levels=2, width=8),
    },
    "GistFeatures": {"sections": fit_gist_features},
    "MarginalSpaceDetector": {"presence": partial(fit_organ_model, MarginalSpaceDetector)},
    "PlaqueDetector": {
        "fixed": partial(fit_plaque_detector, threshold=0.6),
        "tuned": fit_plaque_detector,
        "mixture": partial(fit_plaque_detector, threshold=0.6, background="mixture", split=False),
    },
    "ShapeModelSegmenter": {"presence": partial(fit_organ_model, ShapeModelSegmenter)},
    "TIConvolutionalJungle": {
        "soft": partial(fit_on_digits, TIConvolutionalJungle, refine=5, routing="soft"),
    },
}
