"""Detected plaques over their volume."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from skimage.segmentation import find_boundaries

from .._core.image import Image
from .._core.lazy.dask_arrays import read_region
from .._core.typing import Array
from .._core.validation import check_images_and_labels
from ..plaques import average_bins, get_spacing_um
from ._figure import ensure_figure, import_matplotlib

_OUTLINE_COLOR = "#ff9d00"
#: The maximum width and height of a plotted section, in pixels.
_MAX_PLOT_PIXELS = 700
_CLOSE_UP_COUNT = 8
#: The positions of the plotted sections, as fractions of the stack.
_SECTION_FRACTIONS = (0.25, 0.5, 0.75)
#: The half-width of a field of view, in median plaque radii.
_FIELD_RADII = 25


def plaques(
    volume: Image | Array,
    labels: Image | Array,
    table: pd.DataFrame,
    *,
    spacing: Sequence[float] | None = None,
    figure: Any = None,
) -> Any:
    """Plot three sections with their plaques outlined, and plaques from small to large close up.

    Channels are averaged, and all close-ups have one scale. Sections too large to show what was
    missed get three smaller fields of view too.

    Parameters
    ----------
    volume : 3-D array or Image
        One sample.
    labels : 3-D array or Image
        Its labels from ``PlaqueDetector.measure(X, return_labels=True)``.
    table : DataFrame
        Its rows of the table from the same call.
    spacing : sequence of 3 floats, optional
        The voxel size of a plain array, in micrometers.
    figure : matplotlib Figure or SubFigure, optional
        The figure to plot in. By default, a new pyplot figure.

    Returns
    -------
    matplotlib Figure or SubFigure
        The figure.
    """
    (image,), (label_volume,) = check_images_and_labels(
        [volume], [labels], spacing=spacing, lazy=True
    )
    voxel_size = np.array(get_spacing_um(image, "volume"))
    _, height, width = voxel_size * image.spatial_shape
    radius = table["radius"].median()
    has_fields = (
        len(table) >= len(_SECTION_FRACTIONS) and max(height, width) > 4 * _FIELD_RADII * radius
    )
    heights = [3.6 * np.clip(height / width, 0.3, 1.6) + 0.3]
    if has_fields:
        heights.append(3.8)
    if len(table):
        heights.append(1.7)
    figure = ensure_figure(figure, (11, sum(heights)))
    rows = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    for ax, fraction in zip(rows[0].subplots(1, 3), _SECTION_FRACTIONS, strict=True):
        z = int(fraction * len(image))
        _plot_region(
            ax, image, label_volume, (z, slice(None), slice(None)), voxel_size, _MAX_PLOT_PIXELS / 2
        )
        ax.set_title(f"section {z}", fontsize="small")
    if not len(table):
        return figure

    def plot_neighborhood(ax: Any, plaque: Any, n_radii: float, overlay_size: float) -> int:
        """Plot ``n_radii`` around a plaque, and return the index of its section."""
        half_shape = np.ceil(n_radii * radius / voxel_size[1:]).astype(int)
        z, *center = np.rint(np.divide([plaque.z, plaque.y, plaque.x], voxel_size)).astype(int)
        starts = np.minimum(
            center - half_shape, np.array(label_volume.shape[1:]) - 2 * half_shape - 1
        ).clip(0)
        _plot_region(
            ax,
            image,
            label_volume,
            (z, *map(slice, starts, starts + 2 * half_shape + 1, strict=True)),
            voxel_size,
            overlay_size,
        )
        return z

    for ax, fraction in zip(
        rows[1].subplots(1, 3) if has_fields else (), _SECTION_FRACTIONS, strict=False
    ):
        plaque = table.iloc[int(fraction * len(table))]
        z = plot_neighborhood(ax, plaque, _FIELD_RADII, _MAX_PLOT_PIXELS / 2)
        ax.set_title(f"section {z}, around no. {plaque.label}", fontsize="small")
    ranks = np.unique(np.linspace(0, len(table) - 1, _CLOSE_UP_COUNT).round().astype(int))
    axes = rows[-1].subplots(1, _CLOSE_UP_COUNT)
    for ax in axes:
        ax.set_axis_off()
    for ax, plaque in zip(axes, table.sort_values("radius").iloc[ranks].itertuples(), strict=False):
        plot_neighborhood(ax, plaque, 4, _MAX_PLOT_PIXELS / 6)
        ax.set_title(f"no. {plaque.label}, r = {plaque.radius:.3g} µm", fontsize="x-small")
    return figure


def _plot_region(
    ax: Any,
    image: Image,
    label_volume: NDArray,
    region: tuple[Any, ...],
    voxel_size: NDArray,
    overlay_size: float,
) -> None:
    """Plot a 2-D ``region`` of the volume, with outlines on a grid of ``overlay_size`` pixels."""
    pixels = read_region(image.data, region)
    labels = read_region(label_volume, region)
    pixels = pixels.mean(axis=-1, dtype=np.float32) if image.channel_axis else pixels
    for axis, n in enumerate(labels.shape):
        pixels = average_bins(pixels, -(-n // _MAX_PLOT_PIXELS), axis)
    height, width = voxel_size[1:] * labels.shape
    style = {"extent": (0, width, height, 0)}
    low, high = np.percentile(pixels, [0.5, 99.9])
    ax.imshow(
        pixels, cmap="gray", norm=import_matplotlib("colors").PowerNorm(0.7, low, high), **style
    )
    ax.set_axis_off()
    # Outlines are one overlay pixel wide, whatever the size of the section.
    zoom = overlay_size / max(height, width)
    sizes = (max(round(length * zoom), 1) for length in (height, width))
    grid = [(np.arange(m) + 0.5) * n / m for n, m in zip(labels.shape, sizes, strict=True)]
    overlay_labels = labels[np.ix_(*(positions.astype(int) for positions in grid))]
    labeled_indices = np.nonzero(labels)
    overlay_indices = tuple(
        i * m // n
        for i, m, n in zip(labeled_indices, overlay_labels.shape, labels.shape, strict=True)
    )
    overlay_labels[overlay_indices] = labels[
        labeled_indices
    ]  # A plaque smaller than an overlay pixel stays visible.
    overlay = np.tile(
        import_matplotlib("colors").to_rgba(_OUTLINE_COLOR), (*overlay_labels.shape, 1)
    )
    overlay[..., 3] = find_boundaries(overlay_labels, mode="outer")
    ax.imshow(overlay, **style)
