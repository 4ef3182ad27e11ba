"""Which models and paths `export_model` accepts."""

import sys

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from support.exported_models import make_random_unet

import skexpert
from skexpert import ConvolutionalSegmenter, export_model
from skexpert.export import ExportError


def make_unet(**attributes):
    return make_random_unet(np.zeros((8, 8, 1)), **attributes)


def set_attributes(estimator, **attributes):
    vars(estimator).update(attributes)
    return estimator


def test_wrappers_export_their_segmenter(tmp_path):
    unet = make_unet()
    search = set_attributes(GridSearchCV(unet, {}), best_estimator_=unet)
    export_model(unet, tmp_path / "expected.onnx")
    export_model(FrozenEstimator(make_pipeline("passthrough", search)), tmp_path / "actual.ONNX")
    assert (tmp_path / "actual.ONNX").read_bytes() == (tmp_path / "expected.onnx").read_bytes()


UNSUPPORTED_MODEL_FACTORIES = {
    "cascade": lambda: set_attributes(
        ConvolutionalSegmenter(), segmenter_=skexpert.AutoContextSegmenter(None)
    ),
    "features=None": lambda: set_attributes(
        ConvolutionalSegmenter(), segmenter_=make_unet(), feature_head_=(np.ones(3), np.ones(3))
    ),
    "optical flow": lambda: make_unet(neighbors_="dis"),
    "watershed": skexpert.InstanceSegmenter,
    "Pipeline of 2 steps": lambda: make_pipeline(skexpert.PixelFeatures(), make_unet()),
    "pass model.estimator_": lambda: set_attributes(
        skexpert.GraphCutSegmenter(None), estimator_=make_unet()
    ),
    "PixelClassifier. Only the U-Net": lambda: skexpert.PixelClassifier(None),
    "str. Only the U-Net": lambda: "model.skx",
}


@pytest.mark.parametrize("reason", UNSUPPORTED_MODEL_FACTORIES)
def test_unsupported_model_is_rejected_with_reason(tmp_path, reason):
    with pytest.raises(ExportError, match=reason):
        export_model(UNSUPPORTED_MODEL_FACTORIES[reason](), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "model", [ConvolutionalSegmenter(), GridSearchCV(ConvolutionalSegmenter(), {})]
)
def test_unfitted_model_is_rejected(tmp_path, model):
    with pytest.raises(NotFittedError):
        export_model(model, tmp_path / "model.onnx")


def test_corrupt_model_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="corrupt"):
        export_model(make_unet(input_scaling_=np.ones((2, 5))), tmp_path / "model.onnx")


def test_invalid_path_is_rejected(tmp_path):
    with pytest.raises(ValueError, match=r"must end in \.onnx"):
        export_model(make_unet(), tmp_path / "model.pt")
    with pytest.raises(ValueError, match=r"package \(\.zip\) takes license"):
        export_model(make_unet(), tmp_path / "model.onnx", license="MIT")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        export_model(make_unet(), tmp_path / "missing" / "model.onnx")


def test_missing_library_names_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.delitem(sys.modules, "skexpert.export._onnx", raising=False)
    with pytest.raises(ImportError, match=r"skexpert\[export\]"):
        export_model(make_unet(), tmp_path / "model.onnx")
