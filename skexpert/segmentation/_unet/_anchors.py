"""The choice of the labeled pixels around which training patches are sampled."""

import numpy as np
from numpy.typing import NDArray


class AnchorSampler:
    """Samples labeled pixels, some of them among the recent ones whose patches had large errors.

    Parameters
    ----------
    pixels : ndarray
        Flat indices into the training data.
    weights : ndarray
        Each pixel's relative probability.
    replay_fraction : float
        The fraction of anchors that are drawn from the previous ones, in proportion to the errors.
    rng : Generator
    """

    def __init__(
        self, pixels: NDArray, weights: NDArray, replay_fraction: float, rng: np.random.Generator
    ) -> None:
        self.pixels = pixels
        self.probabilities = weights / weights.sum(dtype=np.float64)
        self.replay_fraction = replay_fraction
        self.rng = rng
        self.recent_anchors = pixels[:1]
        self.recent_errors = np.zeros(1)

    def sample_anchors(self, count: int) -> NDArray:
        """Return ``count`` flat indices."""
        anchors = self.rng.choice(self.pixels, count, p=self.probabilities)
        total_error = self.recent_errors.sum()
        if total_error > 0:
            replayed = self.rng.choice(
                self.recent_anchors, count, p=self.recent_errors / total_error
            )
            anchors = np.where(self.rng.random(count) < self.replay_fraction, replayed, anchors)
        return anchors

    def record_errors(self, anchors: NDArray, errors: NDArray) -> None:
        """Store the errors of the patches around the latest ``anchors``."""
        self.recent_anchors = anchors
        self.recent_errors = errors.astype(np.float64)
