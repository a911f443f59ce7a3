"""Decides which checkpoints a `Keep` policy deletes, and applies the policy after each commit."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Container, Sequence

from determined_lite import errors
from determined_lite._internal.checkpoint import delete
from determined_lite._internal.checkpoint.scores import Scores
from determined_lite._internal.record.history import MetricRow
from determined_lite._internal.record.log.run_state import Commit, RunState
from determined_lite._internal.record.run_log import AttemptLog
from determined_lite._internal.util.background import Periodic

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 60.0


@dataclasses.dataclass(frozen=True)
class Keep:
    """A retention policy. A checkpoint stays if any rule wants it; the newest and pinned ones always stay.

    Attributes:
        latest: How many of the newest to keep, or None for all. Those made by `save()` are counted
            apart from those made by `store_path()` and `upload()`.
        best: How many of the best by `metric` to keep.
        metric: A validation metric, reported with the checkpoint's `steps_completed`.
        smaller_is_better: The direction of `metric`.
        every: Also keep those whose `steps_completed` is a multiple of this.

    Raises:
        ValueError: A count is negative, or `best` is given without `metric`.

    Example:
        ```python
        core.init(keep=core.Keep(latest=2, best=1, metric="loss", every=10_000))
        ```
    """

    latest: int | None = 2
    best: int = 0
    metric: str | None = None
    smaller_is_better: bool = True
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


def awaits_scores(keep: Keep, commits: Sequence[Commit]) -> bool:
    """Return True if no checkpoint has the metric. It may be misspelt, so nothing is deleted then."""
    return keep.best > 0 and not any(keep.metric in commit.validation for commit in commits)


def rank_by_score(commits: Sequence[Commit], metric: str, smaller_is_better: bool) -> list[Commit]:
    """Sort best first. The earlier one wins a tie. Missing and NaN scores come last, newest first."""
    sign = 1 if smaller_is_better else -1
    scores = {commit.uuid: sign * commit.validation.get(metric, math.nan) for commit in commits}
    scored = [commit for commit in commits if not math.isnan(scores[commit.uuid])]
    unscored = [commit for commit in reversed(commits) if math.isnan(scores[commit.uuid])]
    return sorted(scored, key=lambda commit: scores[commit.uuid]) + unscored


def expendable(keep: Keep, commits: Sequence[Commit]) -> list[str]:
    """Return the ids that `keep` would delete, ignoring pins. `commits` are one run's, in commit order."""
    if keep.latest is None or awaits_scores(keep, commits):
        return []
    kept: set[str] = set()
    for kind in {commit.kind for commit in commits}:
        wanted = max(keep.latest, 1)
        # A damaged checkpoint does not count, and stays until enough good ones are newer than it.
        for commit in reversed(commits):
            if commit.kind == kind and wanted:
                kept.add(commit.uuid)
                wanted -= commit.usable
    if keep.every:
        steps = ((commit.uuid, commit.steps_completed) for commit in commits)
        kept.update(uuid for uuid, step in steps if step is not None and step % keep.every == 0)
    if keep.best and keep.metric:
        ranked = rank_by_score([c for c in commits if not c.damaged], keep.metric, keep.smaller_is_better)
        kept.update(leaders(ranked, keep.best))
    return [commit.uuid for commit in commits if commit.uuid not in kept]


def leaders(ranked: Sequence[Commit], count: int) -> list[str]:
    """Return the ids in the top `count` places. A save and an export of the same step share a place."""
    places: dict[object, dict[str, str]] = {}
    for commit in ranked:
        place = commit.uuid if commit.steps_completed is None else (commit.attempt, commit.steps_completed)
        if place in places or len(places) < count:
            places.setdefault(place, {}).setdefault(commit.kind, commit.uuid)
    return [uuid for by_kind in places.values() for uuid in by_kind.values()]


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

    def expendable(self, checkpoints: dict[str, Commit]) -> list[str]:
        """`checkpoints` are one run's, in commit order."""
        if self._other_rules.latest is None:
            return []
        new = itertools.takewhile(
            lambda uuid: uuid not in self._open and uuid not in self._settled, reversed(checkpoints)
        )
        commits = [checkpoints[uuid] for uuid in (*self._open, *reversed([*new])) if uuid in checkpoints]
        unwanted = expendable(self._other_rules, commits)
        for uuid in unwanted:
            step = checkpoints[uuid].steps_completed
            if self._every and step is not None and step % self._every == 0:
                self._settled.add(uuid)
        self._open = {commit.uuid: None for commit in commits if commit.uuid not in self._settled}
        return [uuid for uuid in unwanted if uuid not in self._settled]


class Retention:
    """Applies a live attempt's `Keep`. Deletions are logged at once, and files are removed on a thread."""

    def __init__(self, attempt: AttemptLog, keep: Keep | None, holds: Container[str]) -> None:
        self.scores = Scores(attempt)
        self._attempt = attempt
        self._log = attempt.log
        self._keep = keep
        self._tracker = None if keep is None else RetentionTracker(keep)
        self._holds = holds
        self._warned_of_metric = False
        self._thread = Periodic("Removing old checkpoints", self._tidy, _RETRY_SECONDS, rest=0.1)

    def start(self) -> None:
        with self._log.lock:
            orphaned = self._log.state.orphaned_saves()
        if orphaned:
            logger.warning("Removing what an interrupted save left behind: %s", ", ".join(orphaned))
        self._thread.start()
        self._thread.wake()

    def note_validation(self, row: MetricRow) -> None:
        self.scores.add(row)
        self._thread.wake()

    def apply(self) -> None:
        """Apply the policy. A failure is only logged, because the commit has already succeeded."""
        try:
            self.scores.log_late_ones()
            if self._keep is not None:
                delete.log_deletion(self._log, self._unwanted, holds=self._holds, by=self._attempt)
        except errors.Error as error:
            logger.warning("Retention is put off until the next checkpoint: %s", error)
        self._thread.wake()

    def apply_at_end(self) -> None:
        self.apply()
        with self._log.lock:
            self._warn_if_unscored(self._log.state, least=1)

    def stop(self) -> None:
        self._thread.stop()
        try:
            self._remove_files()
        except errors.Error as error:
            logger.warning("Some files are left for the run's next start to remove: %s", error)

    def _unwanted(self, state: RunState) -> list[str]:
        # Wait for a second checkpoint before warning, because validation may come after the save.
        self._warn_if_unscored(state, least=2)
        return self._tracker.expendable(state.checkpoints) if self._tracker else []

    def _tidy(self) -> None:
        try:
            self.scores.log_late_ones()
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
        if self._keep.best and awaits_scores(self._keep, list(state.checkpoints.values())):
            self._warned_of_metric = True
            logger.warning(
                "No checkpoint is deleted until the validation metric %r has been reported for the "
                "steps_completed of one. Reported so far: %s.",
                self._keep.metric,
                ", ".join(map(repr, self.scores.names())) or "none",
            )
