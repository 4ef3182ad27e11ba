"""``--transformations``: a product of calls with literal arguments. Nothing in it is executed."""

import ast
from typing import Any

from .. import transformations

_CLASS_NAMES = ("Rotations", "Reflections", "Shifts", "Scales", "Deformations", "Illumination")


def parse_transformations(text: str) -> Any:
    """Return "auto", None or the Transformation that ``text`` describes."""
    if text.lower() in ("auto", "none"):
        return "auto" if text.lower() == "auto" else None
    try:
        return _evaluate_node(ast.parse(text.strip(), mode="eval").body)
    except SyntaxError, TypeError, ValueError, KeyError:
        raise ValueError(
            f"Cannot read --transformations {text!r}. Give auto, none, or a product such as "
            f"'Rotations(8) * Reflections()' of these: {', '.join(_CLASS_NAMES)}."
        ) from None


def _evaluate_node(node: ast.expr) -> Any:
    """Return the Transformation for a product, call or class name. ``Rotations`` alone has 8."""
    match node:
        case ast.BinOp(left, ast.Mult(), right):
            return _evaluate_node(left) * _evaluate_node(right)
        case ast.Name(name):
            defaults: list[ast.expr] = [ast.Constant(8)] if name.title() == "Rotations" else []
            return _evaluate_node(ast.Call(node, defaults, []))
        case ast.Call(ast.Name(name), arguments, keywords) if name.title() in _CLASS_NAMES:
            options = {str(item.arg): ast.literal_eval(item.value) for item in keywords}
            cls = getattr(transformations, name.title())
            return cls(*map(ast.literal_eval, arguments), **options)
    raise ValueError(ast.unparse(node))
