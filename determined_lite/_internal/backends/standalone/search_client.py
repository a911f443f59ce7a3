"""Sends a trial's results to the search and applies the search's decisions. It runs on the chief."""

import contextlib
import logging
from collections.abc import Iterator
from typing import NamedTuple

from determined_lite import errors
from determined_lite._internal.backends.single_trial import SingleTrial
from determined_lite._internal.backends.standalone.reports import RunReports
from determined_lite._internal.backends.standalone.search_checks import TrialChecks
from determined_lite._internal.record.history import MetricRow
from determined_lite._internal.search.searchers.asha import STEP_NAMES
from determined_lite._internal.search.trial import TrialLog
from determined_lite._internal.stopping.interruptions import Interruptions, StopReason
from determined_lite._internal.util import values
from determined_lite._internal.util.background import Periodic
from determined_lite.constants import VALIDATION

logger = logging.getLogger(__name__)

_PUBLISH_SECONDS = 5.0


class _Validation(NamedTuple):
    """What has been reported for one step, perhaps in several calls."""

    step: int = -1
    time: float | None = None
    value: float | None = None


class TrialSearchClient:
    """Implements `SearcherBackend` for a trial. Only a report that reaches a rung waits for storage."""

    def __init__(
        self,
        log: TrialLog,
        reports: RunReports,
        interruptions: Interruptions,
        max_length: tuple[str | None, int] | None,
        checks: TrialChecks,
    ) -> None:
        """`max_length` is the last operation's length."""
        self._checks = checks
        self._log = log
        self._plan = plan = log.plan
        self._reports = reports
        self._interruptions = interruptions
        self._rungs_are_operations = bool(log.rungs) and plan.length is None
        self._single = SingleTrial(max_length, reports, self._note_value)
        self._loops_over_rungs = False
        self._best = log.trial.best
        self._last = _Validation()
        self._is_resumed = False
        self._warnings: dict[str, str] = {}
        self._publishing = Periodic("Reporting to the search", self._publish, _PUBLISH_SECONDS)

    def start(self, step: int | None, best: float | None) -> None:
        """Start publishing, and repeat any stop that the search decided before a restart.

        A trial that has passed every rung is stopped only once it has retrained the steps after `step`.
        """
        trial = self._log.trial
        self._is_resumed = step is not None
        self._note_value(best)
        if trial.stopped_at is not None and (self._was_pruned() or trial.stopped_at <= (step or 0)):
            self._interruptions.request_stop(StopReason.SEARCH)
        self._publishing.start()

    def stop(self, *, completed: bool) -> None:
        self._publishing.stop()
        if completed:
            self._finish_step(self._last)
        if self._was_pruned():
            self._reports.note_stopped_early()
        self._checks.finish(completed=completed, resumed=self._is_resumed)
        with contextlib.suppress(errors.Superseded):
            self._publish()

    def _warn(self, kind: str, text: str) -> None:
        """Warn once in the trial's output. The experiment's log carries the warning to the workers."""
        if kind not in self._warnings:
            self._warnings[kind] = text
            logger.warning("%s", text)
            self._publishing.wake()

    def best_validation(self) -> float | None:
        candidates = (self._best, self._log.experiment_best())
        return min((value for value in candidates if value is not None), key=self._plan.score, default=None)

    def note_report(self, row: MetricRow | None) -> None:
        """`row` is None for a completed operation."""
        if warning := self._checks.note_report(row):
            self._warn("hparams", warning)
        if row and row.group == VALIDATION:
            self._note_validation(row)

    def _note_validation(self, row: MetricRow) -> None:
        numbers = {name: value for name, value in row.metrics.items() if values.is_number(value)}
        step, time_metric = row.steps_completed, self._plan.time_metric
        earlier = self._last
        same = earlier if earlier.step == step else _Validation(step)
        time = numbers.get(time_metric or "", same.time)
        value = numbers.get(self._plan.metric, same.value)
        self._last = now = _Validation(
            step, step if time is None and time_metric in STEP_NAMES else time, value
        )
        self._note_value(value)
        if now.time is not None:
            self._checks.note_passed("time_metric")
        if not self._log.rungs or self._loops_over_rungs:
            return
        if earlier.step != step and (earlier.time is None or value is None):
            self._finish_step(earlier)
        if now.time is not None and value is not None:
            self._enter_rungs(now.time, step, value)
        if self._was_pruned() or (now.time or 0) >= self._log.rungs[-1]:
            self._interruptions.request_stop(StopReason.SEARCH)

    def _finish_step(self, validation: _Validation) -> None:
        """Handle a step that will get no more reports, and warn about the metrics that it lacks."""
        if validation.step < 0 or not self._log.rungs or self._loops_over_rungs:
            return
        if validation.time is None:
            self._warn_of_missing("time_metric", "Such a report stops no trial.")
        elif self._log.is_due(validation.time):
            if validation.value is None:
                self._warn_of_missing("metric", "Such trials rank last.")
            self._enter_rungs(validation.time, validation.step, validation.value)

    def _warn_of_missing(self, kind: str, consequence: str) -> None:
        problem = f"a validation report had no such number. {consequence}"
        self._warn(kind, self._checks.describe_missing(kind, problem))

    def _note_value(self, value: float | None) -> None:
        if value is not None:
            self._checks.note_passed("metric")
            if self._plan.score(value) < self._plan.score(self._best):
                self._best = value

    def _was_pruned(self) -> bool:
        trial = self._log.trial
        return trial.stopped_at is not None and len(trial.scores) < len(self._log.rungs)

    def _enter_rungs(self, time: float, step: int, value: float | None) -> None:
        try:
            self._log.enter_rungs(time, step, value, self._best)
        except errors.StorageError as error:
            logger.warning(
                "The search cannot be reached, so this trial goes on to its next report: %s", error
            )

    def _publish(self) -> None:
        self._log.note_best(self._best)
        for kind, text in list(self._warnings.items()):
            self._log.note_warning(kind, text)

    def unit(self) -> str | None:
        return self._single.unit()

    def operations(self) -> Iterator[int]:
        if not self._rungs_are_operations:
            yield from self._single.operations()
            return
        self._loops_over_rungs = True
        self._checks.note_passed("time_metric")
        *lower, top = self._log.rungs
        for length in sorted(set(lower) - {top}):
            if self._log.is_due(length):
                yield length
        if not self._was_pruned():
            yield top

    def report_operation_progress(self, done: float, length: int) -> None:
        self._single.report_operation_progress(
            done, self._log.rungs[-1] if self._loops_over_rungs else length
        )

    def complete_operation(self, length: int, metric: float) -> None:
        self.note_report(None)
        self._reports.note_searcher_metric(metric)
        if not self._loops_over_rungs:
            self._single.complete_operation(length, metric)
            return
        self._note_value(metric)
        self.report_operation_progress(length, length)
        self._enter_rungs(length, max(self._reports.last_step or 0, self._last.step), metric)
