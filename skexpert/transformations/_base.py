"""Sets of transformations, and their composition."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator

from .._core.image import check_channel_axis, check_spacing
from ._grid import PatchGrid, Warp

#: A function of patches of shape (n, *spatial, n_channels) that preserves their shape.
type NonlinearTransform = Callable[[NDArray], NDArray]

#: The compiled code stores 8 times a transformation's index in a float32, which must be exact.
MAX_TRANSFORMATIONS = 2**16


def check_transformation_count(count: int) -> None:
    """Raise ValueError if ``count`` exceeds `MAX_TRANSFORMATIONS`."""
    if count > MAX_TRANSFORMATIONS:
        raise ValueError(
            f"There are {count} transformations; the limit is {MAX_TRANSFORMATIONS}. "
            "Use fewer or smaller sets."
        )


@dataclass(frozen=True)
class TransformationElements:
    """The elements of a set of transformations on one grid.

    Each element is one chain of nonlinear transforms, followed by one warp.
    """

    nonlinear_chains: list[tuple[NonlinearTransform, ...]]
    warps: list[Warp]

    @classmethod
    def from_transformations(cls, transformations: Transformation | None, grid: PatchGrid) -> Self:
        """Enumerate the elements of ``transformations``; None is the identity alone."""
        chains: list[tuple[NonlinearTransform, ...]] = [()]
        warps = [Warp.from_matrix(np.eye(grid.ndim))]
        for factor in get_ordered_factors(transformations):
            transforms = factor._build_nonlinear_transforms(grid)
            factor_warps = factor._build_warps(grid)
            factor_size = (len(transforms) or 1) * (len(factor_warps) or 1)
            check_transformation_count(len(chains) * len(warps) * factor_size)
            if transforms:
                chains = [(*chain, transform) for chain in chains for transform in transforms]
            if factor_warps:
                warps = [first.compose(second) for first in warps for second in factor_warps]
        return cls(chains, warps)

    @property
    def is_linear(self) -> bool:
        """Whether every element is a warp, and so linear in the pixel values."""
        return self.nonlinear_chains == [()]

    def apply_nonlinear_chains(self, patches: NDArray) -> NDArray:
        """Map (n, *spatial, n_channels) patches to (n, n_chains, *spatial, n_channels) views."""
        if self.is_linear:
            return patches[:, np.newaxis]
        views = []
        for chain in self.nonlinear_chains:
            view = patches
            for transform in chain:
                view = transform(view)
            views.append(view)
        return np.stack(views, axis=1)


class Transformation(BaseEstimator):
    """Base class of the sets of transformations.

    Their parameters can be searched like an estimator's, as in ``transformations__n``.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {}
    # Lower values are applied first. Rotations and reflections precede the other warps, since a
    # maximum is invariant to a group only if that group's elements are the first warps applied.
    _composition_order: ClassVar[int] = 0

    def __mul__(self, other: Transformation | None) -> Transformation:
        if other is None:
            return self
        return Composition(self, other) if isinstance(other, Transformation) else NotImplemented

    __rmul__ = __mul__

    def apply(
        self,
        X: ArrayLike,
        *,
        channel_axis: int | None = None,
        spacing: Sequence[float] | None = None,
    ) -> NDArray:
        """Return every transformed copy of the patches ``X``, for inspection.

        Parameters
        ----------
        X : array-like of shape (n, *spatial) or (n, *spatial, n_channels)
            Patches with 1 to 3 spatial axes.
        channel_axis : {None, -1}, default=None
            -1 if the last axis holds channels.
        spacing : sequence of float, optional
            The distance between pixels along each spatial axis.

        Returns
        -------
        ndarray of shape (n, n_transformations, *X.shape[1:])
            The transformed copies of each patch.
        """
        check_channel_axis(channel_axis)
        X = np.asarray(X, dtype=np.float64)
        patches = X if channel_axis else X[..., np.newaxis]
        shape = patches.shape[1:-1]
        if not 1 <= len(shape) <= 3:
            raise ValueError(f"X must hold patches with 1 to 3 spatial axes; got shape {X.shape}.")
        elements = TransformationElements.from_transformations(
            self, PatchGrid.from_spacing(shape, check_spacing(spacing, len(shape)))
        )
        views = elements.apply_nonlinear_chains(patches)
        pixels = np.moveaxis(views.reshape(*views.shape[:2], -1, views.shape[-1]), 2, 0)
        pixel_rows = pixels.reshape(len(pixels), -1)
        copies = np.stack([warp.build_operator(shape) @ pixel_rows for warp in elements.warps])
        copies = copies.reshape(-1, *pixels.shape).transpose(2, 3, 0, 1, 4)
        return copies.reshape(len(X), -1, *X.shape[1:])

    def _get_factors(self) -> list[Transformation]:
        """Validate the parameters, and return the sets whose product this is."""
        self._validate_params()
        return [self]

    def _is_local(self) -> bool:
        """Return whether the set holds warps near the identity, which form no group."""
        return False

    def _build_nonlinear_transforms(self, grid: PatchGrid) -> list[NonlinearTransform]:
        """Return the set's elements on ``grid`` if they are nonlinear, or else an empty list."""
        return []

    def _build_warps(self, grid: PatchGrid) -> list[Warp]:
        """Return the set's elements on ``grid`` if they are warps, or else an empty list."""
        return []


class Composition(Transformation):
    """The product ``first * second``: each element of one set composed with each of the other.

    Regardless of the operands' order, custom functions are applied first, then illumination
    normalization, then rotations and reflections, and last the other warps.

    Parameters
    ----------
    first, second : Transformation
        The sets to compose.

    Examples
    --------
    >>> from skexpert.transformations import Reflections, Rotations
    >>> (Rotations(4) * Reflections()).apply([[[1, 2], [3, 4]]]).shape
    (1, 8, 2, 2)
    """

    _parameter_constraints: ClassVar = {"first": [Transformation], "second": [Transformation]}

    def __init__(self, first: Transformation, second: Transformation) -> None:
        self.first = first
        self.second = second

    def _get_factors(self) -> list[Transformation]:
        self._validate_params()
        return self.first._get_factors() + self.second._get_factors()


def get_ordered_factors(transformations: Transformation | None) -> list[Transformation]:
    """Return the sets whose product is ``transformations``, in the order of application."""
    factors = [] if transformations is None else transformations._get_factors()
    return sorted(factors, key=lambda factor: factor._composition_order)


def check_positive_numbers(values: ArrayLike, name: str) -> list[float]:
    """Return the parameter ``name`` as a list; raise ValueError unless finite and positive."""
    array = np.atleast_1d(values)
    is_numeric = array.ndim == 1 and array.size > 0 and array.dtype.kind in "iuf"
    if not (is_numeric and np.isfinite(array).all() and (array > 0).all()):
        raise ValueError(f"{name} must be one or more positive numbers, got {values!r}.")
    return array.astype(float).tolist()
