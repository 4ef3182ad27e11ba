"""The expected value of a statistic of a result, and the parameter that is tuned to meet it."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields
from numbers import Integral, Real
from typing import Any

from .._core.sklearn_compat import Interval, StrOptions, validate_parameter_constraints

_CONSTRAINTS = {
    "parameter": [str],
    "bounds": ["array-like", None],
    "statistic": [callable],
    "target": [Interval(Real, -math.inf, math.inf, closed="neither")],
    "scale": [StrOptions({"auto", "linear", "log", "integer"})],
    "rtol": [Interval(Real, 0, None, closed="left")],
    "atol": [Interval(Real, 0, None, closed="left")],
    "crossing": [StrOptions({"only", "first", "last", "rising", "falling"})],
}


@dataclass(frozen=True, repr=False)
class Prior:
    """The value that a statistic of the result should have, and the parameter to tune for it.

    Parameters
    ----------
    parameter : str
        As ``set_params`` takes it: ``"eps"``, or ``"dbscan__eps"`` in a Pipeline.
    bounds : (low, high) or None
        The range to search, ends included. None asks the estimator, as `PlaqueDetector` knows
        the range for its threshold.
    statistic : callable
        ``statistic(fitted_estimator, X)`` gives a number, or NaN where it is undefined.
        `skexpert.priors` has common ones.
    target : float
        What the statistic should be.
    scale : {"auto", "linear", "log", "integer"}, default="auto"
        How values are spread between the bounds. "auto" is "integer" if the bounds are integers
        and the estimator takes no fractions there, "log" if they are positive and at least a
        factor of 10 apart, and otherwise "linear".
    rtol : float, default=0.02
        The tolerance, as a fraction of the target.
    atol : float, default=0
        The absolute tolerance. The target is met within ``atol + rtol * abs(target)``.
    crossing : {"only", "first", "last", "rising", "falling"}, default="only"
        Which to take if the statistic meets the target at several values: the one at the lowest
        or highest value of the parameter, or the one where the statistic rises or falls. With
        "only", several are an error.

    Examples
    --------
    >>> from skexpert import Prior
    >>> from skexpert.priors import object_count
    >>> Prior("eps", (0.01, 10), object_count, 3)
    Prior('eps', (0.01, 10), object_count, 3)
    """

    parameter: str
    bounds: tuple[float, float] | None
    statistic: Callable[[Any, Any], float]
    target: float
    _: KW_ONLY
    scale: str = "auto"
    rtol: float = 0.02
    atol: float = 0.0
    crossing: str = "only"

    def __post_init__(self) -> None:
        validate_parameter_constraints(_CONSTRAINTS, vars(self), "Prior")
        if self.bounds is not None:
            object.__setattr__(self, "bounds", tuple(self.bounds))
            self._check_bounds(self.bounds)

    def _check_bounds(self, bounds: tuple[Any, ...]) -> None:
        context = f"for {self.parameter!r}, got {bounds}."
        is_finite = all(isinstance(end, Real) and math.isfinite(end) for end in bounds)
        if len(bounds) != 2 or not is_finite or bounds[0] >= bounds[1]:
            raise ValueError(f"bounds must be two finite numbers, the lower first, {context}")
        if self.scale == "log" and bounds[0] <= 0:
            raise ValueError(f"scale='log' needs positive bounds {context}")
        if self.scale == "integer" and any(end % 1 for end in bounds):
            raise ValueError(f"scale='integer' needs integer bounds {context}")

    @property
    def tolerance(self) -> float:
        """The maximum absolute difference between the statistic and the target."""
        return self.atol + self.rtol * abs(self.target)

    @property
    def statistic_name(self) -> str:
        """The name of the statistic in messages and plots."""
        function = getattr(self.statistic, "func", self.statistic)
        name = getattr(function, "__name__", type(function).__name__)
        return "the statistic" if name == "<lambda>" else name

    def __repr__(self) -> str:
        name = getattr(self.statistic, "__name__", None) or repr(self.statistic)
        options = "".join(
            f", {field.name}={getattr(self, field.name)!r}"
            for field in fields(self)
            if field.kw_only and getattr(self, field.name) != field.default
        )
        return f"Prior({self.parameter!r}, {self.bounds!r}, {name}, {self.target!r}{options})"


def choose_scale(bounds: tuple[float, float], owner: Any, name: str) -> str:
    """Return what ``scale="auto"`` means for the parameter ``name`` of the estimator ``owner``."""
    low, high = bounds
    if (
        isinstance(low, Integral)
        and isinstance(high, Integral)
        and _is_integer_parameter(owner, name)
    ):
        return "integer"
    return "log" if 0 < 10 * low <= high else "linear"


def _is_integer_parameter(owner: Any, name: str) -> bool:
    """Return whether ``name`` is an integer parameter, so that (1, 10) also suits a real one."""
    constraints = getattr(owner, "_parameter_constraints", {}).get(name)
    if not isinstance(constraints, list):
        return not isinstance(getattr(owner, name, None), float)
    constraint_types = [getattr(constraint, "type", constraint) for constraint in constraints]
    return Integral in constraint_types or Real not in constraint_types
