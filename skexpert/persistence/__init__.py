"""Saving models as parameters and plain arrays, and loading them without running code."""

from ._file import UntrustedTypesError, load, save

# Internal names, for the other packages.
# isort: split
from ._file import read_model as read_model

__all__ = ["UntrustedTypesError", "load", "save"]
