"""The compiled demons against SimpleITK's."""

import numpy as np
import pytest
import SimpleITK as sitk  # noqa: N813
from numpy.testing import assert_allclose
from scipy import ndimage

from skexpert.plaques._atlas._deformation import DemonsForces
from skexpert.plaques._atlas._volumes import smooth_volume


@pytest.mark.parametrize("shape", [(4, 4, 4), (7, 9, 70)])
@pytest.mark.parametrize("displacement_std", [0, 0.3, 2])
def test_demons_step_matches_simpleitk(shape, displacement_std):
    rng = np.random.default_rng(0)
    fixed, moving = rng.normal(size=(2, *shape)).astype(np.float32)
    field = rng.normal(0, displacement_std, (3, *shape)).astype(np.float32)
    reference = sitk.FastSymmetricForcesDemonsRegistrationFilter()
    reference.SetNumberOfIterations(1)
    reference.SetSmoothDisplacementField(False)
    start = sitk.GetImageFromArray(np.moveaxis(field[::-1], 0, -1).astype(float), isVector=True)
    images = (sitk.GetImageFromArray(values, isVector=False) for values in (fixed, moving))
    expected = np.moveaxis(sitk.GetArrayFromImage(reference.Execute(*images, start)), -1, 0)[::-1]
    DemonsForces(fixed, moving, 2).update_field(field)
    assert_allclose(field, expected, atol=1e-3)


@pytest.mark.parametrize("shape", [(1, 2, 3), (9, 20, 70)])
def test_smooth_volume_matches_scipy(shape):
    values = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    expected = ndimage.gaussian_filter(values, 2, mode="nearest", truncate=2.5)
    assert_allclose(smooth_volume(values, 2, 2.5), expected, atol=1e-6)
