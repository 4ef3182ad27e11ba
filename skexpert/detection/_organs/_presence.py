"""Verification: whether a detected pose holds the object.

The search returns the best pose in any image, and its score does not separate objects from
background. The ``match`` of a pose is a weighted geometric mean of three other measurements, each
relative to its median over the training poses:

- the correlation of the box with the mean training box;
- the accuracy of a network that predicts, from appearance alone, which orthant (quadrant or octant)
  of the object a patch is in;
- the inverse uncertainty of the patch classes.

The search optimizes something close to the first, so background often scores well on that alone.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ._perceptron import (
    Layers,
    MLPConfig,
    compute_class_probabilities,
    compute_softmax_gradient,
    train_mlp,
)
from ._pose import PoseBatch, make_ball_grid
from ._refinement import compute_patch_features, sample_training_patches
from ._scans import Grid

#: A pose with at least this match is reported without a warning.
CONFIDENT_MATCH = 0.75

_PATTERNS = {2: make_ball_grid(2, 28, 0.7, 0.7), 3: make_ball_grid(3, 16, 0.7, 0.7)}
_ORTHANT_CONFIG = MLPConfig(250_000, (108, 54), mixup_strength=0.1)
#: The number of steerable features that are distances to the image border.
_N_BORDER_FEATURES = 6
#: With fewer training images, their mean is not used as a template.
_MIN_TEMPLATE_IMAGES = 5
#: A correlation whose median over the training images is lower is not used.
_MIN_CORRELATION = 0.25
#: The exponents of the correlation, the orthant accuracy and the inverse uncertainty.
_MATCH_EXPONENTS = np.array([0.25, 0.25, 0.5])
#: Added to uncertainties, so that their ratio is stable when both are near 0.
_UNCERTAINTY_EPSILON = 0.05
#: The default threshold: midway between objects and background, in validation on cardiac MR.
_MIN_MATCH = 0.56
#: The threshold is at most this fraction of the lowest match of a training pose.
_TRAINING_MATCH_FRACTION = 0.9


class AppearanceSample(NamedTuple):
    """The measurements of one pose's box, at the points of a fixed pattern."""

    #: Shape (n_channels, n_points): each channel standardized, and 0 outside the image.
    values: NDArray
    #: Shape (n_points,): whether each point lies in the image.
    is_inside: NDArray
    #: The number of intensity and gradient channels. The others are class probabilities.
    n_image_channels: int
    #: The mean probability of the correct orthant over the object's points, from 0 to 1.
    orthant_accuracy: float
    #: The uncertainty of the patch classes, from 0 to 1.
    uncertainty: float

    def compute_correlations(self, template: NDArray) -> NDArray:
        """Return the correlations with ``template`` of the image channels and of the classes.

        Each is a mean over channels, clipped at 0.
        """
        products = self.values * _standardize_channels(template, self.is_inside)
        correlations = products.sum(axis=1) / max(self.is_inside.sum(), 1)
        groups = np.split(correlations, [self.n_image_channels])
        return np.array([group.mean() if len(group) else 0 for group in groups]).clip(0)


def sample_appearance(
    pose: PoseBatch, search_grid: Grid, patch_grid: Grid | None, networks: dict[str, Layers]
) -> AppearanceSample:
    """Measure one pose. ``patch_grid`` is None for a model that has no network for patches."""
    pattern = _PATTERNS[pose.centers.shape[1]]
    points = pose.get_pose(0).to_image(pattern)
    is_inside = search_grid.contains_points(points)
    values = search_grid.sample_points(points)
    orthant_accuracy = uncertainty = np.nan
    if patch_grid is not None:
        features, _ = compute_patch_features(patch_grid, pose, pattern)
        if "orthants" in networks:
            appearance = _drop_position_features(features, pattern.shape[1])
            probabilities = compute_class_probabilities(networks["orthants"], appearance)
            orthants = _label_orthants(pattern)
            correct = probabilities[np.arange(len(pattern)), orthants] * is_inside
            orthant_accuracy = float(correct[orthants > 0].mean())
        if "patches" in networks:
            probabilities = compute_class_probabilities(networks["patches"], features)
            values = np.vstack([values, probabilities.T[1:]])
        uncertainty = _compute_uncertainty(probabilities[is_inside])
    values = _standardize_channels(values, is_inside)
    n_image_channels = search_grid.data.shape[-1]
    return AppearanceSample(values, is_inside, n_image_channels, orthant_accuracy, uncertainty)


class PresenceModel(NamedTuple):
    """The measurements of the training objects, against which a pose is verified."""

    #: The mean `AppearanceSample.values`.
    template: NDArray
    #: The medians of the two leave-one-out correlations, and their exponents in the match.
    median_correlations: NDArray
    correlation_exponents: NDArray
    #: The threshold for ``min_match="auto"``.
    min_match: float
    #: None in a model without an orthant network, whose match is the correlation alone.
    median_orthant_accuracy: float | None
    median_uncertainty: float | None
    #: The median `compute_intensity_quantiles`, for histogram matching. None in older models.
    intensity_quantiles: NDArray | None = None

    @classmethod
    def fit(cls, samples: Sequence[AppearanceSample], quantiles: Sequence[NDArray]) -> Self:
        """Compute the template, the medians and the threshold from the training poses."""
        total = np.sum([sample.values for sample in samples], axis=0)
        counts = 1 + np.sum([sample.is_inside for sample in samples], axis=0)
        correlations = [
            sample.compute_correlations((total - sample.values) / (counts - sample.is_inside))
            for sample in samples
        ]
        medians = np.median(correlations, axis=0).clip(1e-9)
        is_informative = (medians > _MIN_CORRELATION) & (len(samples) >= _MIN_TEMPLATE_IMAGES)
        exponents = np.array([1 / 3, 2 / 3]) if is_informative.all() else 2 / 3 * is_informative
        model = cls(
            template=(total / counts).astype(np.float32),
            median_correlations=medians,
            correlation_exponents=exponents,
            min_match=_MIN_MATCH,
            median_orthant_accuracy=float(np.median([s.orthant_accuracy for s in samples])),
            median_uncertainty=float(np.median([s.uncertainty for s in samples])),
            intensity_quantiles=np.median(quantiles, axis=0),
        )
        lowest_match = min(map(model._combine_measurements, samples, correlations, strict=True))
        return model._replace(
            min_match=min(model.min_match, _TRAINING_MATCH_FRACTION * lowest_match)
        )

    def compute_match(self, sample: AppearanceSample) -> float:
        """Return about 1 for a sample like the training objects, and down to 0 for others."""
        return self._combine_measurements(sample, sample.compute_correlations(self.template))

    def _combine_measurements(self, sample: AppearanceSample, correlations: NDArray) -> float:
        correlation = (
            (correlations / self.median_correlations) ** self.correlation_exponents
        ).prod()
        if self.median_orthant_accuracy is None or self.median_uncertainty is None:
            return float(correlation)
        accuracy = sample.orthant_accuracy / max(self.median_orthant_accuracy, 1e-9)
        confidence = (self.median_uncertainty + _UNCERTAINTY_EPSILON) / (
            sample.uncertainty + _UNCERTAINTY_EPSILON
        )
        return float((np.array([correlation, accuracy, confidence]) ** _MATCH_EXPONENTS).prod())


def train_orthant_classifier(
    grids: Sequence[Grid],
    true_poses: PoseBatch,
    tolerances: NDArray,
    effort: float,
    advance: Callable[[float], None],
    rng: np.random.Generator,
) -> Layers:
    """Train a network that predicts `_label_orthants` from a patch's appearance. Needs no masks."""
    config = _ORTHANT_CONFIG.scale_effort(effort, advance)
    n_dims = true_poses.centers.shape[1]
    one_hot = np.eye(2**n_dims + 1)

    def sample_rows(i: int, n_rows: int) -> tuple[NDArray, NDArray]:
        pose = true_poses.take([i])
        features, points = sample_training_patches(grids[i], pose, n_rows, tolerances, rng)
        local_points = (points - pose.centers) @ pose.rotations[0] / pose.sizes
        return _drop_position_features(features, n_dims), one_hot[_label_orthants(local_points)]

    def sample_chunk(*_: object) -> tuple[NDArray, NDArray]:
        return config.sample_chunk(sample_rows, len(grids))

    return train_mlp(sample_chunk, config, len(one_hot), compute_softmax_gradient, rng)


def _label_orthants(points: NDArray) -> NDArray:
    """Return 1 + the orthant index of points in a box's frame, or 0 outside its ellipsoid."""
    orthants = (points > 0) @ (1 << np.arange(points.shape[1]))
    return np.where(np.linalg.norm(points, axis=1) > 0.5, 0, 1 + orthants)


def _drop_position_features(features: NDArray, n_dims: int) -> NDArray:
    """Return patch features without the distances to the border and the anchor coordinates."""
    return features[:, : -(_N_BORDER_FEATURES + n_dims)]


def _compute_uncertainty(probabilities: NDArray) -> float:
    """Return 1 minus the expected precision of ``probabilities`` (n_points, n_classes).

    It is the mean over all classes but the first, which is the background.
    """
    foreground = probabilities[:, 1:]
    precisions = np.square(foreground).sum(axis=0) / (foreground.sum(axis=0) + 1e-6)
    return 1 - float(precisions.mean())


def _standardize_channels(values: NDArray, is_inside: NDArray) -> NDArray:
    """Return each row with mean 0 and variance 1 over ``is_inside``, and 0 elsewhere."""
    n_inside = max(is_inside.sum(), 1)
    values = (values - (values * is_inside).sum(axis=1, keepdims=True) / n_inside) * is_inside
    return values / (np.sqrt(np.square(values).sum(axis=1, keepdims=True) / n_inside) + 1e-6)
