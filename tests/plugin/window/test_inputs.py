"""Layers, axes, channels and calibration as a model's input."""

import json
from pathlib import Path

import dask.array as da
import nibabel
import numpy as np
import pytest
import shapely
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from plugin.window.helpers import (
    COLORS,
    NANOMETERS,
    SCRIBBLES,
    SECTIONS,
    TRUTH,
    assert_command_agrees,
    assert_shows,
    find_button,
    get_displayed_results,
    make_fast_segmenter,
    press_button,
    select_item,
    wait_until,
    wait_until_idle,
)
from qtpy.QtCore import Qt

import skexpert
from skexpert import Image
from skexpert._napari import _prediction, _scene
from skexpert.cli import main
from skexpert.io import write_image
from skexpert.transformations import Reflections


@pytest.mark.parametrize(
    ("sliders", "ignore"), [("sections", "mirroring"), ("separate images", "nothing")]
)
def test_lazy_uncalibrated_stack_agrees_with_command(
    sliders, ignore, viewer, widget, real_segmenter
):
    write_image("volume.tif", Image(SECTIONS, (50, 4, 4), "nm"))
    viewer.add_image(da.from_array(SECTIONS, (1, 32, 32)))
    viewer.add_labels(zarr.array(SCRIBBLES))
    select_item(widget.chooser.axes, sliders)
    select_item(widget.training_panel.invariance, ignore)
    assert "Spacing: unknown" in press_button(widget, "Train")
    assert widget.controller.model.n_spatial_dims_ == (3 if sliders == "sections" else 2)
    assert isinstance(widget.controller.model.transformations, Reflections) == (
        ignore == "mirroring"
    )
    assert_command_agrees(viewer, widget, "volume.tif")


def test_rgba_layer_is_read_as_rgb(viewer, widget):
    rgba = np.dstack([COLORS[1], np.full_like(SECTIONS[1], 255)])
    viewer.add_image(rgba, rgb=True)
    viewer.add_labels(SCRIBBLES[1])
    press_button(widget, "Train")
    write_image("colors.png", COLORS[1], channel_axis=-1)
    assert_command_agrees(viewer, widget, "colors.png")


def test_channel_order_ignores_layer_moves(viewer, widget):
    viewer.add_image(COLORS, channel_axis=-1)
    viewer.add_image(TRUTH)
    viewer.add_labels(SCRIBBLES)
    viewer.layers.move(0, 3)
    press_button(widget, "Train")
    assert_shows(
        viewer,
        make_fast_segmenter(unlabeled=0, random_state=0).fit([COLORS], [SCRIBBLES]),
        [COLORS],
    )


def test_scribbles_count_on_any_channel(viewer, widget):
    viewer.add_image(np.moveaxis(COLORS, -1, 1))
    viewer.add_labels(np.stack([SCRIBBLES * (value == SCRIBBLES) for value in range(3)], axis=1))
    select_item(widget.chooser.axes, "sections, channels")
    press_button(widget, "Train")
    (expected,) = (
        make_fast_segmenter(unlabeled=0, random_state=0)
        .fit([COLORS], [SCRIBBLES])
        .predict([COLORS])
    )
    assert_array_equal(get_displayed_results(viewer)[0], np.stack([expected] * 3, axis=1))


def test_rotated_pyramid_level_is_aligned(viewer, widget):
    levels = [SECTIONS.repeat(2, 1).repeat(2, 2), SECTIONS]
    position = {"scale": (0.05, 2, 2), "units": ("um", "nm", "nm"), "translate": (0, 9, 7)}
    image = viewer.add_image([zarr.array(level) for level in levels], rotate=30, **position)
    widget.chooser.level.setCurrentIndex(1)
    widget.chooser.new_button.click()
    viewer.layers["scribbles"].data[:] = SCRIBBLES
    assert "50 x 4 x 4 nm" in press_button(widget, "Train")
    assert_shows(viewer, widget.controller.model, [SECTIONS])
    corner = viewer.layers["prediction"].data_to_world((3, 47.5, 63.5))
    assert_allclose(corner, image.data_to_world((3, 95.5, 127.5)))


def test_large_stack_is_predicted_on_view(viewer, widget, monkeypatch):
    monkeypatch.setattr(_scene, "_MAX_DENSE_PIXELS", 1000)
    monkeypatch.setattr(_prediction, "TILE_SIZE", 40)
    viewer.add_image(zarr.array(SECTIONS), **NANOMETERS)
    widget.chooser.new_button.click()
    for row, column in np.argwhere(SCRIBBLES[1])[::20]:
        viewer.layers["scribbles"].paint((1, row, column), SCRIBBLES[1, row, column])
    press_button(widget, "Train")
    assert get_displayed_results(viewer)[0].any(axis=(1, 2)).tolist() == [False, True, False, False]
    viewer.dims.set_current_step(0, 3)
    wait_until(lambda: not widget.is_busy)
    (expected,) = widget.controller.model.predict([SECTIONS])
    expected[::2] = 0
    assert_array_equal(get_displayed_results(viewer)[0], expected)
    assert viewer.layers["prediction"].get_value((150, 0, 0), world=True) == expected[3, 0, 0]
    viewer.dims.order = (1, 0, 2)
    wait_until(lambda: not widget.is_busy)
    assert get_displayed_results(viewer)[0][:, viewer.dims.current_step[1]].all()
    viewer.dims.order = (0, 1, 2)


def test_layers_in_other_units_are_aligned(viewer, widget):
    viewer.add_image(SECTIONS, scale=(0.05, 0.004, 0.004), units="um", translate=(0, 1, 1))
    viewer.add_labels(SCRIBBLES, translate=(0, 1000, 1000), **NANOMETERS).save("strokes.tif")
    viewer.dims.set_current_step(0, 1)
    assert widget.chooser.get_scene().get_view(viewer).plane[0] == slice(1, 2)
    assert "0.05 x 0.004 x 0.004" in press_button(widget, "Train")
    (saved,) = viewer.open("strokes.tif")
    select_item(widget.chooser.scribbles, "strokes")
    assert "Learned" in press_button(widget, "Train")
    assert_allclose(saved.data_to_world((1, 0, 0)), (0.05, 1, 1))
    assert_array_equal(saved.data, SCRIBBLES)


def test_invalid_input_is_reported(viewer, widget):
    assert "Open an image" in press_button(widget, "Train")
    image = viewer.add_image(SECTIONS)
    assert "press New" in press_button(widget, "Train")
    strokes = viewer.add_labels(SCRIBBLES[:, :40], name="<i>s</i>")
    assert "'<i>s</i>' has the shape (4, 40, 64)" in press_button(widget, "Train")
    assert widget.status.message.textFormat() == Qt.TextFormat.PlainText
    strokes.data = SCRIBBLES * 0
    assert "Nothing is painted" in press_button(widget, "Train")
    strokes.data = SCRIBBLES.clip(0, 1)
    assert "Only label 1" in press_button(widget, "Train")
    strokes.data, image.scale = SCRIBBLES, (5, 1, 1)
    assert "is not aligned with" in press_button(widget, "Train")
    image.data, image.scale = SECTIONS * np.nan, (1, 1, 1)
    assert "contains NaN" in press_button(widget, "Train")
    assert widget.controller.model is None
    assert not find_button(widget, "Save model").isEnabled()


@pytest.mark.parametrize("suffix", [".tif", ".nii.gz", ".h5", ".zarr"])
def test_reader_aligns_results_with_image(suffix, viewer, widget):
    write_image(f"volume{suffix}", stack := Image(SECTIONS, (2, 0.5, 0.25), "mm"))
    skexpert.save(make_fast_segmenter().fit([stack], [TRUTH]), "model.skx")
    line = f"predict model.skx volume{suffix} --sections 2-3 --probabilities --uncertainty -q"
    assert main([*line.split(), "-o", f"p{suffix}"]) == 0
    names = [f"{name}{suffix}" for name in ("volume", "p", "p-uncertainty")]
    image, *results = viewer.open(names, plugin="skexpert")
    assert [layer.name for layer in results] == ["p 0", "p 1", "p-uncertainty"]
    for layer in results:
        assert layer.data.shape == (2, 48, 64)
        assert str(layer.units[0]) == "millimeter"
        assert_allclose(layer.data_to_world((1, 47, 63)), image.data_to_world((3, 47, 63)))
    assert_allclose(image.scale, (2, 0.5, 0.25))


def test_named_channels_are_matched_by_name(viewer, widget):
    names = ("DAPI", "GFP", "RFP")
    write_image("a.ome.tif", Image(COLORS, channel_axis=-1, channel_names=names))
    write_image("b.ome.tif", Image(COLORS[..., ::-1], channel_axis=-1, channel_names=names[::-1]))
    layers = viewer.open("a.ome.tif", plugin="skexpert")
    assert [layer.name for layer in layers] == ["a DAPI", "a GFP", "a RFP"]
    viewer.add_labels(SCRIBBLES)
    press_button(widget, "Train")
    assert widget.controller.model.channel_names_ == names
    assert_shows(viewer, widget.controller.model, [COLORS])
    assert_command_agrees(viewer, widget, "b.ome.tif")

    viewer.layers.clear()
    layers = viewer.open("b.ome.tif", plugin="skexpert")
    press_button(widget, "Predict")
    assert_shows(viewer, widget.controller.model, [COLORS])
    layers[0].metadata["channel_name"] = "Cy5"
    assert "Give the layers the expected channel names" in press_button(widget, "Predict")
    for layer, name in zip(layers, names[::-1], strict=True):
        layer.name = name
    assert "Applied the model" in press_button(widget, "Predict")
    assert_shows(viewer, widget.controller.model, [COLORS])


def test_annotations_open_as_scribbles_in_stored_orientation(viewer, widget):
    nibabel.save(nibabel.Nifti1Image(SECTIONS.T, np.diag([-1, 1, 2, 1])), "scan.nii")
    features = [
        {
            "type": "Feature",
            "geometry": shapely.geometry.mapping(shapely.box(column, 4, column + 6, 9))
            | {"plane": {"z": 1, "t": 0}},
            "properties": {"objectType": "annotation", "classification": {"name": name}},
        }
        for name, column in (("Stroma", 2), ("Tumor", 20))
    ]
    Path("a.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    widget.training_panel.open_scribbles("a.geojson")
    assert "Open an image" in wait_until_idle(widget)
    (image,) = viewer.open("scan.nii", plugin="skexpert")
    widget.training_panel.open_scribbles("a.geojson")
    assert "1 Stroma, 2 Tumor" in wait_until_idle(widget)
    labels = widget.chooser.get_scribbles_layer().data
    assert_array_equal(np.sort(image.data[labels == 2]), np.sort(SECTIONS[1, 4:9, 20:26], None))
    assert "Learned labels 1, 2" in press_button(widget, "Train")
    widget.training_panel.open_scribbles("missing.roi")
    assert "missing.roi" in wait_until_idle(widget)


def test_declared_axes_set_default_sliders(viewer, widget):
    image = viewer.add_image(np.zeros((2, 3, 8, 8)))
    assert widget.chooser.axes.currentText() == "separate images, sections"
    for labels, expected in {"tcyx": "time points, channels", "czyx": "channels, sections"}.items():
        image.axis_labels = tuple(labels)
        assert widget.chooser.axes.currentText() == expected
