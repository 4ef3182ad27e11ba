"""The kernels that a model has learned."""

import math
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_scalar
from sklearn.utils.validation import check_is_fitted

from ..metrics import final_segmenter
from ._figure import ensure_figure, import_matplotlib


def kernels(
    model: Any,
    *,
    max_kernels: int = 24,
    n_columns: int = 8,
    section: int | None = None,
    channel: int | None = None,
    crop: bool = True,
    figure: Any = None,
) -> Any:
    """Plot learned kernels: positive weights red, negative blue, each on its own scale.

    The scale is compressed, so that a kernel's small outer weights stay visible.

    Parameters
    ----------
    model : fitted estimator, or array of shape (n_kernels, *patch_shape, n_channels)
        An estimator with ``kernels_``, which may be inside Pipelines and searches.
    max_kernels : int, default=24
        The number of leading kernels to plot.
    n_columns : int, default=8
        The number of kernels per row.
    section : int, optional
        The section of each kernel to plot. By default, the one with the most energy.
    channel : int, optional
        The channel of each kernel to plot. By default, the one with the most energy.
    crop : bool, default=True
        Whether to crop all kernels to the central part that holds most of their weight.
    figure : matplotlib Figure or SubFigure, optional
        The figure to plot in. By default, a new pyplot figure.

    Returns
    -------
    matplotlib Figure or SubFigure
        The figure.
    """
    check_scalar(max_kernels, "max_kernels", Integral, min_val=1)
    check_scalar(n_columns, "n_columns", Integral, min_val=1)
    weights = _get_kernels(model)
    selections = [_select_plane(kernel, section, channel) for kernel in weights[:max_kernels]]
    planes, names = zip(*selections, strict=True)
    plotted_planes = _crop_margins(np.array(planes)) if crop else np.array(planes)

    n_columns = min(n_columns, len(plotted_planes))
    n_rows = math.ceil(len(plotted_planes) / n_columns)
    figure = ensure_figure(figure, (max(1.3 * n_columns, 5), 0.5 + 1.4 * n_rows))
    axes = figure.subplots(n_rows, n_columns, squeeze=False).ravel()
    for ax, plane, name in zip(axes, plotted_planes, names, strict=False):
        limit = np.abs(plane).max() or 1
        scale = import_matplotlib("colors").AsinhNorm(limit / 10, -limit, limit)
        ax.imshow(plane, cmap="RdBu_r", norm=scale, interpolation="nearest")
        ax.set(xticks=[], yticks=[])
        if len(set(names)) > 1:
            ax.set_title(name, fontsize="x-small", pad=2)
    for ax in axes[len(plotted_planes) :]:
        ax.remove()
    size = "{} x {} pixels".format(*plotted_planes.shape[1:])
    part = "" if plotted_planes.shape[1:] == planes[0].shape else "central "
    common_name = f"; {names[0]}" if names[0] and len(set(names)) == 1 else ""
    figure.suptitle(
        f"Learned kernels ({len(plotted_planes)} of {len(weights)}; {part}{size}{common_name})"
    )
    return figure


def _get_kernels(model: Any) -> NDArray:
    """Return the validated kernels of a fitted estimator, or of an array."""
    if hasattr(model, "fit"):
        model = final_segmenter(model)
        check_is_fitted(model)
        if not hasattr(model, "kernels_"):
            raise ValueError(f"This {type(model).__name__} has learned no kernels to plot.")
        model = model.kernels_
    weights = np.asarray(model, dtype=float)
    if weights.ndim not in (3, 4, 5) or weights.size == 0:
        raise ValueError(
            "Expected one or more kernels as (n_kernels, *patch_shape, n_channels), "
            f"got shape {weights.shape}."
        )
    return weights


def _select_plane(kernel: NDArray, section: int | None, channel: int | None) -> tuple[NDArray, str]:
    """Return a kernel's plane with the most energy that the arguments allow, and its name."""
    kernel = kernel.reshape((1,) * (4 - kernel.ndim) + kernel.shape)
    energies = np.sum(kernel**2, axis=(1, 2))
    if section is None:
        section = int((energies.max(axis=1) if channel is None else energies[:, channel]).argmax())
    if channel is None:
        channel = int(energies[section].argmax())
    names = zip((f"section {section}", f"channel {channel}"), energies.shape, strict=True)
    return kernel[section, :, :, channel], ", ".join(name for name, n in names if n > 1)


def _crop_margins(planes: NDArray) -> NDArray:
    """Trim equal margins while the rest holds 97% of the average kernel's energy."""
    energies = planes**2
    totals = np.maximum(energies.sum(axis=(1, 2), keepdims=True), 1e-300)
    energy_fractions = np.sum(energies / totals, axis=0)
    height, width = energy_fractions.shape
    for margin in range(max((min(height, width) - 7) // 2, 0), 0, -1):
        if energy_fractions[margin:-margin, margin:-margin].sum() >= 0.97 * energy_fractions.sum():
            return planes[:, margin:-margin, margin:-margin]
    return planes
