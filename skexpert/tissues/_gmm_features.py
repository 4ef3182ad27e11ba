"""Class posteriors as channels."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from .._core.base import ImageTransformer, rollback_on_error
from .._core.image import Image
from .._core.lazy.operations import derive_lazy_array
from .._core.lazy.regions import Region
from .._core.normalization import Normalize
from .._core.runtime.threads import defer_thread_count
from .._core.seeds import make_generator
from .._core.sklearn_compat import Interval
from .._core.typing import RandomStateLike, Samples
from ..features import get_channel_names
from ..segmentation import LABEL_CONSTRAINTS
from ._mixtures import fit_mixtures, write_posteriors
from ._scans import SCAN_CONSTRAINTS, Scan, check_coverage, read_scan
from ._training_data import sample_training_data

#: The number of labeled voxels that are sampled for training.
_MAX_TRAINING_VOXELS = 200_000


class GMMPosteriorFeatures(ImageTransformer):
    """Append each class's posterior probability, given a voxel's intensities (Zikic et al., 2012).

    Each class has a Gaussian mixture. The result has the normalized channels and then one
    posterior per class; outside the brain, all are 0.

    Parameters
    ----------
    n_components : int, default=2
        The Gaussians per class, each with a full covariance. A class gets at most one for every
        20 labeled voxels.
    background : float or None, default=0
        Voxels with this value in every channel are outside the brain. None if there are none.
    normalize : "robust", (low, high) or None, default="robust"
        "robust" maps the median inside each patient's brain to 0.5, and three standard deviations
        on either side, estimated from the quartiles, to 0 and 1. A range is mapped to 0-1.
    bias_correction : bool, default=True
        Whether "robust" first divides out a smooth bias field.
    class_prior : {"auto", "labels", "balanced"}, dict or array-like, default="auto"
        Each class's fraction of the brain. "labels" counts the labeled voxels. "auto" does so for
        dense or randomly sampled labels, and uses equal fractions for scribbles.
    unlabeled : int or None, default=-1
        The label of voxels that have none. Scribbles usually use 0.
    n_jobs : int, optional
        The number of threads. None uses every core. It changes no result.
    random_state : int, RandomState or None, default=None
        An integer makes ``fit`` reproducible.
    verbose : int, default=0
        Whether to show progress bars.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The label values, in the order of the posteriors.
    mixtures_ : dict of ndarray
        Per component: its "mean", the upper Cholesky "factor" of its precision, its "weight"
        among all components, and its "class" as an index into ``classes_``.

    Examples
    --------
    >>> from skexpert import GMMPosteriorFeatures
    >>> from skexpert.datasets import make_tumours
    >>> X, y = make_tumours(2, (24, 28, 24), random_state=0)
    >>> GMMPosteriorFeatures(random_state=0).fit(X[:1], y[:1]).transform(X[1:])[0].shape
    (24, 28, 24, 8)
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **LABEL_CONSTRAINTS,
        **SCAN_CONSTRAINTS,
        "n_components": [Interval(Integral, 1, None, closed="left")],
    }
    _streams = False

    def __init__(
        self,
        n_components: int = 2,
        *,
        background: float | None = 0,
        normalize: Normalize = "robust",
        bias_correction: bool = True,
        class_prior: Any = "auto",
        unlabeled: int | None = -1,
        n_jobs: int | None = None,
        random_state: RandomStateLike = None,
        verbose: int = 0,
    ) -> None:
        self.n_components = n_components
        self.background = background
        self.normalize = normalize
        self.bias_correction = bias_correction
        self.class_prior = class_prior
        self.unlabeled = unlabeled
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    @rollback_on_error
    def fit(self, X: Samples, y: Samples | None = None) -> Self:
        """Fit the classes' mixtures.

        Parameters
        ----------
        X : sequence of arrays or Images
            One scan per patient, channels last.
        y : sequence of label images
            Dense masks or scribbles, each with its scan's spatial shape.

        Returns
        -------
        self
            The fitted transformer.
        """
        images, labels = self._check_fit_images_and_labels(X, y)
        rng = make_generator(self.random_state)
        data = sample_training_data(
            images,
            labels,
            self._read_scan,
            _MAX_TRAINING_VOXELS,
            rng,
            unlabeled=self.unlabeled,
            class_prior=self.class_prior,
            verbose=self.verbose,
        )
        mixtures = fit_mixtures(data, self.n_components, rng)
        self.mixtures_ = {**mixtures, "class": data.tissue_indices[mixtures["class"]]}
        self.classes_ = data.classes
        self.coverage_ = data.coverage
        return self

    def get_feature_names_out(self, input_features: Sequence[str] | None = None) -> NDArray:
        """Return the name of each output channel.

        Parameters
        ----------
        input_features : sequence of str, optional
            The input channels' names; by default "channel0", "channel1" and so on.

        Returns
        -------
        ndarray of str objects
            The input channels' names, then ``posterior_`` and each label.
        """
        check_is_fitted(self)
        names = get_channel_names(self.n_channels_in_, input_features)
        return np.array([*names, *(f"posterior_{c}" for c in self.classes_)], dtype=object)

    def _read_scan(self, image: Image) -> Scan:
        return read_scan(image, self.background, self.normalize, self.bias_correction)

    def _transform_image(self, image: Image) -> Image:
        scan = self._read_scan(image)
        n_inputs = image.n_channels
        check_coverage(scan, self.coverage_, self.background)
        channels = scan.scatter_rows(scan.intensities, np.zeros(n_inputs))
        mask = scan.scatter_rows(np.ones((len(scan.intensities), 1), bool), np.zeros(1))
        mixtures = self.mixtures_
        n_outputs = n_inputs + len(self.classes_)
        get_thread_count = defer_thread_count(self.n_jobs)

        def compute_block(region: Region) -> NDArray:
            block = channels[region]
            pixels = np.ascontiguousarray(block).reshape(-1, n_inputs)
            out = np.zeros((len(pixels), n_outputs), np.float32)
            out[:, :n_inputs] = pixels
            write_posteriors(
                mixtures,
                pixels,
                np.flatnonzero(mask[region]),
                out[:, n_inputs:],
                get_thread_count(),
            )
            return out.reshape(*block.shape[:-1], n_outputs)

        return image.replace(
            data=derive_lazy_array(
                compute_block, [channels], n_outputs, bytes_per_pixel=4 * n_outputs + 8
            ),
            channel_axis=-1,
            normalized=True,
            source=channels if image.source is None else image.source,
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags
