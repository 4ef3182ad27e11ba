"""Label values for colors, which are the same in every file.

Gray encodes as its level, any other color as 0x1RRGGBB, and transparency as 0. Opaque black on a
transparent layer is 0x1000000, because it is a label and the transparent background is not.
"""

from functools import cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

#: How to label a palette image: by color, by stored index, or by index in a given palette.
type PaletteMode = Literal["colors", "indices"] | NDArray

#: The bit that distinguishes an encoded color from a gray level.
COLOR_FLAG = 0x1000000
_RGB_MASK = 0xFFFFFF
#: Multiplying a gray level by this repeats it in the red, green and blue bytes.
_GRAY_TO_RGB = 0x010101
_MAX_GRAY_LEVEL = 255


def encode_colors(colors: NDArray, alpha: NDArray | None) -> NDArray:
    """Convert gray or RGB channels (last axis) to labels. ``alpha`` is that of a layer."""
    labels = colors[..., 0]
    is_colored = (colors[..., 1:] != colors[..., :1]).any(axis=-1)
    if alpha is not None:
        is_colored = (is_colored | (labels == 0)) & (alpha > 0)
        labels = np.where(alpha > 0, labels, 0)
    if not is_colored.any():
        return labels
    if colors.dtype.kind == "f":
        raise ValueError("it has several floating-point channels, and labels have one")
    high_bytes = (colors >> 8 * (colors.dtype.itemsize - 1)).astype(np.int32)
    red, green, blue = np.moveaxis(np.broadcast_to(high_bytes, (*labels.shape, 3)), -1, 0)
    return np.where(is_colored, COLOR_FLAG | red << 16 | green << 8 | blue, labels).astype(np.int32)


def encode_palette(palette: NDArray, used_indices: NDArray) -> NDArray:
    """Return the label of each entry of an RGB or RGBA ``palette``, whatever its order.

    Colors encode as in `encode_colors`, except that those of the PASCAL VOC color map, which is
    the standard palette for class indices, give their indices in that map.
    """
    colors = palette[:, :3]
    is_layer = palette.shape[1] == 4 and not palette[used_indices, 3].all()
    alpha = palette[:, 3] if is_layer else None
    labels = encode_colors(colors, alpha).astype(np.int32)
    if len(np.unique(labels[used_indices])) == 1 < len(used_indices):
        return np.arange(len(palette))  # The palette is a placeholder that shows nothing.
    voc_indices = _make_voc_index_table()
    codes = encode_colors(colors, None).tolist()
    color_codes = {code for code in codes if code >= COLOR_FLAG}
    if color_codes and color_codes <= voc_indices.keys():
        labels = np.array([voc_indices.get(code, code) for code in codes])
        return labels if alpha is None else np.where(alpha > 0, labels, 0)
    return labels


def compute_palette_keys(palette: NDArray) -> NDArray:
    """Return one integer per RGB or RGBA entry: 0 for black, and -1 if it is transparent."""
    red, green, blue = palette[:, :3].T.astype(np.int64)
    keys = red << 32 | green << 16 | blue
    return np.where(palette[:, 3] == 0, -1, keys) if palette.shape[1] == 4 else keys


def match_palette(palette: NDArray, reference: NDArray, used_indices: NDArray) -> NDArray:
    """Return the index in ``reference`` of the color of each used entry of ``palette``.

    An entry keeps its index if ``reference`` has its color there, so duplicates stay distinct.
    """
    keys = compute_palette_keys(palette)
    reference_keys = compute_palette_keys(reference)
    labels = np.zeros(len(palette), np.intp)
    for index in used_indices:
        matches = np.flatnonzero(reference_keys == keys[index])
        if not len(matches):
            raise ValueError(
                f"its color {palette[index].tolist()} is not in the palette of the classes. Use "
                "that palette, or read the stored indices with the palette option 'indices'"
            )
        labels[index] = index if index in matches else matches[0]
    return labels


@cache
def _make_voc_index_table() -> dict[int, int]:
    """Map each encoded color of the PASCAL VOC color map to its index."""
    indices = np.arange(256)[:, np.newaxis]
    # Consecutive bits of an index go to red, green and blue in turn, from their highest bit down.
    colors = sum(((indices >> (3 * bit + np.arange(3))) & 1) << (7 - bit) for bit in range(3))
    codes = encode_colors(np.asarray(colors, np.uint8), None)
    return {code: index for index, code in enumerate(codes.tolist())}


def has_color_codes(values: NDArray) -> bool:
    """Return whether `encode_colors` can produce all ``values``, and at least one is a color."""
    codes = values[(values < 0) | (values > _MAX_GRAY_LEVEL)].astype(np.int64)
    is_gray = ((codes & _RGB_MASK) == (codes & 0xFF) * _GRAY_TO_RGB) & (codes != COLOR_FLAG)
    return len(codes) > 0 and bool((codes >> 24 == 1).all()) and not is_gray.any()


def decode_colors(has_alpha: bool, labels: NDArray) -> NDArray:
    """Convert labels with a last axis of length one to RGB, or RGBA with 0 transparent."""
    codes = np.where(labels < COLOR_FLAG, labels * _GRAY_TO_RGB, labels)
    channels = [(codes >> shift).astype(np.uint8) for shift in (16, 8, 0)]
    if has_alpha:
        channels.append((labels != 0) * np.uint8(255))
    return np.concatenate(channels, axis=-1)


def format_label(value: float) -> str:
    """Format a label value as an integer, or as ``#rrggbb`` if it encodes a color."""
    if has_color_codes(np.array([value])):
        return f"#{int(value) - COLOR_FLAG:06x}"
    return str(int(value))


def parse_color_label(name: str) -> int:
    """Return the label value of a color written as ``#rrggbb``."""
    code = COLOR_FLAG + int(name[1:], 16)
    return code if has_color_codes(np.array([code])) else code & 0xFF
