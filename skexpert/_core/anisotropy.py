"""The relative voxel size of images, as given or as measured."""

from collections.abc import Sequence

import numpy as np

from .image import Image

#: The in-plane distances that are compared with the step between sections, in pixels.
_LAGS = (1, 2, 3, 4, 6, 8, 12, 16)
#: A section thickness, in pixels, at which no filter extends to the next section.
_UNRELATED_THICKNESS = 1000.0
#: The shape of the central block in which the thickness is measured.
_PROBE_SHAPE = (16, 192, 192)
_MAX_PROBED_VOLUMES = 8


def estimate_relative_spacing(images: Sequence[Image]) -> tuple[float, ...]:
    """Return the median spacing of ``images``, divided by its smallest component.

    If no spacing is known, pixels are square, and a volume's section thickness is measured.
    """
    spacings = [np.divide(image.spacing, min(image.spacing)) for image in images if image.spacing]
    if spacings:
        return tuple(np.median(spacings, axis=0).tolist())
    if len(images[0].spatial_shape) == 2:
        return 1.0, 1.0
    stacks = [image for image in images if image.spatial_shape[0] > 1][:_MAX_PROBED_VOLUMES]
    thicknesses = [_measure_section_thickness(stack) for stack in stacks]
    return float(np.median(thicknesses or _UNRELATED_THICKNESS)), 1.0, 1.0


def _measure_section_thickness(image: Image) -> float:
    """Return the in-plane distance over which values change as much as between two sections."""
    region = tuple(
        slice(max((length - size) // 2, 0), min((length + size) // 2, length))
        for length, size in zip(image.spatial_shape, _PROBE_SHAPE, strict=True)
    )
    source = image.data if image.source is None else image.source
    block = np.asarray(source[region], dtype=np.float64)
    section_difference = np.abs(np.diff(block, axis=0)).mean()
    for lag in _LAGS:
        differences = [
            np.abs(view[:, lag:] - view[:, :-lag]).mean()
            for view in (block, block.swapaxes(1, 2))
            if view.shape[1] > lag
        ]
        if not differences or np.mean(differences) >= 0.9 * section_difference:
            break
    return float(lag)
