"""With default normalization, a segmenter's result does not depend on what else an image shows."""

import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from support.synthetic_intensities import make_intensity_classes, make_nuclei

import skexpert
from skexpert import AutoContextSegmenter, ConvolutionalSegmenter, PixelClassifier, PixelFeatures
from skexpert.metrics import f1_score


def make_linear_classifier(features=None):
    return PixelClassifier(LinearDiscriminantAnalysis(), features, max_samples=5000, random_state=0)


MODELS = {
    "unet": ConvolutionalSegmenter(effort=0.5, random_state=0),
    "features": make_linear_classifier(PixelFeatures("gaussian", 1)),
    "foreign_features": make_linear_classifier(
        FunctionTransformer(lambda images: [np.asarray(image) / 2 for image in images])
    ),
    "pipeline": make_pipeline(PixelFeatures("gaussian", 1), make_linear_classifier()),
    "auto_context": AutoContextSegmenter(make_linear_classifier(), 2, random_state=0),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    X, y = zip(*(make_nuclei(seed, 12) for seed in range(3)), strict=True)
    return MODELS[request.param].fit(X, y)


@pytest.mark.parametrize("exposure", [0.5, 1, 2])
def test_empty_sparse_and_confluent_fields(model, exposure):
    X, y = zip(*(make_nuclei(10, count, exposure=exposure) for count in (0, 1, 300)), strict=True)
    empty, sparse, confluent = model.predict(X)
    assert not empty.any()
    assert f1_score(y[1:2], [sparse]) >= 0.9
    assert f1_score(y[2:], [confluent]) >= 0.9


def test_crop_and_surround_keep_dice(model):
    image, mask = make_nuclei(10, 12)
    framed = np.random.default_rng(0).poisson(20, (384, 384)).astype(np.uint16)
    framed[128:256, 128:256] = image
    full, cropped, surrounded = model.predict([image, image[:64, :64], framed])
    expected = f1_score([mask], [full])
    assert expected > 0.9
    assert f1_score([mask], [surrounded[128:256, 128:256]]) > expected - 0.02
    crop_mask = [mask[:64, :64]]
    assert f1_score(crop_mask, [cropped]) > f1_score(crop_mask, [full[:64, :64]]) - 0.02


@pytest.mark.parametrize("class_count", [8, 24])
def test_classes_that_differ_only_by_intensity(class_count, tmp_path):
    X, y = zip(*(make_intensity_classes(seed, class_count) for seed in range(9)), strict=True)
    model = ConvolutionalSegmenter(effort=0.3, random_state=0).fit(X[:3], y[:3])
    skexpert.save(model, tmp_path / "model.skx")
    assert skexpert.load(tmp_path / "model.skx").score(X[3:], y[3:]) >= 0.95
