"""The TIFF tags that give samples their meaning: color model, palette and extra samples."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from .._raster import Raster

_ALPHA_SAMPLES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
#: The compressions whose decoders return YCbCr as RGB.
JPEG_COMPRESSIONS = (
    COMPRESSION.OJPEG,
    COMPRESSION.JPEG,
    COMPRESSION.ALT_JPEG,
    COMPRESSION.JPEG_LOSSY,
)
_CMYK_INK_SET = 1
#: The luma weights of red, green and blue, unless the file has YCbCrCoefficients.
_DEFAULT_LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def read_color_model(raster: Raster, page: Any) -> None:
    """Set whether the samples of ``page`` form one color, and how they convert to RGB."""
    component_count = 1
    if page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR, PHOTOMETRIC.CIELAB):
        component_count = 3
    elif page.photometric == PHOTOMETRIC.SEPARATED:
        component_count = 4 if page.tags.valueof("InkSet", _CMYK_INK_SET) == _CMYK_INK_SET else 0
    # Among several extra samples, none is opacity: programs declare all data channels as alpha.
    raster.has_alpha = (
        page.samplesperpixel == component_count + 1
        and bool(page.extrasamples)
        and page.extrasamples[-1] in _ALPHA_SAMPLES
    )
    raster.is_color = page.samplesperpixel - raster.has_alpha == component_count
    if not raster.is_color or raster.dtype.kind != "u":
        return
    is_decoded_to_rgb = (
        page.compression in JPEG_COMPRESSIONS and page.planarconfig == PLANARCONFIG.CONTIG
    )
    if page.photometric == PHOTOMETRIC.SEPARATED:
        raster.convert_to_rgb = _convert_cmyk
    elif page.photometric == PHOTOMETRIC.CIELAB:
        raster.convert_to_rgb = _convert_cielab
    elif page.photometric == PHOTOMETRIC.YCBCR and not is_decoded_to_rgb:
        weights = _read_rationals(page, "YCbCrCoefficients", _DEFAULT_LUMA_WEIGHTS)
        white = np.iinfo(raster.dtype).max
        neutral = (white + 1) // 2
        default_range = (0, white, neutral, white, neutral, white)
        reference_range = _read_rationals(page, "ReferenceBlackWhite", default_range)
        raster.convert_to_rgb = partial(_convert_ycbcr, weights, reference_range)


def read_inversion(raster: Raster, page: Any) -> None:
    """Make ``raster`` invert its gray samples if ``page`` stores white as zero."""
    # tifffile reports a missing tag as MINISWHITE, and saves every boolean array with that value.
    is_saved_boolean_array = page.is_shaped and page.bitspersample == 1
    if page.tags.valueof(262) == PHOTOMETRIC.MINISWHITE and not is_saved_boolean_array:
        gray_count = page.samplesperpixel - raster.has_alpha
        raster.decode_values = partial(
            _invert_gray, page.bitspersample, gray_count if raster.has_alpha else None
        )


def read_palette(raster: Raster, page: Any) -> None:
    """Set ``raster.palette`` if ``page`` has indexed color; with 8 bits for up to 256 colors."""
    if page.photometric != PHOTOMETRIC.PALETTE or (colormap := page.colormap) is None:
        return
    if page.bitspersample <= 8:
        # Some programs store 8-bit colors, though the specification requires 16 bits.
        raster.palette = (colormap.T >> (8 if colormap.max() > 255 else 0)).astype(np.uint8)
    elif colormap.shape[1] == 2**page.bitspersample:
        raster.palette = colormap.T.copy()


def _read_rationals(page: Any, tag_name: str, default: tuple[float, ...]) -> NDArray:
    values = page.tags.valueof(tag_name)
    if values is None or len(values) != 2 * len(default):
        return np.array(default, float)
    return np.divide(values[::2], values[1::2])


def _invert_gray(bit_depth: int, gray_count: int | None, block: NDArray) -> NDArray:
    """Invert the first ``gray_count`` channels, or all if it is None. Float white is 1."""
    inverted = block.copy()
    gray = inverted[..., :gray_count]
    if block.dtype.kind == "f":
        np.subtract(1, gray, out=gray)
    elif block.dtype.kind == "u":
        np.subtract(2**bit_depth - 1, gray, out=gray)
    else:
        np.invert(gray, out=gray)
    return inverted


def _replace_colors(block: NDArray, component_count: int, rgb: NDArray) -> NDArray:
    """Replace the first ``component_count`` channels with ``rgb``, which ranges from 0 to 1."""
    levels = np.rint(rgb.clip(0, 1) * np.iinfo(block.dtype).max).astype(block.dtype)
    return np.concatenate([levels, block[..., component_count:]], axis=-1)


def _convert_cmyk(block: NDArray) -> NDArray:
    reflectance = 1 - block[..., :4] / np.float32(np.iinfo(block.dtype).max)
    return _replace_colors(block, 4, reflectance[..., :3] * reflectance[..., 3:])


def _convert_ycbcr(weights: NDArray, reference_range: NDArray, block: NDArray) -> NDArray:
    white = np.iinfo(block.dtype).max
    black_levels, white_levels = reference_range.reshape(3, 2).T
    chroma_range = white // 2 / white
    scales = np.array([1, chroma_range, chroma_range]) / (white_levels - black_levels)
    luma, blue_chroma, red_chroma = np.moveaxis((block[..., :3] - black_levels) * scales, -1, 0)
    red = luma + (2 - 2 * weights[0]) * red_chroma
    blue = luma + (2 - 2 * weights[2]) * blue_chroma
    green = (luma - weights[0] * red - weights[2] * blue) / weights[1]
    return _replace_colors(block, 3, np.stack([red, green, blue], axis=-1))


def _convert_cielab(block: NDArray) -> NDArray:
    from skimage.color import lab2rgb

    lightness = block[..., :1] * (100 / np.iinfo(block.dtype).max)
    # a* and b* are signed, with 8 integer bits.
    chroma = block[..., 1:3].astype(f"i{block.itemsize}") / 256 ** (block.itemsize - 1)
    return _replace_colors(block, 3, lab2rgb(np.concatenate([lightness, chroma], axis=-1)))
