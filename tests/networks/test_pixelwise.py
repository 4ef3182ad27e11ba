import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from sklearn import config_context

import skexpert
from skexpert import Image, PixelClassifier, TIPoolingNet
from skexpert import transformations as t
from skexpert.datasets import make_sections
from skexpert.networks import _dense


def make_smooth_image(shape, seed=0):
    return ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 2)


def fit_pixel_classifier(transformations, image, patch_size=13, **params):
    net = TIPoolingNet(transformations, width=0.25, max_epochs=2, **params)
    values = image.data[..., 0] if image.channel_axis else image.data
    model = PixelClassifier(
        net, patch_size=patch_size, max_samples=200, calibrate=False, normalize=None, random_state=0
    )
    return model.fit([image], [(values > np.median(values)).astype(int)])


def predict_probabilities(model, image):
    return np.asarray(model.predict_proba([image])[0])


@pytest.mark.parametrize(
    ("transformations", "image", "params", "tolerance"),
    [
        (
            t.Rotations(4) * t.Reflections(),
            Image(make_smooth_image((12, 15))),
            {"patch_size": 29},
            1e-5,
        ),
        (
            t.Rotations(4),
            Image(make_smooth_image((12, 9, 2)), channel_axis=-1),
            {"pooling": "instance"},
            1e-5,
        ),
        (t.Rotations(8), Image(make_smooth_image((12, 9))), {"pooling": "augment"}, 1e-5),
        (t.Rotations(4), Image(make_smooth_image((4, 9, 8)), (5, 1, 1)), {}, 1e-5),
        (
            t.Reflections([0, 2]),
            Image(make_smooth_image((5, 6, 7)), (1, 1, 1)),
            {"patch_size": 7},
            1e-5,
        ),
        (t.Rotations(8) * t.Scales([0.8]), Image(make_smooth_image((16, 19))), {}, 0.1),
        (t.Rotations(8), Image(make_smooth_image((4, 9, 8)), (5, 1, 1)), {}, 0.1),
    ],
)
def test_dense_inference_matches_patchwise_inference(
    transformations, image, params, tolerance, monkeypatch
):
    model = fit_pixel_classifier(transformations, image, **params)
    dense_probabilities = predict_probabilities(model, image)
    monkeypatch.setattr(_dense, "supports_dense_inference", lambda network: False)
    assert dense_probabilities[..., 0].std() > 0.05
    errors = np.abs(dense_probabilities - predict_probabilities(model, image))
    assert errors.max() < tolerance
    assert errors.mean() < tolerance / 5


def test_dense_inference_is_tile_independent_and_rot90_equivariant(monkeypatch):
    image = make_smooth_image((30, 37))
    model = fit_pixel_classifier(t.Rotations(12), Image(image), patch_size=7)
    expected = predict_probabilities(model, image)
    assert_allclose(predict_probabilities(model, np.rot90(image)), np.rot90(expected), atol=1e-5)
    monkeypatch.setitem(_dense._CELL_LENGTHS, 2, 12)
    with config_context(working_memory=0.4):
        assert_allclose(predict_probabilities(model, image), expected, atol=1e-5)


def test_nonlinear_transformations_use_patchwise_inference():
    image = np.exp(make_smooth_image((10, 11)))
    model = fit_pixel_classifier(t.Illumination([2]) * t.Shifts(1), Image(image), patch_size=5)
    assert_allclose(
        predict_probabilities(model, 3 * image), predict_probabilities(model, image), atol=1e-4
    )


def test_pixel_classifier_learns_membranes_and_reloads(tmp_path):
    X, y = make_sections(3, (64, 64), random_state=0)
    net = TIPoolingNet(t.Rotations(4), width=0.25, max_epochs=1)
    model = PixelClassifier(net, patch_size=11, max_samples=2000, calibrate=False, random_state=0)
    assert model.fit(X[:2], y[:2]).score(X[2:], y[2:]) > 0.75
    skexpert.save(model, tmp_path / "model.skx")
    assert_array_equal(skexpert.load(tmp_path / "model.skx").predict(X), model.predict(X))


@pytest.mark.parametrize(
    ("params", "message"), [({"patch_size": 8}, "must be odd"), ({"crop": 5}, "set its patch_size")]
)
def test_invalid_patch_parameters_raise_descriptive_error(params, message):
    with pytest.raises(ValueError, match=message):
        fit_pixel_classifier(None, Image(make_smooth_image((9, 9))), **params)
