"""Zarr stores that report a failed read instead of returning wrong values. They require zarr."""

from http import HTTPStatus
from typing import Any

from zarr.storage import FsspecStore, LocalStore

_BLOSC_HEADER_BYTES = 16
#: The bytes of the header that hold the compressed size.
_SIZE_FIELD = slice(12, 16)
_METADATA_NAMES = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")


def _check_blosc_chunk(key: str, value: Any, byte_range: Any) -> None:
    """Reject a truncated chunk. Blosc takes the size from its header, and would read past it."""
    if value is not None and byte_range is None and key[-1].isdigit():
        expected_size = int.from_bytes(value[_SIZE_FIELD].to_bytes(), "little")
        if len(value) < max(expected_size, _BLOSC_HEADER_BYTES):
            raise ValueError(f"its chunk {key} is truncated")


class BloscStore(LocalStore):
    """The directory of an array whose chunks are compressed with Blosc."""

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        """Read a file, and check its size if it is a whole chunk."""
        value = await super().get(key, prototype, byte_range)
        _check_blosc_chunk(key, value, byte_range)
        return value


class HttpStore(FsspecStore):
    """A store on an HTTP server, on which only the status 404 means that a chunk is absent.

    Zarr defines an absent chunk as the fill value, but not which status denotes one. A bucket that
    forbids listing answers 403 for an absent key, as it does when access is denied. That counts as
    absence only for metadata files, of which zarr requests those of each format.
    """

    #: Whether the chunks are compressed with Blosc.
    uses_blosc = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        #: The shards of which a part has been read.
        self._known_shards: set[str] = set()

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        """Request a file or a range of it. fsspec retries after a transient error."""
        try:
            value = await super().get(key, prototype, byte_range)
        except Exception as error:
            status = getattr(error, "status", None)
            if status == HTTPStatus.FORBIDDEN and key.endswith(_METADATA_NAMES):
                return None
            raise OSError(_describe_failure(key, status, error)) from error
        if value is None and key in self._known_shards:
            raise OSError(f"its shard {key} disappeared from the server while it was read")
        if value is not None and byte_range is not None:
            self._known_shards.add(key)
        if self.uses_blosc:
            _check_blosc_chunk(key, value, byte_range)
        return value


def _describe_failure(key: str, status: int | None, error: Exception) -> str:
    if status is None:
        return f"the request for {key} failed: {str(error) or type(error).__name__}"
    description = f"the server answered the request for {key} with HTTP status {status}"
    if status == HTTPStatus.FORBIDDEN:
        return f"{description}. A chunk that it omits must have the status 404"
    return description
