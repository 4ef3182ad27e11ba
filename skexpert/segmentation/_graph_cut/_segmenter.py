"""A graph cut on another segmenter's probabilities."""

import os
from collections.abc import Sequence
from numbers import Real
from typing import Any, ClassVar, Self

import joblib
import numpy as np
from numpy.typing import NDArray
from sklearn.base import MetaEstimatorMixin, is_classifier

from ..._core.base import rollback_on_error
from ..._core.image import Image
from ..._core.label_scan import load_labels
from ..._core.lazy.file_arrays import map_elementwise
from ..._core.normalization import Normalize, normalize_image
from ..._core.runtime.threads import get_thread_count, set_default_n_jobs
from ..._core.sklearn_compat import HasMethods, Interval
from ..._core.typing import Array, Samples
from ..._core.validation import find_classes
from ...features import compute_relative_spacing
from ...metrics import final_segmenter
from .._base import Segmenter, predict_lazy_probabilities
from .._nested import find_parameter
from .._shared_fit import fit_with_cache
from ._image_terms import clip_outliers_and_find_padding, estimate_sigma
from ._labeling import CUT_CONSTRAINTS, check_block_shape, check_terms, graph_cut


class GraphCutSegmenter(MetaEstimatorMixin, Segmenter):
    """Smooth a segmenter's labels with a graph cut, along the image's edges.

    ``predict`` minimizes the energy of `skexpert.segmentation.graph_cut`, with the inner
    segmenter's ``decision_weights_`` as class weights: with its three terms at zero, it gives the
    inner segmenter's labels. ``predict_proba`` gives the inner probabilities unchanged.

    After feature transformers in a Pipeline, the edges come from the intensities that the features
    were computed from.

    Parameters
    ----------
    estimator : segmenter
        Anything that takes images and has ``predict_proba`` and ``classes_``, or a Pipeline that
        ends in it.
    smoothness : float, default=1
        The cost of neighbors having different labels, where the image is flat.
    flux : float, default=0
        The weight of the gradient flux, which keeps thin lines. For two classes only.
    continuation : float, default=0
        The cost of ending the foreground along a line. For two classes only.
    sigma : float, optional
        The contrast at which an edge becomes cheap to cut, in normalized intensities. By default,
        each sample's root mean square difference between neighbors, without hot pixels and a
        black border.
    pos_label : int, optional
        The label of the thin structures, for ``flux``, ``continuation`` and ``pos_weight``. By
        default, the highest.
    pos_weight : float, default=1
        A factor on the weight of ``pos_label``, to compensate for erosion by ``smoothness``.
    line_length : int, default=11
        The length in pixels of the line filter that gives ``continuation`` its direction.
    block_shape : int or sequence of int, optional
        Predict and cut blocks of this shape one by one, for samples too large to cut whole. By
        default, only a Dask, Zarr or h5py array that ``working_memory`` cannot hold is split.
    overlap : int, default=32
        The width of each block's halo, in pixels of the finest axis.
    max_memory : float, optional
        The memory limit of a cut, in MiB. By default, the machine's available memory.
    memory : path or joblib.Memory, optional
        Where to cache fitted inner segmenters, so that a search over the weights fits one per fold.
        The directory holds pickles: use one that only you can write to.
    normalize : "robust", (low, high) or None, default="robust"
        How to scale raw intensities for the cut's own terms.
    spacing : sequence of float, optional
        The pixel size of plain arrays. By default, the inner segmenter's.
    n_jobs : int, optional
        The number of threads, also for nested estimators that set none. None uses every core.
    verbose : int, default=0
        Whether to show progress bars.

    Attributes
    ----------
    estimator_ : segmenter
        The fitted copy of ``estimator``.
    classes_, decision_weights_, unlabeled_
        Those of ``estimator_``.
    voxel_shape_ : tuple of float or None
        The relative spacing of samples whose own is unknown: what ``estimator_`` was trained on, or
        measured.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.linear_model import LogisticRegression
    >>> from skexpert import GraphCutSegmenter, PixelClassifier
    >>> y = np.zeros((2, 32, 32), int)
    >>> y[:, 8:24, 8:24] = 1
    >>> X = y + np.random.default_rng(0).normal(0, 0.5, y.shape)  # synthetic noisy squares
    >>> model = GraphCutSegmenter(PixelClassifier(LogisticRegression()), smoothness=2)
    >>> model.fit(X[:1], y[:1]).score(X[1:], y[1:]) > model.estimator_.score(X[1:], y[1:]) + 0.1
    True
    """

    _decides_per_pixel = False
    _block_tolerance = 0.005
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **CUT_CONSTRAINTS,
        "estimator": [HasMethods(["fit", "predict_proba"])],
        "pos_label": [Real, "boolean", None],
        "pos_weight": [Interval(Real, 0, None, closed="neither")],
        "memory": [str, os.PathLike, joblib.Memory, None],
    }

    def __init__(
        self,
        estimator: Any,
        *,
        smoothness: float = 1.0,
        flux: float = 0.0,
        continuation: float = 0.0,
        sigma: float | None = None,
        pos_label: int | None = None,
        pos_weight: float = 1.0,
        line_length: int = 11,
        block_shape: Sequence[int] | int | None = None,
        overlap: int = 32,
        max_memory: float | None = None,
        memory: Any = None,
        normalize: Normalize = "robust",
        spacing: Sequence[float] | None = None,
        n_jobs: int | None = None,
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.smoothness = smoothness
        self.flux = flux
        self.continuation = continuation
        self.sigma = sigma
        self.pos_label = pos_label
        self.pos_weight = pos_weight
        self.line_length = line_length
        self.block_shape = block_shape
        self.overlap = overlap
        self.max_memory = max_memory
        self.memory = memory
        self.normalize = normalize
        self.spacing = spacing
        self.n_jobs = n_jobs
        self.verbose = verbose

    @rollback_on_error
    def fit(self, X: Samples, y: Samples, **fit_params: Any) -> Self:
        """Fit the inner segmenter, or load it from ``memory``. The cut itself learns nothing.

        Parameters
        ----------
        X : sequence of arrays or Images
            One image or volume per sample.
        y : sequence of label images
            The labels, each with its image's spatial shape.
        **fit_params
            Passed to the inner segmenter's ``fit``.

        Returns
        -------
        self
            The fitted estimator.
        """
        images, labels = self._check_fit_images_and_labels(X, y, lazy=True)
        if self.block_shape is not None:
            check_block_shape(self.block_shape, self.n_spatial_dims_)
        segmenter = final_segmenter(self.estimator)
        if is_classifier(segmenter):
            raise TypeError(
                f"estimator must be a segmenter, but {type(segmenter).__name__} gives one label "
                "per sample: wrap it in a PixelClassifier."
            )
        parameter_name, unlabeled = find_parameter(self.estimator, "unlabeled")
        if parameter_name and (self.flux or self.continuation or self.pos_label is not None):
            self._check_classes(find_classes(load_labels(labels, unlabeled), unlabeled))
        with set_default_n_jobs(self.n_jobs):
            estimator = fit_with_cache(self.estimator, images, labels, fit_params, self.memory)
        segmenter = final_segmenter(estimator)
        classes = np.asarray(segmenter.classes_)
        self._check_classes(classes)
        self.estimator_ = estimator
        self.classes_ = classes
        self.decision_weights_ = np.asarray(
            getattr(segmenter, "decision_weights_", np.ones(len(classes), np.float32))
        )
        self.unlabeled_ = getattr(segmenter, "unlabeled_", -1)
        self.voxel_shape_ = getattr(segmenter, "spacing_", None)
        if (
            self.voxel_shape_ is None
            and self.n_spatial_dims_ == 3
            and hasattr(segmenter, "anisotropy_")
        ):
            self.voxel_shape_ = (segmenter.anisotropy_, 1.0, 1.0)
        return self

    def _check_classes(self, classes: NDArray) -> None:
        check_terms(len(classes), self.flux, self.continuation)
        if self.pos_label is not None and self.pos_label not in classes:
            raise ValueError(f"pos_label={self.pos_label} is not one of the classes, {classes}.")

    @property
    def _multi_class(self) -> bool:
        return not (self.flux or self.continuation)

    def _compute_probabilities(self, image: Image) -> Array:
        return predict_lazy_probabilities(self.estimator_, image).data

    def _predict_labels(self, image: Image) -> Array:
        probabilities = predict_lazy_probabilities(self.estimator_, image)
        indices = self._compute_class_indices(image, probabilities)
        classes = self.classes_
        return map_elementwise(indices, self.n_spatial_dims_, classes.__getitem__, classes.dtype)

    def _compute_class_indices(self, image: Image, probabilities: Image) -> Array:
        """Return each label's index in ``classes_``, given the inner probabilities."""
        source = (
            normalize_image(image, self.normalize).data if image.source is None else image.source
        )
        positive_index = (
            -1 if self.pos_label is None else self.classes_.tolist().index(self.pos_label)
        )
        weights = self.decision_weights_.astype(np.result_type(self.decision_weights_, np.float32))
        weights[positive_index] *= self.pos_weight
        spacing = probabilities.spacing or self.voxel_shape_
        sigma = self.sigma
        source, padding = clip_outliers_and_find_padding(source)
        if padding is not None and sigma is None and self.smoothness:
            distances = np.array(compute_relative_spacing(spacing, self.n_spatial_dims_))
            sigma = estimate_sigma(source, distances, get_thread_count(self.n_jobs), padding)
        return graph_cut(
            probabilities.data,
            source,
            smoothness=self.smoothness,
            flux=self.flux,
            continuation=self.continuation,
            sigma=sigma,
            foreground=0 if positive_index == 0 else 1,
            line_length=self.line_length,
            class_weights=weights,
            spacing=spacing,
            block_shape=self.block_shape,
            overlap=self.overlap,
            max_memory=self.max_memory,
            n_jobs=self.n_jobs,
            verbose=self.verbose,
        )
