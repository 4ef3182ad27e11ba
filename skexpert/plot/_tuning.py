"""A tuner's search: each statistic as a function of its parameter."""

from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from ..plaques import PlaqueDetector
from ..priors import Prior, TuningError, mean_object_volume
from ._figure import ensure_figure, import_matplotlib


def tuning(tuner: Any, *, figure: Any = None) -> Any:
    """Plot each prior's statistic against its parameter, with the target and the value chosen.

    Crosses on the lower edge mark values where the statistic is undefined.

    Parameters
    ----------
    tuner : fitted PriorFeedbackTuner or PlaqueDetector, or TuningError
        An error shows the search that failed.
    figure : matplotlib Figure or SubFigure, optional
        The figure to plot in. By default, a new pyplot figure.

    Returns
    -------
    matplotlib Figure or SubFigure
        The figure.
    """
    best_params: dict[str, float]
    if isinstance(tuner, TuningError):
        priors = [tuner.prior]
        curves = {tuner.prior.parameter: tuner.curve}
        best_params = {}
    elif isinstance(tuner, PlaqueDetector):
        priors, curves, best_params = _get_threshold_search(tuner)
    else:
        check_is_fitted(tuner)
        priors = tuner.priors_
        curves = tuner.curves_
        best_params = tuner.best_params_
    figure = ensure_figure(figure, (4.8 * len(priors), 3.4))
    for ax, prior in zip(figure.subplots(1, len(priors), squeeze=False)[0], priors, strict=True):
        values, statistics = curves[prior.parameter]
        is_defined = np.isfinite(statistics)
        ax.plot(
            values, np.where(is_defined, statistics, np.nan), "o-", markersize=4, label="evaluated"
        )
        if not is_defined.all():
            edge = {"transform": ax.get_xaxis_transform(), "clip_on": False}
            ax.plot(values[~is_defined], 0 * values[~is_defined], "kx", label="undefined", **edge)
        ax.axhline(prior.target, color="#009e73", linestyle="--", label=f"target {prior.target:g}")
        band = prior.target - prior.tolerance, prior.target + prior.tolerance
        ax.axhspan(*band, color="#009e73", alpha=0.2, linewidth=0)
        if prior.parameter in best_params:
            chosen = best_params[prior.parameter]
            ax.axvline(chosen, color="#d55e00", linestyle=":", label=f"chosen {chosen:.4g}")
        if prior.scale == "log":
            ax.set_xscale("log")
            if values[-1] < 30 * values[0]:
                ax.set_xticks(np.geomspace(values[0], values[-1], 5))
                ax.xaxis.set_major_formatter("{x:.3g}")
                ax.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
        elif prior.scale == "integer":
            ax.xaxis.set_major_locator(import_matplotlib("ticker").MaxNLocator(integer=True))
        plotted_values = np.append(statistics[is_defined], prior.target)
        if 0 < 30 * plotted_values.min() < plotted_values.max():
            ax.set_yscale("log")
        ax.set_xlabel(prior.parameter, parse_math=False)
        ax.set_ylabel(prior.statistic_name.replace("_", " "), parse_math=False)
        ax.legend()
    return figure


def _get_threshold_search(
    detector: PlaqueDetector,
) -> tuple[list[Prior], dict[str, Any], dict[str, float]]:
    """Return a detector's threshold search as a tuner's priors, curves and best parameters."""
    check_is_fitted(detector)
    if (history := detector.history_) is None:
        raise ValueError(
            "The detector was not tuned: it was given a threshold, or found no plaque."
        )
    target = detector.plaque_volume
    prior = Prior("threshold", detector.bracket_, mean_object_volume, target, scale="log", rtol=0)
    order = np.argsort(history["param_threshold"])
    curve = history["param_threshold"][order], history["statistic_threshold"][order]
    best_params = {} if np.isnan(detector.threshold_) else {"threshold": detector.threshold_}
    return [prior], {"threshold": curve}, best_params
