"""Pointing at a region of a scene: with a rectangle, the sliders and the camera."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core.lazy.regions import Region
from ._overlays import Overlays
from ._scene import Scene

#: The zoom changes only to bring a region within this range of fractions of the canvas.
_CANVAS_FRACTION_RANGE = (0.12, 0.8)
#: The gap in pixels between a region and its rectangle.
_RECTANGLE_MARGIN = 1.5
_LINE_WIDTH_SCREEN_PIXELS = 2


def go_to_region(viewer: Any, scene: Scene, sample_index: int, region: Region) -> None:
    """Move the sliders and the camera to the center of a sample's ``region``."""
    dims = viewer.dims
    starts, stops = _get_bounds(viewer, scene, sample_index, region)
    corners = np.array(list(itertools.product(*zip(starts - 0.5, stops - 0.5, strict=True))))
    center = (starts + stops - 1) // 2
    axes = list(range(dims.ndim - len(center), dims.ndim))
    dims.set_point(axes, scene.convert_to_world(viewer, center).tolist())
    points = np.tile(np.array(dims.point, float), (len(corners), 1))
    points[:, axes] = scene.convert_to_world(viewer, corners)
    points = points[:, list(dims.displayed)]
    camera = viewer.scene.camera
    camera.center = tuple(points.mean(axis=0))
    filling_zoom = min(viewer.canvas.viewbox_size(viewer.layers)) / np.ptp(points, axis=0).max()
    camera.zoom = np.clip(camera.zoom, *np.multiply(_CANVAS_FRACTION_RANGE, filling_zoom))


def highlight_region(
    viewer: Any, overlays: Overlays, scene: Scene, sample_index: int, region: Region
) -> None:
    """Draw a rectangle around a sample's ``region``, in each visible plane that it crosses."""
    starts, stops = _get_bounds(viewer, scene, sample_index, region)
    ndim = len(starts)
    offset = viewer.dims.ndim - ndim
    plane_axes = [axis - offset for axis in viewer.dims.displayed[-2:]]
    if min(plane_axes) < 0:  # The viewer shows an axis that only another layer has.
        plane_axes = [ndim - 2, ndim - 1]
    # A rectangle outside the image would extend the range of the sliders.
    lows = np.maximum(starts - 0.5 - _RECTANGLE_MARGIN, 0)[plane_axes]
    highs = np.minimum(stops - 0.5 + _RECTANGLE_MARGIN, np.subtract(scene.shape, 1))[plane_axes]
    corners = np.array([lows, (lows[0], highs[1]), highs, (highs[0], lows[1])])
    stops[plane_axes] = starts[plane_axes] + 1
    planes = np.array(list(itertools.product(*map(range, starts, stops, strict=True))))
    edges = np.zeros((len(planes), len(corners), 2, ndim))
    edges[:, :, 0] = planes[:, np.newaxis]
    edges[:, :, 0, plane_axes] = corners
    edges[:, :, 1, plane_axes] = np.roll(corners, -1, axis=0) - corners
    origin, neighbor = scene.convert_to_world(viewer, np.outer([0, 1], np.eye(ndim)[-1]))
    screen_pixels_per_pixel = viewer.scene.camera.zoom * np.linalg.norm(neighbor - origin)
    width = float(_LINE_WIDTH_SCREEN_PIXELS / screen_pixels_per_pixel)
    overlays.show_highlight(edges.reshape(-1, 2, ndim), width, scene)


def _get_bounds(
    viewer: Any, scene: Scene, sample_index: int, region: Region
) -> tuple[NDArray, NDArray]:
    """Return the starts and stops of ``region`` along the layer's axes, in the visible channel."""
    index = scene.get_layer_index(sample_index, region)
    bounds = np.array([(span.start, span.stop) for span in index])
    if "C" in scene.axes:
        axis = scene.axes.index("C")
        channel = scene.find_nearest_pixel(viewer, viewer.dims.point)[axis]
        bounds[axis] = channel, channel + 1
    return bounds[:, 0], bounds[:, 1]
