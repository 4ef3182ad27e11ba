"""The deformable stage of registration. A displacement field has the shape (3, *grid)."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from ..._core.runtime.threads import map_in_threads
from . import _demons
from ._alignment import interpolate_along_axis
from ._volumes import IsotropicVolume, compute_correlation, compute_local_contrast, smooth_volume

#: The number of iterations per pyramid level, from the finest to the coarsest.
_ITERATIONS = (16, 50, 40)
_MOMENTUM = 0.8
# The voxels per compiled call.
_VOXELS_PER_CALL = 2**18


def compute_deformation(
    brains: list[IsotropicVolume],
    templates: list[IsotropicVolume],
    matrix: NDArray,
    stiffness: float,
    n_threads: int,
) -> NDArray:
    """Return the displacement field on the finest grid that is applied before ``matrix``.

    This is the demons algorithm on local contrast, with momentum. ``brains`` and ``templates`` are
    pyramids from coarse to fine, and ``stiffness`` is the standard deviation of the regularization.
    """
    field = np.zeros((3, *brains[0].values.shape), np.float32)
    iterations = _ITERATIONS[: len(brains)][::-1]
    for brain, template, n_iterations in zip(brains, templates, iterations, strict=True):
        if brain is not brains[0]:
            for axis, length in enumerate(brain.values.shape, 1):
                field = interpolate_along_axis(field, np.arange(length) / 2, axis)
            field *= 2
        pair = (brain.values, template.resample_onto(brain, matrix))
        fixed, moving = map_in_threads(compute_local_contrast, pair, n_threads)
        demons = DemonsForces(fixed, moving, n_threads)
        regularize = partial(_regularize_field, sigma=stiffness * 0.8 ** math.log2(brain.step))
        lookahead = field.copy()
        for _ in range(n_iterations):
            demons.update_field(lookahead)
            map_in_threads(regularize, lookahead, n_threads)
            field -= lookahead
            field *= -_MOMENTUM
            field += lookahead
            field, lookahead = lookahead, field
    return field


class DemonsForces:
    """The symmetric forces between two volumes, as SimpleITK defines them."""

    def __init__(self, fixed: NDArray, moving: NDArray, n_threads: int) -> None:
        self.fixed = fixed
        self.moving = moving
        self.n_threads = n_threads
        self.gradients = np.zeros((3, *fixed.shape), np.float32)
        for axis, gradient in enumerate(self.gradients):
            values = np.moveaxis(fixed, axis, 0)
            np.moveaxis(gradient, axis, 0)[1:-1] = (values[2:] - values[:-2]) / 2
        self.warped = np.full(np.add(fixed.shape, 2), np.nan, np.float32)

    def update_field(self, field: NDArray) -> None:
        """Add one step of the forces to the displacement ``field``, in place."""
        interior = self.warped[1:-1, 1:-1, 1:-1]
        _run_by_slabs(
            partial(_demons.warp_volume, self.moving, field, 0.5), interior, self.n_threads
        )
        _run_by_slabs(
            partial(_demons.add_forces, self.fixed, self.gradients, self.warped),
            field,
            self.n_threads,
        )


def _run_by_slabs(
    kernel: Callable[[int, int, NDArray], None], out: NDArray, n_threads: int
) -> None:
    """Call ``kernel(start, stop, out)`` on threads, for ranges of the sections of ``out``."""
    depth = out.shape[-3]
    step = max(_VOXELS_PER_CALL // math.prod(out.shape[-2:]), 1)
    map_in_threads(lambda z: kernel(z, min(z + step, depth), out), range(0, depth, step), n_threads)


def _regularize_field(values: NDArray, sigma: float) -> None:
    """Smooth ``values`` in place with twicing, which adds the smoothed residual back."""
    blurred = smooth_volume(values, sigma, 2.5)
    values -= blurred
    np.add(blurred, smooth_volume(values, sigma, 2.5), out=values)


def compute_contrast_correlation(
    brain: IsotropicVolume,
    template: IsotropicVolume,
    matrix: NDArray,
    field: NDArray,
    n_threads: int,
) -> float:
    """Return the correlation of local contrast in the interior of the template's tissue."""
    warped = np.empty(brain.values.shape, np.float32)
    _run_by_slabs(
        partial(_demons.warp_volume, template.resample_onto(brain, matrix), field, np.inf),
        warped,
        n_threads,
    )
    # Any blob can be deformed to the template's outline, so the outline is excluded.
    interior = ndimage.minimum_filter(warped > 0.1, 7)
    return compute_correlation(
        *(compute_local_contrast(values)[interior] for values in (brain.values, warped))
    )
