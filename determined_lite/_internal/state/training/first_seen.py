"""Remembers how an object was built. A script that resumes twice in one process has trained it since."""

import functools
from typing import Any, TypeVar, cast

T = TypeVar("T")


def remember(owner: Any, value: T, topic: str = "") -> T:
    """Return the value that was first given for `owner`."""
    try:
        return cast(T, _values(topic).setdefault(owner, value))
    except TypeError:  # A class with __slots__ has no weak references.
        return value


def recall(owner: Any, topic: str) -> Any:
    """The value that was remembered for `owner`, or None."""
    return _values(topic).get(owner)


@functools.cache
def _values(topic: str) -> Any:
    from torch.utils.weak import WeakIdKeyDictionary

    return WeakIdKeyDictionary()
