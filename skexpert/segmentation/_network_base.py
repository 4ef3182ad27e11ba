"""The base class of the segmenters that take ``sample_weight`` and ``warm_start``."""

from typing import Any, NamedTuple, Self

import numpy as np

from .._core.base import rollback_on_error
from .._core.image import Image
from .._core.label_checks import check_training_labels, skip_label_checks
from .._core.labels import Labels, count_label_values
from .._core.normalization import Normalize
from .._core.runtime.threads import set_default_n_jobs
from .._core.typing import Samples
from .._core.validation import check_images_and_labels
from ._base import LearningSegmenter
from ._labels import (
    ClassBalance,
    ClassPriorLike,
    check_class_count,
    choose_fill_value,
    compute_class_balance,
)
from ._outliers import normalize_and_compress_outliers
from ._sample_weights import Weights, check_sample_weight, load_weights, remove_unweighted_labels


class TrainingSet(NamedTuple):
    """Normalized images of one pixel size, with their labels and any weights.

    ``fill_value`` marks the pixels without a label, which include those of weight 0.
    """

    images: list[Image]
    labels: list[Labels]
    weights: list[Weights] | None
    fill_value: int
    balance: ClassBalance


class NetworkSegmenter(LearningSegmenter):
    """A segmenter whose training can be weighted and continued. Subclasses implement ``_train``."""

    class_prior: ClassPriorLike
    normalize: Normalize
    unlabeled: int | None
    warm_start: bool

    _learns_normalization = True

    @rollback_on_error
    def fit(self, X: Samples, y: Samples, sample_weight: Any = None) -> Self:
        """Learn from labeled images.

        Parameters
        ----------
        X : sequence of arrays or Images
            One image or volume per sample, channels last.
        y : sequence of label images
            Dense masks or scribbles, each with its image's spatial shape. Of Dask, Zarr and h5py
            arrays, the labels are read once, and the images only around them.
        sample_weight : sequence of floats or arrays, optional
            Per sample, the weight of all its labeled pixels, or an array with one weight per
            pixel. Only the ratios matter. A pixel of weight 0 counts as unlabeled.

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
        self._check_params()
        is_warm = bool(self.warm_start) and hasattr(self, "classes_")
        if is_warm:  # The fitted layout and pixel size stay.
            self._check_warm_start()
            images, labels = check_images_and_labels(self._check_images(X), y, lazy=True)
        else:
            images, labels = self._check_fit_images_and_labels(X, y, lazy=True)
        if sample_weight is not None:
            sample_weight = check_sample_weight(sample_weight, images)
        with set_default_n_jobs(self.n_jobs):
            training_set = self._build_training_set(images, labels, sample_weight, is_warm)
            with skip_label_checks():
                self._train(training_set, is_warm)
        return self

    def _build_training_set(
        self, images: list[Image], label_arrays: list[Any], weight_arrays: Any, is_warm: bool
    ) -> TrainingSet:
        """Resample, load, check and normalize validated samples."""
        unlabeled = self.unlabeled
        images, label_arrays, labels = self._load_samples(images, label_arrays)
        label_dtype = None
        weights = None
        if weight_arrays is not None:
            values, _ = count_label_values(labels)
            label_dtype = values.dtype
            unlabeled = choose_fill_value(values, unlabeled)
            weights = load_weights(weight_arrays, labels)
            labels, weights = remove_unweighted_labels(labels, weights, unlabeled)
            label_arrays = [
                array if getattr(label, "is_subsampled", False) else label
                for array, label in zip(label_arrays, labels, strict=True)
            ]
        if self.unlabeled is not None:
            check_training_labels(images, labels, unlabeled, label_arrays)
        balance = compute_class_balance(labels, unlabeled, self.class_prior, weights)
        check_class_count(len(balance.classes))
        balance = balance._replace(classes=np.asarray(balance.classes, label_dtype))
        if not is_warm:
            self._fit_normalization(images, labels, self.normalize, unlabeled)
        reference = self.intensity_reference_
        images = [normalize_and_compress_outliers(x, self.normalize, reference) for x in images]
        fill_value = choose_fill_value(balance.classes, unlabeled)
        return TrainingSet(images, labels, weights, fill_value, balance)

    def _check_warm_start(self) -> None:
        """Raise ValueError if the parameters do not allow the fitted model's training to go on."""
        raise NotImplementedError

    def _train(self, training_set: TrainingSet, is_warm: bool) -> None:
        """Set the fitted attributes; with ``is_warm``, starting from their current values."""
        raise NotImplementedError
