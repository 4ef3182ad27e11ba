"""Every public estimator class, and the small instances that represent them in the tests."""

import importlib
import pkgutil
import runpy
from functools import cache
from pathlib import Path

from sklearn.base import BaseEstimator

import skexpert

#: Public classes that exist to be inherited from.
ABSTRACT = {"ImageEstimator", "ImageTransformer", "Segmenter", "Transformations", "Transformation"}


def get_public_modules():
    """Return the package and its public subpackages."""
    directory = Path(skexpert.__file__).parent
    names = [m.name for m in pkgutil.iter_modules([str(directory)]) if not m.name.startswith("_")]
    return [skexpert, *(importlib.import_module(f"skexpert.{name}") for name in names)]


@cache
def get_public_classes():
    """Return the exported estimator classes, sorted by name."""
    exported = [
        getattr(module, name)
        for module in get_public_modules()
        for name in getattr(module, "__all__", ())
    ]
    classes = {c for c in exported if isinstance(c, type) and issubclass(c, BaseEstimator)}
    return sorted((c for c in classes if c.__name__ not in ABSTRACT), key=lambda c: c.__name__)


@cache
def get_test_instances():
    """Return the ``INSTANCES`` of every file in ``tests/instances``."""
    files = sorted((Path(__file__).parents[1] / "instances").glob("*.py"))
    return [instance for file in files for instance in runpy.run_path(str(file))["INSTANCES"]]
