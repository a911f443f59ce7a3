"""A supervised rank's side of hang detection: a thread that publishes progress and answers the supervisor.

The supervisor decides. A rank that holds the GIL or is stopped publishes nothing, which counts as silence.
"""

import contextlib
import faulthandler
import fcntl
import json
import os
import pathlib
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from determined_lite._internal.stopping import activity
from determined_lite._internal.util.background import Periodic

# Its default action is to do nothing, so it cannot harm a process that has no handler for it.
STACKS_SIGNAL = signal.SIGWINCH
# The supervisor's files. Each rank's own begin with its process id.
STACKS_REQUEST, ALERT, ALERT_DELIVERED = "stacks-request", "alert", "alert-delivered"

_SAVE_THREADS = ("det-lite: save", "det-lite: upload")
_COLLECTIVES = ("determined_lite._internal.ranks", "torch.distributed.distributed_c10d")


class Counts(NamedTuple):
    """What a rank has done so far. Only changes matter."""

    calls: int = 0  # of the library, by the training loop
    waits: int = 0  # looks at its stack that found it waiting for storage, or as the script announced
    loops: int = 0  # looks that found a loop moving on
    slow_work: int = 0  # looks that found it compiling, or writing a checkpoint by itself


class HangAlert(NamedTuple):
    title: str
    description: str
    end_reason: str | None = None  # given if the attempt is about to be killed
    skips_relayed: bool = False  # The supervisor has told the hooks that it can tell itself.


class _Process:
    calls = 0
    saving = 0
    silent_until = 0.0
    publisher: "Publisher | None" = None
    start_up_file: pathlib.Path | None = None


def note_progress() -> None:
    _Process.calls += 1
    if path := _Process.start_up_file:
        # This is not left to the thread, which may never get the GIL again.
        _Process.start_up_file = None
        with contextlib.suppress(OSError):
            path.unlink()


@contextlib.contextmanager
def saving() -> Iterator[None]:
    """For a block in which the script's own code writes a checkpoint."""
    _Process.saving += 1
    try:
        yield
    finally:
        _Process.saving -= 1


@contextlib.contextmanager
def allowing_silence(seconds: float) -> Iterator[None]:
    before = _Process.silent_until
    _Process.silent_until = max(before, time.monotonic() + seconds)
    try:
        yield
    finally:
        _Process.silent_until = before


def write_json(path: pathlib.Path, value: object) -> None:
    """Readers see all of it or none."""
    unfinished = path.with_name(f".{path.name}")
    unfinished.write_text(json.dumps(value))
    unfinished.replace(path)


def read_json(path: pathlib.Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def poll_interval(timeout: float) -> float:
    return min(timeout / 20, 1.0)


class Publisher:
    def __init__(self, folder: str, timeout: float, rank: int, deliver: Callable[[HangAlert], None]) -> None:
        """`deliver` passes an alert to the hooks."""
        self._folder = pathlib.Path(folder)
        self._path = self._folder / str(os.getpid())
        self._rank = rank
        self._deliver = deliver
        self._span = timeout / 4
        self._thread = threading.get_ident()
        self._first_call = _Process.calls
        self._counts = Counts()
        self._published: Counts | None = None
        self._last_call = time.monotonic()
        self._answered: object = None
        self._probe = activity.InterpreterProbe(STACKS_SIGNAL)
        self._loops = activity.LoopObserver(self._span)
        self._cleanup = contextlib.ExitStack()
        self._ticks = Periodic("Publishing progress", self._tick, poll_interval(timeout))

    def start(self) -> None:
        """Does nothing inside another context, or on a machine that lacks the supervisor's folder."""
        if _Process.publisher and _Process.publisher._path == self._path:
            return
        start_up_file = self._path.with_suffix(".starting")
        try:
            dump = self._cleanup.enter_context(self._path.with_suffix(".dump").open("ab"))
            fcntl.lockf(dump, fcntl.LOCK_EX | fcntl.LOCK_NB)  # It shows that this process is alive.
            start_up_file.touch()
            self._publish()
        except OSError:
            return
        if threading.current_thread() is threading.main_thread():
            self._probe.install()
            self._cleanup.callback(self._remove_probe)
        # This handler is written in C, so it needs no GIL. Forked workers inherit it.
        faulthandler.register(STACKS_SIGNAL, dump, chain=True)
        self._cleanup.callback(faulthandler.unregister, STACKS_SIGNAL)
        _Process.publisher, _Process.start_up_file = self, start_up_file
        self._ticks.wake()
        self._ticks.start()

    def stop(self) -> None:
        self._ticks.stop()
        self._cleanup.close()
        if _Process.publisher is self:
            _Process.publisher = _Process.start_up_file = None

    def _remove_probe(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._probe.remove()

    def _tick(self) -> None:
        calls = _Process.calls - self._first_call
        if calls != self._counts.calls:
            self._counts, self._last_call = self._counts._replace(calls=calls), time.monotonic()
            self._loops.reset()
        elif time.monotonic() - self._last_call > self._span:
            self._look_at_stacks()
        with contextlib.suppress(OSError):  # The supervisor notices a folder that it cannot write to.
            self._publish()
            if (request := read_json(self._folder / STACKS_REQUEST)) not in (None, self._answered):
                self._answered = request
                write_json(self._path.with_suffix(".answer"), {"request": request, **self._describe()})
            if self._rank == 0 and (alert := read_json(self._folder / ALERT)):
                (self._folder / ALERT).unlink()  # This fails if the supervisor has taken it back.
                self._deliver(HangAlert(*alert))
                (self._folder / ALERT_DELIVERED).touch()

    def _publish(self) -> None:
        if self._counts != self._published:
            write_json(self._path.with_suffix(".counts"), {"rank": self._rank, "counts": self._counts})
            self._published = self._counts

    def _look_at_stacks(self) -> None:
        stacks = {ident: activity.stack_of(frame) for ident, frame in _frames_of_other_threads().items()}
        own = stacks.get(self._thread, [])
        saves = [stacks.get(t.ident or 0, []) for t in threading.enumerate() if t.name in _SAVE_THREADS]
        if time.monotonic() < _Process.silent_until or any(map(activity.waits_for_storage, [own, *saves])):
            self._counts = self._counts._replace(waits=self._counts.waits + 1)
        elif self._loops.shows_work(own, self._probe.has_run()):
            self._counts = self._counts._replace(loops=self._counts.loops + 1)
        elif (_Process.saving and not _is_in_collective(own)) or any(
            map(activity.does_slow_work, stacks.values())
        ):
            self._counts = self._counts._replace(slow_work=self._counts.slow_work + 1)

    def _describe(self) -> dict[str, Any]:
        frames = _frames_of_other_threads()
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        own = activity.stack_of(frames.get(self._thread))
        return {
            "stacks": "\n".join(
                f"Thread {names.get(ident, ident)} (most recent call last):\n"
                + "".join(traceback.format_stack(frames[ident]))
                for ident in sorted(frames, key=lambda ident: ident != self._thread)
            ),
            "collectives": _torch_collectives(),
            "in_collective": _is_in_collective(own),
        }


def _frames_of_other_threads() -> dict[int, FrameType]:
    """A list with the caller's own frame would be a cycle, and keep the loop's tensors alive."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return frames


def _is_in_collective(stack: list[FrameType]) -> bool:
    return any(activity.module_of(frame).startswith(_COLLECTIVES) for frame in stack)


def _torch_collectives() -> int:
    """How many collectives the default process group has begun here. Reading this sends nothing."""
    try:
        return int(sys.modules["torch.distributed"].group.WORLD._get_sequence_number_for_group())
    except (KeyError, AttributeError, RuntimeError):
        return 0
