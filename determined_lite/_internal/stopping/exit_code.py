"""Keeps a process from exiting with 0 after it has left a run unfinished.

The script goes on after its `with` block as usual. Only the code that the process finally exits with changes.
"""

import atexit
import contextlib
import gc
import os
import pathlib
import signal
import sys
import threading
from collections.abc import Hashable, Iterator
from types import FrameType
from typing import Any, ClassVar

from determined_lite._internal.schedulers import torchrun

EXIT_PREEMPTED = os.EX_TEMPFAIL
EXIT_CANCELLED = 128 + signal.SIGINT
EXIT_PERMANENT = os.EX_CONFIG  # a supervisor's, after an error that no restart can cure
EXIT_HUNG = 124  # as timeout(1) has it
EXIT_CODES = {"completed": 0, "preempted": EXIT_PREEMPTED, "cancelled": EXIT_CANCELLED, "failed": 1}

# These stop runs on purpose, and their exit code is the result of the tests.
_TEST_RUNNERS = ("_pytest.", "unittest.", "doctest", "determined_lite.testing.")
# A process that one of these starts ends with os._exit().
_FORKING_MODULES = ("multiprocessing.popen_fork", "multiprocessing.forkserver")


class _Process:
    unfinished: ClassVar[dict[Hashable, int]] = {}  # the exit code that each such run calls for
    own_code = 0  # what the script passed to sys.exit()


def note_outcome(run: Hashable, outcome: str, error: BaseException | None) -> bool:
    """Note how an attempt ended, and with which exception. True if that will change the exit code."""
    _Process.unfinished.pop(run, None)
    if outcome == "completed":
        if not _Process.unfinished and sys.gettrace() is _trace_nothing:
            sys.settrace(None)
        return False
    frames = list(_main_frames())
    if any(str(frame.f_globals.get("__name__")).startswith(_TEST_RUNNERS) for frame in frames):
        return False
    _Process.unfinished[run] = _code_of(error) or EXIT_CODES[outcome]
    if outcome == "cancelled" and (marker := _cancellation_marker()):
        with contextlib.suppress(OSError):
            marker.write_text(torchrun.restart_count(os.environ))
    if frames and sys.gettrace() is None and threading.current_thread() is threading.main_thread():
        # Exit handlers are not told the script's own exit code, but it passes through the outermost frame.
        frames[-1].f_trace, frames[-1].f_trace_lines = _note_own_code, False
        sys.settrace(_trace_nothing)
    if any(frame.f_globals.get("__name__") in _FORKING_MODULES for frame in frames):
        import multiprocessing.util

        multiprocessing.util.Finalize(None, _exit_forked_process, exitpriority=-sys.maxsize)
    return True


def exit_sooner() -> None:
    """For a failed process that a signal would have ended by now, as torchrun's does after a rank's death.

    The restart waits for this process, and most of an exit with torch goes to Python's last collections.
    """
    atexit.register(gc.freeze)


def exit_if_cancelled() -> None:
    """End a rank that plain torchrun has restarted, because it took a cancelled run for a crash.

    After a preemption the ranks do go on, since that is how an elastic job outlives one of its machines.
    """
    marker = _cancellation_marker()
    if marker and marker.exists() and marker.read_text() != torchrun.restart_count(os.environ):
        print("The run was cancelled, so torchrun's restart does not continue it.", file=sys.stderr)
        sys.exit(EXIT_CANCELLED)


def _cancellation_marker() -> pathlib.Path | None:
    """A file in the folder that torchrun makes for each launch. It holds the number of the restart."""
    folder = torchrun.launch_folder(os.environ)
    return folder / "det-lite-cancelled" if folder else None


def _main_frames() -> Iterator[FrameType]:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _code_of(error: BaseException | None) -> int:
    if not isinstance(error, SystemExit) or error.code is None:
        return 0
    return error.code % 256 if isinstance(error.code, int) else 1


def _trace_nothing(frame: FrameType, event: str, argument: Any) -> None:
    """Python calls a frame's own trace function only while there is a global one."""


def _note_own_code(frame: FrameType, event: str, argument: Any) -> Any:
    if event == "exception":
        _Process.own_code = _code_of(argument[1])
    return _note_own_code


def _last_code() -> int:
    return next(reversed(_Process.unfinished.values()), 0)


def _exit_forked_process() -> None:
    error = sys.exc_info()[1]
    is_success = error is None or (isinstance(error, SystemExit) and not _code_of(error))
    if is_success and _last_code():
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, ValueError, OSError):
                stream.flush()
        os._exit(_last_code())


def _replace_exit_code() -> None:
    """Have the C library exit with our code, after Python has run all exit handlers and closed all files."""
    if not _last_code():
        return
    import ctypes

    code = _Process.own_code or (1 if hasattr(sys, "last_value") else _last_code())
    libc = ctypes.CDLL(None)
    # The functions run in reverse order, each with its one argument.
    for function, argument in ((libc["_exit"], code), (libc["fflush"], None)):
        libc["__cxa_atexit"](function, ctypes.c_void_p(argument), None)


# This is registered before any context is, so it runs after the contexts that are closed at exit.
atexit.register(_replace_exit_code)
os.register_at_fork(after_in_child=_Process.unfinished.clear)
