"""Writing a prediction and its uncertainty from one pass of the model."""

import uuid
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from ..._core.image import Image
from ..._core.lazy.dask_arrays import is_lazy, wrap_in_dask
from ..._core.typing import Array
from ...io import (
    check_output_path,
    check_writable,
    get_suffix,
    map_pixels,
    permute_axes,
    select_channels,
    stage_lazy_image,
    write_image,
    write_labels,
)
from .._uncertainty import extract_prediction
from .._uncertainty import uncertainty as compute_uncertainty
from .models import get_compact_classes, predicts_instances
from .predict import check_sample, run_inference


def write_prediction(
    path: str | PathLike[str],
    model: Any,
    image: Image | Array | ArrayLike,
    *,
    probabilities: bool = False,
    uncertainty_path: str | PathLike[str] | None = None,
    planar: bool = False,
    max_block_bytes: float | None = None,
    resume: str | None = None,
    verbose: int = 0,
) -> Image | None:
    """Segment one image as `predict_image` does, and write the result.

    A lazy image is processed block by block, and each block once, even with ``uncertainty_path``
    (unless the model is an `InstanceSegmenter`). Missing parent directories are created.

    Parameters
    ----------
    path : str or Path
        The file or Zarr store to write, as for `skexpert.io.write_image`.
    model : fitted segmenter
        It may be the last step of a Pipeline, or inside a search.
    image : Image or array-like
        One sample.
    probabilities : bool, default=False
        Whether to write class probabilities instead of labels.
    uncertainty_path : str or Path, optional
        Where to write the float32 `uncertainty`.
    planar : bool, default=False
        If True, a 3-D model also segments each section of a stack independently.
    max_block_bytes : float, optional
        If the smallest block of a lazy result needs more memory, raise MemoryError at once.
    resume : str, optional
        A key that changes with the model, the image and the options. An interrupted run on a lazy
        image is resumed by a later call with the same key.
    verbose : int, default=0
        Whether to show progress bars.

    Returns
    -------
    Image or None
        The labels or probabilities; None if ``image`` is lazy, since they are then only on disk.
    """
    image = check_sample(model, image)
    path = Path(path).expanduser()
    map_path = None if uncertainty_path is None else Path(uncertainty_path).expanduser()
    if map_path is not None and map_path.resolve() == path.resolve():
        raise ValueError(f"path and uncertainty_path must differ, but both are {path}.")
    for output_path in filter(None, (path, map_path)):
        check_output_path(output_path)
    options = (planar, max_block_bytes, verbose)
    includes_uncertainty = map_path is not None and not predicts_instances(model)
    values = run_inference(model, image, probabilities, includes_uncertainty, *options)

    def write(output_path: Path, result: Image, is_labels: bool) -> None:
        output_path.parent.mkdir(parents=True, exist_ok=True)
        writer: Callable[..., None] = write_labels if is_labels else write_image
        writer(output_path, result, resume=resume, verbose=verbose)

    if map_path is None or not includes_uncertainty:
        if map_path is not None:
            maps = values if probabilities else run_inference(model, image, True, False, *options)
            write(map_path, compute_uncertainty(maps), False)
        write(path, values, not probabilities)
        return None if is_lazy(values.data) else values

    is_zarr = get_suffix(path) == ".zarr"
    with ExitStack() as stack:
        data = values.data
        if is_lazy(data):
            _check_outputs(path, map_path, values, probabilities)
            path.parent.mkdir(parents=True, exist_ok=True)
            staging_path = path.with_name(f"{path.name}+uncertainty")
            key = uuid.uuid4().hex if resume is None else resume
            data = stack.enter_context(
                stage_lazy_image(staging_path, values, key, verbose, not is_zarr)
            )
        result, uncertainty = split_values(values.replace(data=data), model, probabilities)
        if is_lazy(data) and is_zarr:
            # With the staged chunk shape, each chunk is decoded once.
            result = result.replace(data=wrap_in_dask(result.data))
            uncertainty = uncertainty.replace(data=wrap_in_dask(uncertainty.data))
        write(map_path, uncertainty, False)
        write(path, result, not probabilities)
    return None if is_lazy(values.data) else result


def _check_outputs(path: Path, map_path: Path, values: Image, probabilities: bool) -> None:
    """Reject, before the lazy ``values`` are computed, outputs that their formats cannot hold."""
    check_writable(map_path, values.result(values.data[..., -1]), False)
    if probabilities:
        check_writable(path, values.result(values.data[..., :-1], -1), False)
    else:
        check_writable(path, values.result(values.data[..., 0]), True)


def split_values(values: Image, model: Any, probabilities: bool) -> tuple[Image, Image]:
    """Return the result and the uncertainty in `run_inference`'s values, in memory or staged."""
    spatial_axes = range(len(values.spatial_shape))
    uncertainty = values.result(
        permute_axes(select_channels(values.data, slice(-1, None)), spatial_axes)
    )
    if probabilities:
        return values.result(
            map_pixels(partial(extract_prediction, None), values.data), -1
        ), uncertainty
    labels = map_pixels(partial(extract_prediction, get_compact_classes(model)), values.data)
    return values.result(permute_axes(labels, spatial_axes)), uncertainty
