"""Descriptors of salient regions, and the density of those descriptors in clutter."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2
import numpy as np
from numpy.typing import NDArray
from sklearn.mixture import GaussianMixture

from ..._core.image import Image
from ..._core.normalization import Normalize
from ...features import ImagePyramid, find_salient_regions

#: The half-width of a patch, in radii of its region.
_PATCH_HALF_WIDTH = 3.0
#: The number of pooling cells along each axis of a patch.
_N_CELLS = 4
_N_DIRECTIONS = 8
#: The number of gradients along each axis of a patch.
_PATCH_SIZE = 16
_N_GAUSSIANS = 16
#: The maximum number of regions on which the clutter model is fitted.
_MAX_SAMPLES = 10_000
#: The standard deviation of the local contrast normalization, in pixels of a pyramid level.
_CONTRAST_SIGMA = 2.5
#: Lower contrast, as a fraction of the intensity range, is not amplified.
_MIN_CONTRAST = 0.003

_GRID = (np.arange(_PATCH_SIZE + 1) / _PATCH_SIZE * 2 - 1).astype(np.float32)
_ANGLES = np.arange(_N_DIRECTIONS) * 2 * np.pi / _N_DIRECTIONS
_DIRECTIONS = np.column_stack([np.sin(_ANGLES), np.cos(_ANGLES)]).astype(np.float32)
_DISTANCES = np.subtract.outer(
    (np.arange(_PATCH_SIZE) + 0.5) * _N_CELLS / _PATCH_SIZE, np.arange(_N_CELLS) + 0.5
)
_POOLING = np.kron(*[(1 - np.abs(_DISTANCES)).clip(0)] * 2).astype(np.float32)


class RegionDescriptors(NamedTuple):
    """One image's regions."""

    #: (n, 3): y, x and log radius.
    locations: NDArray
    #: uint8 (n, _N_DIRECTIONS * _N_CELLS ** 2).
    gradients: NDArray
    #: The image's height and width, and the minimum radius that was searched.
    shape: tuple[int, ...]
    min_radius: float

    def select_larger(self, factor: float) -> RegionDescriptors:
        """Return the regions whose radius is at least ``factor`` times ``min_radius``."""
        is_kept = self.locations[:, 2] >= math.log(factor * self.min_radius)
        return self._replace(locations=self.locations[is_kept], gradients=self.gradients[is_kept])


def compute_region_descriptors(
    image: Image, normalize: Normalize, min_radius: float, n_regions: int
) -> RegionDescriptors:
    """Find the ``n_regions`` most salient regions, and their histograms of oriented gradients."""
    pyramid = ImagePyramid(image, normalize, min_radius)
    pyramid.levels = [_normalize_local_contrast(level) for level in pyramid.levels]
    regions = find_salient_regions(pyramid)[:n_regions]
    patches = _extract_patches(pyramid, regions)
    y_differences = np.diff(patches, axis=1)
    x_differences = np.diff(patches, axis=2)
    gradient_vectors = np.stack(
        [
            y_differences[..., 1:] + y_differences[..., :-1],
            x_differences[:, 1:] + x_differences[:, :-1],
        ]
    )
    gradient_vectors = gradient_vectors.reshape(2, -1)
    responses = _DIRECTIONS @ gradient_vectors
    # Each direction responds only to gradients within 45 degrees of it.
    responses -= np.sqrt((gradient_vectors**2).sum(axis=0) / 2)
    pooled = np.maximum(responses, 0, out=responses).reshape(-1, _PATCH_SIZE**2) @ _POOLING
    pooled = np.concatenate(pooled.reshape(_N_DIRECTIONS, -1, _N_CELLS**2), axis=1)
    histograms = np.sqrt(pooled / (pooled.sum(axis=1, keepdims=True) + 1e-6))
    return RegionDescriptors(
        np.column_stack([regions[:, :2], np.log(regions[:, 2])]),
        np.rint(512 * histograms).clip(0, 255).astype(np.uint8),
        image.spatial_shape,
        min_radius,
    )


def _normalize_local_contrast(image: NDArray) -> NDArray:
    """Return ``image`` with a uniform local mean and contrast, so that shadows have regions too."""
    high_pass = image - cv2.GaussianBlur(image, (0, 0), _CONTRAST_SIGMA)
    contrast = np.sqrt(cv2.GaussianBlur(high_pass**2, (0, 0), _CONTRAST_SIGMA) + _MIN_CONTRAST**2)
    return 0.5 + high_pass / (5 * contrast)


def _extract_patches(pyramid: ImagePyramid, regions: NDArray) -> NDArray:
    """Resample the square around each (y, x, radius) of ``regions`` to a fixed size."""
    patches = np.empty((len(regions), len(_GRID), len(_GRID)), np.float32)
    levels = np.floor(2 * np.log2(regions[:, 2] / pyramid.min_radius))
    levels = levels.clip(0, len(pyramid.levels) - 1).astype(int)
    for level in np.unique(levels):
        selected = regions[levels == level]
        points = (
            selected[:, None, :2] + _PATCH_HALF_WIDTH * selected[:, 2, None, None] * _GRID[:, None]
        )
        y, x = np.moveaxis(pyramid.convert_to_level(points, level).astype(np.float32), -1, 0)
        x = np.tile(x, len(_GRID))
        y = y.repeat(len(_GRID), axis=1)
        flat = cv2.remap(pyramid.levels[level], x, y, cv2.INTER_LINEAR, None, cv2.BORDER_REFLECT)
        patches[levels == level] = flat.reshape(-1, *patches.shape[1:])
    return patches


def compute_gaussian_weights(means: NDArray, variances: NDArray) -> NDArray:
    """Return rows whose products with `expand_quadratic` are diagonal Gaussian log densities."""
    constant = -(means**2 / variances + np.log(2 * np.pi * variances)).sum(-1, keepdims=True) / 2
    return np.hstack([means / variances, -0.5 / variances, constant]).astype(np.float32)


def expand_quadratic(values: NDArray) -> NDArray:
    """Concatenate ``values``, their squares and 1 along the last axis."""
    return np.concatenate([values, values**2, np.ones((*values.shape[:-1], 1), values.dtype)], -1)


@dataclass(frozen=True)
class EncodedRegions:
    """The regions of several images, padded to the same count."""

    #: (n_images, n_regions, 3): y, x and log radius.
    locations: NDArray
    #: float32 (n_images, n_regions, 2 * n_components + 1): `expand_quadratic` of the appearances.
    terms: NDArray
    #: float32 (n_images, n_regions): each appearance's log density in clutter; infinite padding.
    clutter: NDArray

    @property
    def appearances(self) -> NDArray:
        return self.terms[..., : self.terms.shape[-1] // 2]

    def __len__(self) -> int:
        return len(self.locations)

    def __getitem__(self, images: slice | NDArray) -> EncodedRegions:
        return EncodedRegions(self.locations[images], self.terms[images], self.clutter[images])


class Clutter(NamedTuple):
    """The background model: the principal components, appearance and count of all regions."""

    center: NDArray
    #: (n_gradients, n_components), scaled to give unit variances.
    projection: NDArray
    #: A mixture of diagonal Gaussians over appearances.
    weights: NDArray
    means: NDArray
    variances: NDArray
    #: The mean number of regions in an image.
    mean_count: float
    #: The mean number in an area of one radius squared, per unit of log radius.
    density: float

    @classmethod
    def fit(cls, images: Sequence[RegionDescriptors], n_components: int, seed: int) -> Self:
        """Learn from a sample of the regions."""
        n_regions = sum(len(image.locations) for image in images)
        selected = np.random.default_rng(seed).permutation(n_regions)[:_MAX_SAMPLES]
        sample = np.concatenate([image.gradients for image in images])[selected].astype(float)
        center = sample.mean(axis=0)
        sample -= center
        variances, axes = np.linalg.eigh(sample.T @ sample / len(sample))
        projection = (axes / np.sqrt(variances + 1))[:, ::-1][:, :n_components]
        mixture = GaussianMixture(
            min(_N_GAUSSIANS, math.ceil(n_regions / 200)),
            covariance_type="diag",
            reg_covar=0.05,
            tol=0.01,
            init_params="k-means++",
            random_state=seed,
        ).fit(sample @ projection)
        return cls(
            center,
            projection,
            mixture.weights_,
            mixture.means_,
            mixture.covariances_,
            n_regions / len(images),
            2 * n_regions / sum(math.prod(image.shape) / image.min_radius**2 for image in images),
        )

    def encode_regions(self, images: Sequence[RegionDescriptors]) -> EncodedRegions:
        """Project regions onto the principal components, and compute their clutter log density."""
        shape = len(images), max(1, *(len(image.locations) for image in images))
        gaussians = compute_gaussian_weights(self.means, self.variances)
        gaussians[:, -1] += np.log(self.weights)
        regions = EncodedRegions(
            np.zeros((*shape, 3)),
            np.zeros((*shape, gaussians.shape[1]), np.float32),
            np.full(shape, np.inf, np.float32),
        )
        for i, (locations, gradients, *_) in enumerate(images):
            n = len(locations)
            regions.locations[i, :n] = locations
            regions.terms[i, :n] = expand_quadratic((gradients - self.center) @ self.projection)
            log_densities = gaussians @ regions.terms[i, :n].T
            max_density = log_densities.max(axis=0)
            regions.clutter[i, :n] = max_density + np.log(
                np.exp(log_densities - max_density).sum(axis=0)
            )
        return regions
