"""One hook's queue and thread."""

import collections
import logging
import math
import threading
import time
import traceback
from typing import Any

from determined_lite._internal.hooks.base import End, Hook, Metrics
from determined_lite._internal.util import secrets
from determined_lite._internal.util.values import plain_dict

logger = logging.getLogger(__name__)

_TICK = 0.25
_MIN_BACKLOG_SECONDS = 1.0
_MAX_ROUTINE_EVENTS = 100_000
_MAX_EVENTS = _MAX_ROUTINE_EVENTS + 1000  # so that metrics cannot crowd out an alert
_ROUTINE = ("on_metrics", "on_progress", "_on_media")


class Mailbox:
    def __init__(self, hook: Hook) -> None:
        self._hook = hook
        self._name = type(hook).__name__
        self._ignored = {
            method
            for method in _ROUTINE
            if getattr(getattr(hook, method), "__func__", None) is getattr(Hook, method)
        }
        self._calls: collections.deque[tuple[str, Any]] = collections.deque()
        self._woken = threading.Event()
        self._end: End | None = None
        self._deadline = math.inf
        self._dropped = 0
        self._failed: set[str] = set()
        self._thread = threading.Thread(target=self._deliver, name=f"det-lite: {self._name}", daemon=True)
        self._thread.start()

    def post_routine(self, method: str, event: object) -> None:
        """Queue an event for the next tick. Waking the thread for each report would slow training."""
        if method in self._ignored:
            return
        if len(self._calls) < _MAX_ROUTINE_EVENTS:
            self._calls.append((method, event))
        else:
            self._drop()

    def post(self, method: str, event: object) -> None:
        if len(self._calls) < _MAX_EVENTS:
            self._calls.append((method, event))
            self._woken.set()
        else:
            self._drop()

    def post_end(self, end: End) -> None:
        self._deadline = time.monotonic() + self._hook.exit_timeout
        self._end = end
        self._woken.set()

    def wait(self) -> None:
        """After `post_end`, wait until `on_end` has returned or the hook's time is up."""
        self._thread.join(min(max(self._deadline - time.monotonic(), 0), threading.TIMEOUT_MAX))
        if self._dropped:
            logger.warning("The %s hook was too slow, and missed %d events.", self._name, self._dropped)
        if self._thread.is_alive():
            logger.warning(
                "The %s hook did not finish within %g s, and is left behind.",
                self._name,
                self._hook.exit_timeout,
            )

    def _drop(self) -> None:
        if not self._dropped:
            logger.warning("The %s hook cannot keep up, so it is not told everything.", self._name)
        self._dropped += 1

    def _deliver(self) -> None:
        drop_after = math.inf
        while True:
            self._woken.clear()
            end = self._end  # Read it first, so that every earlier event is already in the queue.
            ticked = time.monotonic()
            for _ in range(len(self._calls)):
                method, event = self._calls.popleft()
                now = time.monotonic()
                if self._end is not None and drop_after == math.inf:
                    # The backlog gets half of the remaining time, and `on_end` gets the rest.
                    drop_after = now + max((self._deadline - now) / 2, _MIN_BACKLOG_SECONDS)
                if now > drop_after:
                    self._dropped += 1  # `on_end` must still be delivered in time.
                    continue
                if isinstance(event, Metrics):
                    event = event._replace(metrics=plain_dict(event.metrics, "metrics"))  # Copy them.
                self._call(method, event)
                if now > ticked + _TICK:
                    ticked = now
                    self._call("on_tick")
            if end is not None:
                self._call("on_end", end)
                return
            if self._end is None:
                self._call("on_tick")
                self._woken.wait(_TICK)

    def _call(self, method: str, *arguments: object) -> None:
        try:
            getattr(self._hook, method)(*arguments)
        except BaseException:
            if method not in self._failed:
                self._failed.add(method)
                details = secrets.mask_text(traceback.format_exc().rstrip())
                logger.warning("%s.%s() raised; repeats will not be logged.\n%s", self._name, method, details)
