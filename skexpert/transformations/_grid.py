"""The pixel grid of a patch, and maps of its coordinates."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

#: Spacings whose ratio is at most this are treated as equal.
ISOTROPY_TOLERANCE = 1.3


@dataclass(frozen=True)
class PatchGrid:
    """A patch's spatial shape and the relative size of its pixels.

    Attributes
    ----------
    shape : tuple of int
        The number of pixels along each spatial axis.
    aspect : tuple of float
        Each axis's spacing divided by the smallest spacing in the section plane.
    section_axis : int or None
        In an anisotropic volume, the axis perpendicular to the sections.

    Notes
    -----
    Saved models store these field names, as the keys of ``grid_``.
    """

    shape: tuple[int, ...]
    aspect: tuple[float, ...]
    section_axis: int | None

    @classmethod
    def from_spacing(cls, shape: Sequence[int], spacing: Sequence[float] | None = None) -> Self:
        """Return the grid of a patch. Without ``spacing``, only a cubic volume is isotropic."""
        spacings = np.ones(len(shape)) if spacing is None else np.array(spacing, dtype=float)
        section_axis = None
        if len(shape) == 3 and spacings.max() > ISOTROPY_TOLERANCE * spacings.min():
            log_ratios = np.log(spacings / np.median(spacings))
            section_axis = int(np.abs(log_ratios).round(9).argmax())
        elif len(shape) == 3 and spacing is None and len(set(shape)) > 1:
            section_axis = 0
        in_plane_spacings = spacings if section_axis is None else np.delete(spacings, section_axis)
        aspect = spacings / in_plane_spacings.min()
        aspect[(aspect > 1) & (aspect <= ISOTROPY_TOLERANCE)] = 1
        return cls(tuple(map(int, shape)), tuple(aspect.tolist()), section_axis)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def warp_axes(self) -> list[int]:
        """The axes on which geometric transformations act: all but the section axis."""
        return [axis for axis in range(self.ndim) if axis != self.section_axis]


@dataclass(frozen=True)
class Warp:
    """A geometric transformation, as a map from output to input coordinates.

    Attributes
    ----------
    source : callable
        Maps points of shape (ndim, n), in pixels from the patch's center.
    matrix : ndarray or None
        The map's matrix, if it is linear.
    """

    map_coordinates: Callable[[NDArray], NDArray]
    matrix: NDArray | None = None

    @classmethod
    def from_matrix(cls, matrix: NDArray) -> Warp:
        """Return the warp whose output at ``point`` is the input at ``matrix @ point``."""
        return cls(matrix.__matmul__, matrix)

    def compose(self, other: Warp) -> Warp:
        """Return the warp that applies this one to an image, and ``other`` to the result."""
        if self.matrix is not None and other.matrix is not None:
            return Warp.from_matrix(self.matrix @ other.matrix)
        return Warp(lambda points: self.map_coordinates(other.map_coordinates(points)))

    def build_operator(self, shape: Sequence[int]) -> sparse.csr_array:
        """Return the sparse matrix that warps a flattened patch of spatial shape ``shape``.

        It interpolates linearly, and replicates the edge pixels.
        """
        pixel_count = math.prod(shape)
        max_index = np.array(shape)[:, np.newaxis] - 1
        points = np.indices(shape).reshape(len(shape), -1) - max_index / 2
        # Rounding makes 90-degree rotations exact permutations.
        points = (self.map_coordinates(points) + max_index / 2).round(9).clip(0, max_index)
        floor_index = points.astype(np.intp)
        fraction = points - floor_index
        weights, columns = [], []
        for corner in itertools.product((0, 1), repeat=len(shape)):
            corner_offset = np.array(corner)[:, np.newaxis]
            weights.append(np.where(corner_offset, fraction, 1 - fraction).prod(axis=0))
            columns.append(
                np.ravel_multi_index(tuple(floor_index + corner_offset), shape, mode="clip")
            )
        rows = np.tile(np.arange(pixel_count), len(weights))
        matrix = sparse.csr_array(
            (np.concatenate(weights), (rows, np.concatenate(columns))),
            shape=(pixel_count, pixel_count),
        )
        matrix.eliminate_zeros()
        return matrix
