"""The gist descriptor: one feature vector per image."""

import itertools
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from sklearn.base import TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from .._core.base import ImageEstimator, rollback_on_error
from .._core.image import Image
from .._core.lazy.tiling import materialize_array
from .._core.normalization import Normalize, normalize_image
from .._core.runtime.progress import report_progress
from .._core.runtime.threads import (
    get_thread_count,
    limit_library_threads,
    map_in_threads,
    raise_if_cancelled,
)
from .._core.sklearn_compat import Interval
from .._core.typing import Samples
from ._channel_names import get_channel_names
from ._gist_bank import GistFilterBank, compute_max_scale_count

#: Smaller tasks contend for the GIL, and larger ones exceed the CPU cache.
_PIXELS_PER_TASK = 2**16


class GistFeatures(TransformerMixin, ImageEstimator):
    """Describe a whole image by its oriented texture on a coarse grid (Oliva and Torralba, 2001).

    The image is resized to a square and its local contrast is normalized. Each feature is the
    energy of one Gabor filter around one grid cell. Channels are processed independently.

    Parameters
    ----------
    size : int, default=128
        The side length of the resized image in pixels, from 16 to 1024.
    n_scales : int, default=5
        The number of wavelengths. The first is 3.3 pixels of the resized image, each further one
        is 1.85 times as long, and none may exceed ``size``.
    n_orientations : int, default=8
        The number of directions at each wavelength, from 2 to 32.
    grid : int, default=4
        The number of cells along each axis, up to 16.
    mirror : bool, default=False
        Whether to make the features invariant to a left-right flip. If the target is also
        invariant, fewer training images then suffice.
    channel_axis : {None, -1}, default=None
        -1 if plain arrays have channels.
    normalize : "robust", (low, high) or None, default="robust"
        The intensities to map to 0-1: a robust range of each sample's channel, or a fixed one.
        None leaves them unchanged. Contrast below 0.04 of that range is not amplified.
    n_jobs : int, optional
        The number of threads. None uses every core.
    verbose : int, default=0
        Whether to show progress bars.

    Attributes
    ----------
    n_spatial_dims_ : int
        2.
    n_channels_in_ : int
        The number of channels seen in ``fit``.
    channel_axis_ : {None, -1}
        Whether the samples seen in ``fit`` had a channel axis.

    Examples
    --------
    >>> import numpy as np
    >>> from skexpert import GistFeatures
    >>> GistFeatures().fit_transform([np.eye(50), np.tri(90, 120)]).shape
    (2, 640)
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "size": [Interval(Integral, 16, 1024, closed="both")],
        "n_scales": [Interval(Integral, 1, None, closed="left")],
        "n_orientations": [Interval(Integral, 2, 32, closed="both")],
        "grid": [Interval(Integral, 1, 16, closed="both")],
        "mirror": ["boolean"],
        "verbose": ["verbose"],
    }
    _spatial_dims = (2,)
    _output_kind = "table"

    def __init__(
        self,
        *,
        size: int = 128,
        n_scales: int = 5,
        n_orientations: int = 8,
        grid: int = 4,
        mirror: bool = False,
        channel_axis: int | None = None,
        normalize: Normalize = "robust",
        n_jobs: int | None = None,
        verbose: int = 0,
    ) -> None:
        self.size = size
        self.n_scales = n_scales
        self.n_orientations = n_orientations
        self.grid = grid
        self.mirror = mirror
        self.channel_axis = channel_axis
        self.normalize = normalize
        self.n_jobs = n_jobs
        self.verbose = verbose

    @rollback_on_error
    def fit(self, X: Samples, y: object = None) -> Self:
        """Validate the parameters and images; no parameters are learned.

        Parameters
        ----------
        X : sequence of arrays or Images
            2-D images of any sizes.
        y : None
            Ignored.

        Returns
        -------
        self
            The fitted transformer.
        """
        self._check_fit_images(X)
        if self.n_scales > compute_max_scale_count(self.size):
            raise ValueError(
                f"n_scales={self.n_scales} needs wavelengths longer than size={self.size}: "
                f"use at most {compute_max_scale_count(self.size)} scales, or a larger size."
            )
        return self

    def transform(self, X: Samples) -> NDArray:
        """Compute the gist descriptor of each image.

        Parameters
        ----------
        X : sequence of arrays or Images
            2-D images of any sizes.

        Returns
        -------
        ndarray of shape (n_samples, n_channels * n_scales * n_orientations * grid**2)
            The float32 descriptors.
        """
        images = self._check_images(X)
        bank = GistFilterBank(self.size, self.n_scales, self.n_orientations, self.grid)
        batch_size = max(_PIXELS_PER_TASK // (self.size**2 * self.n_channels_in_), 1)
        n_threads = get_thread_count(self.n_jobs)  # Inside limit_library_threads it would be 1.
        with (
            report_progress("Transforming", len(images), self.verbose) as advance,
            limit_library_threads(1),
        ):

            def describe_batch(start: int) -> NDArray:
                batch = images[start : start + batch_size]
                squares = np.array(
                    [square for image in batch for square in self._iter_resized_channels(image)]
                )
                features = bank(squares)
                if self.mirror:
                    features = (features + bank(squares[..., ::-1])) / 2
                advance(len(batch))
                return features.reshape(len(batch), -1)

            starts = range(0, len(images), batch_size)
            return np.concatenate(map_in_threads(describe_batch, starts, n_threads))

    def get_feature_names_out(self, input_features: Sequence[str] | None = None) -> NDArray:
        """Return each feature's name, such as "intensity_scale0_angle45_row1_col3".

        Scale 0 is the finest. The angle is the direction of intensity variation, in degrees from
        the x axis toward the y axis: 0 responds to vertical stripes.

        Parameters
        ----------
        input_features : sequence of str, optional
            The input channels' names, which become prefixes. By default they are "channel0",
            "channel1" and so on, or "intensity" for a single channel.

        Returns
        -------
        ndarray of str objects
            One name per output column.
        """
        check_is_fitted(self)
        combinations = itertools.product(
            get_channel_names(self.n_channels_in_, input_features),
            range(self.n_scales),
            np.arange(self.n_orientations) * 180 / self.n_orientations,
            range(self.grid),
            range(self.grid),
        )
        return np.array(
            ["{}_scale{}_angle{:g}_row{}_col{}".format(*fields) for fields in combinations], object
        )

    def _iter_resized_channels(self, image: Image) -> Iterator[NDArray]:
        """Yield each normalized channel of ``image``, resized to (size, size)."""
        raise_if_cancelled()
        channels = materialize_array(normalize_image(image, self.normalize).data)
        for plane in np.moveaxis(channels, -1, 0):
            # Pillow antialiases a downsampled axis even if the other axis is upsampled.
            pil_image = PIL.Image.fromarray(plane)
            yield np.asarray(pil_image.resize((self.size, self.size), PIL.Image.Resampling.BICUBIC))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = []
        return tags
