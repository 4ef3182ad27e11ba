"""Assembling the pixels and metadata of files into a calibrated Image."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._core import geometry
from .._core.image import Image, TimeAxis
from .._core.typing import Array
from ._channel_names import filter_channel_names
from ._pixel_values import expand_to_rgb
from ._raster import Raster
from ._region_arrays import (
    concatenate_arrays,
    permute_axes,
    select_index,
    select_range,
    stack_arrays,
)


def align_to_reference(
    image: Image, other: Image, names: tuple[str, str], by_pixel: bool = False
) -> Image:
    """Reorient ``other`` to the grid of ``image``. Both must be as the readers returned them.

    With ``by_pixel``, or unless both have affines, their files are matched pixel by pixel.
    ``names`` identifies the two images in errors.
    """
    if not by_pixel and image.affine is not None and other.affine is not None:
        return geometry.align_to_grid_of(image, other, names, permute_axes)
    if not by_pixel:  # This only compares the spacings.
        stored_image, stored_other = (
            geometry.restore_file_orientation(item, permute_axes).replace(affine=None)
            for item in (image, other)
        )
        geometry.align_to_grid_of(stored_image, stored_other, names)
    return geometry.align_by_stored_pixels(image, other, permute_axes)


def concatenate_channels(images: list[Image], files: list[Path]) -> Image:
    """Concatenate the channels of ``images`` on the grid of the first. ``files`` name them."""
    first, *others = images
    if not others:
        return first
    arrays = [first.data]
    for other, file in zip(others, files[1:], strict=True):
        other = align_to_reference(first, other, (str(files[0]), str(file)))
        if other.spatial_shape != first.spatial_shape:
            raise ValueError(
                f"The channels of an image have one shape, but {files[0]} has "
                f"{first.spatial_shape} and {file} has {other.spatial_shape}."
            )
        arrays.append(other.data)
    data = concatenate_arrays(arrays, first.ndim - 1)
    names = [name for image in images for name in image.channel_names or ()]
    return first.replace(data=data, channel_names=filter_channel_names(names, data.shape[-1]))


def build_image(raster: Raster, data: Array, reorient: bool) -> Image:
    """Calibrate and reorient (sections, Y, X, channels). A single section becomes a 2-D image."""
    spacing: Any = raster.pixel_size and (raster.section_step or 1.0, *raster.pixel_size)
    affine = raster.affine
    if affine is None and spacing and raster.origin and any(raster.origin):
        affine = geometry.make_grid_affine(spacing, raster.origin)
    if affine is not None:
        geometry.check_affine(affine)
    names = filter_channel_names(raster.channel_names, data.shape[-1])
    image = Image(data, spacing, spacing and raster.unit, -1, affine, channel_names=names)
    axis_order = [0, 1, 2]
    if raster.is_anatomical:
        image = image.replace(file_geometry=raster.nifti_geometry)
    if raster.is_anatomical and reorient:
        image = image.replace(file_orientation=geometry.get_orientation(image))
        standard_orientation = geometry.get_standard_orientation(image)
        image = geometry.reorient_image(image, standard_orientation, permute_axes)
        axis_order.sort(key=lambda axis: image.shape[axis] > 1)
    normal_axis = axis_order[0]
    if image.shape[normal_axis] > 1:
        return image
    plane_axes = sorted(axis_order[1:])
    return image.replace(
        data=permute_axes(image.data, [*plane_axes, 3]),
        spacing=image.spacing and tuple(image.spacing[axis] for axis in plane_axes),
        affine=None if image.affine is None else image.affine[:, [*plane_axes, normal_axis, 3]],
    )


def stack_sections(sections: list[Array], files: list[Path], require_same_dtype: bool) -> Array:
    """Concatenate one section per file. Gray sections among RGB ones become RGB."""
    first = sections[0]
    channel_counts = {section.shape[-1] for section in sections}
    is_gray_or_rgb = channel_counts <= {1, 3}
    for section, file in zip(sections, files, strict=True):
        if section.shape[0] > 1:
            raise ValueError(
                f"{file} is a stack itself, so it cannot be a section of one. If each file is a "
                "channel, pass channels=True, or --channel-files on the command line."
            )
        has_same_plane = section.shape[1:3] == first.shape[1:3]
        if not (has_same_plane and (section.shape == first.shape or is_gray_or_rgb)):
            raise ValueError(
                f"The sections of a stack have one shape, but {files[0]} has {first.shape[1:]} and "
                f"{file.name} has {section.shape[1:]} (height, width, channels)."
            )
        if require_same_dtype and section.dtype != first.dtype:
            raise ValueError(
                f"{files[0]} holds {first.dtype}, but {file.name} holds {section.dtype}."
            )
    if len(channel_counts) > 1:
        sections = [expand_to_rgb(section) for section in sections]
    return concatenate_arrays(sections, 0)


def build_time_stack(raster: Raster, data: Array, reorient: bool) -> Image:
    """Calibrate and reorient (time points, Y, X, channels) as a stack with a time axis."""

    def build_frame(time: int) -> Image:
        return build_image(raster, select_range(data, 0, slice(time, time + 1)), reorient)

    first_frame = build_frame(0)
    if raster.is_anatomical and reorient:
        data = stack_arrays([build_frame(time).data for time in range(raster.time_count)])
    return make_time_stack(first_frame, data, raster.frame_interval, raster.time_unit)


def make_time_stack(frame: Image, data: Array, interval: float | None, unit: str | None) -> Image:
    """Return a stack of the time points ``data``, each calibrated as the 2-D ``frame`` is."""
    time_axis = TimeAxis(interval, unit, frame.spacing, frame.unit, frame.affine)
    return frame.replace(data=data, spacing=None, unit=None, affine=None, time_axis=time_axis)


def get_frame(stack: Image, time: int) -> Image:
    """Return one time point of a stack that has a ``time_axis``, with its calibration."""
    time_axis = stack.time_axis
    assert time_axis is not None
    return stack.replace(
        data=select_index(stack.data, 0, time),
        spacing=time_axis.pixel_size,
        unit=time_axis.pixel_unit,
        affine=time_axis.affine,
        source=None,
    )


def recalibrate_frames(stack: Image, spacing: Sequence[float] | float, unit: str | None) -> Image:
    """Set the pixel size of a stack that has a ``time_axis``."""
    time_axis = stack.time_axis
    assert time_axis is not None
    frame = geometry.recalibrate_image(get_frame(stack, 0), spacing, unit)
    return make_time_stack(frame, stack.data, time_axis.interval, time_axis.unit)
