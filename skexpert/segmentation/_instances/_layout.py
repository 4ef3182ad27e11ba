"""The pixel grid on which the network works, and the axis along which a volume has sections."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._core.anisotropy import estimate_relative_spacing
from ..._core.image import Image
from ..._core.lazy.file_arrays import get_channel_array
from ..._core.lazy.operations import cache_array
from ..._core.lazy.resampling import resize_array
from .._postprocessing._agglomeration import find_section_axis
from ._examples import UNLABELED, Example
from ._targets import ObjectGeometry, choose_scale, iter_neighbor_slices

#: A volume is annotated section by section if this fraction of the labeled pixels' neighbors along
#: one axis is unlabeled, and under half as many along the others.
_MIN_UNLABELED_NEIGHBOR_FRACTION = 0.4


class WorkingGrid(NamedTuple):
    """The network's grid, relative to images at the fitted spacing. Saved models store the names.

    Attributes
    ----------
    spacing : tuple of float
        The images' spacing, in units of its smallest component.
    section_axis : int or None
        The axis across which a volume's objects are linked, after they are found in each section.
    scale : float
        The magnification of the finest axis.
    """

    spacing: tuple[float, ...]
    section_axis: int | None
    scale: float = 1.0

    @property
    def is_planar(self) -> bool:
        return len(self.spacing) == 2 or self.section_axis is not None

    @property
    def zoom(self) -> NDArray:
        """The magnification of each axis. Pixels that are coarse already are not reduced."""
        zoom = np.minimum(self.scale * np.array(self.spacing), max(self.scale, 1))
        if self.section_axis is not None:
            zoom[self.section_axis] = 1
        return zoom

    @property
    def working_spacing(self) -> tuple[float, ...]:
        """The spacing of the network's pixels, in units of the smallest one within a section."""
        spacing = self.spacing / self.zoom
        in_plane = spacing if self.section_axis is None else np.delete(spacing, self.section_axis)
        return tuple((spacing / in_plane.min()).tolist())

    def view_as_stack(self, array: NDArray) -> NDArray:
        """Return a view of an image's array with three spatial axes, sections first."""
        if len(self.spacing) == 2:
            return array[np.newaxis]
        return np.moveaxis(array, self.section_axis or 0, 0)

    def view_as_image(self, stack: NDArray) -> NDArray:
        """Invert `view_as_stack`."""
        return stack[0] if len(self.spacing) == 2 else np.moveaxis(stack, 0, self.section_axis or 0)

    def order_as_stack(self, lengths: Sequence[float]) -> tuple[float, ...]:
        """Return a pixel's lengths in the order of `view_as_stack`. A section has thickness 1."""
        ordered = [float(length) for length in (1, *lengths)[-3:]]
        thickness = ordered.pop(self.section_axis or 0)
        return 1.0 if self.is_planar else thickness, *ordered

    def get_geometry(self, spacing: Sequence[float]) -> ObjectGeometry:
        """Return how to measure objects whose pixels have the relative ``spacing``."""
        return ObjectGeometry(self.order_as_stack(spacing), self.is_planar)

    def compute_pixel_lengths(
        self, working_shape: Sequence[int], shape: Sequence[int]
    ) -> tuple[float, ...]:
        """Return a pixel's lengths, in working pixels, once ``working_shape`` becomes ``shape``."""
        return self.order_as_stack(np.divide(working_shape, shape) * self.working_spacing)

    def resize_image(self, image: Image, factor: float = 1) -> Image:
        """Resample ``image`` lazily to this grid, magnified by ``factor`` within any sections."""
        zoom = self.zoom * [1 if a == self.section_axis else factor for a in range(len(self.zoom))]
        shape = np.maximum(np.rint(zoom * image.spatial_shape), 1).astype(int).tolist()
        data = cache_array(resize_array(get_channel_array(image), shape))
        return Image(data, self.working_spacing, channel_axis=-1, normalized=image.normalized)


def choose_working_grid(
    images: Sequence[Image], examples: Sequence[Example], scale: float | str
) -> WorkingGrid:
    """Resolve the parameter ``scale``, and find whether volumes consist of sections."""
    annotated = [image for image in images if image.spacing] or [e.image for e in examples]
    spacing = estimate_relative_spacing(annotated)
    section_axis = find_section_axis(spacing)
    if len(spacing) == 3 and section_axis is None:
        section_axis = _find_annotated_axis(examples)
    grid = WorkingGrid(spacing, section_axis)
    if isinstance(scale, str):
        id_arrays = [grid.view_as_stack(example.ids) for example in examples]
        scale = choose_scale(id_arrays, grid.get_geometry(spacing))
    return grid._replace(scale=float(scale))


def _find_annotated_axis(examples: Sequence[Example]) -> int | None:
    """Return the axis along which only separate sections are annotated, if there is one."""
    fractions = np.zeros(3)
    labeled_count = 0
    for _, ids in examples:
        is_labeled = ids != UNLABELED
        labeled_count += np.count_nonzero(is_labeled)
        for axis in range(3):
            for pixels, neighbors in iter_neighbor_slices([axis]):
                fractions[axis] += np.count_nonzero(is_labeled[pixels] & ~is_labeled[neighbors])
    _, second, largest = np.sort(fractions / (2 * labeled_count))
    if largest >= max(_MIN_UNLABELED_NEIGHBOR_FRACTION, 2 * second):
        return int(fractions.argmax())
    return None
