"""Starting points for EM: regions that recur in a class's images and not in the others'.

A *template* is the mean of a diagonal Gaussian over a region's appearance and, once there is an
anchor part, its location in the anchor's frame. It starts as one region, and moves to the mean of
its best matches.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from ..._core.runtime.threads import raise_if_cancelled
from ._model import (
    APPEARANCE_VARIANCE,
    Constellation,
    compute_prior_variances,
    convert_to_landmark_frame,
)
from ._regions import Clutter, EncodedRegions, compute_gaussian_weights, expand_quadratic

#: The number of templates in each step of the successive halving.
_TEMPLATE_COUNTS = (384, 192, 96, 48)
#: The maximum number of images to use of the class, and of the others.
_MAX_IMAGES = 100
#: The largest offset of a part from the anchor, in the anchor's radii, and in log radius.
_MAX_OFFSET = (12.0, 12.0, 1.0)
#: Parts start this many radii apart, since overlapping patches would count evidence twice.
_MIN_PART_DISTANCE = 2.3
#: Anchors that match the same region in this fraction of the images are duplicates.
_DUPLICATE_FRACTION = 0.25
#: Subtracted from the separation of a duplicate template, so that it is chosen last.
_DUPLICATE_PENALTY = 1e3
#: The factor on a template's initial appearance, since a single region is partly noise.
_SHRINKAGE = 0.7


class _Matches(NamedTuple):
    templates: NDArray
    #: (n_images, n_templates): the best region, and its log likelihood ratio.
    regions: NDArray
    scores: NDArray


def compute_separation(scores: NDArray, is_positive: NDArray) -> NDArray:
    """Return by how many standard deviations the positive images outscore the others."""
    positive_scores = scores[is_positive]
    negative_scores = scores[~is_positive]
    return (positive_scores.mean(axis=0) - negative_scores.mean(axis=0)) / np.sqrt(
        positive_scores.var(0) + negative_scores.var(0) + 1
    )


def sample_image_indices(is_eligible: NDArray, rng: np.random.Generator) -> NDArray:
    """Return the indices of at most `_MAX_IMAGES` random images among the eligible."""
    return rng.permutation(np.flatnonzero(is_eligible))[:_MAX_IMAGES]


class Initializer:
    """Builds initial constellations from ``regions``. Each positive image must have some."""

    def __init__(self, regions: EncodedRegions, is_positive: NDArray, clutter: Clutter) -> None:
        self.regions = regions
        self.is_positive = is_positive
        self.clutter = clutter
        self.is_valid = np.isfinite(regions.clutter)

    def find_anchors(self, n: int, rng: np.random.Generator) -> list[_Matches]:
        """Return the ``n`` distinct parts that best separate the class by appearance alone."""
        is_eligible = self.is_valid & self.is_positive[:, None]
        matches = self._optimize_templates(
            self.regions.appearances, self.regions.clutter, is_eligible, rng
        )
        separations = compute_separation(matches.scores, self.is_positive)
        matched = matches.regions[self.is_positive]
        anchors = []
        for _ in range(n):
            i = separations.argmax()
            separations -= _DUPLICATE_PENALTY * (
                (matched == matched[:, [i]]).mean(axis=0) > _DUPLICATE_FRACTION
            )
            anchors.append(
                _Matches(matches.templates[i], matches.regions[:, i], matches.scores[:, i])
            )
        return anchors

    def build_constellation(
        self, anchor: _Matches, n_parts: int, rng: np.random.Generator
    ) -> Constellation:
        """Starting from ``anchor``, greedily add the parts that best separate the class."""
        regions = self.regions
        is_positive = self.is_positive
        origins = regions.locations[np.arange(len(regions)), anchor.regions]
        locations = convert_to_landmark_frame(regions.locations, origins[:, None]).astype(
            np.float32
        )
        clutter = regions.clutter + math.log(self.clutter.density) - 2 * locations[..., 2]
        is_confident = is_positive & (anchor.scores >= np.median(anchor.scores[is_positive]))
        is_eligible = (
            self.is_valid & is_confident[:, None] & (np.abs(locations) < _MAX_OFFSET).all(axis=-1)
        )
        values = np.concatenate([locations, regions.appearances], axis=-1)
        templates, _, scores = self._optimize_templates(values, clutter, is_eligible, rng)
        scores = np.logaddexp(scores, 0)  # A part may be occluded.
        parts = [np.concatenate([np.zeros(3), anchor.templates])]
        total = anchor.scores
        overlaps = np.zeros(len(templates))
        for _ in range(n_parts - 1):
            radii = np.exp(np.maximum(templates[:, 2], parts[-1][2]))
            relative_distances = np.hypot(*(templates[:, :2] - parts[-1][:2]).T) / radii
            overlaps += (1 - relative_distances / _MIN_PART_DISTANCE).clip(0)
            best = (
                compute_separation(total[:, None] + scores, is_positive)
                - _DUPLICATE_PENALTY * overlaps
            ).argmax()
            parts.append(templates[best])
            total = total + scores[:, best]
        layout, appearances = np.hsplit(np.array(parts), [3])
        means = convert_to_landmark_frame(layout, layout[:, None])
        return Constellation(
            appearances,
            np.full(appearances.shape, APPEARANCE_VARIANCE),
            np.zeros(n_parts),
            means,
            np.array([np.diag(compute_prior_variances(mean).ravel()) for mean in means]),
            np.full(2**n_parts, 2.0**-n_parts),
        )

    def _optimize_templates(
        self, values: NDArray, clutter: NDArray, is_eligible: NDArray, rng: np.random.Generator
    ) -> _Matches:
        """Sample templates from the eligible regions, and improve them by successive halving."""
        sampled_indices = rng.choice(np.flatnonzero(is_eligible), _TEMPLATE_COUNTS[0])
        templates = values[np.unravel_index(sampled_indices, is_eligible.shape)]
        templates[:, -self.regions.appearances.shape[-1] :] *= _SHRINKAGE
        positive_indices = np.flatnonzero(self.is_positive)
        for n_kept in _TEMPLATE_COUNTS[1:]:
            _, best, scores = self._match_templates(templates, values, clutter)
            kept_indices = np.argsort(-compute_separation(scores, self.is_positive), kind="stable")[
                :n_kept
            ]
            best = best[positive_indices][:, kept_indices]
            scores = scores[positive_indices][:, kept_indices]
            weights = expit(scores - np.quantile(scores, 0.6, axis=0))
            weights /= weights.sum(axis=0)
            templates = np.einsum("it,itc->tc", weights, values[positive_indices[:, None], best])
        return self._match_templates(templates, values, clutter)

    def _match_templates(self, templates: NDArray, values: NDArray, clutter: NDArray) -> _Matches:
        variances = np.full(templates.shape, APPEARANCE_VARIANCE)
        if values.shape != self.regions.appearances.shape:
            variances[:, :3] = compute_prior_variances(templates[:, :3])
        weights = compute_gaussian_weights(templates, variances)
        best = np.zeros((len(values), len(weights)), int)
        scores = np.empty(best.shape)
        for i, n in enumerate(self.is_valid.sum(axis=1).clip(1)):
            raise_if_cancelled()
            ratios = weights @ expand_quadratic(values[i, :n]).T
            ratios -= clutter[i, :n]
            best[i] = ratios.argmax(axis=1)
            scores[i] = ratios[np.arange(len(weights)), best[i]]
        return _Matches(templates, best, np.logaddexp(scores, -10))
