"""Which checkpoints outlast an experiment, and deleting the others."""

import heapq
import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.checkpoint import backlog, delete, retention, scores
from determined_lite._internal.health.choice import kept_for_recovery
from determined_lite._internal.record.evaluators import EvaluatorWatch
from determined_lite._internal.record.log.run_state import Commit, RunState
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import lookup
from determined_lite._internal.search import trial_runs
from determined_lite._internal.search.plan import Plan
from determined_lite._internal.storage.store import ObjectStore

if TYPE_CHECKING:
    from determined_lite._internal.search.config import ExperimentConfig

logger = logging.getLogger(__name__)

_THREADS = 8


class Saves(NamedTuple):
    experiment_best: int
    trial_best: int
    trial_latest: int


def saves_of(config: "ExperimentConfig") -> Saves | None:
    """The file's rules. A single trial is an ordinary run, so it loses nothing unless the file asks."""
    given = config.checkpoint_storage
    if config.searcher.name == "single" and not any(
        key.startswith("save_") for key in given.model_fields_set
    ):
        return None
    return Saves(given.save_experiment_best, given.save_trial_best, given.save_trial_latest)


def wanted(trials: Mapping[str, RunState], saves: Saves, metric: str, smaller_is_better: bool) -> set[str]:
    """The ids that any rule keeps."""
    kept: set[str] = set()
    pooled = []
    attempts = 0
    for state in trials.values():
        commits = trial_runs.own_checkpoints(state)
        kept.update(_wanted_by_user(state))
        kept.update(scores.best(commits, saves.trial_best, metric, smaller_is_better))
        if saves.trial_best or saves.experiment_best:
            kept.update(scores.awaited(commits, metric, scores.lag(state, metric)))
        kept.update(_furthest(commits, saves.trial_latest))
        # A run that did not complete keeps its resume point.
        if saves.trial_latest or not state.completed:
            older = set(retention.expendable(retention.Keep(latest=saves.trial_latest), commits))
            kept.update(commit.uuid for commit in commits if commit.uuid not in older)
        elif any(commit.unhealthy for commit in commits):
            kept.update(kept_for_recovery(commits))
        # Ranking groups checkpoints by attempt and step, so each trial gets its own attempt numbers.
        pooled += [commit._replace(attempt=attempts + commit.attempt) for commit in commits]
        attempts += len(state.attempts)
    pooled.sort(key=lambda commit: commit.time)
    kept.update(scores.best(pooled, saves.experiment_best, metric, smaller_is_better))
    return kept


def _wanted_by_user(run: RunState) -> set[str]:
    """What the script's own `Keep` wants, and what attempts that were started by hand made or began from."""
    last = trial_runs.last_own_attempt(run)
    kept = {uuid for uuid, commit in run.checkpoints.items() if commit.attempt > last}
    kept.update(attempt.base.uuid for attempt in run.attempts[last:] if attempt.base)
    if fields := run.about.get("keep"):
        keep = retention.Keep(**fields)
        unwanted = retention.expendable(keep, list(run.checkpoints.values()), scores.lag(run, keep.metric))
        kept.update(run.checkpoints.keys() - unwanted)
    return kept


def _furthest(commits: Sequence[Commit], count: int) -> list[str]:
    """Determined's latest are those of the highest steps, in whatever order they were saved."""
    steps = {commit.steps_completed for commit in commits if commit.usable}
    highest = set(heapq.nlargest(count, (step for step in steps if step is not None)))
    return [commit.uuid for commit in commits if commit.usable and commit.steps_completed in highest]


def apply(store: ObjectStore, runs: Sequence[str], saves: Saves, plan: Plan, *, exclusive: bool) -> int:
    """Delete the unwanted checkpoints, and count them. It is safe to repeat, and in two processes at once."""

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
        def policy(state: RunState) -> list[str]:
            metric = plan.metric if ranks_them else None
            spared = backlog.backlog(state, metric, EvaluatorWatch(log).live()).spared
            return [uuid for uuid in state.checkpoints if uuid in unwanted and uuid not in spared]

        delete.log_deletion(log, policy)
        delete.purge(log, log.state.deleting)

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(collect, logs.values()))
    return len(commits) - sum(len(log.state.checkpoints) for log in logs.values())


def best_checkpoint(store: ObjectStore, run: str, plan: Plan) -> dict[str, Any] | None:
    try:
        commits = trial_runs.own_checkpoints(RunLog(store, run).state)
    except errors.RecordCorrupt:
        return None
    for commit in scores.rank_by_score(commits, plan.metric, plan.smaller_is_better):
        return {
            "uuid": commit.uuid,
            "steps_completed": commit.step,
            "value": commit.validation.get(plan.metric),
        }
    return None
