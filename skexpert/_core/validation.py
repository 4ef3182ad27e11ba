"""Validation of images and label images, shared by all estimators."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from .channels import match_channels
from .exceptions import SampleError
from .finite_values import check_finite
from .geometry import align_to_grid_of
from .image import Image, check_channel_axis, check_spacing
from .labels import SparseLabels, count_label_values
from .lazy.dask_arrays import is_dask, is_lazy, wrap_in_dask
from .runtime.context import get_sample_name, open_sample_scope
from .typing import Array

#: The number of spatial axes and the number of channels.
type ImageLayout = tuple[int, int]


def split_samples(X: Any, name: str = "X") -> list[Any]:
    """Split the argument called ``name`` into a list of arrays and Images; reject a bare image."""
    element = "image" if name == "X" else "labels"
    advice = f"{name} must be a sequence of samples: for one image or volume, pass [{element}]."
    if X is None:
        raise ValueError(
            f"This estimator requires {name} to be passed, but the target {name} is None."
        )
    if isinstance(X, Image):
        raise ValueError(f"{name} is a single Image of shape {X.shape}. {advice}")
    if sparse.issparse(X) or isinstance(X, str | bytes | dict) or not hasattr(X, "__getitem__"):
        raise TypeError(f"{name} must be a list or dense array of images, got {type(X).__name__}.")
    if hasattr(X, "shape") and len(X.shape) < 3 and getattr(X, "dtype", None) != np.dtype(object):
        raise ValueError(f"{name} is a single array of shape {X.shape}. {advice}")
    if len(getattr(X, "shape", ())) > 2 and is_lazy(X):
        X = wrap_in_dask(X)  # Iterating over a Zarr or h5py array would read it.
    samples = [x if hasattr(x, "shape") and hasattr(x, "dtype") else np.asarray(x) for x in X]
    if not samples:
        raise ValueError(f"{name} holds no samples.")
    for index, sample in enumerate(samples):
        _check_sample_array(sample, get_sample_name(index, name), advice)
    return samples


def _check_sample_array(sample: Array, name: str, sequence_advice: str) -> None:
    """Raise `SampleError` unless ``sample`` is real, unmasked, non-empty and at least 2-D."""
    if sample.dtype.kind not in "biuf":
        problem = f"has dtype {sample.dtype}; it must hold real numbers."
    elif len(sample.shape) < 2:
        problem = f"has shape {sample.shape}, which is not an image. {sequence_advice}"
    elif 0 in sample.shape:
        problem = f"is empty: its shape is {sample.shape}."
    elif np.ma.is_masked(sample.data if isinstance(sample, Image) else sample):
        problem = "has masked pixels: fill them with .filled(value)."
    else:
        return
    raise SampleError(f"{name} {problem}", name)


def check_images(
    X: Any,
    *,
    channel_axis: int | None = None,
    spacing: Sequence[float] | float | None = None,
    fitted_layout: ImageLayout | None = None,
    channel_names: Sequence[str] | None = None,
) -> list[Image]:
    """Validate a sequence of samples and return each as an `Image`, without copying pixels.

    Parameters
    ----------
    X : sequence of arrays or Images
        One image or volume per sample.
    channel_axis, spacing
        The metadata of plain arrays. They must not contradict the metadata of an Image.
    fitted_layout : (n_spatial_axes, n_channels), optional
        The layout that the estimator was fitted with. By default, that of the first sample.
    channel_names : sequence of str, optional
        The channels to select, in order, from each sample that has channel names. By default,
        those of the first such sample.
    """
    check_channel_axis(channel_axis)
    first_name = get_sample_name(0)
    images: list[Image] = []
    for index, sample in enumerate(split_samples(X)):
        with open_sample_scope(index):
            name = get_sample_name()
            image = _convert_to_image(sample, name, channel_axis, fitted_layout)
            image = match_channels(image, channel_names, name)
            if fitted_layout:
                _check_layout(image, name, fitted_layout, "the model was fitted with")
            else:
                channel_names = channel_names or image.channel_names
                if images:
                    _check_layout(image, name, get_image_layout(images[0]), f"{first_name} has")
            if isinstance(image.data, np.ndarray):
                check_finite(image.data, name)
            images.append(_apply_spacing(image, name, spacing))
    return images


def get_image_layout(image: Image) -> ImageLayout:
    """Return the number of spatial axes and the number of channels of ``image``."""
    return len(image.spatial_shape), image.n_channels


def _check_layout(image: Image, name: str, expected: ImageLayout, expected_origin: str) -> None:
    """Raise `SampleError` unless ``image`` has the ``expected`` layout."""
    nouns = "spatial axes", "channel(s)"
    for noun, count, expected_count in zip(nouns, get_image_layout(image), expected, strict=True):
        if count != expected_count:
            raise SampleError(
                f"{name} has {count} {noun} (shape {image.shape}), "
                f"but {expected_origin} {expected_count}.",
                name,
            )


def _apply_spacing(image: Image, name: str, spacing: Any) -> Image:
    """Give ``image`` the estimator's ``spacing``; raise `SampleError` if its own one differs."""
    ndim = len(image.spatial_shape)
    if ndim == 2 and np.shape(spacing) == (3,):
        raise SampleError(
            f"spacing={spacing!r} describes a volume, but {name} has 2 spatial axes (shape "
            f"{image.shape}). For one volume, pass [image].",
            name,
        )
    lengths = check_spacing(spacing, ndim)
    if lengths and image.spacing and not np.allclose(lengths, image.spacing, rtol=1e-4, atol=0):
        raise SampleError(f"spacing={spacing!r} contradicts {name}.spacing={image.spacing}.", name)
    return image.replace(spacing=image.spacing or lengths)


def _convert_to_image(
    sample: Array, name: str, channel_axis: int | None, fitted_layout: ImageLayout | None
) -> Image:
    """Wrap a plain array in an `Image`; raise `SampleError` if it has the wrong axis count."""
    if isinstance(sample, Image):
        # After fit, channel_axis describes only plain arrays, so an Image may differ from it.
        if channel_axis == -1 and sample.channel_axis is None and fitted_layout is None:
            raise SampleError(
                f"channel_axis=-1 contradicts {name}, an Image without a channel axis.", name
            )
        return sample
    ndim = len(sample.shape) - (channel_axis is not None)
    if fitted_layout and ndim != fitted_layout[0]:
        fitted_ndim, fitted_n_channels = fitted_layout
        channels = f"{fitted_n_channels} channel(s) last" if channel_axis else "no channel axis"
        advice = " For one image or volume, pass [image]." if ndim < fitted_ndim else ""
        raise SampleError(
            f"{name} has shape {sample.shape}, but the model was fitted with {fitted_ndim} spatial "
            f"axes and {channels}.{advice}",
            name,
        )
    if ndim < 2:
        raise SampleError(
            f"{name} has shape {sample.shape}, too few axes for an image with channels. "
            "For one image, pass [image].",
            name,
        )
    if ndim > 3:
        advice = "" if channel_axis else " If the last holds channels, set channel_axis=-1."
        raise SampleError(f"{name} has shape {sample.shape}: over 3 spatial axes.{advice}", name)
    return Image(sample, channel_axis=channel_axis)


def check_labels(
    y: Any, shapes: Sequence[tuple[int, ...]] | None = None, name: str = "y", lazy: bool = False
) -> list[NDArray]:
    """Validate a sequence of label images, and compare them with the spatial ``shapes`` if given.

    With ``lazy``, lazy label images are not loaded, and the code that reads them must call
    `check_label_values`.
    """
    labels = [s.data if isinstance(s, Image) else s for s in split_samples(y, name)]
    labels = [label if lazy and is_lazy(label) else np.asarray(label) for label in labels]
    if shapes is not None and len(labels) != len(shapes):
        raise ValueError(f"X holds {len(shapes)} sample(s), but {name} holds {len(labels)}.")
    for index, label in enumerate(labels):
        label_name = get_sample_name(index, name)
        if shapes is not None and label.shape != tuple(shapes[index]):
            advice = get_subframe_advice(label.shape, shapes[index])
            raise SampleError(
                f"{label_name} has shape {label.shape}, "
                f"but its image has spatial shape {shapes[index]}.{advice}",
                label_name,
            )
        if isinstance(label, np.ndarray):
            check_label_values(label, label_name)
    return labels


def get_subframe_advice(shape: Sequence[int], finer_shape: Sequence[int]) -> str:
    """Return a sentence for an error message if ``finer_shape`` subdivides each section, or ""."""
    if len(shape) != 3 or tuple(shape[1:]) != tuple(finer_shape[1:]):
        return ""
    is_subdivided = finer_shape[0] > shape[0] and finer_shape[0] % shape[0] == 0
    return ' After a SuperSlicingTransformer, set its output="channels".' if is_subdivided else ""


def check_label_values(values: NDArray, name: str) -> None:
    """Raise `SampleError` unless all ``values`` are integers, in any dtype."""
    check_finite(values, name)
    if values.dtype.kind == "f" and (values != np.rint(values)).any():
        raise SampleError(f"{name} holds fractions, but labels must be integers.", name)


def check_images_and_labels(
    X: Any, y: Any, *, spacing: Sequence[float] | float | None = None, lazy: bool = False
) -> tuple[list[Image], list[NDArray]]:
    """Validate training data. The label shapes determine whether plain arrays have channels."""
    samples = split_samples(X)
    if getattr(y, "ndim", None) == 2 and not isinstance(y, Image):
        raise ValueError(
            f"y is a single array of shape {y.shape}. X and y must be sequences of samples: "
            "for one image, pass [image] and [labels]."
        )
    labels = split_samples(y, "y")
    if len(labels) != len(samples):
        is_single = 1 in (len(samples), len(labels))
        advice = " For one volume, pass [image] and [labels]." if is_single else ""
        raise ValueError(f"X holds {len(samples)} sample(s), but y holds {len(labels)}.{advice}")
    for index, (sample, label) in enumerate(zip(samples, labels, strict=True)):
        image_name = get_sample_name(index)
        label_name = get_sample_name(index, "y")
        if isinstance(sample, Image):
            # Labels of sub-frames fail in check_labels, whose message names the remedy.
            is_subdivided = bool(get_subframe_advice(label.shape, sample.spatial_shape))
            if isinstance(label, Image) and not is_subdivided:
                labels[index] = align_to_grid_of(sample, label, (image_name, label_name))
            continue
        if label.shape not in (sample.shape, sample.shape[:-1]):
            raise SampleError(
                f"{label_name} has shape {label.shape}, which does not match {image_name}'s "
                f"{sample.shape}: labels have the image's shape, without its channel axis.",
                label_name,
            )
        channel_axis = None if label.shape == sample.shape else -1
        samples[index] = _convert_to_image(sample, image_name, channel_axis, None)
    images = check_images(samples, spacing=spacing)
    return images, check_labels(labels, [image.spatial_shape for image in images], lazy=lazy)


def find_label_values(label: NDArray | SparseLabels) -> NDArray:
    """Return the distinct values of a label image, sorted, in native byte order."""
    values, _ = count_label_values([label])
    return values


def find_classes(labels: Sequence[NDArray | SparseLabels], unlabeled: float | None) -> NDArray:
    """Return the sorted label values other than ``unlabeled``; raise ValueError if under two."""
    values = np.unique(np.concatenate([find_label_values(label) for label in labels]))
    classes = values if unlabeled is None else values[values != unlabeled]
    if len(classes) >= 2:
        return classes
    names: str = get_sample_name(0, "y")
    if len(labels) > 1:
        names = f"{names} to {get_sample_name(len(labels) - 1, 'y')}"
    if len(classes) == 0:
        raise SampleError(
            f"There are no labels: every pixel of {names} is unlabeled={unlabeled}.", names
        )
    exception = f" besides unlabeled={unlabeled}" if len(values) > 1 else ""
    raise SampleError(
        f"There is only one class, {classes[0]}, in {names}{exception}: "
        "label at least two, the background included.",
        names,
    )


def convert_to_input_container(
    X: Any, results: Sequence[NDArray], channel_axis: int | None = None
) -> Any:
    """Return per-sample ``results`` in the form of ``X``: stacked for an array, else as a list.

    In a list, the result for an Image is an Image with the same calibration.
    """
    if hasattr(X, "shape") and len(X.shape) > 2:
        if any(map(is_dask, results)):
            return np.stack([wrap_in_dask(result) for result in results])
        return np.stack(results) if len(results) > 1 else results[0][np.newaxis]
    return [
        sample.result(result, channel_axis) if isinstance(sample, Image) else result
        for sample, result in zip(X, results, strict=True)
    ]
