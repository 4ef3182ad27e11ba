"""A constellation model, and its matches in images."""

import math
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import Bunch, check_scalar

from .._core.composition import transform_to_last_step
from .._core.typing import Samples
from ..detection import ConstellationClassifier, enumerate_visibility_patterns
from ._figure import ensure_figure, import_matplotlib

_COLUMN_COUNT = 3
#: The half-width of a close-up, in radii of its part.
_CLOSE_UP_RADII = 2


def constellation(
    model: Any, X: Samples, *, label: Any = None, max_images: int = 6, figure: Any = None
) -> Any:
    """Plot one class's learned shape, its parts close up, and its best hypothesis in some images.

    The shape is drawn relative to part 0: each part's mean disk, and an ellipse of one standard
    deviation around its center. In the images, occluded parts are dotted, and the title is the log
    likelihood ratio.

    Parameters
    ----------
    model : fitted ConstellationClassifier
        It may be the last step of a Pipeline, or inside a search.
    X : sequence of 2-D arrays or Images
        Images to match.
    label : int or str, optional
        The class to plot. By default, the most likely object in the first image.
    max_images : int, default=6
        How many of the first images to plot.
    figure : matplotlib Figure or SubFigure, optional
        The figure to plot in. By default, a new pyplot figure.

    Returns
    -------
    matplotlib Figure or SubFigure
        The figure.
    """
    check_scalar(max_images, "max_images", Integral, min_val=1)
    model, X = transform_to_last_step(model, X)
    if not isinstance(model, ConstellationClassifier):
        raise TypeError(f"model must be a ConstellationClassifier, got {type(model).__name__}.")
    images = model._check_images(X)[:max_images]
    label = model.locate(images[:1])[0].label if label is None else label
    matches = model.locate(images, label)
    gray_images = [
        np.asarray(image, float).reshape(*image.spatial_shape, -1).mean(axis=-1) for image in images
    ]

    n_rows = math.ceil(len(images) / _COLUMN_COUNT)
    figure = ensure_figure(figure, (10, 4.5 + 2.6 * n_rows))
    upper, lower = figure.subfigures(2, height_ratios=[4.5, 2.6 * n_rows])
    left, right = upper.subfigures(1, 2, width_ratios=[3, 2])
    learned = model.constellations_[model.classes_.tolist().index(label)]
    ax = left.subplots()
    _plot_shape(ax, learned)
    ax.set_title(f"Shape of class {label}", parse_math=False)
    _plot_close_ups(right.subplots(), gray_images, matches, learned["occlusion"])
    axes = lower.subplots(n_rows, min(_COLUMN_COUNT, len(images)), squeeze=False).ravel()
    for ax, gray_image, match in zip(axes, gray_images, matches, strict=False):
        _plot_match(ax, gray_image, match)
    for ax in axes[len(images) :]:
        ax.remove()
    return figure


def _plot_shape(ax: Any, model: dict[str, NDArray]) -> None:
    """Plot each part's mean disk, and the covariance ellipse of its center."""
    patches = import_matplotlib("patches")
    means = model["shape_means"][0]
    for part, (y, x, size) in enumerate(means):
        color = f"C{part}"
        ax.add_patch(patches.Circle((x, y), np.exp(size), fill=False, color=color))
        if part:
            block = slice(3 * part, 3 * part + 2)
            variances, directions = np.linalg.eigh(model["shape_covariances"][0, block, block])
            angle = np.degrees(np.arctan2(*directions[:, 0]))
            ellipse = patches.Ellipse((x, y), *2 * np.sqrt(variances), angle=angle)
            ax.add_patch(ellipse).set(color=color, alpha=0.3, linewidth=0)
        ax.text(x, y, str(part), ha="center", va="center")
    ax.autoscale_view()
    ax.invert_yaxis()
    ax.set_aspect("equal", "datalim")
    ax.set_xlabel("radii of part 0")


def _plot_close_ups(
    ax: Any, gray_images: list[NDArray], matches: list[Bunch], occlusion: NDArray
) -> None:
    """Plot a crop of each visible part, in one row per part and one column per image."""
    n_parts = len(matches[0].parts)
    for column, (gray_image, match) in enumerate(zip(gray_images, matches, strict=True)):
        for part in np.flatnonzero(match.visible).tolist():
            *center, radius = match.parts[part]
            bounds = np.rint(
                np.add.outer(center, [-_CLOSE_UP_RADII * radius, _CLOSE_UP_RADII * radius + 1])
            )
            crop = gray_image[tuple(slice(*pair) for pair in bounds.astype(int).clip(0))]
            extent = column - 0.47, column + 0.47, part + 0.47, part - 0.47
            ax.imshow(crop, cmap="gray", extent=extent)
    ax.set(xlim=(-0.5, len(matches) - 0.5), ylim=(n_parts - 0.5, -0.5), aspect="equal")
    ax.set(xticks=[], title="Parts: fraction visible, and by image", frame_on=False)
    visible_fractions = occlusion @ enumerate_visibility_patterns(n_parts)
    ax.set_yticks(
        range(n_parts),
        [f"{part}: {fraction:.0%}" for part, fraction in enumerate(visible_fractions)],
    )
    for part, tick in enumerate(ax.get_yticklabels()):
        tick.set(color=f"C{part}", fontweight="bold")


def _plot_match(ax: Any, gray_image: NDArray, match: Bunch) -> None:
    """Plot an image with the parts and the bounding box of its best hypothesis."""
    patches = import_matplotlib("patches")
    ax.imshow(gray_image, cmap="gray")
    ax.set_axis_off()
    ax.set_title(f"{match.score:+.1f}", fontsize="small")
    if not match.visible.any():
        return
    for part, ((y, x, radius), visible) in enumerate(zip(match.parts, match.visible, strict=True)):
        style = {"color": f"C{part}", "linewidth": 1.5, "linestyle": "-" if visible else ":"}
        ax.add_artist(patches.Circle((x, y), radius, fill=False, **style))
    top, left, bottom, right = match.box
    rectangle = patches.Rectangle(
        (left, top), right - left, bottom - top, fill=False, color="yellow"
    )
    ax.add_artist(rectangle)
