"""Synthetic fluorescence images of nuclei, some of which touch."""

import math
from collections.abc import Sequence
from numbers import Integral, Real

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from sklearn.utils import check_random_state, check_scalar

from .._core.object_ids import ID_DTYPE
from .._core.typing import RandomStateLike

#: Per kind of nucleus: the range of its length over its width, and its mean brightness.
_ASPECT_RATIO_RANGES = ((1.0, 1.4), (1.3, 2.1))
_MEAN_BRIGHTNESSES = (110.0, 150.0)
#: The standard deviations of the logarithms of a nucleus's radius and brightness.
_RADIUS_SPREAD = 0.12
_BRIGHTNESS_SPREAD = 0.12
#: The fraction of a new nucleus that may lie on earlier ones.
_MAX_OVERLAP = 0.08
#: The number of random positions that are tried, as a multiple of those that fill ``density``.
_ATTEMPT_FACTOR = 10
#: The loss of brightness from a nucleus's center to its edge, as a fraction.
_EDGE_DIMMING = 0.35
_BACKGROUND_LEVEL = 20.0
#: The standard deviations of the noise, in gray levels, and of the blur, in pixels.
_NOISE_SIGMA = 6.0
_BLUR_SIGMA = 0.8


def make_nuclei(
    shape: Sequence[int] = (256, 256),
    *,
    radius: float = 8.0,
    density: float = 0.25,
    random_state: RandomStateLike = None,
) -> tuple[NDArray, NDArray, NDArray]:
    """Generate a synthetic image or volume of bright, elliptical nuclei, some of which touch.

    There are two kinds of nuclei: round, and elongated and brighter. Their shapes and brightnesses
    overlap.

    Parameters
    ----------
    shape : sequence of 2 or 3 int, default=(256, 256)
        The shape of the image.
    radius : float, default=8.0
        The typical radius of a nucleus in pixels, at least 2.
    density : float, default=0.25
        The fraction of the pixels that nuclei cover, up to 0.5. A volume may stay below it.
    random_state : int, RandomState or None, default=None
        An integer makes the image reproducible.

    Returns
    -------
    image : uint8 ndarray of shape ``shape``
        The intensities.
    labels : uint32 ndarray of shape ``shape``
        One id per nucleus, from 1, and 0 for the background.
    kinds : ndarray of shape (n_nuclei,)
        0 for a round nucleus and 1 for an elongated one, in the order of the ids.

    Examples
    --------
    >>> from skexpert.datasets import make_nuclei
    >>> image, labels, kinds = make_nuclei((64, 96), random_state=0)
    >>> image.shape, int(labels.max()) == len(kinds)
    ((64, 96), True)
    """
    if np.shape(shape) not in ((2,), (3,)) or not all(
        isinstance(length, Integral) and length > 0 for length in shape
    ):
        raise ValueError(f"shape must be 2 or 3 positive integers, got {shape!r}.")
    check_scalar(radius, "radius", Real, min_val=2)
    check_scalar(density, "density", Real, min_val=0, max_val=0.5)
    rng = check_random_state(random_state)
    labels = np.zeros(shape, ID_DTYPE)
    signal = np.zeros(shape, np.float32)
    kinds: list[int] = []
    missing_pixel_count = density * labels.size
    for _ in range(_ATTEMPT_FACTOR * math.ceil(missing_pixel_count / radius ** len(shape))):
        if missing_pixel_count <= 0:
            break
        kind = rng.randint(len(_MEAN_BRIGHTNESSES))
        region, distances = _sample_ellipsoid(labels.shape, radius, kind, rng)
        is_inside = distances <= 1
        is_new = is_inside & (labels[region] == 0)
        if is_new.sum() <= (1 - _MAX_OVERLAP) * is_inside.sum():
            continue
        kinds.append(kind)
        brightness = _MEAN_BRIGHTNESSES[kind] * rng.lognormal(0, _BRIGHTNESS_SPREAD)
        labels[region][is_new] = len(kinds)
        signal[region][is_new] = brightness * (1 - _EDGE_DIMMING * distances[is_new] ** 2)
        missing_pixel_count -= is_new.sum()
    blurred = ndimage.gaussian_filter(signal, _BLUR_SIGMA)
    image = rng.normal(_BACKGROUND_LEVEL + blurred, _NOISE_SIGMA)
    return image.round().clip(0, 255).astype(np.uint8), labels, np.array(kinds, int)


def _sample_ellipsoid(
    shape: tuple[int, ...], radius: float, kind: int, rng: np.random.RandomState
) -> tuple[tuple[slice, ...], NDArray]:
    """Return a region around a random ellipsoid, and distances from its center: 1 on its edge."""
    center = rng.uniform(0, np.subtract(shape, 1))
    direction = rng.normal(size=len(shape))
    direction /= np.linalg.norm(direction)
    aspect_ratio = rng.uniform(*_ASPECT_RATIO_RANGES[kind])
    minor_radius = radius * rng.lognormal(0, _RADIUS_SPREAD) / aspect_ratio ** (1 / len(shape))
    major_radius = aspect_ratio * minor_radius
    starts = np.ceil(center - major_radius).clip(0).astype(int)
    stops = np.minimum(center + major_radius + 1, shape).astype(int)
    region = tuple(map(slice, starts, stops, strict=True))
    offsets = np.moveaxis(np.mgrid[region], 0, -1) - center
    axial_squares = (offsets @ direction) ** 2
    radial_squares = (offsets**2).sum(axis=-1) - axial_squares
    return region, np.sqrt(
        axial_squares / major_radius**2 + radial_squares.clip(0) / minor_radius**2
    )
