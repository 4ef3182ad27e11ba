"""Common statistics of an estimator's result.

Objects are, in label images, the connected regions of one value other than the background (the
first of ``classes_``, or 0). In a table they are a clusterer's clusters, whose volume is their
number of rows; the rows that an outlier detector rejects; or the rows that a classifier puts in any
class but the first.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from skimage.measure import label
from sklearn.base import is_clusterer, is_outlier_detector, is_regressor

from .._core.composition import transform_to_last_step
from .._core.image import Image
from .._core.units import convert_length, get_unit_symbol


def mean_object_volume(estimator: Any, X: Any) -> float:
    """Return the mean volume of the objects in all samples, or NaN if there are none.

    Parameters
    ----------
    estimator : fitted estimator
        A detector, segmenter, clusterer, outlier detector or classifier. One without ``predict``,
        such as DBSCAN, must have been fitted on ``X``.
    X : sequence of images, or table
        The samples whose objects are measured.

    Returns
    -------
    float
        In cubic millimeters (square, for 2-D images) where the unit of length is known: for
        `PlaqueDetector`, and for an `Image` with a unit. Otherwise in the unit of the spacing, in
        voxels without one, and in rows for a table.
    """
    volumes, _ = _measure_objects(estimator, X)
    return float(volumes.mean()) if len(volumes) else math.nan


def median_object_volume(estimator: Any, X: Any) -> float:
    """Return the median volume of the objects in all samples, or NaN if there are none.

    Parameters
    ----------
    estimator : fitted estimator
        As for `mean_object_volume`.
    X : sequence of images, or table
        The samples whose objects are measured.

    Returns
    -------
    float
        In the unit of `mean_object_volume`.
    """
    volumes, _ = _measure_objects(estimator, X)
    return float(np.median(volumes)) if len(volumes) else math.nan


def object_count(estimator: Any, X: Any) -> float:
    """Return the number of objects in all samples.

    Parameters
    ----------
    estimator : fitted estimator
        As for `mean_object_volume`.
    X : sequence of images, or table
        The samples whose objects are measured.

    Returns
    -------
    float
        The total count.
    """
    return float(len(_measure_objects(estimator, X)[0]))


def object_density(estimator: Any, X: Any) -> float:
    """Return the number of objects per searched volume.

    Parameters
    ----------
    estimator : fitted estimator
        As for `mean_object_volume`.
    X : sequence of images, or table
        The samples whose objects are measured.

    Returns
    -------
    float
        In the inverse of the unit of `mean_object_volume`.
    """
    volumes, searched_volume = _measure_objects(estimator, X)
    return len(volumes) / searched_volume if searched_volume else math.nan


def foreground_fraction(estimator: Any, X: Any) -> float:
    """Return the fraction of the searched volume that objects fill.

    Parameters
    ----------
    estimator : fitted estimator
        As for `mean_object_volume`.
    X : sequence of images, or table
        The samples whose objects are measured.

    Returns
    -------
    float
        From 0 to 1.
    """
    volumes, searched_volume = _measure_objects(estimator, X)
    return float(volumes.sum() / searched_volume) if searched_volume else math.nan


STATISTICS = {
    statistic.__name__: statistic
    for statistic in (
        mean_object_volume,
        median_object_volume,
        object_count,
        object_density,
        foreground_fraction,
    )
}


def _measure_objects(estimator: Any, X: Any) -> tuple[NDArray, float]:
    """Return every object's volume, and the volume searched."""
    estimator, X = transform_to_last_step(estimator, X)
    if hasattr(estimator, "_object_volumes"):
        samples = estimator._object_volumes(X)
    elif is_regressor(estimator) or not any(hasattr(estimator, a) for a in ("predict", "labels_")):
        raise TypeError(
            f"{type(estimator).__name__} gives no labels to find objects in: "
            "give the Prior a statistic of your own."
        )
    else:
        results = estimator.predict(X) if hasattr(estimator, "predict") else estimator.labels_
        if np.ndim(results[0]) < 2:
            return _measure_row_objects(estimator, np.asarray(results))
        samples = [_measure_connected_regions(estimator, result) for result in results]
    return np.concatenate([volumes for volumes, _ in samples]), sum(size for _, size in samples)


def _measure_row_objects(estimator: Any, labels: NDArray) -> tuple[NDArray, float]:
    """Return the row count of each object in a table's ``labels``, and the total row count."""
    if is_outlier_detector(estimator):
        return np.ones(np.count_nonzero(labels == -1)), len(labels)
    if hasattr(estimator, "classes_") and not is_clusterer(estimator):
        return np.ones(np.count_nonzero(labels != estimator.classes_[0])), len(labels)
    return np.unique(labels[labels >= 0], return_counts=True)[1], len(labels)


def _measure_connected_regions(estimator: Any, result: Any) -> tuple[NDArray, float]:
    """Return the volume of each connected region of the label image ``result``, and its total."""
    spacing, unit = getattr(estimator, "spacing", None), None
    if isinstance(result, Image) and result.spacing:
        spacing, unit = result.spacing, get_unit_symbol(result.unit)
    labels = np.asarray(result)
    lengths = np.broadcast_to(1.0 if spacing is None else spacing, labels.ndim)
    voxel_volume = math.prod(convert_length(length, unit, unit and "mm") for length in lengths)
    regions = label(labels, background=int(getattr(estimator, "classes_", [0])[0]))
    return np.bincount(regions.ravel())[1:] * voxel_volume, labels.size * voxel_volume
