"""What the U-Net infers from strokes: outlines, and the exterior of encircling strokes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from sklearn import config_context
from support.synthetic_masks import make_blob_image, make_scribbles

from skexpert import EquivariantUNet
from skexpert.segmentation._enclosures import find_enclosures
from skexpert.segmentation._unet._training_data import TrainingData
from skexpert.segmentation._unet._training_task import add_pseudo_labels, build_scribble_task

SHAPE = (96, 96)


def compute_distances(center):
    return np.hypot(*(np.indices(SHAPE) - np.reshape(center, (2, 1, 1))))


def make_encircled_scene(seed, decoy_level):
    """Return an image of a disk and two decoys, strokes in and around the disk, and the masks."""
    rng = np.random.default_rng(seed)
    centers = rng.permutation([(24, 24), (24, 72), (72, 24), (72, 72)]) + rng.integers(
        -3, 4, (4, 2)
    )
    distances = compute_distances(centers[0])
    is_disk = distances < 9
    is_decoy = (compute_distances(centers[1]) < 9) | (compute_distances(centers[2]) < 9)
    image = is_disk + decoy_level * is_decoy + 0.1 * rng.normal(size=SHAPE)
    labels = np.full(SHAPE, -1)
    labels[abs(distances - 5) < 0.6] = 1
    labels[abs(distances - 15) < 0.6] = 0
    return image, labels, is_disk, is_decoy


@pytest.mark.parametrize(("decoy_level", "expected_fraction"), [(2, 0), (1, 1)])
def test_exterior_objects_are_background_only_if_they_differ(decoy_level, expected_fraction):
    scenes = [make_encircled_scene(seed, decoy_level) for seed in range(9)]
    X, y, is_disk, is_decoy = map(np.array, zip(*scenes, strict=True))
    model = EquivariantUNet(effort=0.5, normalize=None, random_state=0).fit(X[:6], y[:6])
    predicted = model.predict(X[6:])
    assert predicted[is_disk[6:]].mean() > 0.85
    assert predicted[is_decoy[6:]].mean() == pytest.approx(expected_fraction, abs=0.15)


def test_exterior_lies_outside_encircling_strokes():
    volume = np.array([make_encircled_scene(seed, 0)[1] for seed in range(6)])
    enclosures = find_enclosures([volume], np.arange(2), -1, np.random.default_rng(0))
    labels, training_labels, held_out_labels = (np.asarray(part[0]) for part in enclosures[1:])
    is_added = labels != volume
    is_interior = np.array([ndimage.binary_fill_holes(section == 0) for section in volume])
    assert enclosures.value == 0
    assert is_added.any(axis=(1, 2)).all()
    assert (labels[is_added] == 0).all()
    assert not (is_added & is_interior).any()
    assert (training_labels[:5] == labels[:5]).all()
    assert (training_labels[5] == -1).all()
    assert np.count_nonzero(held_out_labels >= 0) == np.count_nonzero(volume[5] == 1)


@pytest.mark.parametrize("kind", ["few", "open", "rows"])
def test_other_strokes_are_no_enclosures(kind):
    labels = [make_encircled_scene(seed, 0)[1] for seed in range(4 if kind == "few" else 6)]
    if kind == "open":  # Four dots surround the disk, but do not encircle it.
        for label in labels:
            label[label == 0] = -1
            label[::95, ::95] = 0
    elif kind == "rows":
        masks = [make_blob_image(SHAPE, seed=seed)[1] for seed in range(6)]
        labels = [make_scribbles(mask).astype(int) - 1 for mask in masks]
    assert find_enclosures(labels, np.arange(2), -1, np.random.default_rng(0)) is None


def test_strokes_far_from_edges_give_true_outlines():
    rng = np.random.default_rng(0)
    masks = np.array([make_blob_image((128, 128), size=7, seed=seed)[1] for seed in range(3)])
    X = ndimage.gaussian_filter(masks.astype(float), (0, 1, 1)) + 0.1 * rng.normal(size=masks.shape)
    is_far = ndimage.morphological_gradient(masks[0], 9) == 0
    labels = np.where(is_far, make_scribbles(masks[0]), 0)
    model = EquivariantUNet(effort=0.3, unlabeled=0, random_state=0).fit(X[:1], [labels])
    assert np.mean((model.predict(X[:1])[0] == labels)[labels > 0]) > 0.97
    predicted = model.predict(X[1:]) - 1
    assert predicted.sum() == pytest.approx(masks[1:].sum(), rel=0.1)
    # The network works at half resolution, which must not show as 2 x 2 blocks.
    edge_columns = np.nonzero(predicted[..., 1:] != predicted[..., :-1])[-1]
    assert np.mean(edge_columns % 2) == pytest.approx(0.5, abs=0.1)


def test_probabilities_are_independent_of_tiles():
    image, mask = make_blob_image((151, 131), size=5)
    model = EquivariantUNet(effort=0.01, unlabeled=0, random_state=0)
    expected = model.fit([image], [make_scribbles(mask)]).predict_proba([image])[0]
    with config_context(working_memory=0.4):
        assert_array_equal(model.predict_proba([image])[0], expected)
    assert_allclose(expected.sum(axis=-1), 1, atol=1e-5)
    assert expected[..., 0].std() > 0


def make_stroke_data():
    """Return two blocks, of which the second has six times as many scribbled pixels."""
    labels = np.full((2, 60, 60), -1, np.int16)
    labels[0, :5], labels[0, -5:] = 0, 1
    labels[1, :30], labels[1, 30:] = 0, 1
    return TrainingData(np.zeros((labels.size, 1), np.float32), labels.ravel(), [(60, 60)] * 2)


def test_heavily_corrected_image_gets_few_more_patches():
    task = build_scribble_task(make_stroke_data(), 2, np.random.default_rng(0))
    shares = np.bincount(task.anchors // 3600, task.anchor_weights)
    assert 1 < shares[1] / shares[0] < 1.2


def test_pseudo_labels_avoid_strokes_that_contradict_them():
    rng = np.random.default_rng(0)
    task = build_scribble_task(make_stroke_data(), 2, rng)
    result = add_pseudo_labels(task, {0: np.zeros((60, 60), int)}, 2, rng)
    labels, weights = (array.reshape(2, 60, 60) for array in result.data[1::2])
    assert_array_equal(labels[0, :, 30], np.repeat([0, -1, 1], [48, 7, 5]))
    assert_array_equal(labels[1], task.data.labels.reshape(2, 60, 60)[1])
    assert weights[0, 5:48].max() < 0.2 * weights[0, :5].min()
    scaled = result.scale_pseudo_labels(0.5, 0.25)
    scaled_weights = scaled.data.weights.reshape(2, 60, 60)
    rows = [0, 20, 59]
    assert_allclose(scaled_weights[0, rows, 30] / weights[0, rows, 30], [1, 0.5, 1])
    is_stroke = task.data.labels[result.anchors] >= 0
    assert result.anchor_weights[is_stroke].sum() == pytest.approx(0.5)
    assert_allclose(scaled.anchor_weights / result.anchor_weights, np.where(is_stroke, 1, 0.25))
