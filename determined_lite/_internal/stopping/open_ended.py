"""Tells how code ended that began an attempt with no `with` block, as `core_v2.init()` does.

Python gives exit handlers no exit code, and a trace function would slow the loop. But a frame that has ended
still shows whether its last instruction was a return.
"""

import ast
import dis
import functools
import linecache
import sys
import threading
import traceback
from collections.abc import Collection
from types import FrameType
from typing import ClassVar, NoReturn


class Callers:
    """The calls that were under way when the attempt began. They keep their local variables alive."""

    def __init__(self, caller: FrameType) -> None:
        self._frames = _stack(caller)
        self._line = caller.f_lineno

    def have_succeeded(self, exiting: Collection[FrameType] = ()) -> bool:
        """Whether no exception can have cut their work short. The `exiting` frames called `sys.exit()`."""
        spared = {*_stack(sys._getframe()), *exiting}
        if not all(frame in spared or _has_returned(frame) for frame in self._frames):
            return False
        return not _may_swallow_errors(self._frames[0].f_code.co_filename, self._line)

    def at_exit(self) -> tuple[bool, SystemExit | None]:
        """Whether they have succeeded, and what `sys.exit()` raised if that has ended the script."""
        if _LastExit.frames and not any(map(_has_returned, _LastExit.frames)):
            return self.have_succeeded(_LastExit.frames), SystemExit(_LastExit.code)
        return self.have_succeeded(), None


class _LastExit:
    code: str | int | None = None
    frames: ClassVar[list[FrameType]] = []


def watch_exits() -> None:
    """Call this on import, because `sys.exit(main())` looks up the function before it calls `main`."""
    usual = sys.exit

    @functools.wraps(usual)
    def exit(code: str | int | None = None, /) -> NoReturn:
        if threading.current_thread() is threading.main_thread():
            _LastExit.code, _LastExit.frames = code, _stack(sys._getframe())
        usual(code)

    sys.exit = exit


def _stack(innermost: FrameType) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(innermost)]


def _has_returned(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_")


def _may_swallow_errors(file: str, line: int) -> bool:
    """Whether the line is in a `try` with an `except` that may not raise. Such an error leaves no trace."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # The file has been edited since.
        return True
    return any(
        not isinstance(handler.body[-1], ast.Raise)
        for node in ast.walk(tree)
        if isinstance(node, ast.Try) and node.lineno <= line <= (node.body[-1].end_lineno or 0)
        for handler in node.handlers
    )
