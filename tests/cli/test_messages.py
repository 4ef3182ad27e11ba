"""The warnings that commands print."""

import warnings

import pytest
from support.command_line import run_command

from skexpert.cli import _demo


@pytest.mark.filterwarnings("always")
def test_commands_print_no_deprecation_warnings(monkeypatch, capsys):
    def emit_warnings(args):
        warnings.warn("An API is deprecated.", DeprecationWarning, stacklevel=1)
        warnings.warn("A file is odd.", UserWarning, stacklevel=1)

    monkeypatch.setattr(_demo, "run_command", emit_warnings)
    assert run_command("demo") == 0
    assert capsys.readouterr().err == "skexpert: warning: A file is odd.\n"
