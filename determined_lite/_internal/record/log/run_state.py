"""The state of a run, built by replaying the entries of its log."""

import itertools
from collections.abc import Container, Sequence
from typing import Any, NamedTuple, cast

from determined_lite._internal.record.log import checks, shapes
from determined_lite._internal.record.log.append_log import Entry, IncompleteSnapshot
from determined_lite._internal.record.log.entries import Divergence, Health, Hold, Kind, RunEntry
from determined_lite._internal.storage.store import check_name

MODEL_PIN = "model "  # NAME:VERSION follows


class Point(NamedTuple):
    """The place in the metric history at which a checkpoint was taken."""

    uuid: str
    attempt: int
    position: int  # the rows that this attempt had reported before it
    step: int | None  # the checkpoint's steps_completed, else the last step reported before it


class Commit(NamedTuple):
    uuid: str
    attempt: int
    position: int
    step: int | None
    steps_completed: int | None
    kind: Kind
    size: int
    time: float
    validation: dict[str, float]  # the numbers reported for its step
    pins: tuple[str, ...] = ()  # the reasons for which retention must keep it
    damaged: bool = False  # a resume found it damaged
    partial: bool = False  # some of its files were deleted on purpose
    set_aside: bool = False  # a rewind left it out of the run's history; it is kept, and never resumed
    unhealthy: str | None = None  # why, if its weights or the losses before it had diverged
    suspect: bool = False  # it was saved during a spike or a scaler's skipped steps, which may yet last
    good_step: int | None = None  # of the last normal report before it, if retention must know that

    @property
    def point(self) -> Point:
        return Point(self.uuid, self.attempt, self.position, self.step)

    @property
    def usable(self) -> bool:
        return not (self.damaged or self.partial)

    @property
    def model_versions(self) -> list[str]:
        """The versions that pin it, as NAME:VERSION."""
        return [pin.removeprefix(MODEL_PIN) for pin in self.pins if pin.startswith(MODEL_PIN)]


class AttemptEntry(NamedTuple):
    number: int
    started: float
    holder: dict[str, Any]
    lease: float
    base: Point | None  # where it continued from
    ended: float | None = None
    end: dict[str, Any] | None = None  # outcome, reason, error, and what the heartbeat last held
    stop_requested: bool = False
    rewound_to: Point | None = None  # where the history ends, if the run was rewound after this attempt

    @property
    def outcome(self) -> str | None:
        return None if self.end is None else str(self.end["outcome"])

    @property
    def may_go_on(self) -> bool:
        """Whether it is live, or a supervisor or scheduler may follow it with another."""
        return self.outcome not in ("completed", "cancelled")


class Rewind(NamedTuple):
    time: float
    after_attempt: int
    uuid: str | None  # None for the run's beginning
    step: int | None
    reason: str | None
    divergence: Divergence | None = None


class Evaluation(NamedTuple):
    """Scores that were given to a checkpoint from outside its run. They outlast the checkpoint."""

    uuid: str
    attempt: int
    position: int
    step: int | None
    time: float
    evaluator: str
    metrics: dict[str, float]


def ancestry(attempts: Sequence[AttemptEntry], point: Point | None) -> dict[int, Point]:
    """Map each attempt that led up to `point` to the last point of it that did."""
    line: dict[int, Point] = {}
    while point is not None and point.attempt not in line:
        line[point.attempt] = point
        point = attempts[point.attempt - 1].base
    return line


def _stored_point(fields: Any, last_attempt: int) -> Point | None:
    """A point may lie in the attempt that names it, as the base of a fork's first attempt does."""
    point = None if fields is None else checks.row(Point, fields, shapes.POINT)
    if point and not 1 <= point.attempt <= last_attempt:
        raise ValueError(f"the run has no attempt {point.attempt}")
    return point


class RunState:
    def __init__(self) -> None:
        self.about: dict[str, Any] = {}  # identity, hparams, seed and the like; later attempts update it
        self.metadata: dict[str, Any] = {}
        self.attempts: list[AttemptEntry] = []
        self.checkpoints: dict[str, Commit] = {}  # in commit order, deleted ones left out
        self.intents: dict[str, int] = {}  # unfinished saves, each with its attempt
        self.abandoned: list[str] = []  # given-up saves, to which a suspended writer may still add files
        self.deleting: list[str] = []  # logged as deleted, with files perhaps still there
        self.removals = 0  # how often a run of this name was removed; attempts then count from 1 again
        self.removing: dict[str, Any] | None = None  # holds the run's trial number during a removal
        self.clearing: Hold | None = None  # the holder and lease of whoever deletes its folders
        self.rewinds: list[Rewind] = []
        self.evaluations: list[Evaluation] = []

    @property
    def completed(self) -> bool:
        return bool(self.attempts) and self.attempts[-1].outcome == "completed" and not self.is_rewound

    @property
    def is_rewound(self) -> bool:
        """Whether the run has been rewound since its last attempt began."""
        return bool(self.attempts and self.attempts[-1].rewound_to)

    @property
    def current_checkpoints(self) -> list[Commit]:
        """Those that no rewind has set aside, in commit order."""
        return [commit for commit in self.checkpoints.values() if not commit.set_aside]

    def newest_saves(self, count: int, without: Container[str] = ()) -> list[Commit]:
        """The newest checkpoints that `resume()` could load, newest first."""
        saves = (it for it in reversed(self.checkpoints.values()) if it.kind == "state" and it.usable)
        return [*itertools.islice((it for it in saves if not it.set_aside and it.uuid not in without), count)]

    @property
    def can_resume(self) -> bool:
        # A run that the guard has sent back to its beginning has no checkpoint, but has batches to skip.
        return bool(self.about.get("skips")) or any(not it.partial for it in self.current_checkpoints)

    def orphaned_saves(self) -> list[str]:
        """Unfinished saves that can never be committed, because their attempt is over."""
        count = len(self.attempts)
        return [uuid for uuid, number in self.intents.items() if number < count or self.attempts[-1].end]

    def set_aside_by_rewind(self, uuid: str) -> list[Commit]:
        """The checkpoints that do not lead up to this one. A rewind to it sets exactly these aside."""
        line = ancestry(self.attempts, self.checkpoints[uuid].point)
        order = {other: number for number, other in enumerate(self.checkpoints)}

        def leads_up(commit: Commit, end: Point) -> bool:
            if last := self.checkpoints.get(end.uuid):
                # The script's own files belong with the save() of their step, whichever came first.
                is_companion = commit.step == last.step and commit.kind != last.kind
                return is_companion or order[commit.uuid] <= order[last.uuid]
            return commit.position < end.position or (commit.step or 0) <= (end.step or 0)

        commits = self.checkpoints.values()
        return [it for it in commits if it.attempt not in line or not leads_up(it, line[it.attempt])]

    def check(self, entry: Entry) -> None:
        """Raise `ValueError` unless the entry can be the next. `apply` takes any entry that passes."""
        shapes.check_entry(entry)
        for uuid in entry.get("uuids", [entry["uuid"]] if entry.get("uuid") is not None else []):
            check_name(uuid, "checkpoint id")
        if "attempt" in entry:
            self._check_attempt(entry["attempt"])
        if entry["type"] == "attempt":
            shapes.check_begun_run({**self.about, **entry["about"]})
        if entry["type"] == "rewind" and entry["uuid"] is None:
            self._check_attempt(len(self.attempts))
        elif entry["type"] == "rewind":
            if entry["uuid"] not in self.checkpoints:
                raise ValueError(f"the run has no checkpoint {entry['uuid']}")
            self._check_attempt(self.checkpoints[entry["uuid"]].attempt)
        if (
            entry["type"] in ("attempt", "base")
            and (base := entry["base"]) is not None
            and base not in self.checkpoints
        ):
            raise ValueError(f"the run has no checkpoint {base}")

    def apply(self, stored: Entry) -> None:
        entry = cast(RunEntry, stored)
        match entry["type"]:
            case "attempt":
                number, base = len(self.attempts) + 1, self._point(entry["base"])
                self.attempts.append(
                    AttemptEntry(number, stored["time"], entry["holder"], entry["lease"], base)
                )
                self.about.update(entry["about"])
            case "about":
                self.about.update(entry["about"])
            case "base":
                self._change_attempt(entry["attempt"], base=self._point(entry["base"]))
                self._change_commit(entry["base"], damaged=False)
            case "stop":
                self._change_attempt(entry["attempt"], stop_requested=True)
            case "end":
                self._change_attempt(entry["attempt"], ended=stored["time"], end={**entry["end"]})
            case "metadata":
                self.metadata = entry["metadata"]
            case "intent":
                self.intents[entry["uuid"]] = entry["attempt"]
            case "commit":
                fields = {name: stored[name] for name in Commit._fields if name not in Commit._field_defaults}
                fields |= {name: stored[name] for name in Health.__optional_keys__ if name in stored}
                # A save can be on its way, or wait on a local disk, when the run is rewound.
                is_late = bool(self.rewinds) and self.rewinds[-1].after_attempt >= entry["attempt"]
                self.checkpoints[entry["uuid"]] = Commit(**fields, set_aside=is_late)
                self.intents.pop(entry["uuid"], None)
            case "abandon":
                self.abandoned += [uuid for uuid in entry["uuids"] if self.intents.pop(uuid, None)]
            case "score":
                self._change_commit(entry["uuid"], validation=entry["validation"])
                if {"evaluator", "metrics"} <= stored.keys() and entry["uuid"] in self.checkpoints:
                    report = stored["time"], stored["evaluator"], stored["metrics"]
                    self.evaluations.append(Evaluation(*self.checkpoints[entry["uuid"]].point, *report))
            case "damaged":
                self._change_commit(entry["uuid"], damaged=True)
            case "trim":
                self._change_commit(entry["uuid"], partial=True, size=entry["size"])
            case "pins":
                self._change_commit(entry["uuid"], pins=tuple(entry["pins"]))
            case "delete":
                self.deleting += [uuid for uuid in entry["uuids"] if self.checkpoints.pop(uuid, None)]
            case "purged":
                self.deleting = [uuid for uuid in self.deleting if uuid not in entry["uuids"]]
            case "rewind":
                self._rewind(entry["uuid"], stored["time"], entry["reason"], entry.get("divergence"))
            case "remove":
                self.rewinds, self.evaluations = [], []
                self.abandoned += self.intents
                self.attempts, self.intents, self.about, self.metadata = [], {}, {}, {}
                self.removals += 1
                self.removing = {**entry["about"]}
            case "clearing":
                self.clearing = entry["by"]
            case "removed":
                self.removing = self.clearing = None

    def _rewind(
        self, uuid: str | None, time: float, reason: str | None, divergence: Divergence | None
    ) -> None:
        if uuid is None:
            for each in self.checkpoints:
                self._change_commit(each, set_aside=True)
        else:
            self._rewind_to(self.checkpoints[uuid])
        step = self.checkpoints[uuid].step if uuid else 0
        self.rewinds.append(Rewind(time, len(self.attempts), uuid, step, reason, divergence))
        for name, batches in divergence["skips"].items() if divergence else ():
            skips = self.about.get("skips", {})
            self.about["skips"] = {**skips, name: [*skips.get(name, ()), batches]}

    def _rewind_to(self, target: Commit) -> None:
        aside = {commit.uuid for commit in self.set_aside_by_rewind(target.uuid)}
        for uuid in self.checkpoints:
            self._change_commit(uuid, set_aside=uuid in aside)
        last = self.attempts[-1]
        # Back at the checkpoint with which it completed, a run is complete again.
        is_at_end = last.outcome == "completed" and next(reversed(self.checkpoints)) not in aside
        is_at_end &= target.attempt == last.number or last.base == target.point
        self._change_attempt(last.number, rewound_to=None if is_at_end else target.point)

    def _check_attempt(self, number: int) -> None:
        if not 1 <= number <= len(self.attempts):
            raise ValueError(f"the run has no attempt {number}")

    def _point(self, uuid: str | None) -> Point | None:
        return None if uuid is None else self.checkpoints[uuid].point

    def _change_attempt(self, number: int, **changes: Any) -> None:
        self.attempts[number - 1] = self.attempts[number - 1]._replace(**changes)

    def _change_commit(self, uuid: str | None, **changes: Any) -> None:
        if uuid in self.checkpoints:
            self.checkpoints[uuid] = self.checkpoints[uuid]._replace(**changes)

    def to_snapshot(self) -> dict[str, Any]:
        return {**vars(self), "checkpoints": list(self.checkpoints.values())}

    def load_snapshot(self, snapshot: dict[str, Any]) -> None:
        checks.check(snapshot, shapes.SNAPSHOT)
        self.about, self.metadata = snapshot["about"], snapshot["metadata"]
        self.intents, self.abandoned = snapshot["intents"], snapshot["abandoned"]
        self.deleting = snapshot["deleting"]
        self.removals, self.removing = snapshot["removals"], snapshot["removing"]
        self.clearing = snapshot["clearing"]
        self.rewinds = [
            checks.row(Rewind, it, shapes.REWIND_IN_SNAPSHOT) for it in snapshot.get("rewinds", ())
        ]
        if "evaluators" in self.about and "evaluations" not in snapshot:
            raise IncompleteSnapshot("The snapshot lacks the evaluators' scores.")
        self.evaluations = [
            checks.row(Evaluation, it, shapes.EVALUATION_IN_SNAPSHOT)
            for it in snapshot.get("evaluations", ())
        ]
        self.attempts = []
        for fields in snapshot["attempts"]:
            attempt = checks.row(AttemptEntry, fields, shapes.ATTEMPT_IN_SNAPSHOT)
            base, end = (_stored_point(it, attempt.number) for it in (attempt.base, attempt.rewound_to))
            self.attempts.append(attempt._replace(base=base, rewound_to=end))
            if attempt.number != len(self.attempts):
                raise ValueError("its attempts are out of order")
        commits = [checks.row(Commit, row, shapes.COMMIT_IN_SNAPSHOT) for row in snapshot["checkpoints"]]
        self.checkpoints = {item.uuid: item._replace(pins=tuple(item.pins)) for item in commits}
        for uuid in (*self.checkpoints, *self.intents, *self.abandoned, *self.deleting):
            check_name(uuid, "checkpoint id")
        for number in self.intents.values():
            self._check_attempt(number)
        if self.attempts:
            shapes.check_begun_run(self.about)
