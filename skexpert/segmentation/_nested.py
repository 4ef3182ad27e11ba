"""Parameters that a wrapper shares with the estimators inside it."""

from typing import Any

from sklearn.base import clone

from .._core.composition import is_skexpert_estimator, iter_estimators


def clone_with_defaults(estimator: Any, random_state: int | None, verbose: int) -> Any:
    """Clone an estimator, a list or None; pass ``random_state`` and ``verbose`` to its parts."""
    estimator = None if estimator is None else clone(estimator)
    for part in iter_estimators(estimator):
        if getattr(part, "random_state", 0) is None:
            part.random_state = random_state
        if verbose and is_skexpert_estimator(part) and hasattr(part, "verbose"):
            part.verbose = verbose
    return estimator


def disable_progress(estimator: Any) -> Any:
    """Set ``verbose=0`` throughout a fitted estimator, so that only its wrapper's counts."""
    for part in iter_estimators(estimator):
        if is_skexpert_estimator(part) and hasattr(part, "verbose"):
            part.verbose = 0
    return estimator


def find_parameter(estimator: Any, name: str) -> tuple[str | None, Any]:
    """Return the full name and value of the least deeply nested parameter called ``name``."""
    params = estimator.get_params()
    keys = [key for key in params if key.rpartition("__")[2] == name]
    key = min(keys, key=lambda key: key.count("__"), default=None)
    return key, params.get(key)


def clone_with_parameters(estimator: Any, **values: Any) -> Any:
    """Clone an estimator, and set those of the parameters that `find_parameter` finds in it."""
    keys = {name: find_parameter(estimator, name)[0] for name in values}
    return clone(estimator).set_params(**{key: values[name] for name, key in keys.items() if key})
