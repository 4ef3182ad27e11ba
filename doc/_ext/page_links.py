"""Give the Markdown pages the links that they cannot have in the repository.

There, a page links to an example's script, and a public name is plain code. In the manual,
they link to the gallery and to the API reference.
"""

import re
from typing import Any

from docutils import nodes
from sphinx.addnodes import pending_xref
from sphinx.application import Sphinx

EXAMPLE_LINK_PATTERN = re.compile(r"\]\(examples/(\w+)\.py\)")
#: Code that is not an ordinary word: it starts with a capital, or contains a dot or underscore.
API_NAME_PATTERN = re.compile(r"([A-Z]\w+|\w+[._][\w.]*[a-z])(?:\(.*\))?")


def link_examples(app: Sphinx, docname: str, source: list[str]) -> None:
    """Redirect links to example scripts to the gallery, and append their thumbnails."""
    if names := EXAMPLE_LINK_PATTERN.findall(source[0]):
        scripts = " ".join(f"examples/{name}.py" for name in names)
        source[0] = EXAMPLE_LINK_PATTERN.sub(r"](generated/gallery/\1.rst)", source[0])
        source[0] += f"\n```{{eval-rst}}\n.. minigallery:: {scripts}\n```\n"


def list_benchmarks(app: Sphinx, docname: str, source: list[str]) -> None:
    """Append a hidden toctree of all benchmark pages to their index."""
    if docname == "benchmarks/README":
        source[0] += "\n```{toctree}\n:hidden:\n:glob:\n\n*\n```\n"


def link_names(app: Sphinx, doctree: Any) -> None:
    """Convert inline code that matches `API_NAME_PATTERN` to cross-references."""
    if app.env.docname.startswith("generated/"):
        return
    for code in list(doctree.findall(nodes.literal)):
        match = API_NAME_PATTERN.fullmatch(code.astext())
        if match and isinstance(code.parent, nodes.paragraph):
            target = {"refdomain": "py", "reftype": "obj", "reftarget": match[1]}
            code.replace_self(pending_xref("", code.deepcopy(), refdoc=app.env.docname, **target))


def resolve_short_name(app: Sphinx, env: Any, node: Any, content: Any) -> Any:
    """Link a name that lacks its module, if only one public object ends in it."""
    if node.get("refdomain") != "py":
        return None
    python_domain, target = env.domains["py"], node["reftarget"]
    matches = [
        name
        for name, entry in python_domain.objects.items()
        if name.endswith(f".{target}")
        and not entry.aliased
        and ("." in target or entry.objtype not in ("method", "property", "attribute"))
    ]
    if len(matches) != 1:
        return None
    docname = node.get("refdoc", env.docname)
    return python_domain.resolve_xref(env, docname, app.builder, "obj", matches[0], node, content)


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("source-read", link_examples)
    app.connect("source-read", list_benchmarks)
    app.connect("doctree-read", link_names)
    app.connect("missing-reference", resolve_short_name)
    return {"parallel_read_safe": True}
