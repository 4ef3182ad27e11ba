"""A synthetic light-sheet volume of a brain with plaques."""

import math
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from numbers import Integral, Real

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage
from scipy.spatial.transform import Rotation
from sklearn.utils import check_random_state

from .._core.image import Image, check_spacing
from .._core.lazy.regions import Region
from .._core.runtime.optional_dependencies import import_optional
from .._core.sklearn_compat import Interval, validate_params
from .._core.typing import Array, RandomStateLike
from .._core.units import MICROMETER
from .._core.validation import check_images
from ..plaques import MM3_PER_UM3, compute_sphere_radius, compute_sphere_volume, get_spacing_um
from ._brain import PackedMask, SyntheticBrain, compute_bounding_region

# The standard deviation of the logarithm of the radius.
_LOG_RADIUS_STD = 0.2
_MAX_LOAD = 0.15
_NON_NEGATIVE = [Interval(Real, 0, None, closed="left")]
_FRACTION = [Interval(Real, 0, 1, closed="both")]


@validate_params(
    {
        "n_channels": [Interval(Integral, 1, None, closed="left"), None],
        "plaque_volume": [Interval(Real, 0, None, closed="neither")],
        **dict.fromkeys(["density", "contrast", "noise", "vessels"], _NON_NEGATIVE),
        **dict.fromkeys(
            ["touching", "saturated", "unevenness", "attenuation", "stripes"], _FRACTION
        ),
        "empty_space": ["boolean"],
        "lazy": ["boolean"],
        "random_state": ["random_state"],
    },
    prefer_skip_nested_validation=True,
)
def make_plaques(
    shape: Sequence[int] = (48, 192, 192),
    *,
    spacing: Sequence[float] | float | None = None,
    n_channels: int | None = None,
    plaque_volume: float = 6.5e-5,
    density: float = 400.0,
    contrast: float = 1.5,
    touching: float = 0.1,
    saturated: float = 0.02,
    noise: float = 1.0,
    unevenness: float = 0.25,
    attenuation: float = 0.5,
    stripes: float = 0.15,
    vessels: float = 60.0,
    empty_space: bool = True,
    background: ArrayLike | Image | None = None,
    lazy: bool = False,
    random_state: RandomStateLike = None,
) -> tuple[Image, Array, pd.DataFrame]:
    """Generate a synthetic light-sheet volume of a brain, with its plaques known.

    Plaques are ellipsoids with a soft edge and a brighter core. Their radii vary by 20% and their
    brightness by 30%, and by 30% again between channels. Their light adds to the tissue's in
    proportion, so it fades with depth as the tissue's does.

    Parameters
    ----------
    shape : (int, int, int), default=(48, 192, 192)
        The number of sections, and their height and width.
    spacing : float or sequence of float, optional
        The voxel size in micrometers: by default (8, 5, 5), or those of ``background``.
    n_channels : int, optional
        The length of a last axis of channels; by default there is none.
    plaque_volume : float, default=6.5e-5
        The expected volume of a plaque, in cubic millimeters. One volume's mean differs by chance.
    density : float, default=400
        Plaques per cubic millimeter of tissue. They may fill up to 15% of it.
    contrast : float, default=1.5
        What a typical plaque's center adds to the tissue's brightness, as a multiple of that.
    touching : float, default=0.1
        The fraction of plaques that are placed against another.
    saturated : float, default=0.02
        The fraction of plaques that are ten times brighter. The 12-bit camera clips most of those.
    noise : float, default=1
        A factor on shot and read noise. At 1, typical tissue gives 50 photons a voxel.
    unevenness : float, default=0.25
        The standard deviation of the logarithm of the tissue's brightness.
    attenuation : float, default=0.5
        The fraction of the light that is lost between the first section and the last.
    stripes : float, default=0.15
        The strength of the shadows along the light sheet, which runs along the last axis.
    vessels : float, default=60
        Bright vessels per cubic millimeter, each 0.6 mm long and 6 to 16 micrometers wide.
    empty_space : bool, default=True
        Whether the brain ends inside the volume, with a bright edge and darkness beyond.
    background : array-like or Image of shape (depth, height, width), optional
        A volume of your own to insert the plaques into, with shot noise like its own, wherever it
        is over a third of its median. It replaces ``shape``, ``n_channels`` and the five
        parameters above; an integer type's largest value clips.
    lazy : bool, default=False
        Return the volume and labels as Dask arrays that render a section whenever it is read, for
        `skexpert.io.write_image` to store a brain larger than memory. Only the noise differs.
    random_state : int, RandomState or None, default=None
        An integer makes the volume reproducible.

    Returns
    -------
    volume : Image
        Its dtype is uint16, or that of ``background``; its spacing is in micrometers.
    labels : int32 ndarray of shape (depth, height, width)
        Each plaque's number, out to the half maximum of its edge; 0 elsewhere.
    plaques : DataFrame
        A row per plaque: ``label``; the center ``z``, ``y``, ``x`` and the ``radius`` in
        micrometers; ``volume`` in cubic millimeters, with any part beyond the border; ``contrast``.

    Examples
    --------
    >>> from skexpert.datasets import make_plaques
    >>> volume, labels, plaques = make_plaques((16, 64, 64), random_state=0)
    >>> volume.spacing, int(labels.max()) == len(plaques)
    ((8.0, 5.0, 5.0), True)
    """
    if density * plaque_volume > _MAX_LOAD:
        raise ValueError(
            f"density={density} and plaque_volume={plaque_volume} would fill "
            f"{density * plaque_volume:.0%} of the tissue; the limit is {_MAX_LOAD:.0%}."
        )
    seed = check_random_state(random_state).randint(2**31 - 1)
    rng = np.random.default_rng(seed)
    scene: SyntheticBrain | _MeasuredBackground
    if background is None:
        if np.shape(shape) != (3,) or not all(
            isinstance(count, Integral) and count > 0 for count in shape
        ):
            raise ValueError(f"shape must be a positive depth, height and width, got {shape!r}.")
        steps = np.array(check_spacing(spacing, 3) or (8.0, 5.0, 5.0))
        nuisances = noise, unevenness, attenuation, stripes, vessels
        scene = SyntheticBrain(tuple(shape), steps, n_channels or 1, empty_space, *nuisances, rng)
    else:
        scene, n_channels = _MeasuredBackground(background, spacing), None

    plaques = _sample_plaques(scene.tissue, scene.spacing, plaque_volume, density, touching, rng)
    brightness = contrast * rng.lognormal(0, 0.3, len(plaques))
    brightness[rng.random(len(plaques)) < saturated] *= 10
    staining = rng.lognormal(0, 0.3 if n_channels else 0, (len(plaques), n_channels or 1))
    sections = defaultdict(list)
    for i, plaque in enumerate(plaques):
        for z in range(plaque.region[0].start, plaque.region[0].stop):
            sections[z].append(i)

    shape = (*scene.tissue.shape, n_channels or 1)

    def render_plaques(z: int) -> tuple[NDArray, NDArray]:
        """Return the labels of section ``z``, and its plaques' signal relative to the tissue."""
        section, plaque_signal = np.zeros(shape[1:3], np.int32), np.zeros(shape[1:], np.float32)
        nearest = np.ones(section.shape)
        for i in sections.get(z, ()):
            region, distance = plaques[i].region[1:], plaques[i].compute_distances(z, scene.spacing)
            plaque_signal[region] += _compute_radial_profile(distance)[..., np.newaxis] * (
                brightness[i] * staining[i]
            )
            section[region][distance < nearest[region]] = i + 1
            nearest[region] = np.minimum(nearest[region], distance)
        return section, plaque_signal

    def render_section(z: int) -> NDArray:
        return scene.render_section(z, render_plaques(z)[1], np.random.default_rng([seed, z]))

    if lazy:
        labels = _make_lazy_stack(lambda z: render_plaques(z)[0], shape[:3], np.dtype(np.int32))
        volume = _make_lazy_stack(render_section, shape, scene.dtype)
    else:
        labels, volume = np.empty(shape[:3], np.int32), np.empty(shape, scene.dtype)
        for z in range(len(labels)):
            labels[z], plaque_signal = render_plaques(z)
            volume[z] = scene.render_section(z, plaque_signal, rng)

    table = pd.DataFrame(np.reshape([p.center for p in plaques], (-1, 3)), columns=["z", "y", "x"])
    table.insert(0, "label", np.arange(1, len(plaques) + 1))
    radii = np.array([plaque.radius for plaque in plaques])
    table = table.assign(volume=compute_sphere_volume(radii), radius=radii, contrast=brightness)
    data, channel_axis = (volume, -1) if n_channels else (volume[..., 0], None)
    return Image(data, tuple(scene.spacing), MICROMETER, channel_axis), labels, table


def _make_lazy_stack(
    section: Callable[[int], NDArray], shape: Sequence[int], dtype: np.dtype
) -> Array:
    """Return the Dask array that has a chunk per section."""

    def compute_chunk(block_id: tuple[int, ...]) -> NDArray:
        return section(block_id[0]).astype(dtype, copy=False)[np.newaxis]

    chunks = ((1,) * shape[0], *((count,) for count in shape[1:]))
    meta = np.empty((0,) * len(shape), dtype)
    # An explicit name prevents Dask from hashing every plaque.
    return import_optional("dask.array", "lazy=True").map_blocks(
        compute_chunk,
        name=f"make_plaques-{uuid.uuid4().hex}",
        chunks=chunks,
        dtype=dtype,
        meta=meta,
    )


@dataclass
class _Plaque:
    center: NDArray
    radius: float
    #: From an offset in micrometers to the unit sphere.
    to_unit_sphere: NDArray
    region: Region

    def compute_distances(self, z: int, spacing: NDArray) -> NDArray:
        """Return the normalized distances from the center in section ``z``; 1 on the surface."""
        voxels = np.mgrid[(slice(z, z + 1), *self.region[1:])][:, 0]
        offsets = np.moveaxis(voxels, 0, -1) * spacing - self.center
        return np.linalg.norm(offsets @ self.to_unit_sphere, axis=-1)


def _compute_radial_profile(distance: NDArray) -> NDArray:
    """Return a plaque's relative brightness at ``distance``, which is 1 on its surface."""
    edge = 0.5 - 0.5 * np.tanh((distance - 1) / 0.3)
    return edge * (0.7 + 0.3 * np.exp(-3 * distance**2))


def _sample_plaques(
    tissue: PackedMask,
    spacing: NDArray,
    volume: float,
    density: float,
    touching: float,
    rng: np.random.Generator,
) -> list[_Plaque]:
    """Sample plaques with their centers in ``tissue``. They may touch, but barely overlap."""
    count = round(density * tissue.count * spacing.prod() * MM3_PER_UM3)
    median_radius = compute_sphere_radius(volume) * math.exp(-1.5 * _LOG_RADIUS_STD**2)
    radii = median_radius * np.exp(_LOG_RADIUS_STD * rng.normal(size=count).clip(-3, 3))
    plaques: list[_Plaque] = []
    # The cells of this grid are so large that only adjacent ones' plaques can meet.
    cells: dict[tuple, list[_Plaque]] = defaultdict(list)

    def is_free(center: NDArray, radius: float) -> bool:
        if np.rint(center / spacing).astype(int) not in tissue:
            return False
        adjacent_cells = product(*((c - 1, c, c + 1) for c in center // (4 * median_radius)))
        others = (other for cell in adjacent_cells for other in cells.get(cell, ()))
        return all(math.dist(center, o.center) >= 0.9 * (radius + o.radius) for o in others)

    for radius in radii:
        touches = plaques and rng.random() < touching
        for attempt in range(1000):
            center = (rng.random(3) * tissue.shape - 0.5) * spacing
            if touches and attempt < 100:
                other, direction = plaques[rng.integers(len(plaques))], rng.normal(size=3)
                gap = rng.uniform(0.9, 1.05) * (radius + other.radius)
                center = other.center + gap * direction / np.linalg.norm(direction)
            if is_free(center, radius):
                log_stretch = rng.normal(0, 0.12, 3)
                axes = radius * np.exp(log_stretch - log_stretch.mean())
                to_unit_sphere = Rotation.from_quat(rng.normal(size=4)).as_matrix() / axes
                region = compute_bounding_region(center, 2 * axes.max(), spacing, tissue.shape)
                plaques.append(_Plaque(center, radius, to_unit_sphere, region))
                cells[tuple(center // (4 * median_radius))].append(plaques[-1])
                break
    return plaques


class _MeasuredBackground:
    """A user's volume, with the interface of `SyntheticBrain`."""

    def __init__(
        self, background: ArrayLike | Image, spacing: Sequence[float] | float | None
    ) -> None:
        image = check_images([background], spacing=spacing)[0]
        if image.ndim != 3 or image.channel_axis:
            raise ValueError(f"background must be a volume without channels, got {image!r}.")
        self.data, self.dtype = np.asarray(image), image.dtype
        self.spacing = np.array(get_spacing_um(image, "background"))
        level = np.median(self.data) / 3
        self.tissue = PackedMask(
            image.shape, (self._compute_local_mean(z, 20) > level for z in range(len(image)))
        )

    def _compute_local_mean(self, z: int, width: float) -> NDArray:
        size = np.ceil(width / self.spacing[1:]).astype(int)
        return ndimage.uniform_filter(self.data[z].astype(np.float32), size)

    def render_section(self, z: int, plaque_signal: NDArray, rng: np.random.Generator) -> NDArray:
        """Return a section with ``plaque_signal`` times its local mean added."""
        section, level = self.data[z].astype(float), self._compute_local_mean(z, 150).clip(0)
        steps = np.abs(np.diff(section, axis=-1, prepend=0))
        gain = (np.median(steps) / 0.954) ** 2 / (np.median(level) or np.inf)
        added = level * plaque_signal[..., 0]
        section += rng.normal(added, np.sqrt(gain * added))
        if self.dtype.kind in "iu":
            section = np.rint(section).clip(np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
        return section[..., np.newaxis]
