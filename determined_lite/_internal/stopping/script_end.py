"""Tells how a script ended, for code that has no `with` block to see the exception."""

import builtins
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any


class _Latest:
    exit: SystemExit | None = None


class ScriptEnd:
    """Knows of the uncaught errors and the exits that come after it was made."""

    def __init__(self) -> None:
        self._earlier = _latest()

    def exception(self) -> BaseException | None:
        return next((it for it in _latest() if it not in self._earlier), None)


def _latest() -> list[BaseException]:
    return [it for it in (getattr(sys, "last_value", None), _Latest.exit) if it is not None]


def watch_exits() -> None:
    """Wrap the functions that exit, because Python tells exit handlers no exit code."""
    for module, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
        if hasattr(module, name):  # `python -S` has only the first.
            setattr(module, name, _noting(getattr(module, name)))


def _noting(function: Callable[..., object]) -> Callable[..., None]:
    @functools.wraps(function)
    def exit(*args: Any, **kwargs: Any) -> None:
        try:
            function(*args, **kwargs)
        except SystemExit as raised:
            if threading.current_thread() is threading.main_thread():
                _Latest.exit = SystemExit(raised.code)  # A copy, which keeps no frames alive.
            raise

    return exit
