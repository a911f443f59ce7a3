"""Summarises a run and each of its attempts as plain data."""

import logging
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.checkpoint import direction, names
from determined_lite._internal.record import evaluations, history, ids
from determined_lite._internal.record.damage.salvage import read_log
from determined_lite._internal.record.log.run_state import AttemptEntry, Point, RunState
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import heartbeat, lookup, trainer
from determined_lite._internal.search import management
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.storage.transfer import links
from determined_lite._internal.util import secrets
from determined_lite.constants import TRAINING, VALIDATION

logger = logging.getLogger(__name__)


class Extremes(NamedTuple):
    """The range of one validation metric over a run's history."""

    least: float
    greatest: float
    smaller_is_better: bool | None  # None if neither the run's settings nor the name say

    @property
    def value(self) -> float:
        return self.least if self.smaller_is_better else self.greatest


class Overview(NamedTuple):
    name: str
    state: str
    steps_completed: int | None
    progress: float | None
    status: str | None
    metrics: dict[str, dict[str, Any]]  # the latest, by group
    experiment: str | None
    attempts: int
    checkpoints: int
    started: float
    updated: float
    url: str
    display_name: str | None
    tags: list[str]
    note: str | None
    trial: int | None
    trial_id: int  # as Determined's client takes it
    experiment_id: int
    stopped_early: bool
    hparams: dict[str, Any]
    trainer: dict[str, Any]  # the settings that a callback has recorded
    objective: str | None  # the metric of its search or its `Keep`
    extremes: dict[str, Extremes]

    @property
    def best(self) -> dict[str, float]:
        """The best value of each validation metric whose direction is known."""
        return {name: it.value for name, it in self.extremes.items() if it.smaller_is_better is not None}


class AttemptSummary(NamedTuple):
    """One attempt in a run's timeline."""

    number: int
    state: str
    reason: str | None
    host: str
    job: str | None
    started: float
    seconds: float  # until its end, or else its last heartbeat, save or report
    resumed_from: str | None
    first_step: int
    last_step: int
    steps_redone: int  # the steps after the checkpoint that the next attempt resumed from
    save_seconds: float | None


def state_of(log: RunLog) -> str:
    if not log.state.attempts:
        raise errors.RunNotFound(f"Run {log.name!r} has been removed from {log.store.url}.")
    state = heartbeat.attempt_state(log, log.state.attempts[-1])
    return "rewound" if log.state.is_rewound and state != "running" else state


def was_stopped_early(state: RunState) -> bool:
    """Whether its search cut it, and nobody has trained it further since."""
    for attempt in reversed(state.attempts):
        if not attempt.end or attempt.end.get("stopped_early") or attempt.end.get("trained"):
            return state.completed and bool(attempt.end and attempt.end.get("stopped_early"))
    return False


def overview(name: str, log: RunLog) -> Overview:
    run_state, state = state_of(log), log.state
    last = state.attempts[-1]
    summary = _summary(log, name, last)
    step = _step_reached(state, last, summary)
    # A completed run that is reopened and does not train keeps its earlier rows.
    for entry in (state.attempts[n - 1] for n, point in history.lineage(state.attempts).items() if not point):
        if entry.end and "steps_completed" in entry.end:
            step = max(step or 0, entry.end["steps_completed"])
    metrics = {group: summary[group] for group in (TRAINING, VALIDATION) if group in summary}
    progress = summary.get("progress")
    # The attempts before a rewind may have been set aside, unless it left the run complete.
    since = max((attempt.number for attempt in state.attempts if attempt.rewound_to), default=0)
    for earlier in (entry.end for entry in reversed(state.attempts[since:-1]) if entry.end):
        if earlier.get("steps_completed", 0) <= (step or 0):  # Later steps were rolled back.
            metrics = {
                group: earlier[group] for group in (TRAINING, VALIDATION) if group in earlier
            } | metrics
            progress = earlier.get("progress") if progress is None else progress
    if last.rewound_to:
        step, progress, metrics = last.rewound_to.step, None, _metrics_at(log, last.rewound_to)
    elif last.base and len(metrics) < 2 and (state.rewinds or "fork" in state.about):
        metrics = _metrics_at(log, last.base) | metrics
    scored = evaluations.rows(state)
    if scored:
        latest = {name: value for row in scored for name, value in row.metrics.items()}
        at_end = scored[-1].metrics if scored[-1].steps_completed >= (step or 0) else {}
        metrics[VALIDATION] = {**latest, **metrics.get(VALIDATION, {}), **at_end}
    return Overview(
        name=name,
        state=run_state,
        steps_completed=step,
        progress=progress,
        status=summary.get("status"),
        metrics=metrics,
        experiment=state.about.get("experiment"),
        attempts=len(state.attempts),
        checkpoints=len(state.current_checkpoints),
        started=state.attempts[0].started,
        updated=last.ended or summary.get("time", last.started),
        url=names.url(log.store, name),
        display_name=state.about.get("display_name"),
        tags=list(state.about.get("tags", ())),
        note=state.about.get("note"),
        trial=state.about.get("trial"),
        trial_id=ids.id_of(name),
        experiment_id=ids.id_of(ids.experiment_of(name, state.about)),
        stopped_early=was_stopped_early(state),
        hparams=secrets.mask(state.about["hparams"]),  # The first release masked less.
        trainer=trainer.recorded(state, len(state.attempts)),
        objective=(state.about.get("objective") or [None])[0],
        extremes=_extremes(log, scored),
    )


def _extremes(log: RunLog, scored: list[history.MetricRow]) -> dict[str, Extremes]:
    ranges = history.validation_ranges(log.store, log.name, history.lineage(log.state.attempts))
    if any(name in ranges for row in scored for name in row.metrics):
        ranges = _ranges_without(log, scored)
    for row in scored:
        history.widen(ranges, row)
    own, own_direction = log.state.about.get("objective") or (None, None)
    return {
        name: Extremes(*span, own_direction if name == own else direction.plain_direction(name))
        for name, span in ranges.items()
    }


def _ranges_without(log: RunLog, scored: list[history.MetricRow]) -> history.Ranges:
    """The script's ranges without the values that evaluators have replaced. This reads all validations."""
    from determined_lite._internal.query.metrics.rows import History

    replaced = {(row.steps_completed, name) for row in scored for name in row.metrics}
    ranges: history.Ranges = {}
    for _, _, row in History(log).reports(VALIDATION):
        left = {name: it for name, it in row.metrics.items() if (row.steps_completed, name) not in replaced}
        history.widen(ranges, history.MetricRow(VALIDATION, row.steps_completed, row.time, left, None))
    return ranges


def _metrics_at(log: RunLog, point: Point) -> dict[str, dict[str, Any]]:
    try:
        rows = history.rows_near(log.store, log.name, point)
    except errors.RecordCorrupt:
        return {}
    return {row.group: row.metrics for row in rows if row.group in (TRAINING, VALIDATION)}


def overviews(store: ObjectStore, experiment: str | None = None) -> list[Overview]:
    """Summarise each run, oldest first. A run that cannot be read is skipped with a warning."""

    def read(name: str) -> Overview | None:
        try:
            log = read_log(store, name)
            if log.state.attempts and experiment in (None, log.state.about.get("experiment")):
                return overview(name, log)
        except lookup.UNREADABLE as error:
            logger.warning("Leaving out run %r: %s", name, error)
        except errors.RunNotFound:
            pass  # The run has just been removed.
        return None

    found = lookup.for_each(store, read, lookup.run_names(store))
    if experiment is not None and not any(found):
        management.check_known(store, experiment)
    return sorted(filter(None, found), key=lambda run: run.started)


def timeline(name: str, log: RunLog, skip: int = 0) -> list[AttemptSummary]:
    """The attempts after the first `skip`."""
    state = log.state
    states = [heartbeat.attempt_state(log, entry) for entry in list(state.attempts)]
    starts = [(entry.base and entry.base.step) or 0 for entry in state.attempts]

    def summarize(index: int) -> AttemptSummary:
        entry = state.attempts[index]
        summary = _summary(log, name, entry)
        # A killed attempt's heartbeat can be some seconds older than its last stored metrics.
        rows = history.last_rows(log.store, name, entry.number)
        steps = [row.steps_completed for row in rows if row.group == TRAINING][-1:]
        last_step = max([_step_reached(state, entry, summary) or 0, *steps])
        saves = [commit.time for commit in state.checkpoints.values() if commit.attempt == entry.number]
        seen = max([summary.get("time", entry.started), *saves, *(row.time for row in rows[-1:])])
        return AttemptSummary(
            number=entry.number,
            state=states[index],
            reason=entry.end["reason"] if entry.end else None,
            host=entry.holder["host"],
            job=entry.holder["job"],
            started=entry.started,
            seconds=max((entry.ended or seen) - entry.started, 0),
            resumed_from=entry.base.uuid if entry.base else None,
            first_step=starts[index],
            last_step=last_step,
            steps_redone=max(last_step - starts[index + 1], 0) if entry.number < len(starts) else 0,
            save_seconds=summary.get("save_seconds"),
        )

    return lookup.for_each(log.store, summarize, range(skip, len(states)))


def bytes_stored(store: ObjectStore, state: RunState) -> int:
    """The space that a run's checkpoints take. A file that several share counts once."""
    commits = state.checkpoints.values()
    large = (commit.uuid for commit in commits if commit.size >= links.WORTHWHILE)
    return sum(commit.size for commit in commits) - links.bytes_repeated(store, large)


def _summary(log: RunLog, name: str, entry: AttemptEntry) -> dict[str, Any]:
    return entry.end or heartbeat.read_heartbeat(log.store, name, entry.number)


def _step_reached(state: RunState, entry: AttemptEntry, summary: dict[str, Any]) -> int | None:
    own = (commit for commit in reversed(state.checkpoints.values()) if commit.attempt == entry.number)
    saved = next((commit.step for commit in own), None)
    steps: list[int] = [step for step in (summary.get("steps_completed"), saved) if step is not None]
    return max(steps) if steps else entry.base.step if entry.base else None
