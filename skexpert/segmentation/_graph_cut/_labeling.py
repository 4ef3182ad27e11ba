"""The `graph_cut` function, and validation of its arguments."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import psutil
from numpy.typing import ArrayLike, NDArray

from ..._core.finite_values import check_finite
from ..._core.image import Image, check_spacing
from ..._core.lazy.dask_arrays import convert_to_dask, is_lazy
from ..._core.lazy.file_arrays import ensure_channel_axis
from ..._core.lazy.operations import derive_lazy_array, drop_channel_axis
from ..._core.lazy.regions import Region
from ..._core.lazy.tiling import materialize_array
from ..._core.memory import check_memory_limit
from ..._core.runtime.threads import defer_thread_count, get_thread_count
from ..._core.sklearn_compat import Interval, validate_params
from ..._core.typing import Array
from ._blockwise import BlockwiseCut, choose_block_shape, compute_max_padded_shape
from ._energy import Energy
from ._min_cut import MEMORY_ADVICE, MEMORY_LIMIT_NAME

_WEIGHT_CONSTRAINT = [Interval(Real, 0, 1e8, closed="both")]
#: PyMaxflow's bytes per pixel of a block if the band is a quarter of it. It is usually smaller.
_BAND_BYTES_PER_PIXEL = 68

#: Constraints on the parameters that `graph_cut` and ``GraphCutSegmenter`` share.
CUT_CONSTRAINTS: dict[str, Any] = {
    "smoothness": _WEIGHT_CONSTRAINT,
    "flux": _WEIGHT_CONSTRAINT,
    "continuation": _WEIGHT_CONSTRAINT,
    "sigma": [Interval(Real, 0, None, closed="neither"), None],
    "line_length": [Interval(Integral, 3, 1024, closed="both")],
    "block_shape": [Interval(Integral, 1, None, closed="left"), "array-like", None],
    "overlap": [Interval(Integral, 0, None, closed="left")],
    "max_memory": [Interval(Real, 0, None, closed="neither"), None],
    "verbose": ["verbose"],
}


@validate_params(
    {**CUT_CONSTRAINTS, "foreground": [Interval(Integral, 0, 1, closed="both")]},
    prefer_skip_nested_validation=True,
)
def graph_cut(
    probabilities: Array | ArrayLike,
    image: Array | ArrayLike | None = None,
    *,
    smoothness: float,
    flux: float = 0.0,
    continuation: float = 0.0,
    sigma: float | None = None,
    foreground: int = 1,
    line_length: int = 11,
    class_weights: Sequence[float] | NDArray | None = None,
    spacing: Sequence[float] | float | None = None,
    block_shape: Sequence[int] | int | None = None,
    overlap: int = 32,
    max_memory: float | None = None,
    n_jobs: int | None = None,
    verbose: int = 0,
) -> Array:
    """Label one image or volume by minimizing a Markov random field's energy with a graph cut.

    The energy is the sum of ``-log(probability * class weight)`` over the pixels and of the terms
    below over face neighbors. With two classes the result is its exact minimum, each term rounded
    to a multiple of 2**-20. With more, it is a local minimum that no alpha-expansion move
    lowers.

    Parameters
    ----------
    probabilities : array-like or Image of shape (*spatial, n_classes)
        Each pixel's class probabilities; those under 1.2e-7 are clipped. A 2-D array, or an Image
        without a channel axis, is the probability of class 1 of two.
    image : array-like or Image of shape (*spatial) or (*spatial, n_channels), optional
        The intensities. Without them, this is the plain Potts model.
    smoothness : float
        The cost of two neighbors having different labels. It is divided by their distance, in
        units of the finest spacing, and multiplied by ``exp(-difference**2 / (2 * sigma**2))``.
    flux : float, default=0
        The weight of the gradient flux, which favors the foreground on thin lines: dark ones if
        the foreground is darker than the rest, else bright ones. Needs two classes and an image.
    continuation : float, default=0
        The cost of ending the foreground along the direction of the line it lies on, in the plane
        of the section. Needs two classes and an image.
    sigma : float, optional
        The contrast at which an edge becomes cheap to cut, in the units of ``image``. By default,
        the root mean square difference between neighbors.
    foreground : {0, 1}, default=1
        The class of the thin structures, for ``flux`` and ``continuation``.
    line_length : int, default=11
        The length in pixels of the line filter that gives ``continuation`` its direction.
    class_weights : array-like of shape (n_classes,), optional
        Positive factors on the probabilities.
    spacing : sequence of float, optional
        The distance between pixels along each axis, unless an Image gives it.
    block_shape : int or sequence of int, optional
        Cut blocks of this shape one by one, reading only one at a time. The result can then differ
        from the minimum where a label depends on pixels beyond the overlap. By default, only
        a Dask, Zarr or h5py array that ``working_memory`` cannot hold is cut in blocks.
    overlap : int, default=32
        The width of each block's halo, in pixels of the finest axis.
    max_memory : float, optional
        The memory limit of the cut, in MiB. By default, the machine's available memory.
    n_jobs : int, optional
        The number of threads. None uses every core.
    verbose : int, default=0
        Show progress over the blocks.

    Returns
    -------
    ndarray of shape (*spatial), or Image if an argument is one
        Each pixel's class index, in the smallest unsigned type that holds it. A Dask array if an
        argument is a Dask, Zarr or h5py array.

    Raises
    ------
    MemoryError
        If the estimated memory exceeds ``max_memory``, before it is allocated.
    """
    image_arguments = [x for x in (probabilities, image) if isinstance(x, Image)]
    probabilities = check_probabilities(probabilities)
    shape = tuple(probabilities.shape[:-1])
    n_classes = probabilities.shape[-1]
    image = None if image is None else _check_intensities(image, shape)
    check_terms(n_classes, flux, continuation)
    if image is None and (flux or continuation):
        raise ValueError("flux and continuation need an image, but image is None.")
    spacing = _resolve_spacing(spacing, image_arguments, len(shape))
    distances = np.ones(len(shape)) if spacing is None else np.divide(spacing, min(spacing))
    energy = Energy(
        check_class_weights(class_weights, n_classes),
        distances,
        smoothness,
        flux,
        continuation,
        foreground,
        line_length,
        get_thread_count(n_jobs),
    )

    halo = tuple(math.ceil(overlap / distance) for distance in distances)
    has_lazy_input = is_lazy(probabilities) or (image is not None and is_lazy(image))
    copied_channel_count = 0 if isinstance(probabilities, np.ndarray) else n_classes
    copied_channel_count += 0 if image is None else image.shape[-1]
    bytes_per_pixel = energy.estimate_bytes((1,) * len(shape)) + 4 * copied_channel_count
    peak_bytes_per_pixel = bytes_per_pixel + _BAND_BYTES_PER_PIXEL
    limit = psutil.virtual_memory().available if max_memory is None else int(max_memory * 2**20)
    if block_shape is not None:
        block_shape = tuple(
            map(min, check_block_shape(block_shape, len(shape)), shape, strict=True)
        )
    elif has_lazy_input:
        block_shape = choose_block_shape(shape, halo, peak_bytes_per_pixel, limit)
    else:
        block_shape = shape
    padded_shape = compute_max_padded_shape(shape, block_shape, halo)
    required_bytes = bytes_per_pixel * math.prod(padded_shape)
    if not has_lazy_input:
        required_bytes += np.min_scalar_type(n_classes - 1).itemsize * math.prod(shape)
    subject = f"Cutting a grid of shape {padded_shape}"
    check_memory_limit(required_bytes, limit, subject, MEMORY_LIMIT_NAME, MEMORY_ADVICE)

    solver_bytes = limit - required_bytes
    cut = BlockwiseCut(
        energy, probabilities, image, sigma, halo, solver_bytes, defer_thread_count(n_jobs)
    )
    peak_bytes = peak_bytes_per_pixel * math.prod(padded_shape)
    lazy_labels = drop_channel_axis(cut.build_lazy_labels(block_shape, peak_bytes, has_lazy_input))
    if has_lazy_input:
        labels = convert_to_dask(lazy_labels)
    else:
        labels = materialize_array(lazy_labels, verbose, "Cutting")
    if not image_arguments:
        return labels
    template = next((x for x in image_arguments if x.spacing), image_arguments[0])
    return template.result(labels).replace(spacing=spacing)


def check_terms(n_classes: int, flux: float, continuation: float) -> None:
    """Raise ValueError if ``flux`` or ``continuation`` is used without exactly two classes."""
    if n_classes != 2 and (flux or continuation):
        raise ValueError(
            f"flux and continuation need two classes, but there are {n_classes}: set them to 0."
        )


def check_block_shape(block_shape: Sequence[int] | int, ndim: int) -> list[int]:
    """Return ``block_shape`` as one positive length per spatial axis."""
    lengths = np.asarray(block_shape)
    if lengths.shape not in ((), (ndim,)) or lengths.dtype.kind not in "iu" or (lengths < 1).any():
        raise ValueError(
            f"block_shape must be {ndim} positive integers, one per spatial axis; "
            f"got {block_shape!r}."
        )
    return list(np.broadcast_to(lengths, ndim).tolist())


def _check_array(value: Array | ArrayLike, name: str) -> Array:
    """Return the data of the argument ``name``, which must be real, non-empty and unmasked."""
    data = value.data if isinstance(value, Image) else value
    if not (hasattr(data, "shape") and hasattr(data, "dtype")):
        data = np.asarray(data)
    if data.dtype.kind not in "biuf":
        raise ValueError(f"{name} has dtype {data.dtype}; it must hold real numbers.")
    if 0 in data.shape:
        raise ValueError(f"{name} is empty: its shape is {data.shape}.")
    if np.ma.is_masked(data):
        raise ValueError(f"{name} has masked pixels: fill them with .filled(value).")
    return data


def check_probabilities(probabilities: Array | ArrayLike) -> Array:
    """Return one sample's probabilities as a NumPy or lazy array with a channel per class."""
    data = _check_array(probabilities, "probabilities")
    if len(data.shape) == 2 or getattr(probabilities, "channel_axis", -1) is None:
        array = ensure_channel_axis(data, len(data.shape), "probabilities")

        def add_background(region: Region) -> NDArray:
            foreground = np.asarray(array[region], np.float32)
            return np.concatenate([1 - foreground, foreground], axis=-1)

        return derive_lazy_array(add_background, [array], 2, bytes_per_pixel=16)
    if len(data.shape) not in (3, 4) or data.shape[-1] < 2:
        raise ValueError(
            "probabilities must have 2 or 3 spatial axes and then one entry for each of two or "
            f"more classes; got shape {data.shape}."
        )
    return ensure_channel_axis(data, len(data.shape) - 1, "probabilities")


def _check_intensities(image: Array | ArrayLike, shape: tuple[int, ...]) -> Array:
    """Return ``image`` as float32 with a channel axis; its spatial shape must be ``shape``."""
    data = _check_array(image, "image")
    if isinstance(image, Image):
        spatial_shape = image.spatial_shape
    else:
        spatial_shape = shape if tuple(data.shape) == shape else data.shape[:-1]
    if tuple(spatial_shape) != shape:
        raise ValueError(
            f"image has shape {data.shape}, but probabilities has spatial shape {shape} "
            "(its last axis counts the classes)."
        )

    array = ensure_channel_axis(data, len(shape), "image")

    def read_block(region: Region) -> NDArray:
        block = array[region]
        check_finite(block, "image")
        return block.astype(np.float32, copy=False)

    return derive_lazy_array(
        read_block, [array], array.shape[-1], bytes_per_pixel=4 * array.shape[-1]
    )


def _resolve_spacing(
    spacing: Sequence[float] | float | None, images: list[Image], ndim: int
) -> tuple[float, ...] | None:
    """Return the spacing on which ``spacing`` and ``images`` agree, or None if none has one."""
    spacings = [s for s in (check_spacing(spacing, ndim), *(x.spacing for x in images)) if s]
    if not all(np.allclose(s, spacings[0], rtol=1e-4, atol=0) for s in spacings):
        raise ValueError(f"The arguments' spacings contradict one another: {spacings}.")
    return spacings[0] if spacings else None


def check_class_weights(class_weights: ArrayLike | None, n_classes: int) -> NDArray:
    """Return one positive weight per class; None makes them equal."""
    weights = np.ones(n_classes) if class_weights is None else np.asarray(class_weights)
    if weights.shape != (n_classes,) or not (
        np.isfinite(weights).all() and 0 < 1e-30 * float(weights.max()) <= weights.min()
    ):
        raise ValueError(
            f"class_weights must be {n_classes} positive numbers, one per class, within a factor "
            f"of 1e30 of one another; got {class_weights!r}."
        )
    return weights
