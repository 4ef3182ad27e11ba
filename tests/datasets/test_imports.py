"""Each generator imports only the packages that it needs."""

import subprocess
import sys

SCRIPT = """
import sys
from skexpert.datasets import make_nuclei, make_sections
print(*sys.modules)
"""


def test_image_generators_import_no_estimators():
    modules = set(subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).split())
    assert "skexpert.datasets._nuclei" in modules
    assert not modules & {"maxflow", "pandas", "skexpert.plaques", "skexpert.detection"}
