"""Training, cancelling, saving and loading."""

import pickle
import subprocess
import time
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
from napari.qt import get_qapp
from numpy.testing import assert_array_equal
from plugin.window.helpers import (
    COLORS,
    FIT_ALLOWED,
    NANOMETERS,
    SCRIBBLES,
    SECTIONS,
    TRUTH,
    assert_command_agrees,
    assert_shows,
    begin_training,
    find_button,
    get_displayed_results,
    in_window,
    load_model,
    make_fast_segmenter,
    press_button,
    wait_until,
)
from qtpy.QtCore import QEvent, QPoint, QTimer
from qtpy.QtGui import QOpenGLContext
from qtpy.QtWidgets import QFileDialog, QMessageBox, QOpenGLWidget

import skexpert
from skexpert import Image
from skexpert._napari import _controller, _training, _training_panel
from skexpert._napari._widget import SegmenterWidget
from skexpert.io import write_image


@in_window
def test_mouse_painted_model_agrees_with_command(viewer, widget, real_segmenter):
    pixels = np.random.default_rng(0).normal(60, 10, (3, 48, 48)).astype(np.uint8)
    pixels[:, :, 24:] += 100
    write_image("volume.tif", Image(pixels, (50, 4, 4), "nm"))
    viewer.open("volume.tif", plugin="skexpert")
    canvas = max(widget.window().findChildren(QOpenGLWidget), key=QOpenGLWidget.width)

    def send_mouse_event(action, target, offset=(0, 0)):
        position = target.mapToGlobal(target.rect().center() + QPoint(*map(round, offset)))
        subprocess.run(
            f"xdotool mousemove {position.x()} {position.y()} {action}".split(), check=True
        )
        deadline = time.monotonic() + 0.05
        wait_until(lambda: time.monotonic() > deadline)

    def paint_stroke(label, column):
        layer, camera = viewer.layers["scribbles"], viewer.scene.camera
        layer.selected_label = label
        for action, row in (("mousedown 1", 10), ("", 25), ("", 38), ("mouseup 1", 38)):
            offset = (np.multiply((row, column), 4) - camera.center[1:]) * camera.zoom
            send_mouse_event(action, canvas, offset[::-1])
        wait_until(lambda: (layer.data[1, 12:36, column] == label).all())

    def train():
        model = widget.controller.model
        send_mouse_event("click 1", find_button(widget, "Train"))
        wait_until(lambda: widget.controller.model is not model and not widget.is_busy)

    send_mouse_event("", canvas)
    send_mouse_event("click 1", widget.chooser.new_button)
    wait_until(lambda: "scribbles" in viewer.layers)
    paint_stroke(1, 6)
    paint_stroke(2, 40)
    train()
    assert (widget.controller.model.spacing_, widget.controller.model.unit_) == ((50, 4, 4), "nm")
    labels = get_displayed_results(viewer)[0][1]
    assert np.mean(labels[:, :12] == 1) > 0.9
    assert np.mean(labels[:, 36:] == 2) > 0.9
    paint_stroke(3, 28)  # The brush is still on the scribbles.
    painted = viewer.layers["scribbles"].data.copy()
    train()
    assert widget.controller.model.classes_.tolist() == [1, 2, 3]
    assert_array_equal(viewer.layers["scribbles"].data, painted)
    names = [layer.name for layer in viewer.layers]
    assert names == ["volume", "prediction", "uncertainty", "scribbles"]
    assert_command_agrees(viewer, widget, "volume.tif")


def test_cancel_keeps_previous_result(viewer, trained_widget, monkeypatch):
    model, before = (
        trained_widget.controller.model,
        [array.copy() for array in get_displayed_results(viewer)],
    )
    viewer.layers["strokes"].data[2, :5] = 3
    with monkeypatch.context() as patch:
        trained_widget.training_panel.effort.setValue(100)
        patch.setattr(_training, "ConvolutionalSegmenter", skexpert.ConvolutionalSegmenter)
        press_button(trained_widget, "Train", wait=False)
        job = trained_widget.controller.jobs.current_job
        wait_until(lambda: "Training" in [task.description for task in job.monitor.tasks])
        assert "Cancelled" in press_button(trained_widget, "Cancel")
        wait_until(lambda: not job.is_running)
    assert trained_widget.controller.model is model
    assert_array_equal(get_displayed_results(viewer), before)
    assert "1, 2, 3" in press_button(trained_widget, "Train")


def test_layers_can_change_during_training(viewer, trained_widget):
    begin_training(trained_widget)
    viewer.layers["strokes"].data[2, :5] = 3
    viewer.layers["stack"].name = "<b>renamed</b>"
    viewer.layers.remove("strokes")
    viewer.layers.remove("prediction")
    user_layer = viewer.add_labels(TRUTH.copy(), name="prediction", **NANOMETERS)
    FIT_ALLOWED.set()
    wait_until(lambda: not trained_widget.is_busy)
    assert trained_widget.controller.model.classes_.tolist() == [1, 2]
    assert trained_widget.chooser.images.item(0).text() == "<b>renamed</b>"
    assert_array_equal(user_layer.data, TRUTH)
    assert_array_equal(
        viewer.layers["prediction [1]"].data, trained_widget.controller.model.predict([SECTIONS])[0]
    )
    assert not viewer.layers["prediction [1]"].editable


def test_save_confirms_before_overwriting(trained_widget):
    def save_as(name, answer):
        def reply():
            if isinstance(box := get_qapp().activeModalWidget(), QMessageBox):
                box.button(answer).click()

        press_button(trained_widget, "Save model")
        dialog = next(d for d in trained_widget.findChildren(QFileDialog) if d.isVisible())
        dialog.findChild(object, "fileNameEdit").setText(str(Path(name).absolute()))
        timer = QTimer(interval=10, timeout=reply)
        timer.start()
        dialog.accept()
        timer.stop()
        dialog.close()

    Path("old.skx").write_text("precious")
    Path("image.tif").write_text("precious")
    save_as("old", QMessageBox.StandardButton.No)
    save_as("image.tif", QMessageBox.StandardButton.Yes)
    assert Path("old.skx").read_text() == Path("image.tif").read_text() == "precious"
    assert "not as .tif" in trained_widget.status.message.text()
    save_as("old", QMessageBox.StandardButton.Yes)
    assert skexpert.load("old.skx").classes_.tolist() == [1, 2]


def test_load_accepts_other_segmenters(viewer, widget):
    load = partial(load_model, widget)
    cut = skexpert.GraphCutSegmenter(make_fast_segmenter()).fit(SECTIONS, TRUTH)
    assert "Check an image" in load(cut)
    image = viewer.add_image(SECTIONS)
    press_button(widget, "Predict")
    assert_shows(viewer, cut, SECTIONS)
    assert "not a fitted segmenter" in load(make_fast_segmenter())
    assert "trained on 2 channel" in load(make_fast_segmenter().fit(COLORS[..., :2], TRUTH))
    assert_shows(viewer, widget.controller.model, SECTIONS)
    image.data = SECTIONS[0]
    load(model := make_fast_segmenter().fit([COLORS], [TRUTH]))
    assert_shows(viewer, model, [np.stack([SECTIONS[:1]] * 3, axis=-1)])


@in_window
def test_removal_of_image_widget_or_window_cancels_job(viewer, trained_widget):
    job, (image, *_, strokes) = begin_training(trained_widget), viewer.layers
    canvas, contexts = trained_widget.window().findChild(QOpenGLWidget), []
    canvas.doneCurrent()
    viewer.layers.events.removing.connect(
        lambda: contexts.append(QOpenGLContext.currentContext()), position="last"
    )
    viewer.layers.remove(image)
    assert contexts == [canvas.context()]  # In another, napari can crash.
    wait_until(lambda: not job.is_running)
    assert "'stack' was removed" in trained_widget.status.message.text()
    viewer.layers.insert(0, image)

    job = begin_training(trained_widget)
    viewer.window.remove_dock_widget(trained_widget)
    wait_until(lambda: not job.is_running)
    trained_widget.deleteLater()
    get_qapp().sendPostedEvents(None, QEvent.Type.DeferredDelete)
    image.name = "after the panel"
    viewer.dims.set_current_step(0, 0)

    _, widget = viewer.window.add_plugin_dock_widget("skexpert")
    job = begin_training(widget)
    widget.window().close()
    get_qapp().sendPostedEvents(None, QEvent.Type.DeferredDelete)
    wait_until(lambda: not job.is_running)
    assert_array_equal(strokes.data, SCRIBBLES)


def test_train_warm_starts_until_input_changes(viewer, widget, real_segmenter, monkeypatch):
    def train():
        message = press_button(widget, "Train")
        assert "Learned" in message
        return "from the previous model" in message

    panel = widget.training_panel
    image = viewer.add_image(SECTIONS[1])
    strokes = viewer.add_labels(SCRIBBLES[1].copy())
    assert not train()
    first_model = widget.controller.model
    first_state = pickle.dumps(first_model)
    strokes.data[0, :20] = 3
    assert train()
    assert pickle.dumps(first_model) == first_state
    expected = pickle.loads(first_state).set_params(warm_start=True)
    assert_shows(viewer, expected.fit([SECTIONS[1]], [strokes.data]), [SECTIONS[1]])
    assert widget.controller.model.get_params() == first_model.get_params()
    assert first_model.effort == 0.05

    # The rest checks only which model and options the fit receives.
    calls = []
    monkeypatch.setattr(
        _controller, "fit_segmenter", lambda *args: calls.append(args) or first_model
    )
    image.data = SECTIONS[2]
    assert not train()
    assert train()
    image.scale = strokes.scale = (2, 2)
    assert not train()
    for change, undo in (
        (partial(panel.effort.setValue, 1), partial(panel.effort.setValue, 0.05)),
        (
            partial(panel.invariance.setCurrentIndex, 1),
            partial(panel.invariance.setCurrentIndex, 0),
        ),
        (panel.pretrained.toggle, panel.pretrained.toggle),
    ):
        change()
        assert not train()
        assert calls[-1][-1] is None
        undo()
    assert isinstance(calls[-1][2].features, skexpert.PretrainedFeatures)
    load_model(widget, first_model)
    assert train()
    assert "Discarded" in press_button(widget, "Reset")
    assert list(viewer.layers) == [image, strokes]
    assert not find_button(widget, "Save model").isEnabled()
    assert not train()


def test_pretrained_features_are_disabled_without_extra(viewer, monkeypatch):
    monkeypatch.setattr(_training_panel, "find_spec", lambda name: None)
    widget = SegmenterWidget(viewer)
    assert not widget.training_panel.pretrained.isEnabled()
    assert "skexpert[pretrained]" in widget.training_panel.pretrained.toolTip()


@in_window
def test_triton_does_not_crash_window(trained_widget):
    """Triton's LLVM conflicts with that of Mesa, which renders the virtual screen."""
    with suppress(ImportError):
        import_module("triton")
    assert "Learned" in press_button(trained_widget, "Train")
