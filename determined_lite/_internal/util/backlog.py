"""Keeps a queue short when a loop fills it faster than a background thread can empty it."""

import time
from collections.abc import Callable

_LIMIT = 10_000
_PAUSE = 0.001
_STALL_SECONDS = 1.0


class Backlog:
    """Slows the loop only while the thread makes progress, so storage that hangs never holds it up."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._length = 0
        self._last_progress = 0.0

    def pace(self, length: int) -> None:
        """Call this after adding one item, with the queue's length."""
        previous, self._length = self._length, length
        if length > _LIMIT:
            now = time.monotonic()
            if length <= previous or previous <= _LIMIT:
                self._last_progress = now
            if now - self._last_progress < _STALL_SECONDS:
                self._wake()
                time.sleep(_PAUSE)
