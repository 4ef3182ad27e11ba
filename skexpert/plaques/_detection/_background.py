"""Estimators of a volume's background level and noise."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy import special


def compute_z_score(percentile: float) -> float:
    """Return the z-score of a standard Gaussian at ``percentile`` (0 to 100)."""
    return float(special.ndtri(percentile / 100))


def fit_robust_gaussian(values: NDArray) -> tuple[float, float]:
    """Estimate the mean and standard deviation from the 16th, 50th and 84th percentiles."""
    low, median, high = np.percentile(values, [16, 50, 84])
    return float(median), float(high - low) / 2


def fit_gaussian_laplace_mixture(values: NDArray) -> tuple[float, float]:
    """Fit a Gaussian-Laplace mixture by EM; return the Gaussian's mean and standard deviation.

    The Laplace component is initialized on the brightest 5%, and models plaques and heavy tails.
    """
    mean, std = fit_robust_gaussian(values)
    if not std:
        return mean, std
    x = np.sort((values.astype(float) - mean) / std)
    center = 0.0
    width = 1.0
    laplace_weight = 0.05
    weights = (np.arange(len(x)) >= int(0.95 * len(x))).astype(float)
    for _ in range(100):
        location = x[np.searchsorted(weights.cumsum(), weights.sum() / 2)]
        scale = max(np.average(np.abs(x - location), weights=weights), width)
        laplace = math.log(laplace_weight / (2 * scale)) - np.abs(x - location) / scale
        gaussian = math.log((1 - laplace_weight) / (width * math.sqrt(2 * math.pi)))
        weights = special.expit(laplace - gaussian + 0.5 * ((x - center) / width) ** 2)
        weights = weights.clip(1e-12, 1 - 1e-12)
        previous = (center, width)
        laplace_weight = min(weights.mean(), 0.5)
        center = np.average(x, weights=1 - weights)
        width = max(math.sqrt(np.average((x - center) ** 2, weights=1 - weights)), 1e-3)
        if math.dist(previous, (center, width)) < 1e-4:
            break
    return mean + center * std, width * std


def estimate_voxel_noise(differences: NDArray) -> float:
    """Return the noise's standard deviation, from absolute ``differences`` of neighbors."""
    if not differences.any():
        return 0.0
    return float(
        np.median(differences) / 0.954 or math.sqrt(np.square(differences, dtype=float).mean() / 2)
    )
