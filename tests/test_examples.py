"""The examples in public docstrings, and that every estimator has one there and in the gallery."""

import ast
import doctest
from functools import cache
from pathlib import Path

import pytest
from support.discovery import get_public_classes, get_public_modules

GALLERY_DIRECTORY = Path(__file__).parents[1] / "doc" / "examples"
PUBLIC_OBJECTS = {
    getattr(module, name)
    for module in get_public_modules()
    for name in getattr(module, "__all__", ())
}
DOCTESTS = {
    value: test
    for value in sorted(
        (item for item in PUBLIC_OBJECTS if hasattr(item, "__qualname__")),
        key=lambda item: item.__name__,
    )
    for test in doctest.DocTestFinder(recurse=False).find(value, globs={})
    if any(not example.options.get(doctest.SKIP) for example in test.examples)
}


@cache
def find_used_names(source):
    """Return the names that ``source`` uses, excluding those that it only imports."""
    return {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}


@pytest.mark.parametrize("test", DOCTESTS.values(), ids=lambda test: test.name)
def test_docstring_example_passes(test, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert doctest.DocTestRunner().run(test).failed == 0


@pytest.mark.parametrize("cls", get_public_classes(), ids=lambda cls: cls.__name__)
def test_estimator_has_examples(cls):
    assert cls in DOCTESTS, "Give its docstring an Examples section."
    if cls.__name__ == "Composition":  # It is written a * b.
        return
    assert cls.__name__ in find_used_names(
        "".join(example.source for example in DOCTESTS[cls].examples)
    )
    scripts = (file.read_text("utf-8") for file in GALLERY_DIRECTORY.glob("plot_*.py"))
    assert any(
        cls.__name__ in find_used_names(script) and script.endswith("plt.show()\n")
        for script in scripts
    ), "Add an example that uses it, and ends in a figure, to doc/examples."
