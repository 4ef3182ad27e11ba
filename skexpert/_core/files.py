"""Atomic file writes, so that an interrupted write never leaves a partial file at the target."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def open_atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path in the directory of ``path``, and rename it to ``path`` on success."""
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: directory {path.parent} does not exist.")
    if path.exists() and not path.is_file():
        error_type = IsADirectoryError if path.is_dir() else FileExistsError
        raise error_type(f"Cannot write {path}: it is a directory or device, not a file.")
    # Writers choose the format by up to two suffixes, as in .ome.tif and .nii.gz.
    suffix = "".join(path.suffixes[-2:])
    temporary_path = path.with_name(f".partial-{uuid.uuid4().hex}{suffix}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary_path)  # Preserve restrictive permissions.
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
