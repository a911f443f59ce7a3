"""Remembers how an object was built. A script that resumes twice in one process has trained it since."""

import functools
from typing import Any, TypeVar, cast

T = TypeVar("T")


def remember(owner: Any, value: T) -> T:
    """Return the value that was first given for `owner`."""
    try:
        return cast(T, _values().setdefault(owner, value))
    except TypeError:  # A class with __slots__ has no weak references.
        return value


@functools.cache
def _values() -> Any:
    from torch.utils.weak import WeakIdKeyDictionary

    return WeakIdKeyDictionary()
