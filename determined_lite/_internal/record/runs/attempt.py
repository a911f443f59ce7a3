"""Writes the live attempt's heartbeat and records its outcome. It runs on the chief."""

import contextlib
from typing import Any

from determined_lite import errors
from determined_lite._internal.record.lease import RENEWALS_PER_LEASE
from determined_lite._internal.record.run_log import AttemptLog
from determined_lite._internal.record.runs import heartbeat
from determined_lite._internal.record.runs.claim import Claim
from determined_lite._internal.record.runs.identity import Identity
from determined_lite._internal.stopping.interruptions import Ending, Interruptions, StopReason
from determined_lite._internal.util import secrets
from determined_lite._internal.util.background import Periodic
from determined_lite.constants import TRAINING, VALIDATION

_LONGEST_REASON = 2000
_LONGEST_METRIC = 200


def _is_short(value: object) -> bool:
    return len(value) <= _LONGEST_METRIC if isinstance(value, str) else not isinstance(value, list | dict)


class Attempt(AttemptLog):
    def __init__(self, claim: Claim, interruptions: Interruptions) -> None:
        super().__init__(claim.log, claim.attempt, interruptions.fail)
        self.run = claim.name
        self.store = claim.log.store
        # Progress and status change too often for the log, so the heartbeat carries them.
        self.summary: dict[str, Any] = {}
        self._interruptions = interruptions
        interval = self.entry.lease / RENEWALS_PER_LEASE
        self._beating = Periodic("Writing the heartbeat", self._beat, interval, rest=min(interval / 4, 1))

    @property
    def is_stopping(self) -> bool:
        return bool(self._interruptions.reason)

    def start(self) -> None:
        self._beating.start()

    def beat_soon(self) -> None:
        self._beating.wake()

    def note_later_imports(self) -> None:
        """Modules that are imported inside the `with` block are part of the run's identity too."""

        def change(about: dict[str, Any]) -> dict[str, Any]:
            known = about.get("identity")
            return {"identity": Identity(**known).with_later_imports()._asdict()} if known else {}

        self.update_about(change)

    def end(self, ending: Ending) -> None:
        self._beating.stop()
        self.record_end(lambda: self._describe(ending))
        self.log.leave()

    def _describe(self, ending: Ending) -> dict[str, Any]:
        # After `det-lite stop`, the supervisor signals a script that never calls should_preempt(). Record
        # that as cancelled, not preempted.
        if self.entry.stop_requested and ending.outcome == "preempted":
            ending = StopReason.COMMAND.ending
        early_exit = self.summary.get("early_exit")
        reason = ending.reason or (early_exit and f"early exit: {early_exit}")
        return {
            **self._short_summary(),
            "outcome": ending.outcome,
            "reason": reason and secrets.mask_text(reason)[:_LONGEST_REASON],
            "trained": TRAINING in self.summary,
        }

    def _short_summary(self) -> dict[str, Any]:
        """Every start reads each attempt's summary, so arrays and long texts stay in the history only."""
        summary = dict(self.summary)
        for group in summary.keys() & {TRAINING, VALIDATION}:
            summary[group] = {name: value for name, value in summary[group].items() if _is_short(value)}
        return summary

    def _beat(self) -> None:
        if isinstance(self._interruptions.error, errors.Superseded):
            return
        heartbeat.write_heartbeat(self.store, self.run, self.number, self._short_summary())
        # A slow append on another thread must not delay the next beat.
        if self.log.lock.acquire(blocking=False):
            try:
                # The training thread raises Superseded at its next call.
                with contextlib.suppress(errors.Superseded):
                    self.check_live()
                    if self.entry.stop_requested:
                        self._interruptions.request_stop(StopReason.COMMAND)
            finally:
                self.log.lock.release()
