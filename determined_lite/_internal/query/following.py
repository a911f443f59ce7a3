"""Gives an evaluator each checkpoint of a run as it is committed."""

import contextlib
import logging
import time
from collections.abc import Generator

from determined_lite import errors
from determined_lite._internal.maintenance.after_evaluator import apply_after_evaluator
from determined_lite._internal.query.checkpoints import Checkpoint
from determined_lite._internal.record.evaluators import EvaluatorLease
from determined_lite._internal.record.log.run_state import Commit
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import heartbeat
from determined_lite._internal.tensorboard.evaluations import draw

logger = logging.getLogger(__name__)

# The pause between two looks at the log grows from the first to the longest.
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 2.0


class Follower:
    def __init__(self, log: RunLog, name: str, restart_timeout: float) -> None:
        self._log = log
        self._name = name
        self._restart_timeout = restart_timeout
        self._removals = log.state.removals
        self._lease = EvaluatorLease(log, name)
        # Only what was scored before now is skipped, so that evaluators that start together see the same.
        self._done = {it.uuid for it in log.state.evaluations if it.evaluator == name}
        self._drawn_for: object = None
        self._stopped_since: tuple[int, float] | None = None  # an attempt, and when it was seen to be over
        self._has_warned = False

    def checkpoints(self) -> Generator[Checkpoint, None, None]:
        if skipped := len(self._done.intersection(self._log.state.checkpoints)):
            logger.info("Skipping %d checkpoints that %r has already scored.", skipped, self._name)
        try:
            if self._next() is None and not self._log.state.completed:
                self._take(next(reversed(self._log.state.checkpoints), None))
            while commit := self._wait():
                self._take(commit.uuid)
                if (current := self._log.state.checkpoints.get(commit.uuid)) and not current.set_aside:
                    self._done.add(commit.uuid)
                    yield Checkpoint(self._log, current, self._name)
        finally:
            self._lease.leave()
        with contextlib.suppress(errors.StorageError, errors.RecordCorrupt):
            apply_after_evaluator(self._log, self._name)

    def _next(self) -> Commit | None:
        commits = self._log.state.current_checkpoints
        return next((commit for commit in commits if commit.usable and commit.uuid not in self._done), None)

    def _take(self, uuid: str | None) -> None:
        try:
            self._lease.take(uuid)
        except (errors.StorageError, errors.RecordCorrupt) as error:
            if not self._has_warned:
                logger.warning("Retention may delete a checkpoint while this process reads it: %s", error)
            self._has_warned = True

    def _wait(self) -> Commit | None:
        """Return the next checkpoint, or None once the run has ended and none is left."""
        pause, is_failing = _FIRST_PAUSE, False
        while True:
            try:
                self._refresh()
                # Asking for the state may read more of the log, so the checkpoints are looked at after it.
                has_ended = self._next() is None and self._has_ended()
                if (commit := self._next()) or has_ended:
                    return commit
                is_failing = False
            except errors.StorageError as error:
                if not is_failing:
                    logger.warning(
                        "Run %r cannot be read, and will be tried again: %s", self._log.name, error
                    )
                is_failing = True
            time.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_PAUSE)

    def _refresh(self) -> None:
        log = self._log
        log.refresh()
        if log.state.removals != self._removals:
            raise errors.RunNotFound(f"Run {log.name!r} has been removed from {log.store.url}.")
        # A resume or a rewind may have rolled scores back, and a kill may have kept some from TensorBoard.
        if (history := (log.state.attempts[-1].base, len(log.state.rewinds))) != self._drawn_for:
            self._drawn_for = history
            with contextlib.suppress(errors.StorageError):
                draw(log)

    def _has_ended(self) -> bool:
        last = self._log.state.attempts[-1]
        state = heartbeat.attempt_state(self._log, last)
        if state == "running" or len(self._log.state.attempts) != last.number:
            self._stopped_since = None
            return False
        if (state in ("completed", "cancelled") or last.stop_requested) and not self._log.state.is_rewound:
            return True
        # The wait counts from now, since the trainer's next start and this one may have been queued together.
        if self._stopped_since is None or self._stopped_since[0] != last.number:
            self._stopped_since = last.number, time.monotonic()
        if time.monotonic() - self._stopped_since[1] < self._restart_timeout:
            return False
        logger.warning("Run %r is %s and has not been restarted, so following ends.", self._log.name, state)
        return True
