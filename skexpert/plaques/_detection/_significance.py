"""Rejection of the low-confidence objects that noise and tissue texture explain."""

import math

import numpy as np
from numpy.typing import NDArray

from .._units import compute_sphere_volume

#: Fewer objects than this, or a smaller fraction of the tissue, can occur in a control animal.
MIN_OBJECT_COUNT = 5
_MIN_LOAD = 1e-3
#: Low-confidence objects are kept only if at least this fraction of the objects is confident.
_MIN_CONFIDENT_FRACTION = 0.25
#: Sparse objects are attributed to vessels unless this fraction of the confident is conclusive.
_MIN_CONCLUSIVE_FRACTION = 0.25
#: The null model: the number of noise candidates per ``structure_scale`` cubed of tissue.
_NULL_DENSITY = 1e-3
#: The z-score above which their number decays exponentially.
_NULL_Z_SCORE = 2.5
#: The scale of that decay.
_NULL_Z_SCALE = 0.8
#: With this many confident objects per expected noise peak, the null model is not applied.
_DENSE_RATIO = 2.5
#: The expected number of noise peaks that is tolerated per confident object.
_FALSE_DISCOVERY_RATE = 0.03
#: An object with this fraction of the confident objects' median contrast resembles a plaque.
_MIN_RELATIVE_CONTRAST = 0.6
#: An object with this peak contrast is never attributed to texture.
_MAX_TEXTURE_CONTRAST = 0.5


def is_sparse(radii: NDArray, tissue_volume: float, margin: float = 1) -> bool:
    """Return whether confident objects with ``radii`` are as rare as in a control animal.

    ``tissue_volume`` is in cubic millimeters, and ``margin`` is a factor on both limits.
    """
    if len(radii) < margin * MIN_OBJECT_COUNT:
        return True
    return compute_sphere_volume(radii).sum() < margin * _MIN_LOAD * tissue_volume


def filter_by_significance(
    is_confident: NDArray,
    is_conclusive: NDArray,
    z_scores: NDArray,
    peak_contrasts: NDArray,
    is_ambiguous: NDArray,
    search_size: float,
) -> NDArray:
    """Return the mask of the objects that are accepted as plaques.

    The number of noise peaks is proportional to ``search_size``, the tissue volume in units of
    ``structure_scale`` cubed, and independent of the number of plaques. To bound the false
    discovery rate, the minimum z-score therefore rises as plaques become sparser. An object below
    it is still accepted if its peak contrast is comparable to that of the confident objects, or too
    high for texture.

    If confident objects are rarer than noise peaks, vessels matter too. The objects in the mask
    ``is_ambiguous`` must then be confident. If few confident ones are in ``is_conclusive``, as in a
    control animal, only those are accepted.
    """
    confident_count = np.count_nonzero(is_confident)
    if not confident_count:
        return is_confident
    null_count = max(_NULL_DENSITY * search_size, 1e-9)
    conclusive_count = np.count_nonzero(is_conclusive)
    if conclusive_count / _MIN_CONCLUSIVE_FRACTION < confident_count < null_count:
        return is_conclusive
    tolerated_count = _FALSE_DISCOVERY_RATE * confident_count
    min_z_score = _NULL_Z_SCORE + _NULL_Z_SCALE * math.log(null_count / tolerated_count)
    min_contrast = _MIN_RELATIVE_CONTRAST * np.median(peak_contrasts[is_confident])
    min_contrast = min(min_contrast, _MAX_TEXTURE_CONTRAST)
    is_accepted = is_confident | (z_scores >= min_z_score) | (peak_contrasts >= min_contrast)
    if confident_count >= _DENSE_RATIO * null_count:
        is_accepted[:] = True
    elif confident_count < null_count:
        is_accepted &= is_confident | ~is_ambiguous
    if confident_count < _MIN_CONFIDENT_FRACTION * np.count_nonzero(is_accepted):
        return is_confident
    return is_accepted
