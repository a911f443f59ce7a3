"""Decides whether the holder of a lease is alive. Runs, search workers, evaluators and `gc` hold leases."""

import os
import time
from collections.abc import Callable

from determined_lite._internal.record.holder import Holder
from determined_lite._internal.util.variables import read_seconds

RENEWALS_PER_LEASE = 6
_LONGEST_POLL = 0.5
_SLOW_READ = 5.0


def configured_lease() -> float:
    return read_seconds(os.environ, "DET_LITE_LEASE_SECONDS", 30.0)


class LeaseWatcher:
    """Only a change in what `read` returns counts as a renewal, so the machines' clocks need not agree."""

    def __init__(
        self,
        holder: Holder,
        seconds: float,
        read: Callable[[], object],
        earlier: tuple[object, float] | None = None,
    ) -> None:
        """`earlier` is a previous result of `read`, with its time on the monotonic clock."""
        self._holder = holder
        self._seconds = seconds
        self._read = read
        self._seen = earlier
        self._checked = -float("inf")
        self._is_renewed = False

    def poll(self, interval: float | None = None) -> bool | None:
        """Whether the lease is held, or None while that is unknown. It reads at most once in `interval`."""
        if self._holder.is_running_here() is False:
            return False
        now = time.monotonic()
        pause = self._seconds / RENEWALS_PER_LEASE if interval is None else interval
        if self._seen is None or now - self._checked >= pause:
            last, self._seen = self._seen, None
            value, self._checked = self._read(), now
            # After a read that failed or took long, the watch starts anew. The holder was cut off too.
            is_slow = time.monotonic() - now > max(self._seconds / 2, _SLOW_READ)
            if is_slow:
                now = self._checked = time.monotonic()
            if last and (value != last[0] or not is_slow):
                self._seen = last
            if self._seen is None or value != self._seen[0]:
                self._is_renewed, self._seen = self._seen is not None, (value, now)
        assert self._seen is not None
        if self._checked - self._seen[1] >= self._seconds:
            return False
        return self._is_renewed or None

    def wait(self) -> bool:
        """Return whether the lease is held. This can block for the length of one lease."""
        while (is_held := self.poll(interval=0)) is None:
            time.sleep(min(self._seconds / RENEWALS_PER_LEASE, _LONGEST_POLL))
        return is_held
