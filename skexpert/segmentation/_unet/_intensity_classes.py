"""A per-pixel likelihood for classes that their intensity alone tells apart.

The network works at half resolution and is trained to ignore small changes of gain, so it confuses
many classes that are narrow bands of intensity.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ..._core.lazy.operations import derive_lazy_array
from ..._core.lazy.regions import Region
from ..._core.lazy.tiling import LazyArray
from ..._core.runtime.threads import map_in_threads
from ..._core.typing import Array
from . import _pixels

#: The likelihood is used only if it misclassifies less than this fraction of the average class.
_MAX_ERROR_RATE = 0.03
#: The network must misclassify at least this fraction more, or it needs no help.
_MIN_ERROR_REDUCTION = 0.02
#: The degrees of freedom of each channel's Student's t distribution.
_DEGREES_OF_FREEDOM = 8
#: The least scale of a class, as a fraction of its channel's standard deviation.
_MIN_RELATIVE_SCALE = 0.01
#: Network probabilities below this count as this, so that it cannot veto a class.
_MIN_PROBABILITY = 1e-4
#: Distances from a class's center are clipped to this, so that their squares stay finite.
_MAX_DISTANCE = 1e6
#: The number of pixels per task, whose arrays fit in a core's cache.
_CHUNK_PIXEL_COUNT = 2**16


def fit_intensity_classes(values: NDArray, y: NDArray, n_classes: int) -> NDArray | None:
    """Return each class's center and scale, as (2, n_classes, n_channels), if they separate them.

    ``values`` are the (n_pixels, n_channels) intensities of pixels with the class indices ``y``.
    """
    min_scales = _MIN_RELATIVE_SCALE * values.std(axis=0, dtype=np.float64) + 1e-20
    centers, scales = parameters = np.empty((2, n_classes, values.shape[1]), np.float32)
    for index in range(n_classes):
        class_values = values[y == index]
        centers[index] = np.median(class_values, axis=0)
        deviations = 1.5 * np.median(np.abs(class_values - centers[index]), axis=0)
        scales[index] = np.maximum(deviations, min_scales)
    error_rate = _compute_error_rate(compute_log_likelihoods(values, parameters), y)
    return parameters if error_rate < _MAX_ERROR_RATE else None


def improves_on_network(
    parameters: NDArray, values: NDArray, probabilities: NDArray, y: NDArray
) -> bool:
    """Return whether the likelihood classifies pixels clearly better than the network does."""
    error_rate = _compute_error_rate(compute_log_likelihoods(values, parameters), y)
    return _compute_error_rate(probabilities, y) > error_rate + _MIN_ERROR_REDUCTION


def compute_log_likelihoods(values: NDArray, parameters: NDArray) -> NDArray:
    """Return the (..., n_classes) log-likelihoods of (..., n_channels) ``values``."""
    result = np.zeros((*values.shape[:-1], parameters.shape[1]), np.float32)
    _add_log_likelihoods(values, parameters, result)
    return result


def _add_log_likelihoods(values: NDArray, parameters: NDArray, scores: NDArray) -> None:
    """Add `compute_log_likelihoods` to ``scores``. NumPy is slow along a short last axis."""
    centers, scales = parameters
    for (index, channel), scale in np.ndenumerate(scales):
        max_difference = _MAX_DISTANCE * min(scale, 1)
        terms = values[..., channel] - centers[index, channel]
        terms.clip(-max_difference, max_difference, out=terms)
        terms /= scale * _DEGREES_OF_FREEDOM**0.5
        np.log1p(np.square(terms, out=terms), out=terms)
        scores[..., index] -= (_DEGREES_OF_FREEDOM + 1) / 2 * terms + np.log(scale)


def apply_intensity_classes(
    probabilities: LazyArray,
    array: Array,
    parameters: NDArray,
    get_thread_count: Callable[[], int],
) -> LazyArray:
    """Multiply the network's ``probabilities`` by the likelihood of the values in ``array``."""
    n_classes = probabilities.shape[-1]
    offsets = np.zeros(n_classes, np.float32)

    def compute_region(region: Region) -> NDArray:
        result = np.maximum(probabilities[region], _MIN_PROBABILITY, order="C")
        all_scores = result.reshape(-1, n_classes, copy=False)
        all_values = array[region].reshape(len(all_scores), -1)

        def update_chunk(start: int) -> None:
            chunk = slice(start, start + _CHUNK_PIXEL_COUNT)
            scores = np.log(all_scores[chunk], out=all_scores[chunk])
            _add_log_likelihoods(all_values[chunk], parameters, scores)
            _pixels.apply_softmax(scores, 1, offsets, 1)

        starts = range(0, len(all_scores), _CHUNK_PIXEL_COUNT)
        map_in_threads(update_chunk, starts, get_thread_count())
        return result

    return derive_lazy_array(compute_region, [probabilities, array], n_classes, None, 8 * n_classes)


def _compute_error_rate(scores: NDArray, y: NDArray) -> float:
    """Return the mean over the classes of the fraction whose largest score is another class's."""
    return float(np.mean(np.bincount(y, scores.argmax(axis=1) != y) / np.bincount(y)))
