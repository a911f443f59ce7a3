"""Asking a run to stop through its log, and a supervisor's look-out for that."""

from determined_lite._internal.record.log.append_log import Entry
from determined_lite._internal.record.log.run_state import AttemptEntry, RunLog, RunState, open_log
from determined_lite._internal.record.runs.holder import Holder
from determined_lite._internal.storage.locate import open_store


def may_go_on(attempt: AttemptEntry) -> bool:
    """Whether it is live, or a supervisor or scheduler may follow it with another."""
    return attempt.outcome not in ("completed", "cancelled")


def request_stop(log: RunLog) -> None:
    """Address the last attempt. If that has failed or was preempted, this forbids its automatic restart."""

    def propose(state: RunState) -> Entry | None:
        if state.attempts and may_go_on(last := state.attempts[-1]) and not last.stop_requested:
            return {"type": "stop", "attempt": last.number}
        return None

    log.append(propose)


class StopLookout:
    """Finds requests that the script cannot obey: it has crashed, hangs, or never asks about preemption."""

    def __init__(self) -> None:
        self._run: tuple[str, str] | None = None
        self._log: RunLog | None = None
        self._first_attempt = 0

    def is_asked(self, storage: str, run: str, attempt: int) -> bool:
        """Whether the launch that has begun this attempt should end. One thread at a time may ask."""
        if self._log is None or self._run != (storage, run):
            self._log = open_log(open_store(storage), run)
            self._run, self._first_attempt = (storage, run), attempt
        self._log.refresh()
        attempts = self._log.state.attempts
        if any(entry.stop_requested for entry in attempts[self._first_attempt - 1 : attempt]):
            return True
        # Asked while the job waited in the scheduler's queue. A start by hand overrules such a request.
        return any(
            entry.stop_requested
            and may_go_on(entry)
            and Holder.current().is_restart_of(Holder.stored(entry.holder))
            for entry in attempts[: self._first_attempt - 1][-1:]
        )
