"""An atlas's regions over the brain that was registered to it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core.image import Image
from .._core.typing import Array
from .._core.validation import check_images
from ._figure import ensure_figure, import_matplotlib
from ._segmentation import normalize_for_display

#: The positions of the sections, as fractions of each axis.
_SECTION_FRACTIONS = (0.3, 0.45, 0.7)
#: The maximum width and height of a plotted section, in pixels.
_MAX_PLOT_PIXELS = 600
#: The width of the border overlay in pixels. With more, borders are too thin to see.
_BORDER_GRID_PIXELS = 300


def alignment(brain: Image | Array, alignment: Any, *, channel: int = 0, figure: Any = None) -> Any:
    """Plot three sections along each axis of a brain, with the borders of the atlas's regions.

    Parameters
    ----------
    brain : 3-D array or Image
        The registered volume.
    alignment : skexpert.plaques.Alignment
        From `AtlasRegistration.register`.
    channel : int, default=0
        The channel to show.
    figure : matplotlib Figure or SubFigure, optional
        The figure to plot in. By default, a new pyplot figure.

    Returns
    -------
    matplotlib Figure or SubFigure
        The figure.
    """
    (image,) = check_images([brain], channel_axis=-1 if brain.ndim == 4 else None)
    if image.spatial_shape != alignment.shape:
        raise ValueError(f"brain has shape {image.shape}, but was registered as {alignment.shape}.")
    extent = np.multiply(alignment.shape, alignment.spacing or 1)
    # The longer axis of each section is horizontal.
    plane_axes = [sorted({0, 1, 2} - {axis}, key=extent.__getitem__) for axis in range(3)]
    heights = [
        max(extent[vertical] / extent[horizontal], 0.2) for vertical, horizontal in plane_axes
    ]
    figure = ensure_figure(figure, (11, 3.6 * sum(heights) + 0.3))
    rows = figure.subplots(3, len(_SECTION_FRACTIONS), height_ratios=heights)
    for axis, (row, (vertical, horizontal)) in enumerate(zip(rows, plane_axes, strict=True)):
        for ax, fraction in zip(row, _SECTION_FRACTIONS, strict=True):
            index = int(fraction * alignment.shape[axis])
            pixels = _read_section(image, axis, index, channel)
            counts = np.ceil(_BORDER_GRID_PIXELS * extent / extent[horizontal])
            grid = [
                (np.arange(count) + 0.5) * length / count - 0.5
                for count, length in zip(
                    counts.clip(max=_MAX_PLOT_PIXELS), alignment.shape, strict=True
                )
            ]
            grid[axis] = np.array([index])
            regions = alignment.regions(grid).squeeze(axis)
            if vertical > horizontal:
                pixels = pixels.T
                regions = regions.T
            style = {"extent": (0, extent[horizontal], extent[vertical], 0)}
            ax.imshow(pixels, cmap="gray", vmin=0, vmax=1, interpolation="bilinear", **style)
            ax.imshow(_make_border_overlay(regions), **style)
            ax.set_title(f"{'zyx'[axis]} = {index}", fontsize="small")
            ax.set_axis_off()
    return figure


def _read_section(image: Image, axis: int, index: int, channel: int) -> NDArray:
    """Return a subsampled, gamma-corrected section of one channel, with values from 0 to 1."""
    index_expression: list[Any] = [
        slice(None, None, -(-length // _MAX_PLOT_PIXELS)) for length in image.spatial_shape
    ]
    index_expression[axis] = index
    return normalize_for_display(image, tuple(index_expression), channel) ** 0.7


def _make_border_overlay(regions: NDArray) -> NDArray:
    """Return an RGBA image that is transparent except on the borders between ``regions``."""
    border = np.zeros(regions.shape, bool)
    border[1:] = regions[1:] != regions[:-1]
    border[:, 1:] |= regions[:, 1:] != regions[:, :-1]
    overlay = np.tile(import_matplotlib("colors").to_rgba("#ff7b00"), (*regions.shape, 1))
    overlay[..., 3] = 0.65 * border
    return overlay
