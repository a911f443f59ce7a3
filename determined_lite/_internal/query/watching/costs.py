"""What each interruption of a run has cost, and why it happened."""

from typing import Any

from determined_lite._internal.query.overview import AttemptSummary, timeline
from determined_lite._internal.query.watching.damage import collected_warnings, repeat_warnings
from determined_lite._internal.query.watching.watcher import copied
from determined_lite._internal.record import history
from determined_lite._internal.record.hangs import Hang, alike_stacks, read_hangs
from determined_lite._internal.record.log.run_state import Point
from determined_lite._internal.record.redone import check_resume
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import lookup


class CostReader:
    """Remembers a run's earlier attempts, so that following a live one reads only its last."""

    def __init__(self) -> None:
        self._earlier: dict[str, tuple[object, list[dict[str, Any]]]] = {}

    def attempts(self, log: RunLog) -> list[dict[str, Any]]:
        """The fields of each `AttemptSummary`, with the time lost, the resume check and the hangs."""
        entries = log.state.attempts
        basis = entries[:-1], entries[-1].started, entries[-1].base, history.lineage(entries)
        known_for, known = self._earlier.get(log.name, (None, []))
        known = known if known_for == basis else []
        with collected_warnings() as warnings:
            found = known + _costs(copied(log), len(known))
        if not warnings:
            self._earlier[log.name] = basis, found[:-1]
        repeat_warnings(warnings)
        return found


def _costs(log: RunLog, skip: int) -> list[dict[str, Any]]:
    attempts, entries = timeline(log.name, log, skip), list(log.state.attempts)
    line = history.lineage(entries)

    def describe(attempt: AttemptSummary) -> dict[str, Any]:
        number, ended = attempt.number, attempt.started + attempt.seconds
        check = check_resume(log.store, log.name, entries, number)
        return {
            **attempt._asdict(),
            "rolled_back_seconds": _rolled_back_seconds(log, attempt, line),
            "down_seconds": max(entries[number].started - ended, 0) if number < len(entries) else 0,
            "steps_matched": check.matched,
            "first_difference": check.first_difference and str(check.first_difference),
            "hangs": [_described(hang) for hang in read_hangs(log.store, log.name, number)],
        }

    return lookup.for_each(log.store, describe, attempts)


def _rolled_back_seconds(log: RunLog, attempt: AttemptSummary, line: dict[int, Point | None]) -> float:
    """The time after the attempt's last report that is still in the run's history."""
    if attempt.number not in line:
        return attempt.seconds
    point = line[attempt.number]
    if point is None or attempt.last_step <= (point.step or 0):
        return 0
    last_kept = next(history.rows_from(log.store, log.name, attempt.number, max(point.position - 1, 0)), None)
    commit = log.state.checkpoints.get(point.uuid)
    since = last_kept.time if last_kept else commit.time if commit else attempt.started
    return min(max(attempt.started + attempt.seconds - since, 0), attempt.seconds)


def _described(hang: Hang) -> dict[str, Any]:
    return {
        "time": hang.time.timestamp(),
        "summary": hang.summary,
        "recovered": hang.recovered,
        "stacks": alike_stacks(hang),
    }
