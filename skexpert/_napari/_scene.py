"""Converting napari's layers to an estimator's samples."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from napari.layers import Layer
from napari.utils.transforms import Affine
from numpy.typing import ArrayLike, DTypeLike, NDArray

from .._core.image import Image
from .._core.lazy.regions import Region, get_region_shape, make_full_region, split_region
from .._core.runtime.optional_dependencies import import_optional
from .._core.typing import Array
from ..io import RegionArray, concatenate_arrays, map_pixels, permute_axes
from ._layers import (
    compute_affine,
    convert_calibration,
    get_level_data,
    get_level_shape,
    list_declared_axes,
    wrap_sample,
)
from ._reader import CHANNEL_NAME_KEY, SERIES_KEY

#: A layer with more pixels is predicted only where it is viewed, and stored compressed.
_MAX_DENSE_PIXELS = 2**27
#: The width and height in pixels of the tiles in which a section is predicted and stored.
TILE_SIZE = 1024
#: The shape of the blocks in which a large result is copied, sections first.
_STORAGE_BLOCK_SHAPE = (32, TILE_SIZE, TILE_SIZE)
#: The maximum distance in pixels between the corners of two layers that are on the same grid.
_GRID_TOLERANCE_PIXELS = 0.99


class View(NamedTuple):
    """The visible plane: its sample, its region in that sample, and the pixel at its center."""

    sample_index: int
    plane: Region
    center: tuple[int, ...]


class Scene:
    """A snapshot of image layers, as the channels of samples. No pixel is read until needed.

    Parameters
    ----------
    layers : sequence of napari.layers.Image
        The channels.
    axes : str
        A letter for each of the layers' axes: T for separate samples, Z, C for channels, Y and X.
    level : int
        The resolution level of multiscale layers.

    Attributes
    ----------
    shape : tuple of int
        The shape of a layer, without an RGB axis.
    spatial_shape : tuple of int
        The shape of a sample.
    sample_count : int
    has_time : bool
        Whether the samples are time points.
    series : int or None
        The index of the layers' series, if their file has several.
    is_large : bool
        Whether dense results would take too much memory.
    spacing, unit
        As for an `Image`.
    level_factors : ndarray
        The size of a pixel along each axis, in pixels of the finest level.
    transform_options : dict
        The layer arguments that align a layer of ``shape`` with the images.
    """

    def __init__(self, layers: Sequence[Layer], axes: str, level: int) -> None:
        first = layers[0]
        self.axes = axes
        self.name = first.name
        self.shape = get_level_shape(first, level)
        self._units = first.units
        self._spatial_axes = [index for index, letter in enumerate(axes) if letter in "ZYX"]
        self.spatial_shape = tuple(self.shape[axis] for axis in self._spatial_axes)
        self.sample_count = self.shape[0] if "T" in axes else 1
        self.has_time = "T" in axes and list_declared_axes(first)[0] == "T"
        self.series = first.metadata.get(SERIES_KEY)
        self.is_large = math.prod(self.shape) > _MAX_DENSE_PIXELS
        self._affine = compute_affine(first, level)
        for layer in layers[1:]:
            self._check_grid(layer, level, len(axes))
        self._arrays = [(get_level_data(layer, level), layer.rgb) for layer in layers]
        self._layer_names = [layer.name for layer in layers]
        self._stored_names = [layer.metadata.get(CHANNEL_NAME_KEY) for layer in layers]
        steps = np.linalg.norm(self._affine[:-1, :-1], axis=0)
        self.spacing, self.unit = convert_calibration(
            [steps[axis] for axis in self._spatial_axes],
            [first.units[axis] for axis in self._spatial_axes],
        )
        self.level_factors = factors = np.divide(get_level_shape(first, 0), self.shape)
        orientation = {"rotate": first.rotate, "shear": first.shear}
        self.transform_options = {
            **orientation,
            "scale": first.scale * factors,
            "translate": Affine(first.scale, first.translate, **orientation)((factors - 1) / 2),
            "affine": first.affine.affine_matrix.copy(),
            "units": first.units,
            "axis_labels": first.axis_labels,
        }

    def has_same_image(self, other: Scene) -> bool:
        """Return whether ``other`` has the same arrays, axes, calibration and channel names."""

        def get_identity(scene: Scene) -> tuple[Any, ...]:
            array_ids = [id(data) for data, _ in scene._arrays]
            return array_ids, scene.axes, scene.spacing, scene.unit, scene._stored_names

        return get_identity(self) == get_identity(other)

    def get_image(self, sample_index: int, expected_names: Sequence[str] | None = None) -> Image:
        """Return one sample, without the alpha channel of RGBA layers.

        Its channels have their layers' names if those include all ``expected_names``, and
        otherwise the names from their file, if there are any. If all ``expected_names`` occur, the
        sample has only those channels, in that order.
        """
        parts = [
            wrap_sample(data, self.axes + ("C" if is_rgb else ""), sample_index, is_rgb)
            for data, is_rgb in self._arrays
        ]
        names = self._get_channel_names(sum(part.shape[-1] for part in parts), expected_names)
        if names and expected_names and _includes_names(names, expected_names):
            # Selecting layers here is far cheaper than selecting channels of the lazy result.
            folded_names = [name.casefold() for name in names]
            parts = [
                parts[names.index(name) if name in names else folded_names.index(name.casefold())]
                for name in expected_names
            ]
            names = tuple(expected_names)
        ndim = len(self._spatial_axes)
        data = concatenate_arrays(parts, ndim)
        if data.shape[-1] == 1:
            data = permute_axes(data, range(ndim))
            return Image(data, self.spacing, self.unit, channel_names=names)
        return Image(data, self.spacing, self.unit, -1, channel_names=names)

    def get_scribbles(self, layer: Layer) -> list[RegionArray]:
        """Return each sample's scribbles, with the maximum over a channel axis."""
        # napari shows a layer that lacks the first axis at every position along it.
        axes = self.axes.removeprefix("C") if layer.ndim < len(self.axes) else self.axes
        self._check_grid(layer, 0, len(axes))
        merge_channels = partial(np.max, axis=-1, keepdims=True) if "C" in axes else np.asarray
        data = get_level_data(layer, 0)
        samples = (wrap_sample(data, axes, index, False) for index in range(self.sample_count))
        spatial_axes = range(len(self._spatial_axes))
        return [permute_axes(map_pixels(merge_channels, item), spatial_axes) for item in samples]

    def get_layer_index(self, sample_index: int, region: Region) -> tuple[slice, ...]:
        """Return the index into a layer of a sample's ``region``, in all channels."""
        spans = dict(zip("ZYX"[-len(region) :], region, strict=True))
        spans["T"] = slice(sample_index, sample_index + 1)
        axis_lengths = zip(self.axes, self.shape, strict=True)
        return tuple(spans.get(axis, slice(0, length)) for axis, length in axis_lengths)

    def get_result_sample(self, array: Array, sample_index: int) -> RegionArray:
        """Return one sample of a result of `allocate_array`, with only its spatial axes."""
        channels = wrap_sample(array, self.axes, sample_index, False)
        first_channel = map_pixels(partial(np.take, indices=[0], axis=-1), channels)
        return permute_axes(first_channel, range(len(self._spatial_axes)))

    def store_result(self, array: Any, sample_index: int, region: Region, values: NDArray) -> None:
        """Write a sample's ``region`` to a result of `allocate_array`, in all channels."""
        index = self.get_layer_index(sample_index, region)
        shape = get_region_shape(index)
        axis_lengths = zip(self.axes, shape, strict=True)
        single_channel_shape = [1 if axis == "C" else length for axis, length in axis_lengths]
        array[index] = np.broadcast_to(values.reshape(single_channel_shape), shape)

    def list_storage_regions(self) -> list[Region]:
        """Return the regions in which to write a sample's result: one, unless it is large."""
        region = make_full_region(self.spatial_shape)
        block_shape = _STORAGE_BLOCK_SHAPE[-len(region) :]
        return split_region(region, block_shape) if self.is_large else [region]

    def allocate_array(self, dtype: DTypeLike) -> Any:
        """Return writable zeros of ``shape``: for a large scene, as a compressed Zarr array."""
        if not self.is_large:
            return np.zeros(self.shape, dtype)
        zarr = import_optional("zarr", "A large layer")
        tile_shape = [min(length, TILE_SIZE) for length in self.shape[-2:]]
        chunks = (*[1] * (len(self.shape) - 2), *tile_shape)
        return zarr.zeros(self.shape, chunks=chunks, dtype=dtype)

    def get_view(self, viewer: Any) -> View:
        """Return the plane that ``viewer`` shows; in 3-D display, the section of its slider."""
        dims = viewer.dims
        ndim = len(self.shape)
        point = np.array(dims.point, float)
        if dims.ndisplay == 2:
            point[list(dims.displayed)] = viewer.scene.camera.center[-2:]
        pixel = self.find_nearest_pixel(viewer, point)
        displayed_axes = [axis + ndim - dims.ndim for axis in dims.displayed[-2:]]
        plane = tuple(
            slice(0, self.shape[axis])
            if axis in displayed_axes
            else slice(pixel[axis], pixel[axis] + 1)
            for axis in self._spatial_axes
        )
        sample_index = pixel[0] if "T" in self.axes else 0
        return View(sample_index, plane, tuple(pixel[axis] for axis in self._spatial_axes))

    def find_nearest_pixel(self, viewer: Any, point: ArrayLike) -> list[int]:
        """Return the layer index of the pixel nearest to a point in ``viewer``'s world."""
        ndim = len(self.shape)
        point = np.append(np.zeros(ndim), point)[-ndim:]
        point *= self._compute_unit_factors(viewer.layers.extent.units, ndim)
        coordinates = np.linalg.solve(self._affine, [*point, 1])[:-1]
        return np.rint(coordinates).clip(0, np.subtract(self.shape, 1)).astype(int).tolist()

    def convert_to_world(self, viewer: Any, coordinates: NDArray) -> NDArray[np.float64]:
        """Convert rows of layer ``coordinates`` to the last axes of ``viewer``'s world."""
        points = coordinates @ self._affine[:-1, :-1].T + self._affine[:-1, -1]
        return points / self._compute_unit_factors(viewer.layers.extent.units, len(self.shape))

    def align_layer(self, layer: Layer) -> None:
        """Give a layer of the scene's shape the transform of the images."""
        for name, value in self.transform_options.items():
            setattr(layer, name, value)

    def _get_channel_names(
        self, channel_count: int, expected_names: Sequence[str] | None
    ) -> tuple[str, ...] | None:
        """Return a distinct name for each channel, or None if the layers do not supply them."""
        names = self._stored_names
        if expected_names and _includes_names(self._layer_names, expected_names):
            names = self._layer_names
        is_complete = all(names) and len(names) == len(set(names)) == channel_count
        return tuple(names) if is_complete else None

    def _compute_unit_factors(self, units: Sequence[Any] | None, ndim: int) -> NDArray[np.float64]:
        """Return the factors that convert ``units`` to the scene's, for the last ``ndim`` axes."""
        factors = np.ones(ndim)
        unit_pairs = zip((units or ())[::-1], self._units[::-1], strict=False)
        for offset, (unit, scene_unit) in enumerate(unit_pairs):
            if unit.is_compatible_with(scene_unit):
                factors[-1 - offset] = (1 * unit).m_as(scene_unit)
        return factors

    def _check_grid(self, layer: Layer, level: int, ndim: int) -> None:
        """Raise ValueError unless ``layer`` is on the grid of the scene's last ``ndim`` axes."""
        shape = get_level_shape(layer, level)
        if shape != self.shape[-ndim:]:
            raise ValueError(
                f"'{layer.name}' has the shape {shape}, but '{self.name}' has {self.shape} at the "
                "chosen resolution."
            )
        corner_indices = itertools.product(*((0, length - 1) for length in shape))
        corners = np.array([(*corner, 1) for corner in corner_indices]).T
        scene_affine = self._affine[-ndim - 1 :, -ndim - 1 :]
        unit_conversion = np.diag([*self._compute_unit_factors(layer.units, ndim), 1])
        layer_affine = unit_conversion @ compute_affine(layer, level)
        displacements = np.linalg.solve(scene_affine, layer_affine @ corners) - corners
        if np.abs(displacements).max() > _GRID_TOLERANCE_PIXELS:
            raise ValueError(
                f"'{layer.name}' is not aligned with '{self.name}'. Give it the same scale, "
                "translation and rotation."
            )


def _includes_names(names: Sequence[str], expected_names: Sequence[str]) -> bool:
    """Return whether each of ``expected_names`` is among ``names``, regardless of case."""
    return {name.casefold() for name in names}.issuperset(map(str.casefold, expected_names))
