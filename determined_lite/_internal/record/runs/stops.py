"""How a supervisor learns that somebody has asked its run to stop."""

from determined_lite._internal.record.holder import Holder
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage.locate import open_store


class StopRequestWatcher:
    """Finds stop requests that the script misses because it crashed, hangs or never checks for them."""

    def __init__(self) -> None:
        self._run: tuple[str, str] | None = None
        self._log: RunLog | None = None
        self._first_attempt = 0

    def is_asked(self, storage: str, run: str, attempt: int) -> bool:
        """Return whether the launch that began this attempt should end. This is not thread-safe."""
        if self._log is None or self._run != (storage, run):
            self._log = RunLog(open_store(storage), run)
            self._run, self._first_attempt = (storage, run), attempt
        self._log.refresh()
        attempts = self._log.state.attempts
        if any(entry.stop_requested for entry in attempts[self._first_attempt - 1 : attempt]):
            return True
        # Honour a request made while the job was queued for a restart. A start by hand ignores it.
        return any(
            entry.stop_requested
            and entry.may_go_on
            and Holder.current().is_restart_of(Holder.stored(entry.holder))
            for entry in attempts[: self._first_attempt - 1][-1:]
        )
