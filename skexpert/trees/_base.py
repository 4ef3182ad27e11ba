"""The base class of the convolutional learners: input validation, encoding and inference."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted

from .._core.base import rollback_on_error
from .._core.image import check_spacing
from .._core.learning.patches import (
    PatchClassifier,
    convert_to_patches,
    deduplicate_samples,
    make_batch_slices,
)
from .._core.runtime.threads import get_thread_count, limit_library_threads, map_in_threads
from .._core.seeds import make_generator
from .._core.sklearn_compat import Interval, StrOptions
from .._core.typing import RandomStateLike
from ..transformations import PatchGrid, Transformation
from ._models import DecisionGraphModel, MLPHeadModel, SoftGraphModel
from ._preconditioner import build_split_preconditioner, compute_channel_means
from ._space import KernelSpace
from ._split import TrainingSet
from ._windows import RBFWindowEnsembleModel, WindowEnsembleModel

type TreeModel = DecisionGraphModel | SoftGraphModel | MLPHeadModel | WindowEnsembleModel

#: The model class for each value of the fitted attribute ``kind_``.
_MODEL_CLASSES: dict[str, type[TreeModel]] = {
    cls.KIND: cls
    for cls in (
        DecisionGraphModel,
        SoftGraphModel,
        MLPHeadModel,
        WindowEnsembleModel,
        RBFWindowEnsembleModel,
    )
}


class Predictor(NamedTuple):
    """A fitted model, its kernel space, and the result of its ``prepare_kernels``."""

    space: KernelSpace
    model: TreeModel
    kernels: Any

    def compute_probabilities(self, samples: NDArray) -> NDArray:
        """Return the (n, n_classes) probabilities of encoded samples."""
        return self.model.compute_probabilities(self.space, self.kernels, samples)

    def compute_scores(self, samples: NDArray) -> NDArray:
        """Return float32 log-probabilities of shape (n_classes, n)."""
        return np.log(self.compute_probabilities(samples) + 1e-12).astype(np.float32).T


# Cached outside the estimators, so that inference does not modify them and pickles stay small.
_predictor_cache: WeakKeyDictionary[Any, tuple[dict[str, NDArray], Predictor]] = WeakKeyDictionary()


class ConvolutionalLearner(PatchClassifier):
    """Base class of the classifiers whose splits are convolution kernels."""

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **PatchClassifier._parameter_constraints,
        "transformations": [Transformation, None],
        "basis": [StrOptions({"auto", "pixel", "steerable"})],
        "smoothness": [Interval(Real, 0, None, closed="neither"), StrOptions({"auto"})],
        "max_depth": [Interval(Integral, 1, None, closed="left"), None],
        "min_samples_split": [Interval(Integral, 2, None, closed="left")],
        "validation_fraction": [Interval(Real, 0, 1, closed="neither"), None],
    }

    transformations: Transformation | None
    basis: str
    smoothness: float | str
    max_depth: int | None
    min_samples_split: int
    validation_fraction: float | None
    spacing: Sequence[float] | None
    random_state: RandomStateLike

    @rollback_on_error
    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Learn from labeled patches.

        Parameters
        ----------
        X : array-like of shape (n, *spatial), (n, *spatial, n_channels) or (n, n_features)
            Patches with 1 to 3 spatial axes. ``patch_shape`` reshapes the rows of a table.
        y : array-like of shape (n,)
            Their classes.
        sample_weight : array-like of shape (n,), optional
            Only the ratios between weights matter.

        Returns
        -------
        self
            The fitted estimator.
        """
        X, y, weights = self._check_fit_samples(X, y, sample_weight)
        shape, n_channels = self._get_patch_layout(X.shape[1:])
        space = self._make_space(shape, n_channels, self.spacing, "pixel")
        rows, weights = deduplicate_samples(X, y, weights)
        samples = np.empty((len(rows), space.n_views, space.n_coefs), np.float32)
        for batch in make_batch_slices(len(rows), space.values_per_patch):
            samples[batch] = space.encode_patches(
                convert_to_patches(X[rows[batch]], (*shape, n_channels))
            )
        self._fit_encoded(space, samples, y[rows], weights, np.unique(y), is_pixelwise=False)
        return self

    def predict_proba(self, X: ArrayLike) -> NDArray:
        """Return each patch's class probabilities.

        Parameters
        ----------
        X : array-like
            Patches, shaped as in ``fit`` or flattened.

        Returns
        -------
        ndarray of shape (n, n_classes)
            The probabilities, in the order of ``classes_``.
        """
        predictor = self._get_predictor()
        space = predictor.space
        layout = (*space.grid.shape, space.n_channels)
        rows = self._check_rows(X, layout)
        batch_probabilities = map_in_threads(
            lambda batch: predictor.compute_probabilities(
                space.encode_patches(convert_to_patches(rows[batch], layout))
            ),
            make_batch_slices(len(rows), space.values_per_patch),
            get_thread_count(self.n_jobs),
        )
        return np.concatenate(batch_probabilities)

    @property
    def kernels_(self) -> NDArray:
        """The kernels as images, of shape (n_kernels, *patch_shape, n_channels)."""
        space, model, _ = self._get_predictor()
        return space.render_kernels(model.get_patch_coef(space))

    def _fit_model(
        self, data: TrainingSet, rng: np.random.Generator, n_threads: int
    ) -> tuple[TreeModel, KernelSpace]:
        """Return the model fitted to centered, encoded samples, and the space that it pools in."""
        raise NotImplementedError

    def _get_growth_params(self) -> tuple[float | str, int | None, int, float | None]:
        """Return the parameters that `GrowthConfig` takes after ``learn_split``."""
        return self.smoothness, self.max_depth, self.min_samples_split, self.validation_fraction

    def _make_space(
        self,
        shape: tuple[int, ...],
        n_channels: int,
        spacing: Sequence[float] | None,
        default_basis: str,
    ) -> KernelSpace:
        """Return the kernel space for patches of ``shape``; "auto" means ``default_basis``."""
        grid = PatchGrid.from_spacing(shape, check_spacing(spacing, len(shape)))
        basis = default_basis if self.basis == "auto" else self.basis
        return KernelSpace(grid, n_channels, self.transformations, basis)

    def _fit_encoded(
        self,
        space: KernelSpace,
        samples: NDArray,
        y: NDArray,
        weights: NDArray,
        classes: NDArray,
        independent_counts: NDArray | None = None,
        is_pixelwise: bool = True,
    ) -> None:
        """Fit to encoded ``samples``, which are overwritten, and set the fitted attributes.

        ``is_pixelwise`` declares overlapping patches, whose labels belong to their center pixels.
        """
        weights = self._apply_class_weights(y, weights, classes)
        if not weights.all():
            has_weight = weights > 0
            samples = samples[has_weight]
            y = y[has_weight]
            weights = weights[has_weight]
        rng = make_generator(self.random_state)
        # BLAS rounds differently with each thread count.
        with limit_library_threads(1, "blas"):
            gain = _compute_rescaling_factor(samples)
            samples *= gain
            means = compute_channel_means(space, samples)
            samples -= means
            labels = np.searchsorted(classes, y)
            preconditioner = build_split_preconditioner(space, samples)
            data = TrainingSet(
                space,
                preconditioner,
                samples,
                labels,
                weights / weights.mean(),
                len(classes),
                independent_counts,
                is_pixelwise,
            )
            model, space = self._fit_model(data, rng, get_thread_count(self.n_jobs))
            mean_responses = model.get_patch_coef(space)[:, space.sample_order] @ means.astype(
                float
            )
            model = model.undo_centering(mean_responses)
            model = replace(model, coef=model.coef * gain)
        self.classes_ = classes
        self.transformations_ = clone(space.transformations, safe=False)
        self.basis_ = "steerable" if space.steerable else "pixel"
        self.grid_ = asdict(space.grid)
        self.n_channels_in_ = space.n_channels
        self.n_features_in_ = math.prod(space.grid.shape) * space.n_channels
        self.kind_ = model.KIND
        self.model_ = dict(vars(model))
        _predictor_cache[self] = self.model_, Predictor(space, model, model.prepare_kernels(space))

    def _get_predictor(self) -> Predictor:
        """Return the cached predictor, rebuilding it if ``model_`` has been replaced."""
        check_is_fitted(self, "model_")
        arrays, predictor = _predictor_cache.get(self, (None, None))
        if predictor is None or arrays is not self.model_:
            grid = PatchGrid(**self.grid_)
            space = KernelSpace(grid, self.n_channels_in_, self.transformations_, self.basis_)
            model = _MODEL_CLASSES[self.kind_](**self.model_)
            if not model.has_consistent_shapes(space, len(self.classes_)):
                raise ValueError(
                    "The fitted model is corrupt: the arrays of model_ have inconsistent shapes "
                    "or indices. Fit it again, or load another copy."
                )
            predictor = Predictor(space, model, model.prepare_kernels(space))
            _predictor_cache[self] = self.model_, predictor
        return predictor


def _compute_rescaling_factor(samples: NDArray) -> float:
    """Return a power of two that keeps the squares of ``samples`` in float32's range; usually 1."""
    exponent = math.frexp(max(-float(samples.min()), float(samples.max())))[1]
    return 2.0 ** -max(exponent, -100) if abs(exponent) > 24 else 1.0
