"""Base classes of the estimators that take a sequence of images."""

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ClassVar, Self, cast

from numpy.typing import NDArray
from sklearn import config_context, get_config
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from .exceptions import SampleError
from .image import Image, Spacing
from .lazy.dask_arrays import convert_to_dask, is_lazy
from .lazy.file_arrays import ensure_channel_axis, get_channel_array
from .lazy.operations import drop_channel_axis
from .lazy.regions import MAX_TILE_PIXELS
from .lazy.resampling import (
    compute_median_spacing,
    resample_to_spacing,
    resize_array,
    resize_labels,
)
from .lazy.tiling import materialize_array
from .normalization import check_normalize
from .runtime.context import get_sample_name, open_sample_scope
from .runtime.progress import map_with_progress, track_progress
from .runtime.threads import get_thread_count, limit_thread_count
from .typing import Array, Samples
from .validation import check_images, check_images_and_labels, get_image_layout

#: Constraints for the parameters that mean the same in every estimator.
COMMON_CONSTRAINTS: dict[str, Any] = {"verbose": ["verbose"], "random_state": ["random_state"]}
#: About a quarter of an image's time is spent in Python, so more would wait for the GIL.
_MAX_CONCURRENT_SAMPLE_COUNT = 4
#: Images of fewer pixels, on average, spend nearly all their time in Python.
_MIN_CONCURRENT_PIXEL_COUNT = 2**14


def rollback_on_error[Method: Callable[..., Any]](fit: Method) -> Method:
    """Decorate ``fit`` to restore the estimator's attributes if it raises or is interrupted."""

    @wraps(fit)
    def fit_with_rollback(self: Any, *args: Any, **kwargs: Any) -> Any:
        initial_state = dict(vars(self))
        try:
            return fit(self, *args, **kwargs)
        except BaseException:
            self.__dict__ = initial_state
            raise

    return cast(Method, fit_with_rollback)


class ImageEstimator(BaseEstimator):
    """An estimator whose samples are images or volumes.

    It reads the parameters ``channel_axis``, ``spacing``, ``normalize`` and ``n_jobs`` where a
    subclass has them, and validates the others against ``_parameter_constraints``.

    Attributes
    ----------
    n_spatial_dims_ : int
        The number of spatial axes seen in ``fit``: 2 or 3.
    n_channels_in_ : int
        The number of channels seen in ``fit``.
    channel_axis_ : {None, -1}
        Whether the samples seen in ``fit`` had a channel axis.
    channel_names_ : tuple of str or None
        The channel names seen in ``fit``, if any. Later images' channels are matched to them.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {}
    #: The numbers of spatial axes that ``fit`` accepts. Methods for section stacks set ``(3,)``.
    _spatial_dims: tuple[int, ...] = (2, 3)
    #: Whether inputs are resampled to the training spacing: ``spacing_``, in ``unit_``.
    _resamples_input = False
    #: Whether ``normalize="auto"`` is valid.
    _learns_normalization = False
    spacing_: Spacing | None
    unit_: str | None

    def _check_fit_images(self, X: Samples) -> list[Image]:
        """Validate the parameters and ``X``, and record the layout and spacing of ``X``."""
        self._check_params()
        images = check_images(
            X,
            channel_axis=getattr(self, "channel_axis", None),
            spacing=getattr(self, "spacing", None),
        )
        self._record_layout(images)
        self._record_spacing(images)
        return images

    def _check_fit_images_and_labels(
        self, X: Samples, y: Samples | None, lazy: bool = False
    ) -> tuple[list[Image], list[NDArray]]:
        """Validate the parameters, ``X`` and ``y``, and record the layout and spacing of ``X``."""
        self._check_params()
        spacing = getattr(self, "spacing", None)
        images, labels = check_images_and_labels(X, y, spacing=spacing, lazy=lazy)
        self._record_layout(images)
        self._record_spacing(images)
        return images, labels

    def _check_images(self, X: Samples) -> list[Image]:
        """Validate ``X`` against the layout and channel names recorded by ``fit``."""
        check_is_fitted(self)
        return check_images(
            X,
            channel_axis=self.channel_axis_,
            spacing=getattr(self, "spacing", None),
            fitted_layout=(self.n_spatial_dims_, self.n_channels_in_),
            channel_names=self.channel_names_,
        )

    def _check_params(self) -> None:
        self._validate_params()
        check_normalize(getattr(self, "normalize", None), self._learns_normalization)
        get_thread_count(getattr(self, "n_jobs", None))

    def _check_spatial_dims(self, first_image: Image) -> None:
        """Raise `SampleError` unless the number of spatial axes is in ``_spatial_dims``."""
        ndim = len(first_image.spatial_shape)
        if ndim in self._spatial_dims:
            return
        if ndim == 2:
            expected = "3-D samples, sections first"
            advice = "For one stack, pass [image] rather than image."
        else:
            expected = "2-D samples"
            advice = "To treat a stack's sections as images, pass list(stack)."
            if hasattr(self, "channel_axis") and first_image.channel_axis is None:
                advice += " If the last axis holds channels, set channel_axis=-1."
        name = get_sample_name(0)
        raise SampleError(
            f"{type(self).__name__} needs {expected}, but {name} has {ndim} spatial axes "
            f"(shape {first_image.shape}). {advice}",
            name,
        )

    def _record_layout(self, images: Sequence[Image]) -> None:
        """Set ``n_spatial_dims_``, ``n_channels_in_``, ``channel_axis_`` and ``channel_names_``."""
        self._check_spatial_dims(images[0])
        self.n_spatial_dims_, self.n_channels_in_ = get_image_layout(images[0])
        self.channel_axis_ = images[0].channel_axis
        names = (image.channel_names for image in images if image.channel_names)
        self.channel_names_ = next(names, None)

    def _record_spacing(self, images: Sequence[Image]) -> None:
        """Set ``spacing_`` and ``unit_``, if this estimator resamples its input."""
        if self._resamples_input:
            self.spacing_, self.unit_ = compute_median_spacing(images)

    def _resample_to_fitted_spacing(self, image: Image) -> Image:
        """Resample a validated image to ``spacing_``, if both spacings are known."""
        if not self._resamples_input:
            return image
        return resample_to_spacing(image, self.spacing_, self.unit_)

    def _resample_samples(
        self, images: Sequence[Image], labels: Sequence[Array], unlabeled: int | None = None
    ) -> tuple[list[Image], list[Array]]:
        """Resample images and labels to ``spacing_``. Thin labels amid ``unlabeled`` are kept."""
        resampled = map_samples(self._resample_to_fitted_spacing, images, "Resampling")
        pairs = zip(resampled, labels, strict=True)
        return resampled, [resize_labels(y, image.spatial_shape, unlabeled) for image, y in pairs]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.input_tags.three_d_array = True
        return tags


class ImageTransformer(TransformerMixin, ImageEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """A transformer from images to a list of `Image`.

    Subclasses implement `_transform_image`, and `_fit` if they learn or validate anything.
    """

    _streams = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        kwargs["auto_wrap_output_keys"] = None  # set_output applies only to tables.
        super().__init_subclass__(**kwargs)

    @rollback_on_error
    def fit(self, X: Samples, y: Any = None) -> Self:
        """Validate the parameters and images, and fit the transformer.

        Parameters
        ----------
        X : sequence of arrays or Images
            One image or volume per sample.
        y : None
            Ignored.

        Returns
        -------
        self
            The fitted transformer.
        """
        self._fit(self._check_fit_images(X))
        return self

    def transform(self, X: Samples) -> list[Image]:
        """Transform each sample.

        Parameters
        ----------
        X : sequence of arrays or Images
            One image or volume per sample.

        Returns
        -------
        list of Image
            Each holds a Dask array if its sample is a Dask, Zarr or h5py array.
        """
        verbose = getattr(self, "verbose", 0)

        def transform_sample(image: Image) -> Image:
            result = self._transform_at_fitted_spacing(image)
            source = result.source
            if source is not None:
                source = convert_to_input_backend(source, image)
            data = convert_to_input_backend(result.data, image, verbose)
            return result.replace(data=data, source=source)

        return map_samples(transform_sample, self._check_images(X), "Transforming", verbose)

    def _transform_at_fitted_spacing(self, image: Image) -> Image:
        """Apply `_transform_image` at ``spacing_``, and resample the result to the input's grid."""
        if not self._resamples_input:
            return self._transform_image(image)
        result = self._transform_image(self._resample_to_fitted_spacing(image))
        shape = image.spatial_shape
        data = resize_array(get_channel_array(result), shape)
        source = result.source
        if source is not None:
            source = resize_array(ensure_channel_axis(source, len(shape)), shape)
        return result.replace(
            data=data if result.channel_axis else drop_channel_axis(data),
            source=source,
            spacing=image.spacing,
            unit=image.unit,
            affine=image.affine,
        )

    def _fit(self, images: list[Image]) -> None:
        """Fit the transformer to validated images."""

    def _transform_image(self, image: Image) -> Image:
        """Transform one validated image. Both its data and the result's may be a `LazyArray`."""
        raise NotImplementedError

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = []
        return tags


def map_samples[T](
    function: Callable[[Image], T], images: Sequence[Image], description: str, verbose: int = 0
) -> list[T]:
    """Apply ``function`` to each image inside `open_sample_scope`, with a progress bar."""
    results = []
    for index, image in enumerate(track_progress(images, description, verbose)):
        with open_sample_scope(index):
            results.append(function(image))
    return results


def map_samples_concurrently[T](
    function: Callable[[Image], T], images: Sequence[Image], description: str, verbose: int = 0
) -> list[T]:
    """Like `map_samples`, but process several images of one tile each at a time.

    That also parallelizes their serial steps. The images share the threads and ``working_memory``.
    ``function`` must be thread-safe.
    """
    n_threads = get_thread_count(None)
    threads_per_worker = math.ceil(n_threads / min(len(images), _MAX_CONCURRENT_SAMPLE_COUNT))
    worker_count = n_threads // threads_per_worker
    pixel_counts = [math.prod(image.spatial_shape) for image in images]
    if (
        worker_count < 2
        or sum(pixel_counts) < _MIN_CONCURRENT_PIXEL_COUNT * len(images)
        or max(pixel_counts) > MAX_TILE_PIXELS
        or any(is_lazy(image.data) for image in images)
    ):
        return map_samples(function, images, description, verbose)

    def process_sample(index: int) -> T:
        with open_sample_scope(index):
            return function(images[index])

    with (
        limit_thread_count(threads_per_worker),
        config_context(working_memory=get_config()["working_memory"] / worker_count),
    ):
        indices = range(len(images))
        return map_with_progress(process_sample, indices, worker_count, description, verbose)


def convert_to_input_backend(result: Array, image: Image, verbose: int = 0) -> Any:
    """Return ``result`` as a Dask array if the input ``image`` is lazy, else as a NumPy array."""
    if is_lazy(image.data):
        return convert_to_dask(result)
    return materialize_array(result, verbose, "Tiles")
