"""Why a process is asked to stop, and how its attempt ended."""

import contextlib
import enum
from collections.abc import Callable, Iterator
from typing import NamedTuple

from determined_lite import errors


class StopReason(enum.IntEnum):
    """When several requests arrive, the one with the highest value wins."""

    NONE = 0
    DEADLINE = 1
    SPOT_NOTICE = 2
    MASTER = 3
    SUPERVISOR = 4
    SIGNAL = 5
    INTERRUPT = 6
    COMMAND = 7
    SEARCH = 8

    @property
    def ending(self) -> "Ending":
        """The ending of an attempt that stops for this reason."""
        return _ENDINGS[self]


class Ending(NamedTuple):
    outcome: str  # completed, preempted, cancelled or failed
    reason: str | None = None
    error: BaseException | None = None

    @classmethod
    def failed(cls, error: BaseException) -> "Ending":
        return cls("failed", f"{type(error).__name__}: {error}", error)


_ENDINGS = {
    StopReason.NONE: Ending("completed"),
    StopReason.DEADLINE: Ending("preempted", "the deadline was near"),
    StopReason.SPOT_NOTICE: Ending("preempted", "the cloud gave notice"),
    StopReason.MASTER: Ending("preempted", "the master asked"),
    StopReason.SUPERVISOR: Ending("preempted", "the supervisor asked"),
    StopReason.SIGNAL: Ending("preempted", "a signal asked"),
    StopReason.INTERRUPT: Ending("cancelled", "Ctrl-C was pressed"),
    StopReason.COMMAND: Ending("cancelled", "a stop was requested"),
    StopReason.SEARCH: Ending("completed", "the search stopped this trial"),
}


class StopRequests:
    """The highest request so far. Threads and signal handlers add theirs without a lock."""

    def __init__(self) -> None:
        self.reason = StopReason.NONE

    def request_stop(self, reason: int) -> None:
        request = StopReason(reason)
        # Python switches threads and runs handlers only at calls and loops, so this overwrites nothing.
        if request > self.reason:
            self.reason = request


class Interruptions(StopRequests):
    """Stop requests and errors from signal handlers and other threads. It takes no lock."""

    def __init__(self) -> None:
        super().__init__()
        self.error: Exception | None = None
        self.checks: list[Callable[[], None]] = []  # each raises the error of a background task, if any
        self._committing = False
        self._deferred: BaseException | None = None

    def fail(self, error: Exception) -> None:
        """Make every later call raise `error`."""
        self.error = self.error or error

    def end_script(self, error: BaseException) -> None:
        """For signal handlers: raise `error` now, or once the commit in progress is over."""
        if not self._committing:
            raise error
        self._deferred = error

    @contextlib.contextmanager
    def committing(self) -> Iterator[None]:
        """Delay signal handlers' exceptions until the commit ends, so a written checkpoint is not lost."""
        self._committing = True
        try:
            yield
        finally:
            self._committing = False
            deferred, self._deferred = self._deferred, None
            if deferred is not None:
                raise deferred

    def raise_if_superseded(self) -> None:
        """A save checks only this, because no other pending error is a reason to give up the weights."""
        if isinstance(self.error, errors.Superseded):
            raise self.error

    def raise_pending(self) -> None:
        for check in self.checks:
            check()
        if self.error is not None:
            raise self.error
