"""Gaussian smoothing, its derivatives, and Gabor filters."""

import itertools
from collections.abc import Collection
from functools import lru_cache, reduce

import numpy as np
from numpy.typing import NDArray

from .._core.lazy.regions import expand_region
from ._filter_types import FilterBlock, LocalFilter, RelativeSpacing
from ._kernels import Reduction
from ._stencils import Stencils, correlate_along_axis, correlate_separably, make_gaussian_kernel

GAUSSIAN_FAMILY = ("gaussian", "sobel", "hessian", "gradient", "laplacian")
_GABOR_DEGREES = (0, 45, 90, 135)


def make_gaussian_filter(
    features: Collection[str], scale: float, relative_spacing: RelativeSpacing
) -> LocalFilter:
    """Return a filter for the ``features`` in `GAUSSIAN_FAMILY`, which share one smoothing pass."""
    kernels = [make_gaussian_kernel(scale / axis_spacing) for axis_spacing in relative_spacing]
    suffixes = {
        "hessian": [f"_eigenvalue{k + 1}" for k in range(len(relative_spacing))],
        "gradient": [f"_{axis}" for axis in "zyx"[-len(relative_spacing) :]],
    }
    selected = [name for name in GAUSSIAN_FAMILY if name in features]
    names = [
        [f"{name}_{scale:g}{suffix}" for suffix in suffixes.get(name, [""])] for name in selected
    ]
    operators = [_build_operators(relative_spacing)[name] for name in selected]
    border = max(max(stencils.halo) for stencils, _ in operators)

    def compute_features(block: FilterBlock, out: NDArray) -> None:
        smoothed = correlate_separably(block, kernels, border)
        for (stencils, reduction), group in zip(operators, names, strict=True):
            stencils.apply(smoothed, out[: len(group)], reduction)
            out = out[len(group) :]

    halo = tuple(len(kernel) // 2 + border for kernel in kernels)
    return LocalFilter(list(itertools.chain(*names)), halo, compute_features)


@lru_cache(maxsize=16)
def _build_operators(relative_spacing: RelativeSpacing) -> dict[str, tuple[Stencils, Reduction]]:
    """Return each feature's stencils and reduction, to apply to the smoothed image.

    With isotropic spacing they equal scikit-image's operators.
    """
    axes = range(len(relative_spacing))
    identity = np.array([0, 0, 1.0, 0, 0])
    first_derivative = [
        np.array([0, -1, 0, 1, 0]) / (2 * axis_spacing) for axis_spacing in relative_spacing
    ]
    second_derivative = [
        np.array([1, 0, -2, 0, 1]) / (2 * axis_spacing) ** 2 for axis_spacing in relative_spacing
    ]
    smoothing = [
        identity + np.array([0, 1, -2, 1, 0]) / (2 * axis_spacing) ** 2
        for axis_spacing in relative_spacing
    ]

    def build_kernel(factors: dict[int, NDArray]) -> NDArray:
        return reduce(np.multiply.outer, [factors.get(axis, identity) for axis in axes])

    diagonal = [build_kernel({a: second_derivative[a]}) for a in axes]
    mixed = [
        build_kernel({a: first_derivative[a], b: first_derivative[b]})
        for a, b in itertools.combinations(axes, 2)
    ]
    sobel = [
        build_kernel(
            dict(enumerate(smoothing)) | {a: first_derivative[a] * 2 / len(relative_spacing) ** 0.5}
        )
        for a in axes
    ]
    kernels = {
        "gaussian": ([build_kernel({})], Reduction.SUM),
        "sobel": (sobel, Reduction.NORM),
        "hessian": (diagonal + mixed, Reduction.EIGENVALUES),
        "gradient": ([build_kernel({a: first_derivative[a]}) for a in axes], Reduction.SUM),
        "laplacian": ([np.sum(diagonal, axis=0)], Reduction.SUM),
    }
    return {
        name: (Stencils.from_kernels(*group), reduction)
        for name, (group, reduction) in kernels.items()
    }


def make_gabor_filter(scale: float, relative_spacing: RelativeSpacing) -> LocalFilter:
    """Return a filter for Gabor magnitudes, with sigma ``scale`` and wavelength ``pi * scale``."""
    envelopes = [
        make_gaussian_kernel(scale / axis_spacing, truncate=3) for axis_spacing in relative_spacing
    ]
    halo = tuple(len(envelope) // 2 for envelope in envelopes)

    def modulate_envelope(axis: int, direction_cosine: float) -> NDArray:
        positions = np.arange(-halo[axis], halo[axis] + 1)
        phases = 2j / scale * direction_cosine * relative_spacing[axis] * positions
        return envelopes[axis] * np.exp(phases)

    complex_kernels = [
        (modulate_envelope(0, np.sin(angle)), modulate_envelope(1, np.cos(angle)))
        for angle in np.deg2rad(_GABOR_DEGREES)
    ]

    def compute_features(block: FilterBlock, out: NDArray) -> None:
        expanded, crop = expand_region(block.region, (0, *halo), block.data.shape)
        data = block.data[expanded]
        smoothed = correlate_separably(block, envelopes)
        for (kernel_y, kernel_x), magnitude in zip(complex_kernels, out, strict=True):
            cos_y = correlate_along_axis(data, 1, kernel_y.real, crop[1])
            cos_cos = correlate_along_axis(cos_y, 2, kernel_x.real, crop[2])
            cos_sin = correlate_along_axis(cos_y, 2, kernel_x.imag, crop[2])
            sin_y = correlate_along_axis(data, 1, kernel_y.imag, crop[1])
            sin_cos = correlate_along_axis(sin_y, 2, kernel_x.real, crop[2])
            sin_sin = correlate_along_axis(sin_y, 2, kernel_x.imag, crop[2])
            # Subtracting the DC response makes the filter invariant to intensity offsets.
            dc_gain = float((kernel_y.sum() * kernel_x.sum()).real)
            real = cos_cos - sin_sin - dc_gain * smoothed
            np.sqrt(real**2 + (cos_sin + sin_cos) ** 2, out=magnitude)

    return LocalFilter(
        [f"gabor_{scale:g}_{angle}deg" for angle in _GABOR_DEGREES], halo, compute_features
    )
