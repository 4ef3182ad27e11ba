"""Fitting a feature head on images, and applying it to a segmenter's lazy probabilities."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._core.feature_pipelines import compute_transformer_output, fit_features
from ..._core.image import Image
from ..._core.lazy.file_arrays import get_channel_array, read_point_values
from ..._core.lazy.operations import derive_lazy_array
from ..._core.lazy.regions import Region
from ..._core.lazy.upsampling import interpolate_point_values, map_affine
from ..._core.learning.softmax import compute_softmax
from ..._core.runtime.progress import track_progress
from ..._core.runtime.threads import limit_library_threads
from ..._core.seeds import make_generator
from ..._core.sklearn_compat import HasMethods
from ..._core.typing import Array, RandomStateLike
from .._base import Segmenter, predict_lazy_probabilities
from .._nested import clone_with_defaults, disable_progress
from .._network_base import TrainingSet
from ._head import FeatureHead, TrainingRows, fit_feature_head
from ._sampling import sample_training_pixels

#: The values of a ``features`` parameter.
FEATURES_CONSTRAINT = [HasMethods(["fit", "transform"]), list, tuple, None]
#: Probabilities are raised to this before the logarithm.
_MIN_PROBABILITY = 1e-12
#: Fused probabilities are at least ``exp`` of this times the largest one.
_MIN_LOG_RATIO = -60


def fit_transformers(
    features: Any, training_set: TrainingSet, random_state: RandomStateLike
) -> list[Any]:
    """Return the fitted transformers of a ``features`` parameter; ``random_state`` is unchanged."""
    seed = None
    if random_state is not None:
        seed = int(make_generator(copy.deepcopy(random_state)).integers(2**31))
    features = clone_with_defaults(features, seed, verbose=0)
    transformers = fit_features(features, training_set.images, training_set.labels)
    # This rejects outputs that are not per pixel, before the segmenter is trained.
    _compute_feature_arrays(transformers, training_set.images[0])
    return disable_progress(transformers)


def fit_fusion(
    transformers: Sequence[Any],
    segmenter: Segmenter,
    training_set: TrainingSet,
    random_state: RandomStateLike,
    verbose: int = 0,
) -> tuple[NDArray, NDArray] | None:
    """Return the fields of the `FeatureHead` for a fitted ``segmenter``, or None for no head."""
    if not transformers:
        return None
    images, labels, sample_weights, _, balance = training_set
    pixels = sample_training_pixels(labels, sample_weights, balance, make_generator(random_state))
    feature_rows = []
    probabilities = []
    for index in track_progress(np.unique(pixels.image_indices), "Computing features", verbose):
        image = images[index]
        is_in_image = pixels.image_indices == index
        points = np.array(np.unravel_index(pixels.flat_indices[is_in_image], image.spatial_shape))
        arrays = _compute_feature_arrays(transformers, image)
        columns = [interpolate_point_values(array, points) for array in arrays]
        feature_rows.append(np.hstack(columns, dtype=np.float32))
        probability_array = predict_lazy_probabilities(segmenter, image).data
        probabilities.append(read_point_values(probability_array, points))
    scores = _compute_log(np.concatenate(probabilities)) + np.log(segmenter.decision_weights_)
    rows = TrainingRows(
        np.concatenate(feature_rows), scores, pixels.targets, pixels.weights, pixels.folds
    )
    with limit_library_threads(1):  # The sums must not depend on the number of threads.
        head = fit_feature_head(rows)
    return None if head is None else (head.coefficients, head.intercepts)


def apply_fusion(
    transformers: Sequence[Any],
    head_fields: tuple[NDArray, NDArray] | None,
    image: Image,
    probabilities: Array,
) -> Array:
    """Return the lazy ``probabilities`` of a normalized ``image``, corrected by a feature head."""
    if head_fields is None:
        return probabilities
    head = FeatureHead(*head_fields)
    n_classes = len(head.intercepts)
    arrays = _compute_feature_arrays(transformers, image)
    boundaries = np.cumsum([array.shape[-1] for array in arrays])[:-1]
    matrices = np.split(head.coefficients, boundaries)
    terms = list(map(_project_channels, arrays, matrices, strict=True))

    def compute_region(region: Region) -> NDArray:
        scores = np.minimum(sum(term[region] for term in terms) + head.intercepts, 0)
        scores += _compute_log(probabilities[region])
        return compute_softmax(scores, -1, min_log_ratio=_MIN_LOG_RATIO, out=scores)

    bytes_per_pixel = 4 * np.float32().itemsize * n_classes
    return derive_lazy_array(
        compute_region, [probabilities, *terms], n_classes, bytes_per_pixel=bytes_per_pixel
    )


def _compute_feature_arrays(transformers: Sequence[Any], image: Image) -> list[Array]:
    """Return each transformer's lazy output, of shape ``(*spatial, n_features)``."""
    return [
        get_channel_array(compute_transformer_output(transformer, image, "auto"))
        for transformer in transformers
    ]


def _project_channels(array: Array, coefficients: NDArray) -> Array:
    """Return the lazy product of each pixel's channels with the matrix ``coefficients``."""

    def project_block(block: NDArray) -> NDArray:
        # Unlike BLAS, einsum sums each pixel in the same order for any tile and thread count.
        return np.einsum("...f,cf->...c", np.ascontiguousarray(block, np.float32), columns)

    columns = np.ascontiguousarray(coefficients.T)
    return map_affine(project_block, array, len(columns))


def _compute_log(probabilities: NDArray) -> NDArray:
    return np.log(np.maximum(probabilities, _MIN_PROBABILITY))
