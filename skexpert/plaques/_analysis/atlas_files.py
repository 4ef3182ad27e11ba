"""Reading and validating the files of an atlas."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from numpy.typing import NDArray

from ..._core.image import Image
from ..._core.validation import find_label_values
from ...io import FORMATS, SampleFiles, SampleReader, align_to_reference, get_suffix, read_image
from .._atlas._itk import import_simpleitk
from .._atlas._regions import check_region_ids, check_structures
from .._atlas._registration import check_atlas
from .._atlas._structures import read_structures

#: For each file of an atlas, the words that may identify it, and its possible extensions.
_FILE_PATTERNS = {
    "template": (("template", "reference"), tuple(FORMATS)),
    "annotation": (("annotation",), tuple(FORMATS)),
    "table of regions": (("structures", "regions"), (".csv", ".tsv")),
}


@dataclass(frozen=True, eq=False)
class Atlas:
    """A reference brain with its regions, as `read_atlas` returns it.

    Parameters
    ----------
    template : Image
        The reference volume.
    annotation : ndarray
        The region id of each voxel of ``template``.
    structures : DataFrame
        The table of regions, from `read_structures`.
    files : tuple of Path, default=()
        The files that those three were read from.
    """

    template: Image
    annotation: NDArray
    structures: pd.DataFrame
    files: tuple[Path, ...] = ()


def read_atlas(path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]) -> Atlas:
    """Read an atlas, and check that its template, annotation and table of regions agree.

    Parameters
    ----------
    path : str, Path or sequence of them
        A directory with the images ``template*`` (or ``reference*``) and ``annotation*`` and the
        table ``structures*.csv``; or those three files, in that order.

    Returns
    -------
    Atlas
        For `analyze_brain`. Its ``template`` and ``annotation`` also suit `AtlasRegistration`.
    """
    import_simpleitk()  # Without it, registration would fail only after the detection.
    paths = [path] if isinstance(path, str | os.PathLike) else path
    files = _find_atlas_files([Path(item).expanduser() for item in paths])
    template_path, annotation_path, structures_path = files
    structures = read_structures(structures_path)
    template = read_image(template_path, n_channels=1, lazy=False)
    labels = SampleReader().read_labels(SampleFiles(annotation_path, (annotation_path,)), False)
    labels = align_to_reference(template, labels, (str(template_path), str(annotation_path)))
    template, annotation = check_atlas(template, labels)
    check_region_ids(find_label_values(annotation).tolist(), check_structures(structures))
    return Atlas(template, annotation, structures, tuple(files))


def _find_atlas_files(paths: list[Path]) -> list[Path]:
    """Return the template, annotation and table of regions, given as such or as a directory."""
    if len(paths) == len(_FILE_PATTERNS):
        return paths
    if len(paths) != 1 or not paths[0].is_dir():
        raise ValueError(
            "An atlas is a directory, or three files: the template, the annotation and the table "
            f"of regions. Got {', '.join(map(str, paths))}."
        )
    files = []
    for role, (words, extensions) in _FILE_PATTERNS.items():
        candidates = [
            file
            for file in sorted(paths[0].glob("[!.]*"))
            if get_suffix(file) in extensions and any(word in file.stem.lower() for word in words)
        ]
        if len(candidates) != 1:
            raise ValueError(
                f"{paths[0]} must hold one {role}, named like {words[0]}{extensions[0]}, but has "
                f"{len(candidates)}. Otherwise, name the atlas's three files."
            )
        files += candidates
    return files
