"""The chief's list of checkpoints, kept in the run's log."""

import contextlib
import logging
from collections.abc import Sequence

from determined_lite import errors
from determined_lite._internal.backends.base import PendingCheckpoint, ResumePoints
from determined_lite._internal.backends.standalone.reports import RunReports
from determined_lite._internal.checkpoint import catalog, delete, warm_start as checkpoint_warm_start
from determined_lite._internal.checkpoint.housekeeping import Housekeeping
from determined_lite._internal.checkpoint.registry import StoreRegistry
from determined_lite._internal.checkpoint.retention import Keep
from determined_lite._internal.record.log.append_log import Entry
from determined_lite._internal.record.log.run_state import RunState
from determined_lite._internal.record.manifest import Kind
from determined_lite._internal.record.runs.attempt import Attempt
from determined_lite._internal.record.runs.identity import Identity
from determined_lite._internal.storage.transfer import FileEntry
from determined_lite._internal.tensorboard.session import UNKNOWN_STEP, EventSession
from determined_lite.constants import TRAINING, VALIDATION

logger = logging.getLogger(__name__)


class RunRegistry(StoreRegistry):
    def __init__(
        self, attempt: Attempt, reports: RunReports, events: EventSession, keep: Keep | None, *, lag: float
    ) -> None:
        super().__init__(
            catalog.Catalog(attempt.store, {attempt.run: attempt.log}), attempt.run, None, lag=lag
        )
        self.housekeeping = Housekeeping(attempt, keep, self._held)
        self._attempt = attempt
        self._reports = reports
        self._events = events
        self._restored: set[str] = set()
        self._base_is_settled = self._imports_are_noted = False
        reports.on_validation = self.housekeeping.note_validation

    def start(self, warm_start: str | None, *, is_pinned: bool = False) -> str | None:
        """Take up the run where it stands. Returns the warm start, if it applies."""
        self._show_base()
        self.housekeeping.start()
        if self._attempt.log.state.checkpoints and not self.candidates():
            logger.warning("RUN %r STARTS OVER: each of its checkpoints has been partly deleted.", self._run)
        # An export before the first save() leaves resume() still in need of the warm start.
        if warm_start is not None and not self.candidates("state"):
            self._warm_start = warm_start
            try:
                if not is_pinned:
                    self._warm_start = checkpoint_warm_start.pin(self._catalog, warm_start, self._attempt.run)
            except (errors.CheckpointNotFound, errors.CheckpointCorrupt):
                if not self.candidates():
                    raise
        return self._warm_start

    def candidates(self, kind: Kind | None = None) -> list[str]:
        with self._attempt.log.lock:
            return [commit.uuid for commit in self._attempt.log.state.resume_candidates(kind)]

    def resume_points(self, kind: Kind) -> ResumePoints:
        own = self.candidates(kind)
        return ResumePoints(own, None if own else self._warm_start)

    def draft(self, kind: Kind, metadata: object) -> PendingCheckpoint:
        return super().draft(kind, metadata)._replace(position=self._reports.history.position)

    def begin(self, draft: PendingCheckpoint) -> None:
        self._settle_base()
        if not self._imports_are_noted:
            self._note_later_imports()
        self._attempt.append(lambda state: {"type": "intent", "uuid": draft.uuid})
        super().begin(draft)

    def commit(self, draft: PendingCheckpoint, files: Sequence[FileEntry]) -> None:
        steps_completed = draft.metadata.get("steps_completed")
        step = self._reports.last_step if steps_completed is None else steps_completed
        if step is None and self._attempt.entry.base:
            step = self._attempt.entry.base.step
        self._reports.saved_step = -1 if step is None else step

        def propose(state: RunState) -> Entry:
            if draft.uuid not in state.intents:
                raise errors.CheckpointCorrupt(
                    f"Checkpoint {draft.uuid} is not committed: this process gave no sign of life, so "
                    "`det-lite gc` removed its files. Earlier checkpoints are kept."
                )
            return {
                "type": "commit",
                "uuid": draft.uuid,
                "kind": draft.kind,
                "position": draft.position,
                "step": step,
                "steps_completed": steps_completed,
                "size": sum(entry.size for entry in manifest.files),
                "validation": self.housekeeping.validation_at(step),
            }

        try:
            manifest = self._seal(draft, files)
            is_behind = bool(self._reports.flush_for_commit())
            self._attempt.append(propose)
        except errors.Superseded:
            self.abandon(draft)
            raise
        except errors.CheckpointCorrupt:
            # The successor sweeps a stale attempt's files, which is then the real cause.
            self._attempt.log.refresh()
            self.abandon(draft)
            self._attempt.append(lambda state: None)
            raise
        if is_behind:
            # Storage has just taken the commit, and from now on a crash would leave a hole in the curves.
            for problem in self._reports.flush_for_commit():
                logger.warning("%s", problem)
        self.housekeeping.after_commit()

    def abandon(self, draft: PendingCheckpoint) -> None:
        with contextlib.suppress(errors.Error):
            delete.sweep(self._attempt.log, [draft.uuid])

    def delete(self, uuid: str) -> None:
        self._attempt.log.refresh()
        self._attempt.append(lambda state: None)
        super().delete(uuid)

    def note_damaged(self, uuid: str, error: Exception) -> None:
        super().note_damaged(uuid, error)
        self._attempt.append(lambda state: {"type": "damaged", "uuid": uuid})

    def note_restored(self, uuid: str, *, resumed: bool = False) -> None:
        if uuid in self._attempt.log.state.checkpoints and (resumed or not self._base_is_settled):
            self._restored.add(uuid)
            if resumed:
                self._base_is_settled = True
                self.rebase(uuid)

    def note_blocked(self, seconds: float) -> None:
        self._attempt.summary["save_seconds"] = self._attempt.summary.get("save_seconds", 0.0) + seconds

    def offer(self, uuid: str) -> None:
        """`uuid` is what `latest_checkpoint` says, so the script probably continues from it."""
        if not self._base_is_settled:
            self.rebase(uuid)

    def _settle_base(self) -> None:
        """By its first save a script has shown which checkpoint it continues from, if any."""
        if self._base_is_settled:
            return
        offered = self._attempt.entry.base
        restored = next((uuid for uuid in self.candidates() if uuid in self._restored), None)
        if restored is not None:
            self.rebase(restored)
        elif offered is not None and not self._restored:
            logger.warning(
                "RUN %r HAS STARTED OVER: the script saves without having restored checkpoint %s "
                "(step %s). That checkpoint is now pinned, and the earlier metrics are set aside. "
                "To continue a run, call ctx.checkpoint.resume(), or restore ctx.info.latest_checkpoint. "
                "get_cluster_info() has it only under `det-lite run`.",
                self._run,
                offered.uuid,
                offered.step,
            )
            self._pin_resume_points()
            self.rebase(None)
        self._base_is_settled = True

    def _pin_resume_points(self) -> None:
        with self._attempt.log.lock:
            newest = {c.kind: c.uuid for c in self._attempt.log.state.checkpoints.values() if c.usable}
        for uuid in newest.values():
            with contextlib.suppress(errors.CheckpointNotFound, errors.CheckpointCorrupt):
                self._catalog.pin(uuid, f"ignored by attempt {self._attempt.number}")

    def _note_later_imports(self) -> None:
        """Modules imported inside the `with` block are part of the run's identity too."""

        def propose(state: RunState) -> Entry | None:
            known = state.about.get("identity")
            now = known and Identity(**known).with_later_imports()._asdict()
            return None if now == known else {"type": "about", "about": {"identity": now}}

        self._attempt.append(propose)
        self._imports_are_noted = True

    def rebase(self, uuid: str | None) -> None:
        def propose(state: RunState) -> Entry | None:
            base = self._attempt.entry.base
            if uuid is not None and uuid not in state.checkpoints:
                return None
            mended = uuid is not None and state.checkpoints[uuid].damaged
            return {"type": "base", "base": uuid} if mended or uuid != (base.uuid if base else None) else None

        if self._attempt.append(propose):
            self._reports.forget_best()
            self._show_base()

    def _show_base(self) -> None:
        if self._reports.last_step is not None:
            return  # TensorBoard has followed the first training step, and a marker now would hide it
        base = self._attempt.entry.base
        rows = self._reports.rows_near_base()
        # A checkpoint may count epochs, or nothing, where the curves count batches.
        steps = [row.steps_completed for row in rows if row.group == TRAINING][-1:]
        if base and base.step is not None:
            steps.append(base.step)
        step = max(steps, default=UNKNOWN_STEP) if base else None
        shown = frozenset(
            (row.group, name) for row in rows if row.steps_completed == step for name in row.metrics
        )
        self._events.resume_after(step, shown)
        for row in rows:
            if row.group == VALIDATION and base and row.steps_completed == base.step:
                self.housekeeping.note_validation(row)
