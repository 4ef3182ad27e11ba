"""The default segmenter, which chooses between the U-Net and the cascade."""

import math
from collections.abc import Sequence
from copy import copy
from numbers import Integral, Real
from typing import Any, ClassVar

from numpy.typing import NDArray

from .._core.anisotropy import estimate_relative_spacing
from .._core.image import Image
from .._core.normalization import Normalize
from .._core.seeds import make_generator
from .._core.sklearn_compat import Interval, StrOptions
from .._core.typing import Array, RandomStateLike
from ..sections import FLOW_CONSTRAINT
from ..transformations import Transformation
from ..trees import ConvolutionalForestClassifier
from ._auto_context import AutoContextSegmenter
from ._base import LABEL_CONSTRAINTS, LearningSegmenter, predict_lazy_probabilities
from ._feature_fusion._fusion import FEATURES_CONSTRAINT, apply_fusion, fit_fusion, fit_transformers
from ._labels import ClassPriorLike
from ._nested import disable_progress
from ._network_base import NetworkSegmenter, TrainingSet
from ._outliers import normalize_and_compress_outliers
from ._pixel_classifier import PixelClassifier
from ._sample_weights import has_reduced_weights, sample_labels_by_weight
from ._unet._layers import MAX_LEVELS
from ._unet._segmenter import (
    EquivariantUNet,
    find_network_geometry,
    resolve_transformations,
)
from ._unet._slicing import NetworkGeometry

#: A stage cannot memorize this many densely labeled pixels, so it needs no out-of-fold context.
_MIN_PIXELS_WITHOUT_FOLDS = 50_000
#: The epochs of a stage's refinement on `_REFERENCE_PIXEL_COUNT` or more labeled pixels.
_EPOCH_COUNT = 10
#: Fewer labeled pixels than this get more epochs.
_REFERENCE_PIXEL_COUNT = 500_000
_DEFAULT_STAGE_COUNT = 3


class ConvolutionalSegmenter(NetworkSegmenter):
    """Learn to segment images or volumes from masks or scribbles.

    This is the segmenter to start with. It fits an `EquivariantUNet` whose size and training suit
    the labels, or a cascade: an `AutoContextSegmenter` of small, jointly refined
    `ConvolutionalForestClassifier` stages. It takes up to 64 classes.

    Parameters
    ----------
    transformations : "auto", Transformation or None, default="auto"
        What must not change a pixel's class. "auto" is ``Rotations(8) * Reflections()``, right for
        tissue. For upright things, use ``Reflections()`` or None.
    method : {"auto", "unet", "cascade"}, default="auto"
        The model to fit. "auto" is the U-Net, unless ``n_stages`` is set or ``transformations``
        holds more than rotations and reflections. "unet" rejects both.
    features : transformer, Pipeline or list of them, optional
        Per-pixel features of the normalized images, such as `PretrainedFeatures`. A linear head on
        them suppresses the classes that are absent around a pixel, as far as held-out labels agree.
    neighbors : {"dis", "sift", "tvl1"} or callable, optional
        For stacks of sections: warp the neighboring sections by this optical flow. The U-Net's
        input is their intensities, and the cascade's their probabilities.
    n_stages : int, optional
        The cascade's number of stages, 3 by default. Each gets the previous one's probabilities.
    patch_size : int, optional
        The odd width of the receptive field, in pixels. The U-Net gets a level for each doubling:
        4 at 125. For a stage the default is that of `PixelClassifier`.
    effort : float, default=1
        Scales the time of training.
    class_prior : {"auto", "labels", "balanced"}, dict or array-like, default="auto"
        Each class's fraction of an image. "labels" counts the labeled pixels. "auto" does so for
        dense or randomly sampled labels, and is uniform for scribbles. With scribbles, the prior
        changes ``predict_proba`` but not ``predict``.
    unlabeled : int or None, default=-1
        The value of pixels without a label. Scribbles usually use 0. None declares that every
        value is a class, so labels that look like scribbles or object ids are not rejected.
    normalize : "auto", "robust", (low, high) or None, default="auto"
        How to scale each sample's intensities. "auto" aligns them to the training images', whatever
        the sample contains. "robust" uses its own mean and standard deviation. Both compress values
        beyond 30 standard deviations, such as hot pixels. The others say that intensities are
        comparable between samples, so training varies them less.
    spacing : sequence of float, optional
        The distance between the pixels of plain arrays. If a volume's is unknown, the section
        thickness is measured on the training data.
    warm_start : bool, default=False
        Let ``fit`` continue from the fitted weights, in about a quarter of the time. Give it all
        the labels, old and new; their classes replace ``classes_``. The network's size, pixel size
        and normalization stay as they are. Only the U-Net takes it.
    device : str, default="cpu"
        Where a fitted U-Net predicts. "cuda", "mps" or another torch device needs the extra
        ``torch``; "cpu" runs skexpert's own kernels. Training is always on the CPU.
    n_jobs : int, optional
        The number of threads; None is every core. It changes no result.
    random_state : int or RandomState, optional
        Seeds the initialization and the data augmentation.
    verbose : int, default=0
        Show progress bars.

    Attributes
    ----------
    segmenter_ : EquivariantUNet or AutoContextSegmenter
        The fitted U-Net or cascade.
    features_ : list of transformers
        The fitted ``features``.
    classes_ : ndarray of shape (n_classes,)
        The sorted label values.
    decision_weights_ : ndarray of shape (n_classes,)
        ``predict`` takes the class with the largest probability times weight.
    anisotropy_ : float
        The largest spacing over the smallest, as given or measured.
    spacing_, unit_ : tuple of float and str, or None
        The training images' median pixel size, if known. Other images are resampled to it.
    kernels_ : ndarray of shape (n_kernels, *patch_shape, n_channels)
        The kernels of the first layer or stage.

    Examples
    --------
    >>> from skexpert import ConvolutionalSegmenter
    >>> from skexpert.datasets import make_sections
    >>> X, y = make_sections(6, (128, 128), random_state=0)
    >>> model = ConvolutionalSegmenter(random_state=0).fit(X[:4], y[:4])
    >>> model.score(X[4:], y[4:]) > 0.8
    True
    """

    segmenter_: Any

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **LABEL_CONSTRAINTS,
        "transformations": [StrOptions({"auto"}), Transformation, None],
        "method": [StrOptions({"auto", "unet", "cascade"})],
        "features": FEATURES_CONSTRAINT,
        "neighbors": FLOW_CONSTRAINT,
        "n_stages": [Interval(Integral, 1, None, closed="left"), None],
        "patch_size": [Interval(Integral, 5, None, closed="left"), None],
        "effort": [Interval(Real, 0, None, closed="neither")],
        "warm_start": ["boolean"],
        "device": [str],
    }

    def __init__(
        self,
        transformations: Transformation | str | None = "auto",
        *,
        method: str = "auto",
        features: Any = None,
        neighbors: Any = None,
        n_stages: int | None = None,
        patch_size: int | None = None,
        effort: float = 1,
        class_prior: ClassPriorLike = "auto",
        unlabeled: int | None = -1,
        normalize: Normalize = "auto",
        spacing: Sequence[float] | None = None,
        warm_start: bool = False,
        device: str = "cpu",
        n_jobs: int | None = None,
        random_state: RandomStateLike = None,
        verbose: int = 0,
    ) -> None:
        self.transformations = transformations
        self.method = method
        self.features = features
        self.neighbors = neighbors
        self.n_stages = n_stages
        self.patch_size = patch_size
        self.effort = effort
        self.class_prior = class_prior
        self.unlabeled = unlabeled
        self.normalize = normalize
        self.spacing = spacing
        self.warm_start = warm_start
        self.device = device
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def _check_warm_start(self) -> None:
        if not isinstance(self.segmenter_, EquivariantUNet):
            raise ValueError(
                "warm_start=True continues only a U-Net, but the fitted model is a cascade. "
                "Set warm_start=False to start afresh."
            )
        self._configure_unet(copy(self.segmenter_))._check_warm_start()

    def _train(self, training_set: TrainingSet, is_warm: bool) -> None:
        if self.method == "unet" and self.n_stages is not None:
            raise ValueError(
                f'n_stages={self.n_stages} is a parameter of the cascade, but method="unet". '
                'Set n_stages=None or method="cascade".'
            )
        self.features_ = fit_transformers(self.features, training_set, self.random_state)
        spacing = estimate_relative_spacing(training_set.images)
        self.anisotropy_ = max(spacing) / min(spacing)
        geometry = None
        if self.method != "cascade" and self.n_stages is None:
            has_neighbors = self.neighbors is not None
            geometry = find_network_geometry(self.transformations, spacing, has_neighbors)
        if geometry is not None:
            segmenter = self._fit_unet(training_set, geometry, is_warm)
        elif self.method == "unet":
            raise ValueError(
                'method="unet" takes only Reflections and Rotations, got transformations='
                f'{self.transformations!r}. Set method="cascade", which takes any.'
            )
        elif is_warm:
            raise ValueError(
                "warm_start=True needs the U-Net, but method="
                f"{self.method!r}, n_stages={self.n_stages} and transformations="
                f"{self.transformations!r} select the cascade."
            )
        else:
            self._check_cascade_device()
            segmenter = self._fit_cascade(training_set, spacing)
        self.segmenter_ = disable_progress(segmenter)
        self.classes_ = segmenter.classes_
        self.unlabeled_ = self.unlabeled
        self.decision_weights_ = segmenter.decision_weights_
        self.feature_head_ = fit_fusion(
            self.features_, segmenter, training_set, self.random_state, self.verbose
        )

    def _check_cascade_device(self) -> None:
        if self.device != "cpu":
            raise ValueError(
                f"device={self.device!r} needs the U-Net, but this model is a cascade. "
                'Set device="cpu".'
            )

    def _configure_unet(self, unet: EquivariantUNet) -> EquivariantUNet:
        """Set the parameters of ``unet`` from this estimator's, and return it."""
        n_levels = None
        if self.patch_size is not None:
            n_levels = min(max(round(math.log2(self.patch_size)) - 3, 1), MAX_LEVELS)
        return unet.set_params(
            transformations=self.transformations,
            neighbors=self.neighbors,
            n_levels=n_levels,
            effort=self.effort,
            class_prior=self.class_prior,
            unlabeled=self.unlabeled,
            normalize=self.normalize,
            device=self.device,
            random_state=self.random_state,
            verbose=self.verbose,
        )

    def _fit_unet(
        self, training_set: TrainingSet, geometry: NetworkGeometry, is_warm: bool
    ) -> LearningSegmenter:
        if is_warm:  # The copy leaves the fitted U-Net intact if training fails.
            unet = self._configure_unet(copy(self.segmenter_))
        else:
            unet = self._configure_unet(EquivariantUNet())
            unet._check_fit_images(training_set.images)
            unet.intensity_reference_ = self.intensity_reference_
        unet._train_in_geometry(training_set, geometry, is_warm)
        return unet

    def _fit_cascade(
        self, training_set: TrainingSet, spacing: Sequence[float]
    ) -> LearningSegmenter:
        images, labels, weights, fill_value, balance = training_set
        unlabeled = self.unlabeled
        if weights is not None and any(map(has_reduced_weights, weights)):
            unlabeled = fill_value
            rng = make_generator(self.random_state)
            labels = sample_labels_by_weight(labels, weights, fill_value, rng)
        n_labels = int(balance.counts.sum())
        needs_folds = n_labels < _MIN_PIXELS_WITHOUT_FOLDS or balance.is_scribbled
        cascade = AutoContextSegmenter(
            self._build_stage(spacing, len(balance.classes), n_labels, unlabeled),
            self.n_stages or _DEFAULT_STAGE_COUNT,
            neighbors=self.neighbors,
            cv=2 if needs_folds else None,
            random_state=self.random_state,
            verbose=self.verbose,
        )
        return cascade.fit(images, labels)

    def _build_stage(
        self, spacing: Sequence[float], n_classes: int, n_labels: int, unlabeled: int | None
    ) -> PixelClassifier:
        forest = ConvolutionalForestClassifier(
            min(2 * n_classes + 1, 12),
            transformations=resolve_transformations(self.transformations),
            basis="steerable",
            member="jungle",
            smoothness=10.0,
            max_depth=2,
            max_samples=2000,
            validation_fraction=None,
            refine=self.effort * _EPOCH_COUNT * max(_REFERENCE_PIXEL_COUNT / n_labels, 1) ** 0.25,
            head=(32, 16),
            spacing=spacing,
        )
        return PixelClassifier(
            forest,
            patch_size=self.patch_size,
            class_prior=self.class_prior,
            unlabeled=unlabeled,
        )

    @property
    def kernels_(self) -> NDArray:
        """The first kernels, of shape (n_kernels, *patch_shape, n_channels)."""
        return self.segmenter_.kernels_

    def _is_thread_safe(self) -> bool:
        return (
            self.device == "cpu"
            and self.feature_head_ is None
            and self.segmenter_._is_thread_safe()
        )

    def _compute_probabilities(self, image: Image) -> Array:
        image = normalize_and_compress_outliers(image, self.normalize, self.intensity_reference_)
        segmenter = self.segmenter_
        if not isinstance(segmenter, EquivariantUNet):
            self._check_cascade_device()
        elif segmenter.device != self.device:  # It may be set after fit.
            segmenter = copy(segmenter).set_params(device=self.device)
        probabilities = predict_lazy_probabilities(segmenter, image).data
        return apply_fusion(self.features_, self.feature_head_, image, probabilities)
