"""Cleaning maps of membrane probability."""

import copy
import math
from collections.abc import Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from skimage.measure import regionprops

from ..._core.base import ImageTransformer
from ..._core.exceptions import SampleError
from ..._core.image import Image
from ..._core.lazy.file_arrays import get_channel_array
from ..._core.lazy.operations import BlockwiseArray, cache_array, drop_channel_axis
from ..._core.lazy.regions import Region, make_full_region
from ..._core.lazy.tiling import materialize_array
from ..._core.runtime.context import get_sample_name
from ..._core.runtime.opencv import label_connected_components
from ..._core.runtime.threads import defer_thread_count, map_in_threads, raise_if_cancelled
from ..._core.sklearn_compat import Interval
from ...features import line_filter_transform

_FRACTION_CONSTRAINT = [Interval(Real, 0, 1, closed="both")]
_COUNT_CONSTRAINT = [Interval(Integral, 0, None, closed="left")]
#: Lazy sections are cleaned together up to this many pixels.
_MAX_BLOCK_PIXELS = 2**22
#: The scratch memory of cleaning.
_BYTES_PER_PIXEL = 40


def check_membrane_probabilities(image: Image, channel: int, name: str) -> NDArray:
    """Return the membranes' probabilities as float32 of the image's spatial shape."""
    values = np.asarray(image.data)
    if image.channel_axis:
        values = values[..., _check_membrane_channel(image, channel, name)]
    low, high = values.min(), values.max()
    if not -1e-3 <= low <= high <= 1 + 1e-3:
        raise SampleError(
            f"{name} must hold membrane probabilities from 0 to 1, or a mask of 0 and 1; "
            f"its values range from {low} to {high}.",
            name,
        )
    return values.astype(np.float32, copy=False)


def _check_membrane_channel(image: Image, channel: int, name: str) -> int:
    """Return the index of the membranes' channel: ``channel``, or 0 if there is only one."""
    if image.n_channels > 1 and channel >= image.n_channels:
        raise SampleError(
            f"membrane_channel={channel}, but {name} has {image.n_channels} channels.", name
        )
    return channel if image.n_channels > 1 else 0


class MembraneCleaner(ImageTransformer):
    """Close gaps in membranes and remove regions of other shapes.

    Each iteration removes regions by shape, then applies the Line Filter Transform, which gives
    every pixel the highest mean along a segment centered on it. The last step is a removal.

    A region is a connected set of pixels above ``threshold``. It is set to 0 if it is small, or if
    it is a blob: solid, round, without holes and clear of the image's border. Then holes too small
    to be cells are set to 1. Volumes are cleaned section by section.

    The samples are membrane probabilities or masks, or the output of ``predict_proba``. The results
    are float32 maps from 0 to 1, without a channel axis.

    Parameters
    ----------
    n_iter : int, default=1
        The number of iterations. 0 removes regions once and filters nothing.
    line_length : int, default=11
        The segment's length in pixels. Gaps of up to half of it close.
    n_angles : int, default=12
        The number of directions.
    threshold : float, default=0.5
        The probability above which a pixel belongs to a region.
    min_area : int, default=50
        Regions with fewer pixels are removed.
    max_solidity : float, default=0.8
        A blob fills more than this fraction of its convex hull. 1 keeps all blobs.
    min_eccentricity : float, default=0.95
        A blob's ellipse is less eccentric than this (0.95 is about three times as long as wide).
    min_cell_area : int, default=10
        Holes with fewer pixels are filled, unless they touch the image's border.
    membrane_channel : int, default=1
        Which channel holds the membranes, if the samples have several.
    channel_axis : {None, -1}, default=None
        -1 if plain arrays have channels.
    spacing : sequence of float, optional
        The pixel size of plain arrays, which the results carry.
    n_jobs : int, optional
        The number of threads. None uses every core.
    verbose : int, default=0
        Whether to show progress bars.

    References
    ----------
    Laptev, Vezhnevets, Dwivedi and Buhmann (2012), Anisotropic ssTEM image segmentation using dense
    correspondence across sections. MICCAI.

    Examples
    --------
    >>> import numpy as np
    >>> from skexpert import MembraneCleaner
    >>> membranes = np.zeros((60, 80))
    >>> membranes[:, 38:41] = 0.9  # a synthetic membrane
    >>> membranes[28:31] = 0  # with a gap
    >>> membranes[10:20, 10:20] = 0.9  # and a blob
    >>> (cleaned,) = MembraneCleaner().fit_transform([membranes])
    >>> bool(cleaned[29, 39] > 0.5), bool(cleaned[15, 15] > 0.5)
    (True, False)
    """

    _input_kind = "probabilities"
    _output_kind = "image"
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "n_iter": _COUNT_CONSTRAINT,
        "line_length": [Interval(Integral, 3, 1024, closed="both")],
        "n_angles": [Interval(Integral, 2, 256, closed="both")],
        "threshold": [Interval(Real, 0, 1, closed="neither")],
        "min_area": _COUNT_CONSTRAINT,
        "max_solidity": _FRACTION_CONSTRAINT,
        "min_eccentricity": _FRACTION_CONSTRAINT,
        "min_cell_area": _COUNT_CONSTRAINT,
        "membrane_channel": _COUNT_CONSTRAINT,
        "verbose": ["verbose"],
    }

    def __init__(
        self,
        n_iter: int = 1,
        *,
        line_length: int = 11,
        n_angles: int = 12,
        threshold: float = 0.5,
        min_area: int = 50,
        max_solidity: float = 0.8,
        min_eccentricity: float = 0.95,
        min_cell_area: int = 10,
        membrane_channel: int = 1,
        channel_axis: int | None = None,
        spacing: Sequence[float] | None = None,
        n_jobs: int | None = None,
        verbose: int = 0,
    ) -> None:
        self.n_iter = n_iter
        self.line_length = line_length
        self.n_angles = n_angles
        self.threshold = threshold
        self.min_area = min_area
        self.max_solidity = max_solidity
        self.min_eccentricity = min_eccentricity
        self.min_cell_area = min_cell_area
        self.membrane_channel = membrane_channel
        self.channel_axis = channel_axis
        self.spacing = spacing
        self.n_jobs = n_jobs
        self.verbose = verbose

    def _fit(self, images: list[Image]) -> None:
        for i, image in enumerate(images):
            check = (
                check_membrane_probabilities
                if isinstance(image.data, np.ndarray)
                else _check_membrane_channel
            )
            check(image, self.membrane_channel, get_sample_name(i))

    def _transform_image(self, image: Image) -> Image:
        array = get_channel_array(image)
        get_thread_count = defer_thread_count(self.n_jobs)
        cleaner = copy.copy(self)  # A lazy result must not depend on later calls of set_params.
        name = get_sample_name()

        def clean_block(region: Region) -> NDArray:
            block = Image(materialize_array(array, region=region), channel_axis=-1)
            membranes = check_membrane_probabilities(block, cleaner.membrane_channel, name)
            cleaned = np.array(membranes, order="C")
            sections = cleaned.reshape(-1, *cleaned.shape[-2:])
            n_threads = get_thread_count()
            threads_per_section = max(n_threads // len(sections), 1)
            clean_section = partial(cleaner._clean_section, n_threads=threads_per_section)
            map_in_threads(clean_section, sections, n_threads)
            return cleaned[..., np.newaxis]

        shape = image.spatial_shape
        if isinstance(array, np.ndarray):
            data = clean_block(make_full_region(shape))
        else:
            section_count = max(_MAX_BLOCK_PIXELS // math.prod(shape[-2:]), 1)
            block_shape = (section_count, *shape[-2:])[-len(shape) :]
            bytes_per_pixel = _BYTES_PER_PIXEL + 4 * image.n_channels
            inputs = [(array, lambda region: region)]
            data = cache_array(
                BlockwiseArray(
                    clean_block, (*shape, 1), block_shape, bytes_per_pixel, np.float32, inputs
                )
            )
        return image.replace(data=drop_channel_axis(data), channel_axis=None, normalized=True)

    def _clean_section(self, section: NDArray, n_threads: int) -> None:
        """Alternate region removal and line filtering on ``section``, in place."""
        self._remove_regions(section)
        for _ in range(self.n_iter):
            raise_if_cancelled()
            section[:] = line_filter_transform(
                section, self.line_length, self.n_angles, n_jobs=n_threads
            )[0]
            self._remove_regions(section)
        section.clip(0, 1, out=section)

    def _remove_regions(self, section: NDArray) -> None:
        """Set small regions and blobs to 0 and small holes to 1, in place."""
        mask = section > self.threshold
        regions = label_connected_components(mask, 8)
        is_removed = np.bincount(regions[mask], minlength=1) < self.min_area
        # The border cuts membranes into pieces of any shape.
        is_candidate = ~(is_removed | _find_border_regions(regions))
        is_removed[0] = is_candidate[0] = False
        for region in (
            regionprops(regions * is_candidate.take(regions)) if is_candidate.any() else ()
        ):
            raise_if_cancelled()
            is_removed[region.label] = (
                region.euler_number == 1
                and region.eccentricity < self.min_eccentricity
                and region.solidity > self.max_solidity
            )
        section[is_removed.take(regions)] = 0

        holes = label_connected_components(section <= self.threshold)
        is_filled = (np.bincount(holes.ravel()) < self.min_cell_area) & ~_find_border_regions(holes)
        is_filled[0] = False
        section[is_filled.take(holes)] = 1


def _find_border_regions(regions: NDArray) -> NDArray:
    """Return, for each region id, whether it is on the section's border."""
    is_on_border = np.zeros(regions.max() + 1, bool)
    is_on_border[regions[[0, -1]]] = is_on_border[regions[:, [0, -1]]] = True
    return is_on_border
