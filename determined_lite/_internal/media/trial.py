"""The media of a trial on a Determined master, which has no place for them.

They go into the checkpoint storage, with one history for all of the trial's attempts. There is no log to say
where an attempt resumed, so a row of the history says it.
"""

import threading
import time

from determined_lite._internal.media.files import MediaWriter
from determined_lite._internal.record import history
from determined_lite._internal.record.history import MEDIA, HistoryWriter, MetricRow
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.util.background import Periodic

_ATTEMPT = 0  # no real attempt has this number
_RESUME = ".resume"
_FLUSH_SECONDS = 5.0


class TrialMedia:
    """Only the chief has one. Its thread starts with the first report."""

    def __init__(self, store: ObjectStore, run: str) -> None:
        self._files = MediaWriter(store, run)
        start = history.length(store, run, _ATTEMPT)
        self._history = HistoryWriter(store, run, _ATTEMPT, self._files.flush, start)
        self._thread: Periodic | None = None
        self._starting = threading.Lock()

    def resume_after(self, step: int | None) -> None:
        """Roll back the media beyond `step`, or all of them if the trial starts over."""
        if self._history.position:
            self._add(MetricRow(_RESUME, step or 0, time.time(), {"starts_over": step is None}, None))

    def report(self, row: MetricRow) -> None:
        self._add(self._files.add(row))

    def flush(self) -> None:
        self._history.flush()

    def stop(self) -> None:
        if self._thread is not None:
            self._thread.stop()

    def _add(self, row: MetricRow) -> None:
        self._history.add(row)
        with self._starting:
            if self._thread is None:
                self._thread = Periodic("Storing media", self.flush, _FLUSH_SECONDS, rest=0.2)
                self._thread.start()
        self._thread.wake()


def read_rows(store: ObjectStore, run: str) -> list[MetricRow] | None:
    """The rows that were not rolled back, or None if no such trial has reported media."""
    if not history.length(store, run, _ATTEMPT):
        return None
    rows: list[MetricRow] = []
    for _, row in history.numbered_rows(store, run, _ATTEMPT):
        if row.group == MEDIA:
            rows.append(row)
        elif row.metrics.get("starts_over"):
            rows = []
        else:
            rows = [it for it in rows if it.steps_completed <= row.steps_completed]
    return rows
