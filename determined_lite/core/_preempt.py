"""`ctx.preempt`: whether to save and stop."""

import enum
from collections.abc import Callable

from determined_lite.backends._stop import Interruptions, StopReason
from determined_lite.core._signals import StopSignals
from determined_lite.ranks._team import Team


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
        self, team: Team, mode: PreemptMode, interruptions: Interruptions, acknowledge: Callable[[], None]
    ) -> None:
        self._team = team
        self._mode = mode
        self._interruptions = interruptions
        self._acknowledge = acknowledge
        self._signals = StopSignals(interruptions)
        self._started = False
        self._votes = mode is PreemptMode.WorkersAskChief and team.world.size > 1
        self._may_ask = False
        self._longest_save = 0.0
        self._acknowledged = StopReason.NONE

    def start(self) -> "PreemptContext":
        """Begin to handle signals. Entering the context does this."""
        if not self._started:
            self._started = True
            self._signals.install()
        return self

    def close(self) -> None:
        """Put back the signal handlers from before `start()`. Leaving the context does this."""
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
            auto_ack: Call `acknowledge_preemption_signal()` on the first true answer.
        """
        if not self._may_ask:
            self._begin_asking()
        interruptions = self._interruptions
        interruptions.raise_pending()
        if self._votes:
            agreed = self._team.world.maximum("should_preempt()", interruptions.reason)
            if not agreed:
                return False
            interruptions.request_stop(agreed)
        elif not interruptions.reason:
            return False
        if auto_ack:
            self.acknowledge_preemption_signal()
        return True

    def acknowledge_preemption_signal(self) -> None:
        """Say that the script leaves because it was asked to, so that the run counts as unfinished."""
        if not self._acknowledged:
            self._acknowledge()
        self._acknowledged = self._interruptions.reason or StopReason.SIGNAL

    def _begin_asking(self) -> None:
        if not self._started:
            raise RuntimeError("should_preempt() needs a started context: use `with core.init() as ctx:`")
        if self._mode is PreemptMode.ChiefOnly and self._team.world.rank != 0:
            raise RuntimeError(
                f"Rank {self._team.world.rank} called should_preempt(), but with PreemptMode.ChiefOnly only "
                "rank 0 may. Use PreemptMode.WorkersAskChief to ask on every rank."
            )
        self._may_ask = self._signals.graceful = True

    def _note_save(self, seconds: float) -> None:
        self._longest_save = max(self._longest_save, seconds)

    def _shield(self) -> None:
        """From now on a signal does not interrupt, except a second Ctrl-C."""
        self._signals.graceful = True
