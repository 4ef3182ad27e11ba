"""A synthetic stack of serial electron-microscopy sections."""

import math
from collections.abc import Sequence
from numbers import Integral, Real

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import KDTree
from sklearn.utils import check_scalar

from .._core.seeds import make_generator
from .._core.typing import RandomStateLike


def make_sections(
    n_sections: int = 12,
    shape: Sequence[int] = (192, 192),
    *,
    cell_size: float = 32.0,
    drift: float = 3.0,
    noise: float = 1.0,
    return_cells: bool = False,
    random_state: RandomStateLike = None,
) -> tuple[NDArray, ...]:
    """Generate a synthetic serial-section stack of neural tissue, with its membranes labeled.

    Cells move, grow and shrink from one thick section to the next. A membrane that crosses a
    section obliquely is wide and faint. Mitochondria, vesicles and dark cytoplasm are as dark as
    membranes, and brightness and contrast change within and between sections, so no threshold
    finds the membranes.

    Parameters
    ----------
    n_sections : int, default=12
        The number of sections.
    shape : (int, int), default=(192, 192)
        Their height and width.
    cell_size : float, default=32.0
        The typical diameter of a cell, in pixels; at least 8. Membranes are about 4 pixels wide.
    drift : float, default=3.0
        How far a cell typically moves between sections, in pixels. More blurs more membranes.
    noise : float, default=1.0
        A factor on the pixel noise.
    return_cells : bool, default=False
        Whether to return the cells' identities too.
    random_state : int, RandomState or None, default=None
        An integer makes the stack reproducible.

    Returns
    -------
    volume : uint8 ndarray of shape (n_sections, *shape)
        The sections.
    labels : uint8 ndarray of shape (n_sections, *shape)
        1 on membranes, 0 inside cells.
    cells : int32 ndarray of shape (n_sections, *shape)
        Only with ``return_cells``. 0 on membranes; a cell has one number in all sections.

    Examples
    --------
    >>> from skexpert.datasets import make_sections
    >>> volume, labels = make_sections(4, (64, 80), random_state=0)
    >>> volume.shape
    (4, 64, 80)
    """
    check_scalar(n_sections, "n_sections", Integral, min_val=1)
    if np.shape(shape) != (2,) or not all(
        isinstance(count, Integral) and count > 0 for count in shape
    ):
        raise ValueError(f"shape must be a positive height and width, got {shape!r}.")
    limits = {"cell_size": (cell_size, 8), "drift": (drift, 0), "noise": (noise, 0)}
    for name, (value, minimum) in limits.items():
        if not (isinstance(value, Real) and minimum <= float(value) < math.inf):
            raise ValueError(f"{name} must be a number of at least {minimum}, got {value!r}.")
    rng = make_generator(random_state)

    tissue = _Tissue(shape, cell_size, drift, rng)
    volume = np.empty((n_sections, *shape), np.uint8)
    cells = np.empty(volume.shape, np.int32)
    for z in range(n_sections):
        brightness, cells[z] = tissue.render_section(z)
        volume[z] = _simulate_exposure(brightness, noise, rng)
    labels = (cells == 0).astype(np.uint8)
    return (volume, labels, cells) if return_cells else (volume, labels)


class _RandomField:
    """A smooth random field of unit variance that changes with depth."""

    def __init__(
        self, shape: Sequence[int], length: float, rate: float, rng: np.random.Generator
    ) -> None:
        count = 24
        self.rows, self.columns = (
            np.exp(1j * np.outer(np.arange(size), rng.normal(0, 1 / length, count)))
            for size in shape
        )
        self.phases = rng.uniform(0, 2 * np.pi, count)
        self.rates = rng.normal(0, rate, count)

    def compute_section(self, z: float) -> NDArray:
        weights = np.exp(1j * (self.phases + z * self.rates)) * math.sqrt(2 / len(self.phases))
        return np.einsum("ik,jk->ij", self.rows * weights, self.columns).real


class _Tissue:
    """Cells as a power diagram of oscillating seeds, under a smooth warp."""

    def __init__(
        self, shape: Sequence[int], size: float, drift: float, rng: np.random.Generator
    ) -> None:
        self.shape = tuple(shape)
        self.size = size
        self.rng = rng
        self.relative_drift = drift / size
        step = 0.85 * size
        grid = np.meshgrid(*(np.arange(-size, length + size + step, step) for length in shape))
        rest_positions = np.stack(grid, axis=-1).reshape(-1, 2)
        count = len(rest_positions)
        # A seed's third coordinate is its distance from the plane, which shrinks its cell.
        plane_distances = size * rng.uniform(0.1, 0.9, count)
        self.rest_positions = np.column_stack(
            [rest_positions + rng.normal(0, 0.3 * size, (count, 2)), plane_distances]
        )
        self.amplitudes = size * np.array([0.4, 0.4, 0.15])
        self.phases = rng.uniform(0, 2 * np.pi, (count, 3))
        self.rates = self.relative_drift * rng.uniform(1, 3.5, (count, 3))
        self.cytoplasm = np.where(rng.random(count) < 0.15, 0.52, 0.74) + rng.normal(0, 0.04, count)
        self.vesicles = np.where(rng.random(count) < 0.3, 0.014, 0.001)
        self.mitochondria = rng.uniform(0, 2 * np.pi, (2, count))  # phase in depth, and direction
        self.warps = [
            _RandomField(shape, 0.45 * size, 3 * self.relative_drift, rng) for _ in range(2)
        ]
        self.thickness = _RandomField(shape, 0.4 * size, 0.5, rng)
        self.stain = _RandomField(shape, 0.3 * size, 1.5, rng)

    def render_section(self, z: int) -> tuple[NDArray, NDArray]:
        """Return the brightness of section ``z``, from 0 to 1, and its cell ids."""
        seeds = self.rest_positions + self.amplitudes * np.sin(self.phases + z * self.rates)
        velocities = self.amplitudes * self.rates * np.cos(self.phases + z * self.rates)
        points = np.zeros((*self.shape, 3))
        for axis, coordinate in enumerate(np.indices(self.shape)):
            points[..., axis] = coordinate + 0.1 * self.size * self.warps[axis].compute_section(z)
        distances, nearest = KDTree(seeds).query(points, k=3)
        cell = nearest[..., 0]

        # The distances to the boundaries with the next two cells; a soft minimum smooths corners.
        seed_distances = np.linalg.norm(
            seeds[nearest[..., 1:], :2] - seeds[cell, np.newaxis, :2], axis=-1
        )
        boundary_distances = (distances[..., 1:] ** 2 - distances[..., :1] ** 2) / (
            2 * seed_distances + 1e-9
        )
        depth = np.maximum(
            -2 * np.logaddexp(-boundary_distances[..., 0] / 2, -boundary_distances[..., 1] / 2), 0
        )
        half_width = (1.7 + 0.25 * self.thickness.compute_section(z)).clip(1.2)

        # A membrane that moves within the section's thickness is blurred by that distance.
        pair = nearest[..., :2]
        approach = ((points[..., np.newaxis, :] - seeds[pair]) * velocities[pair]).sum(axis=-1)
        speed = np.minimum(
            np.abs(approach[..., 0] - approach[..., 1]) / (seed_distances[..., 0] + 1e-9), 12
        )
        blurred_width = np.hypot(half_width, 0.8 * ndimage.gaussian_filter(speed, 1.5))
        stain = (
            (0.95 + 0.2 * self.stain.compute_section(z)).clip(0.2, 1.1) * half_width / blurred_width
        )
        membrane = stain * np.exp(-0.7 * (depth / blurred_width) ** 2)

        inside = self._render_interior(z, cell, points[..., :2] - seeds[cell, :2], depth)
        return inside + (0.16 - inside) * membrane, np.where(depth < half_width, 0, cell + 1)

    def _render_interior(self, z: int, cell: NDArray, offset: NDArray, depth: NDArray) -> NDArray:
        """Return the brightness of the cytoplasm with its organelles."""
        texture = ndimage.gaussian_filter(self.rng.normal(size=self.shape), 1.3)
        brightness = ndimage.gaussian_filter(self.cytoplasm[cell], 1) + 0.22 * texture

        centers = (self.rng.random(self.shape) < self.vesicles[cell]) & (depth > 4.5)
        ring = np.exp(-((np.hypot(*np.mgrid[-4:5, -4:5]) - 2.2) ** 2))
        brightness *= 1 - 0.5 * np.minimum(ndimage.convolve(centers.astype(float), ring), 1)

        phase, angle = self.mitochondria
        radius = (0.27 * self.size * np.sqrt((2 * np.sin(phase + 0.25 * z) - 1).clip(0)))[cell]
        cos, sin = np.cos(angle)[cell], np.sin(angle)[cell]
        along = offset[..., 0] * cos + offset[..., 1] * sin
        across = offset[..., 1] * cos - offset[..., 0] * sin
        mitochondrion_depth = np.minimum(
            radius - 1 - np.hypot(along / 1.3, across * 1.15), depth - 4.5
        )
        cristae = 0.4 + 0.07 * np.sin(1.4 * along) + 0.2 * texture
        brightness += (cristae - brightness) * (mitochondrion_depth + 0.5).clip(0, 1)
        outer_membrane = (0.22 - brightness) * 0.8 * np.exp(-((mitochondrion_depth - 0.5) ** 2))
        return brightness + outer_membrane * (radius > 0)


def _simulate_exposure(brightness: NDArray, noise: float, rng: np.random.Generator) -> NDArray:
    """Add one exposure's blur, shading, gain and noise, and scale to 0-255."""
    shading = 0.04 * _RandomField(brightness.shape, 60, 0, rng).compute_section(0)
    image = rng.uniform(0.75, 1.1) * (ndimage.gaussian_filter(brightness, 0.6) - 0.55) + shading
    image += rng.uniform(0.44, 0.62) + rng.normal(0, noise * rng.uniform(0.04, 0.07), image.shape)
    return np.rint(255 * image.clip(0, 1))
