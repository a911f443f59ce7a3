"""Helpers that validate the fields of stored documents.

A checksum shows only that a document is unchanged since it was written. Readers also run these tests, so that
a wrong value is reported as damage to its file and does not cause a confusing error later.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

Test = Callable[[Any], bool]
Shape = Mapping[str, Test]

Row = TypeVar("Row", bound=NamedTuple)

_ABSENT = object()
YEAR_9999 = 253_370_000_000


def check(document: Any, shape: Shape) -> None:
    """Raise `ValueError` unless each field that `shape` names passes its test."""
    for name, test in shape.items():
        value = document.get(name, _ABSENT)
        if not test(value):
            raise ValueError(f"it lacks {name!r}" if value is _ABSENT else f"its {name} is {value!r:.200}")


def row(kind: type[Row], fields: Any, shape: Shape) -> Row:
    """Validate a JSON list and convert it to a named tuple. Optional fields at its end may be missing."""
    check(dict(zip(kind._fields[: len(fields)], fields, strict=True)), shape)
    return kind._make([*fields, *(kind._field_defaults[name] for name in kind._fields[len(fields) :])])


def of(*kinds: type) -> Test:
    return lambda value: type(value) in kinds


def one_of(*choices: str) -> Test:
    return lambda value: value in choices


def or_none(test: Test) -> Test:
    return lambda value: value is None or test(value)


def optional(test: Test) -> Test:
    return lambda value: value is _ABSENT or test(value)


def all_optional(**shape: Test) -> Shape:
    return {name: optional(test) for name, test in shape.items()}


def list_of(test: Test) -> Test:
    return lambda value: type(value) in (list, tuple) and all(map(test, value))


def row_of(*tests: Test) -> Test:
    return lambda row: (
        isinstance(row, list | tuple)
        and len(row) == len(tests)
        and all(test(value) for test, value in zip(tests, row, strict=True))
    )


def dict_of(test: Test) -> Test:
    return lambda value: type(value) is dict and all(map(test, value.values()))


def having(shape: Shape) -> Test:
    fields = shape.items()
    return lambda value: type(value) is dict and all(test(value.get(name, _ABSENT)) for name, test in fields)


def exactly(shape: Shape) -> Test:
    has_fields = having(shape)
    return lambda value: has_fields(value) and value.keys() <= shape.keys()


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def is_time(value: Any) -> bool:
    """Accept a timestamp or a duration, in seconds."""
    return type(value) in (float, int) and 0 <= value < YEAR_9999


def is_number(value: Any) -> bool:
    return type(value) in (float, int)


def is_text(value: Any) -> bool:
    return isinstance(value, str)


is_flag, is_mapping = of(bool), of(dict)
