"""Requests to the master, retried while it is unreachable."""

import logging
import os
import re
import threading
import time
from collections.abc import Callable
from typing import Any

from determined_lite._internal.backends.master import errors
from determined_lite._internal.backends.master.transport import Throttled, Transport, Untrusted
from determined_lite._internal.util.cluster_info import ClusterInfo
from determined_lite._internal.util.retry import Backoff, retry
from determined_lite._internal.util.variables import read_seconds

logger = logging.getLogger(__name__)

BACKOFF = Backoff(first=0.1, longest=5.0, jitter=0.5)
_FAILURES_BEFORE_WARNING = 4

# The master rejects duplicates with status 500, so only the message tells them from transient faults.
_DUPLICATE = re.compile(r"overwrit|duplicate|already (exists|been|complete|reported)", re.IGNORECASE)

ErrorTest = Callable[[errors.BadRequestException], bool]


def status_of(error: BaseException) -> int | None:
    return error.status_code if isinstance(error, errors.APIException) else None


def is_duplicate(error: errors.BadRequestException) -> bool:
    status = status_of(error)
    return status == 409 or (status in (400, 500) and _DUPLICATE.search(error.message) is not None)


def is_conflict(error: errors.BadRequestException) -> bool:
    """Whether the master may have rejected a report because it has it already."""
    return is_duplicate(error) or status_of(error) == 400


def is_unknown_call(error: errors.BadRequestException) -> bool:
    """Whether the master's release lacks the call."""
    return status_of(error) in (404, 405, 501)


def is_transient(error: errors.BadRequestException) -> bool:
    if (status := status_of(error)) is None:
        return isinstance(error, errors.MasterNotFoundException) and not isinstance(error, Untrusted)
    return status in (408, 429) or (status >= 500 and status != 501 and not is_duplicate(error))


class Session:
    def __init__(self, info: ClusterInfo) -> None:
        self.retry_seconds = read_seconds(os.environ, "DET_LITE_MASTER_RETRY_SECONDS", 900)
        self._timeout = read_seconds(os.environ, "DET_LITE_MASTER_TIMEOUT", 60)
        self._transport = Transport(info)
        self._cancelled = threading.Event()

    @property
    def cancelled(self) -> bool:
        return self._cancelled.is_set()

    def call_once(self, method: str, path: str, body: object = None, *, held: float = 0) -> dict[str, Any]:
        """`held` is the length of a long poll, which is added to the timeout."""
        return self._transport.send(method, path, body, self._timeout + held)

    def call(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        arrived: ErrorTest | None = None,
        persist: ErrorTest | None = None,
    ) -> dict[str, Any]:
        """Send a request, and retry transient failures.

        Args:
            arrived: Says whether a repeat failed only because an earlier try had arrived.
            persist: Says whether to try again. The default is to try for `retry_seconds`.
        """
        began, is_repeat = time.monotonic(), False

        def send() -> dict[str, Any]:
            nonlocal is_repeat
            try:
                return self.call_once(method, path, body)
            except errors.BadRequestException as error:
                if is_repeat and arrived and arrived(error):
                    return {}
                is_repeat = True
                raise

        def should_retry(error: Exception, failures: int) -> bool:
            if self.cancelled or not isinstance(error, errors.BadRequestException) or not is_transient(error):
                return False
            waited = time.monotonic() - began
            if not (persist(error) if persist else waited < self.retry_seconds):
                setting = "" if persist else " (DET_LITE_MASTER_RETRY_SECONDS)"
                error.message += f". Gave up after {waited:.0f} s{setting}."
                error.args = (error.message,)
                return False
            if failures == _FAILURES_BEFORE_WARNING:
                logger.warning("%s. Trying again.", error)
            return True

        return retry(send, BACKOFF, should_retry=should_retry, wait=self._wait, retry_after=self._retry_after)

    def pause(self, failures: int) -> None:
        """Back off after this many failures. Cancelling the session ends the wait."""
        self._wait(BACKOFF.delay(failures))

    def _wait(self, seconds: float) -> bool:
        return not self._cancelled.wait(seconds)

    def _retry_after(self, error: Exception) -> float:
        return min(error.seconds, 60, self.retry_seconds) if isinstance(error, Throttled) else 0

    def cancel(self, thread: threading.Thread) -> None:
        """End whatever `thread` is waiting for in this session, wait for the thread, and close."""
        self._cancelled.set()
        while thread.is_alive():
            self._transport.interrupt()
            thread.join(0.02)
        self.close()

    def close(self) -> None:
        self._transport.close()
