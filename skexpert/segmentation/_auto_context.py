"""A cascade of segmenters, each of which sees the last one's probabilities."""

import math
from numbers import Integral
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_random_state

from .._core.base import COMMON_CONSTRAINTS
from .._core.feature_pipelines import transform_lazily
from .._core.image import Image
from .._core.labels import Labels, SparseLabels
from .._core.lazy.block_planning import compute_receptive_radius
from .._core.lazy.dask_arrays import is_lazy
from .._core.lazy.operations import cache_array, concatenate_channels, crop_array, map_overlap
from .._core.lazy.regions import (
    Halo,
    add_halos,
    expand_region,
    get_region_shape,
    get_working_memory,
)
from .._core.lazy.tiling import LazyArray, materialize_array
from .._core.normalization import normalize_image
from .._core.runtime.progress import track_progress
from .._core.sklearn_compat import HasMethods, Interval
from .._core.typing import Array, RandomStateLike
from .._core.validation import find_classes
from ..metrics import final_segmenter
from ..sections import FLOW_CONSTRAINT, NeighborSectionFeatures
from ._base import LearningSegmenter, predict_lazy_probabilities
from ._labels import choose_fill_value, find_labeled_region, split_labels
from ._nested import clone_with_defaults, clone_with_parameters, disable_progress, find_parameter
from ._scribbles import is_scribbled

#: Context is stored, not recomputed on each read, if this fraction of an example is labeled.
_MIN_DENSE_FRACTION = 1 / 64
#: Context is also stored for examples in memory of up to this many pixels.
_MAX_STORED_PIXELS = 2**23


class _Example(NamedTuple):
    """A normalized image with one fold's labels, and the previous stage's context channels."""

    image: Image
    labels: Labels
    fold: int
    n_labels: int = 0
    context: Array | None = None


class AutoContextSegmenter(LearningSegmenter):
    """Segment in stages: each sees the image and the probabilities of the one before (Tu, 2008).

    Later stages learn what plausible results look like, so they close gaps and drop specks. They
    need to see a pixel's neighborhood, through features or patches. ``unlabeled`` and
    ``normalize`` are those of ``estimator``.

    Parameters
    ----------
    estimator : segmenter or Pipeline
        Cloned for every stage.
    n_stages : int, default=3
        The number of stages.
    neighbors : {"dis", "sift", "tvl1"} or callable, optional
        For stacks of sections: later stages also see the mean probabilities of the two
        neighboring sections, warped by this optical flow.
    cv : int or None, default=2
        Later stages learn from probabilities of models that did not see the pixels' labels: this
        many extra models per stage. None uses the stage's own, which is faster, and sound only if
        there are far more labels than ``estimator`` can memorize.
    n_jobs : int, optional
        The number of threads for nested estimators that set none. None is every core.
    random_state : int, RandomState or None, default=None
        Seeds nested estimators that have no seed.
    verbose : int, default=0
        Whether to show progress bars.

    Attributes
    ----------
    estimators_ : list of segmenters
        The stages.
    classes_ : ndarray of shape (n_classes,)
        The sorted label values.
    decision_weights_ : ndarray of shape (n_classes,)
        The last stage's.
    spacing_, unit_ : tuple of float and str, or None
        The training images' median pixel size, if known. Other images are resampled to it.
    kernels_ : ndarray of shape (n_kernels, *patch_shape, n_channels)
        The first stage's kernels, if it has any.

    Examples
    --------
    >>> from sklearn.linear_model import LogisticRegression
    >>> from skexpert import AutoContextSegmenter, PixelClassifier, PixelFeatures
    >>> from skexpert.datasets import make_sections
    >>> X, y = make_sections(3, (64, 64), random_state=0)
    >>> stage = PixelClassifier(LogisticRegression(max_iter=1000), PixelFeatures(["gaussian"]))
    >>> AutoContextSegmenter(stage, n_stages=2).fit(X[:2], y[:2]).predict(X[2:]).shape
    (1, 64, 64)
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **COMMON_CONSTRAINTS,
        "estimator": [HasMethods(["fit", "predict_proba"])],
        "n_stages": [Interval(Integral, 1, None, closed="left")],
        "neighbors": FLOW_CONSTRAINT,
        "cv": [Interval(Integral, 2, None, closed="left"), None],
    }

    def __init__(
        self,
        estimator: Any,
        n_stages: int = 3,
        *,
        neighbors: Any = None,
        cv: int | None = 2,
        n_jobs: int | None = None,
        random_state: RandomStateLike = None,
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.n_stages = n_stages
        self.neighbors = neighbors
        self.cv = cv
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def _get_unlabeled(self) -> int | None:
        return find_parameter(self.estimator, "unlabeled")[1]

    def _fit(self, images: list[Image], labels: list[Labels]) -> None:
        if self.neighbors is not None and self.n_stages < 2:
            raise ValueError("neighbors needs n_stages >= 2: it warps an earlier stage's result.")
        key, unlabeled = find_parameter(self.estimator, "unlabeled")
        if key is None:
            raise ValueError(
                f"estimator must be a segmenter, got {type(self.estimator).__name__}. "
                "Wrap a classifier in PixelClassifier."
            )
        classes = find_classes(labels, unlabeled)
        fill_value = choose_fill_value(classes, unlabeled)
        template = clone_with_parameters(self.estimator, unlabeled=fill_value)
        prior = find_parameter(template, "class_prior")[1]
        is_counted = isinstance(prior, str) and prior == "labels"
        has_scribbles = not is_counted and is_scribbled(labels, unlabeled)
        if isinstance(prior, str) and prior == "auto" and not has_scribbles:
            # Split into folds, dense labels could be mistaken for scribbles.
            template = clone_with_parameters(template, class_prior="labels")
        context_template = clone_with_parameters(template, calibrate=False)
        if has_scribbles:
            # A small prior would suppress a rare class in the context.
            context_template = clone_with_parameters(context_template, class_prior="balanced")
        rng = check_random_state(self.random_state)

        def fit_stage(examples: list[_Example], is_final: bool = False) -> Any:
            seed = None if self.random_state is None else rng.randint(2**31)
            inputs = [_append_context(example.image, example.context) for example in examples]
            stage = template if is_final else context_template
            stage = clone_with_defaults(stage, seed, self.verbose)
            return disable_progress(stage.fit(inputs, [example.labels for example in examples]))

        def add_context(stage: Any, examples: list[_Example]) -> list[_Example]:
            models = [
                fit_stage([example for example in examples if example.fold != fold])
                for fold in range(self.cv or 0)
            ]
            return self._add_context(models or [stage], examples)

        self.neighbors_ = self.neighbors
        normalize = find_parameter(self.estimator, "normalize")[1]
        self._fit_normalization(images, labels, normalize, self._get_unlabeled())
        images = [self._normalize_image(image) for image in images]
        examples = [_Example(image, label, 0) for image, label in zip(images, labels, strict=True)]
        stages: list[Any] = []
        for index in track_progress(range(self.n_stages), "Stages", self.verbose):
            if index == 1:
                folds = split_labels(labels, classes, fill_value, self.cv) if self.cv else [labels]
                halo = self._compute_cascade_halo(stages[0], images[0])
                examples = [
                    example
                    for fold, parts in enumerate(folds)
                    for image, label in zip(images, parts, strict=True)
                    if (example := _crop_example(image, label, fold, fill_value, halo))
                ]
            if stages:
                examples = add_context(stages[-1], examples)
            stages.append(fit_stage(examples, is_final=index == self.n_stages - 1))
        self.estimators_ = stages
        self.classes_ = classes
        self.unlabeled_ = unlabeled
        self.decision_weights_ = final_segmenter(stages[-1]).decision_weights_

    @property
    def kernels_(self) -> NDArray:
        """The first stage's kernels, of shape (n_kernels, *patch_shape, n_channels)."""
        return final_segmenter(self.estimators_[0]).kernels_

    def _normalize_image(self, image: Image) -> Image:
        normalize = find_parameter(self.estimator, "normalize")[1]
        return normalize_image(image, normalize, self.intensity_reference_)

    def _add_context(self, models: list[Any], examples: list[_Example]) -> list[_Example]:
        """Replace each example's context by the one that its fold's model predicts."""
        results = []
        available_bytes = get_working_memory() / 4
        for example in track_progress(examples, "Computing context", self.verbose):
            context = self._compute_context(models[example.fold], example.image, example.context)
            n_pixels = math.prod(example.labels.shape)
            context_bytes = 4 * math.prod(context.shape)
            is_dense = example.n_labels >= _MIN_DENSE_FRACTION * n_pixels
            if is_lazy(example.image.data):
                should_store = is_dense and context_bytes <= available_bytes
            else:
                should_store = is_dense or n_pixels <= _MAX_STORED_PIXELS
            if should_store:
                context = materialize_array(context, self.verbose, "Tiles")
                available_bytes -= context_bytes
            results.append(example._replace(context=context))
        return results

    def _compute_context(self, stage: Any, image: Image, context: Array | None) -> Array:
        """Return a stage's probabilities as input channels, without the redundant first class."""
        array = predict_lazy_probabilities(stage, _append_context(image, context)).data
        n_channels = array.shape[-1] - 1
        halo = (0,) * len(image.spatial_shape)
        channels = cache_array(map_overlap(lambda block: block[..., 1:], array, n_channels, halo))
        if self.neighbors_ is None:
            return channels
        context_image = image.replace(data=channels)
        warping = NeighborSectionFeatures(flow=self.neighbors_).fit([context_image])
        with_neighbors = transform_lazily(warping, context_image)

        def average_neighbors(block: NDArray) -> NDArray:
            center, before, after = np.split(block, 3, axis=-1)
            return np.concatenate([center, (before + after) / 2], axis=-1)

        return cache_array(
            map_overlap(average_neighbors, with_neighbors.data, 2 * n_channels, halo)
        )

    def _compute_cascade_halo(self, stage: Any, image: Image) -> Halo:
        """Return the radius of the cascade's receptive field per axis; None where unknown."""
        n_axes = len(image.spatial_shape)
        n_channels = image.n_channels
        # Zeros replace the image, so that the halos of the steps that produced it do not count.
        zeros = LazyArray(
            lambda region: np.zeros((*get_region_shape(region), n_channels), np.float32),
            image.shape,
            (0,) * n_axes,
        )
        array = predict_lazy_probabilities(stage, image.replace(data=zeros, source=zeros)).data
        if not isinstance(array, LazyArray):
            return (None,) * n_axes
        halo: Halo = tuple(
            None if width is None else max(width, radius)
            for width, radius in zip(array.halo, compute_receptive_radius(array), strict=True)
        )
        halo = halo if self.neighbors is None else add_halos(halo, (1, None, None))
        return tuple(None if width is None else self.n_stages * width for width in halo)

    def _compute_probabilities(self, image: Image) -> Array:
        image = self._normalize_image(image)
        context = None
        for stage in self.estimators_[:-1]:
            context = self._compute_context(stage, image, context)
        return predict_lazy_probabilities(
            self.estimators_[-1], _append_context(image, context)
        ).data


def _append_context(image: Image, context: Array | None) -> Image:
    return (
        image
        if context is None
        else image.replace(data=concatenate_channels([image.data, context]))
    )


def _crop_example(
    image: Image, labels: Labels, fold: int, fill_value: int, halo: Halo
) -> _Example | None:
    """Crop an example to its labels plus ``halo``; return None if it has no labels."""
    region, n_labels = find_labeled_region(labels, fill_value)
    if not n_labels:
        return None
    region, _ = expand_region(region, halo, labels.shape)
    image = image.replace(
        data=crop_array(image.data, region), source=crop_array(image.source, region)
    )
    labels = labels.crop(region) if isinstance(labels, SparseLabels) else labels[region]
    return _Example(image, labels, fold, n_labels)
