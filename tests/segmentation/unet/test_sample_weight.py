"""Weights of images and of pixels."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from support.synthetic_masks import make_blob_dataset

from skexpert import ConvolutionalSegmenter, Image
from skexpert._core import label_scan

X, MASKS = make_blob_dataset(3, (48, 48), foreground_fraction=0.5, noise=0.4)
MODEL = ConvolutionalSegmenter(patch_size=31, effort=0.05, random_state=0)
QUICK_MODEL = clone(MODEL).set_params(effort=0.005)


@pytest.mark.parametrize("weights", [(1, 0.05), (0.05, 1)])
def test_image_of_more_weight_wins_contradiction(weights):
    model = clone(MODEL).fit(X[:2], [MASKS[0], 1 - MASKS[1]], sample_weight=weights)
    assert model.score(X[2:], MASKS[2:] if weights[0] == 1 else 1 - MASKS[2:]) > 0.85


@pytest.mark.parametrize("is_sparse", [False, True])
def test_pixels_of_more_weight_win_contradiction(is_sparse, monkeypatch):
    is_correct = np.random.default_rng(0).random(MASKS[0].shape) < 0.3
    labels = np.where(is_correct, MASKS[0], 1 - MASKS[0])
    weights = np.where(is_correct, 50.0, 1.0)
    if is_sparse:
        monkeypatch.setattr(label_scan, "_MAX_LOADED", 0)
        labels, weights = map(da.from_array, (labels, weights))
    model = clone(MODEL).set_params(unlabeled=None).fit(X[:1], [labels], [weights])
    assert model.score(X[1:], MASKS[1:]) > 0.85


@pytest.mark.parametrize("unlabeled", [-1, None])
def test_zero_weight_equals_no_label(unlabeled):
    weights = np.ones(MASKS[:2].shape)
    weights[0, :20] = weights[1] = 0
    expected_model = clone(QUICK_MODEL).fit(X[:2], np.where(weights, MASKS[:2].astype(int), -1))
    labels = np.where(weights, MASKS[:2], 9)
    model = clone(QUICK_MODEL).set_params(unlabeled=unlabeled).fit(X[:2], labels, weights)
    assert_array_equal(model.predict_proba(X[2:]), expected_model.predict_proba(X[2:]))
    assert model.predict(X[2:]).dtype == labels.dtype


def test_equal_weights_change_nothing():
    expected = clone(QUICK_MODEL).fit(X[:2], MASKS[:2]).predict_proba(X[2:])
    model = clone(QUICK_MODEL).fit(X[:2], MASKS[:2], [1e30, np.full((48, 48), 1e30)])
    assert_allclose(model.predict_proba(X[2:]), expected, atol=1e-6)
    assert expected.std() > 0


def test_weights_set_class_prior():
    images = [Image(X[0], (1, 1)), Image(X[1], (2, 2))]
    model = clone(QUICK_MODEL).fit(images, MASKS[:2], 1 + 2.0 * MASKS[:2])
    assert_allclose(model.segmenter_.class_prior_, [0.25, 0.75], atol=1e-3)


@pytest.mark.parametrize(
    ("sample_weight", "message"),
    [
        (1.0, "one number or array per sample"),
        ([1], "X holds 2 sample.*sample_weight holds 1"),
        ([1, np.ones((48, 47))], r"sample_weight\[1\] must be .* shape \(48, 48\)"),
        ([1, "high"], r"sample_weight\[1\] must be a number"),
        ([1, -1], r"sample_weight\[1\] must be finite and not negative"),
        ([np.full((48, 48), np.nan), 1], r"sample_weight\[0\] must be finite"),
        ([0, 0], "zero everywhere"),
    ],
)
def test_invalid_weights_are_rejected(sample_weight, message):
    with pytest.raises(ValueError, match=message):
        clone(QUICK_MODEL).fit(X[:2], MASKS[:2], sample_weight)


def test_cascade_follows_image_of_more_weight():
    model = ConvolutionalSegmenter(n_stages=1, patch_size=13, effort=0.2, random_state=0)
    model.fit(X[:2], [MASKS[0], 1 - MASKS[1]], [0.05, 1])
    assert model.score(X[2:], 1 - MASKS[2:]) > 0.85


def test_weights_are_reoriented_like_labels():
    is_kept = np.indices((48, 48))[0] < 24
    labels = np.where(is_kept, MASKS[0], 5 + MASKS[0])
    flipped_affine = np.array([[-1, 0, 47], [0, 1, 0], [0, 0, 1]])
    y, weights = ([Image(array[::-1], affine=flipped_affine)] for array in (labels, 1.0 * is_kept))
    model = clone(QUICK_MODEL).fit([Image(X[0], affine=np.eye(3))], y, weights)
    assert model.classes_.tolist() == [0, 1]
