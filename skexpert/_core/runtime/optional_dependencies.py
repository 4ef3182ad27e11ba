"""Import of optional libraries, with errors that name the extra that installs them."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

_EXTRAS = {
    "export": ("bioimageio", "onnx"),
    "microscopy": ("czifile", "liffile", "nd2"),
    "plot": ("jinja2", "matplotlib"),
    "pretrained": ("timm",),
    "torch": ("skorch", "torch"),
    "volumes": (
        "aiohttp",
        "dask",
        "distributed",
        "fsspec",
        "h5py",
        "hdf5plugin",
        "indexed_gzip",
        "mrcfile",
        "nibabel",
        "nrrd",
        "pydicom",
        "SimpleITK",
        "zarr",
    ),
}


@contextmanager
def require_extras(purpose: str) -> Iterator[None]:
    """Convert a missing optional library in this block to an ImportError that names its extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        library = str(error.name).partition(".")[0]
        for extra, libraries in _EXTRAS.items():
            if library in libraries:
                raise ImportError(
                    f"{purpose} needs {library}, from the extra '{extra}': "
                    f"pip install 'skexpert[{extra}]'."
                ) from error
        raise


def import_optional(name: str, purpose: str) -> Any:
    """Import the module ``name``; if it is missing, report that ``purpose`` needs its extra."""
    with require_extras(purpose):
        return import_module(name)
