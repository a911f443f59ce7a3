"""A queue of reports that a background thread sends to the master in order, retrying through outages."""

import collections
import functools
import logging
import math
import os
import threading
import time
from typing import Any, NamedTuple

from determined_lite._internal.backends.master import errors
from determined_lite._internal.backends.master.session import (
    BACKOFF,
    Session,
    is_duplicate,
    is_transient,
    status_of,
)
from determined_lite._internal.stopping.interruptions import Interruptions

logger = logging.getLogger(__name__)

# A report that gets status 500 for this long is dropped, so that it does not block later reports and
# checkpoints for ever.
_STATUS_500_SECONDS = 120.0
# With more reports than this waiting, a progress report is skipped if a newer one is queued.
_LONG_BACKLOG = 100


class PendingRequest(NamedTuple):
    path: str
    body: dict[str, Any] | None = None
    optional: bool = False  # If it is rejected, warn and go on.
    replaceable: bool = False  # A newer request to the same path makes it redundant.


class Outbox:
    def __init__(self, session: Session, interruptions: Interruptions) -> None:
        self.position = 0  # how many requests have been posted
        self._session = session
        self._interruptions = interruptions
        self.refused: list[PendingRequest] = []  # without the optional ones
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._waiting: collections.deque[PendingRequest] = collections.deque()
        self._newest: dict[str, PendingRequest] = {}
        self._refusal: Exception | None = None  # not raised yet
        self._failure: errors.BadRequestException | None = None  # the latest since the last answer
        self._failing_since = self._status_500_since = math.inf
        self._given_up = self._closing = False
        self._warned: set[tuple[str, bool]] = set()
        self._failing_paths: set[str] = set()  # paths whose optional requests always get status 500
        self._thread = threading.Thread(target=self._deliver_all, name="det-lite: Reporting", daemon=True)
        self._thread.start()
        interruptions.checks.append(self.raise_pending)

    def post(self, request: PendingRequest) -> None:
        if self._closing or os.getpid() != self._pid:
            logger.warning(
                "A report to %s is not sent: make it inside the `with core.init()` block, and not in a "
                "forked child.",
                request.path,
            )
            return
        # A signal handler may raise after any line. `with` then releases a plain lock, but may not release
        # a Condition. Notifying first means that the thread never sleeps while a request is queued.
        with self._lock:
            if not self._waiting:
                self._changed.notify_all()
            if request.replaceable:
                self._newest[request.path] = request
            self._waiting.append(request)
            self.position += 1

    def raise_pending(self) -> None:
        if self._refusal is not None:
            refusal, self._refusal = self._refusal, None
            raise refusal

    def wait(self, position: int | None = None) -> None:
        """Wait until the master has answered the first `position` requests, or all so far."""
        if os.getpid() != self._pid:  # the fork may have copied the lock while it was held
            return
        retry_seconds = self._session.retry_seconds
        # Wait for at least one more try, even if the outage is already longer than the limit.
        earliest = time.monotonic() + min(retry_seconds, 2 * BACKOFF.longest)
        with self._lock:
            target = self.position if position is None else position
            while self.position - len(self._waiting) < target and self._thread.is_alive():
                if self._failure and time.monotonic() >= max(self._failing_since + retry_seconds, earliest):
                    raise errors.MasterNotFoundException(
                        f"{len(self._waiting)} report(s) have not reached the master in {retry_seconds:g} s "
                        f"(DET_LITE_MASTER_RETRY_SECONDS). {self._failure}"
                    )
                self._changed.wait(0.1)

    def flush(self) -> None:
        self.wait()
        self.raise_pending()

    def drain(self) -> None:
        """Like `flush`, for closing: after one timeout or interruption, it does not wait again."""
        if not self._given_up:
            self._given_up = True
            self.wait()
            self._given_up = False
        self.raise_pending()

    def close(self) -> list[PendingRequest]:
        """End the thread now, and return what it has not delivered."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._session.cancel(self._thread)
        return list(self._waiting)

    def _deliver_all(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closing)
                if self._closing:
                    return
                request = self._waiting[0]
            if not self._is_outdated(request) and not self._deliver(request):
                return
            with self._changed:
                self._waiting.popleft()
                self._status_500_since = math.inf
                if not self._waiting:
                    self._note_answer()
                self._changed.notify_all()

    def _is_outdated(self, request: PendingRequest) -> bool:
        outdated = request.replaceable and self._newest[request.path] is not request
        return outdated and len(self._waiting) > _LONG_BACKLOG

    def _deliver(self, request: PendingRequest) -> bool:
        """False if no request can be delivered any more."""
        try:
            persist = functools.partial(self._note_failure, request)
            self._session.call("POST", request.path, request.body, arrived=is_duplicate, persist=persist)
        except Exception as error:
            if self._session.cancelled:
                return False
            if isinstance(error, errors.UnauthenticatedException):
                self._refusal = error
                self._interruptions.fail(error)
                return False
            if isinstance(error, errors.APIException) and is_duplicate(error):
                self._warn_once(request, f"{error}. A master keeps the first value reported for a step.")
            elif request.optional:
                self._warn_once(request, str(error))
            else:
                self.refused.append(request)
                self._refusal = self._refusal or error
            if isinstance(error, errors.APIException) and is_transient(error):
                # The outage goes on, so wait() keeps its deadline instead of starting one for each request.
                if request.optional:
                    self._failing_paths.add(request.path)
                return True
        else:
            if request.optional:
                self._failing_paths.discard(request.path)
        self._note_answer()
        return True

    def _note_answer(self) -> None:
        with self._lock:
            self._failure, self._failing_since = None, math.inf

    def _note_failure(self, request: PendingRequest, error: errors.BadRequestException) -> bool:
        """Whether to try again."""
        now = time.monotonic()
        self._failure, self._failing_since = error, min(self._failing_since, now)
        if status_of(error) != 500:
            self._status_500_since = math.inf
            return True
        if request.optional and request.path in self._failing_paths:
            return False
        self._status_500_since = min(self._status_500_since, now)
        return now - self._status_500_since < _STATUS_500_SECONDS

    def _warn_once(self, request: PendingRequest, message: str) -> None:
        if (request.path, request.optional) not in self._warned:
            self._warned.add((request.path, request.optional))
            logger.warning("%s", message)
