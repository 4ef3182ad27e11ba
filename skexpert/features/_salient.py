"""Kadir and Brady's salient regions."""

import math
from numbers import Integral, Real

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.spatial import KDTree
from sklearn.utils import check_scalar

from .._core.image import Image
from .._core.lazy.regions import Region, get_region_shape, split_shape_evenly
from .._core.lazy.resampling import resize_array
from .._core.lazy.tiling import materialize_array
from .._core.normalization import Normalize, normalize_image
from .._core.runtime.opencv import limit_opencv_threads
from .._core.runtime.threads import get_thread_count, map_in_threads, raise_if_cancelled
from .._core.validation import check_images
from ._entropy_peaks import find_entropy_peaks, suppress_weaker_duplicates

#: The smallest radius detected at a pyramid level, in that level's pixels.
LEVEL_RADIUS = 4.0
#: The disk radii, in pixels. Entropy can peak at the middle three, which span half an octave.
_RADII = LEVEL_RADIUS * 2 ** ((np.arange(5) - 0.5) / 6)
#: The radius of the largest disk, in integer pixels.
_HALO = int(_RADII[-1])
#: The (y, x) offsets within `_HALO`, sorted by distance from the center.
_OFFSETS = np.mgrid[-_HALO : _HALO + 1, -_HALO : _HALO + 1].reshape(2, -1).T
_OFFSETS = _OFFSETS[np.argsort(np.hypot(*_OFFSETS.T), kind="stable")].astype(np.intp)
#: The number of pixels in each disk.
_AREAS = np.searchsorted(np.hypot(*_OFFSETS.T), _RADII, "right")
#: The standard deviation of the Gaussian that clusters peaks, in a level's pixels.
_CLUSTER_SIGMA = 1.5
#: The centers of duplicate regions are closer than this, in radii.
_DUPLICATE_DISTANCE = 0.5
#: The log radii of duplicate regions differ by less than this.
_DUPLICATE_LOG_RATIO = 0.25
#: Maxima of the smoothed saliency must exceed this.
_MIN_SALIENCY = 0.02
#: An image of more pixels is downsampled tile by tile, if the factor exceeds 2.
_MAX_UNTILED_PIXELS = 2**24


def salient_regions(
    image: ArrayLike | Image,
    n_regions: int | None = 30,
    *,
    min_radius: float = 4.0,
    max_radius: float | None = None,
    normalize: Normalize = "robust",
    channel_axis: int | None = None,
    n_jobs: int | None = None,
) -> NDArray:
    """Find the disks whose intensity histogram has high entropy and changes with the radius.

    This is Kadir and Brady's detector. Wherever the entropy of a disk's intensity histogram peaks
    over the radius, the saliency is that entropy times the histogram's rate of change. Nearby peaks
    are clustered into one region. Regions are equivariant to translation and scaling.

    Parameters
    ----------
    image : array-like of shape (height, width) or (height, width, n_channels), or Image
        The input image. Channels are averaged.
    n_regions : int or None, default=30
        The maximum number of regions to return. None returns all.
    min_radius : float, default=4.0
        The smallest radius, in pixels; at least 2. Doubling it is four times as fast.
    max_radius : float, optional
        The largest radius. By default, as large as fits in the image.
    normalize : "robust", None or (low, high), default="robust"
        The intensities to map to 0-1, the range of the histograms' 16 bins.
    channel_axis : {None, -1}, default=None
        -1 if plain arrays have channels.
    n_jobs : int, optional
        The number of threads. None uses every core.

    Returns
    -------
    ndarray of shape (n, 4)
        Each region's y, x, radius and saliency, the most salient first. A constant image has none.

    Examples
    --------
    A spot's entropy peaks where it fills half the disk:

    >>> import numpy as np
    >>> from skexpert.features import salient_regions
    >>> y, x = np.ogrid[:80, :100]
    >>> spot = np.hypot(y - 30, x - 60) < 13
    >>> salient_regions(spot, 1, normalize=None)[0, :3].round()
    array([30., 60., 18.])
    """
    if n_regions is not None:
        check_scalar(n_regions, "n_regions", Integral, min_val=1)
    if not (isinstance(min_radius, Real) and 2 <= float(min_radius) < math.inf):
        raise ValueError(f"min_radius must be at least 2 pixels, got {min_radius!r}.")
    radius_limit = math.inf if max_radius is None else max_radius
    if not (isinstance(radius_limit, Real) and radius_limit > min_radius):
        raise ValueError(f"max_radius must be above min_radius={min_radius}, got {max_radius!r}.")
    n_threads = get_thread_count(n_jobs)
    effective_channel_axis = getattr(image, "channel_axis", None) or channel_axis
    if np.ndim(image) != (3 if effective_channel_axis else 2):
        raise ValueError(
            f"image must be 2-D, got shape {np.shape(image)} with "
            f"channel_axis={effective_channel_axis}. Channels come last, and need channel_axis=-1."
        )
    (checked,) = check_images([image], channel_axis=channel_axis)
    with limit_opencv_threads(n_threads):
        pyramid = ImagePyramid(checked, normalize, min_radius, radius_limit)
        regions = find_salient_regions(pyramid, n_threads)
    return regions[regions[:, 2] <= radius_limit][:n_regions]


class ImagePyramid:
    """Grayscale copies of an image, half an octave apart.

    ``min_radius`` pixels of the image span `LEVEL_RADIUS` pixels of level 0.
    """

    def __init__(
        self, image: Image, normalize: Normalize, min_radius: float, max_radius: float = math.inf
    ) -> None:
        self.shape = np.array(image.spatial_shape)
        self.min_radius = min_radius
        self.levels: list[NDArray] = []
        pixels = normalize_image(image, normalize).data
        if self.shape.prod() > _MAX_UNTILED_PIXELS and min_radius > 2 * LEVEL_RADIUS:
            pixels = resize_array(
                pixels, [math.ceil(n * 2 * LEVEL_RADIUS / min_radius) for n in self.shape]
            )
        gray = materialize_array(pixels).mean(axis=-1)
        while (radius := min_radius * 2 ** (len(self.levels) / 2)) < 1.5 * max_radius:
            shape = np.rint(self.shape * LEVEL_RADIUS / radius).astype(int)
            if shape.min() <= 2 * _HALO:
                break
            source = self.levels[-2] if len(self.levels) > 1 else gray
            interpolation = cv2.INTER_AREA if shape[0] <= len(source) else cv2.INTER_LINEAR
            self.levels.append(
                cv2.resize(source, shape[::-1].tolist(), interpolation=interpolation)
            )

    def convert_to_level(self, points: NDArray, level: int) -> NDArray:
        """Convert (y, x) from the image's pixels to a level's."""
        return (points + 0.5) * (self.levels[level].shape / self.shape) - 0.5

    def convert_to_image(self, points: NDArray, level: int) -> NDArray:
        """Convert (y, x) from a level's pixels to the image's."""
        return (points + 0.5) * (self.shape / self.levels[level].shape) - 0.5


def find_salient_regions(pyramid: ImagePyramid, n_threads: int = 1) -> NDArray:
    """Return all regions as rows of y, x, radius and saliency, the most salient first."""
    clusters = []
    for level, image in enumerate(pyramid.levels):
        saliency, radii = compute_saliency_map(image, n_threads)
        log_radii = np.log(radii * (pyramid.min_radius / LEVEL_RADIUS * 2 ** (level / 2)))
        clusters.append([_smooth_peaks(saliency), _smooth_peaks(saliency * log_radii)])
    level_regions = [np.empty((0, 4))]
    for level, (density, _) in enumerate(clusters):
        raise_if_cancelled()
        points, saliency = _find_local_maxima(density)
        points = pyramid.convert_to_image(points, level)
        sums = np.zeros((2, len(points)))
        for adjacent_level in range(max(level - 1, 0), min(level + 2, len(clusters))):
            y, x = np.rint(pyramid.convert_to_level(points, adjacent_level)).astype(int).T
            sums += [
                (1 if adjacent_level == level else 0.5) * values[y, x]
                for values in clusters[adjacent_level]
            ]
        radii = np.exp(sums[1] / sums[0]).clip(pyramid.min_radius)
        level_regions.append(np.column_stack([points, radii, saliency]))
    regions = np.concatenate(level_regions)
    return _suppress_duplicates(regions[np.argsort(-regions[:, 3], kind="stable")])


def compute_saliency_map(image: NDArray, n_threads: int) -> tuple[NDArray, NDArray]:
    """Return each pixel's maximum saliency over half an octave, and the radius of that maximum."""
    padded = np.pad(image, _HALO, "symmetric")
    maps = np.empty((2, *image.shape), np.float32)

    def compute_tile(tile: Region) -> None:
        block = padded[tuple(slice(span.start, span.stop + 2 * _HALO) for span in tile)]
        tile_maps = np.empty((2, *get_region_shape(tile)), np.float32)
        find_entropy_peaks(np.ascontiguousarray(block), _OFFSETS, _AREAS, *tile_maps)
        maps[:, tile[0], tile[1]] = tile_maps

    map_in_threads(compute_tile, split_shape_evenly(image.shape, (256, 512)), n_threads)
    return maps[0], float(_RADII[0]) * np.exp2(maps[1] / 6)


def _smooth_peaks(image: NDArray) -> NDArray:
    """Smooth ``image`` with a Gaussian of `_CLUSTER_SIGMA` pixels and zero padding."""
    return cv2.GaussianBlur(image, (0, 0), _CLUSTER_SIGMA, borderType=cv2.BORDER_CONSTANT)


def _find_local_maxima(density: NDArray) -> tuple[NDArray, NDArray]:
    """Return the subpixel (y, x) and value of each local maximum whose disk fits in the image."""
    peaks = (density == cv2.dilate(density, np.ones((3, 3), np.uint8))) & (density > _MIN_SALIENCY)
    margin = int(LEVEL_RADIUS)
    y, x = np.add(np.nonzero(peaks[margin:-margin, margin:-margin]), margin)
    backward_difference = density[y, x] - [density[y - 1, x], density[y, x - 1]]
    forward_difference = density[y, x] - [density[y + 1, x], density[y, x + 1]]
    subpixel_offsets = (backward_difference - forward_difference) / (
        2 * (backward_difference + forward_difference) + 1e-12
    )
    return np.add([y, x], subpixel_offsets).T, density[y, x]


def _suppress_duplicates(regions: NDArray) -> NDArray:
    """Apply non-maximum suppression to ``regions``, which are sorted by decreasing saliency."""
    radii: NDArray = regions[:, 2]
    bands: NDArray = np.floor(np.log(radii) / _DUPLICATE_LOG_RATIO)
    pairs = [np.empty((0, 2), np.intp)]
    for band in np.unique(bands):
        raise_if_cancelled()
        members: NDArray = np.flatnonzero((bands == band) | (bands == band + 1))
        search_radius = _DUPLICATE_DISTANCE * radii[members].max()
        close_pairs = KDTree(regions[members, :2]).query_pairs(search_radius, output_type="ndarray")
        pairs.append(members[close_pairs])
    stronger, weaker = np.concatenate(pairs).T
    offsets: NDArray = regions[stronger, :2] - regions[weaker, :2]
    distances: NDArray = np.hypot(offsets[:, 0], offsets[:, 1])
    radius_ratios: NDArray = radii[stronger] / radii[weaker]
    is_similar_size = np.abs(np.log(radius_ratios)) < _DUPLICATE_LOG_RATIO
    is_close: NDArray = distances < _DUPLICATE_DISTANCE * radii[stronger]
    duplicates: NDArray = np.flatnonzero(is_similar_size & is_close)
    duplicates = duplicates[np.argsort(stronger[duplicates])]
    keep_mask = np.ones(len(regions), bool)
    suppress_weaker_duplicates(stronger[duplicates], weaker[duplicates], keep_mask.view(np.uint8))
    return regions[keep_mask]
