"""A trial's metrics in the form that Determined's client gives them."""

import dataclasses
import datetime
import math
from collections.abc import Iterable
from typing import Any

from determined_lite._internal.record import evaluations, history
from determined_lite._internal.record.ids import id_of
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.util import values
from determined_lite.constants import TRAINING, VALIDATION
from determined_lite.experimental._support import moment

__all__ = ["TrainingMetrics", "TrialMetrics", "ValidationMetrics"]


@dataclasses.dataclass
class TrialMetrics:
    """What a trial reported for one step of one group.

    Attributes:
        trial_id: The trial's id.
        trial_run_id: The number of the attempt that reported it.
        steps_completed: The step.
        end_time: When it was reported.
        metrics: The values by name.
        group: "training", "validation" or a group of your own.
        batch_metrics: The values of each batch, if they were reported.
    """

    trial_id: int
    trial_run_id: int
    steps_completed: int
    end_time: datetime.datetime
    metrics: dict[str, Any]
    group: str
    batch_metrics: list[dict[str, Any]] | None = None

    @property
    def total_batches(self) -> int:
        return self.steps_completed


TrainingMetrics = ValidationMetrics = TrialMetrics


def of_run(log: RunLog, group: str | None) -> list[TrialMetrics]:
    """One for each step of a group, or of every group, without what was rolled back."""
    log.refresh()
    state, trial = log.state, id_of(log.name)
    groups: dict[str, list[TrialMetrics]] = {}

    def add(row: history.MetricRow, attempt: int, candidates: Iterable[TrialMetrics]) -> None:
        step, time = row.steps_completed, moment(row.time)
        if (found := next((it for it in candidates if it.steps_completed == step), None)) is None:
            groups[row.group].append(found := TrialMetrics(trial, attempt, step, time, {}, row.group))
        found.metrics.update(row.metrics)
        found.batch_metrics = row.batch_metrics or found.batch_metrics

    commits = list(state.checkpoints.values())
    for attempt, _, row in history.read_history(log.store, log.name, list(state.attempts), commits):
        if row.group != history.MEDIA and group in (None, row.group):
            add(row, attempt, groups.setdefault(row.group, [])[-1:])
    for row in evaluations.rows(state) if group in (None, VALIDATION) else ():
        add(row, len(state.attempts), reversed(groups.setdefault(VALIDATION, [])))
    return [it for rows in groups.values() for it in sorted(rows, key=lambda it: it.steps_completed)]


def summarized(reports: Iterable[TrialMetrics]) -> dict[str, Any]:
    """Determined's `summary_metrics`."""
    columns: dict[str, dict[str, list[Any]]] = {}
    for report in reports:
        group = {TRAINING: "avg_metrics", VALIDATION: "validation_metrics"}.get(report.group, report.group)
        for name, value in report.metrics.items():
            columns.setdefault(group, {}).setdefault(name, []).append(value)
    return {group: {name: _summary(it) for name, it in named.items()} for group, named in columns.items()}


def _summary(column: list[Any]) -> dict[str, Any]:
    if not all(map(values.is_number, column)):
        kinds = {str: "string", bool: "boolean", list: "array", dict: "object"}
        return {"type": kinds.get(type(column[-1]), "null"), "last": column[-1]}
    numbers = [value for value in column if value == value] or [math.nan]
    extremes = {"min": min(numbers), "max": max(numbers)}
    totals = {"count": len(column), "sum": sum(column), "mean": sum(column) / len(column)}
    return {"type": "number", "last": column[-1], **extremes, **totals}
