"""Finding, verifying and saving a backbone's weights."""

import pickle
import shutil
import sys

import numpy as np
import pytest
import timm
import torch
from numpy.testing import assert_array_equal
from support.tiny_backbone import TINY_BACKBONE, write_tiny_backbone

import skexpert
from skexpert import PretrainedFeatures
from skexpert.features import PretrainedWeightsError

IMAGES = [np.random.default_rng(0).random((40, 72))]


def test_saved_model_needs_the_same_weights_in_any_directory(tmp_path):
    directory = shutil.copytree(TINY_BACKBONE, tmp_path / "weights")
    fitted = PretrainedFeatures(directory, normalize="robust").fit(IMAGES)
    expected = fitted.transform(IMAGES)
    skexpert.save(fitted, tmp_path / "model.skx")
    assert (tmp_path / "model.skx").stat().st_size < 2000

    shutil.rmtree(directory)
    model = skexpert.load(tmp_path / "model.skx")
    with pytest.raises(PretrainedWeightsError, match="neither a directory"):
        model.transform(IMAGES)
    write_tiny_backbone(directory, seed=1)
    with pytest.raises(PretrainedWeightsError, match=fitted.weights_checksum_) as raised:
        model.transform(IMAGES)
    assert pickle.loads(pickle.dumps(raised.value)).model == str(directory)
    assert_array_equal(model.set_params(model=TINY_BACKBONE).transform(IMAGES), expected)


def test_failed_download_names_the_remedy(monkeypatch):
    def fail_download(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr(timm.models._hub, "hf_hub_download", fail_download)
    with pytest.raises(PretrainedWeightsError, match=r"Cannot download.*DIRECTORY.*no route"):
        PretrainedFeatures("test_vit.r160_in1k").fit(IMAGES)


@pytest.mark.parametrize("file_name", ["config.json", "model.safetensors"])
def test_corrupt_directory_is_rejected(tmp_path, file_name):
    directory = shutil.copytree(TINY_BACKBONE, tmp_path / "weights")
    (directory / file_name).write_text("truncated")
    with pytest.raises(PretrainedWeightsError, match="Cannot read a timm model"):
        PretrainedFeatures(directory).fit(IMAGES)


def test_missing_timm_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ImportError, match=r"skexpert\[pretrained\]"):
        PretrainedFeatures().fit(IMAGES)


def test_convolutional_network_is_loaded_without_consuming_random_state(tmp_path):
    network = timm.create_model("test_resnet").eval()
    timm.models.save_for_hf(network, tmp_path, safe_serialization=True)
    random_state = torch.get_rng_state()
    image = np.random.default_rng(0).random((64, 64), np.float32)
    transformer = PretrainedFeatures(tmp_path, pooling="mean", size=64, normalize=None)
    actual = transformer.fit_transform([image])
    assert torch.equal(torch.get_rng_state(), random_state)
    with torch.no_grad():
        feature_map = network.forward_features(2 * torch.tensor(image).expand(1, 3, -1, -1) - 1)
    np.testing.assert_allclose(actual, feature_map.mean((2, 3)), atol=1e-6)


def test_network_of_fixed_input_size_is_rejected(tmp_path):
    arguments = {"img_size": 64, "mlp_ratio": [0.01, 0.01]}
    network = timm.create_model("mixer_s32_224", num_classes=0, **arguments)
    timm.models.save_for_hf(network, tmp_path, model_args=arguments, safe_serialization=True)
    with pytest.raises(ValueError, match="images of any size"):
        PretrainedFeatures(tmp_path).fit(IMAGES)
