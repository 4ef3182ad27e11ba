"""The world coordinates of an image, and reorientation by axis permutations and flips.

An orientation has one letter per spatial axis, for the direction in which the index increases in
NIfTI's world coordinates: R or L along x, A or P along y, S or I along z.
"""

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .exceptions import SampleError, SampleWarning
from .image import Image, Spacing
from .units import convert_length, get_unit_symbol

#: Per world axis, the letters of its positive and its negative direction.
_DIRECTION_LETTERS = ("RL", "AP", "SI")
_WORLD_AXIS_BY_LETTER = {
    letter: axis for axis, letters in enumerate(_DIRECTION_LETTERS) for letter in letters
}
#: An axis whose spacing is at least this many times that of both others is the section axis.
_THICK_SECTION_RATIO = 1.5
#: Two grids are equal if their corners are at most this many pixels apart.
_GRID_TOLERANCE_PIXELS = 0.1
#: The relative difference up to which the spacings of two images without affines are equal.
_SPACING_TOLERANCE = 0.01

#: ``permute_axes(data, order, flipped_axes)`` transposes ``data``, then flips some of the new axes.
type PermuteAxes = Callable[[Any, Sequence[Any], Sequence[int]], Any]


def make_grid_affine(spacing: Spacing, origin: Sequence[float] | float = 0) -> NDArray:
    """Return the affine of an axis-aligned grid; ``spacing`` and ``origin`` are sections first."""
    ndim = len(spacing)
    affine = np.diag([*spacing, 1.0])
    affine[:ndim, ndim] = origin
    return affine[[*reversed(range(ndim)), ndim]]


def get_grid_origin(image: Image) -> NDArray | None:
    """Return the origin, sections first, if ``image.affine`` has `make_grid_affine`'s form."""
    if image.affine is None:
        return None
    ndim = len(image.spatial_shape)
    matrix = get_volume_affine(image)[ndim - 1 :: -1, 3 - ndim :]
    linear = matrix[:, :ndim]
    steps = np.diag(linear)
    is_diagonal = np.allclose(linear / np.abs(linear).max(), np.diag(steps) / max(steps))
    return matrix[:, ndim] if is_diagonal and min(steps) > 0 else None


def get_volume_affine(image: Image) -> NDArray:
    """Return the 4 x 4 affine from (section, row, column); a 2-D image counts as one section."""
    assert image.affine is not None
    if len(image.spatial_shape) == 3:
        return image.affine
    affine = image.affine
    if len(affine) == 3:
        affine = np.eye(4)
        affine[np.ix_([0, 1, 3], [0, 1, 3])] = image.affine
    return affine[:, [2, 0, 1, 3]]


def convert_to_volume(image: Image, permute_axes: PermuteAxes) -> Image:
    """Return a 2-D image as a one-section stack, whose thickness is its affine's or one pixel."""
    if len(image.spatial_shape) == 3:
        return image
    affine = None if image.affine is None else get_volume_affine(image)
    thickness = min(image.spacing or (1.0,))
    if affine is not None:
        thickness = float(np.linalg.norm(affine[:3, 0]))
    spacing = image.spacing and (thickness, *image.spacing)
    data = permute_axes(image.data, [None, *range(image.ndim)], ())
    return image.replace(data=data, spacing=spacing, affine=affine)


def get_section_affine(affine: NDArray) -> NDArray:
    """Return the affine of the first section of a stack that has ``affine``."""
    return affine[:, [1, 2, 0, 3]]


def select_sections(stack: Image, index: slice | int) -> Image:
    """Return ``stack[index]`` as an Image that keeps its world coordinates; 2-D for an integer."""
    start = index if isinstance(index, int) else index.start or 0
    affine = stack.affine
    if affine is None and stack.spacing and start and isinstance(index, slice):
        affine = make_grid_affine(stack.spacing)
    if affine is not None:
        affine = np.array(affine)
        affine[:, 3] += start * affine[:, 0]
    if isinstance(index, slice):
        return stack.replace(data=stack.data[index], affine=affine)
    return stack.replace(
        data=stack.data[index],
        spacing=stack.spacing and stack.spacing[1:],
        affine=None if affine is None else get_section_affine(affine),
    )


def recalibrate_image(image: Image, spacing: Sequence[float] | float, unit: str | None) -> Image:
    """Set the ``spacing`` and ``unit`` of ``image``. Its affine keeps its directions and origin."""
    ndim = len(image.spatial_shape)
    image = image.replace(spacing=spacing)
    affine = image.affine
    if affine is not None:
        affine = _convert_affine_unit(affine, image.unit, unit)
        lengths = np.linalg.norm(affine[:-1, :ndim], axis=0)
        if not np.allclose(lengths, np.array(image.spacing), rtol=1e-6, atol=0):
            affine[:-1, :ndim] *= np.array(image.spacing) / lengths
    return image.replace(unit=unit, affine=affine)


def check_affine(affine: NDArray) -> None:
    """Raise ValueError if ``affine`` is singular or not finite."""
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:-1, :-1]) < len(affine) - 1:
        raise ValueError(f"its affine, {affine[:-1].tolist()}, is singular or not finite")


def get_orientation(image: Image) -> str:
    """Return the nearest orientation of a stack's axes, or of a 2-D image's normal and axes."""
    linear = get_volume_affine(image)[:3, :3]
    directions = (linear / np.linalg.norm(linear, axis=0)).T

    def score_assignment(axes: tuple[int, ...]) -> tuple[float, list[float]]:
        # Ties at 45 degrees are broken by the directions, not by the order of the array's axes.
        assigned = directions[list(axes)]
        positive = (assigned * np.sign(np.diag(assigned))[:, np.newaxis]).round(4)
        return round(float(np.trace(positive)), 4), positive.ravel().tolist()

    world_axes = np.argsort(max(itertools.permutations(range(3)), key=score_assignment))
    return "".join(
        _DIRECTION_LETTERS[axis][int(direction[axis] < 0)]
        for axis, direction in zip(world_axes, directions, strict=True)
    )


def get_standard_orientation(image: Image) -> str:
    """Return ``"SAR"``, with the letter of a thick-section axis, if any, moved to the front."""
    steps = np.linalg.norm(get_volume_affine(image)[:3, :3], axis=0)
    if len(image.spatial_shape) == 2 or steps.max() < _THICK_SECTION_RATIO * np.sort(steps)[1]:
        return "SAR"
    section_letter = "RAS"[_WORLD_AXIS_BY_LETTER[get_orientation(image)[steps.argmax()]]]
    return section_letter + "SAR".replace(section_letter, "")


def _transpose_and_flip(data: Any, order: Sequence[int], flipped_axes: Sequence[int]) -> Any:
    """Implement `PermuteAxes` for NumPy and Dask arrays."""
    index = tuple(np.s_[:: -1 if axis in flipped_axes else 1] for axis in range(data.ndim))
    return data.transpose(order)[index]


def reorient_image(
    image: Image, orientation: str, permute_axes: PermuteAxes = _transpose_and_flip
) -> Image:
    """Permute and flip the axes of ``image`` to ``orientation``, preserving world coordinates."""
    ndim = len(image.spatial_shape)
    current = get_orientation(image)[-ndim:]
    world_axes = [_WORLD_AXIS_BY_LETTER[letter] for letter in current]
    target = "".join(
        letter for letter in orientation if _WORLD_AXIS_BY_LETTER[letter] in world_axes
    )
    if target == current:
        return image
    order = [world_axes.index(_WORLD_AXIS_BY_LETTER[letter]) for letter in target]
    flipped_axes = [axis for axis, source in enumerate(order) if target[axis] != current[source]]
    affine = np.array(image.affine)
    affine[:, :ndim] = affine[:, order]
    for axis in flipped_axes:
        affine[:, -1] += (image.shape[order[axis]] - 1) * affine[:, axis]
        affine[:, axis] *= -1
    return image.replace(
        data=permute_axes(image.data, [*order, *range(ndim, image.ndim)], flipped_axes),
        spacing=image.spacing and tuple(image.spacing[axis] for axis in order),
        affine=affine + 0.0,  # Removes negative zeros.
    )


def restore_file_orientation(
    image: Image, permute_axes: PermuteAxes = _transpose_and_flip
) -> Image:
    """Reorient ``image`` to its ``file_orientation``, if it has that and an affine."""
    if image.affine is None or image.file_orientation is None:
        return image
    return reorient_image(image, image.file_orientation, permute_axes)


def align_by_stored_pixels(
    reference: Image, image: Image, permute_axes: PermuteAxes = _transpose_and_flip
) -> Image:
    """Put ``image`` on the grid of ``reference``, given that their files match pixel by pixel."""
    image = restore_file_orientation(image, permute_axes)
    stored_reference = restore_file_orientation(reference, permute_axes)
    ndim = len(reference.spatial_shape)
    if reference.affine is None or len(image.spatial_shape) > ndim:
        return image
    if ndim == 3:
        image = convert_to_volume(image, permute_axes)
    image = image.replace(
        affine=stored_reference.affine,
        unit=reference.unit,
        file_orientation=reference.file_orientation,
        file_geometry=reference.file_geometry,
    )
    return reorient_image(image, get_orientation(reference), permute_axes)


def align_to_grid_of(
    reference: Image,
    image: Image,
    names: tuple[str, str],
    permute_axes: PermuteAxes = _transpose_and_flip,
) -> Image:
    """Reorient ``image`` like ``reference``, and raise `SampleError` if their grids then differ.

    ``names`` are those of ``reference`` and ``image`` in messages. An image of another shape is
    returned unchecked, for the caller to reject or crop.
    """
    reference_geometry = reference.file_geometry
    image_geometry = image.file_geometry
    if (
        reference_geometry
        and image_geometry
        and reference_geometry.overrides_affines(image_geometry)
    ):
        return align_by_stored_pixels(reference, image, permute_axes)
    if len(reference.spatial_shape) != len(image.spatial_shape):
        return image
    if reference.affine is None or image.affine is None:
        _check_grids_without_affines(reference, image, names)
        return image
    image = reorient_image(image, get_orientation(reference), permute_axes)
    if image.spatial_shape != reference.spatial_shape:
        return image
    shape = (1, *reference.spatial_shape)[-3:]
    corner_indices = itertools.product(*((0, length - 1) for length in shape))
    corners = np.array([(*corner, 1) for corner in corner_indices]).T
    affine = _convert_affine_unit(get_volume_affine(image), image.unit, reference.unit)
    mapped_corners = np.linalg.solve(get_volume_affine(reference), affine @ corners)
    distance = np.abs(mapped_corners - corners).max()
    if distance > _GRID_TOLERANCE_PIXELS:
        reference_name, name = names
        raise SampleError(
            f"{name} does not lie on the grid of {reference_name}: by their affines (origin, "
            f"spacing and direction) their corners are up to {distance:.3g} pixels apart.",
            name,
        )
    return image


def _check_grids_without_affines(reference: Image, image: Image, names: tuple[str, str]) -> None:
    """Raise `SampleError` if only one image was reoriented, and warn if the spacings differ."""
    reference_name, name = names
    for candidate, candidate_name, other_name in (
        (reference, reference_name, name),
        (image, name, reference_name),
    ):
        if candidate.affine is None:
            continue
        if candidate.file_orientation not in (None, get_orientation(candidate)):
            raise SampleError(
                f"{candidate_name} was reoriented when it was read, but {other_name} has no "
                "affine, so it cannot be reoriented to match. If the two files match pixel by "
                "pixel, read both with reorient=False.",
                name,
            )
    if not (reference.spacing and image.spacing):
        return
    if not (get_unit_symbol(reference.unit) and get_unit_symbol(image.unit)):
        return
    ratios = [
        convert_length(length, image.unit, reference.unit) / reference_length
        for length, reference_length in zip(
            image.spacing[::-1], reference.spacing[::-1], strict=False
        )
        if length != 1  # Programs write 1 for an unknown length.
    ]
    if any(abs(ratio - 1) > _SPACING_TOLERANCE for ratio in ratios):
        message = (
            f"{name} has the spacing {image.spacing} {image.unit}, but {reference_name} has "
            f"{reference.spacing} {reference.unit}, which is used. Check that they belong together."
        )
        warnings.warn(SampleWarning(message, name), stacklevel=2)


def _convert_affine_unit(affine: NDArray, unit: str | None, target_unit: str | None) -> NDArray:
    """Return a copy of ``affine``, converted to ``target_unit`` if both units are known lengths."""
    affine = np.array(affine)
    if get_unit_symbol(unit) and get_unit_symbol(target_unit):
        affine[:-1] *= convert_length(1, unit, target_unit)
    return affine
