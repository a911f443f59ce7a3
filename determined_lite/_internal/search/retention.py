"""Which checkpoints outlast an experiment, and deleting the others."""

import heapq
import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.checkpoint import delete, retention
from determined_lite._internal.record.log.run_state import Commit, RunState
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import lookup
from determined_lite._internal.search.plan import Plan
from determined_lite._internal.storage.store import ObjectStore

logger = logging.getLogger(__name__)

_THREADS = 8


class Saves(NamedTuple):
    experiment_best: int
    trial_best: int
    trial_latest: int


def wanted(trials: Mapping[str, RunState], saves: Saves, metric: str, smaller_is_better: bool) -> set[str]:
    """The ids that any rule keeps."""

    def best(commits: Sequence[Commit], count: int) -> list[str]:
        sound = [commit for commit in commits if not commit.damaged]
        leaders = set(retention.leaders(retention.rank_by_score(sound, metric, smaller_is_better), count))
        # Checkpoints of one step share its metric, and may each hold a part of the model.
        places = {(commit.attempt, commit.steps_completed) for commit in sound if commit.uuid in leaders}
        return [
            commit.uuid
            for commit in sound
            if commit.uuid in leaders
            or (commit.steps_completed is not None and (commit.attempt, commit.steps_completed) in places)
        ]

    kept: set[str] = set()
    pooled = []
    attempts = 0
    for state in trials.values():
        commits = list(state.checkpoints.values())
        kept.update(best(commits, saves.trial_best))
        kept.update(_furthest(commits, saves.trial_latest))
        # A run that did not complete keeps its resume point.
        if saves.trial_latest or not state.completed:
            older = set(retention.expendable(retention.Keep(latest=saves.trial_latest), commits))
            kept.update(commit.uuid for commit in commits if commit.uuid not in older)
        # Ranking groups checkpoints by attempt and step, so each trial gets its own attempt numbers.
        pooled += [commit._replace(attempt=attempts + commit.attempt) for commit in commits]
        attempts += len(state.attempts)
    kept.update(best(sorted(pooled, key=lambda commit: commit.time), saves.experiment_best))
    return kept


def _furthest(commits: Sequence[Commit], count: int) -> list[str]:
    """Determined's latest are those of the highest steps, in whatever order they were saved."""
    steps = {commit.steps_completed for commit in commits if commit.usable}
    highest = set(heapq.nlargest(count, (step for step in steps if step is not None)))
    return [commit.uuid for commit in commits if commit.usable and commit.steps_completed in highest]


def apply(store: ObjectStore, runs: Sequence[str], saves: Saves, plan: Plan, *, exclusive: bool) -> None:
    """Delete the unwanted checkpoints. It is safe to repeat, and to run in two processes at once."""

    def open_if_readable(run: str) -> RunLog | None:
        try:
            return RunLog(store, run, exclusive=exclusive)
        except errors.RecordCorrupt as error:
            logger.warning("All checkpoints of run %r are kept: %s", run, error)
            return None

    opened = zip(runs, lookup.for_each(store, open_if_readable, runs), strict=True)
    logs = {run: log for run, log in opened if log and (log.state.checkpoints or log.state.deleting)}
    commits = [commit for log in logs.values() for commit in log.state.checkpoints.values()]
    kept = wanted({run: log.state for run, log in logs.items()}, saves, plan.metric, plan.smaller_is_better)
    unwanted = {commit.uuid for commit in commits} - kept
    ranks_them = saves.experiment_best or saves.trial_best
    if unwanted and ranks_them and not any(plan.metric in commit.validation for commit in commits):
        logger.warning(
            "No checkpoint is deleted, because the validation metric %r was never reported for the "
            "steps_completed of one.",
            plan.metric,
        )
        unwanted = set()

    def collect(log: RunLog) -> None:
        delete.log_deletion(log, lambda state: [uuid for uuid in state.checkpoints if uuid in unwanted])
        delete.purge(log, log.state.deleting)

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(collect, logs.values()))


def best_checkpoint(store: ObjectStore, run: str, plan: Plan) -> dict[str, Any] | None:
    try:
        commits = [commit for commit in RunLog(store, run).state.checkpoints.values() if not commit.damaged]
    except errors.RecordCorrupt:
        return None
    for commit in retention.rank_by_score(commits, plan.metric, plan.smaller_is_better):
        return {
            "uuid": commit.uuid,
            "steps_completed": commit.step,
            "value": commit.validation.get(plan.metric),
        }
    return None
