"""The list of a run's checkpoints. A checkpoint exists from the moment that it is registered here.

`RunRegistry` keeps the list in the run's log. On a Determined cluster, `backends/master/` keeps it with the
master.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from uuid import uuid4

from determined_lite import errors
from determined_lite._internal.checkpoint import delete, scores
from determined_lite._internal.checkpoint.catalog import Catalog
from determined_lite._internal.checkpoint.holds import Holds
from determined_lite._internal.checkpoint.read import CheckpointReader
from determined_lite._internal.checkpoint.resume_point import ResumePoints, RunResumePoints
from determined_lite._internal.checkpoint.retention import Keep, Retention
from determined_lite._internal.health.monitor import Finding, Monitor
from determined_lite._internal.record import unstored
from determined_lite._internal.record.history import MetricRow
from determined_lite._internal.record.local_backlog import LocalBacklog
from determined_lite._internal.record.log.entries import Kind
from determined_lite._internal.record.log.run_state import Commit, Point
from determined_lite._internal.record.manifest import Manifest
from determined_lite._internal.record.runs.attempt import Attempt
from determined_lite._internal.util import secrets, values

logger = logging.getLogger(__name__)

CommitListener = Callable[[str, dict[str, Any]], None]


class PendingCheckpoint(NamedTuple):
    """A checkpoint that has been asked for and is not committed yet."""

    uuid: str
    kind: Kind
    metadata: dict[str, Any]
    position: int  # how many metric rows this attempt had reported by then
    finding: Finding = Finding()
    made_by: int | None = None  # the earlier attempt that left it on the local disks
    run_metadata: dict[str, Any] | None = None  # what the script had set, if that was not stored yet


def checked_metadata(metadata: object) -> dict[str, Any]:
    checked = dict(secrets.mask_report(values.plain_dict({} if metadata is None else metadata, "metadata")))
    if checked.get("steps_completed") is not None:
        checked["steps_completed"] = values.step_count(checked["steps_completed"])
    return checked


class CheckpointRegistry:
    """This base class keeps no list. It serves ranks other than the chief, and checkpoints of no run."""

    def __init__(self, resume_points: ResumePoints, run: str | None = None) -> None:
        self.resume_points = resume_points
        self.reader = resume_points.reader
        self.store = self.reader.catalog.store
        self.run = run
        self.backlog = LocalBacklog(self.store)
        self.commit_listeners: list[CommitListener] = []
        self.warned_of_metadata_file = False
        self.monitor = Monitor()

    def new(self, kind: Kind, metadata: object) -> PendingCheckpoint:
        """Check and copy the metadata, and choose an id. This does not touch storage."""
        return PendingCheckpoint(
            str(uuid4()), kind, checked_metadata(metadata), self._position(), self.monitor.finding()
        )

    def with_findings(self, pending: PendingCheckpoint, findings: list[Finding] | None) -> PendingCheckpoint:
        """`findings` are those of all ranks on the chief, and None elsewhere."""
        step = pending.metadata.get("steps_completed")
        return pending._replace(finding=self.monitor.combine(findings, step)) if findings else pending

    def prepare_local(self, pending: PendingCheckpoint, waiting: Sequence[str]) -> list[str | None]:
        """Put a save's metrics on the local disk, and return the checkpoints that it may directly follow."""
        return []

    def unwanted(self, waiting: Sequence[PendingCheckpoint]) -> list[str]:
        """Note which saves wait for the bucket, and return those that retention would not keep."""
        return []

    def two_newest_saves(self) -> list[str]:
        """Name them, newest first, if the next save may link to the older. Only a log keeps that safe."""
        return []

    def note_intent(self, pending: PendingCheckpoint) -> None:
        """Record that files are about to be written, so that they can be found and removed after a crash."""

    def register(self, pending: PendingCheckpoint, manifest: Manifest) -> None:
        """Add a checkpoint whose files and manifest are durable."""

    def abandon(self, pending: PendingCheckpoint) -> None:
        """Remove the files of a checkpoint that will never be registered. It does not raise."""
        with contextlib.suppress(errors.StorageError):
            delete.remove_unfinished(self.store, pending.uuid, self.run)

    def check_live(self) -> None:
        """Raise `Superseded` if another attempt has taken the run over."""

    def delete(self, uuid: str) -> None:
        self.check_live()
        try:
            delete.delete_by_id(self.reader.catalog, uuid)
        except delete.Registered as error:  # Registering a checkpoint must not crash the job that made it.
            logger.warning("%s", error)

    def _position(self) -> int:
        return 0


class RunMetrics:
    """The operations on an attempt's metrics that commits and resumes need. This base class does nothing."""

    last_step: int | None = None

    @property
    def position(self) -> int:
        """How many rows have been reported."""
        return 0

    @property
    def unstored_metadata(self) -> dict[str, Any] | None:
        """The run's metadata, while it waits for a bucket."""
        return None

    def flush_locally(self, step: int) -> None:
        """Put the rows up to a checkpoint on the local disk."""

    def fill_in_events(self) -> None:
        """Give TensorBoard the rows of earlier attempts that it never got."""

    def flush_for_commit(self, step: int | None) -> list[str]:
        """Store the rows up to a checkpoint, and return a message for each failure."""
        return []

    def continue_from(self, base: Point | None) -> list[MetricRow]:
        """Roll the curves back to a checkpoint, and return the last validations up to it."""
        return []


class RunRegistry(CheckpointRegistry):
    """Registers checkpoints in the run's log. Only the chief has one."""

    resume_points: RunResumePoints

    def __init__(
        self, attempt: Attempt, metrics: RunMetrics, holds: Holds, keep: Keep | None, *, must_resume: bool
    ) -> None:
        reader = CheckpointReader(Catalog(attempt.store, {attempt.run: attempt.log}), holds)
        super().__init__(RunResumePoints(reader, attempt, self._roll_back, required=must_resume), attempt.run)
        self.retention = Retention(attempt, keep, holds, lambda: metrics.last_step)
        self._attempt = attempt
        self._metrics = metrics
        self._has_saved = False

    @property
    def attempt(self) -> Attempt:
        return self._attempt

    def start(self, recovered: Sequence[str] = ()) -> None:
        """`recovered` are the saves that this attempt has committed for an earlier one."""
        commits = self._attempt.log.state.checkpoints
        if recovered and commits[recovered[-1]].set_aside:
            logger.warning(
                "The saves up to step %s were still on the local disk when the run was rewound. They are "
                "now stored, and set aside.",
                commits[recovered[-1]].step,
            )
            recovered = ()
        if recovered:
            self.resume_points.note_recovered()
        self._roll_back()
        self._metrics.fill_in_events()
        self.retention.start()

    def new(self, kind: Kind, metadata: object) -> PendingCheckpoint:
        # A stop's last save is never refused. `settle` then keeps it from setting the run back.
        if kind == "state" and not self._attempt.is_stopping:
            self.resume_points.check_resumed()
        return super().new(kind, metadata)._replace(run_metadata=self._metrics.unstored_metadata)

    def prepare_local(self, pending: PendingCheckpoint, waiting: Sequence[str]) -> list[str | None]:
        self._metrics.flush_locally(pending.metadata["steps_completed"])
        if not self.resume_points.is_settled:  # The script may have started over, and the log not say so yet.
            return []
        return [next(reversed(self._attempt.log.state.checkpoints.copy()), None), *waiting]

    def unwanted(self, waiting: Sequence[PendingCheckpoint]) -> list[str]:
        known, number = self.retention.scores, self._attempt.number
        steps = [pending.metadata["steps_completed"] for pending in waiting]
        known.waiting_steps = frozenset(steps)
        return self.retention.would_delete(
            [
                Commit(
                    it.uuid,
                    number,
                    it.position,
                    step,
                    step,
                    it.kind,
                    0,
                    0.0,
                    known.so_far(step),
                    **it.finding.get("health", {}),
                )
                for it, step in zip(waiting, steps, strict=True)
            ]
        )

    def two_newest_saves(self) -> list[str]:
        if not self.retention.keeps_two_newest:  # The next deletion would only copy the files apart again.
            return []
        with self._attempt.log.lock:
            return [commit.uuid for commit in self._attempt.log.state.newest_saves(2)]

    def note_intent(self, pending: PendingCheckpoint) -> None:
        if not (self._has_saved or pending.made_by or self._is_export(pending)):
            self.resume_points.settle()
            self._attempt.note_later_imports()
            self._has_saved = True
        self._attempt.note_intent(pending.uuid)

    def register(self, pending: PendingCheckpoint, manifest: Manifest) -> None:
        steps_completed = pending.metadata.get("steps_completed")
        known = (steps_completed, self._metrics.last_step, self.resume_points.start().step)
        step = next((step for step in known if step is not None), None)
        commit = functools.partial(
            self._attempt.commit,
            pending.uuid,
            pending.kind,
            position=pending.position,
            step=step,
            steps_completed=steps_completed,
            size=sum(entry.size for entry in manifest.files),
            health=pending.finding.get("health"),
        )
        if pending.made_by:
            if pending.run_metadata is not None:
                self._attempt.set_metadata(pending.run_metadata)
            unstored.note_missing_events(self._attempt, pending.made_by)
            point = Point(pending.uuid, pending.made_by, pending.position, step)
            commit(validation=scores.stored(self._attempt.log, point), made_by=pending.made_by)
            return
        # Metrics go first, because a resume from this checkpoint will not report them again.
        problems = self._metrics.flush_for_commit(step)
        commit(validation=self.retention.scores.for_commit(step))
        if problems:  # The commit succeeded, so storage may be working again.
            for problem in self._metrics.flush_for_commit(step):
                logger.warning("%s", problem)
        self.retention.apply()

    def abandon(self, pending: PendingCheckpoint) -> None:
        with contextlib.suppress(errors.Error):
            delete.sweep(self._attempt.log, [pending.uuid])

    def check_live(self) -> None:
        self._attempt.check_live()

    def _position(self) -> int:
        return self._metrics.position

    def leaves_training_unfinished(self) -> bool:
        """Whether an attempt that ends now, such as an export, has done nothing for an unfinished run."""
        earlier = self._attempt.log.state.attempts[: self._attempt.number - 1]
        is_unfinished = bool(earlier) and (earlier[-1].outcome != "completed" or bool(earlier[-1].rewound_to))
        return is_unfinished and self._has_left_training_alone()

    def _is_export(self, pending: PendingCheckpoint) -> bool:
        """Files of an earlier step show that the script has started over."""
        step = pending.metadata.get("steps_completed")
        is_behind = step is not None and step < (self.resume_points.start().step or 0)
        return pending.kind == "files" and not is_behind and self._has_left_training_alone()

    def _has_left_training_alone(self) -> bool:
        return self._metrics.last_step is None and self.resume_points.has_ignored_state()

    def _roll_back(self) -> None:
        base = self._attempt.entry.base
        self.retention.scores.recover(self._metrics.continue_from(base))
        self.monitor.continue_from(self._attempt.log.state.checkpoints.get(base.uuid) if base else None)
