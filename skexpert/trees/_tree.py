"""The convolutional decision tree."""

from collections.abc import Sequence

from .._core.typing import RandomStateLike
from ..transformations import Transformation
from ._graph_learner import GraphLearner
from ._growth import GrowthConfig
from ._split import learn_information_gain_split


class ConvolutionalDecisionTreeClassifier(GraphLearner):
    """A decision tree whose splits are learned convolution kernels (Laptev and Buhmann, 2014).

    Each kernel maximizes the information gain of a sigmoid split of increasing steepness.

    Parameters
    ----------
    transformations : Transformation, optional
        A split thresholds the maximum response over these. None is the identity alone.
    basis : {"auto", "pixel", "steerable"}, default="auto"
        The kernels' basis: one weight per pixel, or a few dozen derivative filters, which is much
        faster and resolves detail only near the center. "auto" is "pixel", but "steerable" in a
        `PixelClassifier`.
    growth : {"auto", "greedy", "classes", "paper"}, default="auto"
        "greedy" splits impure nodes, layer by layer.
        "classes" gives the tree of a clustering of the classes,
        and learns each split from all samples of its classes. "auto" chooses between these two by
        validation. "paper" is greedy growth without subsampling or balancing, and turns off
        ``penalty="auto"`` and ``refine="auto"``.
    penalty : {"auto", "smoothness", "covariance", "tangent"}, default="auto"
        What regularizes a kernel: the differences between its neighboring pixels, or its
        response's variance within the classes. "tangent" adds the variance under shifts, scales,
        deformations and limited rotations, instead of pooling over them. "auto" chooses between
        the last two by validation, but is "smoothness" in a `PixelClassifier`, if ``smoothness``
        is a number, or if the samples' transformed copies would exceed 128 MiB.
    smoothness : float or "auto", default="auto"
        The penalty's weight in greedy growth, independent of the intensity unit. It is multiplied
        by 2/3 whenever a split sends all samples to one child. With ``refine=0``, "auto" is tuned
        per node on the validation samples.
    refine : float or "auto", default="auto"
        The number of epochs in which all kernels and leaves are trained jointly after growth.
        "auto" depends on the amount of data, and is 0 if ``smoothness`` is a number.
    routing : {"auto", "soft", "hard"}, default="auto"
        "soft" sends a sample to both children, weighted by the sigmoid of its response. "hard"
        follows one path, which evaluates fewer kernels but is less accurate. "auto" is "soft",
        except after greedy growth without refinement.
    max_depth : int, optional
        The maximum number of layers of splits.
    min_samples_split : int, default=2
        The minimum number of samples required to split a node.
    validation_fraction : float or None, default=0.2
        The fraction of the samples held out to choose what is "auto" (in several folds, if they
        are few), or with ``refine=0`` for early stopping. None skips both, and is much faster.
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
    >>> from skexpert import ConvolutionalDecisionTreeClassifier
    >>> from skexpert.transformations import Rotations
    >>> X, y = np.random.default_rng(0).normal(size=(200, 7, 7)), np.arange(200) % 2
    >>> X[y == 1, 3, :] += 3  # a horizontal line
    >>> model = ConvolutionalDecisionTreeClassifier(Rotations(4), random_state=0).fit(X, y)
    >>> model.score(np.rot90(X, axes=(1, 2)), y) > 0.95
    True
    """

    def __init__(
        self,
        transformations: Transformation | None = None,
        *,
        basis: str = "auto",
        growth: str = "auto",
        penalty: str = "auto",
        smoothness: float | str = "auto",
        refine: float | str = "auto",
        routing: str = "auto",
        max_depth: int | None = None,
        min_samples_split: int = 2,
        validation_fraction: float | None = 0.2,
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
        self.growth = growth
        self.penalty = penalty
        self.smoothness = smoothness
        self.refine = refine
        self.routing = routing
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.validation_fraction = validation_fraction
        self.patch_shape = patch_shape
        self.channel_axis = channel_axis
        self.spacing = spacing
        self.class_weight = class_weight
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def _build_growth_config(self, n_classes: int) -> GrowthConfig:
        return GrowthConfig(learn_information_gain_split, *self._get_growth_params())
