"""The chief's hold on a run: fenced writes to its log, the heartbeat, and the outcome."""

from collections.abc import Callable
from typing import Any

from determined_lite import errors
from determined_lite._internal.record.log.append_log import Entry
from determined_lite._internal.record.log.run_state import AttemptEntry, RunState
from determined_lite._internal.record.runs import heartbeat
from determined_lite._internal.record.runs.claim import Claim
from determined_lite._internal.record.runs.holder import Holder
from determined_lite._internal.stopping.interruptions import Ending, Interruptions, StopReason
from determined_lite._internal.util import secrets
from determined_lite._internal.util.background import Periodic
from determined_lite.constants import TRAINING

_LONGEST_REASON = 2000
_KEPT = "All that it committed before is kept"


class Attempt:
    def __init__(self, claim: Claim, interruptions: Interruptions) -> None:
        self.run = claim.name
        self.number = claim.attempt
        self.log = claim.log
        self.store = claim.log.store
        # Progress, status and the like: too frequent for the log, so they ride on the heartbeat.
        self.summary: dict[str, Any] = {}
        self._interruptions = interruptions
        self._removals = claim.log.state.removals
        self._entry = claim.log.state.attempts[self.number - 1]
        interval = self.entry.lease / heartbeat.BEATS_PER_LEASE
        self._beating = Periodic("Writing the heartbeat", self._beat, interval, rest=min(interval / 4, 1))

    @property
    def entry(self) -> AttemptEntry:
        if self.log.state.removals == self._removals:
            self._entry = self.log.state.attempts[self.number - 1]
        return self._entry

    def start(self) -> None:
        self._beating.start()

    def beat_soon(self) -> None:
        self._beating.wake()

    def append(self, propose: Callable[[RunState], Entry | None]) -> bool:
        """Like `Log.append`, but raises `Superseded` once this is no longer the run's live attempt."""

        def fenced(state: RunState) -> Entry | None:
            self._check_fence(state)
            entry = propose(state)
            return entry and {**entry, "attempt": self.number}

        return self.log.append(fenced)

    def end(self, ending: Ending) -> None:
        self._beating.stop()
        early_exit = self.summary.get("early_exit")
        reason = ending.reason or (early_exit and f"early exit: {early_exit}")
        reason = reason and secrets.mask_text(reason)[:_LONGEST_REASON]
        end = {
            **self.summary,
            "outcome": ending.outcome,
            "reason": reason,
            "trained": TRAINING in self.summary,
        }

        def propose(state: RunState) -> Entry:
            # A script that never asks is stopped by its supervisor's signal, which looks like a preemption.
            if self.entry.stop_requested and ending.outcome == "preempted":
                end["outcome"], end["reason"], _ = StopReason.COMMAND.ending
            return {"type": "end", "end": end}

        self.append(propose)

    def _check_fence(self, state: RunState) -> None:
        if state.removals != self._removals:
            cause = "it has been removed"
        elif (last := state.attempts[-1]).number > self.number:
            cause = f"attempt {last.number}, {Holder.stored(last.holder)}, has taken it over. {_KEPT}"
        elif last.end:
            cause = f"it is recorded as {last.outcome}. {_KEPT}"
        else:
            return
        error = errors.Superseded(f"Attempt {self.number} may no longer write to run {self.run!r}: {cause}.")
        self._interruptions.fail(error)
        raise error

    def _beat(self) -> None:
        if isinstance(self._interruptions.error, errors.Superseded):
            return
        heartbeat.write_heartbeat(self.store, self.run, self.number, dict(self.summary))
        # A slow append elsewhere must not delay the next beat.
        if self.log.lock.acquire(blocking=False):
            try:
                self.log.refresh()
                self._check_fence(self.log.state)
                if self.entry.stop_requested:
                    self._interruptions.request_stop(StopReason.COMMAND)
            except errors.Superseded:
                pass  # raised in the training thread at its next call
            finally:
                self.log.lock.release()
