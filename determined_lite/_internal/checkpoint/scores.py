"""A checkpoint's score: the validation metrics of its step, whenever they arrive and from whichever attempt.

The functions read scores from a run's log. `Scores` puts a live attempt's reports there.
"""

import collections
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from determined_lite import errors
from determined_lite._internal.record import history
from determined_lite._internal.record.history import MetricRow
from determined_lite._internal.record.log.run_state import Commit, Point, RunState
from determined_lite._internal.record.run_log import AttemptLog, RunLog
from determined_lite._internal.util import values
from determined_lite.constants import VALIDATION

Numbers = dict[str, float]

# How many validations are remembered for a save that comes later, and saves for a later validation.
_PAIRING_WINDOW = 256
# A metric's lag is the largest among this many of its latest scores.
_LAG_WINDOW = 8
# How many checkpoints wait for a score while the interval between validations is unknown.
_MOST_GUESSED = 4


def rank_by_score(commits: Sequence[Commit], metric: str, smaller_is_better: bool) -> list[Commit]:
    """Sort those that are neither damaged nor set aside, best first.

    The earlier one wins a tie. Missing and NaN scores come last: healthy ones first, then newest first.
    """
    sign = 1 if smaller_is_better else -1
    sound = [commit for commit in commits if not (commit.damaged or commit.set_aside)]
    scores = {commit.uuid: sign * commit.validation.get(metric, math.nan) for commit in sound}
    scored = [commit for commit in sound if not math.isnan(scores[commit.uuid])]
    unscored = [commit for commit in reversed(sound) if math.isnan(scores[commit.uuid])]
    unscored.sort(key=lambda commit: bool(commit.unhealthy))
    return sorted(scored, key=lambda commit: scores[commit.uuid]) + unscored


def best(commits: Sequence[Commit], count: int, metric: str, smaller_is_better: bool) -> list[str]:
    """Return the ids in the top `count` places.

    Checkpoints of one step share a place, because each may hold a part of the model.
    """
    places: dict[object, list[str]] = {}
    for commit in rank_by_score(commits, metric, smaller_is_better):
        place = commit.uuid if commit.steps_completed is None else (commit.attempt, commit.steps_completed)
        if place in places or len(places) < count:
            places.setdefault(place, []).append(commit.uuid)
    return [uuid for uuids in places.values() for uuid in uuids]


def lag(state: RunState, metric: str | None) -> int:
    """Return how many steps the metric's scores have lately been behind the run's newest checkpoint."""
    return int(state.about.get("score_lag", {}).get(metric, 0))


def awaited(commits: Sequence[Commit], metric: str, lag: int) -> list[str]:
    """Return the ids whose score may be on its way. `commits` are one run's, in commit order.

    Late scores can overtake each other, so this reaches back `lag` steps from the newest scored checkpoint.
    """
    if not lag:
        return []
    found: list[str] = []
    earliest = None
    for commit in reversed(commits):
        if commit.step is None:
            continue
        if metric in commit.validation:
            earliest = commit.step - lag if earliest is None else earliest
        elif earliest is None or commit.step >= earliest:
            found.append(commit.uuid)
    return found


def checkpoints_at(state: RunState, step: int) -> list[Commit]:
    """Return the checkpoints that a score for `step` belongs to.

    An attempt that was rolled back can have a checkpoint of this step too, with other weights.
    """
    line = history.lineage(state.attempts)

    def survives(commit: Commit, end: Point | None) -> bool:
        return end is None or (end.step is not None and step <= end.step) or commit.position < end.position

    commits = (commit for commit in state.checkpoints.values() if commit.step == step)
    return [commit for commit in commits if commit.attempt in line and survives(commit, line[commit.attempt])]


def _numbers(row: MetricRow) -> Numbers:
    return {name: value for name, value in row.metrics.items() if values.is_number(value)}


def stored(log: RunLog, point: Point) -> Numbers:
    """Return a checkpoint's score, from the stored metrics."""
    try:
        rows = history.rows_near(log.store, log.name, point)
    except errors.RecordCorrupt:
        return {}
    validations = (row for row in rows if row.group == VALIDATION and row.steps_completed == point.step)
    return {name: value for row in validations for name, value in _numbers(row).items()}


class Scores:
    """Pairs a live attempt's validations with checkpoints, in whichever order the two arrive."""

    def __init__(self, attempt: AttemptLog, trained_step: Callable[[], int | None]) -> None:
        """`trained_step` gives the step of this attempt's last training report."""
        self.waiting_steps: frozenset[int] = frozenset()  # of the saves that are not uploaded yet
        self._attempt = attempt
        self._trained_step = trained_step
        self._validations: dict[int, Numbers] = {}
        self._saved: collections.deque[int | None] = collections.deque(maxlen=_PAIRING_WINDOW)
        self._unlogged: collections.deque[tuple[int, Numbers, int]] = collections.deque()
        self._deferred: dict[int, Numbers] = {}
        self._recovered: dict[int, Numbers] = {}
        self._has_logged_recovered = True
        self._lags: dict[str, collections.deque[int]] = {}

    @property
    def has_saved(self) -> bool:
        return bool(self._saved)

    def add(self, row: MetricRow) -> None:
        """Remember a validation without waiting for storage."""
        step, numbers = row.steps_completed, _numbers(row)
        self._validations[step] = {**self._validations.get(step, {}), **numbers}
        waiting = self.waiting_steps
        if len(self._validations) > _PAIRING_WINDOW + len(waiting):
            del self._validations[next(step for step in self._validations if step not in waiting)]
        newest = self._saved[-1] if self._saved else self._base_step()
        self._unlogged.append((step, numbers, max((newest or 0) - step, 0)))

    def recover(self, rows: Iterable[MetricRow]) -> None:
        """Take an earlier attempt's last validations, since it may have been killed before it logged them."""
        recovered: dict[int, Numbers] = {}
        for row in rows:
            recovered.setdefault(row.steps_completed, {}).update(_numbers(row))
        self._recovered, self._has_logged_recovered = recovered, False

    def for_commit(self, step: int | None) -> Numbers:
        """Note that a checkpoint of this step is being committed, and return its score so far."""
        self._saved.append(step)
        return self.so_far(step)

    def so_far(self, step: int | None) -> Numbers:
        return {} if step is None else {**self._recovered.get(step, {}), **self._validations.get(step, {})}

    def names(self) -> list[str]:
        return sorted({name for numbers in list(self._validations.values()) for name in numbers})

    def overdue(self, commits: Sequence[Commit], metric: str, *, may_guess: bool) -> list[str]:
        """Return the checkpoints for which the interval between validations promises a score."""
        validations = [*self._recovered.items(), *list(self._validations.items())]
        steps = sorted({step for step, numbers in validations if metric in numbers})
        newer = {it.uuid: it.step - steps[-1] for it in commits if steps and it.step and it.step > steps[-1]}
        if len(steps) < 2:
            return list(newer)[:_MOST_GUESSED] if may_guess else []
        return [uuid for uuid, ahead in newer.items() if ahead % (steps[-1] - steps[-2]) == 0]

    def log_late_ones(self, *, is_settled: bool) -> None:
        """Log the scores of checkpoints that were committed before their validation.

        Until its first save or its end, a script may turn out to be starting over, with other weights at
        the same steps. So its scores for earlier checkpoints are held back until `is_settled`.
        """
        with self._attempt.log.lock:
            if not self._has_logged_recovered:
                self._log_recovered()
            while self._unlogged:
                step, numbers, behind = self._unlogged[0]
                commits = checkpoints_at(self._attempt.log.state, step)
                if commits or step in self._saved:
                    self._log_lag(numbers, behind)
                if not self.has_saved and step < (self._base_step() or 0):
                    self._deferred.setdefault(step, {}).update(numbers)
                else:
                    self._log_deferred(step)
                    for commit in commits:
                        self._attempt.score(commit.uuid, numbers)
                self._unlogged.popleft()
            if is_settled:
                for step in list(self._deferred):
                    self._log_deferred(step)
                self._log_newest()

    def _log_newest(self) -> None:
        """A validation can arrive while its checkpoint's commit is being written."""
        newest = next(reversed(self._attempt.log.state.checkpoints.values()), None)
        if newest and newest.attempt == self._attempt.number and newest.step in self._validations:
            self._attempt.score(newest.uuid, self._validations[newest.step])

    def _base_step(self) -> int | None:
        return base.step if (base := self._attempt.entry.base) else None

    def _log_recovered(self) -> None:
        recovered = self._recovered
        for commit in list(self._attempt.log.state.checkpoints.values()):
            numbers = {} if commit.step is None else recovered.get(commit.step, {})
            missing = {name: value for name, value in numbers.items() if name not in commit.validation}
            if missing and commit in checkpoints_at(self._attempt.log.state, commit.step or 0):
                self._attempt.score(commit.uuid, missing)
        self._has_logged_recovered = recovered is self._recovered

    def _log_deferred(self, step: int) -> None:
        trained = self._trained_step()
        has_started_over = trained is not None and trained < (self._base_step() or 0)
        if step in self._deferred and not has_started_over:
            for commit in checkpoints_at(self._attempt.log.state, step):
                self._attempt.score(commit.uuid, self._deferred[step])
        self._deferred.pop(step, None)

    def _log_lag(self, names: Iterable[str], behind: int) -> None:
        logged: Mapping[str, int] = self._attempt.log.state.about.get("score_lag", {})
        lags = dict(logged)
        for name in names:
            recent = self._lags.setdefault(name, collections.deque([logged.get(name, 0)], _LAG_WINDOW))
            recent.append(behind)
            lags[name] = max(recent)
        lags = {name: steps for name, steps in lags.items() if steps}
        if lags != logged:
            self._attempt.update_about(lambda _: {"score_lag": lags})
