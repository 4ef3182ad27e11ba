"""The steerable basis: derivatives of a pyramid of binomial blurs.

Level ``s`` of the pyramid is level ``s - 1`` blurred with taps ``2 ** (s - 1)`` apart. Nothing is
subsampled, so coefficients are exactly equivariant to shifts, flips and 90-degree rotations.
"""

import itertools
import math
from functools import cached_property, reduce

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from .._core.lazy.operations import read_with_halo
from .._core.lazy.regions import Region, get_region_shape
from .._core.typing import Array
from ..transformations import PatchGrid, Warp
from . import _pyramid

#: Five-tap filters. Rows 0 to 3 estimate the derivative of that order; the others are named below.
STENCILS = np.array(
    [
        [1 / 16, 4 / 16, 6 / 16, 4 / 16, 1 / 16],
        [-1 / 8, -2 / 8, 0, 2 / 8, 1 / 8],
        [1 / 4, 0, -2 / 4, 0, 1 / 4],
        [-1 / 2, 1, 0, -1, 1 / 2],
        [0, 0, 1, 0, 0],
        [0, 1 / 2, 0, 1 / 2, 0],
        [0, -1 / 2, 0, 1 / 2, 0],
    ],
    dtype=np.float32,
)
_IDENTITY_STENCIL = 4
_NEIGHBOR_MEAN_STENCIL = 5
_NEIGHBOR_DIFFERENCE_STENCIL = 6
_ODD_STENCILS = (1, 3, _NEIGHBOR_DIFFERENCE_STENCIL)
_MAX_LEVELS = 10
MIN_PATCH_LENGTH = 5  # pixels


def compute_section_offset(level: int, aspect: float) -> int:
    """Return the distance in sections to the two that ``level`` reads; 0 if it reads none."""
    return round(2**level / aspect)


def compute_dct_roughness(grid: PatchGrid) -> NDArray:
    """Return each DCT basis function's squared gradient norm, plus a small ridge term."""
    axis_terms = [
        (2 * np.sin(np.pi * np.arange(n) / (2 * n)) / aspect) ** 2
        for n, aspect in zip(grid.shape, grid.aspect, strict=True)
    ]
    return reduce(np.add.outer, axis_terms).ravel() + 1 / max(grid.shape) ** 2


class SteerableBasis:
    """The derivative filters that fit in a patch, for one channel.

    They are the center pixel and, per level, every derivative up to order 3 (order 2 in isotropic
    volumes). In anisotropic volumes the coarser levels also have the mean and the difference of
    two adjacent sections, with their gradients.

    Attributes
    ----------
    dilations : ndarray of shape (n_levels, ndim)
        The distance between taps, in pixels.
    levels : ndarray of shape (size,)
        Each filter's pyramid level.
    stencils : ndarray of shape (size, ndim)
        Each filter's row of `STENCILS` along each axis.
    constant_mask : ndarray of shape (size,)
        True for the filters that respond to a constant image.
    """

    def __init__(self, grid: PatchGrid) -> None:
        length = min(grid.shape[axis] for axis in grid.warp_axes)
        if length < MIN_PATCH_LENGTH:
            raise ValueError(
                f"basis='steerable' needs patches at least {MIN_PATCH_LENGTH} pixels wide, got "
                f"{grid.shape}. Use basis='pixel'."
            )
        self.grid = grid
        n_levels = min(((length - 1) // 4 + 1).bit_length() - 1, _MAX_LEVELS)
        self.dilations = np.zeros((n_levels, grid.ndim), np.intp)
        self.dilations[:, grid.warp_axes] = 2 ** np.arange(n_levels)[:, np.newaxis]
        filter_rows = [(0, *[_IDENTITY_STENCIL] * grid.ndim)]
        for level in range(n_levels):
            filter_rows += self._list_filters(
                level, 2 if len(grid.warp_axes) == 3 else 3, _IDENTITY_STENCIL
            )
            if (axis := grid.section_axis) is not None:
                section_offset = min(
                    compute_section_offset(level, grid.aspect[axis]), (grid.shape[axis] - 1) // 2
                )
                self.dilations[level, axis] = section_offset
                for section_stencil in (
                    (_NEIGHBOR_MEAN_STENCIL, _NEIGHBOR_DIFFERENCE_STENCIL) if section_offset else ()
                ):
                    filter_rows += self._list_filters(level, 1, section_stencil)
        table = np.array(sorted(filter_rows))
        self.levels = table[:, 0]
        self.stencils = table[:, 1:]
        self.size = len(table)
        self.is_odd = np.isin(self.stencils, _ODD_STENCILS)
        self.reads_adjacent_sections = self.stencils.max(axis=1) > _IDENTITY_STENCIL
        self.orders = self.stencils[:, grid.warp_axes] % _IDENTITY_STENCIL
        self.constant_mask = ~self.is_odd.any(axis=1) & (self.orders.sum(axis=1) == 0)
        # With these factors, rotations act on the derivatives as orthogonal matrices.
        self.gains = np.sqrt(
            [
                math.factorial(order.sum()) / math.prod(map(math.factorial, order))
                for order in self.orders
            ]
        )

    def _list_filters(
        self, level: int, max_order: int, section_stencil: int
    ) -> list[tuple[int, ...]]:
        """Return ``(level, *stencils)`` for each derivative up to ``max_order``."""
        choices = [
            range(max_order + 1) if axis in self.grid.warp_axes else [section_stencil]
            for axis in range(self.grid.ndim)
        ]
        return [
            (level, *stencils)
            for stencils in itertools.product(*choices)
            if sum(stencils[axis] for axis in self.grid.warp_axes) <= max_order
        ]

    @cached_property
    def profiles(self) -> list[NDArray]:
        """Per axis, the (size, length) 1-D filters whose products are the basis."""
        return [
            np.array([self._compute_profile(axis, i) for i in range(self.size)])
            for axis in range(self.grid.ndim)
        ]

    def _compute_profile(self, axis: int, index: int) -> NDArray:
        """Return filter ``index`` along ``axis``: its stencil convolved with the finer blurs."""
        level = self.levels[index]
        length = self.grid.shape[axis]
        stages = [(self.stencils[index, axis], self.dilations[level, axis])]
        if axis in self.grid.warp_axes:
            stages += [(0, dilation) for dilation in self.dilations[:level, axis]]
        # The center of a patch of even length lies between two pixels.
        taps = np.ones(1) if length % 2 else np.full(2, 0.5)
        for stencil, dilation in stages:
            dilated = np.zeros(4 * dilation + 1)
            np.add.at(dilated, np.arange(5) * dilation, STENCILS[stencil])
            taps = np.convolve(taps, dilated)
        taps = np.pad(taps, length)
        return taps[(len(taps) - length) // 2 :][:length]

    @cached_property
    def filter_matrix(self) -> NDArray:
        """The filters as a (size, n_pixels) matrix."""
        outer = reduce(
            lambda a, b: (a[:, :, np.newaxis] * b[:, np.newaxis]).reshape(self.size, -1),
            self.profiles,
        )
        return outer * self.gains[:, np.newaxis]

    def compute_roughness_matrix(self) -> NDArray:
        """Return the quadratic form of a kernel's squared gradient, plus a small ridge term."""
        grams = [profile @ profile.T for profile in self.profiles]
        total = np.prod(grams, axis=0) / max(self.grid.shape) ** 2
        for axis, profile in enumerate(self.profiles):
            differences = np.diff(profile, axis=1) / self.grid.aspect[axis]
            total += np.prod(
                [*grams[:axis], differences @ differences.T, *grams[axis + 1 :]], axis=0
            )
        return total * np.outer(self.gains, self.gains)

    def compute_warp_matrix(self, warp: Warp) -> NDArray:
        """Return the matrix from a patch's coefficients to those of the warped patch."""
        if warp.matrix is not None and _is_orthogonal(warp.matrix):
            return self._compute_steering_matrix(warp.matrix)
        matrix = (
            self._compute_weighted_spectra(
                self.filter_matrix @ warp.build_operator(self.grid.shape)
            )
            @ self._projector
        )
        # Correct the least-squares solution to preserve constant images, as the warp does.
        coarsest = np.flatnonzero(self.constant_mask & (self.levels == self.levels[-1]))[0]
        matrix[:, coarsest] += self.constant_mask - matrix @ self.constant_mask
        return matrix

    def _compute_weighted_spectra(self, filters: NDArray) -> NDArray:
        """Return the filters' DCTs, weighted by the 1 / frequency amplitudes of natural images."""
        axes = range(1, 1 + self.grid.ndim)
        spectra = fft.dctn(filters.reshape(-1, *self.grid.shape), axes=axes, norm="ortho")
        return spectra.reshape(filters.shape) / np.sqrt(compute_dct_roughness(self.grid))

    @cached_property
    def _projector(self) -> NDArray:
        return np.linalg.pinv(self._compute_weighted_spectra(self.filter_matrix), rcond=1e-8)

    def _compute_steering_matrix(self, rotation: NDArray) -> NDArray:
        """Return the exact matrix of an orthogonal warp, by the chain rule for each derivative."""
        warp_axes = self.grid.warp_axes
        section_axis = self.grid.section_axis
        index = {(level, *row): i for i, (level, row) in enumerate(self._list_filter_keys())}
        matrix = np.zeros((self.size, self.size))
        for i, (level, row) in enumerate(self._list_filter_keys()):
            axes = np.repeat(warp_axes, self.orders[i])
            sign = (
                rotation[section_axis, section_axis]
                if section_axis is not None and self.is_odd[i, section_axis]
                else 1
            )
            for sources in itertools.product(warp_axes, repeat=len(axes)):
                key = [
                    sources.count(axis) if axis in warp_axes and sources else stencil
                    for axis, stencil in enumerate(row)
                ]
                j = index[(level, *key)]
                weight = math.prod(
                    rotation[source, axis] for source, axis in zip(sources, axes, strict=True)
                )
                matrix[i, j] += sign * weight * self.gains[i] / self.gains[j]
        return matrix

    def _list_filter_keys(self) -> list[tuple[int, list[int]]]:
        return list(zip(self.levels.tolist(), self.stencils.tolist(), strict=True))

    @property
    def halo(self) -> tuple[int, ...]:
        """The pyramid's receptive-field radius along each axis, in pixels."""
        # Across sections the outer taps are zero, but along a row all five are read.
        section_radius = 2 if self.grid.section_axis == self.grid.ndim - 1 else 1
        return tuple(
            int(
                2 * dilations.sum()
                if axis in self.grid.warp_axes
                else section_radius * dilations.max()
            )
            for axis, dilations in enumerate(self.dilations.T)
        )

    def build_pyramid(
        self, array: Array, region: Region, coef_positions: NDArray, n_threads: int
    ) -> _pyramid.Pyramid:
        """Return the pyramid of a region of a (*spatial, n_channels) array, padded symmetrically.

        Filter ``i`` of channel ``c`` is written at ``coef_positions[i * n_channels + c]``.
        """
        n_channels = array.shape[-1]
        n_missing_axes = 3 - self.grid.ndim
        shape = (1,) * n_missing_axes + get_region_shape(region)
        block, margins = read_with_halo(array, region, self.halo)
        block = block.astype(np.float32, copy=False)[(np.newaxis,) * n_missing_axes]
        z_indices, y_indices, x_indices = (
            np.pad(np.arange(n, dtype=np.intp), margin, "symmetric")
            for n, margin in zip(block.shape, [(0, 0)] * n_missing_axes + margins, strict=False)
        )
        levels = [_pyramid.gather_channels_first(block, z_indices, y_indices, x_indices, n_threads)]
        dilations = np.pad(self.dilations, [(0, 0), (n_missing_axes, 0)])
        is_blurred = np.isin(np.arange(3) - n_missing_axes, self.grid.warp_axes)
        blur_stencils = STENCILS[np.where(is_blurred, 0, _IDENTITY_STENCIL)]
        for level_dilations in dilations[:-1]:
            levels.append(
                _pyramid.blur_volume(
                    levels[-1], blur_stencils, level_dilations * is_blurred, n_threads
                )
            )
        channel, index = np.divmod(np.arange(n_channels * self.size), self.size)
        stencils = np.pad(
            self.stencils, [(0, 0), (n_missing_axes, 0)], constant_values=_IDENTITY_STENCIL
        )
        filters = np.column_stack(
            [
                self.levels[index],
                channel,
                stencils[index],
                np.take(coef_positions, index * n_channels + channel),
            ]
        )
        return _pyramid.Pyramid(
            levels,
            shape,
            dilations,
            np.ascontiguousarray(filters, dtype=np.intp),
            self.gains[index].astype(np.float32),
            STENCILS,
            n_threads,
        )


def _is_orthogonal(matrix: NDArray) -> bool:
    return np.allclose(matrix @ matrix.T, np.eye(len(matrix)))
