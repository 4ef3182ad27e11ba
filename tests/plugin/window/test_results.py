"""The tint, the uncertain regions and the objects."""

import numpy as np
import pandas as pd
import pytest
import tifffile
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from plugin.window.helpers import (
    NANOMETERS,
    SCRIBBLES,
    SECTIONS,
    find_button,
    in_window,
    load_model,
    press_button,
    select_item,
    wait_until_idle,
)
from qtpy.QtCore import QPoint, Qt
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QOpenGLWidget
from scipy import ndimage

import skexpert
from skexpert._napari import _scene
from skexpert.objects import label_objects

#: Two frames with squares of several sizes. The first frame has two, and the second three.
MASKS = np.zeros((2, 48, 64), bool)
MASKS[0, 6:16, 8:18] = MASKS[0, 26:42, 40:56] = True
MASKS[1, 4:12, 44:52] = MASKS[1, 20:34, 6:20] = MASKS[1, 32:44, 36:48] = True
FRAMES = np.random.default_rng(0).normal(60 + 100 * MASKS, 3).astype(np.uint8)
#: The background is label 2, so that the lowest label would be a wrong guess.
STROKES = (2 - MASKS).astype(np.uint8)
STROKES[:, np.arange(48) % 5 > 0] = 0


def train_on_frames(viewer, widget):
    viewer.add_image(FRAMES, axis_labels=("t", "y", "x"), scale=(1, 2, 2))
    viewer.add_labels(STROKES, scale=(1, 2, 2))
    assert "Learned" in press_button(widget, "Train")


def get_cell(table, row, name):
    model = table.model()
    names = [model.headerData(i, Qt.Orientation.Horizontal) for i in range(model.columnCount())]
    return model.index(row, names.index(name)).data()


def test_background_is_not_tinted(viewer, widget):
    def list_tinted_labels():
        colormap = viewer.layers["prediction"].colormap
        return [label for label in range(3) if colormap.map(label)[3] > 0]

    train_on_frames(viewer, widget)
    strokes = widget.chooser.get_scribbles_layer()
    color = strokes.get_color(1)
    assert list_tinted_labels() == [1]
    assert widget.objects_panel.object_class.currentData() == 1
    select_item(widget.training_panel.background, "label 1")
    press_button(widget, "Train")
    assert list_tinted_labels() == [2]
    assert widget.objects_panel.object_class.currentData() == 2
    strokes.selected_label, strokes.show_selected_label = 2, True
    select_item(widget.training_panel.background, "none")
    assert list_tinted_labels() == [1, 2]
    assert_allclose(viewer.layers["prediction"].colormap.map(1), color)

    select_item(widget.training_panel.background, "label 2")
    press_button(widget, "Find objects")
    strokes.data = np.where(STROKES == 2, 3, STROKES)
    press_button(widget, "Train")
    assert widget.training_panel.background.currentText() == "automatic (label 3)"


def test_uncertain_regions_are_visited_in_order(viewer, widget):
    stack = np.tile(SECTIONS, (1, 2, 2))
    viewer.add_image(stack, scale=(0.05, 0.004, 0.004), units="um", translate=(0, 1, 1))
    strokes = viewer.add_labels(
        np.tile(SCRIBBLES, (1, 2, 2)), translate=(0, 1000, 1000), **NANOMETERS
    )
    press_button(widget, "Train")
    values = viewer.layers["uncertainty"].data
    values[:] = 0
    values[:, 70:73] = values[:, 76:79] = values[:, :, 60:63] = 1  # Outlines.
    values[3, 12:32, 92:112] = 0.9
    values[2, 12:32, 92:112] = 0.8  # The same region, in the next section.
    values[0, 40:52, 16:28] = 0.6
    scene = widget.chooser.get_scene()
    for expected in ((3, 22, 102), (0, 46, 22)):
        assert "Paint its labels" in press_button(widget, "Next uncertain region")
        center = scene.get_view(viewer).center
        assert center[0] == expected[0]
        assert_allclose(center, expected, atol=3)
        assert_allclose(viewer.layers["highlight"].data[:, 0].mean(axis=0), expected, atol=3)
    assert viewer.layers.selection.active is strokes
    press_button(widget, "Predict")
    assert "highlight" not in viewer.layers

    values = viewer.layers["uncertainty"].data
    values[:] = 0
    values[1, 40:60:2, 40:60:2] = 1  # Speckles.
    for expected in ("region 1", "starts over", "region 1"):
        assert expected in press_button(widget, "Next uncertain region")
    assert_allclose(scene.get_view(viewer).center, (1, 50, 50), atol=3)


def test_table_has_series_time_and_calibration(viewer, widget):
    metadata = {"axes": "TCYX", "TimeIncrement": 30, "PhysicalSizeX": 2, "PhysicalSizeY": 2}
    with tifffile.TiffWriter("scan.ome.tif") as writer:
        for frames in (FRAMES[::-1], FRAMES):
            writer.write(np.stack([frames, frames // 2], axis=1), metadata=metadata)
    layers = viewer.open("scan.ome.tif", plugin="skexpert")
    assert widget.chooser.get_checked_layers() == layers[:2]
    for index in range(4):
        state = Qt.CheckState.Checked if index > 1 else Qt.CheckState.Unchecked
        widget.chooser.images.item(index).setCheckState(state)
    assert [layer.visible for layer in layers] == [False, False, True, True]
    assert widget.chooser.axes.currentText() == "time points"
    press_button(widget, "New")
    viewer.layers["scribbles"].data[:] = STROKES
    press_button(widget, "Train")
    widget.objects_panel.min_size.setValue(85 * 2 * 2)
    assert widget.objects_panel.min_size.text() == "340 µm²"
    assert "Found 4 object" in press_button(widget, "Find objects")
    layer = viewer.layers["objects"]
    assert (layer.metadata["series"], layer.axis_labels[0], layer.scale[0]) == (1, "t", 30)
    widget.objects_panel.save_table("objects.csv")
    assert "Saved 4" in wait_until_idle(widget)
    table = pd.read_csv("objects.csv")
    rows = [[1, 0, 1], [1, 0, 2], [1, 1, 1], [1, 1, 2]]
    assert table[["series", "time", "label"]].to_numpy().tolist() == rows
    assert_allclose(table["area"], np.multiply([10, 16, 14, 12], 2) ** 2, rtol=0.1)
    assert set(table["unit"]) == {"µm"}
    mean = FRAMES[1][layer.data[1] == 2].mean()
    assert table["intensity_mean-0"].iloc[-1] == pytest.approx(mean)
    widget.objects_panel.save_table("objects.tif")
    assert "must end in .csv" in wait_until_idle(widget)

    widget.objects_panel.min_size.setValue(1e6)
    assert "Found 0 object" in press_button(widget, "Find objects")
    press_button(widget, "Train")
    assert "objects" not in viewer.layers
    assert viewer.layers["prediction"].visible
    assert viewer.layers.selection.active is viewer.layers["scribbles"]
    assert not find_button(widget, "Save table").isEnabled()


@in_window
def test_selection_links_row_and_object(viewer, widget):
    train_on_frames(viewer, widget)
    assert "Found 5 object" in press_button(widget, "Find objects")
    table, camera = widget.objects_panel.table, viewer.scene.camera
    assert table.isVisible()
    table.selectRow(3)
    table.sortByColumn(2, Qt.SortOrder.DescendingOrder)
    assert [get_cell(table, row, "time") for row in range(5)] == list("01101")
    assert table.currentIndex().row() == 1
    assert viewer.dims.current_step[0] == 1
    assert_allclose(camera.center[1:], np.multiply((26.5, 12.5), 2), atol=2)

    canvas = max(widget.window().findChildren(QOpenGLWidget), key=QOpenGLWidget.width)
    viewer.reset_view()
    center = camera.center
    for pixel, expected in {(38, 42): [("1", "3")], (2, 2): []}.items():
        row, column = (np.multiply(pixel, 2) - center[1:]) * camera.zoom
        position = canvas.rect().center() + QPoint(round(column), round(row))
        QTest.mouseClick(canvas, Qt.MouseButton.LeftButton, pos=position)
        rows = [index.row() for index in table.selectionModel().selectedRows()]
        assert [(get_cell(table, i, "time"), get_cell(table, i, "label")) for i in rows] == expected
        assert ("highlight" in viewer.layers) == bool(expected)
    assert_allclose(camera.center, center)


def test_objects_of_large_stack_include_unviewed_sections(viewer, widget, monkeypatch):
    monkeypatch.setattr(_scene, "_MAX_DENSE_PIXELS", 1000)
    monkeypatch.setattr(_scene, "_STORAGE_BLOCK_SHAPE", (3, 40, 40))
    viewer.add_image(zarr.array(SECTIONS), **NANOMETERS)
    viewer.add_labels(SCRIBBLES, **NANOMETERS)
    press_button(widget, "Train")
    assert "region" in press_button(widget, "Next uncertain region")
    select_item(widget.objects_panel.object_class, "label 2")
    press_button(widget, "Find objects")
    expected, count = ndimage.label(widget.controller.model.predict([SECTIONS])[0] == 2)
    assert_array_equal(viewer.layers["objects"].data[:], expected)
    assert widget.objects_panel.table_model.rowCount() == count
    assert_allclose(widget.controller.objects.table["area"], np.bincount(expected.flat)[1:] * 800)


def test_instance_segmenter_shows_objects(viewer, widget):
    ids = [label_objects(mask) for mask in MASKS]
    model = skexpert.InstanceSegmenter(effort=0.15, random_state=0).fit(list(FRAMES), ids)
    train_on_frames(viewer, widget)
    assert "Found" in load_model(widget, model)
    expected = model.predict(FRAMES)
    assert expected.any()
    assert_array_equal(viewer.layers["objects"].data, expected)
    assert widget.objects_panel.table_model.rowCount() == expected.max(axis=(1, 2)).sum()
    assert "prediction" not in viewer.layers
    assert "from scratch" in press_button(widget, "Train")
