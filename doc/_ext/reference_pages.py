"""Write the reference from each module's ``__all__`` and from the parser, so it misses nothing."""

import argparse
import inspect
import re
import textwrap
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from sphinx.application import Sphinx

import skexpert
from skexpert.cli._parser import build_parser

#: Classes whose methods are left to their own libraries' manuals.
EXTERNAL_BASE_CLASSES = (
    "BaseEstimator, _MetadataRequester, _SetOutputMixin, Module, BaseException, tuple, object"
)
PUBLIC_OBJECTS = {name: getattr(skexpert, name) for name in sorted(skexpert.__all__)}
MODULES = {name: value for name, value in PUBLIC_OBJECTS.items() if inspect.ismodule(value)}
TOP_LEVEL_NAMES = [name for name in PUBLIC_OBJECTS if name not in MODULES]


def format_heading(title: str, underline: str = "=") -> str:
    return f"{title}\n{underline * len(title)}\n"


def format_summary_table(names: list[str], *options: str) -> str:
    """Return an autosummary directive for ``names``, with the directive ``options``."""
    lines = [":signatures: none", *options, "", *names]
    return "\n".join([".. autosummary::", *(f"   {line}" for line in lines)]) + "\n"


def format_entry(module: ModuleType, name: str) -> str:
    """Return the directive that documents ``name`` of ``module``."""
    value = getattr(module, name)
    if inspect.isfunction(value):
        return f".. autofunction:: {name}\n"
    if not inspect.isclass(value):
        return f".. data:: {name}\n\n   ``{value!r}``\n"
    routing = [method for method in dir(value) if method.endswith("_request")]
    hidden = ", ".join([*routing, *getattr(value, "_fields", ())])
    return (
        f".. autoclass:: {name}\n   :members:\n   :inherited-members: {EXTERNAL_BASE_CLASSES}\n"
        f"   :exclude-members: {hidden}\n"
    )


def build_index_page() -> list[str]:
    """Return the reStructuredText blocks of the API reference's index."""
    return [
        format_heading("API reference"),
        ".. module:: skexpert\n",
        "These names are imported from ``skexpert`` itself.\n",
        format_summary_table(TOP_LEVEL_NAMES, ":toctree:"),
        format_heading("Modules", "-"),
        format_summary_table(list(MODULES), ":toctree:"),
    ]


def build_object_page(name: str) -> list[str]:
    """Return the blocks of a top-level class's or function's page."""
    examples = f".. minigallery:: skexpert.{name}\n   :add-heading: In the gallery\n"
    return [
        format_heading(name),
        ".. currentmodule:: skexpert\n",
        format_entry(skexpert, name),
        examples,
    ]


def build_module_page(module: ModuleType) -> list[str]:
    """List all of a module's names, and describe those that have no page of their own."""
    names = sorted(module.__all__)
    module_names = [name for name in names if name not in TOP_LEVEL_NAMES]
    described = [name for name in module_names if hasattr(getattr(module, name), "__name__")]
    listed = [f"~skexpert.{name}" for name in names if name in TOP_LEVEL_NAMES] + described
    return [
        format_heading(module.__name__),
        f".. automodule:: {module.__name__}\n",
        format_summary_table(listed),
        *(
            format_entry(module, name)
            for name in described + [n for n in module_names if n not in described]
        ),
    ]


def build_command_page() -> list[str]:
    """Return the blocks of the page that shows each command's ``--help``."""
    parser = build_parser()
    (commands,) = (a.choices for a in parser._actions if isinstance(a, argparse._SubParsersAction))
    parts = [
        format_heading("Command-line reference"),
        "This is what ``--help`` prints. :doc:`/command-line` shows the commands at work.\n",
    ]
    for command in (parser, *commands.values()):
        command.formatter_class = partial(command.formatter_class, width=88)
        parts += [format_heading(command.prog, "-"), ".. code-block:: text\n"]
        parts.append(textwrap.indent(command.format_help(), "   "))
    return parts


def write_pages(app: Sphinx) -> None:
    """Write the changed reference pages, and delete the obsolete ones."""
    pages = {"index": build_index_page(), "commands": build_command_page()}
    pages |= {f"skexpert.{name}": build_object_page(name) for name in TOP_LEVEL_NAMES}
    pages |= {module.__name__: build_module_page(module) for module in MODULES.values()}
    directory = Path(app.srcdir, "generated", "api")
    directory.mkdir(parents=True, exist_ok=True)
    for existing_page in directory.glob("*.rst"):
        if existing_page.stem not in pages:
            existing_page.unlink()
    for name, parts in pages.items():
        file = directory / f"{name}.rst"
        text = "\n".join(parts)
        # Sphinx rebuilds every file whose modification time has changed.
        if not file.exists() or file.read_text("utf-8") != text:
            file.write_text(text, "utf-8")


def escape_shapes(app: Sphinx, what: str, name: str, obj: Any, options: Any, lines: list) -> None:
    """Keep shapes such as ``(n, *spatial)`` and ``(n_features_in_,)`` from being read as markup."""
    for index, line in enumerate(lines):
        if "``" not in line and not line.lstrip().startswith((">>>", "...")):
            lines[index] = re.sub(
                r"(?<=[( ])\*(?=[\w.]+[,)[])|(?<=[a-z])_(?=[,)])", r"\\\g<0>", line
            )


def drop_foreign_link(app: Sphinx, env: Any, node: Any, content: Any) -> Any:
    """Leave as text an inherited docstring's link into scikit-learn's manual."""
    return content if "docstring of sklearn." in (node.source or "") else None


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("autodoc-process-docstring", escape_shapes, priority=600)
    app.connect("missing-reference", drop_foreign_link)
    app.connect("builder-inited", write_pages)
    return {"parallel_read_safe": True}
