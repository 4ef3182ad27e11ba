"""The transformation-invariant convolutional jungle."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, ClassVar

import numpy as np

from .._core.runtime.progress import report_progress
from .._core.sklearn_compat import Interval
from .._core.typing import RandomStateLike
from ..transformations import Transformation
from ._base import ConvolutionalLearner
from ._growth import GrowthConfig, grow_graph, resolve_jungle_widths
from ._models import DecisionGraphModel
from ._split import TrainingSet, learn_class_pair_split


class TIConvolutionalJungle(ConvolutionalLearner):
    """A decision graph of transformation-invariant kernels (Laptev and Buhmann, 2015).

    Each split separates two of its node's classes by least squares, on the maximum response over
    the transformations. In a layer that is too wide, nodes with similar class distributions merge.

    Parameters
    ----------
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
        samples; without any, it is 2.
    max_depth : int, optional
        The maximum number of layers of splits.
    min_samples_split : int, default=2
        The minimum number of samples required to split a node.
    validation_fraction : float or None, default=0.2
        The fraction of the samples held out for early stopping. With None, or if that is under
        100 samples, growth continues while the training loss decreases.
    width : int, optional
        The initial maximum number of nodes in a layer: by default, three per class. It doubles
        whenever the loss stops decreasing.
    max_width : int, optional
        The limit of that doubling: by default, four times ``width``.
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
    >>> from skexpert import TIConvolutionalJungle
    >>> from skexpert.transformations import Rotations
    >>> X, y = np.random.default_rng(0).normal(size=(200, 7, 7)), np.arange(200) % 2
    >>> X[y == 1, 3, :] += 3  # a horizontal line
    >>> model = TIConvolutionalJungle(Rotations(4), random_state=0).fit(X, y)
    >>> model.score(np.rot90(X, axes=(1, 2)), y) > 0.95
    True
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **ConvolutionalLearner._parameter_constraints,
        "width": [Interval(Integral, 2, None, closed="left"), None],
        "max_width": [Interval(Integral, 2, None, closed="left"), None],
    }

    def __init__(
        self,
        transformations: Transformation | None = None,
        *,
        basis: str = "auto",
        smoothness: float | str = "auto",
        max_depth: int | None = None,
        min_samples_split: int = 2,
        validation_fraction: float | None = 0.2,
        width: int | None = None,
        max_width: int | None = None,
        patch_shape: Sequence[int] | None = None,
        channel_axis: int | None = None,
        spacing: Sequence[float] | None = None,
        class_weight: dict | str | None = None,
        n_jobs: int | None = None,
        random_state: RandomStateLike = None,
        verbose: int = 0,
    ) -> None:
        self.transformations = transformations
        self.basis = basis
        self.smoothness = smoothness
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.validation_fraction = validation_fraction
        self.width = width
        self.max_width = max_width
        self.patch_shape = patch_shape
        self.channel_axis = channel_axis
        self.spacing = spacing
        self.class_weight = class_weight
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def _fit_model(
        self, data: TrainingSet, rng: np.random.Generator, n_threads: int
    ) -> DecisionGraphModel:
        widths = resolve_jungle_widths(data.n_classes, self.width, self.max_width)
        config = GrowthConfig(learn_class_pair_split, *self._get_growth_params(), widths)
        with report_progress("Growing layers", self.max_depth, self.verbose) as advance:
            return grow_graph(data, np.arange(len(data.samples)), config, rng, n_threads, advance)
