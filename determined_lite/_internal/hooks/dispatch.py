"""Turning what happens in an attempt into events for its hooks."""

import contextlib
import copy
import threading
import time
import traceback
from collections.abc import Sequence
from typing import Any

from determined_lite import errors
from determined_lite._internal.hooks import relay
from determined_lite._internal.hooks.base import Alert, Checkpoint, End, Hook, Metrics, Position, Start
from determined_lite._internal.hooks.mailbox import Mailbox
from determined_lite._internal.hooks.run import HookedRun, Link
from determined_lite._internal.record import trackers
from determined_lite._internal.record.history import MetricRow
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.schedulers import slurm
from determined_lite._internal.stopping.progress import HangAlert
from determined_lite._internal.util import secrets
from determined_lite.constants import TRAINING

# How long the chief has to notice by itself that another rank has failed, in seconds.
_GRACE_AFTER_RANK_FAILURE = 2.0


class Dispatch:
    """No method waits for a hook, except `attach`, `hang` and `wait`."""

    def __init__(self, name: str, attempt: int, hparams: dict[str, Any], log: RunLog) -> None:
        self._log = log
        self._run = HookedRun(name, attempt, hparams, _slurm_link(), log, self._write_state_file)
        self._hooks: list[Hook] = []
        self._mailboxes: list[Mailbox] = []
        self._step: int | None = None
        self._progress: float | None = None
        self._epoch: float | None = None
        self._tokens: int | None = None
        self._epochs_announced = 0
        self._lock = threading.Lock()
        self._outcome: str | None = None
        self._delivered_outcome: str | None = None
        self._rank_failure: Exception | None = None
        self._grace: threading.Timer | None = None
        self._state_file = relay.StateFile()

    def attach(self, hooks: Sequence[Hook], checkpoint: str | None, step: int | None) -> None:
        """If this raises, the caller must still call `end` for the hooks attached so far."""
        self._step = step
        if checkpoint is not None:
            self._epochs_announced = self._log.state.about.get("hooks", {}).get("epochs", 0)
        for hook in hooks:
            hook.run = self._run
            hook.attach()
            self._hooks.append(hook)
            self._mailboxes.append(Mailbox(hook))
        self._write_state_file()
        self._post("on_start", Start(self._position(), checkpoint))

    def metrics(self, row: MetricRow) -> None:
        if row.group == TRAINING or self._step is None or row.steps_completed > self._step:
            self._step = row.steps_completed
        at = Position(row.time, self._step, self._progress, self._epoch, self._tokens)
        report = Metrics(at, row.group, row.steps_completed, row.metrics)
        for mailbox in self._mailboxes:
            mailbox.post_routine("on_metrics", report)

    def media(self, row: MetricRow) -> None:
        for mailbox in self._mailboxes:
            mailbox.post_routine("_on_media", row)

    def progress(self, progress: float, epoch: float | None = None, tokens: int | None = None) -> None:
        self._progress = progress
        self._epoch = self._epoch if epoch is None else epoch
        self._tokens = self._tokens if tokens is None else tokens
        at = self._position()
        for mailbox in self._mailboxes:
            mailbox.post_routine("on_progress", at)
        if epoch is not None and int(epoch) > self._epochs_announced:
            self._epochs_announced = int(epoch)
            self._post("on_epoch", at)

    def checkpoint(self, uuid: str, metadata: dict[str, Any]) -> None:
        step = metadata.get("steps_completed")
        if step is not None and step > (self._step or 0):
            self._step = step
        for mailbox in self._mailboxes:
            mailbox.post("on_checkpoint", Checkpoint(self._position(), uuid, step, copy.deepcopy(metadata)))
        self._write_state_file()
        if self._epochs_announced:
            # Store the count, or an attempt that resumes here would announce the same epoch again.
            with contextlib.suppress(errors.StorageError):
                trackers.remember(self._log, "hooks", {"epochs": self._epochs_announced})

    def alert(self, title: str | None, description: str | None, level: str) -> None:
        title, description = (None if t is None else secrets.mask_text(str(t)) for t in (title, description))
        self._post("on_alert", Alert(self._position(), title, description, level))

    def hang(self, alert: HangAlert) -> None:
        """Pass on the supervisor's alert. If a kill follows, the hooks end now, and this waits for them."""
        for hook, mailbox in zip(self._hooks, self._mailboxes, strict=False):
            if not (alert.skips_relayed and hook._for_supervisor()):
                mailbox.post("on_alert", Alert(self._position(), alert.title, alert.description, "error"))
        if alert.end_reason:
            self.end("failed", alert.end_reason, None)
            self.wait()

    def rank_failed(self, error: Exception) -> None:
        """End the hooks after a delay, since the chief may be stuck in one of the user's collectives."""

        def end_without_chief() -> None:
            self.end("failed", f"{type(error).__name__}: {error}", error)
            self.wait()

        with self._lock:
            if self._grace is None:
                self._rank_failure = error
                self._grace = threading.Timer(_GRACE_AFTER_RANK_FAILURE, end_without_chief)
                self._grace.daemon = True
                self._grace.start()

    def expect_end(self) -> None:
        """Cancel the timer of `rank_failed`, because the chief has begun to close by itself."""
        if self._grace is not None:
            self._grace.cancel()

    def end(self, outcome: str, reason: str | None, error: BaseException | None) -> None:
        """Only the first call counts."""
        with self._lock:
            if self._outcome is not None:
                return
            self._outcome = outcome
            cause = self._rank_failure
            if outcome == "failed" and cause is not None and not isinstance(error, type(cause)):
                # The other rank's failure goes first, because it caused the chief's own error.
                reason = f"{type(cause).__name__}: {cause}\nThen rank 0 failed with {reason}"
            trace = None
            if error is not None and error.__traceback__ is not None:
                trace = secrets.mask_text("".join(traceback.format_exception(error)))
            end = End(self._position(), outcome, reason and secrets.mask_text(reason), error, trace)
            for mailbox in self._mailboxes:
                mailbox.post_end(end)

    def wait(self) -> None:
        """Wait until each hook has finished, or used up its `exit_timeout`."""
        if self._grace is not None and self._grace is not threading.current_thread():
            self._grace.join()
        for mailbox in self._mailboxes:
            mailbox.wait()
        self._mailboxes = []
        self._delivered_outcome = self._outcome
        self._write_state_file()

    def _position(self) -> Position:
        return Position(time.time(), self._step, self._progress, self._epoch, self._tokens)

    def _post(self, method: str, event: object) -> None:
        for mailbox in self._mailboxes:
            mailbox.post(method, event)

    def _write_state_file(self) -> None:
        self._state_file.write(self._hooks, self._run, self._position(), self._delivered_outcome)


def _slurm_link() -> dict[str, Link]:
    job = slurm.job_id()
    return {"Slurm job": Link(None, job)} if job else {}
