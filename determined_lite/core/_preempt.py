"""`ctx.preempt`: whether to save and stop."""

import enum
import logging
import math
import os
import time
from collections.abc import Callable

from determined_lite._internal.backends.supervision import note_listening
from determined_lite._internal.ranks.process_groups import ProcessGroups
from determined_lite._internal.stopping.deadline import configured_deadline
from determined_lite._internal.stopping.interruptions import Interruptions, StopReason
from determined_lite._internal.stopping.loader_shield import LoaderShield
from determined_lite._internal.stopping.lost_output import discard_unread_output
from determined_lite._internal.stopping.progress import note_progress
from determined_lite._internal.stopping.signals import StopSignals, configured_signals
from determined_lite._internal.stopping.spot import configured_cloud
from determined_lite._internal.util.background import Periodic

logger = logging.getLogger(__name__)

_RELAY_INTERVAL = 0.05


def check_settings() -> None:
    """Raise if a variable that governs stopping is wrong."""
    configured_signals()
    configured_deadline(os.environ)
    configured_cloud(os.environ)


class PreemptMode(enum.Enum):
    """Which ranks call `should_preempt()`.

    Attributes:
        WorkersAskChief: All ranks call it together, and get the same answer.
        ChiefOnly: Only the chief calls it, and tells the others by its own means.
        WorkersAskMaster: Any rank calls it whenever it likes; answers may differ for a moment.
    """

    WorkersAskChief = "WORKERS_ASK_CHIEF"
    ChiefOnly = "CHIEF_ONLY"
    WorkersAskMaster = "WORKERS_ASK_MASTER"


class PreemptContext:
    """Tells the training loop when it has been asked to stop."""

    def __init__(
        self,
        groups: ProcessGroups,
        mode: PreemptMode,
        interruptions: Interruptions,
        acknowledge: Callable[[], None],
    ) -> None:
        self._groups = groups
        self._mode = mode
        self._interruptions = interruptions
        self._acknowledge = acknowledge
        self._signals = StopSignals(interruptions)
        self._loaders = LoaderShield()
        self._started = False
        self._votes = mode is PreemptMode.WorkersAskChief and groups.world.size > 1
        self._relays = groups.world.size > 1 and not self._votes
        self._may_ask = self._answered_true = False
        self._acknowledged = StopReason.NONE
        self._relayed: int = StopReason.NONE
        self._watchers: list[Periodic] = []

        # The chief's clock decides, unless the chief may never ask.
        self._known_deadline, limit_watcher = configured_deadline(os.environ)
        self._deadline = self._known_deadline
        if groups.world.rank != 0 and mode is not PreemptMode.WorkersAskMaster:
            self._deadline = limit_watcher = None
        if limit_watcher:
            self._watchers.append(limit_watcher)
        self._cloud = configured_cloud(os.environ)
        if self._cloud and groups.local.rank == 0:
            self._watchers.append(Periodic("asking for spot notices", self._ask_cloud, self._cloud.interval))
        if self._relays:
            self._watchers.append(Periodic("passing on stop requests", self._relay, _RELAY_INTERVAL))

    def start(self) -> "PreemptContext":
        """Begin to handle signals and to watch for other stop requests. Entering the context does this."""
        if not self._started:
            self._started = True
            self._signals.install()
            self._loaders.install()
            self._groups.on_stop(self._on_stop_notice)
            for watcher in self._watchers:
                watcher.wake()
                watcher.start()
        return self

    def close(self) -> None:
        """Put back the signal handlers from before `start()`. Leaving the context does this."""
        try:
            self._groups.on_stop(None)
            for watcher in self._watchers:
                watcher.stop()
        finally:
            self._loaders.remove()
            self._signals.restore()

    def __enter__(self) -> "PreemptContext":
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    def should_preempt(self, auto_ack: bool = True) -> bool:
        """True once the job should save and leave. It is cheap enough to call for every batch.

        In the default mode all ranks call it together. Before the first call, a stop signal ends
        the script at once.

        Args:
            auto_ack: Call `acknowledge_preemption_signal()` on the first true answer. Otherwise that
                happens when the context ends, except on a Determined cluster.

        Raises:
            RankFailed: Another rank has raised or died.
            Superseded: A newer attempt has taken the run over.

        Example:
            ```python
            if ctx.preempt.should_preempt():
                ctx.checkpoint.save(state, step)
                sys.exit()
            ```
        """
        if self._may_ask:
            note_progress()
        else:  # The first call can come before the first step, so it does not end the start-up.
            self._begin_asking()
        self._refresh()
        interruptions = self._interruptions
        interruptions.raise_pending()
        deadline = self._deadline
        if deadline is not None and deadline.is_due(time.time()) and not interruptions.reason:
            logger.warning(
                "Stopping, because the job must end in %.0f s.", max(0, deadline.end - time.time())
            )
            interruptions.request_stop(StopReason.DEADLINE)
        if self._votes:
            agreed = self._groups.world.maximum("should_preempt()", interruptions.reason)
            if not agreed:
                return False
            interruptions.request_stop(agreed)
        elif not interruptions.reason:
            return False
        self._answered_true = True
        self._signals.note_heard()
        discard_unread_output()
        if auto_ack:
            self.acknowledge_preemption_signal()
        return True

    def acknowledge_preemption_signal(self) -> None:
        """Say that the script leaves because it was asked to, so that the run counts as unfinished."""
        if not self._acknowledged:
            self._acknowledge()
        self._acknowledged = self._interruptions.reason or StopReason.SIGNAL

    def _refresh(self) -> None:
        """Catch up with what the script has set up since its last call."""
        self._signals.refresh()
        self._loaders.refresh()

    def _begin_asking(self) -> None:
        if not self._started:
            raise RuntimeError("should_preempt() needs a started context: use `with core.init() as ctx:`")
        if self._mode is PreemptMode.ChiefOnly and (rank := self._groups.world.rank) != 0:
            raise RuntimeError(
                f"Rank {rank} called should_preempt(), but with PreemptMode.ChiefOnly only "
                "rank 0 may. Use PreemptMode.WorkersAskChief to ask on every rank."
            )
        self._may_ask = self._signals.graceful = True
        note_listening()
        if self._relays:
            self._groups.announce_stop(StopReason.NONE)

    def _on_stop_notice(self, reason: int) -> None:
        """Handle another rank's notice.

        A notice means that some rank calls `should_preempt()`, so a signal must now let this rank save.
        """
        self._signals.graceful = True
        self._relayed = max(self._relayed, reason)
        self._interruptions.request_stop(reason)

    def _relay(self) -> None:
        if self._signals.graceful and (reason := self._interruptions.reason) > self._relayed:
            self._groups.announce_stop(reason)

    def _ask_cloud(self) -> None:
        if self._cloud and not self._interruptions.reason and (notice := self._cloud.notice()):
            logger.warning("Stopping, because %s.", notice)
            self._interruptions.request_stop(StopReason.SPOT_NOTICE)

    def _note_save(self, seconds: float) -> None:
        if self._deadline:
            self._deadline.note_save(seconds)

    def _job_end(self) -> float:
        """The time until which a stop may wait for storage."""
        return self._known_deadline.end if self._known_deadline and self._interruptions.reason else math.inf

    def _is_stopping(self) -> bool:
        """For calls that cut the script's work short if it should stop, which leaves the run unfinished."""
        if self._interruptions.reason:
            self.acknowledge_preemption_signal()
        return bool(self._interruptions.reason)

    @property
    def _was_told(self) -> bool:
        """Whether the script has learnt of a stop request in any way, and so may have left work undone."""
        return bool(self._acknowledged) or self._answered_true or self._signals.reached_script

    def _begin_leaving(self, is_orderly: bool, has_master: bool) -> None:
        """Stop signals from interrupting the script from now on, except for a second Ctrl-C."""
        self._signals.graceful = True
        self._signals.note_missed()
        # With `auto_ack=False`, a master expects the script itself to acknowledge.
        was_told = self._signals.reached_script if has_master else self._was_told
        if is_orderly and was_told and not self._acknowledged:
            self.acknowledge_preemption_signal()
