"""JPEG files."""

from functools import partial
from pathlib import Path

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL.ExifTags import Base
from PIL.JpegImagePlugin import JpegImageFile

from ..._core.image import Image
from .._raster import Raster, check_claimed_size
from .base import FileFormat, WriteOptions

#: libjpeg's limit on the height and width, in pixels.
_MAX_LENGTH = 65_500
_QUALITY = 95


def read_raster(path: Path) -> Raster:
    """Decode the pixels. The resolution of a JPEG is for printing, and is ignored."""
    with JpegImageFile(path) as file:
        check_claimed_size(file.width * file.height, path.stat().st_size)
        orientation = file.getexif().get(Base.Orientation, 1)
    decode = partial(_decode_pixels, path)
    return Raster.from_decoded_plane(decode(), decode, is_lossy=True, exif_orientation=orientation)


def _decode_pixels(path: Path) -> NDArray:
    # Unlike imagecodecs, Pillow rejects a truncated file instead of padding it with gray.
    with JpegImageFile(path) as file:
        return np.array(file if file.mode in ("L", "RGB") else file.convert("RGB"))


def find_unsupported_feature(image: Image) -> str | None:
    """Describe what a JPEG cannot store of ``image``, or return None."""
    if len(image.spatial_shape) == 3:
        return "a stack"
    if image.dtype != np.uint8:
        return f"{image.dtype} values, only integers from 0 to 255"
    if max(image.spatial_shape) > _MAX_LENGTH:
        return f"a height or width of over {_MAX_LENGTH:,} pixels"
    return None if image.n_channels in (1, 3) else f"{image.n_channels} channels"


def write_file(path: Path, image: Image, options: WriteOptions) -> None:
    """Write a gray or RGB image without chroma subsampling."""
    data = np.asarray(image.data)
    pixels = data if image.n_channels == 3 else data.reshape(data.shape[:2])
    PIL.Image.fromarray(pixels).save(path, "JPEG", quality=_QUALITY, subsampling=0)


FORMAT = FileFormat(
    name="JPEG",
    suffixes=(".jpg", ".jpeg"),
    read_raster=read_raster,
    write_file=write_file,
    find_unsupported_feature=find_unsupported_feature,
)
