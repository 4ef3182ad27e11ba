"""The segmenters' base classes: validation, resampling, and labels from probabilities."""

from collections.abc import Callable
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import Tags

from .. import metrics
from .._core.base import (
    COMMON_CONSTRAINTS,
    ImageEstimator,
    convert_to_input_backend,
    map_samples,
    map_samples_concurrently,
    rollback_on_error,
)
from .._core.composition import is_pipeline, unwrap_estimator
from .._core.feature_pipelines import transform_lazily
from .._core.image import Image
from .._core.label_checks import check_training_labels, skip_label_checks
from .._core.label_scan import load_labels
from .._core.labels import Labels, SparseLabels
from .._core.lazy.file_arrays import cache_image_reads
from .._core.lazy.operations import drop_channel_axis, map_overlap
from .._core.lazy.resampling import resize_array
from .._core.lazy.tiling import materialize_array
from .._core.normalization import Normalize, fit_intensity_reference
from .._core.pixel_kernels import find_weighted_argmax
from .._core.runtime.threads import set_default_n_jobs
from .._core.sklearn_compat import StrOptions
from .._core.typing import Samples
from .._core.validation import convert_to_input_container

#: Constraints for the parameters of the segmenters that read labels themselves.
LABEL_CONSTRAINTS: dict[str, Any] = {
    **COMMON_CONSTRAINTS,
    "unlabeled": [Integral, None],
    "class_prior": [StrOptions({"auto", "labels", "balanced"}), dict, "array-like"],
}


class Segmenter(ImageEstimator):
    """Base class of the estimators that give each pixel a label.

    Subclasses implement ``fit``, which sets the attributes below, and ``_compute_probabilities``.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The label values, sorted.
    decision_weights_ : ndarray of shape (n_classes,)
        ``predict`` takes the class with the largest probability times weight.
    unlabeled_ : int or None
        The value that marks pixels without a label.
    """

    _streams = True
    classes_: NDArray
    decision_weights_: NDArray
    unlabeled_: int | None

    def predict_proba(self, X: Samples) -> Any:
        """Return each pixel's class probabilities.

        Parameters
        ----------
        X : sequence of arrays or Images
            One image or volume per sample.

        Returns
        -------
        list or ndarray, as ``X`` is
            Per sample, float32 of shape ``(*spatial, n_classes)``, in the order of ``classes_``.
            A Dask, Zarr or h5py array gives a Dask array.
        """
        return convert_to_input_container(
            X, self._predict_each(X, self._compute_probabilities_on_input_grid), channel_axis=-1
        )

    def predict(self, X: Samples) -> Any:
        """Return each pixel's label.

        Parameters
        ----------
        X : sequence of arrays or Images
            One image or volume per sample.

        Returns
        -------
        list or ndarray, as ``X`` is
            Per sample, a label image with the values of ``classes_``. A Dask, Zarr or h5py array
            gives a Dask array.
        """
        return convert_to_input_container(X, self._predict_each(X, self._predict_labels))

    def score(self, X: Samples, y: Samples) -> float:
        """Return the F1 (Dice) of ``predict`` on the labeled pixels, averaged over the classes.

        Parameters
        ----------
        X : sequence of arrays or Images
            One image or volume per sample.
        y : sequence of label images
            The true labels.

        Returns
        -------
        float
            From 0 to 1.
        """
        return metrics.macro_f1_scorer(self, X, y)

    def _predict_each(self, X: Samples, function: Callable[[Image], Any]) -> list[Any]:
        verbose = getattr(self, "verbose", 0)

        def predict_sample(image: Image) -> Any:
            return convert_to_input_backend(function(cache_image_reads(image)), image, verbose)

        with set_default_n_jobs(getattr(self, "n_jobs", None)):
            images = self._check_images(X)
            map_images = map_samples_concurrently if self._is_thread_safe() else map_samples
            return map_images(predict_sample, images, "Predicting", verbose)

    def _is_thread_safe(self) -> bool:
        """Return whether the fitted estimator may predict several images at a time."""
        return False

    def _compute_probabilities(self, image: Image) -> Any:
        """Return one validated image's probabilities, as an array or a `LazyArray`."""
        raise NotImplementedError

    def _compute_probabilities_on_input_grid(self, image: Image) -> Any:
        """Compute probabilities at the fitted spacing, and resample them to the image's grid."""
        probabilities, shape = (
            self._compute_probabilities(self._resample_to_fitted_spacing(image)),
            image.spatial_shape,
        )
        if probabilities.shape[:-1] == shape:
            return probabilities
        # Interpolating before weighting would move each boundary into the class of less weight.
        weights = self.decision_weights_.astype(np.float32)
        return _reweight_probabilities(
            resize_array(_reweight_probabilities(probabilities, weights), shape), 1 / weights
        )

    def _predict_labels(self, image: Image) -> Any:
        """Return one validated image's labels, as an array or a lazy one."""
        weights, classes = self.decision_weights_, self.classes_
        labels = map_overlap(
            lambda block: compute_weighted_argmax(block, weights, classes)[..., np.newaxis],
            self._compute_probabilities_on_input_grid(image),
            1,
            (0,) * len(image.spatial_shape),
            dtype=classes.dtype,
        )
        return drop_channel_axis(labels)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags


class LearningSegmenter(Segmenter):
    """A segmenter that needs only images and labels. Subclasses implement ``_fit``.

    Attributes
    ----------
    spacing_, unit_ : tuple of float and str, or None
        The median pixel size of the training images, if known. Other images are resampled to it.
    """

    _resamples_input = True
    n_jobs: int | None

    @property
    def _spatial_dims(self) -> tuple[int, ...]:  # type: ignore[override]
        """Only volumes have the neighboring sections that a ``neighbors`` parameter asks for."""
        return (2, 3) if getattr(self, "neighbors", None) is None else (3,)

    @rollback_on_error
    def fit(self, X: Samples, y: Samples) -> Self:
        """Learn from labeled images.

        Parameters
        ----------
        X : sequence of arrays or Images
            One image or volume per sample, channels last.
        y : sequence of label images
            Dense masks or scribbles, each with its image's spatial shape. Of Dask, Zarr and h5py
            arrays, the labels are read once, and the images only around them.

        Returns
        -------
        self
            The fitted segmenter.

        Raises
        ------
        ValueError
            If the labels look like one id per object, or if 0 seems to mean "not annotated".
            ``unlabeled=None`` declares that every value is a class.
        """
        images, labels = self._check_fit_images_and_labels(X, y, lazy=True)
        with set_default_n_jobs(self.n_jobs):
            images, labels, loaded_labels = self._load_samples(images, labels)
            check_training_labels(images, loaded_labels, self._get_unlabeled(), labels)
            with skip_label_checks():
                self._fit(images, loaded_labels)
        return self

    def _load_samples(
        self, images: list[Image], labels: list[Any]
    ) -> tuple[list[Image], list[Any], list[Labels]]:
        """Return the images and labels at the fitted spacing, and those labels in memory."""
        unlabeled = self._get_unlabeled()
        images, labels = self._resample_samples(images, labels, unlabeled)
        return images, labels, load_labels(labels, unlabeled)

    def _get_unlabeled(self) -> int | None:
        """Return the value that is to mark pixels without a label."""
        return getattr(self, "unlabeled", None)

    def _fit_normalization(
        self, images: list[Image], labels: list[Labels], normalize: Normalize, unlabeled: int | None
    ) -> None:
        """Set ``intensity_reference_`` from the images that have any label."""
        labeled_images = [
            image
            for image, label in zip(images, labels, strict=True)
            if np.any((label.values if isinstance(label, SparseLabels) else label) != unlabeled)
        ]
        self.intensity_reference_ = fit_intensity_reference(labeled_images, normalize)

    def _fit(self, images: list[Image], labels: list[Labels]) -> None:
        """Learn from validated images of one pixel size. Large labels may be `SparseLabels`."""
        raise NotImplementedError


def predict_lazy_probabilities(estimator: Any, image: Image) -> Image:
    """Return a fitted segmenter's probabilities, lazy if possible, with the spacing it used."""
    estimator = unwrap_estimator(estimator)
    if is_pipeline(estimator):
        return predict_lazy_probabilities(estimator[-1], transform_lazily(estimator[:-1], image))
    if isinstance(estimator, Segmenter):
        image = estimator._check_images([image])[0]
        with set_default_n_jobs(getattr(estimator, "n_jobs", None)):
            data = estimator._compute_probabilities_on_input_grid(cache_image_reads(image))
    else:
        result = estimator.predict_proba([image.replace(data=materialize_array(image.data))])[0]
        data = np.asarray(result, np.float32)
    return Image(data, image.spacing, channel_axis=-1)


def _reweight_probabilities(probabilities: Any, weights: NDArray) -> Any:
    """Multiply probabilities by weights, lazily, and renormalize them."""

    def reweight_block(block: NDArray) -> NDArray:
        products = block * weights
        products /= sum(np.moveaxis(products, -1, 0)[..., np.newaxis])
        return products

    return map_overlap(reweight_block, probabilities, len(weights), (0,) * (probabilities.ndim - 1))


def compute_weighted_argmax(probabilities: NDArray, weights: NDArray, classes: NDArray) -> NDArray:
    """Return the class with the largest probability times weight; the first in a tie."""
    values = np.ascontiguousarray(probabilities, np.result_type(probabilities.dtype, np.float32))
    indices = np.empty(values.shape[:-1], np.intp)
    weights = np.ascontiguousarray(weights, np.float64)
    find_weighted_argmax(values.reshape(-1, len(classes)), weights, indices.reshape(-1))
    return classes.take(indices, mode="clip")
