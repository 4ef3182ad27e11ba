"""The model file: a zip archive of one JSON document and the members that it refers to."""

import json
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from .._core.extensions import check_model_extension
from .._core.files import open_atomic_path
from . import _foreign, _migrations
from ._decode import Decoder, UnknownNameError
from ._encode import Encoder, open_new_member

_DOCUMENT_MEMBER = "model.json"
_FORMAT_NAME = "skexpert model"
#: Given the names that a file needs trusted, returns the instruction for trusting them.
type RemedyFormatter = Callable[[list[str]], str]


class UntrustedTypesError(ValueError):
    """A model file uses classes or functions that are not trusted.

    Parameters
    ----------
    message : str
        The error's text.
    names : iterable of str, optional
        The qualified names to store in ``names``.

    Attributes
    ----------
    names : list of str
        The value of ``trusted`` with which `load` accepts the file: the untrusted names, and those
        that were already passed.
    """

    def __init__(self, message: str, names: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.names = list(names)


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a model to one file of parameters and plain arrays, which later releases can read.

    Parameters
    ----------
    model : estimator
        A skexpert estimator or transformation, fitted or not, or an estimator that contains some,
        such as a Pipeline or GridSearchCV. Other libraries' objects are stored by skops.
    path : str or path-like
        The file, named ``*.skx`` or without an extension. An existing one is replaced atomically.

    Raises
    ------
    TypeError
        If a parameter or attribute could not be restored, such as a lambda. The error names it.
    ValueError
        If the extension of ``path`` implies another format, such as ``.onnx`` or ``.pkl``.

    See Also
    --------
    load : Read the file.
    """
    if isinstance(model, str | os.PathLike):
        raise TypeError(f"model is the path {str(model)!r}: the order is save(model, path).")
    check_model_extension(Path(path))
    with open_atomic_path(path) as temporary_path, ZipFile(temporary_path, "w") as archive:
        encoder = Encoder(archive)
        root = encoder.encode(model, type(model).__name__)
        document = {
            "format": _FORMAT_NAME,
            "format_version": _migrations.FORMAT_VERSION,
            "skexpert_version": version("skexpert"),
            "libraries": encoder.libraries,
            "model": root,
        }
        with open_new_member(archive, _DOCUMENT_MEMBER) as member:
            member.write(json.dumps(document, indent=1, allow_nan=False).encode())


def load(path: str | os.PathLike[str], *, trusted: Iterable[str | type] | None = None) -> Any:
    """Read a model that `save` wrote, in this release or an earlier one. No code in it is run.

    Parameters
    ----------
    path : str or path-like
        The file.
    trusted : list of str or type, optional
        Other libraries' classes and functions that the file may use, beyond those that skops
        trusts. The error for a file that needs some lists them.

    Returns
    -------
    estimator
        The model, migrated to this release's format.

    Raises
    ------
    skexpert.persistence.UntrustedTypesError
        If the file uses types that are not trusted. It is a ValueError.
    ValueError
        If the file is not a model file, is corrupt, or needs a newer skexpert.

    Warns
    -----
    UserWarning
        If the file contains another library's objects and that library's version has changed.
    """
    return read_model(path, trusted, lambda names: f"pass trusted={names!r} to skexpert.load.")


def read_model(
    path: str | os.PathLike[str],
    trusted: Iterable[str | type] | None,
    format_remedy: RemedyFormatter,
) -> Any:
    """Run `load`; ``format_remedy`` supplies the last clause of an `UntrustedTypesError`."""
    names = _convert_trusted_to_names(trusted)
    with Path(path).open("rb") as file:
        with _convert_parse_errors(
            f"{path} is not a skexpert model file, or is truncated or corrupt"
        ):
            archive = ZipFile(file)
            document = _read_document(archive)
        format_version = document["format_version"]
        release = document["skexpert_version"]
        upgrade_message = (
            f"{path} was saved by skexpert {release!r} and needs a newer release than this one "
            f"({version('skexpert')}): upgrade skexpert."
        )
        if format_version > _migrations.FORMAT_VERSION:
            raise ValueError(
                f"{upgrade_message} It has format version {format_version}, and this release "
                f"reads versions up to {_migrations.FORMAT_VERSION}."
            )
        _check_trusted_types(archive, names, path, format_remedy)
        try:
            model = Decoder(archive, format_version, names).decode(document["model"])
        except UnknownNameError as error:
            raise ValueError(f"{upgrade_message} This release does not know {error}.") from None
        except ImportError, MemoryError:
            raise
        except Exception as error:
            libraries = document.get("libraries")
            alternative_cause = (
                f", or needs the libraries it was saved with, {libraries}" if libraries else ""
            )
            raise ValueError(f"{path} is corrupt{alternative_cause}: {error!r}.") from error
    if changes := _foreign.describe_version_changes(document.get("libraries", {})):
        warnings.warn(
            f"{path} holds objects saved with {changes}. They may behave differently in another "
            "version: install the recorded one, or check the model's results.",
            stacklevel=3,
        )
    return model


def _convert_trusted_to_names(trusted: Iterable[str | type] | None) -> list[str]:
    """Validate ``trusted``, and return its entries as qualified names."""
    if isinstance(trusted, str) or not isinstance(trusted, Iterable | None):
        raise TypeError(f"trusted must be a list of names or types, got {trusted!r}.")
    return [
        item if isinstance(item, str) else f"{item.__module__}.{item.__name__}"
        for item in trusted or ()
    ]


@contextmanager
def _convert_parse_errors(message: str) -> Iterator[None]:
    """Re-raise any exception as a ValueError, since zipfile, zlib and json have their own types."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{message}: {error!r}.") from error


def _read_document(archive: ZipFile) -> dict[str, Any]:
    """Parse the archive's JSON document, and validate its format name and version."""
    document = json.loads(archive.read(_DOCUMENT_MEMBER))
    if document["format"] != _FORMAT_NAME:
        raise ValueError(f"its format is {document['format']!r}")
    format_version = document["format_version"]
    release = document["skexpert_version"]
    if type(format_version) is not int or format_version < 1 or not isinstance(release, str):
        raise ValueError(f"its format version is {format_version!r}")
    return document


def _check_trusted_types(
    archive: ZipFile,
    trusted: list[str],
    path: str | os.PathLike[str],
    format_remedy: RemedyFormatter,
) -> None:
    """Raise one `UntrustedTypesError` for all skops members, before any object is built."""
    untrusted_names: set[str] = set()
    with _convert_parse_errors(f"{path} is corrupt, or needs a newer skops"):
        for name in archive.namelist():
            if name.endswith(".skops"):
                untrusted_names |= _foreign.find_untrusted_types(archive.read(name), trusted)
    if untrusted_names:
        names = sorted(untrusted_names.union(trusted))
        raise UntrustedTypesError(
            f"{path} uses classes or functions that are not trusted by default, since a crafted "
            "file could misuse them. If you trust them and the file's source, "
            + format_remedy(names),
            names,
        )
