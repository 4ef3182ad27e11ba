"""The contributor guide's example works."""

import re
import sys
import textwrap
from pathlib import Path
from types import ModuleType

from skexpert.estimator_checks import check_estimator


def test_example_estimator_passes_common_checks(monkeypatch):
    guide = (Path(__file__).parents[1] / "CONTRIBUTING.md").read_text("utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)
    module = ModuleType("skexpert.features._contrast")
    module.__package__ = "skexpert.features"
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(textwrap.dedent(code), vars(module))
    check_estimator(module.LocalContrast())
