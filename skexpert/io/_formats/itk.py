"""Decoding pixels with SimpleITK."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._core.runtime.optional_dependencies import import_optional


def import_simpleitk() -> Any:
    """Import SimpleITK, or raise an ImportError that names its extra."""
    return import_optional("SimpleITK", "DICOM or MetaImage")


def open_reader(path: Path, image_io: str) -> Any:
    """Return a reader that has read the header of ``path`` with the ITK class ``image_io``."""
    reader = import_simpleitk().ImageFileReader()
    reader.SetImageIO(image_io)
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
    except RuntimeError as error:
        raise ValueError(f"{path.name} is corrupt, or its header is not supported") from error
    return reader


def get_dtype(reader: Any) -> np.dtype:
    """Return the type of the values that `read_pixels` returns."""
    sitk = import_simpleitk()
    return sitk.GetArrayFromImage(sitk.Image([1, 1], reader.GetPixelID())).dtype


def read_pixels(reader: Any) -> NDArray:
    """Return the pixels with their axes in reverse order, followed by any components."""
    try:
        image = reader.Execute()
    except RuntimeError as error:
        name = Path(reader.GetFileName()).name
        raise ValueError(f"the pixels of {name} are missing, truncated or corrupt") from error
    return import_simpleitk().GetArrayFromImage(image)
