"""Importing Matplotlib, which is optional, and creating figures."""

from typing import Any

from .._core.runtime.optional_dependencies import import_optional


def import_matplotlib(submodule: str) -> Any:
    """Import a submodule of Matplotlib, or name the extra that installs it."""
    return import_optional(f"matplotlib.{submodule}", "Plotting")


def ensure_figure(figure: Any, size_inches: tuple[float, float]) -> Any:
    """Return ``figure``; if it is a factory or None, a new figure from it or from pyplot."""
    if figure is None:
        return import_matplotlib("pyplot").figure(figsize=size_inches, layout="constrained")
    return figure(size_inches) if callable(figure) else figure
