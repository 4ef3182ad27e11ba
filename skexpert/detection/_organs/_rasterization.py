"""Rasterizing meshes to label images."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from ..._core.lazy.regions import Region, convert_to_local, get_region_shape, intersect_regions
from ..._core.lazy.tiling import LazyArray
from ._meshes import Mesh, voxelize_mesh


class LabelCrop(NamedTuple):
    """The ``region`` that holds the object, of a label image of ``shape``."""

    #: 0 for the background, and ``k + 1`` inside surface ``k``.
    codes: NDArray
    region: Region
    shape: tuple[int, ...]
    spacing: NDArray

    def embed_values(self, values: NDArray, fill_value: NDArray) -> LazyArray:
        """Return a lazy image with ``values`` (*codes.shape, n_channels) in ``region``.

        Elsewhere it has ``fill_value``, with shape (n_channels,).
        """

        def compute_block(region: Region) -> NDArray:
            block = np.full((*get_region_shape(region), len(fill_value)), fill_value, values.dtype)
            intersection = intersect_regions(region, self.region)
            if min(get_region_shape(intersection)) > 0:
                block[convert_to_local(intersection, region)] = values[
                    convert_to_local(intersection, self.region)
                ]
            return block

        halo = (0,) * len(self.shape)
        return LazyArray(compute_block, (*self.shape, len(fill_value)), halo, dtype=values.dtype)

    def close_gaps(self, code: int, other: int, gap: float) -> None:
        """Assign ``code`` to background between it and ``other``, up to ``gap`` mm wide."""
        for axis, max_width in enumerate((gap // self.spacing).astype(int)):
            layers = np.moveaxis(self.codes, axis, 0)
            for width in range(1, min(max_width, len(layers) - 2) + 1):
                n = len(layers) - width - 1
                previous_layer, *inner_layers, next_layer = (
                    layers[i : i + n] for i in range(width + 2)
                )
                is_gap = (previous_layer == code) & (next_layer == other) | (
                    previous_layer == other
                ) & (next_layer == code)
                is_gap &= ~np.any(inner_layers, axis=0)
                for layer in inner_layers:
                    layer[is_gap] = code

    def compute_probabilities(self, n_codes: int, width: float) -> NDArray:
        """Return a softmax over the codes of minus their distances, in units of ``width`` mm."""
        weights = np.zeros((*self.codes.shape, n_codes), np.float32)
        for code in np.unique(self.codes):
            distances = ndimage.distance_transform_edt(self.codes != code, self.spacing)
            weights[..., code] = np.exp(-np.minimum(distances / width, 40))
        return weights / weights.sum(axis=-1, keepdims=True)


def rasterize_meshes(
    meshes: Sequence[Mesh],
    order: NDArray,
    shape: tuple[int, ...],
    spacing: NDArray,
    margin: float,
) -> LabelCrop:
    """Fill ``meshes`` in ``order``, in a region that extends ``margin`` millimeters beyond them."""
    points = np.concatenate([mesh.vertices for mesh in meshes])
    start = np.floor((points.min(axis=0) - margin) / spacing).clip(0, np.subtract(shape, 1))
    stop = np.ceil((points.max(axis=0) + margin) / spacing + 1).clip(start + 1, shape)
    codes = np.zeros((stop - start).astype(int), np.uint8)
    for k in order:
        vertices, faces = meshes[k]
        codes[voxelize_mesh(Mesh(vertices / spacing - start, faces), codes.shape)] = k + 1
    region = tuple(slice(int(a), int(b)) for a, b in zip(start, stop, strict=True))
    return LabelCrop(codes, region, shape, spacing)
