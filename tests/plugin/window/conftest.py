"""A viewer with the plugin's widget."""

import gc
import sys
from contextlib import suppress

import napari
import pytest
from napari.components import ViewerModel
from napari.qt import get_qapp
from npe2 import PluginManager
from plugin.window.helpers import (
    FIT_ALLOWED,
    NANOMETERS,
    SCRIBBLES,
    SECTIONS,
    make_fast_segmenter,
    press_button,
    wait_until,
)

import skexpert
from skexpert._napari import _status, _training
from skexpert._napari._widget import SegmenterWidget


@pytest.fixture
def viewer(request):
    """A window for the tests that ask for one. napari's model of it is far quicker."""
    get_qapp()
    gc.freeze()  # napari collects garbage whenever a layer is removed.
    if not getattr(request, "param", None):
        PluginManager.instance().discover()  # Otherwise only a window finds the reader.
        yield ViewerModel()
        return
    viewer = napari.Viewer()
    viewer.window.resize(1000, 600)
    yield viewer
    with suppress(RuntimeError):  # The test may have closed it.
        viewer.close()


@pytest.fixture
def widget(viewer, tmp_path, monkeypatch):
    errors = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "excepthook", lambda *error: errors.append(error))
    monkeypatch.setattr(_training, "ConvolutionalSegmenter", make_fast_segmenter)
    monkeypatch.setattr(_status, "_POLL_INTERVAL_MS", 10)
    FIT_ALLOWED.set()
    if isinstance(viewer, napari.Viewer):
        _, widget = viewer.window.add_plugin_dock_widget("skexpert")
        wait_until(widget.isVisible)
    else:
        widget = SegmenterWidget(viewer)
    widget.training_panel.effort.setValue(0.05)
    yield widget
    assert not errors


@pytest.fixture
def trained_widget(viewer, widget):
    viewer.add_image(SECTIONS, name="stack", **NANOMETERS)
    viewer.add_labels(SCRIBBLES.copy(), name="strokes", **NANOMETERS)
    assert "Learned labels 1, 2" in press_button(widget, "Train")
    return widget


@pytest.fixture
def real_segmenter(widget, monkeypatch):
    """Train the real network, at the lowest effort."""
    monkeypatch.setattr(_training, "ConvolutionalSegmenter", skexpert.ConvolutionalSegmenter)
