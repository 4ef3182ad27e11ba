"""The network's layers."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

#: Channel counts are multiples of this, the number of orientations of a feature.
CHANNEL_MULTIPLE = 8
MAX_LEVELS = 6


class LayerGeometry(NamedTuple):
    """A kernel's size and padding in pixels, and how often the layer halves the resolution."""

    kernel_size: int
    padding: int
    level_change: int


LAYER_GEOMETRY = {
    "stem": LayerGeometry(6, 2, 1),
    "plain": LayerGeometry(3, 1, 0),
    "down": LayerGeometry(2, 0, 1),
    "up": LayerGeometry(2, 0, -1),
    "head": LayerGeometry(3, 1, 0),
}


class Layer(NamedTuple):
    """A convolution, followed by a leaky ReLU unless it is the head.

    "stem" and "down" halve the resolution. "up" doubles it, and adds the skip connection. The
    head's channels are the class scores of 2 x 2 pixels, then padding.

    Attributes
    ----------
    kind : str
    kernel : ndarray of shape (size, size, n_in, n_out)
    bias : ndarray of shape (n_out,)
    """

    kind: str
    kernel: NDArray
    bias: NDArray


class LayerSpec(NamedTuple):
    """A layer's kind, and its numbers of input and output channels."""

    kind: str
    n_in: int
    n_out: int


def get_layer_specs(layers: Sequence[Layer]) -> tuple[LayerSpec, ...]:
    """Return the hashable description of a network that determines its execution plan."""
    return tuple(LayerSpec(kind, *kernel.shape[2:]) for kind, kernel, _ in layers)


def trim_head(layers: Sequence[Layer], n_classes: int) -> list[Layer]:
    """Return the layers without the head's padding channels."""
    kind, kernel, bias = layers[-1]
    return [*layers[:-1], Layer(kind, kernel[..., : 4 * n_classes], bias[: 4 * n_classes])]


def compute_levels(kinds: Sequence[str]) -> list[int]:
    """Return how often the resolution has been halved at the input and after each layer."""
    return np.cumsum([0, *(LAYER_GEOMETRY[kind].level_change for kind in kinds)]).tolist()


def is_valid_unet(layers: Sequence[Layer], n_inputs: int, n_classes: int) -> bool:
    """Return whether layers have the order and shapes that the unchecked compiled passes assume."""
    kinds = [layer.kind for layer in layers]
    if not (
        all(kind in LAYER_GEOMETRY for kind in kinds)
        and re.fullmatch("stem( plain| down)*( plain| up)* head", " ".join(kinds))
        and kinds.count("down") == kinds.count("up") < MAX_LEVELS
        and all(isinstance(array, np.ndarray) for layer in layers for array in layer[1:])
    ):
        return False
    n_in = n_inputs
    n_scores = math.ceil(4 * n_classes / CHANNEL_MULTIPLE) * CHANNEL_MULTIPLE
    widths: dict[int, int] = {}
    for (kind, kernel, bias), level in zip(layers, compute_levels(kinds)[1:], strict=True):
        size = LAYER_GEOMETRY[kind].kernel_size
        n_out = n_scores if kind == "head" else widths.setdefault(level, bias.size)
        has_expected_shapes = kernel.shape == (size, size, n_in, n_out) and bias.shape == (n_out,)
        if not (has_expected_shapes and kernel.size and n_out % CHANNEL_MULTIPLE == 0):
            return False
        n_in = n_out
    return True


def get_adjoint_kind(kind: str) -> str:
    """Return the kind of the result of `build_adjoint_layer`."""
    return {"down": "up", "up": "down"}.get(kind, "plain")


def build_adjoint_layer(layer: Layer) -> Layer:
    """Return the layer that backpropagates gradients through any layer but the stem."""
    kernel = layer.kernel.swapaxes(2, 3)
    kind = get_adjoint_kind(layer.kind)
    kernel = kernel[::-1, ::-1] if kind == "plain" else kernel
    return Layer(kind, kernel, np.zeros(kernel.shape[-1], layer.bias.dtype))


def interpolate_layers(
    first: Sequence[Layer], last: Sequence[Layer], fraction: float
) -> list[Layer]:
    """Return the weights at ``fraction``, from 0 to 1, of the way from ``first`` to ``last``."""
    return [
        Layer(
            a.kind,
            a.kernel + fraction * (b.kernel - a.kernel),
            a.bias + fraction * (b.bias - a.bias),
        )
        for a, b in zip(first, last, strict=True)
    ]
