"""SuperSlicing's quadratic energy and its matrix-free solver."""

import numpy as np
from numpy.typing import NDArray

from .._core.runtime.threads import map_in_threads, raise_if_cancelled
from . import _links


class QuadraticEnergy:
    """The energy of sub-frames x, of shape (depth * n_subframes, h, w), given sections y.

    With u for ``half_flow``, the energy is::

          sum (y[k](p) - mean of section k's sub-frames at p) ** 2
        + sum temporal_weights[t](p) * (x[t + 1](p + u[t](p)) - x[t](p - u[t](p))) ** 2
        + sum spatial_weights[t](p) * (x[t](q) - x[t](p)) ** 2, for q below and right of p

    Fill those three arrays in place. Call `update_sampling_plan` after changing ``half_flow``, and
    `update_preconditioner` after changing the weights. Requires ``n_subframes >= 2``.
    """

    def __init__(self, shape: tuple[int, ...], n_subframes: int, n_threads: int) -> None:
        depth, height, width = shape
        n_frames = depth * n_subframes
        self.n_subframes = n_subframes
        self.n_threads = n_threads
        self.half_flow = np.zeros((n_frames - 1, 2, height, width), np.float32)
        self.temporal_weights = np.zeros((n_frames - 1, height, width), np.float32)
        buffers = np.zeros((5, n_frames, height, width), np.float32)
        (
            self.spatial_weights,
            self._inverse_diagonal,
            self._residual,
            self._direction,
            self._work,
        ) = buffers

    def update_sampling_plan(self) -> None:
        """Rebuild the sampling plan from ``half_flow``."""
        self._sampling_plan = _links.build_sampling_plan(self.half_flow, self.n_threads)

    def update_preconditioner(self) -> None:
        """Recompute the preconditioner's inverse diagonal from the weights."""

        def invert_diagonal(t: int) -> None:
            diagonal = np.multiply(self.spatial_weights[t], 4, out=self._inverse_diagonal[t])
            for weights in self.temporal_weights[max(t - 1, 0) : t + 1]:
                diagonal += weights
            np.reciprocal(np.maximum(diagonal, 1e-12, out=diagonal), out=diagonal)

        map_in_threads(invert_diagonal, range(len(self._inverse_diagonal)), self.n_threads)

    def add_moments(self, x: NDArray, bin_size: int, out: NDArray) -> None:
        """Add the moments of ``x`` along the links to ``out``: see `_links.add_moments`."""
        _links.add_moments(x, self.half_flow, self._sampling_plan, bin_size, out, self.n_threads)

    def minimize(self, sections: NDArray, x: NDArray, tol: float, max_iter: int) -> int:
        """Update ``x`` in place by preconditioned conjugate gradients; return the step count.

        Stops after ``max_iter`` steps, or when the preconditioner's estimate of the remaining
        energy decrease is at most ``tol`` per unknown.
        """
        n_threads = self.n_threads
        residual = self._residual
        direction = self._direction
        work = self._work
        residual.fill(0)
        direction.fill(0)
        self._compute_gradient(x, sections)
        step = 1.0  # The first step only converts the gradient to the residual.
        previous_norm = np.inf
        for iteration in range(max_iter + 1):
            raise_if_cancelled()
            residual_norm = _links.apply_cg_step(
                step,
                direction,
                self._inverse_diagonal,
                self.n_subframes,
                x,
                residual,
                work,
                n_threads,
            )
            if residual_norm <= tol * x.size or iteration == max_iter:
                break
            _links.update_direction(residual_norm / previous_norm, work, direction, n_threads)
            curvature = self._compute_gradient(direction, None)
            if curvature <= 0:
                break
            step = residual_norm / curvature
            previous_norm = residual_norm
        return iteration

    def _compute_gradient(self, x: NDArray, sections: NDArray | None) -> float:
        """Write half the energy's gradient at ``x`` to ``_work``; return its product with ``x``."""
        terms = self.half_flow, self._sampling_plan, self.temporal_weights, self.spatial_weights
        return _links.compute_gradient(
            x, sections, self.n_subframes, *terms, self._work, self.n_threads
        )
