"""Root finding for priors: a coarse scan, then a bracketing method."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize

from ._prior import Prior

#: A scan that finds no crossing is repeated this many times at half its step.
_RESCAN_COUNT = 2
#: A bracket that shrinks to this fraction of its initial width contains a discontinuity.
_MIN_RELATIVE_WIDTH = 1e-4

#: A parameter's values, sorted, and the statistic at each.
type Curve = tuple[NDArray, NDArray]


class TuningError(ValueError):
    """No single value of a parameter meets its prior. The message lists the values seen.

    Attributes
    ----------
    prior : Prior
        The prior that was not met, with the bounds and scale that were searched.
    curve : (ndarray, ndarray)
        The parameter's values and the statistic at each; `skexpert.plot.tuning` plots them.
    history : dict of ndarray
        Every evaluation, as in `PriorFeedbackTuner.history_`.
    """

    prior: Prior
    curve: Curve
    history: dict[str, NDArray]


class Crossing(NamedTuple):
    """Where a scan meets the target; ``direction`` is 1 if rising, -1 if falling, else 0."""

    low: float
    high: float
    direction: int


class Solution(NamedTuple):
    """The parameters that meet their priors, and each parameter's curve and crossings."""

    params: dict[str, float]
    curves: dict[str, Curve]
    crossings: dict[str, list[Crossing]]


def solve_priors(
    priors: Sequence[Prior],
    evaluate: Callable[[dict[str, float]], dict[str, float]],
    fixed: dict[str, float],
    **options: Any,
) -> Solution:
    """Meet all ``priors`` by searching the last parameter, with the others solved at each value.

    Unlike coordinate descent, this converges however strongly the parameters interact. ``evaluate``
    returns the statistics, keyed by their priors' parameters.
    """
    if not priors:
        return Solution(fixed, {}, {})
    *inner_priors, prior = priors
    name = prior.parameter
    solved: dict[float, Solution] = {}
    failures: list[str] = []

    def statistic(value: float) -> float:
        try:
            solved[value] = solve_priors(inner_priors, evaluate, {**fixed, name: value}, **options)
        except TuningError as error:
            failures.append(f"At {name}={value:.4g}, an earlier prior fails: {error}")
            return math.nan
        return evaluate(solved[value].params)[name]

    line_search = _LineSearch(prior, statistic, failures)
    params, curves, crossings = solved[line_search.search(**options)]
    return Solution(
        params,
        {**curves, name: line_search.get_curve()},
        {**crossings, name: line_search.crossings},
    )


class _LineSearch:
    """The search along one parameter. Positions are its values, or their logarithms."""

    def __init__(
        self, prior: Prior, statistic: Callable[[float], float], failure_messages: list[str]
    ) -> None:
        self.crossings: list[Crossing] = []
        self._prior = prior
        self._statistic = statistic
        self._failure_messages = failure_messages
        self._evaluations: dict[float, float] = {}

    def search(self, n_scan: int, method: str, max_steps: int) -> float:
        """Return a value that meets the prior."""
        assert self._prior.bounds is not None
        low, high = (self._convert_to_position(end) for end in self._prior.bounds)
        for level in range(1 + _RESCAN_COUNT):
            for position in np.linspace(low, high, (n_scan - 1) * 2**level + 1):
                self._compute_residual(self._convert_to_value(position))
            self.crossings = self._find_crossings()
            if self._filter_crossings():
                break
        crossing = self._choose_crossing()
        if not (matching_values := self._find_matching_values(crossing)):
            self._refine_crossing(crossing, method, max_steps)
            matching_values = self._find_matching_values(crossing)
        # On a plateau, the middle is the farthest from where the result changes.
        errors = np.abs(
            [self._evaluations[value] - self._prior.target for value in matching_values]
        )
        best = np.flatnonzero(errors == errors.min())
        return matching_values[best[(len(best) - 1) // 2]]

    def get_curve(self) -> Curve:
        """Return the sorted parameter values evaluated so far, and the statistic at each."""
        values = sorted(self._evaluations)
        return np.array(values), np.array([self._evaluations[value] for value in values])

    def _convert_to_position(self, value: float) -> float:
        return math.log(value) if self._prior.scale == "log" else value

    def _convert_to_value(self, position: float) -> float:
        if self._prior.scale == "integer":
            return round(float(position))
        assert self._prior.bounds is not None
        low, high = self._prior.bounds
        value = math.exp(position) if self._prior.scale == "log" else position
        # Rounding removes the logarithm's error, so that a repeated value hits the cache.
        return float(min(max(float(f"{value:.12g}"), low), high))

    def _compute_residual(self, value: float) -> float:
        """Return the signed relative error: 0 within the tolerance, NaN where undefined."""
        if value not in self._evaluations:
            self._evaluations[value] = self._statistic(value)
        statistic = self._evaluations[value]
        target = self._prior.target
        if not math.isfinite(statistic):
            return math.nan
        if abs(statistic - target) <= self._prior.tolerance:
            return 0.0
        # Like a log ratio, this interpolates well between volumes or counts of different orders.
        return (statistic - target) / (abs(statistic) + abs(target) if target else 1)

    def _find_matching_values(self, crossing: Crossing) -> list[float]:
        inside = sorted(
            value for value in self._evaluations if crossing.low <= value <= crossing.high
        )
        return [value for value in inside if self._compute_residual(value) == 0]

    def _find_crossings(self) -> list[Crossing]:
        defined = [
            value for value in sorted(self._evaluations) if math.isfinite(self._evaluations[value])
        ]
        runs = itertools.groupby(defined, lambda value: int(np.sign(self._compute_residual(value))))
        padded = [(0, []), *((sign, list(values)) for sign, values in runs), (0, [])]
        crossings = []
        for i, (sign, values) in enumerate(padded[1:-1], 1):
            previous_sign = padded[i - 1][0]
            next_sign, next_values = padded[i + 1]
            if sign == 0:
                crossings.append(
                    Crossing(values[0], values[-1], int(np.sign(next_sign - previous_sign)))
                )
            elif next_sign == -sign:
                crossings.append(Crossing(values[-1], next_values[0], next_sign))
        return crossings

    def _filter_crossings(self) -> list[Crossing]:
        direction = {"rising": 1, "falling": -1}.get(self._prior.crossing)
        return [crossing for crossing in self.crossings if direction in (None, crossing.direction)]

    def _choose_crossing(self) -> Crossing:
        prior, eligible = self._prior, self._filter_crossings()
        defined = {
            statistic for statistic in self._evaluations.values() if math.isfinite(statistic)
        }
        if not defined:
            raise self._make_error(
                "is undefined at every value tried, as when there are no objects"
            )
        if len(set(self._evaluations.values())) == 1:
            raise self._make_error("is the same at every value tried, so it cannot choose one")
        if not self.crossings:
            relation = "above" if min(defined) > prior.target else "below"
            raise self._make_error(
                f"stays {relation} its target, between {min(defined):.4g} and {max(defined):.4g}",
                "Check the target and its unit, or widen the bounds.",
            )
        if not eligible:
            raise self._make_error(f"is nowhere {prior.crossing} through its target")
        if len(eligible) > 1 and prior.crossing not in ("first", "last"):
            intervals = ", ".join(f"{low:.4g} to {high:.4g}" for low, high, _ in eligible)
            raise self._make_error(
                f"is ambiguous: it meets its target {len(eligible)} times, at {intervals}",
                "Narrow the bounds to one of them, or choose with the Prior's crossing.",
            )
        return eligible[-1 if prior.crossing == "last" else 0]

    def _refine_crossing(self, crossing: Crossing, method: str, max_steps: int) -> None:
        def residual(position: float) -> float:
            value = self._convert_to_value(position)
            if math.isnan(error := self._compute_residual(value)):
                raise self._make_error(
                    f"is undefined at {value:.6g}, where it should cross its target"
                )
            return error

        low, high = (
            self._convert_to_position(crossing.low),
            self._convert_to_position(crossing.high),
        )
        width = 0.5 if self._prior.scale == "integer" else _MIN_RELATIVE_WIDTH * (high - low)
        solver = {"brent": optimize.brentq, "bisect": optimize.bisect}[method]
        _, result = solver(
            residual, low, high, xtol=width, maxiter=max_steps, full_output=True, disp=False
        )
        if self._find_matching_values(crossing):
            return
        left, right, _ = next(c for c in self._find_crossings() if c.low >= crossing.low)
        jump_description = (
            f"from {self._evaluations[left]:.4g} at {left:.8g} "
            f"to {self._evaluations[right]:.4g} at {right:.8g}"
        )
        if result.converged:
            raise self._make_error(
                f"does not converge: it jumps over its target, {jump_description}",
                "Widen the Prior's rtol or atol, or give more data.",
            )
        raise self._make_error(
            f"does not converge in max_steps={max_steps}: it goes {jump_description}"
        )

    def _make_error(self, problem: str, advice: str = "") -> TuningError:
        prior = self._prior
        evaluations = ", ".join(f"{x:.4g}: {y:.4g}" for x, y in zip(*self.get_curve(), strict=True))
        error = TuningError(
            f"Cannot tune {prior.parameter} to a target of {prior.target:.4g} +/- "
            f"{prior.tolerance:.2g}: {prior.statistic_name} {problem}. {advice}".rstrip()
            + "\n".join(
                [
                    f"\nValues seen ({prior.parameter}: statistic): {evaluations}",
                    *self._failure_messages[:1],
                ]
            )
        )
        error.prior, error.curve = prior, self.get_curve()
        return error
