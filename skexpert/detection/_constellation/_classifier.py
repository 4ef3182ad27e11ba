"""The constellation model of Fergus, Perona and Zisserman as a classifier of whole images."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import minimize
from scipy.special import softmax
from sklearn.base import ClassifierMixin
from sklearn.utils import Bunch, assert_all_finite, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from ..._core.base import COMMON_CONSTRAINTS, ImageEstimator, rollback_on_error
from ..._core.image import Image
from ..._core.learning.softmax import compute_calibration_loss
from ..._core.normalization import Normalize
from ..._core.runtime.opencv import limit_opencv_threads
from ..._core.runtime.progress import map_with_progress
from ..._core.runtime.threads import get_thread_count, limit_library_threads
from ..._core.seeds import make_generator
from ..._core.sklearn_compat import Interval
from ..._core.typing import RandomStateLike, Samples
from ._initialization import Initializer, compute_separation, sample_image_indices
from ._model import (
    EM_HYPOTHESIS_COUNT,
    EM_SCORE_MARGIN,
    Constellation,
    Hypotheses,
    Matcher,
    compute_held_out_ratios,
    run_em,
)
from ._regions import Clutter, RegionDescriptors, compute_region_descriptors

#: The labels that ``background="auto"`` knows; False equals 0.
_BACKGROUNDS = (-1, 0, "background")
#: Parts start this many times the smallest radius, so that smaller objects still show them.
_INITIAL_RADIUS_FACTOR = 1.5
#: The number of other classes' images on which appearance densities are normalized.
_N_NORMALIZING = 30


class ConstellationClassifier(ClassifierMixin, ImageEstimator):
    """Learn object classes from images that show them somewhere, at any size, among clutter.

    A class is a constellation of parts. Each has an appearance, and may be occluded; their
    positions and scales relative to one another are jointly Gaussian. A *hypothesis* gives each
    part one of an image's salient regions, or none, and the other regions are Poisson clutter. EM
    learns the model from the hypotheses that a bounded search finds. It is invariant to translation
    and scale, but not to rotation or reflection.

    Parameters
    ----------
    n_parts : int, default=8
        The number of parts of each class, from 1 to 10.
    background : label, "auto" or None, default="auto"
        The label of the images without an object. "auto" takes -1, 0, False or "background" if
        ``y`` has one. With None, or without such a label, every class is an object.
    n_components : int, default=48
        The number of principal components of a region's appearance, at most 128.
    n_regions : int, default=3000
        The maximum number of regions to use in an image. The default keeps nearly all.
    min_radius : float, default=4.0
        The smallest radius of a region, in pixels; at least 2. An object should be some ten times
        as wide.
    max_size : float, default=400
        An image of over ``max_size ** 2`` pixels is treated as if shrunk to that many. Raise it for
        small objects in large images, and ``n_regions`` with its square.
    n_init : int, default=4
        The number of starts of EM. The one that best separates the class from the others is kept.
    max_iter : int, default=30
        The maximum number of EM iterations of each start.
    tol : float, default=0.1
        EM stops when the mean log likelihood ratio gains less.
    normalize : "robust", None or (low, high), default="robust"
        What becomes 0 to 1. Contrast is then equalized locally, down to 0.3% of that range.
    channel_axis : {None, -1}, default=None
        -1 if plain arrays have channels last. They are averaged.
    n_jobs : int, optional
        The number of threads. None uses every core.
    random_state : int, RandomState or None, default=None
        An integer makes ``fit`` reproducible.
    verbose : int, default=0
        Whether to show progress bars.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    constellations_ : list of dict or None
        One for each of ``classes_``, and None for the background: ``appearance_means``,
        ``appearance_variances`` and ``log_normalizers`` by part; ``shape_means`` and
        ``shape_covariances`` of each part's y, x and log radius relative to each landmark part; and
        ``occlusion``, the probability of each pattern, in which bit p says that part p is visible.
    clutter_ : dict
        The principal components, and the appearance and density of clutter.
    log_prior_odds_ : ndarray of shape (n_classes,)
        What is added to each class's log likelihood ratio, so that the highest wins.
    slope_ : float
        The factor from those sums to the logits of ``predict_proba``.
    n_iter_ : ndarray of shape (n_classes,)
        The number of EM iterations of the start that was kept.

    Examples
    --------
    >>> from skexpert import ConstellationClassifier
    >>> from skexpert.datasets import make_objects
    >>> X, y = make_objects(50, random_state=0)  # synthetic
    >>> model = ConstellationClassifier(n_parts=4, n_init=1, random_state=0).fit(X[:40], y[:40])
    >>> model.score(X[40:], y[40:]) >= 0.9
    True
    >>> model.locate(X[41:42])[0].parts.shape
    (4, 3)
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **COMMON_CONSTRAINTS,
        "n_parts": [Interval(Integral, 1, 10, closed="both")],
        "background": [str, Real, "boolean", None],
        "n_components": [Interval(Integral, 1, 128, closed="both")],
        "n_regions": [Interval(Integral, 1, 30_000, closed="both")],
        "min_radius": [Interval(Real, 2, None, closed="left")],
        "max_size": [Interval(Real, 16, None, closed="left")],
        "n_init": [Interval(Integral, 1, None, closed="left")],
        "max_iter": [Interval(Integral, 1, None, closed="left")],
        "tol": [Interval(Real, 0, None, closed="left")],
    }
    _spatial_dims = (2,)
    _output_kind = "table"

    def __init__(
        self,
        n_parts: int = 8,
        *,
        background: Any = "auto",
        n_components: int = 48,
        n_regions: int = 3000,
        min_radius: float = 4.0,
        max_size: float = 400,
        n_init: int = 4,
        max_iter: int = 30,
        tol: float = 0.1,
        normalize: Normalize = "robust",
        channel_axis: int | None = None,
        n_jobs: int | None = None,
        random_state: RandomStateLike = None,
        verbose: int = 0,
    ) -> None:
        self.n_parts = n_parts
        self.background = background
        self.n_components = n_components
        self.n_regions = n_regions
        self.min_radius = min_radius
        self.max_size = max_size
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.normalize = normalize
        self.channel_axis = channel_axis
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    @rollback_on_error
    def fit(self, X: Samples, y: ArrayLike) -> Self:
        """Learn a constellation for each class but the background.

        Parameters
        ----------
        X : sequence of 2-D arrays or Images
            The images. Their sizes may differ.
        y : array-like of shape (n_images,)
            What each image shows; at least two classes.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        images = self._check_fit_images(X)
        self.classes_, class_indices = _check_targets(y, len(images))
        objects = self._get_object_indices()
        rng = make_generator(self.random_state)
        with _limit_native_threads():
            descriptors = self._map_parallel(self._compute_descriptors, images, "Finding regions")
            counts = np.bincount(class_indices, [len(image.locations) for image in descriptors])
            for k in objects:
                if counts[k] < 2:
                    raise ValueError(
                        f"The images of class {self.classes_.tolist()[k]!r} have no salient "
                        f"regions: they are flat, or too small for min_radius={self.min_radius}."
                    )
            clutter = Clutter.fit(descriptors, self.n_components, int(rng.integers(2**31)))
            self.clutter_ = clutter._asdict()
            self.constellations_: list[Any] = [None] * len(self.classes_)
            self.n_iter_ = np.zeros(len(self.classes_), int)
            ratios = np.zeros((len(images), len(self.classes_)))
            for k in objects:
                model, self.n_iter_[k], ratios[:, k] = self._fit_constellation(
                    descriptors, class_indices == k, rng
                )
                self.constellations_[k] = model._asdict()
        self.slope_, odds = _fit_calibration(ratios, class_indices)
        background = np.delete(odds, objects)
        self.log_prior_odds_ = odds - (background if len(background) else odds.mean())
        return self

    def decision_function(self, X: Samples) -> NDArray:
        """Return log likelihood ratios, which include ``log_prior_odds_``.

        An image with few regions or none gets the finite ratio of every part being occluded.

        Parameters
        ----------
        X : sequence of 2-D arrays or Images
            The images.

        Returns
        -------
        ndarray of shape (n_images,) or (n_images, n_classes)
            For two classes, that of ``classes_[1]`` against ``classes_[0]``. For more, that of each
            class against clutter alone, which is 0 for the background.
        """
        ratios = self._compute_log_ratios(X)
        return ratios[:, 1] - ratios[:, 0] if len(self.classes_) == 2 else ratios

    def predict(self, X: Samples) -> NDArray:
        """Return each image's most likely class.

        Parameters
        ----------
        X : sequence of 2-D arrays or Images
            The images.

        Returns
        -------
        ndarray of shape (n_images,)
            The predicted labels.
        """
        best = self._compute_log_ratios(X).argmax(axis=1)
        return self.classes_[best]

    def predict_proba(self, X: Samples) -> NDArray:
        """Return class probabilities, calibrated on the training images.

        Parameters
        ----------
        X : sequence of 2-D arrays or Images
            The images.

        Returns
        -------
        ndarray of shape (n_images, n_classes)
            The probabilities, in the order of ``classes_``.
        """
        return softmax(self._compute_log_ratios(X) * self.slope_, axis=1)

    def locate(self, X: Samples, label: Any = None) -> list[Bunch]:
        """Return the best hypothesis in each image, whether or not it makes an object likely.

        Parameters
        ----------
        X : sequence of 2-D arrays or Images
            The images.
        label : scalar, optional
            The class to locate. By default, each image's most likely object class.

        Returns
        -------
        list of Bunch
            One per image, with these fields:

            ``label``
                The class.
            ``score``
                Its log likelihood ratio against clutter, as in `decision_function`.
            ``parts`` : ndarray of shape (n_parts, 3)
                Each part's y, x and radius in pixels; for an occluded one, as the others expect.
            ``visible`` : bool ndarray of shape (n_parts,)
                If none is, ``parts`` and ``box`` are NaN.
            ``box`` : ndarray of shape (4,)
                The top, left, bottom and right of the parts' disks, within the image.
        """
        images = self._check_images(X)
        matchers = self._build_matchers(label)

        def locate_in_image(image: Image) -> Bunch:
            locations, hypotheses = self._match_image(image, matchers)
            scores = {k: hypotheses[k].log_ratios[0] + self.log_prior_odds_[k] for k in hypotheses}
            k = max(scores, key=scores.__getitem__)
            regions = hypotheses[k].regions[0, hypotheses[k].scores[0].argmax()]
            parts = np.full((len(regions), 3), np.nan)
            visible = regions >= 0
            if visible.any():
                parts = matchers[k].model.impute_occluded_parts(locations[regions], visible)
                parts[:, 2] = np.exp(parts[:, 2])
            centers = parts[:, :2]
            radii = parts[:, 2:]
            corners = np.array([(centers - radii).min(axis=0), (centers + radii).max(axis=0)])
            box = corners.clip(0, np.subtract(image.spatial_shape, 1)).ravel()
            return Bunch(
                label=self.classes_[k], score=scores[k], parts=parts, visible=visible, box=box
            )

        with _limit_native_threads():
            return self._map_parallel(locate_in_image, images, "Locating")

    def _get_object_indices(self) -> list[int]:
        """Return the indices of the classes other than the background."""
        labels = self.classes_.tolist()
        background = self.background
        if background == "auto":
            background = next((label for label in _BACKGROUNDS if label in labels), None)
        if background is not None and background not in labels:
            raise ValueError(f"background={background!r} is not among the classes of y, {labels}.")
        return [k for k, label in enumerate(labels) if label != background]

    def _fit_constellation(
        self, images: list[RegionDescriptors], is_positive: NDArray, rng: np.random.Generator
    ) -> tuple[Constellation, int, NDArray]:
        """Return one class's model, its number of iterations and every image's log ratio."""
        clutter = Clutter(**self.clutter_)
        large_region_images = [image.select_larger(_INITIAL_RADIUS_FACTOR) for image in images]
        for seed_images in (large_region_images, images):
            is_usable = is_positive & [len(image.locations) > 0 for image in seed_images]
            if 2 * is_usable.sum() >= is_positive.sum():
                break
        positive_indices = sample_image_indices(is_usable, rng)
        negative_indices = sample_image_indices(~is_positive, rng)
        sample = np.concatenate([positive_indices, negative_indices])
        initializer = Initializer(
            clutter.encode_regions([seed_images[i] for i in sample]), is_positive[sample], clutter
        )
        positives = clutter.encode_regions([images[i] for i in np.flatnonzero(is_positive)])
        negatives = clutter.encode_regions([images[i] for i in negative_indices])
        normalization_negatives = negatives[:_N_NORMALIZING]
        is_positive_sample = np.arange(len(positives) + len(negatives)) < len(positives)

        def run_start(start: tuple[Any, np.random.Generator]) -> tuple[float, Constellation, int]:
            model = initializer.build_constellation(start[0], self.n_parts, start[1])
            model, n_iter = run_em(
                model, positives, normalization_negatives, clutter, self.max_iter, self.tol
            )
            ratios = [
                Matcher(model, clutter)
                .find_hypotheses(r, EM_HYPOTHESIS_COUNT, EM_SCORE_MARGIN)
                .log_ratios
                for r in (positives, negatives)
            ]
            return (
                float(compute_separation(np.concatenate(ratios), is_positive_sample)),
                model,
                n_iter,
            )

        starts = list(
            zip(initializer.find_anchors(self.n_init, rng), rng.spawn(self.n_init), strict=True)
        )
        _, model, n_iter = max(
            self._map_parallel(run_start, starts, "Learning"), key=lambda result: result[0]
        )
        matcher = Matcher(model, clutter)
        ratios = np.empty(len(images))
        # Calibrate without the smallest regions: new objects match less well, and may be smaller.
        reduced_positives = clutter.encode_regions(
            [seed_images[i] for i in np.flatnonzero(is_positive)]
        )
        ratios[is_positive] = compute_held_out_ratios(
            model, reduced_positives, normalization_negatives, clutter
        )
        ratios[~is_positive] = self._map_parallel(
            lambda i: matcher.find_hypotheses(clutter.encode_regions([images[i]])).log_ratios[0],
            np.flatnonzero(~is_positive).tolist(),
            "Calibrating",
        )
        return model, n_iter, ratios

    def _compute_descriptors(self, image: Image) -> RegionDescriptors:
        shrinkage = max(math.sqrt(math.prod(image.spatial_shape)) / self.max_size, 1)
        return compute_region_descriptors(
            image, self.normalize, self.min_radius * shrinkage, self.n_regions
        )

    def _build_matchers(self, label: Any = None) -> dict[int, Matcher]:
        """Return, by class index, the search for one object class or for all."""
        labels = self.classes_.tolist()
        objects = [k for k, model in enumerate(self.constellations_) if model is not None]
        chosen = [k for k in objects if label is None or labels[k] == label]
        if not chosen:
            known = [labels[k] for k in objects]
            raise ValueError(f"label={label!r} is not among the object classes, {known}.")
        clutter = Clutter(**self.clutter_)
        return {k: Matcher(Constellation(**self.constellations_[k]), clutter) for k in chosen}

    def _match_image(
        self, image: Image, matchers: dict[int, Matcher]
    ) -> tuple[NDArray, dict[int, Hypotheses]]:
        regions = Clutter(**self.clutter_).encode_regions([self._compute_descriptors(image)])
        return regions.locations[0], {
            k: matcher.find_hypotheses(regions) for k, matcher in matchers.items()
        }

    def _compute_log_ratios(self, X: Samples) -> NDArray:
        images = self._check_images(X)
        matchers = self._build_matchers()

        def compute_image_ratios(image: Image) -> list[float]:
            return [
                hypotheses.log_ratios[0]
                for hypotheses in self._match_image(image, matchers)[1].values()
            ]

        ratios = np.zeros((len(images), len(self.classes_)))
        with _limit_native_threads():
            ratios[:, list(matchers)] = self._map_parallel(compute_image_ratios, images, "Matching")
        return ratios + self.log_prior_odds_

    def _map_parallel[T, R](
        self, function: Callable[[T], R], items: Sequence[T], description: str
    ) -> list[R]:
        n_threads = get_thread_count(self.n_jobs)
        return map_with_progress(function, items, n_threads, description, self.verbose)


@contextmanager
def _limit_native_threads() -> Iterator[None]:
    """Limit BLAS and OpenCV to one thread each, since images are processed in parallel."""
    with limit_library_threads(1, "blas"), limit_opencv_threads(1):
        yield


def _check_targets(y: Any, n_images: int) -> tuple[NDArray, NDArray]:
    """Return the classes, and each image's index among them."""
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    if isinstance(y, list | tuple) and any(np.ndim(label) > 1 for label in y):
        raise ValueError("y must hold one label for each image, but it holds label images.")
    y = column_or_1d(y, warn=True)
    assert_all_finite(y, input_name="y")
    check_classification_targets(y)
    if len(y) != n_images:
        raise ValueError(f"X holds {n_images} sample(s), but y holds {len(y)}.")
    classes, class_indices = np.unique(y, return_inverse=True)
    if len(classes) < 2:
        raise ValueError(
            f"There is only one class, {classes[0]}, in y: add images without the object."
        )
    return classes, class_indices


def _fit_calibration(ratios: NDArray, class_indices: NDArray) -> tuple[float, NDArray]:
    """Fit ``softmax(slope * (ratios + odds))`` to the classes; return the slope and the odds.

    The model treats overlapping regions as independent, so its ratios are overconfident, and the
    class frequencies alone would give a biased threshold.
    """
    one_hot = np.eye(ratios.shape[1])[class_indices]
    penalties = np.append(10, np.full(ratios.shape[1], 1e-3))

    def compute_loss(parameters: NDArray) -> tuple[float, NDArray]:
        loss, slope_gradient, bias_gradient = compute_calibration_loss(
            ratios.T, one_hot.T, parameters[0], parameters[1:]
        )
        gradient = np.append(slope_gradient, bias_gradient) + penalties * parameters
        return loss + penalties @ parameters**2 / 2, gradient

    start = np.append(0.1, np.zeros(ratios.shape[1]))
    bounds = [(1e-3, 1)] + [(None, None)] * ratios.shape[1]
    slope, *biases = minimize(compute_loss, start, jac=True, bounds=bounds).x
    return float(slope), np.array(biases) / slope
