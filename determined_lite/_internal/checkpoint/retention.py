"""Decides which checkpoints a `Keep` policy deletes, and applies the policy after each commit."""

import contextlib
import copy
import dataclasses
import itertools
import logging
from collections.abc import Callable, Container, Iterable, Sequence

from determined_lite import errors
from determined_lite._internal.checkpoint import backlog, delete, direction, scores
from determined_lite._internal.health.choice import kept_for_recovery
from determined_lite._internal.record.evaluators import EvaluatorWatch
from determined_lite._internal.record.history import MetricRow
from determined_lite._internal.record.log.run_state import Commit, RunState
from determined_lite._internal.record.run_log import AttemptLog
from determined_lite._internal.util.background import Periodic

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 60.0
# A dead evaluator's backlog shrinks by one with each save, so that a quick restart finds most of it.
_OVERDUE_AT_ONCE = 2


@dataclasses.dataclass(frozen=True)
class Keep:
    """A retention policy. A checkpoint stays if any rule wants it.

    The newest, the newest healthy one and pinned ones always stay.

    Attributes:
        latest: How many of the newest to keep, or None for all. Those made by `save()` are counted
            apart from those made by `store_path()` and `upload()`.
        best: How many of the best by `metric` to keep.
        metric: A validation metric, reported with the checkpoint's `steps_completed`.
        smaller_is_better: The direction of `metric`. You can leave it out if the name is plainly a
            loss, an error or a perplexity.
        every: Also keep the first checkpoint at or after each multiple of this many steps.

    Raises:
        ValueError: A count is negative, `best` is given without `metric`, or the direction is needed.

    Example:
        ```python
        core.init(keep=core.Keep(latest=2, best=1, metric="loss", every=10_000))
        ```
    """

    latest: int | None = 2
    best: int = 0
    metric: str | None = None
    smaller_is_better: bool | None = None
    every: int | None = None

    def __post_init__(self) -> None:
        for name, least, optional in (("latest", 0, True), ("best", 0, False), ("every", 1, True)):
            value = getattr(self, name)
            if not (value is None and optional) and (type(value) is not int or value < least):
                raise ValueError(f"Keep.{name} must be a whole number of {least} or more, not {value!r}")
        if self.metric is not None and not isinstance(self.metric, str):
            raise TypeError(f"Keep.metric must be the name of a validation metric, not {self.metric!r}")
        if self.best and not self.metric:
            raise ValueError(
                "Keep.best needs metric=, the name of the validation metric that ranks checkpoints"
            )
        if self.smaller_is_better not in (None, True, False):
            raise TypeError(f"Keep.smaller_is_better must be True or False, not {self.smaller_is_better!r}")
        objective(self)


def objective(keep: Keep | None) -> tuple[str | None, bool]:
    """Return the policy's metric, if it has one, and whether smaller is better."""
    if keep is None or keep.metric is None:
        return None, True
    way_out = "Give Keep smaller_is_better=False if larger values are better, and otherwise True."
    return keep.metric, direction.smaller_is_better(keep.metric, keep.smaller_is_better, way_out)


def ranking_metric(keep: Keep | None) -> str | None:
    """Return the metric by which the policy keeps the best checkpoints, if it does."""
    return keep.metric if keep and keep.best else None


def stored(keep: Keep) -> dict[str, object]:
    """Return the policy as the record holds it."""
    return {**dataclasses.asdict(keep), "smaller_is_better": objective(keep)[1]}


def lacks_scores(keep: Keep, commits: Sequence[Commit]) -> bool:
    """Return True if no checkpoint has the metric. It may be misspelt, so nothing is deleted then."""
    return keep.best > 0 and not any(keep.metric in commit.validation for commit in commits)


def expendable(keep: Keep, commits: Sequence[Commit], lag: int = 0) -> list[str]:
    """Return the ids that `keep` would delete, ignoring pins.

    `commits` are one run's, in commit order, and `lag` is that run's `scores.lag`.
    """
    commits = [commit for commit in commits if not commit.set_aside]
    if keep.latest is None or lacks_scores(keep, commits):
        return []
    kept = _milestones(commits, keep.every) | kept_for_recovery(commits)
    for kind in {commit.kind for commit in commits}:
        wanted = max(keep.latest, 1)
        # A damaged checkpoint does not count, and stays until enough good ones are newer than it.
        for commit in reversed(commits):
            if commit.kind == kind and wanted:
                kept.add(commit.uuid)
                wanted -= commit.usable
    metric, smaller_is_better = objective(keep)
    if keep.best and metric:
        kept.update(scores.best(commits, keep.best, metric, smaller_is_better))
        kept.update(scores.awaited(commits, metric, lag))
    return [commit.uuid for commit in commits if commit.uuid not in kept]


def _milestones(commits: Iterable[Commit], every: int | None) -> set[str]:
    """Return the ids that `Keep.every` keeps. A script that saves by the clock hits no multiple exactly."""
    if every is None:
        return set()
    steps = {
        it.uuid: it.steps_completed for it in commits if it.steps_completed is not None and not it.set_aside
    }
    firsts = {0: 0}
    for step in steps.values():
        firsts[step // every] = min(step, firsts.get(step // every, step))
    return {uuid for uuid, step in steps.items() if step == firsts[step // every]}


class RetentionTracker:
    """Computes `expendable` incrementally, so its cost does not grow with what `Keep.every` keeps.

    Checkpoints kept by `every` are left out of later rankings. This may keep extra checkpoints, but never
    deletes one that the full rule keeps.
    """

    def __init__(self, keep: Keep) -> None:
        self._every = keep.every
        self._other_rules = dataclasses.replace(keep, every=None)
        self._open: dict[str, None] = {}
        self._settled: set[str] = set()
        self._settled_by_interval: dict[int, str] = {}

    def expendable(self, checkpoints: dict[str, Commit], lag: int = 0, *, ranks: bool = True) -> list[str]:
        """`checkpoints` are one run's, in commit order. Without `ranks`, `Keep.best` is left out."""
        if self._other_rules.latest is None:
            return []
        new = itertools.takewhile(
            lambda uuid: uuid not in self._open and uuid not in self._settled, reversed(checkpoints)
        )
        commits = [checkpoints[uuid] for uuid in (*self._open, *reversed([*new])) if uuid in checkpoints]
        rules = self._other_rules if ranks else dataclasses.replace(self._other_rules, best=0)
        unwanted = expendable(rules, commits, lag)
        rivals = (self._settled_by_interval.get(self._interval(commit)) for commit in commits)
        settled = [checkpoints[uuid] for uuid in rivals if uuid in checkpoints]
        for uuid in _milestones([*settled, *commits], self._every).intersection(unwanted):
            self._settled.add(uuid)
            self._settled_by_interval[self._interval(checkpoints[uuid])] = uuid
        self._open = {commit.uuid: None for commit in commits if commit.uuid not in self._settled}
        return [uuid for uuid in unwanted if uuid not in self._settled]

    def _interval(self, commit: Commit) -> int:
        return (commit.steps_completed or 0) // (self._every or 1)


class Retention:
    """Applies a live attempt's `Keep`. Deletions are logged at once, and files are removed on a thread."""

    def __init__(
        self,
        attempt: AttemptLog,
        keep: Keep | None,
        holds: Container[str],
        trained_step: Callable[[], int | None],
    ) -> None:
        self.scores = scores.Scores(attempt, trained_step)
        # In a trial, what the experiment wants at its end. The script's policy must not delete that first.
        self.experiment_keep: Keep | None = None
        self._attempt = attempt
        self._log = attempt.log
        self._keep = keep
        self._tracker = None if keep is None else RetentionTracker(keep)
        self._holds = holds
        self._evaluators = EvaluatorWatch(attempt.log)
        self._is_ending = self._warned_of_metric = self._warned_of_evaluator = False
        self._thread = Periodic("Removing old checkpoints", self._tidy, _RETRY_SECONDS, rest=0.1)

    def start(self) -> None:
        with self._log.lock:
            orphaned = self._log.state.orphaned_saves()
        if orphaned:
            logger.warning("Removing what an interrupted save left behind: %s", ", ".join(orphaned))
        self._thread.start()
        self._thread.wake()

    @property
    def keeps_two_newest(self) -> bool:
        return self._keep is None or self._keep.latest is None or self._keep.latest >= 2

    def note_validation(self, row: MetricRow) -> None:
        self.scores.add(row)
        self._thread.wake()

    def apply(self) -> None:
        """Apply the policy. A failure is only logged, because the commit has already succeeded."""
        try:
            self.scores.log_late_ones(is_settled=True)
            if self._keep is not None:
                delete.log_deletion(self._log, self._unwanted, holds=self._holds, by=self._attempt)
        except errors.Error as error:
            logger.warning("Retention is put off until the next checkpoint: %s", error)
        self._thread.wake()

    def would_delete(self, waiting: Sequence[Commit]) -> list[str]:
        """Return the saves that the policy would delete if they were committed now, in this order.

        It takes no lock, because a thread that waits for storage may hold the log's.
        """
        if self._keep is None:
            return []
        state = copy.copy(self._log.state)
        state.checkpoints = {**state.checkpoints.copy(), **{commit.uuid: commit for commit in waiting}}
        commits, unwanted = list(state.checkpoints.values()), list(waiting)
        for keep in filter(None, (self._keep, self.experiment_keep)):
            by_rules = set(expendable(keep, commits, scores.lag(state, keep.metric)))
            by_rules -= backlog.backlog(state, ranking_metric(keep), self._evaluators.presumed_live()).spared
            unwanted = [commit for commit in unwanted if commit.uuid in by_rules]
            spare = self._not_awaited(keep, unwanted)
            unwanted = [commit for commit in unwanted if commit.uuid in spare]
        return [commit.uuid for commit in unwanted]

    def apply_at_end(self) -> None:
        self._is_ending = True
        self.apply()
        with self._log.lock:
            self._warn_if_unscored(self._log.state, least=1)
            with contextlib.suppress(errors.Error):
                self._leave_policy(self._log.state)

    def _leave_policy(self, state: RunState) -> None:
        """Record the policy if an evaluator has yet to finish, so that it can apply it then."""
        keep = self._keep
        if keep is None or self.experiment_keep or not self.scores.has_saved:
            return
        if "evaluators" in state.about or lacks_scores(keep, list(state.checkpoints.values())):
            left = {"attempt": self._attempt.number, "keep": stored(keep)}
            self._attempt.update_about(lambda _: {"last_keep": left})

    def stop(self) -> None:
        self._thread.stop()
        try:
            self._remove_files()
        except errors.Error as error:
            logger.warning("Some files are left for the run's next start to remove: %s", error)

    def _unwanted(self, state: RunState) -> list[str]:
        """Return what the policies do not want, and no evaluator needs."""
        live = self._evaluators.live()
        waiting = backlog.backlog(state, ranking_metric(self._keep), live)
        of_search = backlog.backlog(state, ranking_metric(self.experiment_keep), live)
        spared = waiting.spared | of_search.spared
        ranks = not waiting.is_abandoned or ranking_metric(self._keep) in self.scores.names()
        unwanted = [uuid for uuid in self._unwanted_by_policies(state, ranks) if uuid not in spared]
        late = {*waiting.overdue, *of_search.overdue}
        overdue = [uuid for uuid in delete.deletable(state, unwanted) if uuid in late]
        later = set(overdue[0 if self._is_ending else _OVERDUE_AT_ONCE :])
        if len(later) < len(overdue) and not self._warned_of_evaluator:
            self._warned_of_evaluator = True
            logger.warning(
                "No evaluator is scoring this run's checkpoints, so older ones are deleted without a score. "
                "The newest %d wait for it to be started again.",
                backlog.MOST_UNATTENDED,
            )
        return [uuid for uuid in unwanted if uuid not in later]

    def _unwanted_by_policies(self, state: RunState, ranks: bool) -> list[str]:
        assert self._keep and self._tracker
        # Wait for a second checkpoint before warning, because validation may come after the save.
        self._warn_if_unscored(state, least=2)
        lag = scores.lag(state, self._keep.metric)
        unwanted = self._tracker.expendable(state.checkpoints, lag, ranks=ranks)
        if self._attempt.entry.base is None:  # An attempt that started over leaves the earlier work alone.
            unwanted = [uuid for uuid in unwanted if state.checkpoints[uuid].attempt == self._attempt.number]
        unwanted = self._not_awaited(self._keep, [state.checkpoints[uuid] for uuid in unwanted])
        if unwanted and (keep := self.experiment_keep):
            commits, lag = list(state.checkpoints.values()), scores.lag(state, keep.metric)
            # A trial need not report the searcher's metric at any checkpoint's step.
            rules = dataclasses.replace(keep, best=0) if lacks_scores(keep, commits) and not lag else keep
            both = set(unwanted).intersection(expendable(rules, commits, lag))
            return self._not_awaited(keep, [commit for commit in commits if commit.uuid in both])
        return unwanted

    def _not_awaited(self, keep: Keep, commits: Sequence[Commit]) -> list[str]:
        """Leave out those that may get a score although no score has been late so far."""
        if not (keep.best and keep.metric):
            waiting = []
        elif not self.scores.has_saved:  # This start only evaluates, and the next may score the others.
            waiting = [commit.uuid for commit in commits if keep.metric not in commit.validation]
        else:
            waiting = self.scores.overdue(commits, keep.metric, may_guess=not self._is_ending)
        return [commit.uuid for commit in commits if commit.uuid not in waiting]

    def _tidy(self) -> None:
        try:
            self.scores.log_late_ones(is_settled=False)
        except errors.Superseded:
            return
        self._remove_files()

    def _remove_files(self) -> None:
        log = self._log
        with log.lock:
            deleting = list(log.state.deleting)
            # Leave this attempt's failed saves. They may be the only copy, and the error message points to
            # them.
            orphaned = [
                uuid for uuid in log.state.orphaned_saves() if log.state.intents[uuid] < self._attempt.number
            ]
        try:
            delete.purge(log, deleting, self._holds)
        finally:
            delete.sweep(log, orphaned)

    def _warn_if_unscored(self, state: RunState, *, least: int) -> None:
        if self._keep is None or self._warned_of_metric or len(state.checkpoints) < least:
            return
        if "evaluators" in state.about and not state.evaluations:
            return  # The metric may be in an evaluator's first report.
        if self._keep.best and lacks_scores(self._keep, list(state.checkpoints.values())):
            self._warned_of_metric = True
            names = {*self.scores.names(), *(name for it in state.evaluations for name in it.metrics)}
            logger.warning(
                "No checkpoint is deleted until the validation metric %r has been reported for the "
                "steps_completed of one. Reported so far: %s.",
                self._keep.metric,
                ", ".join(map(repr, sorted(names))) or "none",
            )
