"""Taking dataclasses, named tuples and enums apart, and building them again without calling their code."""

import dataclasses
import enum
from typing import Any

TAGS = ("dataclass", "namedtuple", "enum")


def tag_of(kind: type) -> str | None:
    """How instances of `kind` are stored, or None if they are not of the three kinds."""
    if issubclass(kind, enum.Enum):
        return "enum"
    if issubclass(kind, tuple):
        return "namedtuple" if hasattr(kind, "_fields") else None
    # One that extends a built-in container holds more than its attributes.
    is_plain = not issubclass(kind, dict | list | set | int | float | str | bytes | BaseException)
    return "dataclass" if is_plain and hasattr(kind, "__dataclass_fields__") else None


def is_dataclass(value: object) -> bool:
    return tag_of(type(value)) == "dataclass"


def is_frozen(value: Any) -> bool:
    return is_dataclass(value) and bool(value.__dataclass_params__.frozen)


def field_names(kind: Any) -> list[str]:
    return [*kind._fields] if issubclass(kind, tuple) else [field.name for field in dataclasses.fields(kind)]


def attributes(value: Any) -> dict[str, Any]:
    """The fields that are set, and whatever else was assigned, such as in `__post_init__`."""
    if isinstance(value, tuple):
        return dict(zip(field_names(type(value)), value, strict=True))
    fields = {name: getattr(value, name) for name in field_names(type(value)) if hasattr(value, name)}
    others = {name: item for name, item in getattr(value, "__dict__", {}).items() if name[:2] != "__"}
    return fields | others


def static_functions(value: Any) -> dict[str, Any]:
    """The fields that hold functions and that JAX or Flax treats as constant, such as an Optax optimizer."""
    if not is_dataclass(value):
        return {}
    return {
        field.name: item
        for field in dataclasses.fields(value)
        if field.metadata.get("static") or not field.metadata.get("pytree_node", True)
        if _is_function(item := getattr(value, field.name, None))
    }


def _is_function(value: object) -> bool:
    return callable(value) or (isinstance(value, tuple) and any(map(callable, value)))


def member_key(member: Any) -> str | int:
    """A combination of flags has no name of its own, so flags are stored as numbers."""
    return int(member.value) if isinstance(member, enum.Flag) else str(member.name)


def build(kind: Any, values: dict[str, Any]) -> Any:
    """Make an instance without `__init__`, which could convert the values a second time."""
    if issubclass(kind, tuple):
        return tuple.__new__(kind, [values[name] for name in kind._fields])
    instance = object.__new__(kind)
    assign(instance, values)
    return instance


def assign(instance: Any, values: dict[str, Any]) -> None:
    """Set a dataclass's attributes, even if it is frozen."""
    for name in attributes(instance).keys() - values.keys():
        if name in getattr(instance, "__dict__", ()) and hasattr(type(instance), name):
            del vars(instance)[name]  # a cached property, which would be stale
    for name, value in values.items():
        object.__setattr__(instance, name, value)
