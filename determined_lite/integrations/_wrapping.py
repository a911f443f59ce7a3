"""Temporarily replaces a method of one object, where a trainer has no suitable callback."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

from determined_lite import errors


def require_release(extra: str, installed: str, oldest: tuple[int, int], newest: tuple[int, int]) -> None:
    """The wrapped methods are private, and any minor release may change what they do."""
    if not oldest <= tuple(map(int, re.findall(r"\d+", installed)[:2])) <= newest:
        raise errors.MissingExtra(
            f"DetCallback needs {extra}>={oldest[0]}.{oldest[1]},<{newest[0]}.{newest[1] + 1}, and "
            f"{installed} is installed. Install determined-lite[{extra}]."
        )


@contextlib.contextmanager
def wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, `owner.name(...)` calls `wrapper(original, ...)`. The class is unchanged."""
    if not hasattr(owner, name):
        package = type(owner).__module__.partition(".")[0]
        raise errors.Error(
            f"This release of {package} has no {type(owner).__name__}.{name}, which DetCallback needs. "
            "Install the release that determined-lite's extra asks for."
        )
    own = vars(owner).get(name)
    setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)
