"""ImageJ and QuPath annotation files as the labels of a data set."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ..._core.image import Image
from .._annotations.annotation_file import AnnotationFile, AnnotationKind
from .._annotations.naming import assign_class_values, collect_class_names
from .._annotations.paths import get_annotation_suffix
from .discovery import SampleFiles


def is_annotation_sample(files: SampleFiles) -> bool:
    """Return whether ``files`` is an annotation file, as opposed to a label image."""
    return get_annotation_suffix(files.files[0]) is not None


class AnnotationReader:
    """Rasterizes the annotation files among ``label_samples``, with one value for each class.

    The other parameters are as for `read_samples`.

    Attributes
    ----------
    classes : dict of str to int, or None
        The label value of each class; None without annotation files, or for ``instances``.
    """

    def __init__(
        self,
        label_samples: Sequence[SampleFiles],
        classes: Mapping[str, int] | None,
        scribbles: bool,
        instances: bool,
        unlabeled: int | None,
        nuclei: bool,
    ) -> None:
        samples = list(filter(is_annotation_sample, label_samples))
        for sample in samples:
            if len(sample.files) > 1:
                raise ValueError(
                    f"A stack has one annotation file, but {sample} has {len(sample.files)}."
                )
        self._files = {sample.files[0]: AnnotationFile(sample.files[0]) for sample in samples}
        self._times: dict[Path, list[int] | None] = {}
        self._kind: AnnotationKind = (
            "instances" if instances else "scribbles" if scribbles else "classes"
        )
        self._scribbles = scribbles
        self._nuclei = nuclei
        self._unlabeled = -1 if unlabeled is None else unlabeled
        self._can_skip_sections = scribbles or unlabeled not in (None, 0)
        self.classes = None
        if samples and self._kind != "instances":
            shapes = (file.shapes for file in self._files.values())
            names = collect_class_names(shapes, scribbles)
            self.classes = dict(classes or assign_class_values(names, self._unlabeled))

    def read_labels(
        self, files: SampleFiles, image: Image, downsample: Sequence[float] | float
    ) -> Image:
        """Return labels on the grid of ``image``, whose pixels span ``downsample`` annotated ones.

        Sections and time points without any annotation are unlabeled.
        """
        path = files.files[0]
        if files.time is not None:
            if path not in self._times:
                self._times[path] = self._files[path].list_times(image)
            times = self._times[path]
            if times and files.time not in times and self._can_skip_sections:
                value = np.min_scalar_type(self._unlabeled).type(self._unlabeled)
                return image.result(np.broadcast_to(value, image.spatial_shape))
        return self._files[path].rasterize(
            image,
            kind=self._kind,
            classes=self.classes,
            time=files.time,
            unlabeled=self._unlabeled,
            skip_empty_sections=self._can_skip_sections,
            is_partial=self._scribbles,
            nuclei=self._nuclei,
            downsample=downsample,
            lazy=not isinstance(image.data, np.ndarray),
        )
