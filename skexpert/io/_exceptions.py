"""Errors that identify the file that caused them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class ImageReadError(ValueError):
    """A file is corrupt, unsupported or ambiguous.

    Attributes
    ----------
    path : Path
        The file that could not be read.
    reason : str
        The cause and, if there is one, the remedy.
    """

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path = path
        self.reason = reason

    def __str__(self) -> str:
        return f"Cannot read {self.path}: {self.reason}."


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert decoders' exceptions, which vary in type and omit ``path``, to `ImageReadError`."""
    try:
        yield
    except ImageReadError, FileNotFoundError, PermissionError, MemoryError, ImportError, Warning:
        raise
    except Exception as error:
        cause = error
        while isinstance(cause, ExceptionGroup):  # zarr reads the parts of a shard concurrently.
            cause = cause.exceptions[0]
        raise ImageReadError(path, str(cause).rstrip(".")) from error
