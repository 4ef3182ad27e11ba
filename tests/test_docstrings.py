"""The public API's docstrings pass the numpydoc checks that pyproject.toml selects."""

import inspect
import tomllib
from pathlib import Path

import pytest
from numpydoc.validate import get_validation_checks, validate
from support.discovery import get_public_modules

PYPROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
CHECKS = get_validation_checks(set(PYPROJECT["tool"]["numpydoc_validation"]["checks"]))


def is_skexpert_function(value):
    """Return whether ``value`` is a function or method that skexpert defines."""
    is_function = inspect.isfunction(value) or inspect.ismethod(value)
    return is_function and value.__module__.startswith("skexpert.")


def find_public_names():
    """Return one import path for each public class, function and method."""
    paths = {}
    for module in get_public_modules():
        for name in getattr(module, "__all__", ()):
            value = getattr(module, name)
            path = f"{module.__name__}.{name}"
            if inspect.isclass(value) or is_skexpert_function(value):
                paths.setdefault(value, path)
            if inspect.isclass(value):
                for method_name, method in inspect.getmembers(value, is_skexpert_function):
                    if not method_name.startswith("_"):
                        paths.setdefault(inspect.unwrap(method), f"{path}.{method_name}")
    return sorted(paths.values())


@pytest.mark.parametrize("name", find_public_names())
def test_docstring_passes_numpydoc_validation(name):
    errors = [f"{code}: {text}" for code, text in validate(name)["errors"] if code in CHECKS]
    assert not errors, "\n".join(errors)
