"""Writing tables in which no text can run as a spreadsheet formula."""

import os
import unicodedata
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from .._core.files import open_atomic_path

if TYPE_CHECKING:
    import pandas as pd

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_FORMULA_PREFIXES = ("=", "+", "-", "@")
#: Consecutive rows often repeat their text, such as a file name.
_CACHED_TEXT_COUNT = 64


def write_table(path: str | os.PathLike[str], table: pd.DataFrame) -> None:
    """Write a table, without its index, so that a spreadsheet does not evaluate any of its text.

    A cell or column name that starts with ``=``, ``+``, ``-`` or ``@`` gets a leading apostrophe,
    and line breaks and tabs become spaces. Floats have 7 significant digits. The file appears only
    once it is complete.

    Parameters
    ----------
    path : str or Path
        A file name that ends in ``.csv`` or ``.tsv``.
    table : DataFrame
        The table, such as a result of ``measure``.
    """
    path = Path(path).expanduser()
    delimiter = _DELIMITERS.get(path.suffix.lower())
    if delimiter is None:
        raise ValueError(f"Cannot write a table to {path}: the name must end in .csv or .tsv.")
    with open_atomic_path(path) as partial_path:
        escape_formulas(table).to_csv(
            partial_path, sep=delimiter, index=False, float_format="%.7g", errors="backslashreplace"
        )


def escape_formulas(table: pd.DataFrame) -> pd.DataFrame:
    """Return ``table`` with each text cell and column name on one line and safe from evaluation."""
    escaped = table.rename(columns=_escape_cell)
    for index, dtype in enumerate(table.dtypes):
        if dtype.kind == "O":
            escaped.isetitem(index, table.iloc[:, index].astype(object).map(_escape_cell))
    return escaped


def _escape_cell(value: object) -> object:
    """Return a string or path on one line, after an apostrophe if it starts like a formula."""
    if not isinstance(value, str | os.PathLike):
        return value
    return _escape_text(str(value))


@lru_cache(maxsize=_CACHED_TEXT_COUNT)
def _escape_text(value: str) -> str:
    text = " ".join(value.splitlines()).replace("\t", " ")
    # Spreadsheets in East Asian locales also evaluate the full-width forms of the prefixes.
    is_formula = unicodedata.normalize("NFKC", text).lstrip().startswith(_FORMULA_PREFIXES)
    return f"'{text}" if is_formula else text
