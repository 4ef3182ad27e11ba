"""``skexpert predict --device``, on torch's CPU device."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from support.command_line import run_command
from support.devices import record_torch_devices

from skexpert import ConvolutionalSegmenter, GraphCutSegmenter, PixelClassifier, load, save
from skexpert.datasets import make_sections
from skexpert.io import read_image, read_labels, write_image

X, Y = make_sections(2, (40, 48), random_state=0)
PREDICT_COMMAND = "predict model.skx image.tif -o result.tif -q"


@pytest.fixture(scope="module")
def model():
    return ConvolutionalSegmenter(effort=0.05, random_state=0).fit(X, Y)


@pytest.fixture(autouse=True)
def input_files(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_image("image.tif", X[0])
    save(model, "model.skx")


@pytest.mark.parametrize(
    ("saved_device", "option", "expected_devices"),
    [
        ("cpu", "--device cpu:0", {"cpu:0"}),
        ("cpu:0", "", {"cpu:0"}),
        ("cpu:0", "--device cpu", set()),
    ],
)
def test_device_option_overrides_saved_device(
    model, saved_device, option, expected_devices, monkeypatch
):
    expected = model.predict_proba(X[:1])[0]
    assert expected[..., 0].std() > 0.01
    save(load("model.skx").set_params(device=saved_device), "model.skx")
    devices = record_torch_devices(monkeypatch)
    assert run_command(f"{PREDICT_COMMAND} --probabilities {option}") == 0
    assert devices == expected_devices
    assert_allclose(read_image("result.tif").data, expected, atol=1e-4)


def test_device_option_reaches_nested_network(model, monkeypatch):
    graph_cut = GraphCutSegmenter(model).fit(X, Y)
    expected = graph_cut.predict(X[:1])[0]
    assert len(np.unique(expected)) == 2
    save(graph_cut, "model.skx")
    devices = record_torch_devices(monkeypatch)
    assert run_command(f"{PREDICT_COMMAND} --device cpu:0") == 0
    assert devices == {"cpu:0"}
    assert np.mean(read_labels("result.tif").data == expected) > 0.999


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("cuda:99", "--device cuda:99: torch finds no such GPU"),
        ("gpu", "'cuda' or 'mps', got 'gpu'"),
    ],
)
def test_device_option_rejects_unusable_device(device, message, capsys):
    assert run_command(f"{PREDICT_COMMAND} --device {device}") != 0
    assert message in capsys.readouterr().err


def test_model_without_network_accepts_only_cpu(capsys):
    save(PixelClassifier(LinearDiscriminantAnalysis(), random_state=0).fit(X, Y), "model.skx")
    assert run_command(f"{PREDICT_COMMAND} --device cuda") != 0
    assert "--device cuda needs a network, but model.skx has none" in capsys.readouterr().err
    assert run_command(f"{PREDICT_COMMAND} --device cpu") == 0
