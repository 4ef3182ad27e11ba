"""Geometric transformations. In a set that contains the identity, it is the first element."""

import itertools
from collections.abc import Sequence
from functools import partial
from numbers import Integral, Real
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from .._core.sklearn_compat import Interval
from ._base import Transformation, check_positive_numbers, check_transformation_count
from ._grid import PatchGrid, Warp


class Rotations(Transformation):
    """Rotations about the patch's center.

    Anisotropic volumes are rotated in the section plane. Isotropic ones get the cube's 24
    rotations or, if ``max_angle`` is under 180, the ``n`` angles about each of the three axes.

    Parameters
    ----------
    n : int
        The number of evenly spaced angles. With a multiple of 4, invariance to 90-degree
        rotations of square patches is exact.
    max_angle : float, default=180
        The angles span ``-max_angle`` to ``max_angle`` degrees. Under 180, only an odd ``n``
        includes 0.

    Examples
    --------
    >>> from skexpert.transformations import Rotations
    >>> Rotations(4).apply([[[1, 2], [3, 4]]])[0, :, 0].tolist()  # each copy's first row
    [[1.0, 2.0], [2.0, 4.0], [4.0, 3.0], [3.0, 1.0]]
    """

    _parameter_constraints: ClassVar = {
        "n": [Interval(Integral, 1, None, closed="left")],
        "max_angle": [Interval(Real, 0, 180, closed="right")],
    }
    _composition_order = 2

    def __init__(self, n: int, max_angle: float = 180) -> None:
        self.n = n
        self.max_angle = max_angle

    def _is_local(self) -> bool:
        return self.max_angle < 180

    def _build_warps(self, grid: PatchGrid) -> list[Warp]:
        if grid.ndim < 2:
            raise ValueError(
                "Rotations need 2-D or 3-D samples, but each row of X is a 1-D signal. "
                "Set patch_shape, or pass X with shape (n, height, width)."
            )
        check_transformation_count(self.n)
        if self.n == 1:
            return []
        if self.max_angle < 180:
            angles = sorted(np.linspace(-self.max_angle, self.max_angle, self.n).tolist(), key=abs)
        elif len(grid.warp_axes) == 3:
            return [Warp.from_matrix(matrix) for matrix in _build_cube_rotations()]
        else:
            angles = [360 * i / self.n for i in range(self.n)]
        aspect = np.array(grid.aspect)
        warps = []
        for plane_index, plane in enumerate(itertools.combinations(grid.warp_axes, 2)):
            # The identity is listed for the first plane only.
            for radians in np.deg2rad(
                [angle for angle in angles if plane_index == 0 or angle != 0]
            ):
                matrix = np.eye(grid.ndim)
                cos, sin = np.cos(radians), np.sin(radians)
                matrix[np.ix_(plane, plane)] = np.round([[cos, sin], [-sin, cos]], 15)
                warps.append(Warp.from_matrix(matrix * aspect / aspect[:, np.newaxis]))
        return warps


def _build_cube_rotations() -> list[NDArray]:
    """Return the 24 rotation matrices that map a cube onto itself."""
    signed_permutations = (
        np.eye(3)[list(order)] * signs
        for order in itertools.permutations(range(3))
        for signs in itertools.product((1, -1), repeat=3)
    )
    return [matrix for matrix in signed_permutations if np.linalg.det(matrix) > 0]


class Reflections(Transformation):
    """The image and its reflections.

    Parameters
    ----------
    axes : sequence of int, optional
        The spatial axes to flip, in every combination. By default, the last axis of the
        section plane: left to right.

    Examples
    --------
    >>> from skexpert.transformations import Reflections
    >>> Reflections().apply([[[1, 2], [3, 4]]])[0, 1].tolist()
    [[2.0, 1.0], [4.0, 3.0]]
    """

    _parameter_constraints: ClassVar = {"axes": ["array-like", None]}
    _composition_order = 2

    def __init__(self, axes: Sequence[int] | None = None) -> None:
        self.axes = axes

    def _build_warps(self, grid: PatchGrid) -> list[Warp]:
        axes = grid.warp_axes[-1:] if self.axes is None else list(self.axes)
        if not all(isinstance(axis, Integral) and -grid.ndim <= axis < grid.ndim for axis in axes):
            raise ValueError(f"axes={self.axes!r} are not axes of a {grid.ndim}-D sample.")
        reflected_axes = {axis % grid.ndim for axis in axes}
        signs = [(1.0, -1.0) if axis in reflected_axes else (1.0,) for axis in range(grid.ndim)]
        return [Warp.from_matrix(np.diag(diagonal)) for diagonal in itertools.product(*signs)]


class Shifts(Transformation):
    """Translations by integer offsets; in anisotropic volumes, within the section plane.

    Parameters
    ----------
    radius : int
        The largest offset along each axis, in pixels.

    Examples
    --------
    >>> from skexpert.transformations import Shifts
    >>> sorted(Shifts(1).apply([[0, 1, 0]])[0].tolist())
    [[0.0, 0.0, 1.0], [0.0, 1.0, 0.0], [1.0, 0.0, 0.0]]
    """

    _parameter_constraints: ClassVar = {"radius": [Interval(Integral, 0, None, closed="left")]}
    _composition_order = 4

    def __init__(self, radius: int) -> None:
        self.radius = radius

    def _is_local(self) -> bool:
        return True

    def _build_warps(self, grid: PatchGrid) -> list[Warp]:
        check_transformation_count((2 * self.radius + 1) ** len(grid.warp_axes))
        offsets = sorted(range(-self.radius, self.radius + 1), key=abs)
        axis_offsets = [offsets if axis in grid.warp_axes else [0] for axis in range(grid.ndim)]
        return [
            Warp(partial(np.add, np.array(shift)[:, np.newaxis]))
            for shift in itertools.product(*axis_offsets)
        ]


class Scales(Transformation):
    """Scalings about the patch's center; in anisotropic volumes, of the section plane.

    Parameters
    ----------
    factors : sequence of float
        The magnification factors. 1 is always included.

    Examples
    --------
    >>> from skexpert.transformations import Scales
    >>> Scales([2]).apply([[0, 2, 4, 6, 8]])[0].tolist()
    [[0.0, 2.0, 4.0, 6.0, 8.0], [2.0, 3.0, 4.0, 5.0, 6.0]]
    """

    _composition_order = 3

    def __init__(self, factors: Sequence[float]) -> None:
        self.factors = factors

    def _is_local(self) -> bool:
        return True

    def _build_warps(self, grid: PatchGrid) -> list[Warp]:
        factors = dict.fromkeys([1.0, *check_positive_numbers(self.factors, "factors")])
        is_warp_axis = np.isin(np.arange(grid.ndim), grid.warp_axes)
        return [
            Warp.from_matrix(np.diag(np.where(is_warp_axis, 1 / factor, 1))) for factor in factors
        ]


class Deformations(Transformation):
    """The identity and ``n`` random elastic deformations, the same for every sample.

    Parameters
    ----------
    n : int
        The number of deformations.
    magnitude : float
        Their root-mean-square displacement, in pixels.
    seed : int, default=0
        The seed of the random displacement fields.

    Examples
    --------
    >>> import numpy as np
    >>> from skexpert.transformations import Deformations
    >>> Deformations(3, magnitude=1.5).apply(np.ones((10, 16, 16))).shape
    (10, 4, 16, 16)
    """

    _parameter_constraints: ClassVar = {
        "n": [Interval(Integral, 1, None, closed="left")],
        "magnitude": [Interval(Real, 0, None, closed="left")],
        "seed": [Interval(Integral, 0, 2**32, closed="left")],
    }
    _composition_order = 5

    def __init__(self, n: int, magnitude: float, seed: int = 0) -> None:
        self.n = n
        self.magnitude = magnitude
        self.seed = seed

    def _is_local(self) -> bool:
        return True

    def _build_warps(self, grid: PatchGrid) -> list[Warp]:
        check_transformation_count(self.n + 1)
        # Each field is a sum of cosines, of up to three half-periods across the patch.
        frequencies = np.array(list(itertools.product(range(4), repeat=grid.ndim))[1:])
        shape = np.array(grid.shape)[:, np.newaxis]

        def displace_points(amplitudes: NDArray, points: NDArray) -> NDArray:
            cosines = np.cos(np.pi * frequencies[:, :, np.newaxis] * (points / shape + 0.5)).prod(
                axis=1
            )
            return points + amplitudes @ cosines

        points = np.indices(grid.shape).reshape(grid.ndim, -1) - (shape - 1) / 2
        is_warp_axis = np.isin(np.arange(grid.ndim), grid.warp_axes)[:, np.newaxis]
        # RandomState's stream is frozen, so saved models get the same deformations.
        rng = np.random.RandomState(self.seed)
        warps = [Warp.from_matrix(np.eye(grid.ndim))]
        for _ in range(self.n):
            amplitudes = (
                is_warp_axis
                * rng.normal(size=(grid.ndim, len(frequencies)))
                / frequencies.sum(axis=1)
            )
            rms_displacement = np.sqrt(
                ((displace_points(amplitudes, points) - points) ** 2).sum(axis=0).mean()
            )
            warps.append(
                Warp(partial(displace_points, amplitudes * self.magnitude / rms_displacement))
            )
        return warps
