"""The outlines of objects, and which of them match."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core.image import Image
from .._core.typing import Array
from ..metrics import match_objects
from ._segmentation import CLASS_COLORS, check_panel_inputs, plot_image_panels

_MATCHED_COLOR = "#56b4e9"
_MISSED_COLOR = "#f0e442"
_FALSE_COLOR = "#d55e00"
_IGNORED_COLOR = "#999999"
#: The width of an outline, in points.
_LINE_WIDTH = 1.0


def objects(
    image: Image | Array | ArrayLike,
    truth: Image | ArrayLike | None = None,
    result: Image | ArrayLike | None = None,
    *,
    iou_threshold: float = 0.5,
    section: int | None = None,
    channel: int | None = None,
    unlabeled: int | None = -1,
    figure: Any = None,
) -> Any:
    """Plot one image, and beside it the outlines of its true and its predicted objects.

    With both, the colors show the matched, missed and false objects of
    `skexpert.metrics.match_objects`. A volume is matched and counted as a whole.

    Parameters
    ----------
    image : array or Image
        One image or volume. The labels' shape tells whether an array has channels.
    truth : label image, optional
        The true object ids, with 0 for the background. If given, they get a panel.
    result : label image, optional
        The predicted object ids. If given, they get a panel.
    iou_threshold : float, default=0.5
        Two objects can match if their intersection over union exceeds this.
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
    if truth is None and result is None:
        raise ValueError("There are no objects to plot: pass truth, result or both.")
    sample, panels, plane = check_panel_inputs(image, truth, result, section)
    ids = {
        name: np.setdiff1d(labels, [0, unlabeled or 0] if name == "Truth" else [0])
        for name, labels in panels.items()
    }
    # Per panel: the legend entry, color and ids of each group of outlines.
    groups: dict[str, list[tuple[str, str, NDArray]]] = {}
    if len(panels) == 2:
        matches = match_objects(*panels.values(), iou_threshold=iou_threshold, unlabeled=unlabeled)
        groups["Truth"] = [
            ("Matched", _MATCHED_COLOR, matches.true_ids),
            ("Missed", _MISSED_COLOR, matches.missed_ids),
        ]
        groups["Result"] = [
            ("Matched", _MATCHED_COLOR, matches.predicted_ids),
            ("False", _FALSE_COLOR, matches.false_ids),
        ]
        scored_ids = np.concatenate([matches.predicted_ids, matches.false_ids])
        if len(ignored_ids := np.setdiff1d(ids["Result"], scored_ids)):
            groups["Result"].append(("Not scored", _IGNORED_COLOR, ignored_ids))
    else:
        groups = {
            name: [
                ("", color, ids[name][k :: len(CLASS_COLORS)])
                for k, color in enumerate(CLASS_COLORS)
            ]
            for name in panels
        }

    figure, axes, _ = plot_image_panels(sample, plane, channel, 1 + len(panels), figure)
    axes[0].set_title("Image")
    row_step, column_step = (sample.spacing or (1, 1))[-2:]
    for ax, (name, labels) in zip(axes[1:], panels.items(), strict=True):
        ax.set_title(f"{name}: {len(ids[name])} object{'' if len(ids[name]) == 1 else 's'}")
        ax.set_autoscale_on(False)
        for entry, color, group_ids in groups[name]:
            rows, columns = _trace_outlines(labels[plane], group_ids)
            label = f"{entry}: {len(group_ids)}" if entry else None
            ax.plot(columns * column_step, rows * row_step, c=color, lw=_LINE_WIDTH, label=label)
        if len(panels) == 2:
            ax.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, frameon=False)
    return figure


def _trace_outlines(labels: NDArray, ids: NDArray) -> NDArray:
    """Return the (2, n) coordinates of the pixel edges around ``ids``, separated by NaN."""
    padded = np.pad(np.where(np.isin(labels, ids), labels, 0), 1)
    horizontal = np.argwhere(padded[1:, 1:-1] != padded[:-1, 1:-1])
    vertical = np.argwhere(padded[1:-1, 1:] != padded[1:-1, :-1])
    starts = np.vstack([horizontal, vertical])
    stops = np.vstack([np.add(horizontal, (0, 1)), np.add(vertical, (1, 0))])
    return np.stack([starts, stops, np.full(starts.shape, np.nan)], axis=1).reshape(-1, 2).T
