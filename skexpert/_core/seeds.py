"""Conversion of ``random_state`` parameters to random generators."""

import numpy as np
from sklearn.utils import check_random_state

from .typing import RandomStateLike


def make_generator(random_state: RandomStateLike) -> np.random.Generator:
    """Return a generator seeded from None, an integer or a RandomState, which it advances."""
    return np.random.default_rng(check_random_state(random_state).randint(2**31))
