"""The reader of an atlas's table of regions."""

import io
import itertools
import os
import re
from pathlib import Path

import pandas as pd

from ._regions import check_structures

_DELIMITERS = ",;\t|"
#: The header must be within this many lines, since spreadsheets put titles above it.
_MAX_HEADER_LINES = 20
#: The values of the parent column that mark a root, case-folded.
_ROOT_MARKERS = ("", "-1", "null", "none", "nan", "na", "n/a")


def read_structures(path: str | os.PathLike[str]) -> pd.DataFrame:
    """Read an atlas's table of regions.

    Parameters
    ----------
    path : str or Path
        A UTF-8 CSV file, with commas, semicolons or tabs. Its columns are ``id``, ``acronym``,
        ``name``, and either ``parent_id`` or ``id_path`` (such as ``997/8/567``). The Allen
        Institute's ``parent_structure_id`` and ``structure_id_path`` are accepted too.

    Returns
    -------
    DataFrame
        With the columns ``id``, ``acronym``, ``name`` and ``parent_id``, which a root lacks.
    """
    try:
        structures = _parse_structures(Path(path).expanduser().read_text(encoding="utf-8-sig"))
        check_structures(structures)
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it as 'CSV UTF-8'.") from None
    except ValueError as error:
        raise ValueError(f"Cannot read {path}: {error}") from None
    return structures


def _parse_structures(text: str) -> pd.DataFrame:
    """Parse the CSV ``text`` into the columns ``id``, ``acronym``, ``name`` and ``parent_id``."""
    lines = text.splitlines(keepends=True)
    header_index, delimiter, header = _find_header(lines)
    body = lines[header_index + 1 :]
    # Rows may end in empty cells beyond the header, so there are as many columns as can occur.
    column_count = max(line.count(delimiter) for line in lines) + len(header)
    cells = pd.read_csv(
        io.StringIO("".join(body)),
        sep=delimiter,
        names=range(column_count),
        dtype=str,
        na_filter=False,
        skipinitialspace=True,
        skip_blank_lines=False,
    )
    records = []
    for line_number, row in enumerate(cells.map(str.strip).to_numpy().tolist(), header_index + 2):
        if not any(row) or [_normalize_title(cell) for cell in row[: len(header)]] == header:
            continue
        if any(row[len(header) :]):
            raise ValueError(
                f"line {line_number} has more cells than the header: quote names with commas."
            )
        values = dict(zip(header, row, strict=False))
        parent = values.get("parent_id")
        if parent is None:
            parent = ["", "", *values["id_path"].strip("/").split("/")][-2]
        parent_id = None if parent.casefold() in _ROOT_MARKERS else _parse_id(parent, line_number)
        region_id = _parse_id(values["id"], line_number)
        records.append((region_id, values["acronym"], values["name"], parent_id))
    if not records:
        raise ValueError("it lists no regions.")
    table = pd.DataFrame(records, columns=["id", "acronym", "name", "parent_id"])
    return table.astype({"parent_id": "Int64"})


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """Return the index, delimiter and titles of the first line with all required columns."""
    fewest_missing = _find_missing_columns([])
    for (index, line), delimiter in itertools.product(
        enumerate(lines[:_MAX_HEADER_LINES]), _DELIMITERS
    ):
        header = [_normalize_title(cell) for cell in line.split(delimiter)]
        missing = _find_missing_columns(header)
        if not missing:
            return index, delimiter, header
        fewest_missing = min(fewest_missing, missing, key=len)
    if not "".join(lines).strip():
        raise ValueError("it is empty.")
    raise ValueError(f"its header lacks these columns: {', '.join(fewest_missing)}.")


def _find_missing_columns(header: list[str]) -> list[str]:
    """Return the required columns that ``header`` lacks."""
    columns = ("id", "acronym", "name", "parent_id or id_path")
    return [names for names in columns if set(names.split(" or ")).isdisjoint(header)]


def _normalize_title(title: str) -> str:
    """Return ``title`` in snake case, without the Allen Institute's word "structure"."""
    words = re.findall("[a-z0-9]+", title.casefold())
    return "_".join(word for word in words if word != "structure")


def _parse_id(text: str, line_number: int) -> int:
    """Parse a region id, or raise a ValueError that names ``line_number``."""
    # pandas writes 997.0 in a column with gaps. 1.000 could be a thousand, and 6.1E+08 is rounded.
    if not re.fullmatch(r"-?\d{1,15}([.,]0{1,2})?", text):
        raise ValueError(f"line {line_number} has {text!r}, but a region id must be plain digits.")
    return int(re.split("[.,]", text)[0])
