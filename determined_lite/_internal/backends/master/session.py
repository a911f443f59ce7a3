"""Requests that outlast a master's absence."""

import logging
import os
import random
import re
import threading
import time
from collections.abc import Callable
from typing import Any

from determined_lite._internal.backends.master import errors
from determined_lite._internal.backends.master.transport import Throttled, Transport, Untrusted
from determined_lite._internal.util.cluster_info import ClusterInfo
from determined_lite._internal.util.variables import read_seconds

logger = logging.getLogger(__name__)

LONGEST_PAUSE = 5.0

_jitter = random.SystemRandom()

# The master passes these refusals on with status 500, like faults that go away.
_DUPLICATE = re.compile(r"overwrit|duplicate|already (exists|been|complete|reported)", re.IGNORECASE)

ErrorTest = Callable[[errors.BadRequestException], bool]


def status_of(error: BaseException) -> int | None:
    return error.status_code if isinstance(error, errors.APIException) else None


def is_duplicate(error: errors.BadRequestException) -> bool:
    status = status_of(error)
    return status == 409 or (status in (400, 500) and _DUPLICATE.search(error.message) is not None)


def is_conflict(error: errors.BadRequestException) -> bool:
    """What a master may say to a report that it has already."""
    return is_duplicate(error) or status_of(error) == 400


def is_unknown_call(error: errors.BadRequestException) -> bool:
    """What a master says to a call that its release lacks."""
    return status_of(error) in (404, 405, 501)


def may_pass(error: errors.BadRequestException) -> bool:
    if (status := status_of(error)) is None:
        return isinstance(error, errors.MasterNotFoundException) and not isinstance(error, Untrusted)
    return status in (408, 429) or (status >= 500 and status != 501 and not is_duplicate(error))


class Session:
    def __init__(self, info: ClusterInfo) -> None:
        self.patience = read_seconds(os.environ, "DET_LITE_MASTER_RETRY_SECONDS", 900)
        self._timeout = read_seconds(os.environ, "DET_LITE_MASTER_TIMEOUT", 60)
        self._transport = Transport(info)
        self._cancelled = threading.Event()

    @property
    def cancelled(self) -> bool:
        return self._cancelled.is_set()

    def call_once(self, method: str, path: str, body: object = None, *, held: float = 0) -> dict[str, Any]:
        """`held` is how long the master was asked to hold its answer back."""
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
        """Send a request until it gets an answer that will not change.

        Args:
            arrived: Says whether a repeat failed only because an earlier try had arrived.
            persist: Says whether to try again. By default that is so for `patience` seconds.
        """
        began, tries, warned = time.monotonic(), 0, False
        while True:
            try:
                return self.call_once(method, path, body)
            except errors.BadRequestException as error:
                if tries and arrived and arrived(error):
                    return {}
                waited = time.monotonic() - began
                if self.cancelled or not may_pass(error):
                    raise
                if not (persist(error) if persist else waited < self.patience):
                    setting = "" if persist else " (DET_LITE_MASTER_RETRY_SECONDS)"
                    error.message += f". Gave up after {waited:.0f} s{setting}."
                    error.args = (error.message,)
                    raise
                if tries >= 3 and not warned:
                    warned = True
                    logger.warning("%s. Trying again.", error)
                tries += 1
                if self.pause(tries, error.seconds if isinstance(error, Throttled) else 0):
                    raise

    def pause(self, failures: int, at_least: float = 0) -> bool:
        """Back off. True if the session was cancelled meanwhile."""
        backoff = min(0.05 * 2.0 ** min(failures, 10), LONGEST_PAUSE) * _jitter.uniform(0.5, 1)
        return self._cancelled.wait(max(backoff, min(at_least, 60, self.patience)))

    def cancel(self, thread: threading.Thread) -> None:
        """End whatever `thread` is waiting for in this session, wait for the thread, and close."""
        self._cancelled.set()
        while thread.is_alive():
            self._transport.interrupt()
            thread.join(0.02)
        self.close()

    def close(self) -> None:
        self._transport.close()
