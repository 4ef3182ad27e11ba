"""The meta-estimator that tunes parameters from priors."""

import inspect
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, MetaEstimatorMixin
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from .._core.composition import get_last_step, transform_to_last_step
from .._core.runtime.progress import report_progress
from .._core.sklearn_compat import HasMethods, Interval, StrOptions
from ._candidates import CandidateFitter, drop_cached_data
from ._memoization import enable_memoization
from ._prior import Prior, choose_scale
from ._search import TuningError, solve_priors


def _get_inner_estimator(tuner: Any) -> Any:
    """Return ``best_estimator_`` if ``tuner`` is fitted, and otherwise ``estimator``."""
    return vars(tuner).get("best_estimator_", tuner.estimator)


def _make_method_check(*names: str) -> Callable[[Any], bool]:
    """Return an `available_if` predicate: whether the inner estimator has any of ``names``."""
    return lambda tuner: any(hasattr(_get_inner_estimator(tuner), name) for name in names)


def _make_delegating_method(name: str) -> Any:
    """Return a method that calls the method ``name`` of ``best_estimator_``."""

    def method(self: Any, X: Any, *args: Any, **kwargs: Any) -> Any:
        check_is_fitted(self)
        return getattr(self.best_estimator_, name)(X, *args, **kwargs)

    method.__name__ = name
    method.__doc__ = f"""Call ``{name}`` of ``best_estimator_``.

    Parameters
    ----------
    X : object
        The input of the estimator.
    *args : tuple
        Passed to ``{name}``.
    **kwargs : dict
        Passed to ``{name}``.

    Returns
    -------
    object
        The result of ``{name}``.
    """
    return available_if(_make_method_check(name))(method)


class PriorFeedbackTuner(MetaEstimatorMixin, BaseEstimator):
    """Tune an estimator without labels, until statistics of its result have their known values.

    Each prior's parameter is scanned coarsely, because a statistic can meet its target more than
    once, and the crossing is then refined. That takes about ten fits for one prior. Several
    priors are met together by nesting their searches, the first innermost, so their numbers of
    fits multiply. A Pipeline's steps before the first tuned one run once.

    The tuner has the methods and fitted attributes of ``best_estimator_``.

    Parameters
    ----------
    estimator : estimator or Pipeline
        It takes tables or images. Fix its ``random_state``, for reproducible statistics.
    priors : Prior or list of Prior
        One per parameter to tune. All other parameters stay as they are.
    n_scan : int, default=7
        The number of values in the scan, both bounds included. Two crossings between neighboring
        values are missed. If the scan finds no crossing, it is made up to four times as fine.
    method : {"brent", "bisect"}, default="brent"
        How a crossing is refined. Brent's method interpolates, and bisects where that fails.
    max_steps : int, default=50
        The maximum number of steps of ``method`` for one crossing.
    verbose : int, default=0
        Whether to show progress bars.

    Attributes
    ----------
    best_params_ : dict
        The tuned parameters.
    best_statistics_ : dict
        By parameter, the value that its prior's statistic has with ``best_params_``.
    best_estimator_ : estimator
        A clone of ``estimator``, fitted with ``best_params_``.
    priors_ : list of Prior
        The priors, with the bounds and scales that were searched.
    history_ : dict of ndarray
        One row per fit, in order, with the columns ``param_<parameter>`` and
        ``statistic_<parameter>``. ``pandas.DataFrame`` takes it.
    curves_ : dict of (ndarray, ndarray)
        By parameter, the sorted values tried and the statistic at each, with earlier priors met
        and later ones' parameters at their best. `skexpert.plot.tuning` plots them.
    crossings_ : dict of list of (low, high, direction)
        By parameter, every interval in which the scan met the target. The direction is 1 where the
        statistic rises, -1 where it falls, and 0 where it only touches the target.

    Examples
    --------
    >>> from sklearn.cluster import DBSCAN
    >>> from sklearn.datasets import make_blobs
    >>> from skexpert import Prior, PriorFeedbackTuner
    >>> from skexpert.priors import foreground_fraction
    >>> X, _ = make_blobs(300, random_state=0)
    >>> prior = Prior("eps", (0.01, 10), foreground_fraction, 0.9)  # A tenth is noise.
    >>> labels = PriorFeedbackTuner(DBSCAN(), [prior]).fit_predict(X)
    >>> round(float((labels >= 0).mean()), 1)
    0.9
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "estimator": [HasMethods(["fit", "get_params", "set_params"])],
        "priors": [Prior, list, tuple],
        "n_scan": [Interval(Integral, 2, None, closed="left")],
        "method": [StrOptions({"brent", "bisect"})],
        "max_steps": [Interval(Integral, 1, None, closed="left")],
        "verbose": ["verbose"],
    }

    def __init__(
        self,
        estimator: Any,
        priors: Prior | Sequence[Prior],
        *,
        n_scan: int = 7,
        method: str = "brent",
        max_steps: int = 50,
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.priors = priors
        self.n_scan = n_scan
        self.method = method
        self.max_steps = max_steps
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None, **fit_params: Any) -> Self:
        """Find the parameters that meet the priors on ``X``.

        Parameters
        ----------
        X : array-like or sequence of images
            The input of the estimator.
        y : array-like, optional
            Only for the estimator's ``fit``; the statistics never see it.
        **fit_params : dict
            For the estimator's ``fit``.

        Returns
        -------
        PriorFeedbackTuner
            The fitted tuner.

        Raises
        ------
        skexpert.priors.TuningError
            If a target lies outside the bounds or is met at several values, if a statistic is
            undefined, or if it jumps over its target. The tuner is then unfitted.
        """
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        self._validate_params()
        priors = self._check_priors()
        with enable_memoization(), report_progress("Tuning", None, self.verbose):
            tuned_names = [prior.parameter for prior in priors]
            candidates = CandidateFitter(self.estimator, tuned_names, X, y, fit_params)
            priors = [self._resolve_prior(prior, candidates, X) for prior in priors]
            evaluations = _EvaluationCache(candidates, priors, X)
            options = {"n_scan": self.n_scan, "method": self.method, "max_steps": self.max_steps}
            try:
                params, curves, crossings = solve_priors(
                    priors, evaluations.evaluate, {}, **options
                )
            except TuningError as error:
                error.history = evaluations.build_history()
                raise
        self.best_params_ = {name: params[name] for name in tuned_names}
        self.best_statistics_ = evaluations.evaluate(params)
        self.best_estimator_ = drop_cached_data(evaluations.successes[evaluations.make_key(params)])
        self.priors_ = priors
        self.history_ = evaluations.build_history()
        self.curves_ = curves
        self.crossings_ = {
            name: [tuple(c) for c in intervals] for name, intervals in crossings.items()
        }
        return self

    def _check_priors(self) -> list[Prior]:
        priors = [self.priors] if isinstance(self.priors, Prior) else list(self.priors)
        if not priors or not all(isinstance(prior, Prior) for prior in priors):
            raise ValueError(f"priors must hold one or more Prior objects, got {self.priors!r}.")
        names, valid_params = [prior.parameter for prior in priors], self.estimator.get_params()
        for name in names:
            if name not in valid_params:
                nested = [key for key in valid_params if key.endswith(f"__{name}")]
                raise ValueError(
                    f"{type(self.estimator).__name__} has no parameter {name!r}. "
                    f"Choose from: {', '.join(nested or valid_params)}."
                )
            if names.count(name) > 1:
                raise ValueError(f"There are several priors for {name!r}: each needs its own.")
        return priors

    def _resolve_prior(self, prior: Prior, candidates: CandidateFitter, X: Any) -> Prior:
        """Return ``prior`` with its default bounds and automatic scale resolved."""
        path, _, name = prior.parameter.rpartition("__")
        owner = self.estimator.get_params()[path] if path else self.estimator
        bounds = prior.bounds
        scale = prior.scale
        if bounds is None:
            default_range = None
            if hasattr(owner, "_tuning_bounds") and owner is get_last_step(self.estimator):
                fitted, data = transform_to_last_step(candidates.fit({}), X)
                default_range = fitted._tuning_bounds(name, data)
            if default_range is None:
                raise ValueError(
                    f"{type(owner).__name__} has no default range for {name!r}: "
                    "give its Prior bounds."
                )
            bounds = default_range[:2]
            if scale == "auto" and len(default_range) > 2:
                scale = default_range[2]
        if scale == "auto":
            scale = choose_scale(bounds, owner, name)
        return replace(prior, bounds=bounds, scale=scale)

    predict = _make_delegating_method("predict")
    predict_proba = _make_delegating_method("predict_proba")
    predict_log_proba = _make_delegating_method("predict_log_proba")
    decision_function = _make_delegating_method("decision_function")
    score_samples = _make_delegating_method("score_samples")
    transform = _make_delegating_method("transform")
    inverse_transform = _make_delegating_method("inverse_transform")

    @available_if(_make_method_check("score"))
    def score(self, X: Any, y: Any = None, **params: Any) -> float:
        """Call ``score`` of ``best_estimator_``.

        Parameters
        ----------
        X : object
            The input of the estimator.
        y : object, optional
            The targets, which are passed to the estimator.
        **params : dict
            Passed to ``score``.

        Returns
        -------
        float
            The estimator's score.
        """
        check_is_fitted(self)
        return self.best_estimator_.score(X, y, **params)

    @available_if(lambda tuner: hasattr(get_last_step(_get_inner_estimator(tuner)), "measure"))
    def measure(self, X: Any, **params: Any) -> Any:
        """Call ``measure`` of ``best_estimator_``, or of its last step.

        Parameters
        ----------
        X : object
            The input of the estimator.
        **params : dict
            Passed to ``measure``.

        Returns
        -------
        object
            The result of ``measure``.
        """
        check_is_fitted(self)
        estimator, X = transform_to_last_step(self.best_estimator_, X)
        return estimator.measure(X, **params)

    @available_if(_make_method_check("predict", "fit_predict"))
    def fit_predict(self, X: Any, y: Any = None, **fit_params: Any) -> Any:
        """Tune on ``X`` and return its labels, reusing what tuning has computed.

        Parameters
        ----------
        X : object
            The input of the estimator.
        y : object, optional
            The targets, which are passed to the estimator.
        **fit_params : dict
            Passed to the estimator's ``fit``.

        Returns
        -------
        object
            The labels that ``best_estimator_`` gives ``X``.
        """
        with enable_memoization():
            best = self.fit(X, y, **fit_params).best_estimator_
            if hasattr(best, "predict"):
                return best.predict(X)
            if hasattr(get_last_step(best), "labels_"):
                return get_last_step(best).labels_
            return best.fit_predict(X, y, **fit_params)

    @available_if(_make_method_check("transform"))
    def fit_transform(self, X: Any, y: Any = None, **fit_params: Any) -> Any:
        """Tune on ``X`` and transform it.

        Parameters
        ----------
        X : object
            The input of the estimator.
        y : object, optional
            The targets, which are passed to the estimator.
        **fit_params : dict
            Passed to the estimator's ``fit``.

        Returns
        -------
        object
            ``X``, transformed by ``best_estimator_``.
        """
        with enable_memoization():
            return self.fit(X, y, **fit_params).transform(X)

    def __getattr__(self, name: str) -> Any:
        best = vars(self).get("best_estimator_")
        if best is not None and not name.startswith(("_", "set_", "fit", "partial_fit")):
            for source in (best, get_last_step(best)):
                if name.endswith("_") and name != "best_estimator_" and hasattr(source, name):
                    return getattr(source, name)
            if inspect.ismethod(method := getattr(best, name, None)):
                return method
        raise AttributeError(f"This {type(self).__name__} has no attribute {name!r}")

    def __sklearn_tags__(self) -> Tags:
        tags = deepcopy(get_tags(self.estimator))
        tags.requires_fit, tags.array_api_support = True, False
        return tags


class _EvaluationCache:
    """Fits and measures each candidate once, and retains those that meet every prior."""

    def __init__(self, candidates: CandidateFitter, priors: list[Prior], X: Any) -> None:
        self.successes: dict[tuple[float, ...], Any] = {}
        self._candidates = candidates
        self._X = X
        self._priors = {prior.parameter: prior for prior in priors}
        self._rows: dict[tuple[float, ...], dict[str, float]] = {}

    def make_key(self, params: dict[str, float]) -> tuple[float, ...]:
        return tuple(params[name] for name in self._priors)

    def evaluate(self, params: dict[str, float]) -> dict[str, float]:
        key = self.make_key(params)
        if key not in self._rows:
            fitted = self._candidates.fit(params)
            row = {name: self._measure(prior, fitted) for name, prior in self._priors.items()}
            if all(abs(row[name] - p.target) <= p.tolerance for name, p in self._priors.items()):
                self.successes[key] = fitted
            self._rows[key] = row
        return self._rows[key]

    def _measure(self, prior: Prior, fitted: Any) -> float:
        value = prior.statistic(fitted, self._X)
        if np.ndim(value) or np.asarray(value).dtype.kind not in "biuf":
            raise TypeError(
                f"For {prior.parameter!r}, {prior.statistic_name} must return one number, or NaN "
                f"where it is undefined, but returned {value!r:.80}."
            )
        return float(value)

    def build_history(self) -> dict[str, NDArray]:
        columns = {}
        for i, name in enumerate(self._priors):
            columns[f"param_{name}"] = np.array([key[i] for key in self._rows])
            columns[f"statistic_{name}"] = np.array([row[name] for row in self._rows.values()])
        return columns
