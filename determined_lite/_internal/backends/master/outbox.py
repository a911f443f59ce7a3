"""Reports on their way to the master: in order, behind the loop, and kept while the master is away."""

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
    LONGEST_PAUSE,
    Session,
    is_duplicate,
    may_pass,
    status_of,
)
from determined_lite._internal.stopping.interruptions import Interruptions

logger = logging.getLogger(__name__)

# A master that is up and answers one report with 500 for this long will never take it, and the
# reports and checkpoints behind it must not wait for ever.
_HOPELESS_SECONDS = 120.0
# With more reports than this waiting, a progress report yields to a newer one.
_LONG_BACKLOG = 100


class PendingRequest(NamedTuple):
    path: str
    body: dict[str, Any] | None = None
    optional: bool = False  # a refusal is worth a warning, not the run
    replaceable: bool = False  # a newer letter to the same path says all that this one does


class Outbox:
    def __init__(self, session: Session, interruptions: Interruptions) -> None:
        self.position = 0  # how many letters have been posted
        self._session = session
        self._interruptions = interruptions
        self.refused: list[PendingRequest] = []  # those whose loss matters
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
        self._hopeless: set[str] = set()  # paths whose optional letters get 500 after 500
        self._thread = threading.Thread(target=self._deliver_all, name="det-lite: Reporting", daemon=True)
        self._thread.start()
        interruptions.checks.append(self.raise_pending)

    def post(self, letter: PendingRequest) -> None:
        if self._closing or os.getpid() != self._pid:
            logger.warning(
                "A report to %s is not sent: make it inside the `with core.init()` block, and not in a "
                "forked child.",
                letter.path,
            )
            return
        # A signal handler may raise after any step. The bare lock is then released, unlike a Condition's,
        # and in this order no letter is left with a sleeping thread.
        with self._lock:
            if not self._waiting:
                self._changed.notify_all()
            if letter.replaceable:
                self._newest[letter.path] = letter
            self._waiting.append(letter)
            self.position += 1

    def raise_pending(self) -> None:
        if self._refusal is not None:
            refusal, self._refusal = self._refusal, None
            raise refusal

    def wait(self, position: int | None = None) -> None:
        """Wait until the master has answered the first `position` letters, or all so far."""
        if os.getpid() != self._pid:  # the fork may have copied the lock while it was held
            return
        patience = self._session.patience
        # Even after a long absence, the next try gets its chance.
        earliest = time.monotonic() + min(patience, 2 * LONGEST_PAUSE)
        with self._lock:
            target = self.position if position is None else position
            while self.position - len(self._waiting) < target and self._thread.is_alive():
                if self._failure and time.monotonic() >= max(self._failing_since + patience, earliest):
                    raise errors.MasterNotFoundException(
                        f"{len(self._waiting)} report(s) have not reached the master in {patience:g} s "
                        f"(DET_LITE_MASTER_RETRY_SECONDS). {self._failure}"
                    )
                self._changed.wait(0.1)

    def flush(self) -> None:
        self.wait()
        self.raise_pending()

    def drain(self) -> None:
        """`flush` for the way out: once it has timed out or been interrupted, it does not wait again."""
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
                letter = self._waiting[0]
            if not self._is_outdated(letter) and not self._deliver(letter):
                return
            with self._changed:
                self._waiting.popleft()
                self._status_500_since = math.inf
                if not self._waiting:
                    self._note_answer()
                self._changed.notify_all()

    def _is_outdated(self, letter: PendingRequest) -> bool:
        outdated = letter.replaceable and self._newest[letter.path] is not letter
        return outdated and len(self._waiting) > _LONG_BACKLOG

    def _deliver(self, letter: PendingRequest) -> bool:
        """False if no letter can be delivered any more."""
        try:
            persist = functools.partial(self._note_failure, letter)
            self._session.call("POST", letter.path, letter.body, arrived=is_duplicate, persist=persist)
        except Exception as error:
            if self._session.cancelled:
                return False
            if isinstance(error, errors.UnauthenticatedException):
                self._refusal = error
                self._interruptions.fail(error)
                return False
            if isinstance(error, errors.APIException) and is_duplicate(error):
                self._warn_once(letter, f"{error}. A master keeps the first value reported for a step.")
            elif letter.optional:
                self._warn_once(letter, str(error))
            else:
                self.refused.append(letter)
                self._refusal = self._refusal or error
            if isinstance(error, errors.APIException) and may_pass(error):
                # Giving up is no answer: wait() must not grant each letter in line its own patience.
                if letter.optional:
                    self._hopeless.add(letter.path)
                return True
        else:
            if letter.optional:
                self._hopeless.discard(letter.path)
        self._note_answer()
        return True

    def _note_answer(self) -> None:
        with self._lock:
            self._failure, self._failing_since = None, math.inf

    def _note_failure(self, letter: PendingRequest, error: errors.BadRequestException) -> bool:
        """Whether to try again."""
        now = time.monotonic()
        self._failure, self._failing_since = error, min(self._failing_since, now)
        if status_of(error) != 500:
            self._status_500_since = math.inf
            return True
        if letter.optional and letter.path in self._hopeless:
            return False
        self._status_500_since = min(self._status_500_since, now)
        return now - self._status_500_since < _HOPELESS_SECONDS

    def _warn_once(self, letter: PendingRequest, message: str) -> None:
        if (letter.path, letter.optional) not in self._warned:
            self._warned.add((letter.path, letter.optional))
            logger.warning("%s", message)
