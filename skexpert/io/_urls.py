"""HTTP URLs as paths, so that they are named, paired and reported as files are."""

import os
import re
from pathlib import Path
from typing import Self

#: A Path keeps only one of the slashes after the scheme.
_SCHEME = re.compile(r"^(https?:)[/\\]+", re.IGNORECASE)


class UrlPath(Path):
    """The URL of a Zarr store. It does not exist as a file, and ``str`` returns the URL."""

    def __str__(self) -> str:
        return _SCHEME.sub(r"\1//", super().__str__()).replace(os.sep, "/")

    def absolute(self) -> Self:
        """Return the URL, which is absolute."""
        return self

    def resolve(self, strict: bool = False) -> Self:
        """Return the URL, which has no symbolic links."""
        return self


def is_url(path: str | os.PathLike[str]) -> bool:
    """Return whether ``path`` is an HTTP or HTTPS URL, even if it was converted to a Path."""
    return _SCHEME.match(os.fspath(path)) is not None


def convert_to_path(path: str | os.PathLike[str]) -> Path:
    """Return a URL as a `UrlPath`, and any other path with ``~`` expanded."""
    return UrlPath(path) if is_url(path) else Path(path).expanduser()
