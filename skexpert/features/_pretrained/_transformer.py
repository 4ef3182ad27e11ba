"""A pretrained backbone as an estimator."""

import math
import os
from collections.abc import Sequence
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.validation import check_is_fitted

from ..._core.base import ImageTransformer, map_samples
from ..._core.image import Image
from ..._core.lazy.dask_arrays import is_lazy
from ..._core.lazy.resampling import resize_array
from ..._core.lazy.tiling import materialize_array
from ..._core.lazy.upsampling import UpsampledArray
from ..._core.memory import check_available_memory
from ..._core.normalization import Normalize, fit_intensity_reference, normalize_image
from ..._core.runtime.threads import defer_thread_count, get_thread_count, raise_if_cancelled
from ..._core.sklearn_compat import Interval, StrOptions
from ..._core.typing import Samples
from .._channel_names import get_channel_names
from ._token_grid import TokenSpec, build_token_grid, count_channel_groups, split_channels
from ._weights import load_backbone

#: The largest ``stride``, in pixels.
_MAX_STRIDE = 128
#: The largest ``size``, in pixels.
_MAX_SIZE = 1024


class PretrainedFeatures(ImageTransformer):
    """Describe each pixel, or each image, by a pretrained network from timm.

    It needs the extra ``pretrained``. The weights are downloaded on first use, and a saved model
    stores only their name and checksum.

    Three channels are one RGB image. Otherwise each channel is a gray image of its own, and their
    features are concatenated. A volume is processed section by section.

    Parameters
    ----------
    model : str or path, default="dinov2"
        "dinov2" (DINOv2-S with registers: 88 MB, 384 features), a name in
        ``timm.list_pretrained()``, "hf-hub:OWNER/REPOSITORY", or a directory with a timm model's
        ``config.json`` and ``model.safetensors``. It must accept images of any size.
    pooling : {None, "model", "mean", "max"}, default=None
        None gives per-pixel features, interpolated from the network's last feature map. The others
        give one row per image: the input of the model's own classifier (DINOv2's class token), or
        the mean or maximum of the feature map. A volume gets the mean, or maximum, of its sections.
    stride : int, optional
        Without ``pooling``, the distance in pixels between the feature map's vectors, up to 128.
        By default it is the network's own: 14 for DINOv2. Half of that enlarges the image twofold,
        which resolves finer detail and takes four times as long.
    size : int, default=224
        With ``pooling``, an image is resized to about ``size * size`` pixels, keeping its aspect
        ratio. At most 1024.
    spacing : sequence of float, optional
        The distance between pixels along each spatial axis of plain arrays.
    channel_axis : {None, -1}, default=None
        -1 if plain arrays have channels.
    normalize : "auto", "robust", (low, high) or None, default="auto"
        The intensities that the network sees as black and white: the range that aligns a sample
        to the training images, a robust range of the sample itself, or a fixed one, such as
        ``(0, 255)`` for photographs. None means that they are 0 and 1 already.
    n_jobs : int, optional
        The number of threads. None uses every core.
    verbose : int, default=0
        Whether to show progress bars.

    Attributes
    ----------
    weights_checksum_ : str
        The SHA-256 digest of the weights seen in ``fit``. ``transform`` rejects any others.
    n_features_out_ : int
        The number of output channels or columns.
    n_spatial_dims_ : int
        2 or 3.
    n_channels_in_ : int
        The number of channels seen in ``fit``.
    channel_axis_ : {None, -1}
        Whether the samples seen in ``fit`` had a channel axis.
    spacing_, unit_ : tuple of float and str, or None
        Without ``pooling``, the median pixel size of the samples seen in ``fit``, if known. Other
        images are resampled to it.

    Examples
    --------
    >>> import numpy as np
    >>> from skexpert import PretrainedFeatures
    >>> PretrainedFeatures().fit_transform([np.eye(40)])[0].shape
    (40, 40, 384)
    >>> PretrainedFeatures(pooling="model").fit_transform([np.eye(40), np.tri(30, 50)]).shape
    (2, 384)
    """

    _learns_normalization = True
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "model": [str, os.PathLike],
        "pooling": [StrOptions({"model", "mean", "max"}), None],
        "stride": [Interval(Integral, 1, _MAX_STRIDE, closed="both"), None],
        "size": [Interval(Integral, 1, _MAX_SIZE, closed="both")],
        "verbose": ["verbose"],
    }

    def __init__(
        self,
        model: str | os.PathLike = "dinov2",
        *,
        pooling: str | None = None,
        stride: int | None = None,
        size: int = 224,
        spacing: Sequence[float] | None = None,
        channel_axis: int | None = None,
        normalize: Normalize = "auto",
        n_jobs: int | None = None,
        verbose: int = 0,
    ) -> None:
        self.model = model
        self.pooling = pooling
        self.stride = stride
        self.size = size
        self.spacing = spacing
        self.channel_axis = channel_axis
        self.normalize = normalize
        self.n_jobs = n_jobs
        self.verbose = verbose

    @property
    def _resamples_input(self) -> bool:  # type: ignore[override]
        return self.pooling is None

    @property
    def _output_kind(self) -> str:
        return "features" if self.pooling is None else "table"

    def transform(self, X: Samples) -> list[Image] | NDArray:
        """Compute the features of each sample.

        Parameters
        ----------
        X : sequence of arrays or Images
            One image or volume per sample.

        Returns
        -------
        list of Image, or ndarray of shape (n_samples, n_features)
            The float32 features: per pixel or, with ``pooling``, per sample. An `Image` holds a
            Dask array if its sample is a Dask, Zarr or h5py array.

        Raises
        ------
        PretrainedWeightsError
            If the weights are not available, or are not those seen in ``fit``.
        """
        images = self._check_images(X)
        if self.pooling is None:
            in_memory = [image for image in images if not is_lazy(image.data)]
            pixel_count = sum(math.prod(image.spatial_shape) for image in in_memory)
            check_available_memory(
                pixel_count * self.n_features_out_ * np.float32().itemsize,
                f"Storing {self.n_features_out_} features for each of {pixel_count:,} pixels",
                "Pass PretrainedFeatures as a segmenter's features=, or transform Dask arrays: "
                "both work tile by tile.",
            )
            return super().transform(images)
        return np.array(map_samples(self._describe_image, images, "Transforming", self.verbose))

    def get_feature_names_out(self, input_features: Sequence[str] | None = None) -> NDArray:
        """Return the name of each output channel or column, such as "pretrained_17".

        Parameters
        ----------
        input_features : sequence of str, optional
            The input channels' names, which become prefixes if the channels are processed
            separately. By default they are "channel0", "channel1" and so on.

        Returns
        -------
        ndarray of str objects
            One name per feature.
        """
        check_is_fitted(self)
        prefixes = [f"{name}_" for name in get_channel_names(self.n_channels_in_, input_features)]
        if count_channel_groups(self.n_channels_in_) == 1:
            prefixes = [""]
        indices = range(self.n_features_out_ // len(prefixes))
        return np.array(
            [f"{prefix}pretrained_{index}" for prefix in prefixes for index in indices], object
        )

    def _fit(self, images: list[Image]) -> None:
        backbone = load_backbone(self.model)
        self.weights_checksum_ = backbone.checksum
        length = backbone.embedding_length if self.pooling == "model" else backbone.token_length
        self.n_features_out_ = length * count_channel_groups(self.n_channels_in_)
        resampled = list(map(self._resample_to_fitted_spacing, images))
        self.intensity_reference_ = fit_intensity_reference(resampled, self.normalize)

    def _transform_image(self, image: Image) -> Image:
        if self.pooling is not None:
            raise ValueError(
                f"PretrainedFeatures(pooling={self.pooling!r}) gives one row per image, but this "
                "step needs per-pixel features. Set pooling=None."
            )
        backbone = load_backbone(self.model, self.weights_checksum_)
        stride = self.stride or backbone.stride
        image = normalize_image(image, self.normalize, self.intensity_reference_)
        spec = TokenSpec(self.model, self.weights_checksum_, stride)
        grid = build_token_grid(
            image.data, spec, self.n_features_out_, defer_thread_count(self.n_jobs)
        )
        cell_shape = (1, stride, stride)[-self.n_spatial_dims_ :]
        return image.replace(data=UpsampledArray(grid, cell_shape, image.spatial_shape))

    def _describe_image(self, image: Image) -> NDArray:
        """Return the pooled features of one validated image or volume."""
        backbone = load_backbone(self.model, self.weights_checksum_)
        n_threads = get_thread_count(self.n_jobs)
        reduce = np.max if self.pooling == "max" else np.mean
        array = normalize_image(image, self.normalize, self.intensity_reference_).data
        *stack_shape, height, width = image.spatial_shape
        grid_shape = _choose_grid_shape(height, width, self.size / backbone.stride)
        # Shrinking here bounds the memory. The backbone enlarges, with a better interpolation.
        height = min(height, grid_shape[0] * backbone.stride)
        width = min(width, grid_shape[1] * backbone.stride)
        array = resize_array(array, (*stack_shape, height, width))

        def describe_section(pixels: NDArray) -> NDArray:
            raise_if_cancelled()
            if self.pooling == "model":
                return backbone.compute_embedding(pixels, grid_shape, n_threads)
            return reduce(backbone.compute_tokens(pixels, grid_shape, n_threads), axis=(0, 1))

        rows = []
        for section_index in np.ndindex(*stack_shape):
            spans = [slice(index, index + 1) for index in section_index]
            pixels = materialize_array(array, region=(*spans, slice(0, height), slice(0, width)))
            groups = split_channels(pixels.reshape(height, width, -1))
            rows.append(np.concatenate([describe_section(group) for group in groups]))
        return reduce(rows, axis=0)


def _choose_grid_shape(height: int, width: int, side_tokens: float) -> tuple[int, int]:
    """Return the shape with about ``side_tokens ** 2`` tokens and the aspect ratio of an image."""
    ratio = math.sqrt(height / width)
    lengths = np.clip([side_tokens * ratio, side_tokens / ratio], 1, max(side_tokens**2, 1))
    return round(lengths[0]), round(lengths[1])
