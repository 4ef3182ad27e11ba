"""One-vs-rest kernel ridge regression, which scores how much a sample resembles each class."""

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.utils import gen_batches

#: The number of training samples that the regression keeps, divided equally among the classes.
_MAX_SAMPLES = 512
#: With many classes, each still keeps this number of samples.
_MIN_SAMPLES_PER_CLASS = 4
#: Added to the diagonal of the kernel matrix, which is 1.
_RIDGE = 0.1
#: The number of samples whose kernel values are in memory at a time.
_BATCH_SIZE = 1024


def select_kernel_samples(codes: NDArray) -> NDArray:
    """Return the indices of a bounded number of samples, evenly spaced within each class."""
    n_classes = codes.max() + 1
    max_count = max(_MAX_SAMPLES // n_classes, _MIN_SAMPLES_PER_CLASS)
    selections = []
    for code in range(n_classes):
        indices = np.flatnonzero(codes == code)
        count = min(max_count, len(indices))
        selections.append(indices[np.arange(count) * len(indices) // count])
    return np.concatenate(selections)


def _compute_kernel(X: NDArray, samples: NDArray, bandwidth: float) -> NDArray:
    """Return the Gaussian kernel matrix. Centering keeps distances accurate far from the origin."""
    return rbf_kernel((X - samples[0]) / bandwidth, (samples - samples[0]) / bandwidth, gamma=1)


def compute_kernel_scores(
    X: NDArray, samples: NDArray, bandwidth: float, coefficients: NDArray
) -> NDArray:
    """Return the regression's outputs for ``X``, with one column per column of ``coefficients``."""
    batches = gen_batches(len(X), _BATCH_SIZE)
    return np.concatenate(
        [_compute_kernel(X[batch], samples, bandwidth) @ coefficients for batch in batches]
    )


class ClassKernelRidge:
    """A regression of the one-hot ``codes`` on ``samples``. Far from all samples it returns 0."""

    def __init__(self, samples: NDArray, codes: NDArray) -> None:
        self.samples = samples
        self.codes = codes
        self.bandwidth = float(np.sqrt(samples.var(axis=0).sum())) or 1.0
        self.kernel = _compute_kernel(samples, samples, self.bandwidth)
        self.inverse = np.linalg.inv(self.kernel + _RIDGE * np.eye(len(samples)))
        self.targets = np.eye(codes.max() + 1)[codes]
        self.coefficients = self.inverse @ self.targets

    def predict_without_class(self, code: int) -> NDArray:
        """Return the samples' leave-one-out outputs from a regression without the class ``code``.

        The result has shape (n_samples, n_classes), and the column ``code`` is 0.
        """
        is_removed = self.codes == code
        is_kept = ~is_removed
        cross_block = self.inverse[np.ix_(is_removed, is_kept)]
        removed_block = self.inverse[np.ix_(is_removed, is_removed)]
        # The Schur complement is the inverse for the remaining samples.
        inverse = self.inverse[np.ix_(is_kept, is_kept)]
        inverse -= cross_block.T @ np.linalg.solve(removed_block, cross_block)
        coefficients = inverse @ self.targets[is_kept]
        outputs = np.empty_like(self.targets)
        outputs[is_kept] = self.targets[is_kept] - coefficients / inverse.diagonal()[:, np.newaxis]
        outputs[is_removed] = self.kernel[np.ix_(is_removed, is_kept)] @ coefficients
        return outputs
