"""Data and functions for the tests that need Qt."""

import threading
import time

import numpy as np
import pytest
from napari.qt import get_qapp
from numpy.testing import assert_array_equal
from qtpy.QtWidgets import QPushButton
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import skexpert
from skexpert._core.runtime.progress import report_progress
from skexpert.cli import main
from skexpert.datasets import make_sections
from skexpert.io import read_image, read_labels
from skexpert.segmentation import uncertainty

SECTIONS, TRUTH = make_sections(4, (48, 64), random_state=0)
SCRIBBLES = np.zeros_like(TRUTH)
SCRIBBLES[1, 4::8] = TRUTH[1, 4::8] + 1
COLORS = np.stack([SECTIONS, SECTIONS[:, ::-1], SECTIONS[:, :, ::-1]], axis=-1)
NANOMETERS = {"scale": (50, 4, 4), "units": "nm"}
#: `make_fast_segmenter` waits for this before it fits.
FIT_ALLOWED = threading.Event()


def make_fast_segmenter(unlabeled=-1, random_state=None, **_):
    """Stand in for `ConvolutionalSegmenter`, in milliseconds."""
    with report_progress("Waiting", 4, 0) as advance:
        advance()
        while not FIT_ALLOWED.wait(0.005):
            advance(0)
    bank = skexpert.PixelFeatures(["gaussian"], (1, 2))
    return skexpert.PixelClassifier(
        LinearDiscriminantAnalysis(), bank, unlabeled=unlabeled, random_state=random_state
    )


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        get_qapp().processEvents()
        time.sleep(0.005)


def find_button(widget, name):
    (button,) = (each for each in widget.findChildren(QPushButton) if each.text() == name)
    return button


def wait_until_idle(widget):
    wait_until(lambda: not widget.is_busy)
    return widget.status.message.text()


def load_model(widget, model):
    skexpert.save(model, "other.skx")
    widget.training_panel.load_model("other.skx")
    return wait_until_idle(widget)


def press_button(widget, name, wait=True):
    find_button(widget, name).click()
    wait_until(lambda: not (wait and widget.is_busy))
    return widget.status.message.text()


def begin_training(widget):
    FIT_ALLOWED.clear()
    press_button(widget, "Train", wait=False)
    wait_until(lambda: widget.status.progress_bar.text() == "Waiting: 25%")
    return widget.controller.jobs.current_job


def select_item(combo, text):
    combo.setCurrentText(text)
    assert combo.currentText() == text
    combo.activated.emit(combo.currentIndex())


def get_displayed_results(viewer):
    return [np.asarray(viewer.layers[name].data) for name in ("prediction", "uncertainty")]


def assert_shows(viewer, model, samples):
    """Compare with the estimator on whole arrays in memory."""
    maps = [uncertainty(p, model.decision_weights_) for p in model.predict_proba(samples)]
    for actual, expected in zip(
        get_displayed_results(viewer), (model.predict(samples), maps), strict=True
    ):
        assert_array_equal(actual, np.reshape(expected, actual.shape))


def assert_command_agrees(viewer, widget, file):
    widget.training_panel.save_model("model.skx")
    assert main(["predict", "model.skx", file, "-o", "out.tif", "--uncertainty", "-q"]) == 0
    labels, uncertainty_map = get_displayed_results(viewer)
    assert_array_equal(read_labels("out.tif"), labels, strict=True)
    assert_array_equal(read_image("out-uncertainty.tif"), uncertainty_map, strict=True)


in_window = pytest.mark.parametrize("viewer", ["window"], indirect=True)
