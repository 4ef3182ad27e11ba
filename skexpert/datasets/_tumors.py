"""Synthetic MR scans of brain tumors."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from sklearn.utils import check_random_state, check_scalar

from .._core.image import Image
from .._core.typing import RandomStateLike

#: The head's extent in millimeters, from the feet up, from the back and from the left.
_EXTENT_MM = np.array([150.0, 180.0, 150.0])
#: The brightness in T1, contrast-enhanced T1, T2 and FLAIR.
_TISSUE_INTENSITIES = np.array(
    [
        [1.0, 1.0, 1.0, 1.0],  # white matter
        [0.6, 0.6, 2.0, 1.5],  # necrosis
        [0.8, 0.8, 1.7, 1.7],  # edema
        [0.8, 1.7, 1.5, 1.6],  # enhancing tumor
        [0.8, 0.85, 1.3, 1.2],  # gray matter
        [0.4, 0.4, 2.3, 0.4],  # fluid
    ]
)


def make_tumours(
    n_patients: int = 4,
    shape: Sequence[int] = (50, 60, 50),
    *,
    random_state: RandomStateLike = None,
) -> tuple[list[Image], list[NDArray]]:
    """Generate synthetic, skull-stripped MR scans, each with a labeled tumor.

    The patients differ in their tumors' position, size and shape, and in each channel's scale and
    shading. The scans suit examples and tests; they are far easier than real ones.

    Parameters
    ----------
    n_patients : int, default=4
        The number of scans.
    shape : (int, int, int), default=(50, 60, 50)
        The voxels over 150 x 180 x 150 mm. A seed gives the same patients in any shape.
    random_state : int, RandomState or None, default=None
        An integer makes the scans reproducible.

    Returns
    -------
    scans : list of int16 Images of shape (*shape, 4)
        T1, contrast-enhanced T1, T2 and FLAIR, and 0 outside the brain.
    labels : list of uint8 ndarrays
        1 is necrosis, 2 edema, 3 enhancing tumor and 0 all else.

    Examples
    --------
    >>> from skexpert.datasets import make_tumours
    >>> scans, labels = make_tumours(2, (25, 30, 25), random_state=0)
    >>> scans[0].shape, scans[0].spacing
    ((25, 30, 25, 4), (6.0, 6.0, 6.0))
    """
    check_scalar(n_patients, "n_patients", Integral, min_val=1)
    if np.shape(shape) != (3,) or not all(isinstance(n, Integral) and n >= 4 for n in shape):
        raise ValueError(f"shape must be three integers of at least 4, got {shape!r}.")
    seeds = check_random_state(random_state).randint(2**31, size=n_patients)
    patients = [_make_patient(tuple(shape), np.random.default_rng(seed)) for seed in seeds]
    return [scan for scan, _ in patients], [labels for _, labels in patients]


def _make_patient(shape: tuple[int, ...], rng: np.random.Generator) -> tuple[Image, NDArray]:
    """Return one scan of ``shape`` with four channels, and its tumor labels."""

    def sample_field(n_cells: int) -> NDArray:
        coarse = rng.normal(size=(n_cells,) * 3)
        return ndimage.zoom(coarse, np.divide(shape, n_cells), mode="nearest", grid_mode=True)

    points = (2 * np.moveaxis(np.indices(shape), 0, -1) + 1) / shape - 1
    depth = np.linalg.norm(points, axis=-1) / 0.95
    tissue = np.where(depth + 0.08 * sample_field(12) > 0.8, 4, 0)
    tissue[depth + 0.05 * sample_field(6) < 0.2] = 5
    direction, radius = rng.normal(size=3), rng.uniform(28, 40)
    center = 0.5 * direction / np.linalg.norm(direction)
    distance = np.linalg.norm((points - center) * _EXTENT_MM / 2, axis=-1) / radius
    tissue[distance + 0.15 * sample_field(8) < 1] = 2
    distance += 0.08 * sample_field(8)
    tissue[distance < 0.7] = 3
    tissue[distance < 0.4] = 1
    shading = points @ rng.normal(0, 0.1, (3, 4)) + depth[..., None] ** 2 * rng.normal(0, 0.15, 4)
    blurred = ndimage.gaussian_filter(
        _TISSUE_INTENSITIES[tissue], 3 * np.divide(shape, _EXTENT_MM), axes=(0, 1, 2)
    )
    texture = 0.08 * np.stack([sample_field(14) for _ in range(4)], axis=-1)
    values = rng.uniform(200, 1000, 4) * np.exp(shading) * rng.normal(blurred + texture, 0.03)
    brain = depth < 1
    scan = (values.clip(1) * brain[..., np.newaxis]).astype(np.int16)
    labels = np.where(brain & (tissue < 4), tissue, 0).astype(np.uint8)
    return Image(scan, tuple(_EXTENT_MM / shape), "mm", channel_axis=-1), labels
