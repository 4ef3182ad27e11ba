"""Nonlinear transformations, which are applied to the samples rather than to the kernels."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from ._base import NonlinearTransform, Transformation, check_positive_numbers
from ._grid import PatchGrid


class Illumination(Transformation):
    """Division by a Gaussian blur, which removes gain and slowly varying illumination.

    The set does not contain the identity, whose output would depend on the gain.

    Parameters
    ----------
    sigmas : sequence of float
        The standard deviations of the blurs, in pixels.

    Examples
    --------
    >>> from skexpert.transformations import Illumination
    >>> dim, bright = Illumination([2]).apply([[1, 3, 1], [4, 12, 4]])
    >>> bool((dim == bright).all())
    True
    """

    _composition_order = 1

    def __init__(self, sigmas: Sequence[float]) -> None:
        self.sigmas = sigmas

    def _build_nonlinear_transforms(self, grid: PatchGrid) -> list[NonlinearTransform]:
        return [
            partial(_divide_by_blur, [sigma / aspect for aspect in grid.aspect])
            for sigma in check_positive_numbers(self.sigmas, "sigmas")
        ]


def _divide_by_blur(sigmas: list[float], patches: NDArray) -> NDArray:
    """Divide patches by a Gaussian blur of their magnitudes; the result is 0 where that is 0."""
    blurred = ndimage.gaussian_filter(np.abs(patches), [0, *sigmas, 0])
    return np.divide(patches, blurred, out=np.zeros_like(patches), where=blurred > 0)


class Custom(Transformation):
    """The identity and user-defined functions.

    Parameters
    ----------
    functions : sequence of callable
        Each maps one sample to a sample of the same shape. A sample has a last axis of channels
        only if it has more than one.

    Examples
    --------
    >>> from skexpert.transformations import Custom
    >>> Custom([lambda x: 255 - x]).apply([[0, 55]])[0].tolist()
    [[0.0, 55.0], [255.0, 200.0]]
    """

    def __init__(self, functions: Sequence[Callable[[NDArray], NDArray]]) -> None:
        self.functions = functions

    def _build_nonlinear_transforms(self, grid: PatchGrid) -> list[NonlinearTransform]:
        if not isinstance(self.functions, list | tuple) or not all(map(callable, self.functions)):
            raise ValueError(f"functions must be a list of callables, got {self.functions!r}.")
        transforms = [
            partial(_apply_custom_function, index, function)
            for index, function in enumerate(self.functions)
        ]
        return [np.asarray, *transforms]


def _apply_custom_function(
    index: int, function: Callable[[NDArray], NDArray], patches: NDArray
) -> NDArray:
    """Apply ``Custom.functions[index]`` to each patch, and validate the results."""
    out = np.empty_like(patches)
    for patch, target in zip(patches, out, strict=True):
        sample = patch[..., 0] if patch.shape[-1] == 1 else patch
        result = np.asarray(function(sample.copy()))
        if result.shape != sample.shape:
            raise ValueError(
                f"Custom functions[{index}] returned shape {result.shape} for a sample of shape "
                f"{sample.shape}; it must keep the shape."
            )
        target[...] = result.reshape(patch.shape)
    if not np.isfinite(out).all():
        raise ValueError(f"Custom functions[{index}] returned NaN or infinity.")
    return out
