"""The patient coordinates of DICOM, NRRD and MetaImage files."""

import numpy as np
from numpy.typing import ArrayLike

from .._raster import Raster
from .frames import round_step

#: The signs that convert DICOM's and ITK's (left, posterior, superior) to NIfTI's coordinates.
LPS_TO_RAS = (-1, -1, 1)


def set_anatomical_geometry(
    raster: Raster, steps: ArrayLike, origin: ArrayLike, signs: ArrayLike, unit: str = "mm"
) -> None:
    """Set the affine and spacing of a volume, so that it is reoriented as a NIfTI volume is.

    The rows of ``steps`` are the vectors between sections, rows and columns. Multiplying them and
    ``origin`` by ``signs`` gives coordinates toward right, anterior and superior.
    """
    affine = np.eye(4)
    affine[:3, :3] = np.multiply(steps, signs).T
    affine[:3, 3] = np.multiply(origin, signs)
    z_step, y_step, x_step = map(round_step, np.linalg.norm(affine[:3, :3], axis=0))
    raster.affine = affine + 0.0  # Removes negative zeros.
    raster.is_anatomical = True
    raster.pixel_size = (y_step, x_step)
    raster.section_step = z_step
    raster.unit = unit
