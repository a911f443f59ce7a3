"""Scoring checkpoints, applying retention, and removing files behind the training loop."""

import collections
import itertools
import logging
from collections.abc import Container

from determined_lite import errors
from determined_lite._internal.checkpoint import delete, retention
from determined_lite._internal.checkpoint.retention_tracker import RetentionTracker
from determined_lite._internal.record.log.append_log import Entry
from determined_lite._internal.record.log.run_state import RunState
from determined_lite._internal.record.rows import MetricRow
from determined_lite._internal.record.runs.attempt import Attempt
from determined_lite._internal.util import values
from determined_lite._internal.util.background import Periodic

logger = logging.getLogger(__name__)

# How far a validation may be from the checkpoint of its step, counted in validations or checkpoints.
_PAIRING_WINDOW = 256
_RETRY_SECONDS = 60.0


class Housekeeping:
    def __init__(self, attempt: Attempt, keep: retention.Keep | None, in_use: Container[str]) -> None:
        self._attempt = attempt
        self._keep = keep
        self._retainer = None if keep is None else RetentionTracker(keep)
        self._in_use = in_use
        self._validations: dict[int, dict[str, float]] = {}
        self._unscored: collections.deque[int] = collections.deque(maxlen=_PAIRING_WINDOW)
        self._warned_of_metric = False
        self._thread = Periodic("Removing old checkpoints", self._tidy, _RETRY_SECONDS, rest=0.1)

    def start(self) -> None:
        with self._attempt.log.lock:
            debris = self._attempt.log.state.debris()
        if debris:
            logger.warning("Removing what an interrupted save left behind: %s", ", ".join(debris))
        self._thread.start()
        self._thread.wake()

    def note_validation(self, row: MetricRow) -> None:
        step = row.steps_completed
        numbers = {name: value for name, value in row.metrics.items() if values.is_number(value)}
        self._validations[step] = {**self._validations.get(step, {}), **numbers}
        if len(self._validations) > _PAIRING_WINDOW:
            del self._validations[next(iter(self._validations))]
        self._unscored.append(step)
        self._thread.wake()

    def validation_at(self, step: int | None) -> dict[str, float]:
        return {} if step is None else self._validations.get(step, {})

    def after_commit(self) -> None:
        """Log what retention deletes; the files go in the background. The commit stands in any case."""
        try:
            self._log_scores()
            self._log_deletions()
        except errors.Error as error:
            logger.warning("Retention is put off until the next checkpoint: %s", error)
        self._thread.wake()

    def before_end(self) -> None:
        self.after_commit()
        with self._attempt.log.lock:
            self._warn_if_unscored(self._attempt.log.state, least=1)

    def stop(self) -> None:
        self._thread.stop()
        try:
            self._remove_files()
        except errors.Error as error:
            logger.warning("Some files are left for the run's next start to remove: %s", error)

    def _tidy(self) -> None:
        try:
            self._log_scores()
        except errors.Superseded:
            return
        self._remove_files()

    def _remove_files(self) -> None:
        log = self._attempt.log
        with log.lock:
            deleting = list(log.state.deleting)
            # What this attempt failed to commit may be the only copy, and its error says where it is.
            debris = [uuid for uuid in log.state.debris() if log.state.intents[uuid] < self._attempt.number]
        try:
            delete.purge(log, self._attempt.run, deleting)
        finally:
            delete.sweep(log, debris)

    def _log_scores(self) -> None:
        with self._attempt.log.lock:
            while self._unscored:
                step = self._unscored.popleft()
                try:
                    while self._attempt.append(lambda state: self._next_score(state, step)):  # noqa: B023
                        pass
                except BaseException:
                    self._unscored.append(step)
                    raise

    def _next_score(self, state: RunState, step: int) -> Entry | None:
        # An abandoned branch can have a checkpoint of this step too, with other weights.
        base = self._attempt.entry.base
        attempts = {self._attempt.number, *([base.attempt] if base and base.step == step else [])}
        for commit in itertools.islice(reversed(state.checkpoints.values()), _PAIRING_WINDOW):
            if commit.step == step and commit.attempt in attempts:
                validation = {**commit.validation, **self.validation_at(step)}
                if repr(validation) != repr(commit.validation):  # NaN has not changed
                    return {"type": "score", "uuid": commit.uuid, "validation": validation}
        return None

    def _log_deletions(self) -> None:
        retainer = self._retainer
        if retainer is None:
            return

        def propose(state: RunState) -> Entry | None:
            # The validation for a checkpoint may follow it, so one unscored checkpoint says nothing.
            self._warn_if_unscored(state, least=2)
            uuids = [uuid for uuid in retainer.expendable(state.checkpoints) if uuid not in self._in_use]
            return {"type": "delete", "uuids": uuids} if uuids else None

        self._attempt.append(propose)

    def _warn_if_unscored(self, state: RunState, *, least: int) -> None:
        if self._keep is None or self._warned_of_metric or len(state.checkpoints) < least:
            return
        if self._keep.best and retention.awaits_scores(self._keep, list(state.checkpoints.values())):
            self._warned_of_metric = True
            reported = sorted({name for numbers in list(self._validations.values()) for name in numbers})
            logger.warning(
                "No checkpoint is deleted until the validation metric %r has been reported for the "
                "steps_completed of one. Reported so far: %s.",
                self._keep.metric,
                ", ".join(map(repr, reported)) or "none",
            )
