"""A run's metrics as rows of dicts, with the scores of its evaluators among them."""

from typing import Any

from determined_lite._internal.record import evaluations
from determined_lite._internal.record.history import MEDIA, MetricRow, read_history
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.util.spelling import did_you_mean
from determined_lite.constants import TRAINING, VALIDATION


def read_metrics(log: RunLog, group: str, *, all_attempts: bool) -> list[dict[str, Any]]:
    """See `Run.metrics()`."""
    entries, commits = list(log.state.attempts), list(log.state.checkpoints.values())
    history = read_history(log.store, log.name, entries, commits, abandoned=all_attempts)
    reports, attempts, groups = [], [], {TRAINING, VALIDATION}
    for attempt, abandoned, row in history:
        if row.group == MEDIA:
            continue
        groups.add(row.group)
        if row.group == group:
            report = {**row.metrics, "steps_completed": row.steps_completed}
            if row.batch_metrics is not None:
                report["batch_metrics"] = row.batch_metrics
            attempts.append(attempt)
            reports.append({**report, "attempt": attempt, "abandoned": abandoned} if all_attempts else report)
    # A group that resembles no other may just not have been reported yet.
    if group not in groups:
        hint, is_short = did_you_mean(group, groups), any(it.startswith(group) for it in groups)
        if hint or is_short or log.state.completed:
            hint = hint or f"It has {', '.join(map(repr, sorted(groups)))}."
            raise ValueError(f"Run {log.name!r} has no metric group {group!r}. {hint}")
    if all_attempts:
        scores = evaluations.reports(log.state, abandoned=True) if group == VALIDATION else ()
        return reports + [
            {**row.metrics, "steps_completed": row.steps_completed, "attempt": n, "abandoned": abandoned}
            for n, abandoned, row in scores
        ]
    return _merged_by_step(reports, attempts, evaluations.rows(log.state) if group == VALIDATION else [])


def _merged_by_step(
    reports: list[dict[str, Any]], attempts: list[int], scores: list[MetricRow]
) -> list[dict[str, Any]]:
    """If an attempt's steps begin again, as with a count for each epoch, the new rows follow the old."""
    passes: list[dict[int, dict[str, Any]]] = [{}]
    previous = (0, 0)
    for report, attempt in zip(reports, attempts, strict=True):
        step = report["steps_completed"]
        went_back = previous[0] == attempt and step < previous[1]
        if went_back and (report.keys() & passes[-1].get(step, {}).keys()) - {"steps_completed"}:
            passes.append({})
        passes[-1].setdefault(step, report).update(report)
        previous = attempt, step
    for row in scores:
        step = row.steps_completed
        by_step = next((it for it in reversed(passes) if step in it), passes[-1])
        by_step[step] = {**by_step.get(step, {}), **row.metrics, "steps_completed": step}
    return [by_step[step] for by_step in passes for step in sorted(by_step)]
