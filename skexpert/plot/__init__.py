"""Figures of segmentations and of what a model has learned. Needs the extra ``plot``."""

from ._alignment import alignment
from ._constellation import constellation
from ._kernels import kernels
from ._objects import objects
from ._plaque_report import write_plaque_report
from ._plaques import plaques
from ._poses import canonical_poses
from ._segmentation import segmentation
from ._tuning import tuning

# Internal names, for the other packages.
# isort: split
from ._figure import import_matplotlib as import_matplotlib

__all__ = [
    "alignment",
    "canonical_poses",
    "constellation",
    "kernels",
    "objects",
    "plaques",
    "segmentation",
    "tuning",
    "write_plaque_report",
]
