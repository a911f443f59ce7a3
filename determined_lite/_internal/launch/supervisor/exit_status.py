"""Judging how one start of a command ended, and whether a run is getting anywhere."""

import signal
from typing import NamedTuple

from determined_lite._internal.backends.supervision import Reported
from determined_lite._internal.launch.job import EXIT_CANCELLED, EXIT_PREEMPTED
from determined_lite._internal.record.log.run_state import RunState
from determined_lite._internal.stopping.interruptions import StopReason

STOPPED_BY_SIGNAL = (128 + signal.SIGTERM, 128 + signal.SIGUSR2)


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


def blame(return_code: int) -> int:
    """Lowest for the likeliest cause: a killed process makes others fail, and the rest are then ended."""
    code = shell_code(return_code)
    return 3 if code == 0 else 2 if code == 128 + signal.SIGTERM else 0 if code > 128 else 1


def local_exit(code: int, reported: Reported, who: str = "the command") -> Exit:
    return (
        Exit(reported.failed_rank[1], f"rank {reported.failed_rank[0]}")
        if reported.failed_rank
        else Exit(code, who)
    )


def judge(exit: Exit, reported: Reported, stop: StopReason) -> ExitStatus:
    """The recorded outcome counts, because a script that was preempted exits 0 like one that completed."""
    code, ending = shell_code(exit.code), reported.deciding[1]
    if reported.refusal:
        return ExitStatus("failed", code or 1, reported.refusal)
    if ending is None:
        if stop:
            return _verdict(stop.ending.outcome, f"{stop.ending.reason}, and {exit}")
        if code == 0 and not reported.held:
            return _verdict("completed", None)
        return ExitStatus("failed", code or 1, str(exit), may_restart=True)

    outcome, reason = ending["outcome"], ending["reason"]
    if outcome == "completed" and code:
        if stop:
            return _verdict(stop.ending.outcome, f"{stop.ending.reason}, and {exit}")
        return ExitStatus("failed", code, f"the run completed, but then {exit}")
    # When one rank fails, torchrun ends the others with SIGTERM, which looks like a preemption to them.
    collateral = outcome == "preempted" and not (ending["orderly"] or stop or code in (0, *STOPPED_BY_SIGNAL))
    if outcome == "failed" or collateral:
        cause = str(exit) if collateral or exit.code < 0 else reason
        return ExitStatus("failed", code or 1, cause, may_restart=not stop)
    if outcome == "preempted" and stop:
        outcome = stop.ending.outcome
    return _verdict(outcome, reason)


def _verdict(outcome: str, reason: str | None) -> ExitStatus:
    return ExitStatus(
        outcome, {"completed": 0, "preempted": EXIT_PREEMPTED, "cancelled": EXIT_CANCELLED}[outcome], reason
    )


def made_progress(state: RunState, attempt: int) -> bool:
    """Whether an attempt got beyond the step that it began at, with a checkpoint to show for it."""
    later = [entry.base for entry in state.attempts[attempt:] if entry.base]
    kept = [commit.point for commit in state.checkpoints.values()]
    points = [point for point in kept + later if point.attempt == attempt]
    base = state.attempts[attempt - 1].base
    if base is None or base.step is None:
        return bool(points)
    return any(point.step is None or point.step > base.step for point in points)
