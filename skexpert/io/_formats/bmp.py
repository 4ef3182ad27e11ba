"""BMP files."""

from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL.BmpImagePlugin import BmpImageFile

from .._raster import Raster, check_claimed_size
from .base import FileFormat
from .png import read_palette


def read_raster(path: Path) -> Raster:
    """Decode the pixels. The resolution of a BMP is for printing, and is ignored."""
    with BmpImageFile(path) as file:
        check_claimed_size(file.width * file.height, path.stat().st_size)
        pixels = np.array(file)
        palette = read_palette(file) if file.mode == "P" else None
    return Raster.from_decoded_plane(pixels, partial(_decode_pixels, path), palette=palette)


def _decode_pixels(path: Path) -> NDArray:
    with BmpImageFile(path) as file:
        return np.array(file)


FORMAT = FileFormat(name="BMP", suffixes=(".bmp",), read_raster=read_raster)
