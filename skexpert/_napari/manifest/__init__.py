"""The directory in which napari looks for ``napari.yaml``."""

from pathlib import Path

# napari searches this list, which in an editable install names no real directory.
__path__[:] = [str(Path(__file__).parent)]
