"""Fitting of an estimator with many parameter values, with a Pipeline's earlier steps run once."""

from collections.abc import Collection
from copy import copy
from typing import Any

from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline


class _CachedStep(FrozenEstimator):
    """A fitted step that caches its output for one input."""

    def __init__(self, estimator: Any, cached_input: Any, result: Any) -> None:
        super().__init__(estimator)
        self.cached_input = cached_input
        self.cached_output = result

    def transform(self, X: Any, **params: Any) -> Any:
        return (
            self.cached_output if X is self.cached_input else self.estimator.transform(X, **params)
        )


class CandidateFitter:
    """Fits clones of an estimator that differ in the parameters ``tuned_names``."""

    def __init__(
        self,
        estimator: Any,
        tuned_names: Collection[str],
        X: Any,
        y: Any,
        fit_params: dict[str, Any],
    ) -> None:
        self._cached_steps: list[tuple[str, Any]] = []
        if isinstance(estimator, Pipeline):
            tuned_steps = {name.partition("__")[0] for name in tuned_names}
            first_tuned_index = next(
                (i for i, step in enumerate(estimator.steps) if step[0] in tuned_steps), 0
            )
            fit_params = dict(fit_params)
            for name, step in estimator.steps[:first_tuned_index]:
                if step not in (None, "passthrough"):
                    step_param_names = [key for key in fit_params if key.startswith(f"{name}__")]
                    single_step = Pipeline([(name, clone(step)), (f"{name}-end", "passthrough")])
                    result = single_step.fit_transform(
                        X, y, **{k: fit_params.pop(k) for k in step_param_names}
                    )
                    step, X = _CachedStep(single_step[0], X, result), result
                self._cached_steps.append((name, step))
            estimator = _replace_steps(estimator, estimator.steps[first_tuned_index:])
        self._estimator = estimator
        self._X = X
        self._y = y
        self._fit_params = fit_params

    def fit(self, params: dict[str, Any]) -> Any:
        """Return the whole estimator, fitted with these parameters."""
        fitted = clone(self._estimator).set_params(**params)
        fitted.fit(self._X, self._y, **self._fit_params)
        return (
            _replace_steps(fitted, [*self._cached_steps, *fitted.steps])
            if self._cached_steps
            else fitted
        )


def drop_cached_data(candidate: Any) -> Any:
    """Return ``candidate`` without the references to its training data in cached steps."""
    if not isinstance(candidate, Pipeline):
        return candidate
    steps = [
        (name, step.estimator if isinstance(step, _CachedStep) else step)
        for name, step in candidate.steps
    ]
    return _replace_steps(candidate, steps)


def _replace_steps(pipeline: Pipeline, steps: list[tuple[str, Any]]) -> Pipeline:
    """Return a shallow copy of ``pipeline`` with ``steps``."""
    pipeline = copy(pipeline)
    pipeline.steps = steps
    return pipeline
