"""The state of an experiment, built by replaying its log.

Every trial reads this state, so it stays small: of a trial that has ended it keeps only the rung
scores, at eight bytes each. The rest is in the log's entries and in the trial's own run.
"""

import array
import base64
import bisect
import struct
from typing import Any, NamedTuple

from determined_lite._internal.record.log.append_log import Entry
from determined_lite._internal.record.log.checks import check
from determined_lite._internal.search.log import shapes
from determined_lite._internal.search.log.entries import Checks
from determined_lite._internal.search.plan import Plan
from determined_lite._internal.search.searchers.asha import WORST
from determined_lite._internal.search.searchers.space import Point

LEADERS = 25  # as many as TPE counts among the good
_RECENT_RESULTS = 250


def merged_checks(earlier: Checks, later: Checks) -> Checks:
    """A check that has passed once stays passed."""
    return {**earlier, **later, **{kind: None for kind, text in earlier.items() if text is None}}


class OpenTrial(NamedTuple):
    number: int
    point: Point
    bracket: int
    worker: dict[str, Any] | None  # id, holder and lease; None while it waits for one
    claims: int = 1  # how often a worker has taken it
    best: float | None = None  # of the searcher's metric
    scores: tuple[float, ...] = ()  # at each rung that it has reached
    stopped_at: int | None = None  # the steps_completed at which the search ended it


class Result(NamedTuple):
    number: int
    point: Point
    outcome: str
    best: float | None


class TrialError(NamedTuple):
    """A trial that crashed, or whose entrypoint failed after its run had completed."""

    trial: OpenTrial
    outcome: str
    text: str


class ExperimentState:
    plan: Plan

    def __init__(self) -> None:
        self.about: dict[str, Any] = {}  # name, config and seed; empty until the experiment has begun
        self.stops = 0  # how often `det-lite stop` has asked its workers to leave
        self.stopped: list[dict[str, Any]] = []  # the holders of the workers that were running then
        self.skipped = 0  # the trials up to this number ran before a restart, and do not count
        self._clear([])

    def _clear(self, rung_counts: list[int]) -> None:
        self.created = self.skipped
        self.counted = [0] * len(rung_counts)  # each bracket's trials, without those that were replaced
        self.ended = dict.fromkeys(shapes.OUTCOMES, 0)
        self.open: dict[int, OpenTrial] = {}
        self.rungs = [[array.array("d") for _ in range(count)] for count in rung_counts]
        self.best: float | None = None
        self.leaders: list[Result] = []  # best first
        self.recent: list[Result] = []  # only if the sampler learns from them
        self.warnings: dict[str, str] = {}  # about the script, for workers to show; one of each kind
        self.checks: Checks = {}
        self.errors: list[TrialError] = []
        self.finish: dict[str, Any] | None = None  # set once retention has been applied

    def has_passed(self, check: str) -> bool:
        """Whether any trial has passed it. A running trial can show that through its scores."""
        return self.checks.get(check, "") is None or (check == "metric" and self.best is not None)

    @property
    def faults(self) -> dict[str, str]:
        """The checks that a trial has failed and none has passed. More trials would be wasted."""
        return {kind: text for kind, text in self.checks.items() if text and not self.has_passed(kind)}

    @property
    def is_exhausted(self) -> bool:
        """Whether no more trials will be created, unless one is yet to be replaced."""
        return sum(self.counted) >= self.plan.trials or bool(self.faults)

    @property
    def done(self) -> int:
        """How many of the plan's trials have ended."""
        return sum(self.counted) - len(self.open)

    @property
    def is_over(self) -> bool:
        return self.is_exhausted and not self.open

    @property
    def has_no_result(self) -> bool:
        return self.is_over and (bool(self.faults) or not self.ended["completed"] + self.ended["stopped"])

    @property
    def has_only_nan(self) -> bool:
        """Whether trials ran to their end and reported the metric, but none has a value to rank by."""
        has_reported = self.checks.get("metric", "") is None
        return self.is_over and not self.has_no_result and has_reported and not self.leaders

    @property
    def has_failed(self) -> bool:
        return self.has_no_result or self.has_only_nan or (self.is_over and bool(self.errors))

    @property
    def workers(self) -> list[dict[str, Any]]:
        """Those that hold a trial, each once."""
        by_id = {trial.worker["id"]: trial.worker for trial in self.open.values() if trial.worker}
        return list(by_id.values())

    def bracket_with_room(self) -> int | None:
        """Where the next trial goes: the bracket that is least far along, so that all advance together."""
        running = [trial.bracket for trial in self.open.values()]
        with_room = [
            (self.counted[index] / bracket.trials, index)
            for index, bracket in enumerate(self.plan.brackets)
            if self.counted[index] < bracket.trials and running.count(index) < bracket.concurrency
        ]
        return min(with_room)[1] if with_room and not self.is_exhausted else None

    def times_of(self, trial: OpenTrial) -> list[int]:
        return self.plan.brackets[trial.bracket].rungs

    def was_stopped_early(self, trial: OpenTrial) -> bool:
        """Whether the search stopped it short of the top rung."""
        return trial.stopped_at is not None and len(trial.scores) < len(self.times_of(trial))

    def check(self, entry: Entry) -> None:
        """Raise `ValueError` unless the entry can be the next."""
        shapes.check_entry(entry)
        kind, number = entry["type"], entry.get("trial")
        if kind != "plan" and not self.about:
            raise ValueError("no plan comes before it")
        if kind == "create" and number != self.created + 1:
            raise ValueError(f"trial {number} is out of order")
        if kind != "create" and number is not None and number not in self.open:
            raise ValueError(f"trial {number} is not open")

    def _check_plan(self) -> None:
        planned = [len(bracket.rungs) for bracket in self.plan.brackets]
        if [len(rungs) for rungs in self.rungs] != planned or len(self.counted) != len(planned):
            raise ValueError("its brackets are not the experiment's")

    def _check_rungs(self, trial: OpenTrial) -> None:
        """The top rung stops every trial."""
        if len(trial.scores) > max(len(self.times_of(trial)) - (trial.stopped_at is None), 0):
            raise ValueError(f"trial {trial.number} is beyond its top rung")

    def apply(self, entry: Entry) -> None:
        match entry["type"]:
            case "plan":
                self.plan = Plan.stored(entry["plan"])
                if not self.about:
                    self._clear([len(bracket.rungs) for bracket in self.plan.brackets])
                self.about, self.finish = entry["about"], None
                self._check_plan()
            case "retry":
                self._clear([len(rungs) for rungs in self.rungs])
            case "restart":
                self.skipped = self.created
                self._clear([len(rungs) for rungs in self.rungs])
            case "reopen":
                self._reopen()
            case "create":
                self.created += 1
                self.counted[entry["bracket"]] += 1
                self.open[self.created] = OpenTrial(
                    self.created, entry["point"], entry["bracket"], entry["worker"]
                )
            case "claim":
                self._change(entry, worker=entry["worker"], claims=self.open[entry["trial"]].claims + 1)
            case "release":
                self._change(entry, worker=None)
            case "best":
                self._note_best(entry)
            case "rung":
                self._note_best(entry)
                trial, score = self.open[entry["trial"]], self.plan.score(entry["value"])
                bisect.insort_left(self.rungs[trial.bracket][len(trial.scores)], score)
                self._change(entry, scores=(*trial.scores, score), stopped_at=entry["stopped_at"])
                self._check_rungs(self.open[trial.number])
                self.checks = {**self.checks, "time_metric": None}
            case "warning":
                self.warnings[entry["kind"]] = entry["text"]
            case "end":
                trial = self.open.pop(entry["trial"])
                self._end(trial, entry["outcome"])
                self.checks = merged_checks(self.checks, entry.get("checks", {}))
                if entry.get("error"):
                    self.errors = [*self.errors, TrialError(trial, entry["outcome"], entry["error"])]
            case "finish":
                self.finish = {**entry["finish"]}
            case "stop":
                self.stops += 1
                self.stopped = [*self.stopped, *(it for it in entry["holders"] if it not in self.stopped)]
            case "remove":
                self.about, self.stopped, self.skipped = {}, [], 0
                self._clear([len(rungs) for rungs in self.rungs])
            case other:
                raise ValueError(f"its type is {other!r}")

    def _change(self, entry: Entry, **changes: Any) -> None:
        self.open[entry["trial"]] = self.open[entry["trial"]]._replace(**changes)

    def _note_best(self, entry: Entry) -> None:
        score = self.plan.score
        if score(entry["best"]) < score(self.open[entry["trial"]].best):
            self._change(entry, best=entry["best"])
        if score(entry["best"]) < score(self.best):
            self.best = entry["best"]

    def _end(self, trial: OpenTrial, outcome: str) -> None:
        self.ended[outcome] += 1
        rungs = self.rungs[trial.bracket]
        if outcome == "invalid":
            for scores, score in zip(rungs, trial.scores, strict=False):
                del scores[bisect.bisect_left(scores, score)]
            if self.ended[outcome] <= self.plan.replacements:
                self.counted[trial.bracket] -= 1
        elif outcome == "failed" and rungs and trial.stopped_at is None:
            rungs[len(trial.scores)].append(WORST)

        best = None if outcome in ("invalid", "failed") else trial.best
        result = Result(trial.number, trial.point, outcome, best)
        if best is not None:
            bisect.insort(self.leaders, result, key=lambda it: (self.plan.score(it.best), it.number))
            del self.leaders[LEADERS:]
        if self.plan.observes:
            self.recent = [*self.recent, result][-_RECENT_RESULTS:]

    def _reopen(self) -> None:
        for trial, outcome, _ in self.errors:
            self.ended[outcome] -= 1
            if outcome == "failed" and self.rungs[trial.bracket] and trial.stopped_at is None:
                self.rungs[trial.bracket][len(trial.scores)].remove(WORST)
            self.open[trial.number] = trial._replace(worker=None)
        self.leaders = [result for result in self.leaders if result.number not in self.open]
        self.recent = [result for result in self.recent if result.number not in self.open]
        self.errors = []

    def to_snapshot(self) -> dict[str, Any]:
        return {
            **vars(self),
            "plan": self.plan._asdict(),
            "open": list(self.open.values()),
            "rungs": [[_pack(scores) for scores in rungs] for rungs in self.rungs],
        }

    def load_snapshot(self, snapshot: dict[str, Any]) -> None:
        check(snapshot, shapes.SNAPSHOT)
        for name in (
            "about",
            "created",
            "counted",
            "ended",
            "best",
            "warnings",
            "finish",
            "stops",
            "stopped",
        ):
            setattr(self, name, snapshot[name])
        self.plan = Plan.stored(snapshot["plan"])
        self.open = {trial.number: trial for trial in map(_stored_trial, snapshot["open"])}
        self.skipped, self.checks = snapshot.get("skipped", 0), snapshot.get("checks", {})
        self.errors = [TrialError(_stored_trial(trial), *rest) for trial, *rest in snapshot.get("errors", ())]
        self.rungs = [[_unpack(text) for text in rungs] for rungs in snapshot["rungs"]]
        self.leaders = [Result(*fields) for fields in snapshot["leaders"]]
        self.recent = [Result(*fields) for fields in snapshot["recent"]]
        self._check_plan()
        for trial in self.open.values():
            self._check_rungs(trial)
        trials = self.created - self.skipped
        if trials != len(self.open) + sum(self.ended.values()) or sum(self.counted) > trials:
            raise ValueError("its trials do not add up")


def _stored_trial(fields: list[Any]) -> OpenTrial:
    trial = OpenTrial(*fields)
    return trial._replace(scores=tuple(trial.scores))


def _pack(scores: "array.array[float]") -> str:
    return base64.b64encode(struct.pack(f"<{len(scores)}d", *scores)).decode()


def _unpack(text: str) -> "array.array[float]":
    data = base64.b64decode(text)
    return array.array("d", struct.unpack_from(f"<{len(data) // 8}d", data))
