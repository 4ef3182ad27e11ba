"""Generators of synthetic data."""

from ._nuclei import make_nuclei
from ._objects import make_objects
from ._organs import make_organs
from ._plaques import make_plaques
from ._sections import make_sections
from ._tumors import make_tumours

__all__ = [
    "make_nuclei",
    "make_objects",
    "make_organs",
    "make_plaques",
    "make_sections",
    "make_tumours",
]
