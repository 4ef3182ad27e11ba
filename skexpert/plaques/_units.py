"""Lengths in micrometers and volumes in cubic millimeters."""

import math

from numpy.typing import NDArray

from .._core.image import Image, Spacing
from .._core.runtime.context import get_sample_name
from .._core.units import convert_spacing

#: Cubic millimeters per cubic micrometer.
MM3_PER_UM3 = 1e-9


def get_spacing_um(image: Image, name: str | None = None) -> Spacing:
    """Return the spacing of ``image`` in micrometers, which is also the default unit."""
    name = name or get_sample_name()
    if image.spacing is None:
        raise ValueError(
            f"{name} has no spacing, but plaques are found by their size. Set spacing=(z, y, x) "
            "in micrometers, or pass an Image that has one."
        )
    return convert_spacing(image, "um", name)


def compute_sphere_radius[T: (float, NDArray)](volume: T) -> T:
    """Return the radius in micrometers of a sphere of ``volume`` cubic millimeters."""
    return (volume / MM3_PER_UM3 * 3 / (4 * math.pi)) ** (1 / 3)


def compute_sphere_volume[T: (float, NDArray)](radius: T) -> T:
    """Return the volume in cubic millimeters of a sphere of ``radius`` micrometers."""
    return 4 / 3 * math.pi * radius**3 * MM3_PER_UM3
