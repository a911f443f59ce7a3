"""The run's metadata on the chief. Setting it does not hold up the loop while a bucket is away."""

import copy
import threading
from collections.abc import Callable
from typing import Any

from determined_lite._internal.record.run_log import AttemptLog

_LONGEST_WAIT = 1.0


class RunMetadata:
    def __init__(self, attempt: AttemptLog, store_soon: Callable[[], None]) -> None:
        """`store_soon` makes another thread call `store`."""
        self.unstored: dict[str, Any] | None = None
        self._attempt = attempt
        self._store_soon = store_soon
        self._changed = threading.Condition()

    def get(self) -> dict[str, Any]:
        unstored = self.unstored
        return copy.deepcopy(self._attempt.log.state.metadata if unstored is None else unstored)

    def set(self, metadata: dict[str, Any]) -> None:
        if (outages := self._attempt.log.store.outages) is None:
            self._attempt.set_metadata(metadata)
            return
        with self._changed:
            self.unstored = metadata
            self._store_soon()
            self._changed.wait_for(lambda: self.unstored is None, 0 if outages.is_away else _LONGEST_WAIT)

    def store(self) -> None:
        if self.unstored is None:
            return
        with self._attempt.log.lock:  # An older value must not be logged after a newer one.
            if (metadata := self.unstored) is not None:
                self._attempt.set_metadata(metadata)
            with self._changed:
                if self.unstored is metadata:
                    self.unstored = None
                    self._changed.notify_all()
