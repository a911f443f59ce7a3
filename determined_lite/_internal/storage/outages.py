"""Notices when a bucket is away, and decides how long its requests keep trying.

A request that keeps trying holds its place: an upload in parts goes on where it was, and a log entry whose
reply was lost is recognised. So the code that stores things needs no retries of its own for an outage.
"""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator

from determined_lite._internal.util.variables import read_seconds

_LONGEST_OUTAGE = 6 * 3600.0
# Requests give up this long before the job's end, so that the script can still say what happened.
_LEAVING_SECONDS = 5.0
# The training loop does not wait for a bucket that has not answered for this long.
_AWAY_SECONDS = 1.0
# After this long it is an outage, of which the user is told.
WARNING_SECONDS = 10.0

_thread = threading.local()


def configured_limit() -> float:
    return read_seconds(os.environ, "DET_LITE_OUTAGE_SECONDS", _LONGEST_OUTAGE)


@contextlib.contextmanager
def not_waiting() -> Iterator[None]:
    """This thread's requests fail after the usual retries. It suits a task that is repeated anyway."""
    _thread.is_hurried = True
    try:
        yield
    finally:
        _thread.is_hurried = False


def _never() -> float:
    return math.inf


class Request:
    def __init__(self) -> None:
        self.began = time.monotonic()
        self.failure: str | None = None  # the cause of the last failed try


class Outages:
    """Watches one store's requests. It takes no lock, because signal handlers can raise in a request."""

    def __init__(self) -> None:
        self.job_end: Callable[[], float] = _never  # in seconds since 1970
        self._limit: float | None = None
        self._has_given_up = self._is_cancelled = False
        self._requests: set[Request] = set()
        self._last_answer = -math.inf

    def begin_waiting(self) -> None:
        """From now on, requests outlast an outage. A live attempt asks for this."""
        self._limit = configured_limit()

    def end_waiting(self) -> None:
        self._limit, self.job_end = None, _never
        self._has_given_up = self._is_cancelled = False

    def cancel(self) -> None:
        """Let requests that fail stay failed, until `end_waiting`."""
        self._is_cancelled = self._limit is not None

    @contextlib.contextmanager
    def watching(self) -> Iterator[Request]:
        request = Request()
        try:
            self._requests.add(request)
            yield request
        finally:
            self._requests.discard(request)

    def note_answer(self) -> None:
        self._last_answer, self._has_given_up = time.monotonic(), False

    def should_retry(self, request: Request, *, usually: bool) -> bool:
        """`usually` is the answer outside a live attempt."""
        if self._limit is None:
            return usually
        if self._has_given_up or self._is_cancelled or self.seconds_left <= 0:
            return False
        if usually or getattr(_thread, "is_hurried", False):
            return usually
        self._has_given_up = time.monotonic() - request.began >= self._limit
        return not self._has_given_up

    @property
    def seconds_left(self) -> float:
        """How long a job that is stopping can still wait for storage."""
        return self.job_end() - _LEAVING_SECONDS - time.time()

    @property
    def is_away(self) -> bool:
        return self.seconds_away > _AWAY_SECONDS

    @property
    def seconds_away(self) -> float:
        """For how long a request has been failing, or none has been answered. It is 0 while all is well."""
        requests = self._requests.copy()
        silent_since = max(min((it.began for it in requests), default=math.inf), self._last_answer)
        since = min([silent_since, *(it.began for it in requests if it.failure)])
        return max(time.monotonic() - since, 0.0)

    @property
    def cause(self) -> str:
        return next((it.failure for it in self._requests.copy() if it.failure), "no reply")
