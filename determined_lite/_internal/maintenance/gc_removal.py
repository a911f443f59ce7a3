"""The last step of a run's removal: deleting its folders, and freeing its name.

A later run of that name writes to the same keys. So one collector at a time does this, under a lease in
the log, and only that one frees the name. A collector that was only suspended would delete the later run's
files when it woke. So silence is not enough to take the lease from it: it must be known to be dead.
"""

import contextlib
import time

from determined_lite import errors
from determined_lite._internal.maintenance import gc_plan
from determined_lite._internal.record.holder import Holder
from determined_lite._internal.record.lease import LeaseWatcher, configured_lease
from determined_lite._internal.record.log.entries import Hold
from determined_lite._internal.record.log.run_state import RunState
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.util.background import Periodic


def finish_removal(log: RunLog, name: str, *, take_over: bool) -> None:
    """Delete the run's folders and free its name, unless another collector has already done so."""
    lease = _Lease(log, take_over)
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
        log.finish_removal(lambda state: lease.is_mine(state) and not (state.checkpoints or state.deleting))
    finally:
        renewing.stop()
        with contextlib.suppress(errors.StorageError):  # If this fails, the lease expires anyway.
            log.set_clearing(None, lease.is_mine)


class _Lease:
    def __init__(self, log: RunLog, take_over: bool) -> None:
        self._take_over = take_over
        self.seconds = configured_lease()
        self._log = log
        self._me = Holder.current()
        self._hold = Hold(holder=self._me._asdict(), lease=self.seconds)

    def take(self) -> bool:
        """Wait for the lease and take it. Return False if the removal has been finished meanwhile."""
        log = self._log
        log.refresh()
        while log.state.removing is not None:
            length = log.length
            if self._is_free() and log.set_clearing(self._hold, lambda _: log.length == length):  # noqa: B023
                return True
        return False

    def _is_free(self) -> bool:
        """Watch the log for up to one lease. Return False if it grows, since the holder may be alive."""
        log, other, length = self._log, self._log.state.clearing, self._log.length
        if other is None or (holder := Holder.stored(other["holder"])) == self._me:
            return True

        def read() -> int:
            log.refresh()
            return log.length

        if LeaseWatcher(holder, other["lease"], read, (length, time.monotonic())).wait():
            return False
        if is_running := holder.is_running_here():
            raise errors.RunInUse(
                f"Another `det-lite gc`, {holder}, is removing it and seems suspended. Continue or end that."
            )
        if is_running is None and not self._take_over:
            raise errors.RunInUse(
                f"Another `det-lite gc`, {holder}, began to remove it, and may only be suspended. Run "
                "`det-lite gc` on that machine or, if that process is gone for good, give --take-over."
            )
        return True

    def is_mine(self, state: RunState) -> bool:
        return state.clearing is not None and Holder.stored(state.clearing["holder"]) == self._me

    def is_held(self) -> bool:
        with self._log.lock:
            self._log.refresh()
            return self.is_mine(self._log.state)

    def renew(self) -> None:
        self._log.set_clearing(self._hold, self.is_mine)
