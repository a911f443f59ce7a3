"""Polls the master for a stop request, and acknowledges the request."""

import logging
import threading
import time
import urllib.parse

from determined_lite._internal.backends.master import errors, session
from determined_lite._internal.backends.master.outbox import Outbox, PendingRequest
from determined_lite._internal.backends.master.session import Session
from determined_lite._internal.stopping.interruptions import Ending, Interruptions, StopReason
from determined_lite._internal.util.cluster_info import ClusterInfo

logger = logging.getLogger(__name__)

_POLL_SECONDS = 60
# Other tasks get "not preemptible" for good. These get it only while the master has not restored them.
_PREEMPTIBLE_TASKS = ("TRIAL", "GENERIC")


class Preemption:
    """Runs the long poll on the chief, which passes a stop request on to the other ranks."""

    def __init__(self, info: ClusterInfo, outbox: Outbox, interruptions: Interruptions) -> None:
        self._signals = f"/allocations/{urllib.parse.quote(info.allocation_id, safe='')}/signals"
        self._session = Session(info)
        self._outbox = outbox
        self._interruptions = interruptions
        self._acknowledged = False
        self._task_type = info.task_type
        self._thread = threading.Thread(target=self._watch, name="det-lite: Asking the master", daemon=True)

    def start(self) -> bool:
        """Start polling, or return True if the master has already asked for a stop.

        The first request is synchronous, so that the first `should_preempt()` sees an earlier stop.
        """
        try:
            if self._ask(0):
                return True
        except errors.BadRequestException as error:
            if self._is_never_preempted(error):
                return False
            if not isinstance(error, errors.APIException) and not session.is_transient(error):
                raise
        self._thread.start()
        return False

    def acknowledge(self) -> None:
        """Tell the master that the trial was preempted, or it treats exit code 0 as a finished trial."""
        if not self._acknowledged:
            self._acknowledged = True
            self._outbox.post(PendingRequest(f"{self._signals}/ack_preemption"))

    def note_ending(self, ending: Ending) -> None:
        """Acknowledge a stop at the end, in case the script acknowledged it only on another rank."""
        if ending.outcome in ("preempted", "cancelled"):
            self.acknowledge()

    def close(self) -> None:
        self._session.cancel(self._thread)

    def _ask(self, seconds: int) -> bool:
        path = f"{self._signals}/preemption?timeout_seconds={seconds}"
        return bool(self._session.call_once("GET", path, held=seconds).get("preempt"))

    def _is_never_preempted(self, error: Exception) -> bool:
        return self._task_type not in _PREEMPTIBLE_TASKS and "not preemptible" in str(error)

    def _watch(self) -> None:
        failures = 0
        while not self._session.cancelled:
            began = time.monotonic()
            try:
                if self._ask(_POLL_SECONDS):
                    self._interruptions.request_stop(StopReason.MASTER)
                    return
                failures = 0
            except errors.UnauthenticatedException as error:
                self._interruptions.fail(error)
                return
            except errors.BadRequestException as error:
                if self._is_never_preempted(error):
                    return
                failures += 1
                if failures == 4 and not self._session.cancelled:
                    logger.warning("Cannot ask whether to stop, and will keep trying. %s", error)
            # The master answered early, so pause before asking again.
            if time.monotonic() - began < _POLL_SECONDS / 2:
                self._session.pause(failures or 3)
