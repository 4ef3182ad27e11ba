"""Predicted labels are invariant to bit depth, pixel spacing, padding and hot pixels."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

from skexpert import (
    ConvolutionalSegmenter,
    GraphCutSegmenter,
    Image,
    PixelClassifier,
    PixelFeatures,
)
from skexpert.datasets import make_sections

LINEAR_CLASSIFIER = PixelClassifier(LinearDiscriminantAnalysis(), random_state=0)
FILTER_BANK = PixelFeatures(["gaussian", "hessian"], (1, 2, 4))
MODELS = {
    "convolutional": ConvolutionalSegmenter(n_stages=2, patch_size=29, effort=0.3, random_state=0),
    "features": clone(LINEAR_CLASSIFIER).set_params(features=FILTER_BANK),
    "pipeline": make_pipeline(FILTER_BANK, LINEAR_CLASSIFIER),
    "graph_cut": GraphCutSegmenter(
        clone(LINEAR_CLASSIFIER).set_params(features=FILTER_BANK), smoothness=0.2
    ),
}
SECTIONS, LABELS = make_sections(4, (96, 96), random_state=0)
assert SECTIONS.dtype == np.uint8


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    return clone(MODELS[request.param]).fit([Image(x, 4, "nm") for x in SECTIONS[:3]], LABELS[:3])


def predict_labels(model, image):
    return np.asarray(model.predict([image])[0])


def upsample_3x(array):
    return array.repeat(3, axis=0).repeat(3, axis=1)


@pytest.mark.parametrize(
    "convert",
    [lambda x: x * np.uint16(257), lambda x: x * np.int16(16) - 900, lambda x: x / np.float32(255)],
    ids=["16-bit", "12-bit signed", "0-1"],
)
def test_prediction_is_invariant_to_bit_depth(model, convert):
    assert_array_equal(
        predict_labels(model, convert(SECTIONS[3])), predict_labels(model, SECTIONS[3])
    )


def test_hot_pixel_affects_only_receptive_field(model):
    image = SECTIONS[3].astype(np.uint16)
    image[0, 0] = 65535
    assert (
        np.mean(predict_labels(model, image)[32:] != predict_labels(model, SECTIONS[3])[32:])
        < 0.001
    )


def test_black_border_affects_only_receptive_field(model):
    padded_labels = predict_labels(model, np.pad(SECTIONS[3], 100))[100:-100, 100:-100]
    assert np.mean((padded_labels != predict_labels(model, SECTIONS[3]))[24:-24, 24:-24]) < 0.005


def test_prediction_resamples_other_spacing_in_memory_and_lazily(model):
    image = Image(upsample_3x(SECTIONS[3]), 0.004 / 3, "um", affine=np.diag([0.004 / 3] * 2 + [1]))
    (result,) = model.predict([image])
    assert (result.shape, result.spacing, result.unit) == (image.shape, image.spacing, "um")
    assert_array_equal(result.affine, image.affine)
    expected = predict_labels(model, SECTIONS[3])
    differences = [
        np.mean(r[1::3, 1::3] != expected) for r in (result, predict_labels(model, image.data))
    ]
    assert differences[0] < min(0.02, differences[1] / 2)
    lazy = image.replace(data=da.from_array(image.data, 100))
    assert_array_equal(model.predict([lazy])[0].data.compute(), result)
    assert_allclose(np.sum(model.predict_proba([lazy])[0].data.compute(), axis=-1), 1, atol=1e-5)


@pytest.mark.parametrize("name", ["features", "pipeline"])
def test_fit_resamples_mixed_spacings(name):
    X = [Image(SECTIONS[0], 4, "nm"), Image(SECTIONS[1], 4, "nm")]
    fine_image = Image(upsample_3x(SECTIONS[2]), 0.004 / 3, "um")
    fine_labels = upsample_3x(LABELS[2])
    mixed_model = clone(MODELS[name]).fit([*X, fine_image], [*LABELS[:2], fine_labels])
    uniform_model = clone(MODELS[name]).fit([*X, Image(SECTIONS[2], 4, "nm")], LABELS[:3])
    assert (
        np.mean(
            predict_labels(mixed_model, SECTIONS[3]) != predict_labels(uniform_model, SECTIONS[3])
        )
        < 0.01
    )


def test_wrong_unit_error_names_sample():
    X = [Image(x, 4, unit) for x, unit in zip(SECTIONS, ("nm", "um", "nm", "nm"), strict=True)]
    with pytest.raises(ValueError, match=r"^X\[1\]'s spacing is 4 x 4 um"):
        clone(LINEAR_CLASSIFIER).fit(X, LABELS)


def test_label_values_are_preserved_when_fold_lacks_class():
    y = np.where(LABELS, 7, 2).astype(np.uint8)
    y[3, :8] = 200
    scores = cross_val_score(MODELS["features"], SECTIONS, y, cv=2, error_score="raise")
    assert (scores > 0.5).all()
    assert np.unique(
        clone(LINEAR_CLASSIFIER).fit(SECTIONS[:3], y[:3]).predict(SECTIONS)
    ).tolist() == [2, 7]


def test_graph_cut_uses_estimated_anisotropy():
    cascade = ConvolutionalSegmenter(n_stages=1, patch_size=13, effort=0.1, random_state=0)
    model = GraphCutSegmenter(cascade, smoothness=2).fit([SECTIONS], [LABELS])
    thickness = model.estimator_.anisotropy_
    assert thickness > 1
    expected = predict_labels(model, Image(SECTIONS, (thickness, 1, 1)))
    assert_array_equal(predict_labels(model, SECTIONS), expected)
    assert (predict_labels(model, Image(SECTIONS, 1)) != expected).any()


def test_flux_with_three_classes_raises_before_inner_fit(monkeypatch):
    monkeypatch.setattr(PixelClassifier, "fit", lambda *_: pytest.fail("fitted"))
    with pytest.raises(ValueError, match="two classes, but there are 3"):
        GraphCutSegmenter(LINEAR_CLASSIFIER, flux=1).fit(
            SECTIONS, LABELS + (SECTIONS > 200) * 2 * (1 - LABELS)
        )


def test_decision_weights_preserve_boundaries_after_upsampling():
    image = np.where(np.indices((12, 12))[1] < 6, 50, 200) + np.arange(12)[:, None]
    model = clone(LINEAR_CLASSIFIER).fit([Image(image, 3)], [image > 100])
    model.decision_weights_ = np.array([1.0, 6.0])
    assert_array_equal(
        predict_labels(model, Image(upsample_3x(image), 1)), upsample_3x(image) > 100
    )
