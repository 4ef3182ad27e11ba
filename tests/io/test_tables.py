import csv
from pathlib import Path

import pandas as pd
import pytest

from skexpert.io import write_table


@pytest.mark.parametrize(("name", "delimiter"), [("table.csv", ","), ("table.tsv", "\t")])
@pytest.mark.parametrize("dtype", [object, "str", "category"])
def test_write_table_escapes_text_but_not_numbers(tmp_path, name, delimiter, dtype):
    full_width = "\N{FULLWIDTH EQUALS SIGN}1"
    expected = {"=1": "'=1", " +1": "' +1", "\t@a": "' @a", "a\r\n-1": "a -1", "a=1": "a=1"}
    expected[full_width] = f"'{full_width}"
    table = pd.DataFrame({"=name": pd.Series(list(expected), dtype=dtype), "value": -1.5})
    table["path"] = Path("-a")
    write_table(tmp_path / name, table)
    with (tmp_path / name).open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file, delimiter=delimiter)
    assert header == ["'=name", "value", "path"]
    assert rows == [[text, "-1.5", "'-a"] for text in expected.values()]
    assert table["=name"].tolist() == list(expected)


def test_write_table_rejects_other_extensions(tmp_path):
    with pytest.raises(ValueError, match=r"\.csv or \.tsv"):
        write_table(tmp_path / "table.xlsx", pd.DataFrame({"a": [1]}))
