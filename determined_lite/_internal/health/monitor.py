"""One rank's view of how training is going. Saves take their health from it, and the guard trips in it."""

import collections
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from determined_lite._internal.health.guard import Detector, Guard
from determined_lite._internal.health.losses import LossWatch, is_about_a_loss, number
from determined_lite._internal.record.history import MetricRow
from determined_lite._internal.record.log.entries import Health
from determined_lite._internal.record.log.run_state import Commit
from determined_lite.constants import TRAINING

logger = logging.getLogger(__name__)

_MOST_MARKS = 64

# For each loader or stream in the state, how many batches it has returned or skipped.
Drawn = dict[str, int]


class History(TypedDict):
    """What the guard knows on one rank. A checkpoint stores it, so that a resume goes on from it."""

    rank: int
    metric: str
    detector: dict[str, Any]
    marks: list[tuple[int, Drawn]]  # at the step of each of the last normal reports
    drawn: Drawn
    has_tripped: bool


class Finding(TypedDict, total=False):
    """What is known about a checkpoint that is being saved."""

    health: Health
    history: History
    has_bad_weights: bool


class Trip(NamedTuple):
    cause: str
    step: int | None  # where the trouble began
    is_spike: bool
    history: History | None


class Monitor:
    def __init__(self) -> None:
        self.guard: Guard | None = None
        self.weights_problem: str | None = None  # what a trainer's callback found before its save
        self.last_step: int | None = None  # of any report
        self._rank = 0
        self._on_trip: Callable[[Trip], None] = lambda trip: None
        self._losses = LossWatch()
        self._good_step: int | None = None
        self._detector = Detector(Guard())
        self._marks: collections.deque[tuple[int, Drawn]] = collections.deque(maxlen=_MOST_MARKS)
        self._loaders: Mapping[str, Any] = {}
        self._inherited: Health = {}
        self._was_healthy, self._has_warned = True, False

    def arm(self, guard: Guard, rank: int, on_trip: Callable[[Trip], None]) -> None:
        self.guard, self._rank, self._on_trip = guard, rank, on_trip
        self.restore(None, {})

    def restore(self, history: History | None, loaders: Mapping[str, Any]) -> None:
        """Go on from a checkpoint's history. Only one rank's is stored, and the others gather theirs anew."""
        assert self.guard
        self._detector, self._loaders = Detector(self.guard), loaders
        self._marks.clear()
        if history and history["metric"] == self.guard.metric:
            self._marks.extend(history["marks"])
            if history["rank"] == self._rank:
                self._detector.load(history["detector"])

    def continue_from(self, commit: Commit | None) -> None:
        """Until a loss is reported, the last one is still that before this checkpoint."""
        self._inherited = {}
        if commit and commit.unhealthy and is_about_a_loss(commit.unhealthy):
            self._inherited = {"unhealthy": commit.unhealthy}
        elif commit and commit.suspect:
            self._inherited = {"suspect": True, "good_step": commit.good_step}

    def note_stored(self, row: MetricRow) -> None:
        """On the chief, these rows include those that only another rank reports."""
        self.last_step = row.steps_completed
        if self._losses.note(row):
            self._good_step, self._inherited = row.steps_completed, {}

    def note_own(self, row: MetricRow) -> None:
        if self.guard is None:
            return
        metric = self.guard.metric
        if row.group != TRAINING:
            group, _, metric = metric.partition("/")
            if group != row.group:
                return
        if (value := number(row.metrics.get(metric))) is None:
            return
        if cause := self._detector.add(row.steps_completed, value):
            self._trip(cause)
        elif not self._detector.unusual:
            self._marks.append((row.steps_completed, self._drawn()))
            self._inherited = {}

    def note_end(self) -> None:
        """A run whose last value is not finite has diverged, although no later report can confirm it."""
        if self.guard and self._detector.is_non_finite:
            self._trip(self._detector.describe())

    @property
    def has_seen_metric(self) -> bool:
        return bool(self._detector.count or self._detector.unusual)

    def warn_if_blind(self) -> None:
        if self.guard and self.last_step is not None and not (self.has_seen_metric or self._has_warned):
            self._has_warned = True
            logger.warning(
                "The guard watches %r, but no number of that name was reported.", self.guard.metric
            )

    def finding(self) -> Finding:
        """Describe this moment, at which the training thread takes a checkpoint."""
        health = self._inherited.copy()
        finding: Finding = {"health": health}
        if (problem := self._losses.problem) and not self._losses.may_be_skipped_steps:
            health["unhealthy"] = problem
        elif problem:
            health |= {"suspect": True, "good_step": self._good_step}
        if self.guard and self.has_seen_metric:
            finding["history"] = self._history()
            health["good_step"] = self._marks[-1][0] if self._marks else None
            if self._detector.unusual:
                health["suspect"] = True
            if self._detector.has_lasted():
                health["unhealthy"] = self._detector.describe()
        return with_weights(finding, self.weights_problem)

    def combine(self, findings: Sequence[Finding], step: int | None) -> Finding:
        """On the chief, make one finding of all ranks'. The lowest rank goes first in each respect."""
        health: Health = {}
        for rank, finding in reversed(list(enumerate(findings))):
            health |= finding["health"]
            if "unhealthy" in finding["health"] and rank:
                health["unhealthy"] += f" on rank {rank}"
        combined: Finding = {"health": health}
        if history := next((it["history"] for it in findings if "history" in it), None):
            combined["history"] = history
        elif self.guard and "/" not in self.guard.metric:  # Another group's first report may come later.
            self.warn_if_blind()
        if cause := health.get("unhealthy"):
            if self._was_healthy:
                logger.warning("The checkpoint of step %s is unhealthy: %s.", step, cause)
            if any(it.get("has_bad_weights") for it in findings):
                if history:
                    history["has_tripped"] = True
                self._on_trip(Trip(f"{cause} at step {step}", step, False, history))
        self._was_healthy = not cause
        return combined

    def _trip(self, cause: str) -> None:
        self._on_trip(Trip(cause, self._detector.onset, self._detector.is_spike, self._history()))

    def _history(self) -> History:
        assert self.guard
        return {
            "rank": self._rank,
            "metric": self.guard.metric,
            "detector": self._detector.to_json(),
            "marks": list(self._marks),
            "drawn": self._drawn(),
            "has_tripped": self._detector.has_lasted(),
        }

    def _drawn(self) -> Drawn:
        return {name: loader._skips.drawn(loader.batches_consumed) for name, loader in self._loaders.items()}


def with_weights(finding: Finding, problem: str | None) -> Finding:
    if problem is None:
        return finding
    return {**finding, "health": {**finding["health"], "unhealthy": problem}, "has_bad_weights": True}
