"""Synthetic brain tissue as a light-sheet microscope shows it. Lengths are in micrometers."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from .._core.lazy.regions import Region
from ..plaques import MM3_PER_UM3

# Intensities, in gray levels.
_TISSUE_INTENSITY = 400.0
_CAMERA_OFFSET = 30.0
_FULL_SCALE = 4095
_READ_NOISE = 4.0
#: Gray levels per photon.
_GAIN = 8.0
_VESSEL_LENGTH_UM = 600.0
_VESSEL_STEP_UM = 4.0
_VESSEL_EDGE_WIDTH = 3.0


def compute_bounding_region(
    center: NDArray, extent: float, spacing: NDArray, shape: Sequence[int]
) -> Region:
    """Return the voxels within ``extent`` of ``center`` along each axis."""
    return tuple(
        slice(
            min(max(int((c - extent) // s) + 1, 0), n), min(max(int((c + extent) // s) + 1, 0), n)
        )
        for c, s, n in zip(center.tolist(), spacing.tolist(), shape, strict=True)
    )


class PackedMask:
    """A boolean volume that takes a bit per voxel."""

    def __init__(self, shape: Sequence[int], sections: Iterable[NDArray]) -> None:
        self.shape = tuple(shape)
        self.count = 0
        self._bits: list[NDArray] = []
        for section in sections:
            self.count += int(np.count_nonzero(section))
            self._bits.append(np.packbits(section, axis=-1, bitorder="little"))

    def __contains__(self, voxel: NDArray) -> bool:
        z, y, x = voxel.tolist()
        inside = (voxel >= 0).all() and (voxel < self.shape).all()
        return bool(inside and self._bits[z][y, x // 8] >> x % 8 & 1)


class _RandomField:
    """A smooth random field of unit variance, with one correlation length per axis."""

    def __init__(
        self,
        axes: Sequence[NDArray],
        lengths: float | Sequence[float],
        rng: np.random.Generator,
        n_waves: int = 48,
    ) -> None:
        self.z, self.y, self.x = (
            np.exp(1j * np.outer(axis, rng.normal(0, 1 / length, n_waves))).astype(np.complex64)
            for axis, length in zip(axes, np.broadcast_to(lengths, 3), strict=True)
        )
        self.z *= np.sqrt(2 / n_waves) * np.exp(2j * np.pi * rng.random(n_waves))

    def __getitem__(self, z: int) -> NDArray:
        return ((self.y * self.z[z]) @ self.x.T).real


class SyntheticBrain:
    """The tissue, vessels and illumination of a synthetic volume, rendered by section."""

    dtype = np.dtype(np.uint16)

    def __init__(
        self,
        shape: tuple[int, ...],
        spacing: NDArray,
        n_channels: int,
        empty_space: bool,
        noise: float,
        unevenness: float,
        attenuation: float,
        stripes: float,
        vessels: float,
        rng: np.random.Generator,
    ) -> None:
        self.spacing = spacing
        self.empty_space = empty_space
        self.noise = noise
        self.unevenness = unevenness
        self.stripes = stripes
        self.axes = [np.arange(n) * step for n, step in zip(shape, spacing, strict=True)]
        self.extent = spacing * shape
        self.shading_field = _RandomField(self.axes, 250, rng)
        self.texture = _RandomField(self.axes, 20, rng, 128)
        self.folds = _RandomField(self.axes, 200, rng)
        self.shadows = _RandomField(self.axes, (15, 8, 800), rng)
        gains = np.append(1, rng.uniform(0.5, 1.2, n_channels - 1))
        intensities = np.outer(
            (1 - attenuation) ** np.linspace(0, 1, shape[0]), _TISSUE_INTENSITY * gains
        )
        self.illumination = intensities.astype(np.float32)
        self.tissue = PackedMask(shape, (self._compute_depth(z) > 0 for z in range(shape[0])))
        self.vessel_spheres = self._sample_vessels(vessels, rng)

    def _compute_depth(self, z: int) -> NDArray:
        """Return the approximate depth below the brain's surface of each voxel of section ``z``."""
        if not self.empty_space:
            return np.full([len(axis) for axis in self.axes[1:]], 1e4, np.float32)
        semi_axes = self.extent * (0.5, 0.48, 0.48)
        semi_axes[0] = max(self.extent[0], semi_axes[1:].min())
        dz, dy, dx = ((a - a.mean()) / h for a, h in zip(self.axes, semi_axes, strict=True))
        distance = np.sqrt(dz[z] ** 2 + dy[:, np.newaxis] ** 2 + dx**2, dtype=np.float32)
        return (1 - distance + 0.03 * self.folds[z]) * float(semi_axes.min())

    def _sample_vessels(self, density: float, rng: np.random.Generator) -> NDArray:
        """Return the spheres that form the vessels, as rows of z, y, x, radius and contrast."""
        spheres = [np.empty((0, 5))]
        n_steps = int(_VESSEL_LENGTH_UM / _VESSEL_STEP_UM)
        for _ in range(rng.poisson(density * self.extent.prod() * MM3_PER_UM3)):
            heading = rng.normal(size=3)
            direction_changes = rng.normal(0, 0.04, (n_steps, 3)).cumsum(axis=0)
            headings = heading / np.linalg.norm(heading) + direction_changes
            headings /= np.linalg.norm(headings, axis=1, keepdims=True)
            path = _VESSEL_STEP_UM * headings.cumsum(axis=0)
            path += rng.random(3) * self.extent - path[n_steps // 2]
            radius_and_contrast = rng.uniform(3, 8), rng.uniform(0.5, 2)
            spheres.append(np.hstack([path, np.tile(radius_and_contrast, (n_steps, 1))]))
        return np.concatenate(spheres)

    def _render_vessels(self, z: int) -> NDArray:
        """Return the contrast of the vessels in section ``z``."""
        section = np.zeros(self.tissue.shape[1:], np.float32)
        is_near = (
            np.abs(self.vessel_spheres[:, 0] - self.axes[0][z])
            < self.vessel_spheres[:, 3] + 2 * _VESSEL_EDGE_WIDTH
        )
        depth, *center, radius, contrast = self.vessel_spheres[is_near].T[
            ..., np.newaxis, np.newaxis
        ]
        extent = radius + 2 * _VESSEL_EDGE_WIDTH
        inside = True
        squared_distances = (depth - self.axes[0][z]) ** 2
        pixels = []
        for axis, (coordinate, step) in enumerate(zip(center, self.spacing[1:], strict=True)):
            window = np.expand_dims(np.arange(2 * extent.max(initial=0) // step + 1), 1 - axis)
            index = (coordinate - extent) // step + 1 + window
            inside = (
                inside
                & (index >= 0)
                & (index < section.shape[axis])
                & (index * step <= coordinate + extent)
            )
            squared_distances = squared_distances + (index * step - coordinate) ** 2
            pixels.append(index.astype(np.intp))
        spheres = (
            contrast / 2 * (1 - np.tanh((np.sqrt(squared_distances) - radius) / _VESSEL_EDGE_WIDTH))
        )
        rows, columns = np.broadcast_arrays(*pixels)
        np.maximum.at(section, (rows[inside], columns[inside]), spheres[inside].astype(np.float32))
        return section

    def render_section(self, z: int, plaque_signal: NDArray, rng: np.random.Generator) -> NDArray:
        """Return the gray levels of section ``z``, given the relative ``plaque_signal``."""
        depth = self._compute_depth(z)
        edge = 1.2 * np.exp(-0.5 * ((depth - 6) / 7) ** 2)
        inside = 0.5 + 0.5 * np.tanh(depth / 5)
        tissue = inside * (np.exp(0.04 * self.texture[z]) + edge + self._render_vessels(z))
        shading = np.exp(
            self.unevenness * self.shading_field[z] - self.stripes * self.shadows[z].clip(0)
        )
        signal = (
            (plaque_signal + tissue[..., np.newaxis])
            * shading[..., np.newaxis]
            * self.illumination[z]
        )
        if self.noise:
            gain = _GAIN * self.noise**2
            signal = gain * rng.poisson(signal / gain)
            signal += rng.normal(0, _READ_NOISE * self.noise, signal.shape)
        signal += _CAMERA_OFFSET
        return np.rint(signal, out=signal).clip(0, _FULL_SCALE, out=signal)
