"""The scores that evaluators gave to a run's checkpoints, as a part of its metric history."""

from collections.abc import Iterator, Mapping

from determined_lite._internal.record import history
from determined_lite._internal.record.history import HistoryRow, MetricRow
from determined_lite._internal.record.log.run_state import Evaluation, Point, RunState
from determined_lite.constants import VALIDATION


def row_of(evaluation: Evaluation) -> MetricRow:
    return MetricRow(VALIDATION, evaluation.step or 0, evaluation.time, dict(evaluation.metrics), None)


def _survives(evaluation: Evaluation, line: Mapping[int, Point | None]) -> bool:
    """A score is rolled back with its checkpoint, whenever it was reported."""
    if evaluation.attempt not in line:
        return False
    end = line[evaluation.attempt]
    if end is None or end.uuid == evaluation.uuid:
        return True
    return history.survives(evaluation.position, row_of(evaluation), end)


def rows(state: RunState, line: Mapping[int, Point | None] | None = None) -> list[MetricRow]:
    """One row for each step of `line`, in order, with the latest values. The default is the run's history."""
    if not state.evaluations:
        return []
    line = history.lineage(state.attempts) if line is None else line
    by_step: dict[int, MetricRow] = {}
    for row in (row_of(it) for it in state.evaluations if _survives(it, line)):
        by_step.setdefault(row.steps_completed, row).metrics.update(row.metrics)
    return [by_step[step] for step in sorted(by_step)]


def reports(state: RunState, *, abandoned: bool = False) -> Iterator[HistoryRow]:
    """Like `read_history`: each report that was not rolled back, and with `abandoned` the others too."""
    line = history.lineage(state.attempts)
    for evaluation in list(state.evaluations):
        if (counts := _survives(evaluation, line)) or abandoned:
            yield HistoryRow(evaluation.attempt, not counts, row_of(evaluation))
