"""Affine registration with SimpleITK, in calls that are short enough to interrupt."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._core.runtime.optional_dependencies import import_optional
from ..._core.runtime.threads import raise_if_cancelled
from ._volumes import IsotropicVolume, compute_correlation, compute_local_contrast

#: The number of points on which the affine stage measures mutual information.
_METRIC_SAMPLE_COUNT = 12_000


def import_simpleitk() -> Any:
    """Import SimpleITK, or raise an ImportError that names the extra that installs it."""
    return import_optional("SimpleITK", "Registration")


def _convert_to_itk_image(values: NDArray, origin: NDArray, step: float) -> Any:
    """Return ``values`` as a SimpleITK image whose x, y and z are the array's axes 0, 1 and 2."""
    image = import_simpleitk().GetImageFromArray(values.swapaxes(0, 2), isVector=False)
    image.SetOrigin(origin.tolist())
    image.SetSpacing([float(step)] * 3)
    return image


def _list_cube_rotations() -> list[NDArray]:
    """Return the 24 rotations of a cube as 3x4 matrices, the identity first."""
    orders, signs = itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)
    matrices = (np.eye(3, 4)[list(o)] * np.c_[list(s)] for o, s in itertools.product(orders, signs))
    return [matrix for matrix in matrices if np.linalg.det(matrix[:, :3]) > 0]


def register_affine(
    brains: list[IsotropicVolume], templates: list[IsotropicVolume], reorient: bool
) -> NDArray:
    """Return the 3x4 matrix from a brain to a template, given coarse-to-fine pyramids of both."""
    brain, template = brains[0], templates[0]
    initial_matrices = _list_cube_rotations() if reorient else [np.eye(3, 4)]
    initial_matrices.sort(
        key=lambda initial: (
            -round(compute_correlation(brain.values, template.resample_onto(brain, initial)), 6)
        )
    )
    # The outline identifies the axes, but only the interior identifies their directions.
    contrast = compute_local_contrast(brain.values)
    matrix = max(
        (_optimize_affine(brain, template, initial) for initial in initial_matrices[:4]),
        key=lambda candidate: compute_correlation(
            contrast, compute_local_contrast(template.resample_onto(brain, candidate))
        ),
    )
    for brain, template in zip(brains[1:2], templates[1:2], strict=True):
        matrix = _optimize_affine(brain, template, matrix)
    return matrix


def _optimize_affine(brain: IsotropicVolume, template: IsotropicVolume, matrix: NDArray) -> NDArray:
    """Return ``matrix`` after gradient descent on the Mattes mutual information."""
    sitk = import_simpleitk()
    raise_if_cancelled()
    if np.ptp(brain.values) == 0:
        return matrix
    transform = sitk.AffineTransform(matrix[:, :3].ravel().tolist(), matrix[:, 3].tolist())
    method = sitk.ImageRegistrationMethod()
    # With several threads, the summation order of the metric and thus the result would vary.
    method.SetNumberOfThreads(1)
    method.SetNumberOfWorkUnits(1)
    method.SetMetricAsMattesMutualInformation(24)
    method.SetMetricUseFixedImageGradientFilter(False)
    method.SetMetricSamplingStrategy(method.REGULAR)
    method.SetMetricSamplingPercentage(min(_METRIC_SAMPLE_COUNT / brain.values.size, 1.0), seed=1)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(
        learningRate=brain.step / 2,
        minStep=brain.step / 50,
        numberOfIterations=60,
        relaxationFactor=0.7,
    )
    # A change of the linear part moves points by this factor more than one of the translation.
    lever_arm = max(template.values.shape) * template.step / 6
    method.SetOptimizerScales([lever_arm**2] * 9 + [1.0] * 3)
    method.SetInitialTransform(transform, inPlace=True)
    method.Execute(*(_convert_to_itk_image(v.values, v.origin, v.step) for v in (brain, template)))
    return np.c_[np.reshape(transform.GetMatrix(), (3, 3)), transform.GetTranslation()]
