"""AdamW (Loshchilov and Hutter, 2019) in NumPy. ``optimizers.pxd`` has the compiled version."""

import math

import numpy as np
from numpy.typing import NDArray

_FIRST_MOMENT_DECAY = 0.9
_SECOND_MOMENT_DECAY = 0.99


class AdamW:
    """Updates an array of parameters in place, with beta1 = 0.9 and beta2 = 0.99.

    Parameters
    ----------
    parameters : ndarray
        The floating-point array to optimize.
    weight_decay : float
        Each step multiplies the parameters by ``1 - learning_rate * weight_decay``.
    epsilon : float
        Added to the denominator. It is also added to each gradient, which keeps the moments of
        dead units from becoming slow, subnormal numbers.
    """

    def __init__(self, parameters: NDArray, weight_decay: float, epsilon: float) -> None:
        self.parameters = parameters
        self.weight_decay = weight_decay
        self.epsilon = epsilon
        self.step_count = 0
        # The moments are decayed sums, not means: the factors 1 - beta1 and sqrt(1 - beta2) that
        # would convert them are equal, and cancel.
        self._first_moment = np.zeros_like(parameters)
        self._second_moment = np.zeros_like(parameters)
        self._scratch = np.empty_like(parameters)

    def apply_gradient(self, gradient: NDArray, learning_rate: float) -> None:
        """Take one step. ``gradient`` has the parameters' shape, and is not modified."""
        self.step_count += 1
        scratch = np.add(gradient, self.epsilon, out=self._scratch)
        self._first_moment *= _FIRST_MOMENT_DECAY
        self._first_moment += scratch
        self._second_moment *= _SECOND_MOMENT_DECAY
        self._second_moment += np.square(scratch, out=scratch)

        denominator = np.sqrt(self._second_moment, out=scratch)
        denominator += self.epsilon
        update = np.divide(self._first_moment, denominator, out=scratch)
        first_correction = 1 - _FIRST_MOMENT_DECAY**self.step_count
        second_correction = 1 - _SECOND_MOMENT_DECAY**self.step_count
        update *= learning_rate * math.sqrt(second_correction) / first_correction
        self.parameters *= 1 - learning_rate * self.weight_decay
        self.parameters -= update
