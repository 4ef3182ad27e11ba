"""ImageJ's calibration functions, which convert stored levels to physical values."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray


class _Function(IntEnum):
    """The values of the ``cf`` entry in an ImageJ description."""

    STRAIGHT_LINE = 0
    QUADRATIC = 1
    CUBIC = 2
    QUARTIC = 3
    EXPONENTIAL = 4
    POWER = 5
    LOGARITHM = 6
    RODBARD = 7
    GAMMA_VARIATE = 8
    SHIFTED_LOGARITHM = 9
    INVERSE_RODBARD = 10
    EXPONENTIAL_WITH_OFFSET = 11
    GAUSSIAN = 12
    EXPONENTIAL_RECOVERY = 13
    OPTICAL_DENSITY = 21


#: ImageJ's substitute for the logarithm of zero.
_LOG_OF_ZERO = -1000


def compute_calibration_table(
    code: int, coefficients: Sequence[float], level_count: int, has_inverted_lut: bool
) -> NDArray | None:
    """Return the float32 value of each level, or None if ImageJ would apply no function."""
    levels = np.arange(level_count, dtype=float)
    if code == _Function.OPTICAL_DENSITY and level_count == 256:
        transmitted = 255 - levels if has_inverted_lut else levels
        return np.log10(255 / np.maximum(transmitted, 0.5)).astype(np.float32)
    if code not in _Function or code == _Function.OPTICAL_DENSITY or len(coefficients) < 2:
        return None
    with np.errstate(all="ignore"):
        return _evaluate_function(_Function(code), coefficients, levels).astype(np.float32)


def _evaluate_function(function: _Function, coefficients: Sequence[float], x: NDArray) -> NDArray:
    a, b, c, d, *_ = np.append(coefficients, [0, 0])
    match function:
        case _Function.EXPONENTIAL:
            return a * np.exp(b * x)
        case _Function.POWER:
            return a * x**b
        case _Function.LOGARITHM:
            return a * np.where(x == 0, _LOG_OF_ZERO, np.log(b * x))
        case _Function.RODBARD:
            return d + (a - d) / (1 + (x / c) ** b)
        case _Function.GAMMA_VARIATE:
            return np.where(x > a, b * (x - a) ** c * np.exp((a - x) / d), 0)
        case _Function.SHIFTED_LOGARITHM:
            return np.where(x > c, a + b * np.log(x - c), np.nan)
        case _Function.INVERSE_RODBARD:
            return np.where((a <= x) & (x < d), c * ((x - a) / (d - x)) ** (1 / b), 0)
        case _Function.EXPONENTIAL_WITH_OFFSET:
            return a * np.exp(-b * x) + c
        case _Function.GAUSSIAN:
            return a + (b - a) * np.exp(-((x - c) ** 2) / (2 * d**2))
        case _Function.EXPONENTIAL_RECOVERY:
            return a * (1 - np.exp(-b * x)) + c
        case _:
            degree = function + 1
            return np.polynomial.polynomial.polyval(x, coefficients[: degree + 1])
