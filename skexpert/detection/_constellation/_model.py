"""One class's constellation: its likelihood ratio, and the two steps of EM.

A part's *location* is its y, x and log radius. In a landmark's *frame*, that is its offset in the
landmark's radii, and its log radius minus the landmark's. Bit p of a visibility *pattern* is set if
part p is visible. The landmark of a hypothesis is its first visible part, so each part has a
Gaussian over the locations of the others in its frame.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp, softmax

from ..._core.runtime.threads import raise_if_cancelled
from ._hypothesis_search import search_hypotheses
from ._regions import Clutter, EncodedRegions, compute_gaussian_weights

#: Each part considers this many of an image's regions: those most similar in appearance.
N_CANDIDATES = 32
#: A part lies within this squared Mahalanobis distance of where the landmark expects it. That cuts
#: 0.02% off its Gaussian.
MAX_SQUARED_MAHALANOBIS = 20.0
#: The prior variance of an appearance; clutter's is 1.
APPEARANCE_VARIANCE = 0.5
#: A part's appearance density is its Gaussian to this power, times clutter's density to the rest.
#: The Gaussian alone has tails so light that a badly lit part would count as occluded.
APPEARANCE_EXPONENT = 0.5
#: The weight of the priors on variances, in images.
_PRIOR_WEIGHT = 30.0
#: The E step keeps this many hypotheses per image, within this log ratio of the best.
EM_HYPOTHESIS_COUNT = 16
EM_SCORE_MARGIN = 5.0
_IMAGES_PER_CALL = 4
_N_FOLDS = 5


class Hypotheses(NamedTuple):
    """Each image's best hypotheses, in no order."""

    #: (n_images, n_kept): log likelihood ratios; minus infinity where there are fewer.
    scores: NDArray
    #: (n_images, n_kept, n_parts): each part's region, or -1 if it is occluded.
    regions: NDArray

    @property
    def log_ratios(self) -> NDArray:
        return logsumexp(self.scores, axis=1)


class Constellation(NamedTuple):
    """The parameters of one class."""

    #: (n_parts, n_components)
    appearance_means: NDArray
    appearance_variances: NDArray
    #: (n_parts,): the constant that makes each tempered appearance density integrate to 1.
    log_normalizers: NDArray
    #: (n_parts, n_parts, 3): each part's location in each landmark's frame.
    shape_means: NDArray
    #: (n_parts, 3 * n_parts, 3 * n_parts): their covariance, by landmark.
    shape_covariances: NDArray
    #: (2 ** n_parts,): each pattern's probability.
    occlusion: NDArray

    def fit_normalizers(self, negatives: EncodedRegions) -> Constellation:
        """Return the model with ``log_normalizers`` estimated on images without the object."""
        totals = 1 + np.exp(_compute_appearance_gains(self, negatives), dtype=float).sum(
            axis=(0, 2)
        )
        n_regions = 1 + np.isfinite(negatives.clutter).sum()
        return self._replace(log_normalizers=np.log(totals / n_regions))

    def impute_occluded_parts(self, locations: NDArray, visible: NDArray) -> NDArray:
        """Return one hypothesis's ``locations``, with conditional means for the occluded parts."""
        landmark = int(visible.argmax())
        origin = locations[landmark]
        known = visible & (np.arange(len(visible)) != landmark)
        shape = self.shape_means[landmark], self.shape_covariances[landmark]
        (imputed,), _ = _impute_locations(
            convert_to_landmark_frame(locations, origin)[None], known[None], np.ones(1), *shape
        )
        return origin + imputed * [*np.exp([origin[2]] * 2), 1]


def _compute_appearance_gains(model: Constellation, regions: EncodedRegions) -> NDArray:
    """Return tempered log ratios of appearance, as (image, part, region), not yet normalized."""
    weights = compute_gaussian_weights(model.appearance_means, model.appearance_variances)
    return APPEARANCE_EXPONENT * (weights @ regions.terms.swapaxes(1, 2) - regions.clutter[:, None])


def convert_to_landmark_frame(locations: NDArray, origin: NDArray) -> NDArray:
    """Return ``locations`` in the frame of a landmark at ``origin``."""
    relative = locations - origin
    relative[..., :2] *= np.exp(-origin[..., 2:])
    return relative


def compute_prior_variances(means: NDArray) -> NDArray:
    """Return the prior variances of locations in a landmark's frame, which grow with the offset."""
    spread = 0.25**2 * (1 + np.exp(2 * means[..., 2:])) + (0.15 * means[..., :2]) ** 2
    return np.concatenate([spread, np.full_like(means[..., 2:], 0.22**2)], axis=-1)


def enumerate_visibility_patterns(n_parts: int) -> NDArray:
    """Return a mask of shape (2 ** n_parts, n_parts): the visible parts of each pattern."""
    return (np.arange(2**n_parts)[:, None] >> np.arange(n_parts) & 1).astype(bool)


def _mask_covariances(covariances: NDArray, known: NDArray) -> NDArray:
    """Replace the rows and columns of all but the known parts by the identity's."""
    known = known.repeat(3, axis=-1)
    return np.where(known[:, None] & known[..., None], covariances, np.eye(known.shape[-1]))


class Matcher:
    """A constellation, tabulated for the search."""

    def __init__(self, model: Constellation, clutter: Clutter) -> None:
        self.model = model
        n_parts = len(model.shape_means)
        is_non_landmark = enumerate_visibility_patterns(n_parts)
        patterns = np.arange(len(is_non_landmark))
        landmarks = is_non_landmark.argmax(axis=1)
        last_parts = n_parts - 1 - is_non_landmark[:, ::-1].argmax(axis=1)
        is_non_landmark[patterns, landmarks] = False
        factors = np.linalg.cholesky(
            _mask_covariances(model.shape_covariances[landmarks], is_non_landmark)
        )
        rows = np.linalg.inv(factors).reshape(len(is_non_landmark), n_parts, 3, -1)[
            patterns, last_parts
        ]
        self.whiteners = rows * is_non_landmark.repeat(3, axis=1)[:, None]
        # Against Poisson clutter, the landmark is one of mean_count regions, wherever it lies, and
        # each other part's density is divided by the clutter's.
        self.constants = (
            np.log(model.occlusion)
            - (patterns > 0) * math.log(clutter.mean_count)
            - is_non_landmark.sum(axis=1)
            * (math.log(clutter.density) + 1.5 * math.log(2 * math.pi))
            - np.log(factors.diagonal(axis1=1, axis2=2)).sum(axis=1)
        )

    def find_hypotheses(
        self, regions: EncodedRegions, n_kept: int = 256, margin: float = 10.0
    ) -> Hypotheses:
        """Return each image's ``n_kept`` best hypotheses, within ``margin`` of the best."""
        results = []
        for start in range(0, len(regions), _IMAGES_PER_CALL):
            raise_if_cancelled()
            batch = regions[start : start + _IMAGES_PER_CALL]
            gains = (
                _compute_appearance_gains(self.model, batch) - self.model.log_normalizers[:, None]
            )
            candidates = np.argsort(-gains)[..., :N_CANDIDATES].astype(np.intc)
            gains = np.take_along_axis(gains, candidates, axis=-1)
            tables = self.model.shape_means, self.whiteners, self.constants
            results.append(
                search_hypotheses(
                    batch.locations,
                    candidates,
                    gains,
                    *tables,
                    MAX_SQUARED_MAHALANOBIS,
                    margin,
                    n_kept,
                )
            )
        return Hypotheses(*map(np.concatenate, zip(*results, strict=True)))


def run_em(
    model: Constellation,
    positives: EncodedRegions,
    negatives: EncodedRegions,
    clutter: Clutter,
    max_iter: int,
    tol: float,
) -> tuple[Constellation, int]:
    """Fit ``model`` to ``positives`` by EM. Return it and the number of iterations."""
    n_iter = 0
    gain = math.inf
    likelihood = -math.inf
    while n_iter < max_iter and gain >= tol:
        hypotheses = Matcher(model.fit_normalizers(negatives), clutter).find_hypotheses(
            positives, EM_HYPOTHESIS_COUNT, EM_SCORE_MARGIN
        )
        model = run_m_step(model, positives, hypotheses)
        new_likelihood = hypotheses.log_ratios.mean()
        gain = new_likelihood - likelihood
        likelihood = new_likelihood
        n_iter += 1
    return model.fit_normalizers(negatives), n_iter


def compute_held_out_ratios(
    model: Constellation, positives: EncodedRegions, negatives: EncodedRegions, clutter: Clutter
) -> NDArray:
    """Return the cross-validated log likelihood ratio of each image in ``positives``."""
    hypotheses = Matcher(model, clutter).find_hypotheses(
        positives, EM_HYPOTHESIS_COUNT, EM_SCORE_MARGIN
    )
    folds = np.arange(len(positives)) % _N_FOLDS
    ratios = np.empty(len(positives))
    for fold in np.unique(folds):
        training_hypotheses = Hypotheses(*(values[folds != fold] for values in hypotheses))
        fold_model = run_m_step(
            model, positives[folds != fold], training_hypotheses
        ).fit_normalizers(negatives)
        ratios[folds == fold] = (
            Matcher(fold_model, clutter).find_hypotheses(positives[folds == fold]).log_ratios
        )
    return ratios


def run_m_step(
    model: Constellation, regions: EncodedRegions, hypotheses: Hypotheses
) -> Constellation:
    """Estimate the parameters from hypotheses, weighted by their posterior probabilities."""
    weights = softmax(hypotheses.scores, axis=1)
    images, hypothesis_indices = np.nonzero(weights > 1e-3)
    weights = weights[images, hypothesis_indices]
    region_indices = hypotheses.regions[images, hypothesis_indices]
    visible = region_indices >= 0
    part_weights = weights[:, None] * visible
    counts = part_weights.sum(axis=0)[:, None]

    appearances = regions.appearances[images[:, None], region_indices]
    means = (np.einsum("hp,hpc->pc", part_weights, appearances) + model.appearance_means) / (
        counts + 1
    )
    squares = np.einsum("hp,hpc->pc", part_weights, (appearances - means) ** 2)
    variances = (squares + _PRIOR_WEIGHT * APPEARANCE_VARIANCE) / (counts + _PRIOR_WEIGHT)

    locations = regions.locations[images[:, None], region_indices]
    shapes = [
        _estimate_shape_gaussian(model, part, locations, visible, weights)
        for part in range(len(means))
    ]

    n_parts = len(means)
    visibility_rates = (counts.T + 1) / (len(regions) + 2)
    independent = np.where(
        enumerate_visibility_patterns(n_parts), visibility_rates, 1 - visibility_rates
    ).prod(axis=1)
    occlusion = np.bincount(visible @ (1 << np.arange(n_parts)), weights, 2**n_parts)
    occlusion = occlusion + 2**n_parts * independent
    occlusion[0] += 1
    shape_means, covariances = map(np.array, zip(*shapes, strict=True))
    occlusion /= occlusion.sum()
    return Constellation(means, variances, np.zeros(n_parts), shape_means, covariances, occlusion)


def _estimate_shape_gaussian(
    model: Constellation, landmark: int, locations: NDArray, visible: NDArray, weights: NDArray
) -> tuple[NDArray, NDArray]:
    """Estimate the Gaussian in one part's frame from the hypotheses that show that part."""
    is_landmark_visible = visible[:, landmark]
    locations = locations[is_landmark_visible]
    known = visible[is_landmark_visible]
    weights = weights[is_landmark_visible]
    known[:, landmark] = False
    previous_mean = model.shape_means[landmark]
    relative = convert_to_landmark_frame(locations, locations[:, landmark, None])
    imputed, conditional_covariance = _impute_locations(
        relative, known, weights, previous_mean, model.shape_covariances[landmark]
    )
    mean = (np.tensordot(weights, imputed, 1) + previous_mean) / (weights.sum() + 1)
    deviations = (imputed - mean).reshape(len(imputed), mean.size)
    scatter = (deviations.T * weights) @ deviations + conditional_covariance
    scatter += _PRIOR_WEIGHT * np.diag(compute_prior_variances(mean).ravel())
    covariance = scatter / (weights.sum() + _PRIOR_WEIGHT)
    mean[landmark] = 0
    return mean, _mask_covariances(covariance, np.arange(len(mean))[None] != landmark)[0]


def _impute_locations(
    locations: NDArray, known: NDArray, weights: NDArray, mean: NDArray, covariance: NDArray
) -> tuple[NDArray, NDArray]:
    """Return ``locations`` with conditional means where not ``known``, and the weighted sum of the
    conditional covariances.
    """
    n_parts = len(mean)
    codes, index = np.unique(known @ (1 << np.arange(n_parts)), return_inverse=True)
    patterns = enumerate_visibility_patterns(n_parts)[codes]
    observed = covariance * patterns.repeat(3, axis=1)[..., None]
    regression_coefficients = np.linalg.solve(_mask_covariances(covariance, patterns), observed)
    deviations = np.where(known[..., None], locations - mean, 0).reshape(
        len(locations), 1, mean.size
    )
    imputed = mean + (deviations @ regression_coefficients[index]).reshape(locations.shape)
    totals = np.bincount(index, weights, len(codes))
    return imputed, totals.sum() * covariance - covariance @ np.tensordot(
        totals, regression_coefficients, 1
    )
