"""Deciding that a job hangs, naming the ranks that are behind, and telling the record and the hooks."""

import contextlib
import dataclasses
import datetime
import logging
import math
import os
import pathlib
import time
from collections.abc import Sequence

from determined_lite import errors
from determined_lite._internal.backends.supervision import LaunchConfig
from determined_lite._internal.hooks.relay import Relay
from determined_lite._internal.launch.supervisor.nodes import Peers
from determined_lite._internal.launch.supervisor.rank_probe import Pulse, RankProbe, RankState, wait_for
from determined_lite._internal.ranks.waits import name_ranks
from determined_lite._internal.record.hangs import Hang, read_hangs, write_hang
from determined_lite._internal.stopping import progress
from determined_lite._internal.stopping.progress import Counts, HangAlert
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.util.background import Periodic

logger = logging.getLogger(__name__)

ALERT_VARIABLE = "DET_LITE_HANG_ALERT"

_LEAST_BEFORE_ALERT = 60.0
_TIMES_THE_LONGEST = 10
# What looks like work can hang too, so it is excused only for this long.
_LONGEST_SLOW_WORK, _LONGEST_LOOP = 2 * 3600.0, 12 * 3600.0
_ATTEMPTS_RECALLED = 20
_NODES_TIMEOUT = 30.0
_TAKE_TIMEOUT, _DELIVERY_TIMEOUT = 3.0, 30.0


def least_silence(timeout: float | None) -> float:
    """The shortest silence that can count as a hang."""
    text = os.environ.get(ALERT_VARIABLE) or _LEAST_BEFORE_ALERT
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return timeout or float(text)
    raise ValueError(f"{ALERT_VARIABLE} must be a number of seconds above 0, not {text!r}.")


class Silence:
    """Measures how long all ranks have been silent. One rank that works explains why the others wait."""

    def __init__(self, timeout: float | None) -> None:
        self.longest = 0.0  # of the silences that have ended, in any attempt
        self._timeout = timeout
        self._least = least_silence(timeout)
        self.restart()

    def restart(self) -> None:
        self._last = Counts()
        self._has_begun = False
        self._since_call = self._since_loop = self._since_anything = 0.0

    def advance(self, seconds: float, pulses: Sequence[Pulse], *, has_failed: bool = False) -> None:
        """After a run that `has_failed`, the command is still watched, since its exit can hang."""
        last, counts = self._last, Counts(*map(sum, zip(*(pulse.counts for pulse in pulses), strict=True)))
        is_inside = any(pulse.ranks for pulse in pulses)
        self._last, self._has_begun = counts, self._has_begun or is_inside
        is_unwatched = not is_inside and ((self._has_begun and not has_failed) or not self._timeout)
        has_called = is_unwatched or (counts.calls, counts.waits) != (last.calls, last.waits)
        has_looped = has_called or counts.loops != last.loops
        is_active = counts != last or not counts.calls  # Before the first call, the job is starting up.
        if is_active:
            self.longest = max(self.longest, self._since_anything)
        self._since_call = 0 if has_called else self._since_call + seconds
        self._since_loop = 0 if has_looped else self._since_loop + seconds
        self._since_anything = 0 if is_active else self._since_anything + seconds

    @property
    def hang_seconds(self) -> float | None:
        """The length of the present silence, if it is a hang."""
        limit = self._timeout or max(self._least, _TIMES_THE_LONGEST * self.longest)
        limits = (
            (self._since_anything, limit),
            (self._since_loop, max(limit, _LONGEST_SLOW_WORK)),
            (self._since_call, max(limit, _LONGEST_LOOP)),
        )
        return next((seconds for seconds, most in limits if seconds > most), None)


def find_behind(states: Sequence[RankState]) -> tuple[list[int], str]:
    """The ranks that the others wait for, and a clause that says so."""
    if not states:
        return [], "no rank is inside core.init()"
    if faults := [state for state in states if state.fault]:
        behind = [state.rank for state in faults]
        cause = f" (rank {faults[0].rank} {faults[0].fault})"
    else:
        least = min((state.collectives, state.in_collective) for state in states)
        behind = [state.rank for state in states if (state.collectives, state.in_collective) == least]
        cause = ""
        if len(behind) == len(states) > 1:
            return [], "no rank is behind the others"
    return sorted(behind), f"{name_ranks(behind)} {'is' if len(behind) == 1 else 'are'} behind{cause}"


class HangWatch:
    """Watches one start of the command on every machine, on a thread of its own."""

    def __init__(
        self,
        launch_config: LaunchConfig,
        silence: Silence,
        peers: Peers,
        relay: Relay,
        *,
        kills: bool,
    ) -> None:
        """Unless it `kills`, a hang is only reported."""
        self.reason: str | None = None  # Once this is set, the supervisor kills the command.
        self.missed_alert: HangAlert | None = None  # for the script's own hooks, in the next attempt
        self._launch_config = launch_config
        self._folder = pathlib.Path(launch_config.folder)
        self._probe = RankProbe(launch_config)
        self._silence = silence
        self._peers = peers
        self._relay = relay
        self._kills = kills
        self._interval = progress.poll_interval(launch_config.least_silence)
        self._checked = time.monotonic()
        self._hang: Hang | None = None  # the one in progress
        self._checks = Periodic("Watching for hangs", self._check, self._interval)

    def start(self, missed_alert: HangAlert | None) -> None:
        self._silence.restart()
        if missed_alert:
            self._leave_for_chief(missed_alert)
        self._checks.start()

    def stop(self) -> None:
        self._checks.stop()

    def _check(self) -> None:
        # A long gap means that the supervisor was suspended, and probably the ranks with it.
        seconds = min(time.monotonic() - self._checked, 3 * self._interval)
        self._checked = time.monotonic()
        pulses = [self._probe.pulse(), *self._peers.pulses.copy().values()]
        before = self._silence.hang_seconds
        is_inside = any(pulse.ranks for pulse in pulses)
        ending = None if is_inside else self._launch_config.read_reports().ending
        self._silence.advance(seconds, pulses, has_failed=bool(ending and ending["outcome"] == "failed"))
        if self._hang is None and self._silence.hang_seconds and not self._kills:
            self._recall_silences()
        if self._hang is None and (silent := self._silence.hang_seconds):
            self._report(silent)
        elif self._hang and before and not self._silence.hang_seconds and not self._kills:
            hang, self._hang = self._hang, None
            if is_inside:
                self._store(dataclasses.replace(hang, seconds=round(before, 1), recovered=True))

    def _recall_silences(self) -> None:
        """Learn from earlier launches of the run which silences are usual for it."""
        for run, storage, attempt in self._launch_config.read_reports().attempts[-1:]:
            with contextlib.suppress(errors.Error):
                store = open_store(storage)
                for number in range(1, attempt)[-_ATTEMPTS_RECALLED:]:
                    ended = [hang.seconds for hang in read_hangs(store, run, number) if hang.recovered]
                    self._silence.longest = max([self._silence.longest, *ended])

    def _report(self, seconds: float) -> None:
        states = self._all_states()
        behind, clause = find_behind(states)
        summary = f"no progress for {seconds:.0f} s, and {clause}"
        now = datetime.datetime.now(datetime.timezone.utc)
        stacks = {state.rank: state.stacks for state in states}
        hang = self._hang = Hang(now, round(seconds, 1), summary, behind, stacks, killed=self._kills)
        attempts = self._launch_config.read_reports().attempts
        where = f" `det-lite show {attempts[-1].run}` has the stacks." if attempts else ""
        logger.warning("The job hangs: %s.%s", summary, where)
        reason = f"it hung: {summary}"
        try:
            self._alert(HangAlert("The job hangs", summary, reason if self._kills else None))
        finally:
            self.reason = reason if self._kills else None
        self._store(hang)

    def _store(self, hang: Hang) -> None:
        for run, storage, attempt in self._launch_config.read_reports().attempts[-1:]:
            try:
                write_hang(open_store(storage), run, attempt, hang)
            except errors.Error as error:
                text = "".join(f"\nRank {rank}:\n{stack}" for rank, stack in hang.stacks.items())
                logger.warning("The stacks could not be stored: %s%s", error, text)

    def _all_states(self) -> list[RankState]:
        remote = self._peers.ask_for_states()
        local = self._probe.states()
        expected = {rank for pulse in self._peers.pulses.copy().values() for rank in pulse.ranks}
        wait_for(lambda: expected <= remote.keys(), _NODES_TIMEOUT)
        silent = {rank: RankState(rank, "", "is on a machine that does not answer") for rank in expected}
        return sorted([*local, *{**silent, **remote}.values()], key=lambda state: state.rank)

    def _alert(self, alert: HangAlert) -> None:
        """The chief's hooks are told by a thread of the chief, if that can still run."""
        path, delivered = self._folder / progress.ALERT, self._folder / progress.ALERT_DELIVERED
        delivered.unlink(missing_ok=True)
        if self._leave_for_chief(alert):
            wait_for(lambda: not path.exists(), _TAKE_TIMEOUT)
            try:
                path.unlink()
            except FileNotFoundError:
                wait_for(delivered.exists, _DELIVERY_TIMEOUT)
                return
        self._relay.alert(alert.title, alert.description)
        if alert.end_reason:
            self.missed_alert = HangAlert("The previous attempt hung", alert.description, skips_relayed=True)
        else:
            self._leave_for_chief(alert._replace(skips_relayed=True))

    def _leave_for_chief(self, alert: HangAlert) -> bool:
        try:
            progress.write_json(self._folder / progress.ALERT, alert)
        except OSError:
            return False
        return True
