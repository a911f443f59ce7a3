"""How a supervisor learns that somebody has asked its run to stop."""

from determined_lite._internal.record.holder import Holder
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage.locate import open_store


class StopLookout:
    """Finds requests that the script cannot obey: it has crashed, hangs, or never asks about preemption."""

    def __init__(self) -> None:
        self._run: tuple[str, str] | None = None
        self._log: RunLog | None = None
        self._first_attempt = 0

    def is_asked(self, storage: str, run: str, attempt: int) -> bool:
        """Whether the launch that has begun this attempt should end. One thread at a time may ask."""
        if self._log is None or self._run != (storage, run):
            self._log = RunLog(open_store(storage), run)
            self._run, self._first_attempt = (storage, run), attempt
        self._log.refresh()
        attempts = self._log.state.attempts
        if any(entry.stop_requested for entry in attempts[self._first_attempt - 1 : attempt]):
            return True
        # Asked while the job waited in the scheduler's queue. A start by hand overrules such a request.
        return any(
            entry.stop_requested
            and entry.may_go_on
            and Holder.current().is_restart_of(Holder.stored(entry.holder))
            for entry in attempts[: self._first_attempt - 1][-1:]
        )
