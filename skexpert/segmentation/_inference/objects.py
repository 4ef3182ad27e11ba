"""Object ids from any segmenter: its own, or those of the separate regions of one class."""

import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from ..._core.composition import get_first_step, get_last_step
from ..._core.image import Image
from ..._core.lazy.dask_arrays import is_lazy, wrap_in_dask
from ..._core.object_ids import ID_DTYPE
from ...io import (
    ObjectLabeler,
    Parameter,
    SampleSelectionError,
    check_writable,
    stage_lazy_image,
    write_image,
    write_labels,
)
from .._uncertainty import uncertainty as compute_uncertainty
from .models import predicts_instances
from .predict import run_inference
from .write import split_values


class ObjectPredictor:
    """Applies ``model`` to images, and gives each object an id.

    ``pos_label``, ``min_size``, ``split`` and ``planar`` are as for `ObjectLabeler`, and
    ``max_block_bytes`` and ``verbose`` as for `predict_image`.

    Attributes
    ----------
    labeler : ObjectLabeler
    """

    def __init__(
        self,
        model: Any,
        *,
        pos_label: int | None = None,
        min_size: float = 0,
        split: bool = False,
        planar: bool = False,
        max_block_bytes: float | None = None,
        verbose: int = 0,
    ) -> None:
        self._model = model
        self._inference_options = (planar, max_block_bytes, verbose)
        self._verbose = verbose
        self._has_ids = predicts_instances(model)
        if not self._has_ids:
            classes = get_last_step(model).classes_.tolist()
            self.labeler = ObjectLabeler(pos_label, classes, min_size, split, planar)
            return
        if split or pos_label is not None:
            raise SampleSelectionError(
                t"The model separates objects itself, and has no classes: omit "
                t"{Parameter('split', switch=True)} and the value of {Parameter('objects')}."
            )
        is_planar = planar or get_first_step(model).n_spatial_dims_ == 2
        self.labeler = ObjectLabeler(min_size=min_size, planar=is_planar)

    def predict_objects(self, image: Image) -> Image:
        """Return the ids of the objects in ``image``. They are lazy if it is."""
        return self._convert_to_ids(self._run_inference(image, False))

    def write_objects(
        self, path: Path, image: Image, uncertainty_path: Path | None, resume: str | None
    ) -> None:
        """Write the ids of the objects in ``image``, with arguments as for `write_prediction`.

        Labeling reads a block several times, so a lazy prediction is first stored next to ``path``.
        """
        for output_path, dtype in (path, ID_DTYPE), (uncertainty_path, np.dtype(np.float32)):
            if output_path is not None:
                output_path.parent.mkdir(parents=True, exist_ok=True)
                grid = image.result(np.broadcast_to(dtype.type(0), image.spatial_shape))
                check_writable(output_path, grid, dtype == ID_DTYPE)
        includes_uncertainty = uncertainty_path is not None and not self._has_ids
        values = self._run_inference(image, includes_uncertainty)
        is_staged = is_lazy(values.data)
        with ExitStack() as stack:
            if is_staged:
                staging_path = path.with_name(f"{path.name}+classes")
                key = resume or uuid.uuid4().hex
                staging = stage_lazy_image(staging_path, values, key, self._verbose, True)
                values = values.replace(data=stack.enter_context(staging))
            if uncertainty_path is not None:
                values, uncertainty = self._extract_uncertainty(image, values)
                write_image(uncertainty_path, uncertainty, resume=resume, verbose=self._verbose)
            if is_staged:
                values = values.replace(data=wrap_in_dask(values.data))
            write_labels(path, self._convert_to_ids(values), resume=resume, verbose=self._verbose)

    def _run_inference(self, image: Image, include_uncertainty: bool) -> Image:
        options = self._inference_options
        return run_inference(self._model, image, False, include_uncertainty, *options)

    def _extract_uncertainty(self, image: Image, values: Image) -> tuple[Image, Image]:
        """Return the labels in ``values``, and their uncertainty."""
        if not self._has_ids:
            return split_values(values, self._model, False)
        probabilities = run_inference(self._model, image, True, False, *self._inference_options)
        return values, compute_uncertainty(probabilities)

    def _convert_to_ids(self, labels: Image) -> Image:
        if self._has_ids:
            return self.labeler.remove_small_objects(labels)
        return self.labeler.label_objects(labels)
