"""The sample that is being processed, and its name in errors and warnings."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Self

_IMAGE_ARGUMENTS = ("X", "y_pred")
_LABEL_ARGUMENTS = ("y", "y_true")

_sample_index: ContextVar[int | None] = ContextVar("sample_index", default=None)
_image_names: ContextVar[Sequence[str]] = ContextVar("image_names", default=())
_label_names: ContextVar[Sequence[str]] = ContextVar("label_names", default=())


class SampleName(str):
    """The name of a sample in messages, such as ``"X[3]"``, which also carries its index."""

    sample_index: int | None

    def __new__(cls, text: str, sample_index: int | None = None) -> Self:
        name = super().__new__(cls, text)
        name.sample_index = sample_index
        return name


@contextmanager
def open_sample_scope(index: int) -> Iterator[None]:
    """Mark a block as processing ``X[index]``, and set ``sample_index`` on any error from it.

    A nested scope has no effect, because inner estimators index their own one-element lists.
    """
    if get_sample_index() is not None:
        yield
        return
    with _sample_index.set(index):
        try:
            yield
        except Exception as error:
            vars(error)["sample_index"] = index
            raise


@contextmanager
def use_sample_names(image_names: Sequence[str], label_names: Sequence[str] = ()) -> Iterator[None]:
    """Make messages call ``X[i]`` ``image_names[i]`` and ``y[i]`` ``label_names[i]``.

    Indices past the end get the last name, so that one file name covers all sections of a stack.
    """
    with _image_names.set(image_names), _label_names.set(label_names):
        yield


def get_sample_index() -> int | None:
    """Return the index of the enclosing `open_sample_scope`, or None outside any."""
    return _sample_index.get()


def get_sample_name(index: int | None = None, argument: str = "X") -> SampleName:
    """Return the name of ``argument[index]`` in messages: ``"X[3]"``, or from `use_sample_names`.

    Inside `open_sample_scope`, the scope's index replaces ``index`` for the arguments ``X``, ``y``,
    ``y_true`` and ``y_pred``. With neither index, the name is "The image".
    """
    if argument not in _IMAGE_ARGUMENTS + _LABEL_ARGUMENTS:
        return SampleName(f"{argument}[{index}]", index)
    if (scope_index := get_sample_index()) is not None:
        index = scope_index
    names = (_label_names if argument in _LABEL_ARGUMENTS else _image_names).get()
    if index is None:
        return SampleName(names[0] if len(names) == 1 else "The image")
    if names:
        return SampleName(names[min(index, len(names) - 1)], index)
    return SampleName(f"{argument}[{index}]", index)
