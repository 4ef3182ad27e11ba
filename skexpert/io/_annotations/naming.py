"""Deriving class names, label values and object ids from the shapes' classes and names."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import count

from .shapes import Shape

#: The class of shapes that have neither a class nor a name.
UNCLASSIFIED = "unclassified"
#: In lower case. QuPath's pixel classifiers use "Ignore*" for the background.
_BACKGROUND_NAMES = ("background", "bg", "ignore*")
#: The default names of ImageJ's ROI Manager and of roifile.
_GENERATED_NAME = re.compile(r"\d{4,}(-\d+)+|[0-9a-f]{8}(-[0-9a-f]+){4,}|F\d+-C.*")
#: What the ROI Manager appends to a name that it has already.
_DUPLICATE_SUFFIX = re.compile(r"(?<=\S)(-\d+)+$")
_TRAILING_NUMBER = re.compile(r"[\s_#.]*\d+$")
#: Names such as "CA1" and "class 2", whose number does not count objects.
_NUMBERED_CLASS = re.compile(r"(?!ROI)[A-Z]+\d+|(?i:class)[\s_]*\d+")
#: A class name that states its label value.
_NAME_WITH_VALUE = re.compile(r"(?:(?:group|class)[\s_]*)?(\d+)", re.IGNORECASE)


def _get_given_name(shape: Shape) -> str:
    """Return the name that a user gave ``shape``, or an empty string."""
    if shape.object_id or _GENERATED_NAME.fullmatch(shape.name):
        return ""
    return _DUPLICATE_SUFFIX.sub("", shape.name.strip())


def _remove_number(name: str) -> str:
    return name if _NUMBERED_CLASS.fullmatch(name) else _TRAILING_NUMBER.sub("", name)


def _find_repeated_names(shapes: Sequence[Shape]) -> set[str]:
    """Return the given names that several shapes of one plane have."""
    counts = Counter((shape.plane, _get_given_name(shape)) for shape in shapes)
    return {name for (_, name), shape_count in counts.items() if shape_count > 1}


def is_background(shape: Shape) -> bool:
    """Return whether the class or name of ``shape`` denotes the background."""
    return find_class_name(shape, {}).casefold() in _BACKGROUND_NAMES


def collect_class_names(files: Iterable[Sequence[Shape]], scribbles: bool) -> set[str]:
    """Return the classes of the shapes of some files. A shape without a class has its name.

    A number at the end of a name counts objects, and is removed, unless such a name is repeated in
    one plane or ``scribbles`` would be left with a single class.
    """
    class_names: set[str] = set()
    given_names: set[str] = set()
    repeated_names: set[str] = set()
    for shapes in files:
        class_names.update(shape.class_name for shape in shapes if shape.class_name)
        unclassified = [shape for shape in shapes if not (shape.class_name or shape.is_container)]
        given_names.update(map(_get_given_name, unclassified))
        repeated_names |= _find_repeated_names(unclassified)
    prefixes = {name: _remove_number(name) for name in given_names}
    class_prefixes = {prefixes[name] for name in repeated_names if prefixes[name] != name}
    if scribbles and len(class_names | set(prefixes.values())) == 1:
        class_prefixes = set(prefixes.values())
    for name, prefix in prefixes.items():
        class_names.add((name if prefix in class_prefixes else prefix) or UNCLASSIFIED)
    return class_names


def _make_sort_key(name: str) -> tuple[list[str | int], str]:
    """Return a key that sorts numbers by value and ignores case."""
    tokens = re.split(r"(\d+)", name.casefold())
    return [int(token) if token.isdecimal() else token for token in tokens], name


def assign_class_values(class_names: set[str], unlabeled: int) -> dict[str, int]:
    """Return a label value other than ``unlabeled`` for each class, in ascending order."""
    names = sorted(class_names, key=_make_sort_key)
    backgrounds = [name for name in names if name.casefold() in _BACKGROUND_NAMES]
    if set(names) - {*backgrounds, UNCLASSIFIED} and UNCLASSIFIED in names:
        names.remove(UNCLASSIFIED)
    values = {
        name: int(match[1])
        for name in names
        if (match := _NAME_WITH_VALUE.fullmatch(name)) and int(match[1]) != unlabeled
    }
    used_values = {unlabeled, *values.values()}
    # Names that differ only in case, and all names of the background, share one value.
    keys = {name: name.casefold() for name in names} | dict.fromkeys(backgrounds, "")
    value_by_key = {} if unlabeled == 0 else {"": 0}
    next_value = 1
    for name in [*backgrounds, *names]:
        if name not in values and keys[name] not in value_by_key:
            while next_value in used_values:
                next_value += 1
            value_by_key[keys[name]] = next_value
            used_values.add(next_value)
        values[name] = values[name] if name in values else value_by_key[keys[name]]
    return dict(sorted(values.items(), key=lambda item: item[1]))


def extend_class_values(
    classes: Mapping[str, int], class_names: Iterable[str], reserved_values: Iterable[int]
) -> dict[str, int]:
    """Return ``classes`` with a value for each new name, outside ``reserved_values``.

    A name that differs only in case, or is another name of the background, gets the known value.
    """

    def get_key(name: str) -> str:
        return "" if name.casefold() in _BACKGROUND_NAMES else name.casefold()

    values = dict(classes)
    value_by_key = {get_key(name): value for name, value in classes.items()}
    used_values = {*reserved_values, *classes.values()}
    for name in sorted(set(class_names) - set(classes), key=_make_sort_key):
        if get_key(name) not in value_by_key:
            match = _NAME_WITH_VALUE.fullmatch(name)
            free_value = next(value for value in count(1) if value not in used_values)
            value_by_key[get_key(name)] = int(match[1]) if match else free_value
        values[name] = value_by_key[get_key(name)]
        used_values.add(values[name])
    return dict(sorted(values.items(), key=lambda item: item[1]))


def find_class_name(shape: Shape, classes: Mapping[str, int]) -> str:
    """Return the class of ``shape``: if it has only a name, the longest form in ``classes``."""
    if shape.class_name:
        return shape.class_name
    given_name = _get_given_name(shape)
    for name in (shape.name, given_name):
        if name in classes:
            return name
    return _remove_number(given_name) or UNCLASSIFIED


def assign_object_ids(shapes: Sequence[Shape]) -> list[int]:
    """Return each shape's id: the one in its name, or else the next free one in file order.

    Shapes in different planes are one object if they have the same numbered name, like "cell 3".
    """
    repeated_names = _find_repeated_names(shapes)
    last_id = max((shape.object_id or 0 for shape in shapes), default=0)
    id_by_name: dict[str, int] = {}
    used_ids = set()
    object_ids = []
    for shape in shapes:
        name = _get_given_name(shape)
        object_id = shape.object_id or id_by_name.get(name)
        # An outline that was duplicated or split in a viewer keeps its name.
        if object_id is None or (shape.plane, object_id) in used_ids:
            object_id = last_id = last_id + 1
        if name != _remove_number(name) and name not in repeated_names:
            id_by_name[name] = object_id
        used_ids.add((shape.plane, object_id))
        object_ids.append(object_id)
    return object_ids
