import subprocess
import sys

import pytest
from support.discovery import get_public_modules


def test_package_import_loads_no_heavy_library(tmp_path):
    code = "import sys, skexpert; skexpert.Image; print(*sys.modules)"
    run = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    modules = set(run.stdout.split())
    assert "skexpert" in modules, run.stderr
    assert not modules & {"torch", "dask", "matplotlib", "sklearn", "cv2"}


@pytest.mark.parametrize("module", get_public_modules(), ids=lambda module: module.__name__)
def test_exported_names_exist(module):
    assert not [name for name in getattr(module, "__all__", ()) if not hasattr(module, name)]
