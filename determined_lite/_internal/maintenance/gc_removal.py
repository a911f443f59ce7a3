"""The last step of a run's removal: deleting its folders, and freeing its name.

A later run of that name writes to the same keys. So one collector at a time does this, under a lease in
the log, and only that one frees the name.
"""

import contextlib
import time
from collections.abc import Callable

from determined_lite import errors
from determined_lite._internal.maintenance import gc_plan
from determined_lite._internal.record.log.append_log import Entry
from determined_lite._internal.record.log.run_state import RunLog, RunState
from determined_lite._internal.record.runs import heartbeat
from determined_lite._internal.record.runs.holder import Holder
from determined_lite._internal.util.background import Periodic

_POLL_SECONDS = 0.1


def finish_removal(log: RunLog, name: str) -> None:
    """It does nothing if another collector has finished."""
    lease = _Lease(log)
    if not lease.take():
        return
    folders = gc_plan.run_folders(name, log.state)
    renewing = Periodic("Renewing the removal's lease", lease.renew, lease.seconds / 3)
    try:
        renewing.start()
        for folder in folders:
            if not lease.is_held():
                return
            log.store.delete_tree(folder)
        lease.append(lambda state: None if state.checkpoints or state.deleting else {"type": "removed"})
    finally:
        renewing.stop()
        with contextlib.suppress(errors.StorageError):  # It runs out by itself.
            lease.append(lambda _: {"type": "clearing", "by": None})


class _Lease:
    def __init__(self, log: RunLog) -> None:
        self.seconds = heartbeat.configured_lease()
        self._log = log
        self._me = Holder.current()
        self._entry = {"type": "clearing", "by": {"holder": self._me._asdict(), "lease": self.seconds}}

    def take(self) -> bool:
        """False if no removal is left to finish."""
        log = self._log
        log.refresh()
        while log.state.removing is not None:
            length = log.length
            if self._is_free() and log.append(lambda _: self._entry if log.length == length else None):  # noqa: B023
                return True
        return False

    def _is_free(self) -> bool:
        """Watches the log for up to a lease. False once that has grown."""
        log, other, length = self._log, self._log.state.clearing, self._log.length
        if other is None or (holder := Holder.stored(other["holder"])) == self._me:
            return True
        deadline = time.monotonic() + other["lease"]
        while (running := holder.is_running_here()) is not False and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            log.refresh()
            if log.length != length:
                return False
        if running:
            raise errors.RunInUse(
                f"Another `det-lite gc`, {holder}, is removing it and seems suspended. Continue or end that."
            )
        return True

    def _is_mine(self, state: RunState) -> bool:
        return state.clearing is not None and Holder.stored(state.clearing["holder"]) == self._me

    def is_held(self) -> bool:
        with self._log.lock:
            self._log.refresh()
            return self._is_mine(self._log.state)

    def append(self, propose: Callable[[RunState], Entry | None]) -> None:
        self._log.append(lambda state: propose(state) if self._is_mine(state) else None)

    def renew(self) -> None:
        self.append(lambda _: self._entry)
