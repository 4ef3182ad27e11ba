"""Selecting sections of a stack, and converting between stacks and 2-D images."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from ..._core import geometry
from ..._core.image import Image
from .._assembly import get_frame
from .discovery import SampleFiles
from .errors import SECTIONS, Parameter, SampleSelectionError

type SectionSelection = int | slice | range | Sequence[int | slice | range]


def is_stack(image: Image) -> bool:
    """Return whether ``image`` has three spatial axes."""
    return len(image.spatial_shape) == 3


def split_sections(image: Image) -> list[Image]:
    """Return the sections of a stack as 2-D images; a 2-D image is its only section."""
    if not is_stack(image):
        return [image]
    select = get_frame if image.time_axis else geometry.select_sections
    return [select(image, index) for index in range(len(image))]


def convert_to_stack(image: Image) -> Image:
    """Return a 2-D image as an uncalibrated stack of one section, and a stack unchanged."""
    if is_stack(image):
        return image
    return Image(
        image[np.newaxis], channel_axis=image.channel_axis, channel_names=image.channel_names
    )


def check_section_ranges(
    sections: SectionSelection | None, name: str = "sections"
) -> list[slice] | None:
    """Validate the parameter ``name``, and return it as slices with an explicit start."""
    if sections is None:
        return None
    items: Any = sections if isinstance(sections, list | tuple) else [sections]
    ranges = [_convert_to_slice(item) for item in items]
    if not ranges or None in ranges:
        raise ValueError(
            f"{name} must be a non-negative index, a non-empty slice or range with step 1, or a "
            f"list of those; got {sections!r}."
        )
    return [selection for selection in ranges if selection]


def _convert_to_slice(item: object) -> slice | None:
    """Return an index, slice or range as a slice, or None if it is not a valid selection."""
    if isinstance(item, Integral):
        item = slice(int(item), int(item) + 1)
    if not isinstance(item, slice | range) or item.step not in (None, 1):
        return None
    start = item.start or 0
    is_empty = item.stop is not None and item.stop <= start
    return None if start < 0 or is_empty else slice(start, item.stop)


def select_files[T](
    items: Sequence[T], first_image: Image, sections: list[slice] | None
) -> tuple[list[T], list[slice] | None]:
    """Apply ``sections`` to ``items``, one per file, if ``first_image`` is 2-D.

    Return the selected items, and the ranges that remain to be applied to each stack.
    """
    if sections is None or is_stack(first_image):
        return list(items), sections
    _check_bounds(sections, len(items), f"there are only {len(items)} 2-D images")
    return [item for selection in sections for item in items[selection]], None


def select_ranges(image: Image, sections: list[slice] | None, files: SampleFiles) -> list[Image]:
    """Return each range of ``sections`` as a separate stack, or ``[image]`` if it is None."""
    if sections is None:
        return [image]
    stack = convert_to_stack(image)
    _check_bounds(sections, len(stack), f"{files} has only {len(stack)} sections")
    return [geometry.select_sections(stack, selection) for selection in sections]


def select_indices(
    ranges: list[slice] | None, length: int, parameter: Parameter, length_description: str
) -> list[int]:
    """Return the indices below ``length`` that the ``ranges`` of ``parameter`` select."""
    if ranges is None:
        return list(range(length))
    _check_bounds(ranges, length, length_description, parameter)
    return [index for selection in ranges for index in range(length)[selection]]


def _check_bounds(
    ranges: list[slice], length: int, length_description: str, parameter: Parameter = SECTIONS
) -> None:
    """Raise `SampleSelectionError` if ``ranges`` includes an index of ``length`` or more."""
    last_index = max((selection.stop or selection.start + 1) - 1 for selection in ranges)
    if last_index >= length:
        raise SampleSelectionError(
            t"{parameter} includes the index {last_index}, but {length_description}, "
            t"counted from 0."
        )
