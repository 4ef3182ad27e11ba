"""Runs ``window/`` on a virtual screen. Qt gets a process of its own, as it has for users."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


def test_plugin_passes_in_real_window(tmp_path):
    missing = [name for name in ("xvfb-run", "xdotool") if not shutil.which(name)]
    missing += [] if find_spec("napari") else ["the extra 'napari'"]
    if missing:
        report = pytest.fail if os.environ.get("SKEXPERT_REQUIRE_WINDOW") else pytest.skip
        report(f"The napari tests need {', '.join(missing)}. See .ci/debian-packages.txt.")
    environment = {
        **os.environ,
        "QT_API": "pyside6",
        "QT_QPA_PLATFORM": "xcb",
        "NAPARI_CONFIG": str(tmp_path / "settings.yaml"),
        "XDG_CACHE_HOME": str(tmp_path),
        "XDG_CONFIG_HOME": str(tmp_path),
    }
    command = ["xvfb-run", "-a", "-s", "-screen 0 1280x900x24", sys.executable, "-m", "pytest"]
    command += [Path(__file__).with_name("window"), "-q", f"--basetemp={tmp_path / 'tests'}"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stdout + process.stderr
