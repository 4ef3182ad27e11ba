"""Inference through torch, on its CPU device, against the compiled kernels."""

from copy import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from support.devices import record_torch_devices

from skexpert import ConvolutionalSegmenter
from skexpert.datasets import make_sections

TORCH_CPU = "cpu:0"
MISSING_GPU = f"cuda:{torch.cuda.device_count()}"


@pytest.fixture(scope="module", params=["masks", "scribbles", "stack", "isotropic"])
def fitted_case(request):
    X, y = map(np.asarray, make_sections(12, (40, 48), random_state=0))
    if request.param == "scribbles":
        is_stroke = np.indices(y.shape)[1] % 8 < 2
        is_interior = (np.roll(y, 1, 1) == y) & (np.roll(y, 1, 2) == y) & (np.roll(y, -1, 2) == y)
        y = np.where(is_stroke & is_interior & (np.roll(y, -1, 1) == y), y.astype(int), -1)
    spacing = {"stack": (4, 1, 1), "isotropic": (1, 1, 1)}.get(request.param)
    model = ConvolutionalSegmenter(effort=0.05, spacing=spacing, random_state=0)
    model.fit(*(([X], [y]) if spacing else (X, y)))
    assert model.segmenter_.replicates_edges_ == (request.param == "scribbles")
    images = np.asarray(make_sections(5, (131, 90), random_state=1)[0])
    return model, images if spacing else images[0]


@pytest.mark.parametrize("working_memory", [1024, 2])
def test_torch_matches_compiled_kernels(fitted_case, working_memory, monkeypatch):
    model, image = fitted_case
    expected = model.predict_proba([image])[0]
    assert expected[..., 0].std() > 0.01
    devices = record_torch_devices(monkeypatch)
    with config_context(working_memory=working_memory):
        actual = copy(model).set_params(device=TORCH_CPU).predict_proba([image])[0]
    assert devices == {TORCH_CPU}
    assert_allclose(actual, expected, atol=1e-4)
    assert model.segmenter_.device == "cpu"


def test_convolutions_run_without_tf32(fitted_case, monkeypatch):
    model, image = fitted_case
    settings = torch.backends.cudnn.conv
    assert settings.fp32_precision == "tf32"  # This is the default in torch.
    precisions = set()
    conv2d = torch.nn.functional.conv2d

    def record_precision(*args):
        precisions.add(settings.fp32_precision)
        return conv2d(*args)

    monkeypatch.setattr(torch.nn.functional, "conv2d", record_precision)
    copy(model).set_params(device=TORCH_CPU).predict_proba([image])
    assert precisions == {"ieee"}
    assert settings.fp32_precision == "tf32"


def test_fitted_model_without_its_gpu_predicts_on_cpu(fitted_case):
    model, image = fitted_case
    with pytest.warns(UserWarning, match=f"no device '{MISSING_GPU}'"):
        actual = copy(model).set_params(device=MISSING_GPU).predict_proba([image])
    assert_array_equal(actual, model.predict_proba([image]))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"device": MISSING_GPU}, "no such GPU"),
        ({"device": "gpu"}, "such as 'cpu', 'cuda' or 'mps', got 'gpu'"),
        ({"device": TORCH_CPU, "method": "cascade"}, "needs the U-Net"),
    ],
)
def test_fit_rejects_unusable_device(parameters, message):
    with pytest.raises(ValueError, match=message):
        ConvolutionalSegmenter(**parameters).fit(*make_sections(2, (32, 32), random_state=0))
