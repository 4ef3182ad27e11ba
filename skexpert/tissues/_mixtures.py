"""Gaussian mixtures of the tissues' intensities."""

import warnings

import numpy as np
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from sklearn.utils import gen_batches

from .._core.lazy.regions import divide_rounding_up
from .._core.runtime.threads import limit_library_threads, map_in_threads
from . import _densities
from ._training_data import TrainingData

#: Per component: its "mean", the upper Cholesky "factor" of its precision, its "weight" among
#: all components, and the index of its "class".
type Mixtures = dict[str, NDArray]

#: Added to each variance, in squared spans: a fifth of the brain's standard deviation, squared.
_VARIANCE_REGULARIZATION = 1e-3
#: Intensities are clipped this many spans from the center, so that covariances stay invertible.
_MAX_DEVIATION = 1e3
_MAX_VOXELS_PER_CLASS = 10_000
_MIN_VOXELS_PER_COMPONENT = 20
#: The number of one patient's voxels to which the Gaussians are adapted.
_MAX_ADAPTATION_VOXELS = 2**15
_BATCH_VOXEL_COUNT = 2**15


def fit_mixtures(data: TrainingData, n_components: int, rng: np.random.Generator) -> Mixtures:
    """Fit a mixture to each tissue; one with few voxels gets fewer components."""
    centers, spans = data.compute_channel_ranges()
    parts = []
    for tissue_index, prior in enumerate(data.prior):
        rows = rng.permutation(data.intensities[data.y == tissue_index])[:_MAX_VOXELS_PER_CLASS]
        rows = ((rows - centers) / spans).clip(-_MAX_DEVIATION, _MAX_DEVIATION)
        component_count = np.clip(len(rows) // _MIN_VOXELS_PER_COMPONENT, 1, n_components)
        mixture = GaussianMixture(
            component_count, reg_covar=_VARIANCE_REGULARIZATION, random_state=rng.integers(2**31)
        )
        # Equal voxels leave components empty, which is harmless.
        with limit_library_threads(1), warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            mixture.fit(rows if len(rows) > 1 else rows.repeat(2, axis=0))
        parts.append(
            {
                "mean": mixture.means_ * spans + centers,
                "factor": mixture.precisions_cholesky_ / spans[:, np.newaxis],
                "weight": mixture.weights_ * prior,
                "class": np.full(component_count, tissue_index),
            }
        )
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def fit_adapted_mixtures(
    rows: NDArray, probabilities: NDArray, spans: NDArray, bounds: tuple[NDArray, NDArray]
) -> Mixtures:
    """Fit one Gaussian per tissue to one patient, weighting voxels by squared ``probabilities``.

    Intensities are clipped to ``bounds``, so that no hot voxel dominates a variance.
    """
    step = divide_rounding_up(len(rows), _MAX_ADAPTATION_VOXELS)
    low, high = (bound[:, np.newaxis] for bound in bounds)
    columns = np.ascontiguousarray(rows[::step].T, np.float64).clip(low, high)
    weights = np.ascontiguousarray(probabilities[::step].T, np.float64) ** 2
    # The floor makes a tissue that was not detected as broad as the brain, and very rare.
    weights = weights / weights.sum(axis=0) + 1e-5
    regularization = np.diag(_VARIANCE_REGULARIZATION * spans**2)
    with limit_library_threads(1, "blas"):
        means = weights @ columns.T / weights.sum(axis=1, keepdims=True)
        covariances = [np.cov(columns, aweights=row, ddof=0) + regularization for row in weights]
    return {
        "mean": means,
        "factor": np.linalg.inv(np.linalg.cholesky(covariances)).transpose(0, 2, 1),
        "weight": weights.mean(axis=1),
        "class": np.arange(len(weights)),
    }


def write_posteriors(
    mixtures: Mixtures, pixels: NDArray, rows: NDArray, out: NDArray, n_threads: int
) -> None:
    """Write the posteriors of the float32 ``pixels[rows]`` to ``out[rows]``."""
    factors = mixtures["factor"]
    log_scales = np.log(mixtures["weight"]) + np.log(factors.diagonal(axis1=1, axis2=2)).sum(axis=1)
    means = np.ascontiguousarray(mixtures["mean"], np.float32)
    factors = np.ascontiguousarray(factors, np.float32)
    log_scales = log_scales.astype(np.float32)
    class_indices = mixtures["class"].astype(np.int32)

    def write_batch(batch: slice) -> None:
        _densities.write_posteriors(
            pixels, rows[batch], means, factors, log_scales, class_indices, out
        )

    map_in_threads(
        write_batch, gen_batches(len(rows), _BATCH_VOXEL_COUNT) if len(rows) else [], n_threads
    )


def compute_posteriors(mixtures: Mixtures, pixels: NDArray, n_threads: int) -> NDArray:
    """Return the posteriors of float32 pixels, as (n_pixels, n_classes)."""
    out = np.empty((len(pixels), mixtures["class"].max() + 1), np.float32)
    write_posteriors(mixtures, pixels, np.arange(len(pixels)), out, n_threads)
    return out
