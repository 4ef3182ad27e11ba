"""The Sphinx configuration. The build needs no network access."""

import sys
from importlib import metadata
from pathlib import Path

from sphinx_gallery.sorting import ExplicitOrder

sys.path.insert(0, str(Path(__file__).parent / "_ext"))

project = "skexpert"
release = metadata.version("skexpert")

extensions = [
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "numpydoc",
    "myst_parser",
    "sphinx_gallery.gen_gallery",
    "reference_pages",
    "page_links",
]
exclude_patterns = ["examples", "generated/backreferences"]
default_role = "py:obj"
smartquotes = False  # They would replace the ASCII quotes in default="robust".
myst_heading_anchors = 3

autodoc_typehints = "none"
autosummary_generate = False
numpydoc_show_class_members = False
python_maximum_signature_line_length = 1000
toc_object_entries_show_parents = "hide"

#: The gallery's order. Examples that are not named come last.
EXAMPLES = [
    *("masks", "scribbles", "equivariance", "pixel_features", "auto_context", "neighbors"),
    *("superslicing", "graph_cut", "cells", "transformations", "trees", "forest", "ti_pooling"),
    *("priors", "plaques", "atlas", "tissues", "organs", "constellation", "attributes"),
]
sphinx_gallery_conf = {
    "examples_dirs": "examples",
    "gallery_dirs": "generated/gallery",
    "backreferences_dir": "generated/backreferences",
    "doc_module": "skexpert",
    "reference_url": {"skexpert": None},
    "within_subsection_order": ExplicitOrder([*(f"plot_{name}.py" for name in EXAMPLES), "*"]),
    "abort_on_example_error": True,
    "capture_repr": (),
    "download_all_examples": False,
    "min_reported_time": float("inf"),
    "remove_config_comments": True,
    "thumbnail_size": (520, 280),
    "show_signature": False,
    "write_computation_times": False,
}

html_theme = "furo"
html_title = "skexpert"
html_static_path = ["_static"]
html_css_files = ["manual.css"]
html_copy_source = False
html_show_copyright = False
