"""Data augmentation that imitates uneven staining and illumination."""

import numpy as np
from numpy.typing import NDArray

#: The standard deviation of the logarithm of a patch's contrast factor, at full strength.
_LOG_CONTRAST_STD = 0.25
#: The typical standard deviation of the added field, in those of the input, at full strength.
_FIELD_STD = 0.4
#: The number of the field's control points along each axis of a patch.
_CONTROL_POINT_COUNT = 3


def apply_shading(patches: NDArray, strength: float, rng: np.random.Generator) -> None:
    """Scale each patch's contrast about its mean, and add a smooth field to all its channels.

    ``patches`` has the shape (n_patches, size, size, n_inputs), and is changed in place. The field
    is periodic, like a patch's padding. A third of the patches get none.
    """
    count, size = patches.shape[:2]
    positions = np.linspace(0, _CONTROL_POINT_COUNT, size, endpoint=False, dtype=np.float32)
    distances = np.abs(positions[:, np.newaxis] - np.arange(_CONTROL_POINT_COUNT, dtype=np.float32))
    weights = np.maximum(1 - np.minimum(distances, _CONTROL_POINT_COUNT - distances), 0)
    points = rng.standard_normal((count, _CONTROL_POINT_COUNT, _CONTROL_POINT_COUNT), np.float32)
    points *= strength * _FIELD_STD * rng.uniform(-1, 2, (count, 1, 1)).clip(0)
    fields = weights @ points @ weights.T
    gains = np.exp(strength * _LOG_CONTRAST_STD * rng.standard_normal((count, 1, 1), np.float32))
    for channel in np.moveaxis(patches, -1, 0):
        offsets = fields + (1 - gains) * channel.mean(axis=(1, 2), keepdims=True)
        channel *= gains
        channel += offsets
