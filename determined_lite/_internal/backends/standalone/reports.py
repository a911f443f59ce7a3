"""Stores the script's reports in the run's record."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable
from typing import Any

from determined_lite import errors
from determined_lite._internal.backends.standalone.run_metadata import RunMetadata
from determined_lite._internal.checkpoint.registry import RunMetrics
from determined_lite._internal.media import files as media_files
from determined_lite._internal.record import history, layout, unstored
from determined_lite._internal.record.history import MetricRow, rows_near
from determined_lite._internal.record.log.run_state import Point
from determined_lite._internal.record.redone import ResumeWatch
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs.attempt import Attempt
from determined_lite._internal.storage.spool import Spool
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.tensorboard.session import UNKNOWN_STEP, EventSession
from determined_lite._internal.util.background import Periodic
from determined_lite._internal.util.backlog import Backlog
from determined_lite._internal.util.retry import NO_DELAY, retry
from determined_lite.constants import TRAINING, VALIDATION

logger = logging.getLogger(__name__)

_FLUSH_SECONDS = 5.0
_FLUSH_ROWS = 2000
_FLUSH_TRIES = 3
_INHERITED_BYTES = 32 << 20  # of media, held in memory at once

# The validation metric that ranks a run, if one is configured, and whether smaller is better.
Objective = tuple[str | None, bool]

_ALERT_LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "error": logging.ERROR,
}


def _best_of(ranges: history.Ranges, objective: Objective) -> float | None:
    metric, smaller_is_better = objective
    if metric is None:
        losses = [name for name in ranges if "loss" in name.lower()]
        metric = losses[0] if len(losses) == 1 else None
    return float(ranges[metric][not smaller_is_better]) if metric in ranges else None


def _retry(store: Callable[[], None]) -> None:
    retry(store, NO_DELAY, should_retry=lambda error, failures: failures < _FLUSH_TRIES)


class FollowerReports:
    """Serves the ranks other than the chief. They only read the run."""

    def __init__(self, store: ObjectStore, run: str, objective: Objective) -> None:
        self._store = store
        self._run = run
        self._objective = objective

    def report(self, row: MetricRow) -> None:
        """The chief stores what it accepts of this rank's offers."""

    def report_media(self, row: MetricRow) -> None:
        """The chief stores what it accepts of this rank's offers."""

    def report_system(self, group: str, metrics: dict[str, Any]) -> None:
        """Only the chief's machine is profiled."""

    def note_source(self, uuid: str, model_version: tuple[int, int] | None) -> None:
        logger.info("Run %s uses checkpoint %s", self._run, uuid)

    def set_progress(self, progress: float) -> None:
        """Only the chief's progress is stored."""

    def set_status(self, status: str) -> None:
        """Only the chief's status is stored."""

    def set_metadata(self, metadata: dict[str, Any]) -> None:
        """Only the chief's metadata is stored."""

    def report_early_exit(self, reason: str) -> None:
        """The chief records how the run ends."""

    def get_metadata(self) -> dict[str, Any]:
        return RunLog(self._store, self._run).state.metadata

    def best_validation(self) -> float | None:
        line = history.lineage(RunLog(self._store, self._run).state.attempts)
        return _best_of(history.validation_ranges(self._store, self._run, line), self._objective)

    def alert(self, title: str | None, description: str | None, level: str) -> None:
        logger.log(
            _ALERT_LEVELS[level], "Alert: %s", ": ".join(text for text in (title, description) if text)
        )


class RunReports(FollowerReports, RunMetrics):
    """Stores the chief's reports."""

    def __init__(self, attempt: Attempt, events: EventSession, objective: Objective, spool: Spool) -> None:
        super().__init__(attempt.store, attempt.run, objective)
        self._media = media_files.MediaWriter(spool, attempt.run)
        self.history = history.HistoryWriter(spool, attempt.run, attempt.number, self._media.flush)
        self._spool = spool
        self._flushed: tuple[int, int | None] = (0, None)  # the position and the step of the last flush
        # Rows up to this step are stored at once, because a resume will not report them again.
        self._saved_step = self._saved_locally = -1
        self.on_validation: Callable[[MetricRow], None] = lambda row: None
        self._attempt = attempt
        self._events = events
        self._ranges: history.Ranges = {}  # of this attempt
        self._earlier_ranges: history.Ranges | None = None
        self._searcher_metric: float | None = None
        self._resume_watch = ResumeWatch(attempt.store, attempt.run)
        self._flushing = Periodic("Storing metrics", self._flush, _FLUSH_SECONDS, rest=0.2)
        self._sending = Periodic("Uploading metrics", self._send, _FLUSH_SECONDS)
        self._backlog = Backlog(self._flushing.wake)
        self._metadata = RunMetadata(attempt, self._sending.wake)

    @property
    def position(self) -> int:
        return self.history.position

    @property
    def unstored_metadata(self) -> dict[str, Any] | None:
        return self._metadata.unstored

    def start(self) -> None:
        self._flushing.start()
        self._sending.start()

    def stop(self) -> None:
        self._flushing.stop()
        self._sending.stop()
        self._check_resume(self.position, self.last_step, ended=True)

    def flush(self) -> None:
        self.history.flush()
        self._spool.send()
        self._metadata.store()

    def flush_locally(self, step: int) -> None:
        self._saved_step = self._saved_locally = step
        self.history.flush()

    def _flush(self) -> None:
        reported = self.position, self.last_step
        self.history.flush()
        self._flushed = reported
        self._sending.wake()

    def _send(self) -> None:
        position, step = self._flushed
        self._spool.send()
        self._metadata.store()
        self._check_resume(position, step, ended=False)

    def _check_resume(self, position: int, step: int | None, *, ended: bool) -> None:
        if len(attempts := self._attempt.log.state.attempts[: self._attempt.number]) > 1:
            self._resume_watch.poll(attempts, position, step, ended=ended)

    def report(self, row: MetricRow) -> None:
        waiting = self.history.add(row)
        if row.group == TRAINING:
            self.last_step = self._attempt.summary["steps_completed"] = row.steps_completed
            self._attempt.summary[TRAINING] = row.metrics
        elif row.group == VALIDATION:
            self._attempt.summary[VALIDATION] = row.metrics
            self.on_validation(row)
            history.widen(self._ranges, row)
        if row.steps_completed <= self._saved_step:
            self._flushing.wake()
            self._events.sync_soon()
        elif waiting >= _FLUSH_ROWS:
            self._flushing.wake()
        self._backlog.pace(waiting)

    def report_media(self, row: MetricRow) -> None:
        RunReports.report(self, self._media.add(row))

    def inherit(self, rows: Iterable[MetricRow]) -> int:
        """Store a parent's rows as this attempt's first, and return their number."""
        size = 0
        for row in rows:
            history.widen(self._ranges, row)
            if not history.is_profiler_row(row):
                self._events.report(row)
            if row.group == history.MEDIA:
                size += sum(item.size for item in row.metrics.values())
                row = self._media.add(row)
            if self.history.add(row) >= _FLUSH_ROWS or size >= _INHERITED_BYTES:
                size = 0
                self.flush()
                self._events.sync()
        self.flush()
        self._events.sync()
        return self.position

    def report_system(self, group: str, metrics: dict[str, Any]) -> None:
        base, now = self._attempt.entry.base, time.time()
        step = self.last_step or (base.step if base else 0) or 0
        self.history.add(MetricRow(group, step, now, {**metrics, "time": now}, None))

    def flush_for_commit(self, step: int | None) -> list[str]:
        """Return failures instead of raising them, so that the checkpoint is committed anyway."""
        self._saved_step = max(self._saved_locally, -1 if step is None else step)
        problems = []
        for what, flush in (
            ("Metrics", self.flush),
            ("TensorBoard files", self._sync_events),
        ):
            try:
                _retry(flush)
            except Exception as error:
                problems.append(f"{what} could not be stored ahead of a checkpoint: {error}")
        try:
            _retry(lambda: unstored.carry(self._attempt, self._unstored() if problems else {}))
        except errors.StorageError as error:
            problems.append(f"The metrics are lost if this process dies before it stores them: {error}")
        return problems

    def _sync_events(self) -> None:
        try:
            self._events.sync()
        except errors.StorageError:
            unstored.note_missing_events(self._attempt, self._attempt.number)
            raise
        unstored.note_events_stored(self._attempt)

    def _unstored(self) -> dict[str, bytes]:
        chunks = self._spool.waiting(layout.attempt(self._run, self._attempt.number))
        return {**chunks, **self.history.unstored()}

    def fill_in_events(self) -> None:
        if unstored.lacks_events(self._attempt):
            rows = unstored.rows_without_events(self._attempt)
            with contextlib.suppress(errors.RecordCorrupt):
                self._events.fill_in(media_files.with_items(self._store, self._run, rows))
            with contextlib.suppress(errors.StorageError):  # The next commit tries again.
                self._sync_events()

    def set_progress(self, progress: float) -> None:
        self._attempt.summary["progress"] = progress

    def set_status(self, status: str) -> None:
        self._attempt.summary["status"] = status
        self._attempt.beat_soon()

    def set_metadata(self, metadata: dict[str, Any]) -> None:
        self._metadata.set(metadata)

    def note_source(self, uuid: str, model_version: tuple[int, int] | None) -> None:
        super().note_source(uuid, model_version)
        self._attempt.update_about(lambda about: {"sources": sorted({*about.get("sources", ()), uuid})})

    def get_metadata(self) -> dict[str, Any]:
        return self._metadata.get()

    def report_early_exit(self, reason: str) -> None:
        self._attempt.summary["early_exit"] = reason

    def note_stopped_early(self) -> None:
        self._attempt.summary["stopped_early"] = True

    def note_searcher_metric(self, metric: float) -> None:
        self._searcher_metric = self._attempt.summary["searcher_metric"] = metric

    def best_validation(self) -> float | None:
        if (earlier := self._earlier_ranges) is None:
            line = history.lineage(self._attempt.log.state.attempts[: self._attempt.number])
            line.pop(self._attempt.number, None)
            earlier = self._earlier_ranges = history.validation_ranges(self._store, self._run, line)
        best = _best_of(history.merged(earlier, self._ranges), self._objective)
        return self._searcher_metric if best is None else best

    def continue_from(self, base: Point | None) -> list[MetricRow]:
        self._earlier_ranges = None
        if self.last_step is not None:
            # Training has already reported a step, and a TensorBoard restart marker now would hide it.
            return []
        unstored.store_carried(self._attempt)
        rows = self._rows_near(base) if base else []
        # Consider the last training step too, because the checkpoint's step may be missing or count epochs.
        steps = [row.steps_completed for row in rows if row.group == TRAINING][-1:]
        if base and base.step is not None:
            steps.append(base.step)
        step = max(steps, default=UNKNOWN_STEP) if base else None
        shown = frozenset(
            (row.group, name) for row in rows if row.steps_completed == step for name in row.metrics
        )
        self._events.resume_after(step, shown)
        return [row for row in rows if row.group == VALIDATION]

    def _rows_near(self, base: Point) -> list[MetricRow]:
        try:
            return rows_near(self._store, self._run, base)
        except errors.RecordCorrupt as error:
            logger.warning("Some earlier metrics cannot be read: %s", error)
            return []
