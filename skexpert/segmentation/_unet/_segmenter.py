"""A segmenter that trains a small network on a CPU in seconds."""

import warnings
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ..._core.anisotropy import estimate_relative_spacing
from ..._core.feature_pipelines import transform_lazily
from ..._core.image import Image
from ..._core.intensity.reference import get_black_levels
from ..._core.intensity.robust import compute_robust_range_from_pixels
from ..._core.lazy.tiling import LazyArray
from ..._core.learning import calibration
from ..._core.normalization import Normalize
from ..._core.runtime.threads import defer_thread_count, get_thread_count
from ..._core.runtime.torch_devices import find_torch_device
from ..._core.seeds import make_generator
from ..._core.sklearn_compat import Interval, Options, StrOptions
from ..._core.typing import Array, RandomStateLike
from ...sections import FLOW_CONSTRAINT, NeighborSectionFeatures
from ...transformations import Reflections, Rotations, Transformation
from .._base import LABEL_CONSTRAINTS
from .._labels import ClassPriorLike
from .._network_base import NetworkSegmenter, TrainingSet
from .._outliers import normalize_and_compress_outliers
from ._ensemble import EnsembleTrainer, Members
from ._inference import Network, predict_probabilities
from ._intensity_classes import apply_intensity_classes, fit_intensity_classes, improves_on_network
from ._layers import CHANNEL_MULTIPLE, MAX_LEVELS, Layer
from ._scribble_config import choose_scribble_config
from ._scribble_training import train_on_scribbles
from ._slicing import NetworkGeometry, SlicingScheme, choose_slicing_scheme, find_plane_symmetries
from ._training_config import (
    SizeRequest,
    TrainingConfig,
    choose_mask_config,
)
from ._training_data import TrainingData, read_training_data
from ._training_task import build_mask_task, sample_pixels
from ._warm_start import WarmStart

#: The intensity jitter if ``normalize`` declares intensities comparable between samples.
_FIXED_RANGE_INTENSITY_JITTER = 0.2
#: Scales the gain jitter with ``normalize="auto"``: aligned images vary less than new specimens.
_ALIGNED_GAIN_JITTER_FACTOR = 2.5
#: The fraction of the intensity jitter which remains at the end of training.
_ALIGNED_MIN_JITTER_STRENGTH = 0.4


class EquivariantUNet(NetworkSegmenter):
    """A small U-Net that learns from masks or scribbles in seconds, without torch or a GPU.

    Weight sharing makes it exactly equivariant to those of ``transformations`` that map the pixel
    grid onto itself: reflections, and rotations by multiples of 90 degrees (180 for oblong
    pixels). It learns other angles by data augmentation, in physical space. It processes a volume
    plane by plane: a stack in its sections, and an isotropic volume along all three axes, whose
    scores are averaged. Each plane's two neighbors are an unordered input too, if they are at most
    10 pixels away or warped. It takes up to 64 classes.

    Parameters
    ----------
    transformations : "auto", Transformation or None, default="auto"
        The `Rotations` and `Reflections` that must not change a pixel's class. "auto" is all of
        them, right for tissue. For upright things, use ``Reflections()`` or None. Data
        augmentation also samples the angles between those of the rotations.
    neighbors : {"dis", "sift", "tvl1"} or callable, optional
        For stacks of sections: warp the neighboring sections by this optical flow.
    n_levels : int, optional
        How often the resolution is halved, up to 6. Each level doubles the receptive field.
        By default from 2, for a few isolated labels, to 4.
    width : int, optional
        The channels of the finest level: a multiple of 8, up to 128. By default it grows with the
        labels, the channels, the classes and ``effort``.
    effort : float, default=1
        Scales the time of training, which on two cores is from 4 seconds for a few strokes to 20
        for millions of labels. Dozens of channels, or a large network, can take longer.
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
        and normalization stay as they are.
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
    networks_ : list of lists of (str, ndarray, ndarray)
        The networks whose scores are averaged: one, unless a saved model has more. A layer is
        its kind, its kernel of shape (size, size, n_in, n_out), and its bias.
    layers_ : list of (str, ndarray, ndarray)
        The first network.
    has_exterior_ : bool or None
        Whether the area outside encircling strokes was learned as their class; None without those.
    classes_ : ndarray of shape (n_classes,)
        The sorted label values.
    class_prior_ : ndarray of shape (n_classes,)
        The resolved ``class_prior``.
    decision_weights_ : ndarray of shape (n_classes,)
        ``predict`` takes the class with the largest probability times weight.
    spacing_, unit_ : tuple of float and str, or None
        The training images' median pixel size, if known. Other images are resampled to it.
    kernels_ : ndarray of shape (n_kernels, 6, 6, n_channels)
        The first layer's weights on a plane's own channels.

    Examples
    --------
    >>> from skexpert import EquivariantUNet
    >>> from skexpert.datasets import make_sections
    >>> X, y = make_sections(3, (96, 96), random_state=0)
    >>> model = EquivariantUNet(effort=0.3, random_state=0).fit(X[:2], y[:2])
    >>> model.score(X[2:], y[2:]) > 0.8
    True
    """

    networks_: list[list[tuple[Any, ...]]]
    slicing_scheme_: tuple[Any, ...]

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **LABEL_CONSTRAINTS,
        "transformations": [StrOptions({"auto"}), Transformation, None],
        "neighbors": FLOW_CONSTRAINT,
        "n_levels": [Interval(Integral, 1, MAX_LEVELS, closed="both"), None],
        "width": [Options(Integral, set(range(CHANNEL_MULTIPLE, 129, CHANNEL_MULTIPLE))), None],
        "effort": [Interval(Real, 0, None, closed="neither")],
        "warm_start": ["boolean"],
        "device": [str],
    }

    def __init__(
        self,
        transformations: Transformation | str | None = "auto",
        *,
        neighbors: Any = None,
        n_levels: int | None = None,
        width: int | None = None,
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
        self.neighbors = neighbors
        self.n_levels = n_levels
        self.width = width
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
        widths = self._get_warm_start().widths
        fitted_values: dict[str, Any] = {"n_levels": len(widths), "width": widths[0]}
        fitted_values = {k: v for k, v in fitted_values.items() if getattr(self, k) is not None}
        fitted_values |= {"neighbors": self.neighbors_, "normalize": self.normalize_}
        for name, fitted_value in fitted_values.items():
            if not np.array_equal(getattr(self, name), fitted_value):
                raise ValueError(
                    f"warm_start=True continues a network with {name}={fitted_value!r}, got "
                    f"{name}={getattr(self, name)!r}. Set warm_start=False to start afresh."
                )

    def _get_warm_start(self) -> WarmStart:
        return WarmStart(
            self._get_members(), self.classes_, self.input_scaling_, self.has_exterior_
        )

    def _get_members(self) -> Members:
        return [[Layer(*layer) for layer in layers] for layers in self.networks_]

    def _train(self, training_set: TrainingSet, is_warm: bool) -> None:
        spacing = estimate_relative_spacing(training_set.images)
        geometry = find_network_geometry(self.transformations, spacing, self.neighbors is not None)
        if geometry is None:
            raise ValueError(
                "EquivariantUNet takes only Reflections and Rotations, got "
                f"{self.transformations!r}. ConvolutionalSegmenter takes any transformations."
            )
        self._train_in_geometry(training_set, geometry, is_warm)

    def _train_in_geometry(
        self, training_set: TrainingSet, geometry: NetworkGeometry, is_warm: bool
    ) -> None:
        """Train and calibrate. A warm start keeps the neighboring planes that are its input."""
        if not _is_device_available(self.device):
            raise ValueError(f"device={self.device!r}, but torch finds no such GPU.")
        balance = training_set.balance
        start = None
        if is_warm:
            start = self._get_warm_start().adapt_to_classes(balance.classes)
            neighbors = SlicingScheme(*self.slicing_scheme_).neighbors
            geometry = geometry._replace(slicing=geometry.slicing._replace(neighbors=neighbors))
            start.check_symmetries(geometry.symmetries.group)
        rng = make_generator(self.random_state)
        self.classes_ = balance.classes
        self.class_prior_ = balance.prior
        self.unlabeled_ = self.unlabeled
        self.neighbors_ = self.neighbors
        self.normalize_ = self.normalize
        self.slicing_scheme_ = tuple(geometry.slicing)
        arrays = list(map(self._get_input_channels, training_set.images))
        data = read_training_data(arrays, training_set, geometry.slicing, rng, self.verbose)
        self.input_scaling_ = start.input_scaling if start else self._fit_input_scaling(data, rng)
        n_threads = get_thread_count(self.n_jobs)
        config = self._choose_config(training_set, data, start)
        self.replicates_edges_ = self.smooths_scores_ = balance.is_scribbled
        trainer = EnsembleTrainer(
            geometry,
            self.input_scaling_,
            len(self.classes_),
            balance.is_scribbled,
            rng,
            n_threads,
            self.verbose,
        )
        self.has_exterior_ = None
        if balance.is_scribbled:
            members, self.has_exterior_ = train_on_scribbles(
                trainer, arrays, training_set, data, config, start
            )
        else:
            task = build_mask_task(data, trainer.n_classes, rng)
            if start:
                warm_config = config.shorten_for_warm_start()
                members = trainer.continue_members(task, warm_config, start.members)
            else:
                members = trainer.train_members(task, [config])
        self.networks_ = [list(map(tuple, layers)) for layers in members]
        self.decision_weights_ = balance.compute_decision_weights()
        if balance.is_scribbled:
            self.offsets_ = np.log(balance.prior)
        else:
            self._calibrate_probabilities(trainer, data, balance.totals)
        self.intensity_classes_ = self._fit_intensity_classes(trainer, data)
        if self.intensity_classes_ is not None:  # Any fitted weights suit the network alone.
            self.decision_weights_ = balance.compute_decision_weights()

    def _choose_config(
        self, training_set: TrainingSet, data: TrainingData, start: WarmStart | None
    ) -> TrainingConfig:
        """Return the configuration of a cold start, for networks of the size of any ``start``."""
        request = SizeRequest(self.effort, self.n_levels, self.width)
        if start:
            request = SizeRequest(self.effort, len(start.widths), start.widths[0])
        balance = training_set.balance
        choose_config = choose_scribble_config if balance.is_scribbled else choose_mask_config
        config = choose_config(balance.counts, data.shapes, self.n_channels_in_, request)
        if start:
            config = config._replace(widths=start.widths)
        if not isinstance(self.normalize, str):
            config = config._replace(intensity_jitter=_FIXED_RANGE_INTENSITY_JITTER)
        if self.intensity_reference_ is not None:
            config = config._replace(
                gain_jitter_factor=_ALIGNED_GAIN_JITTER_FACTOR,
                min_jitter_strength=_ALIGNED_MIN_JITTER_STRENGTH,
                black_levels=get_black_levels(self.intensity_reference_),
            )
        return config

    def _fit_input_scaling(self, data: TrainingData, rng: np.random.Generator) -> NDArray:
        """Return the gains and offsets that standardize the labeled pixels' channels."""
        (pixels,) = sample_pixels([data.labels], len(self.classes_), rng)
        low, high = compute_robust_range_from_pixels(data.values[pixels, : self.n_channels_in_])
        return np.array([6 / (high - low), -3 * (high + low) / (high - low)], np.float32)

    def _fit_intensity_classes(
        self, trainer: EnsembleTrainer, data: TrainingData
    ) -> NDArray | None:
        """Return the parameters of a per-pixel likelihood, if that corrects the network."""
        (pixels,) = sample_pixels([data.labels], trainer.n_classes, trainer.rng)
        values = data.values[:, : self.n_channels_in_]
        parameters = fit_intensity_classes(values[pixels], data.labels[pixels], trainer.n_classes)
        if parameters is None:
            return None
        offsets = None if trainer.is_scribbled else self.offsets_
        pixels, probabilities = trainer.sample_predictions(data, self._get_members(), offsets)
        y = data.labels[pixels]
        is_better = improves_on_network(parameters, values[pixels], probabilities, y)
        return parameters if is_better else None

    def _calibrate_probabilities(
        self, trainer: EnsembleTrainer, data: TrainingData, class_totals: NDArray
    ) -> None:
        """Fit ``decision_weights_``, and ``offsets_`` that undo the oversampling of classes."""
        offsets = np.log(self.class_prior_ * class_totals.sum() / class_totals)
        pixels, probabilities = trainer.sample_predictions(data, self._get_members(), offsets)
        scores = np.log(probabilities.T)
        y = data.labels[pixels]
        weights = data.get_weights(pixels)
        weights = weights * (self.class_prior_ / np.bincount(y, weights))[y]
        _, shifts = calibration.fit_calibration(
            scores, y, weights, np.zeros(trainer.n_classes), is_held_out=False
        )
        self.offsets_ = offsets + shifts
        self.decision_weights_ = calibration.fit_decision_weights(
            calibration.apply_calibration(scores, 1, shifts), y, weights, self.decision_weights_
        )

    @property
    def layers_(self) -> list[tuple[Any, ...]]:
        """The first network's layers."""
        return self.networks_[0]

    @property
    def kernels_(self) -> NDArray:
        """The first layer's weights, of shape (n_kernels, 6, 6, n_channels)."""
        return np.moveaxis(Layer(*self.layers_[0]).kernel[:, :, : self.n_channels_in_], -1, 0)

    def _get_input_channels(self, image: Image) -> Array:
        """Return the image's channels, followed by those of any warped neighbors."""
        if self.neighbors_ is None:
            return image.data
        warping = NeighborSectionFeatures(flow=self.neighbors_).fit([image])
        return transform_lazily(warping, image).data

    def _run_network(self, array: Array) -> LazyArray:
        slicing = SlicingScheme(*self.slicing_scheme_)
        network = Network(
            self._get_members(),
            slicing,
            self.input_scaling_,
            len(self.classes_),
            self.replicates_edges_,
            self.smooths_scores_,
        )
        device = self.device
        if not _is_device_available(device):  # A saved model may come from another machine.
            warnings.warn(f"torch finds no device {device!r}; using the CPU.", stacklevel=2)
            device = "cpu"
        get_threads = defer_thread_count(self.n_jobs)
        return predict_probabilities(network, array, self.offsets_, get_threads, device)

    def _is_thread_safe(self) -> bool:
        return self.device == "cpu" and not callable(self.neighbors_)

    def _compute_probabilities(self, image: Image) -> LazyArray:
        image = normalize_and_compress_outliers(image, self.normalize, self.intensity_reference_)
        probabilities = self._run_network(self._get_input_channels(image))
        if self.intensity_classes_ is None:
            return probabilities
        get_threads = defer_thread_count(self.n_jobs)
        return apply_intensity_classes(
            probabilities, image.data, self.intensity_classes_, get_threads
        )


def _is_device_available(device: str) -> bool:
    return device == "cpu" or find_torch_device(device) is not None


def resolve_transformations(parameter: Transformation | str | None) -> Transformation | None:
    """Return the set of transformations that a segmenter's parameter stands for."""
    return Rotations(8) * Reflections() if isinstance(parameter, str) else parameter


def find_network_geometry(
    transformations: Transformation | str | None,
    spacing: Sequence[float],
    has_warped_neighbors: bool,
) -> NetworkGeometry | None:
    """Return the network's slicing and symmetries; None if it cannot take ``transformations``."""
    slicing = choose_slicing_scheme(spacing, has_warped_neighbors)
    symmetries = find_plane_symmetries(resolve_transformations(transformations), spacing, slicing)
    return None if symmetries is None else NetworkGeometry(slicing, symmetries)
