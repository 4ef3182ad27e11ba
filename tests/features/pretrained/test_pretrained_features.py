"""The features equal those that timm computes directly, and are lazy."""

import dask.array as da
import numpy as np
import pytest
import timm
import torch
from numpy.testing import assert_allclose, assert_array_equal
from skimage import data
from sklearn import config_context
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from support.tiny_backbone import FEATURE_COUNT, PATCH_SIZE, TINY_BACKBONE, record_backbone_calls
from torch.nn import functional

from skexpert import PixelClassifier, PretrainedFeatures
from skexpert._core.exceptions import InsufficientMemoryError
from skexpert._core.memory import set_memory_limit


def make_image(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def compute_features(image, **params):
    transformer = PretrainedFeatures(TINY_BACKBONE, normalize=None, **params)
    return np.asarray(transformer.fit_transform([image])[0])


def compute_reference_tokens(image):
    """Return the class token and the feature map of an RGB image of complete patches."""
    network = timm.create_model(f"local-dir:{TINY_BACKBONE}", True, dynamic_img_size=True).eval()
    with torch.no_grad():
        tokens = network.forward_features(2 * torch.tensor(image).permute(2, 0, 1)[None] - 1)[0]
    return tokens[0], tokens[1:].reshape(len(image) // PATCH_SIZE, -1, FEATURE_COUNT)


def upsample_tokens(tokens):
    batch = tokens.permute(2, 0, 1)[None]
    upsampled = functional.interpolate(batch, scale_factor=PATCH_SIZE, mode="bilinear")
    return upsampled[0].permute(1, 2, 0).numpy()


@pytest.mark.parametrize("shape", [(24, 36), (21, 35), (1, 1)])
def test_pixel_features_equal_interpolated_tokens(shape):
    image = make_image(*shape, 3)
    pad_widths = [(0, -length % PATCH_SIZE) for length in shape]
    _, tokens = compute_reference_tokens(np.pad(image, [*pad_widths, (0, 0)], "symmetric"))
    expected = upsample_tokens(tokens)[: shape[0], : shape[1]]
    assert_allclose(compute_features(image, channel_axis=-1), expected, atol=1e-5)


def test_long_image_is_computed_in_overlapping_windows():
    image = make_image(8, 60 * PATCH_SIZE, 3)  # Two windows of 30 tokens, with halos of 2.
    _, left = compute_reference_tokens(image[:, : 32 * PATCH_SIZE])
    _, right = compute_reference_tokens(image[:, 28 * PATCH_SIZE :])
    expected = upsample_tokens(torch.cat([left[:, :30], right[:, 2:]], dim=1))
    assert_allclose(compute_features(image, channel_axis=-1), expected, atol=1e-5)
    with config_context(working_memory=0.25):
        actual = compute_features(da.from_array(image, (8, 50, 3)), channel_axis=-1)
    assert_allclose(actual, expected, atol=1e-5)


def test_pooled_features_equal_those_of_timm():
    image = make_image(16, 64, 3)
    class_token, tokens = compute_reference_tokens(image)
    expected = {"model": class_token, "mean": tokens.mean((0, 1)), "max": tokens.amax((0, 1))}
    for pooling, row in expected.items():
        for source in (image, image.repeat(3, 0).repeat(3, 1)):
            actual = compute_features(source, pooling=pooling, size=32, channel_axis=-1)
            assert_allclose(actual, row, atol=1e-5)


def test_gray_channels_and_sections_are_processed_independently():
    volume = make_image(3, 12, 16, 2)
    transformer = PretrainedFeatures(TINY_BACKBONE, normalize=None, channel_axis=-1).fit([volume])
    actual = np.asarray(transformer.transform([volume])[0])
    _, tokens = compute_reference_tokens(volume[2, ..., 1:].repeat(3, axis=-1))
    assert_allclose(actual[2, ..., FEATURE_COUNT:], upsample_tokens(tokens), atol=1e-5)
    names = transformer.get_feature_names_out(["dapi", "gfp"])
    assert names[FEATURE_COUNT + 1] == "gfp_pretrained_1"
    rows = [
        compute_features(section, pooling="mean", size=8, channel_axis=-1) for section in volume
    ]
    pooled = compute_features(volume, pooling="mean", size=8, channel_axis=-1)
    assert_allclose(pooled, np.mean(rows, axis=0), atol=1e-5)


def test_smaller_stride_enlarges_the_image():
    image = make_image(12, 16, 3)
    batch = torch.tensor(image).permute(2, 0, 1)[None]
    enlarged = functional.interpolate(batch, scale_factor=4, mode="bicubic", antialias=True)
    _, tokens = compute_reference_tokens(enlarged[0].permute(1, 2, 0).numpy())
    assert_allclose(compute_features(image, stride=1, channel_axis=-1), tokens, atol=1e-4)


def test_lazy_region_computes_only_its_window(monkeypatch):
    backbone_calls = record_backbone_calls(monkeypatch)
    volume = da.random.default_rng(1).random((20, 1000, 1000), chunks=(1, 500, 500))
    (result,) = PretrainedFeatures(TINY_BACKBONE, normalize=None).fit_transform([volume])
    assert backbone_calls == []
    assert result.data[10, 20:30, 20:30].compute().std(axis=(0, 1)).min() > 0
    assert len(backbone_calls) == 1


def test_token_cache_is_bounded_by_working_memory(monkeypatch):
    backbone_calls = record_backbone_calls(monkeypatch)
    images = make_image(3, 41, 43)  # The tokens of each take 7,744 bytes.
    transformer = PretrainedFeatures(TINY_BACKBONE, normalize=None).fit(images)
    for working_memory, expected_count in ((0.04, 6), (1, 3)):
        images += 1
        backbone_calls.clear()
        with config_context(working_memory=working_memory):
            transformer.transform([*images, *images])
        assert len(backbone_calls) == expected_count


def test_result_over_memory_limit_is_rejected():
    transformer = PretrainedFeatures(TINY_BACKBONE).fit([make_image(8, 8)])
    with set_memory_limit(1), pytest.raises(InsufficientMemoryError, match="features="):
        transformer.transform([make_image(8, 8)])


def test_pooled_features_are_rejected_as_pixel_features():
    model = PixelClassifier(LogisticRegression(), PretrainedFeatures(TINY_BACKBONE, pooling="mean"))
    image = make_image(16, 16)
    with pytest.raises(ValueError, match="Set pooling=None"):
        model.fit([image], [image > 0.5])


def test_pipeline_equals_features_parameter():
    labels = np.indices((32, 32))[1] >= 12
    image = make_image(32, 32) + labels
    transformer = PretrainedFeatures(TINY_BACKBONE)
    pipeline = make_pipeline(transformer, PixelClassifier(LogisticRegression(), random_state=0))
    model = PixelClassifier(LogisticRegression(), transformer, random_state=0)
    predictions = [item.fit([image], [labels]).predict([image])[0] for item in (pipeline, model)]
    assert_array_equal(*predictions)
    assert np.mean(predictions[0] == labels) > 0.95


def test_dinov2_separates_textures_from_one_stroke_each():
    """This downloads the default model."""
    grass, gravel = (
        (texture - texture.mean()) / texture.std() for texture in (data.grass(), data.gravel())
    )
    is_gravel = np.indices((140, 196))[1] >= 98
    train = np.where(is_gravel, gravel[:140, :196], grass[:140, :196])
    test = np.where(is_gravel, grass[-140:, -196:], gravel[-140:, -196:])
    strokes = np.full(train.shape, -1)
    strokes[10:130, 50:52] = 0
    strokes[10:130, 146:148] = 1
    model = PixelClassifier(LogisticRegression(), PretrainedFeatures()).fit([train], [strokes])
    assert np.mean(model.predict([test])[0] != is_gravel) > 0.9
    assert model.features_[0].n_features_out_ == 384
