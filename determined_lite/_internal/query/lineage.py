"""Where a run's history leaves the straight line: its rewinds, and the runs that it was forked from."""

import dataclasses
import datetime

from determined_lite._internal.checkpoint import names
from determined_lite._internal.record.forks import Fork
from determined_lite._internal.record.log.run_state import RunState
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import lookup


@dataclasses.dataclass(frozen=True)
class Rewind:
    """A time when the run went back, or forward again, to one of its checkpoints.

    Attributes:
        time: When it happened.
        after_attempt: The number of the attempt that it followed.
        checkpoint: The id of the checkpoint that became the resume point, or None for the run's beginning.
        steps_completed: That checkpoint's step.
        reason: Why the guard did it. It is None for `det-lite rewind`.
    """

    time: datetime.datetime
    after_attempt: int
    checkpoint: str | None
    steps_completed: int | None
    reason: str | None


@dataclasses.dataclass(frozen=True)
class ForkPoint:
    """Where a fork left its parent. The parent may have been removed since.

    Attributes:
        run: The parent's name.
        url: The parent's URL, for `open_run()`.
        checkpoint: The id of the parent's checkpoint.
        steps_completed: That checkpoint's step.
    """

    run: str
    url: str
    checkpoint: str
    steps_completed: int | None


def fork_point(state: RunState) -> ForkPoint | None:
    fork = Fork.of(state)
    return ForkPoint(fork.run, names.url(fork.storage, fork.run), fork.uuid, fork.step) if fork else None


def is_fork_of(state: RunState, parent: RunLog) -> bool:
    fork = Fork.of(state)
    if fork is None or fork.run != parent.name or not parent.state.attempts:
        return False
    if fork.uuid in parent.state.checkpoints:  # This holds in a storage that was moved or copied too.
        return True
    is_here = names.url(fork.storage, fork.run) == names.url(parent.store, parent.name)
    # The parent may have been removed, and its name used again.
    return is_here and parent.state.attempts[0].started <= state.attempts[0].started


def ancestors(log: RunLog) -> list[ForkPoint]:
    """Where the run left its parent, where that left its own, and so on as far as this storage has them."""
    line: list[ForkPoint] = []
    while (point := fork_point(log.state)) and point not in line:
        line.append(point)
        try:
            parent = RunLog(log.store, point.run)
        except lookup.UNREADABLE:
            break
        if not is_fork_of(log.state, parent):
            break
        log = parent
    return line
