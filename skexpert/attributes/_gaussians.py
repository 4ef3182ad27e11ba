"""Each class as a Gaussian over attribute strengths."""

import numpy as np
from numpy.typing import NDArray
from scipy.stats import Covariance, multivariate_normal

from ._statements import Statement, estimate_strength_interval

#: Shrinkage of a class's covariance: the weight of the pooled covariance, in samples.
_POOLED_SAMPLES = 30
#: This fraction of each attribute's variance is added to keep covariances invertible.
_RIDGE = 1e-3
#: The prior covariance of unseen class means, as a multiple of that of the known class means.
_PRIOR_VARIANCE_FACTOR = 2


def fit_gaussians(strengths: NDArray, codes: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """Return the known classes' means and covariances, and their pooled covariance."""
    groups = [strengths[codes == code] for code in range(codes.max() + 1)]
    means = np.array([group.mean(axis=0) for group in groups])
    scatters = np.array([(g - m).T @ (g - m) for g, m in zip(groups, means, strict=True)])
    degrees_of_freedom = np.bincount(codes)[:, np.newaxis, np.newaxis] - 1
    pooled = scatters.sum(axis=0) / max(degrees_of_freedom.sum(), 1)
    covariances = (scatters + _POOLED_SAMPLES * pooled) / (degrees_of_freedom + _POOLED_SAMPLES)
    variances = strengths.var(axis=0)
    ridge = _RIDGE * np.diag(np.where(variances > 0, variances, 1))
    return means, covariances + ridge, pooled + ridge


def estimate_unseen_class_gaussian(
    statements: list[Statement], ranks: NDArray, means: NDArray, pooled: NDArray
) -> tuple[NDArray, NDArray]:
    """Return the mean and covariance of a class that has only ``statements``.

    Correlated attributes confine real samples to a thin subspace, which a mean set per attribute
    misses. So the known classes give a Gaussian prior for the mean, the statements are noisy
    measurements of it, and the posterior covariance is added to the class's covariance.
    """
    center = means.mean(axis=0)
    prior = _PRIOR_VARIANCE_FACTOR * (means - center).T @ (means - center) / len(means) + pooled
    stated_attributes = sorted({statement.attribute for statement in statements})
    midpoints, widths = np.transpose(
        [
            estimate_strength_interval(
                [s for s in statements if s.attribute == a], ranks[a], means[:, a]
            )
            for a in stated_attributes
        ]
    )
    noise = np.diag(widths**2 / 12 + pooled.diagonal()[stated_attributes])
    kalman_gain = np.linalg.solve(
        prior[np.ix_(stated_attributes, stated_attributes)] + noise, prior[stated_attributes]
    ).T
    return center + kalman_gain @ (
        midpoints - center[stated_attributes]
    ), pooled + prior - kalman_gain @ prior[stated_attributes]


def compute_log_likelihoods(strengths: NDArray, means: NDArray, covariances: NDArray) -> NDArray:
    """Return each Gaussian's log density at ``strengths``, as (n_samples, n_classes)."""
    log_likelihoods = np.empty((len(strengths), len(means)))
    for index, factor in enumerate(np.linalg.cholesky(covariances)):
        log_likelihoods[:, index] = multivariate_normal.logpdf(
            strengths, means[index], Covariance.from_cholesky(factor)
        )
    return log_likelihoods
