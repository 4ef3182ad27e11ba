"""A test segmenter, in a separate module so that worker processes can import it."""

import time
import uuid
from pathlib import Path

import numpy as np
from sklearn.base import BaseEstimator


class FitLoggingSegmenter(BaseEstimator):
    """A third-party segmenter that logs the images of each fit to a file in ``directory``."""

    def __init__(self, directory, gain=4.0):
        self.directory = directory
        self.gain = gain

    def fit(self, X, y):
        self.seen_ = [int(x[0, 0]) for x in X]
        (Path(self.directory) / uuid.uuid4().hex).write_text(str(self.seen_))
        time.sleep(0.3)  # Lets the other worker start while this fit runs.
        self.classes_ = np.array([0, 1])
        return self

    def predict_proba(self, X):
        maps = [(1 + np.tanh(self.gain * (np.asarray(x) - 0.5) / 2)) / 2 for x in X]
        return [np.stack([1 - p, p], axis=-1) for p in maps]
