"""Samples in the poses that a TI-pooling network prefers."""

import math
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import check_scalar

from .._core.composition import transform_to_last_step
from .._core.learning.patches import convert_to_patches
from .._core.sklearn_compat import safe_indexing
from ..networks import TIPoolingNet
from ._figure import ensure_figure


def canonical_poses(
    model: Any, X: ArrayLike, *, max_samples: int = 20, n_columns: int = 10, figure: Any = None
) -> Any:
    """Plot samples, and under each the transformed copy that a `TIPoolingNet` selects.

    Volumes show their middle section. Three channels are plotted as colors, others as their mean.

    Parameters
    ----------
    model : fitted TIPoolingNet
        It may be the last step of a Pipeline, or inside a search.
    X : array-like
        Samples, as for ``model.predict``.
    max_samples : int, default=20
        The number of leading samples to plot.
    n_columns : int, default=10
        The number of samples per row.
    figure : matplotlib Figure or SubFigure, optional
        The figure to plot in. By default, a new pyplot figure.

    Returns
    -------
    matplotlib Figure or SubFigure
        The figure.
    """
    check_scalar(max_samples, "max_samples", Integral, min_val=1)
    check_scalar(n_columns, "n_columns", Integral, min_val=1)
    X = safe_indexing(X, slice(max_samples))
    model, X = transform_to_last_step(model, X)
    if not isinstance(model, TIPoolingNet):
        raise TypeError(f"Only a TIPoolingNet has canonical poses; got {type(model).__name__}.")
    canonical_views = model._compute_canonical_views(X)
    predicted = model.predict(X)
    if canonical_views.ndim < 4:
        raise ValueError("Poses can be plotted for 2-D and 3-D samples, but these are 1-D signals.")
    inputs = convert_to_patches(*model._check_samples(X))

    n_columns = min(n_columns, len(inputs))
    n_rows = math.ceil(len(inputs) / n_columns)
    figure = ensure_figure(figure, (max(0.9 * n_columns, 5), 0.5 + 2 * n_rows))
    axes = figure.subplots(2 * n_rows, n_columns, squeeze=False).reshape(n_rows, 2, n_columns)
    pairs = axes.swapaxes(1, 2).reshape(-1, 2)
    for pair, *images, label in zip(pairs, inputs, canonical_views, predicted, strict=False):
        for ax, image in zip(pair, images, strict=True):
            ax.imshow(
                _normalize_middle_section(image),
                cmap="gray",
                vmin=0,
                vmax=1,
                interpolation="nearest",
            )
            ax.set(xticks=[], yticks=[])
        pair[0].set_title(str(label), fontsize="small", pad=2, parse_math=False)
    for upper, lower in axes[:, :, 0]:
        upper.set_ylabel("given", fontsize="small")
        lower.set_ylabel("canonical", fontsize="small")
    for ax in pairs[len(inputs) :].ravel():
        ax.remove()
    figure.suptitle("Predicted classes and canonical poses")
    return figure


def _normalize_middle_section(sample: NDArray) -> NDArray:
    """Return the middle section of ``sample`` as gray or RGB values from 0 to 1."""
    plane = sample[len(sample) // 2] if sample.ndim == 4 else sample
    plane = plane if plane.shape[-1] == 3 else plane.mean(axis=-1)
    return (plane - plane.min()) / (np.ptp(plane) or 1)
