"""Classifying a command's exit, and checking whether an attempt made progress."""

import signal
from typing import NamedTuple

from determined_lite._internal.backends.supervision import ChildReports
from determined_lite._internal.record.log.run_state import RunState
from determined_lite._internal.stopping.exit_code import EXIT_CODES, EXIT_PERMANENT
from determined_lite._internal.stopping.interruptions import StopReason

STOPPED_BY_SIGNAL = (128 + signal.SIGTERM, 128 + signal.SIGUSR2, 128 + signal.SIGHUP)


class Exit(NamedTuple):
    code: int  # negative for a signal
    who: str = "the command"

    def __str__(self) -> str:
        if self.code >= 0:
            return f"{self.who} exited with code {self.code}"
        known = -self.code in set(signal.Signals)
        return (
            f"{self.who} was killed by {signal.Signals(-self.code).name if known else f'signal {-self.code}'}"
        )


class ExitStatus(NamedTuple):
    outcome: str
    exit_code: int
    reason: str | None
    may_restart: bool = False


def shell_code(return_code: int) -> int:
    return 128 - return_code if return_code < 0 else return_code


def cause_rank(return_code: int) -> int:
    """A sort key that puts the likeliest cause first.

    That is a permanent error, then a kill, then any other error, then SIGTERM, then success.
    """
    code = shell_code(return_code)
    if code == EXIT_PERMANENT:
        return -1
    return 3 if code == 0 else 2 if code == 128 + signal.SIGTERM else 0 if code > 128 else 1


def local_exit(code: int, reports: ChildReports, who: str = "the command") -> Exit:
    if reports.permanent_error and code:
        return Exit(EXIT_PERMANENT, who)
    if reports.failed_rank is None:
        return Exit(code, who)
    rank, rank_code = reports.failed_rank
    return Exit(rank_code, f"rank {rank}")


def classify_exit(exit: Exit, reports: ChildReports, stop: StopReason) -> ExitStatus:
    """Prefer the reported outcome to the exit code, which a shell or torchrun may have changed."""
    code, ending = shell_code(exit.code), reports.decisive_attempt[1]
    was_caught = reports.permanent_error and ending and ending["outcome"] == "failed"
    if code == EXIT_PERMANENT or was_caught:
        cause = reports.refusal or reports.permanent_error or (ending or {}).get("reason") or str(exit)
        return ExitStatus("failed", EXIT_PERMANENT, cause)
    if reports.refusal:
        return ExitStatus("failed", code or 1, reports.refusal)
    if ending is None:
        if stop:
            return _status(stop.ending.outcome, f"{stop.ending.reason}, and {exit}")
        if code == 0 and not reports.attempts:
            return _status("completed", None)
        return ExitStatus("failed", code or 1, str(exit), may_restart=True)

    outcome, reason = ending["outcome"], ending["reason"]
    if outcome == "completed" and code:
        if stop:
            return _status(stop.ending.outcome, f"{stop.ending.reason}, and {exit}")
        return ExitStatus("failed", code, f"the run completed, but then {exit}")
    # When one rank fails, torchrun ends the others with SIGTERM, which looks like a preemption to them.
    ended_by_torchrun = outcome == "preempted" and not (
        ending["orderly"] or stop or code in (0, *STOPPED_BY_SIGNAL)
    )
    if outcome == "failed" or ended_by_torchrun:
        cause = str(exit) if ended_by_torchrun or exit.code < 0 else reason
        return ExitStatus("failed", code or 1, cause, may_restart=not stop)
    if outcome == "preempted" and stop:
        outcome = stop.ending.outcome
    return _status(outcome, reason)


def _status(outcome: str, reason: str | None) -> ExitStatus:
    return ExitStatus(outcome, EXIT_CODES[outcome], reason)


def made_progress(state: RunState, attempt: int) -> bool:
    """Whether an attempt saved a checkpoint beyond the step that it began at."""
    later = [entry.base for entry in state.attempts[attempt:] if entry.base]
    kept = [commit.point for commit in state.checkpoints.values()]
    points = [point for point in kept + later if point.attempt == attempt]
    base = state.attempts[attempt - 1].base
    if base is None or base.step is None:
        return bool(points)
    return any(point.step is None or point.step > base.step for point in points)
