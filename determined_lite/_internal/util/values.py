"""Turning users' values into plain data that can be stored as JSON."""

import datetime
import enum
import math
import numbers
import os
import uuid
from collections.abc import Mapping
from typing import Any

_ALWAYS_PLAIN = frozenset({float, str, bool, type(None)})
# Python refuses to write or parse a longer integer.
_MOST_DIGITS = 4300
_TOO_LARGE = 10**_MOST_DIGITS

_LARGEST_ARRAY = 1_000_000
# Strict JSON has no NaN or infinity, so the record stores them as a dict with this one key.
FLOAT_TAG = "$float"


def plain(value: Any, where: str) -> Any:
    """A deep copy made of dicts, lists, strings, numbers and None. `where` names the value in errors."""
    if type(value) in _ALWAYS_PLAIN:
        return value
    if type(value) is int:
        if abs(value) >= _TOO_LARGE:
            raise ValueError(f"{where} has over {_MOST_DIGITS} digits, which cannot be recorded.")
        return value
    if isinstance(value, enum.Enum):
        return plain(value.value, where)
    if isinstance(value, float):
        return float(value)
    if hasattr(value, "tolist") and not isinstance(value, type):  # NumPy, torch, JAX
        if (count := math.prod(getattr(value, "shape", ()))) > _LARGEST_ARRAY:
            raise ValueError(
                f"{where} has {count:,} elements, and at most {_LARGEST_ARRAY:,} can be recorded. "
                "Reduce it first, or put it in a checkpoint."
            )
        converted = value.tolist()
        if type(converted) is not type(value):
            return plain(converted, where)
    if isinstance(value, Mapping):
        return _plain_mapping(value, where)
    if isinstance(value, list | tuple):
        return [plain(item, f"{where}[{index}]") for index, item in enumerate(value)]
    if isinstance(value, numbers.Integral):
        return plain(int(value), where)
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, str | os.PathLike | uuid.UUID):
        return str(value)
    if hasattr(value, "numpy"):  # TensorFlow
        return plain(value.numpy(), where)
    raise TypeError(
        f"{where} is a {type(value).__name__}, which cannot be stored as JSON. "
        "Use numbers, strings, lists and dicts."
    )


def plain_dict(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{where} must be a dict, not {type(value).__name__}")
    return _plain_mapping(value, where)


def _plain_mapping(mapping: Mapping[Any, Any], where: str) -> dict[str, Any]:
    copy = {}
    for key, item in mapping.items():
        name = key if type(key) is str else _key_text(key, where)
        if name in copy:
            raise ValueError(f"{where} has two keys that are both stored as {name!r}. Rename one.")
        is_plain = type(item) in _ALWAYS_PLAIN or (type(item) is int and abs(item) < _TOO_LARGE)
        copy[name] = item if is_plain else plain(item, f"{where}[{key!r}]")
    if FLOAT_TAG in copy:
        refuse_float_tag(copy, where)
    return copy


def flattened(mapping: dict[str, Any]) -> dict[str, Any]:
    """Name the values of nested dicts with dots. A dict stays whole if that would give one name twice."""
    if dict not in map(type, mapping.values()):
        return mapping
    flat: dict[str, Any] = {}
    for name, value in mapping.items():
        inner = flattened(value) if type(value) is dict else {}
        named = {f"{name}.{key}": item for key, item in inner.items()}
        is_free = named and not any(key in flat or key in mapping for key in named)
        flat.update(named if is_free else {name: value})
    return flat


def is_float_tag(value: dict[str, Any]) -> bool:
    return len(value) == 1 and value.get(FLOAT_TAG) in ("nan", "inf", "-inf")


def refuse_float_tag(value: dict[str, Any], where: str) -> None:
    if is_float_tag(value):
        raise ValueError(
            f"{where} is {value!r}, which is how the number {value[FLOAT_TAG]} is stored, so it would be "
            "read back as that number. Use another key."
        )


def _key_text(key: object, where: str) -> str:
    converted = plain(key, f"a key of {where}")
    if not isinstance(converted, str | int | float):
        raise TypeError(f"{where} has the key {key!r}. Keys must be strings or numbers.")
    return str(converted)


def step_count(value: Any, where: str = "steps_completed") -> int:
    """`value` as an int, if it is a whole number that is not negative."""
    count = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(count, float) and count.is_integer():
        count = int(count)
    if not isinstance(count, int) or isinstance(count, bool):
        raise TypeError(f"{where} must be a whole number, not {value!r}")
    if not 0 <= count < 2**63:
        raise ValueError(f"{where} must be 0 or more and fit in 63 bits, not {value!r}")
    return int(count)


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
