"""Rejecting pixel values that cannot be processed as float32."""

import numpy as np
from numpy.typing import NDArray

from .exceptions import SampleError

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def check_finite(values: NDArray, name: str) -> None:
    """Raise `SampleError` if ``values`` holds NaN, infinity or a value that overflows float32."""
    if values.dtype.kind != "f":
        return
    max_magnitude = max(-float(values.min()), float(values.max()))
    if np.isnan(max_magnitude):
        raise SampleError(f"{name} contains NaN.", name)
    if max_magnitude > _FLOAT32_MAX:
        raise SampleError(f"{name} contains infinity or a value too large for float32.", name)
