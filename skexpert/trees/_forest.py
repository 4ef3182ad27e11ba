"""The ensemble of convolutional trees or jungles."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from .._core.runtime.progress import map_with_progress
from .._core.sklearn_compat import Interval, StrOptions
from .._core.typing import RandomStateLike
from ..transformations import Transformation
from ._base import ConvolutionalLearner, TreeModel
from ._class_graphs import fit_class_graph, list_chain_nodes
from ._growth import GrowthConfig, grow_graph, resolve_jungle_widths
from ._models import DecisionGraphModel
from ._refinement import refine_kernels
from ._space import KernelSpace
from ._split import TrainingSet, learn_class_pair_split, learn_information_gain_split
from ._windows import (
    Window,
    WindowEnsembleModel,
    build_window_ensemble,
    compute_window_shape,
    fit_window_member,
    sample_window_origins,
)

_BAG_FRACTION = 0.9  # of the training samples, per member
_AUTO_WINDOW_FRACTION = 0.25  # of the patch's length
_MAX_HEAD_SAMPLES = 20_000  # of a window ensemble
#: A window's kernels are small, and the head overfits less if they have not seen all its samples.
_WINDOW_SAMPLES = 250
_WINDOW_SAMPLES_PER_CLASS = 25
_WINDOW_SPLITS = 12  # per member that is grown greedily
_WINDOW_SMOOTHNESS = 300.0  # for "auto"
_TEMPLATE_PENALTY = 10.0  # per sample


class ConvolutionalForestClassifier(ConvolutionalLearner):
    """An ensemble of convolutional jungles or trees, under a ridge head, a vote or a perceptron.

    Parameters
    ----------
    n_estimators : int, default=30
        The number of members.
    transformations : Transformation, optional
        A split thresholds the maximum response over these. None is the identity alone.
    basis : {"auto", "pixel", "steerable"}, default="auto"
        The kernels' basis: one weight per pixel, or a few dozen derivative filters, which is much
        faster and resolves detail only near the center. "auto" is "pixel", but "steerable" in a
        `PixelClassifier`.
    smoothness : float or "auto", default="auto"
        The weight of the penalty on differences between a kernel's neighboring pixels,
        independent of the intensity unit. It is multiplied by 2/3 whenever a split sends all
        samples to one child. "auto" starts at 20,000 and is tuned per node on the validation
        samples; without any, it is 2. In windows, it weights a penalty on the response's variance
        within the classes, and "auto" is 300.
    max_depth : int, optional
        The maximum number of layers of splits.
    min_samples_split : int, default=2
        The minimum number of samples required to split a node.
    validation_fraction : float or None, default=0.2
        The fraction of the samples held out for early stopping. With None, or if that is under
        100 samples, growth continues while the training loss decreases. Windows do not use it.
    member : {"jungle", "tree"}, default="jungle"
        Grow members as `TIConvolutionalJungle` or `ConvolutionalDecisionTreeClassifier` does.
    max_samples : int, default=10000
        Each member is grown on at most this many samples, sampled without replacement.
    window : float, "auto" or None, default="auto"
        Restrict each member to a window of this fraction of the patch's length, and combine all
        kernels' responses by ridge regression instead of voting. That head is linear or has a
        Gaussian kernel, whichever has the lower leave-one-out error. "auto" is 0.25, but None with
        ``refine``, with the steerable basis, or in a `PixelClassifier`.
    refine : float, default=0
        The number of epochs in which all kernels are trained jointly with a small multilayer
        perceptron, the head, which then replaces the vote. Every kernel is then applied to
        every sample, so keep ``n_estimators`` and ``max_depth`` small.
    head : tuple of int, default=(32,)
        The widths of that head's hidden layers.
    patch_shape : tuple of int, optional
        The shape of one sample, channel axis included, if ``X`` is a table. Without it a row is
        a 1-D signal.
    channel_axis : {None, -1}, default=None
        -1 if the last axis holds channels.
    spacing : sequence of float, optional
        The distance between pixels along each axis. Without it, cubic patches count as
        isotropic, and other volumes as sections along their first axis.
    class_weight : dict or "balanced", optional
        Multiplies ``sample_weight``.
    n_jobs : int, optional
        The number of threads. None uses every core. Results do not depend on it.
    random_state : int, RandomState or None, default=None
        An integer makes ``fit`` reproducible.
    verbose : int, default=0
        Whether to show progress bars.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels.
    kernels_ : ndarray of shape (n_kernels, *patch_shape, n_channels)
        The kernels as images, parents first.
    n_features_in_ : int
        The number of values in one sample.

    Examples
    --------
    >>> import numpy as np
    >>> from skexpert import ConvolutionalForestClassifier
    >>> from skexpert.transformations import Rotations
    >>> X, y = np.random.default_rng(0).normal(size=(200, 7, 7)), np.arange(200) % 2
    >>> X[y == 1, 3, :] += 3  # a horizontal line
    >>> model = ConvolutionalForestClassifier(transformations=Rotations(4), random_state=0)
    >>> model.fit(X, y).score(np.rot90(X, axes=(1, 2)), y) > 0.95
    True
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **ConvolutionalLearner._parameter_constraints,
        "n_estimators": [Interval(Integral, 1, None, closed="left")],
        "member": [StrOptions({"jungle", "tree"})],
        "max_samples": [Interval(Integral, 2, None, closed="left")],
        "window": [Interval(Real, 0, 1, closed="right"), StrOptions({"auto"}), None],
        "refine": [Interval(Real, 0, None, closed="left")],
        "head": ["array-like"],
    }

    def __init__(
        self,
        n_estimators: int = 30,
        *,
        transformations: Transformation | None = None,
        basis: str = "auto",
        smoothness: float | str = "auto",
        max_depth: int | None = None,
        min_samples_split: int = 2,
        validation_fraction: float | None = 0.2,
        member: str = "jungle",
        max_samples: int = 10_000,
        window: float | str | None = "auto",
        refine: float = 0,
        head: Sequence[int] = (32,),
        patch_shape: Sequence[int] | None = None,
        channel_axis: int | None = None,
        spacing: Sequence[float] | None = None,
        class_weight: dict | str | None = None,
        n_jobs: int | None = None,
        random_state: RandomStateLike = None,
        verbose: int = 0,
    ) -> None:
        self.n_estimators = n_estimators
        self.transformations = transformations
        self.basis = basis
        self.smoothness = smoothness
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.validation_fraction = validation_fraction
        self.member = member
        self.max_samples = max_samples
        self.window = window
        self.refine = refine
        self.head = head
        self.patch_shape = patch_shape
        self.channel_axis = channel_axis
        self.spacing = spacing
        self.class_weight = class_weight
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def _check_params(self) -> None:
        super()._check_params()
        if not all(isinstance(n, Integral) and n > 0 for n in self.head):
            raise ValueError(f"head must hold positive integers, got {self.head!r}.")

    def _fit_model(
        self, data: TrainingSet, rng: np.random.Generator, n_threads: int
    ) -> tuple[TreeModel, KernelSpace]:
        return self._fit_ensemble(data, rng, n_threads), data.space

    def _fit_ensemble(
        self, data: TrainingSet, rng: np.random.Generator, n_threads: int
    ) -> TreeModel:
        window_fraction = self._resolve_window_fraction(data)
        if window_fraction is not None:
            return self._fit_window_ensemble(data, window_fraction, rng, n_threads)
        members = self._map_members(
            lambda _, member_rng: self._grow_member(data, member_rng), rng, n_threads
        )
        model = DecisionGraphModel.concatenate(members)
        if not self.refine or not len(model.coef):
            return model
        # Growth stops early on easy data. Repeat kernels, so that the head has enough inputs.
        min_kernels = self.n_estimators * (2 ** min(self.max_depth or 0, 3) - 1)
        coef = np.resize(model.coef, (max(len(model.coef), min_kernels), data.space.n_coefs))
        return refine_kernels(data, coef, self.head, self.refine, rng, n_threads, self.verbose)

    def _fit_window_ensemble(
        self, data: TrainingSet, window_fraction: float, rng: np.random.Generator, n_threads: int
    ) -> WindowEnsembleModel:
        """Grow each member in its own window, and fit a ridge head on all their responses."""
        if len(data.samples) > _MAX_HEAD_SAMPLES:
            data = data.select_rows(*data.subsample_rows(data.all_rows, _MAX_HEAD_SAMPLES, rng))
        shape = compute_window_shape(data.space.grid, window_fraction)
        origins = sample_window_origins(data.space.grid, shape, self.n_estimators, rng)
        windows = [Window(data.space, origin, shape) for origin in origins]

        # The maximum response to one class's template aligns it with the sample. The difference of
        # two templates, which a greedy split learns, aligns neither.
        uses_templates = data.space.n_transformations > 1
        uses_greedy_splits = not uses_templates or data.n_classes < _WINDOW_SPLITS // 2
        config = replace(
            self._build_growth_config(data.n_classes),
            smoothness=_WINDOW_SMOOTHNESS if self.smoothness == "auto" else self.smoothness,
            validation_fraction=None,
            max_splits=_WINDOW_SPLITS,
        )
        max_samples = max(_WINDOW_SAMPLES, _WINDOW_SAMPLES_PER_CLASS * data.n_classes)
        max_samples = min(max_samples, self.max_samples)

        def learn_kernels(whitened: TrainingSet, member_rng: np.random.Generator) -> NDArray:
            graphs = []
            if uses_templates:
                nodes = list_chain_nodes(whitened)
                graphs.append(fit_class_graph(whitened, nodes, _TEMPLATE_PENALTY, member_rng, 1))
            if uses_greedy_splits:
                graphs.append(grow_graph(whitened, whitened.all_rows, config, member_rng))
            return np.vstack([graph.coef for graph in graphs])

        def fit_member(index: int, member_rng: np.random.Generator) -> tuple[NDArray, NDArray]:
            rows, _ = data.subsample_rows(data.all_rows, max_samples, member_rng)
            learn = partial(learn_kernels, member_rng=member_rng)
            return fit_window_member(data, rows, windows[index], not uses_greedy_splits, learn)

        members = self._map_members(fit_member, rng, n_threads)
        return build_window_ensemble(data, windows, members, rng)

    def _build_growth_config(self, n_classes: int) -> GrowthConfig:
        if self.member == "tree":
            return GrowthConfig(learn_information_gain_split, *self._get_growth_params())
        widths = resolve_jungle_widths(n_classes)
        return GrowthConfig(learn_class_pair_split, *self._get_growth_params(), widths)

    def _grow_member(self, data: TrainingSet, rng: np.random.Generator) -> DecisionGraphModel:
        """Grow one tree or jungle on a random subsample of ``data``."""
        bag, rows = data.sample_bag(self.max_samples, _BAG_FRACTION, rng)
        return grow_graph(bag, rows, self._build_growth_config(data.n_classes), rng)

    def _map_members[T](
        self,
        function: Callable[[int, np.random.Generator], T],
        rng: np.random.Generator,
        n_threads: int,
    ) -> list[T]:
        """Call ``function`` with each member's index and own generator, in parallel."""
        jobs = list(enumerate(rng.spawn(self.n_estimators)))
        return map_with_progress(
            lambda job: function(*job), jobs, n_threads, "Growing members", self.verbose
        )

    def _resolve_window_fraction(self, data: TrainingSet) -> float | None:
        """Return the parameter ``window`` with "auto" resolved; None means no windows."""
        space = data.space
        supports_windows = not self.refine and not space.steerable
        if isinstance(self.window, str):
            return _AUTO_WINDOW_FRACTION if supports_windows and not data.is_pixelwise else None
        if self.window is not None and not supports_windows:
            raise ValueError(
                "window needs basis='pixel' and refine=0, got "
                f"window={self.window!r}, basis={self.basis!r} and refine={self.refine!r}."
            )
        return self.window
