"""Recognizing output names whose extension implies a file format."""

import re
from pathlib import Path

MODEL_EXTENSION = ".skx"
#: ONNX, and a bioimage.io package.
EXPORT_EXTENSIONS = (".onnx", ".zip")


def get_format_extension(path: Path) -> str | None:
    """Return the lower-case extension of ``path`` if it could denote a file format.

    Any short alphanumeric extension does, whether skexpert knows it or not. Numbers, versions and
    decimal fractions, as in ``run.2``, ``run.v2`` and ``run_0.5um``, do not.
    """
    extension = path.suffix.lower()
    if not re.fullmatch(r"\.[a-z0-9_]{1,12}", extension) or re.fullmatch(r"\.v?\d+", extension):
        return None
    is_decimal_fraction = path.stem[-1].isdigit() and extension[1].isdigit()
    return None if is_decimal_fraction else extension


def check_model_extension(path: Path) -> None:
    """Raise ValueError if the name of a model file implies another format than skexpert's."""
    extension = get_format_extension(path)
    if extension not in (None, MODEL_EXTENSION):
        raise ValueError(
            f"Cannot write {path}: a model is saved in skexpert's own format, not as "
            f"{extension}. Name it {path.with_suffix(MODEL_EXTENSION).name}."
        )
