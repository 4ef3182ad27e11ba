"""Make napari.png and napari-objects.png from synthetic nuclei, with strokes on the true labels.

xvfb-run -a -s "-screen 0 1280x900x24" python doc/napari_screenshot.py
"""

import time
from pathlib import Path

import napari
import numpy as np
import PIL.Image
from napari.qt import get_qapp
from scipy import ndimage
from skimage.morphology import skeletonize

from skexpert.datasets import make_nuclei


def make_scribbles(mask, stroke_count=7):
    """Return short strokes along the medial axes of the background (1) and of ``mask`` (2)."""
    rng = np.random.default_rng(0)
    scribbles = np.zeros(mask.shape, np.uint8)
    for value, region in enumerate((~mask, mask), 1):
        skeleton = skeletonize(region)
        for point in rng.choice(np.argwhere(skeleton), stroke_count, replace=False):
            stroke = np.zeros_like(skeleton)
            stroke[tuple(point)] = True
            stroke = ndimage.binary_dilation(stroke, np.ones((3, 3)), 14, skeleton)
            scribbles[ndimage.binary_dilation(stroke) & region] = value
    return scribbles


def wait_until_idle(widget, min_seconds=0.0):
    """Process events until the job has finished and ``min_seconds`` have passed."""
    deadline = time.monotonic() + min_seconds
    while widget.is_busy or time.monotonic() < deadline:
        get_qapp().processEvents()
        time.sleep(0.01)


def save_screenshot(viewer, widget, name):
    """Save an image of the window next to this file, once the widget is idle."""
    wait_until_idle(widget, 0.5)
    screenshot = PIL.Image.fromarray(viewer.screenshot(canvas_only=False, flash=False))
    quantized = screenshot.convert("RGB").quantize(256, PIL.Image.Quantize.MAXCOVERAGE)
    quantized.save(Path(__file__).with_name(name), optimize=True)


def main():
    """Train on scribbles, and show an uncertain region and then the objects."""
    image, ids, _ = make_nuclei((192, 192), random_state=0)
    viewer = napari.Viewer()
    viewer.window.resize(1200, 700)
    viewer.add_image(image, name="nuclei", scale=(0.5, 0.5), units="um")
    _, widget = viewer.window.add_plugin_dock_widget("skexpert")
    widget.training_panel.add_scribbles()
    viewer.layers["scribbles"].data = make_scribbles(ids > 0)
    widget.training_panel.train()
    wait_until_idle(widget)
    widget.training_panel.go_to_uncertain_region()
    wait_until_idle(widget)
    viewer.reset_view()
    save_screenshot(viewer, widget, "napari.png")

    widget.objects_panel.min_size.setValue(10)
    widget.objects_panel.split.setChecked(True)
    widget.objects_panel.find_objects()
    wait_until_idle(widget)
    widget.objects_panel.table.selectRow(8)
    viewer.reset_view()
    save_screenshot(viewer, widget, "napari-objects.png")
    viewer.close()


if __name__ == "__main__":
    main()
