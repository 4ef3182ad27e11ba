"""An image beside its true and its predicted labels."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core.image import Image
from .._core.typing import Array
from .._core.validation import check_images, check_images_and_labels, check_labels
from ._figure import ensure_figure, import_matplotlib

#: Okabe and Ito's colors, which color-blind readers can distinguish.
CLASS_COLORS = ["#e69f00", "#56b4e9", "#009e73", "#cc79a7", "#f0e442", "#0072b2", "#d55e00"]


def segmentation(
    image: Image | Array | ArrayLike,
    truth: Image | ArrayLike | None = None,
    result: Image | ArrayLike | None = None,
    *,
    section: int | None = None,
    channel: int | None = None,
    unlabeled: int | None = -1,
    figure: Any = None,
) -> Any:
    """Plot one image, and beside it the same image under its true and its predicted labels.

    A class has one color in all panels. The lowest class is transparent, as the background,
    unless the truth has unlabeled pixels. Sparse labels are plotted opaque.

    Parameters
    ----------
    image : array or Image
        One image or volume. The labels' shape tells whether an array has channels.
    truth : label image, optional
        The true labels. If given, they get a panel.
    result : label image, optional
        The predicted labels. If given, they get a panel.
    section : int, optional
        The section of a volume to show. By default, the middle one.
    channel : int, optional
        The channel to show. By default, three channels are RGB, and of others the first is shown.
    unlabeled : int or None, default=-1
        The value in ``truth`` of pixels without a label.
    figure : matplotlib Figure or SubFigure, optional
        The figure to plot in. By default, a new pyplot figure.

    Returns
    -------
    matplotlib Figure or SubFigure
        The figure.
    """
    sample, label_images, plane = check_panel_inputs(image, truth, result, section)
    panels = {name: labels[plane] for name, labels in label_images.items()}

    values = np.unique([*panels.values()])
    classes = values[values != unlabeled]
    if len(classes) == len(values) and (len(classes) > 1 or 0 in classes):
        classes = classes[1:]
    colors = import_matplotlib("colors").to_rgba_array(CLASS_COLORS, 0.6)
    if len(classes) > len(colors):
        colors = import_matplotlib("cm").turbo(np.arange(len(classes)) * 0.618 % 1, 0.6)

    figure, axes, style = plot_image_panels(sample, plane, channel, 1 + len(panels), figure)
    for ax, name in zip(axes, ["Image", *panels], strict=True):
        title = name
        if name in panels:
            overlay = colors[classes.searchsorted(panels[name]) % len(colors)]
            if name == "Truth" and np.mean(panels[name] == unlabeled) > 0.5:
                overlay[..., 3] = 1  # Thin scribbles would be invisible if translucent.
                title = "Labeled pixels"
            overlay[~np.isin(panels[name], classes), 3] = 0
            ax.imshow(overlay, **style)
        ax.set_title(title)
    if 1 < len(classes) <= len(CLASS_COLORS):
        patches = [
            import_matplotlib("patches").Patch(color=color) for color in colors[: len(classes)]
        ]
        axes[-1].legend(patches, classes.tolist(), loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def check_panel_inputs(
    image: Any, truth: Any, result: Any, section: int | None
) -> tuple[Image, dict[str, NDArray], Any]:
    """Return the image, the given label images by panel title, and the index of the section."""
    arguments = {name: y for name, y in (("Truth", truth), ("Result", result)) if y is not None}
    if arguments:
        sample = check_images_and_labels([image], list(arguments.values())[:1])[0][0]
    else:
        sample = check_images([image])[0]
    plane: Any = ...
    if len(sample.spatial_shape) == 3:
        plane = len(sample) // 2 if section is None else section
    shapes = [sample.spatial_shape]
    label_images = {
        name: check_labels([y], shapes, name.lower())[0] for name, y in arguments.items()
    }
    return sample, label_images, plane


def plot_image_panels(
    image: Image, plane: Any, channel: int | None, panel_count: int, figure: Any
) -> tuple[Any, Any, dict[str, Any]]:
    """Plot a section in a row of panels; return the figure, the axes and ``imshow``'s options."""
    pixels = normalize_for_display(image, plane, channel)
    height, width = np.multiply(pixels.shape[:2], (image.spacing or (1, 1))[-2:])
    size = (3.6 * panel_count, 0.7 + 3.6 * np.clip(height / width, 0.3, 2))
    figure = ensure_figure(figure, size)
    axes = figure.subplots(1, panel_count, sharex=True, sharey=True, squeeze=False)[0]
    style = {"extent": (0, width, height, 0), "interpolation": "auto"}
    for ax in axes:
        ax.imshow(pixels, cmap="gray", vmin=0, vmax=1, **style)
        ax.set_axis_off()
    return figure, axes, style


def normalize_for_display(image: Image, plane: Any, channel: int | None) -> NDArray:
    """Return one section as gray or RGB from 0 to 1, with its extremes clipped."""
    pixels = np.asarray(image[plane], dtype=np.float32)
    if image.channel_axis is not None and (channel is not None or image.n_channels != 3):
        pixels = pixels[..., channel or 0]
    low, high = np.percentile(pixels, [0.5, 99.5])
    if low == high:
        low = pixels.min()
        high = pixels.max()
    return ((pixels - low) / (high - low or 1)).clip(0, 1)
