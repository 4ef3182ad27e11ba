"""ConvolutionalSegmenter(features=...), on synthetic data."""

import copy

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from sklearn import config_context
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler
from support.tiny_backbone import TINY_BACKBONE, record_backbone_calls

import skexpert
from skexpert import (
    ConvolutionalSegmenter,
    Image,
    PixelClassifier,
    PixelFeatures,
    PretrainedFeatures,
)
from skexpert._core.lazy.operations import map_overlap
from skexpert._core.lazy.upsampling import UpsampledArray, interpolate_point_values, map_affine
from skexpert.segmentation._feature_fusion import _fusion, _head, _sampling
from skexpert.segmentation._labels import compute_class_balance
from skexpert.segmentation._network_base import TrainingSet


def make_noisy_image(seed):
    """Return large regions whose contrast equals the noise, and their labels."""
    rng = np.random.default_rng(seed)
    labels = ndimage.gaussian_filter(rng.normal(size=(96, 96)), 16, mode="wrap")
    labels = (labels > np.median(labels)).astype(int)
    return rng.normal(labels, 1).astype(np.float32), labels


def make_strokes(labels):
    is_interior = ndimage.morphological_gradient(labels, 19) == 0
    return np.where(is_interior & (np.indices(labels.shape)[0] % 40 // 2 == 10), labels, -1)


IMAGES, LABELS = zip(*map(make_noisy_image, range(4)), strict=True)
STROKES = [make_strokes(labels) for labels in LABELS[:3]]


@pytest.fixture(scope="module")
def fused_model():
    features = [PixelFeatures("gaussian", [2, 4]), PretrainedFeatures(TINY_BACKBONE)]
    model = ConvolutionalSegmenter(features=features, patch_size=13, effort=0.03, random_state=0)
    return model.fit(IMAGES[:3], STROKES)


def compute_pixelwise_accuracies(features, labels, weights=None):
    """Return the test accuracy of a segmenter without context, alone and with a feature head."""
    *images, test_image = [Image(image, normalized=True) for image in IMAGES]
    segmenter = PixelClassifier(LinearDiscriminantAnalysis(), random_state=0).fit(images, labels)
    balance = compute_class_balance(labels, -1, "auto")
    training_set = TrainingSet(images, labels, weights, -1, balance)
    transformers = _fusion.fit_transformers(features, training_set, 0)
    head = _fusion.fit_fusion(transformers, segmenter, training_set, 0)
    probabilities = np.asarray(segmenter.predict_proba([test_image])[0])
    fused = np.asarray(_fusion.apply_fusion(transformers, head, test_image, probabilities))
    return [np.mean(values.argmax(axis=-1) == LABELS[3]) for values in (probabilities, fused)]


@pytest.mark.parametrize("labels", [STROKES, LABELS[:3]], ids=["strokes", "masks"])
def test_head_adds_context_that_the_segmenter_lacks(labels):
    alone, fused = compute_pixelwise_accuracies(PixelFeatures("gaussian", [2, 4]), labels)
    assert alone < 0.72
    assert fused > alone + 0.1


def test_head_ignores_wrong_labels_of_low_weight():
    labels = [*LABELS[:2], 1 - LABELS[2]]
    weights = [np.full(LABELS[0].shape, weight) for weight in (1, 1, 1e-3)]
    features = PixelFeatures("gaussian", [2, 4])
    _, unweighted = compute_pixelwise_accuracies(features, labels)
    _, weighted = compute_pixelwise_accuracies(features, labels, weights)
    assert weighted > unweighted + 0.05


def test_segmenter_applies_its_head(fused_model):
    network_only = copy.copy(fused_model)
    network_only.feature_head_ = None
    fused, alone = (
        model.predict_proba([IMAGES[3]])[0][..., 1] for model in (fused_model, network_only)
    )
    assert np.abs(fused - LABELS[3]).mean() < 0.9 * np.abs(alone - LABELS[3]).mean()
    assert fused_model.score(IMAGES[:3], STROKES) > 0.97


def test_fused_probabilities_do_not_depend_on_blocks_or_saving(fused_model, tmp_path):
    (expected,) = fused_model.predict_proba([IMAGES[3]])
    skexpert.save(fused_model, tmp_path / "model.skx")
    model = skexpert.load(tmp_path / "model.skx")
    assert model.feature_head_ is not None
    with config_context(working_memory=1):
        (actual,) = model.predict_proba([da.from_array(IMAGES[3], 50)])
    assert_allclose(actual, expected, atol=1e-5)


def test_refit_does_not_run_the_backbone_again(fused_model, monkeypatch):
    fused_model.predict(IMAGES[:3])
    backbone_calls = record_backbone_calls(monkeypatch)
    strokes = [STROKES[0].copy(), *STROKES[1:]]
    strokes[0][5:7, 5:30] = LABELS[0][5:7, 5:30]
    model = copy.deepcopy(fused_model).set_params(warm_start=True)
    model.fit(IMAGES[:3], strokes, sample_weight=[1, 2, 1]).predict(IMAGES[:3])
    assert backbone_calls == []


def test_ridge_equals_that_of_scikit_learn():
    rng = np.random.default_rng(0)
    rows = rng.normal([5, 5, 5, 0], [1, 10, 0.1, 0], (200, 4)).astype(np.float32)
    targets = np.float32(rows @ rng.normal(size=(4, 2)) + rng.normal(size=(200, 2)))
    weights = rng.dirichlet(np.ones(200))
    folds = np.arange(200) // 50
    ridge = _head._CrossValidatedRidge(rows, weights, folds)
    scaled = StandardScaler().fit_transform(rows.astype(float), sample_weight=weights)
    reference = Ridge(4 * _head._PENALTY_PER_FEATURE)
    coefficients, intercepts = ridge.solve_coefficients(targets)
    expected = reference.fit(scaled, targets, weights).predict(scaled)
    assert_allclose(rows @ coefficients + intercepts, expected, atol=1e-3)
    reference.fit(scaled[50:], targets[50:], weights[50:])
    assert_allclose(ridge.predict_held_out(targets)[:50], reference.predict(scaled[:50]), atol=1e-3)


@pytest.mark.parametrize("labeled_count", [200, 2000])
def test_uninformative_features_do_not_suppress_a_rare_class(labeled_count):
    rng = np.random.default_rng(0)
    classes = (rng.random(2000) < 0.05).astype(int)
    features = rng.normal(size=(2, 2000, 300)).astype(np.float32)
    scores = np.eye(2)[classes] + rng.normal(0, 0.15, (2000, 2))
    targets = np.where(rng.permutation(2000) < labeled_count, classes, -1)
    rows = _head.TrainingRows(features[0], scores, targets, np.ones(2000), np.arange(2000) // 400)
    if head := _head.fit_feature_head(rows):
        scores += np.minimum(features[1] @ head.coefficients + head.intercepts, 0)
    assert np.mean(scores[classes == 1].argmax(axis=1)) > 0.95


def test_pixels_are_sampled_from_a_bounded_area_with_every_class(monkeypatch):
    monkeypatch.setattr(_sampling, "_MAX_TILE_AREA", 2 * 64 * 64)
    labels = np.full((30, 64, 64), -1)
    labels[::3, 10:13, 5:60] = 4
    labels[21, 40:43, 5:60] = 9
    balance = compute_class_balance([labels], -1, "auto")._replace(is_scribbled=True)
    pixels = _sampling.sample_training_pixels([labels], None, balance, np.random.default_rng(0))
    sections = np.unique(pixels.flat_indices // (64 * 64))
    assert len(sections) in (2, 3)
    assert_array_equal(sections % 3, 0)
    is_labeled = pixels.targets >= 0
    targets = pixels.targets[is_labeled]
    assert_array_equal(balance.classes[targets], labels.flat[pixels.flat_indices[is_labeled]])
    assert_allclose(np.bincount(targets, pixels.weights[is_labeled]), [1, 1])


def test_operations_on_the_grid_equal_those_on_upsampled_pixels():
    rng = np.random.default_rng(0)
    grid = map_overlap(np.asarray, rng.random((2, 5, 4, 3), np.float32), 3, (0, 0, 0))
    array = UpsampledArray(grid, (1, 7, 7), (2, 30, 28))
    pixels = np.asarray(array)
    points = np.indices(pixels.shape[:-1]).reshape(3, -1)
    assert_allclose(interpolate_point_values(array, points), pixels.reshape(-1, 3), atol=1e-6)
    matrix = rng.random((3, 2), np.float32)
    assert_allclose(map_affine(lambda block: block @ matrix, array, 2), pixels @ matrix, atol=1e-6)
