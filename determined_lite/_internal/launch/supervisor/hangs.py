"""Deciding that a job hangs, naming the ranks that are behind, and telling the record and the hooks."""

import contextlib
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
from determined_lite._internal.record.hangs import Hang, write_hang
from determined_lite._internal.stopping import progress
from determined_lite._internal.stopping.progress import Counts, HangAlert
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.util.background import Periodic

logger = logging.getLogger(__name__)

ALERT_VARIABLE = "DET_LITE_HANG_ALERT"

_LEAST_BEFORE_ALERT = 60.0
_TIMES_THE_LONGEST = 10
# Start-up and work that makes no call of the library get this much longer, but not for ever.
_WORK_TIMES, _WORK_LEAST = 20, 3600.0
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
        self._timeout = timeout
        self._least = least_silence(timeout)
        self._longest = self._longest_work = 0.0  # These outlast a restart.
        self.restart()

    def restart(self) -> None:
        self._last = Counts()
        self._has_begun = False
        self._since_activity = self._since_call = 0.0

    def advance(self, seconds: float, pulses: Sequence[Pulse]) -> float | None:
        """Returns the length of the silence, if it is a hang."""
        last, counts = self._last, Counts(*map(sum, zip(*(pulse.counts for pulse in pulses), strict=True)))
        is_inside = any(pulse.ranks for pulse in pulses)
        self._last, self._has_begun = counts, self._has_begun or is_inside
        self._since_call += seconds
        self._since_activity += seconds
        has_left = self._has_begun and not is_inside
        if counts != last or not counts.calls:
            self._longest = max(self._longest, self._since_activity)
            self._since_activity = 0.0
        if (counts.calls, counts.waits) != (last.calls, last.waits) or has_left:
            self._longest_work = max(self._longest_work, self._since_call)
            self._since_call = 0.0
        limit = self._timeout or max(self._least, _TIMES_THE_LONGEST * self._longest)
        if self._since_activity > limit:
            return self._since_activity
        usual = 0 if self._timeout else _TIMES_THE_LONGEST * self._longest_work
        if self._since_call > max(_WORK_TIMES * limit, _WORK_LEAST, usual):
            return self._since_call if self._timeout or is_inside else None
        return None


def find_behind(states: Sequence[RankState]) -> tuple[list[int], str]:
    """The ranks that the others wait for, and a clause that says so."""
    if not states:
        return [], "no rank has finished core.init()"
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
        self._is_reported = False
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
        silent = self._silence.advance(seconds, [self._probe.pulse(), *self._peers.pulses.copy().values()])
        was_reported, self._is_reported = self._is_reported, silent is not None
        if silent is not None and not was_reported and not self.reason:
            self._report(silent)

    def _report(self, seconds: float) -> None:
        states = self._all_states()
        behind, clause = find_behind(states)
        summary = f"no progress for {seconds:.0f} s, and {clause}"
        now = datetime.datetime.now(datetime.timezone.utc)
        stacks = {state.rank: state.stacks for state in states}
        hang = Hang(now, round(seconds, 1), summary, behind, stacks, killed=self._kills)
        attempts = self._launch_config.read_reports().attempts
        where = f" `det-lite show {attempts[-1].run}` has the stacks." if attempts else ""
        logger.warning("The job hangs: %s.%s", summary, where)
        reason = f"it hung: {summary}"
        try:
            self._alert(HangAlert("The job hangs", summary, reason if self._kills else None))
        finally:
            self.reason = reason if self._kills else None
        for run, storage, attempt in attempts[-1:]:
            try:
                write_hang(open_store(storage), run, attempt, hang)
            except errors.Error as error:
                text = "".join(f"\nRank {rank}:\n{stack}" for rank, stack in stacks.items())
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
