"""The filter bank as an estimator."""

from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.validation import check_is_fitted

from .._core.base import ImageTransformer
from .._core.image import Image
from .._core.normalization import Normalize, fit_intensity_reference, normalize_image
from .._core.runtime.threads import defer_thread_count
from ._channel_names import get_channel_names
from ._filter_bank import apply_filters
from ._filter_types import (
    FilterBlock,
    LocalFilter,
    RelativeSpacing,
    SectionFilter,
    compute_relative_spacing,
)
from ._gaussian import GAUSSIAN_FAMILY, make_gabor_filter, make_gaussian_filter
from ._lines import make_kuwahara_filter, make_line_filter, make_membrane_filter
from ._sift import make_sift_filter
from ._whole_section import make_lipschitz_filter, make_radon_filter, make_ray_filter
from ._windows import WINDOW_STATISTICS, make_bilateral_filters, make_window_filter

_IN_PLANE_FILTER_FACTORIES: dict[str, Callable[[RelativeSpacing], LocalFilter | SectionFilter]] = {
    "kuwahara": make_kuwahara_filter,
    "membrane": make_membrane_filter,
    "line": make_line_filter,
    "sift": make_sift_filter,
    "lipschitz": make_lipschitz_filter,
    "radon": make_radon_filter,
    "ray": make_ray_filter,
}
#: The names that `PixelFeatures` takes.
FEATURE_NAMES = (
    "intensity",
    *GAUSSIAN_FAMILY,
    *WINDOW_STATISTICS,
    "gabor",
    "bilateral",
    *_IN_PLANE_FILTER_FACTORIES,
)
#: The maximum scale, in pixels.
_MAX_SCALE = 256


class PixelFeatures(ImageTransformer):
    """Describe each pixel by a bank of filters.

    Channels are filtered independently, with symmetric padding. An image whose pixel size differs
    from the fitted one is resampled to it and filtered, and the result is interpolated back.

    Parameters
    ----------
    features : str or sequence of str, default=("intensity", "gaussian", "sobel", "hessian")
        The filters, or "all". Their order does not matter: see `get_feature_names_out`.

        - In 2-D or 3-D: "intensity" and "bilateral"; and at each scale "gaussian", "sobel",
          "hessian", "gradient", "laplacian", "mean", "minimum", "maximum", "median", "variance".
        - In each section: "gabor" (at each scale), "kuwahara", "membrane", "line", "sift".
        - From an entire section: "lipschitz", "radon", "ray".
    scales : float or sequence of float, default=(1, 2, 4, 8, 16)
        The Gaussians' standard deviations and the windows' radii, in pixels of the finest axis
        filtered; at most 256. Along coarser axes they span the same distance in fewer pixels.
    per_section : bool, default=False
        Whether to filter each section of a volume as a 2-D image.
    spacing : sequence of float, optional
        The distance between pixels along each spatial axis of plain arrays.
    channel_axis : {None, -1}, default=None
        -1 if plain arrays have channels.
    normalize : "auto", "robust", (low, high) or None, default="auto"
        The intensities to map to 0-1: the range that aligns a sample to the training images, a
        robust range of the sample itself, or a fixed one.
        None leaves them unchanged; "bilateral", "kuwahara", "lipschitz" and "sift" have
        constants that suit 0-1.
    n_jobs : int, optional
        The number of threads. None uses every core.
    verbose : int, default=0
        Whether to show progress bars.

    Attributes
    ----------
    n_spatial_dims_ : int
        2 or 3.
    n_channels_in_ : int
        The number of channels seen in ``fit``.
    channel_axis_ : {None, -1}
        Whether the samples seen in ``fit`` had a channel axis.
    spacing_, unit_ : tuple of float and str, or None
        The median pixel size of the samples seen in ``fit``, if known.
    isotropic_ : bool
        Whether the pixel size was unknown in ``fit``. If so, later images count as isotropic.

    Examples
    --------
    >>> import numpy as np
    >>> from skexpert import PixelFeatures
    >>> bank = PixelFeatures(["gaussian", "median"], scales=[1, 3])
    >>> bank.fit_transform([np.eye(20)])[0].shape
    (20, 20, 4)
    >>> bank.get_feature_names_out().tolist()
    ['gaussian_1', 'gaussian_3', 'median_1', 'median_3']
    """

    _resamples_input = True
    _learns_normalization = True
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "features": [str, "array-like"],
        "scales": [Real, "array-like"],
        "per_section": ["boolean"],
        "verbose": ["verbose"],
    }

    def __init__(
        self,
        features: str | Sequence[str] = ("intensity", "gaussian", "sobel", "hessian"),
        scales: float | Sequence[float] = (1, 2, 4, 8, 16),
        *,
        per_section: bool = False,
        spacing: Sequence[float] | None = None,
        channel_axis: int | None = None,
        normalize: Normalize = "auto",
        n_jobs: int | None = None,
        verbose: int = 0,
    ) -> None:
        self.features = features
        self.scales = scales
        self.per_section = per_section
        self.spacing = spacing
        self.channel_axis = channel_axis
        self.normalize = normalize
        self.n_jobs = n_jobs
        self.verbose = verbose

    def get_feature_names_out(self, input_features: Sequence[str] | None = None) -> NDArray:
        """Return the name of each output channel.

        Parameters
        ----------
        input_features : sequence of str, optional
            The input channels' names, which become prefixes. By default they are "channel0",
            "channel1" and so on, and a single channel has none.

        Returns
        -------
        ndarray of str objects
            One name per output channel.
        """
        check_is_fitted(self)
        prefixes = [f"{name}_" for name in get_channel_names(self.n_channels_in_, input_features)]
        if input_features is None and len(prefixes) == 1:
            prefixes = [""]
        names = [name for filter_ in self._iter_filters(None) for name in filter_.names]
        return np.array([prefix + name for prefix in prefixes for name in names], dtype=object)

    def _check_params(self) -> None:
        super()._check_params()
        _check_features(self.features)
        _check_scales(self.scales)

    def _fit(self, images: list[Image]) -> None:
        self.isotropic_ = self.spacing_ is None
        resampled = list(map(self._resample_to_fitted_spacing, images))
        self.intensity_reference_ = fit_intensity_reference(resampled, self.normalize)

    def _transform_image(self, image: Image) -> Image:
        image = normalize_image(image, self.normalize, self.intensity_reference_)
        filters = list(self._iter_filters(None if self.isotropic_ else image.spacing))
        return image.replace(
            data=apply_filters(filters, image.data, defer_thread_count(self.n_jobs))
        )

    def _iter_filters(
        self, spacing: Sequence[float] | None
    ) -> Iterator[LocalFilter | SectionFilter]:
        """Yield the selected filters for the pixel size ``spacing``, in output order."""
        selected = _check_features(self.features)
        scales = _check_scales(self.scales)
        relative_spacing = compute_relative_spacing(
            spacing, 2 if self.per_section else self.n_spatial_dims_
        )
        in_plane_spacing = compute_relative_spacing(spacing, 2)
        if "intensity" in selected:
            yield LocalFilter(["intensity"], (0, 0), _copy_intensity)
        if not selected.isdisjoint(GAUSSIAN_FAMILY):
            yield from (make_gaussian_filter(selected, scale, relative_spacing) for scale in scales)
        for name in filter(selected.__contains__, WINDOW_STATISTICS):
            yield from (make_window_filter(name, scale, relative_spacing) for scale in scales)
        if "gabor" in selected:
            yield from (make_gabor_filter(scale, in_plane_spacing) for scale in scales)
        if "bilateral" in selected:
            yield from make_bilateral_filters(relative_spacing)
        yield from (
            make_filter(in_plane_spacing)
            for name, make_filter in _IN_PLANE_FILTER_FACTORIES.items()
            if name in selected
        )


def _copy_intensity(block: FilterBlock, out: NDArray) -> None:
    np.copyto(out, block.data[block.region])


def _check_features(features: str | Sequence[str]) -> set[str]:
    """Validate ``features`` and return the set of names, with "all" expanded."""
    names = [features] if isinstance(features, str) else list(features)
    unknown = [
        name for name in names if not (isinstance(name, str) and name in ("all", *FEATURE_NAMES))
    ]
    if unknown or not names:
        raise ValueError(
            f"features must be 'all' or names among {', '.join(FEATURE_NAMES)}; got {unknown}."
        )
    return set(FEATURE_NAMES if "all" in names else names)


def _check_scales(scales: float | Sequence[float]) -> list[float]:
    """Validate ``scales`` and return them as floats, in order and without duplicates."""
    values = np.atleast_1d(scales)
    is_numeric = values.ndim == 1 and values.size and values.dtype.kind in "iuf"
    if not (is_numeric and ((values > 0) & (values <= _MAX_SCALE)).all()):
        raise ValueError(
            f"scales must be numbers of pixels above 0 and at most {_MAX_SCALE}; got {scales!r}."
        )
    return list(dict.fromkeys(values.astype(float).tolist()))
