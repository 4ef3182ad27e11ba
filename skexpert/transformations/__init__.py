"""Image transformations to which a classifier is to be invariant.

Each object is a set of transformations, and ``a * b`` is every composition of two sets.
"""

from ._base import Composition, Transformation
from ._geometric import Deformations, Reflections, Rotations, Scales, Shifts
from ._intensity import Custom, Illumination

# Internal names, for the other packages.
# isort: split
from ._base import TransformationElements as TransformationElements
from ._base import get_ordered_factors as get_ordered_factors
from ._grid import PatchGrid as PatchGrid
from ._grid import Warp as Warp

__all__ = [
    "Composition",
    "Custom",
    "Deformations",
    "Illumination",
    "Reflections",
    "Rotations",
    "Scales",
    "Shifts",
    "Transformation",
]
