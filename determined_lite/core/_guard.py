"""Ties `core.Guard` to a context. Any rank can trip the guard, and the chief then ends the attempt."""

from collections.abc import Callable, Mapping
from typing import Any

from determined_lite import errors
from determined_lite._internal.backends.base import Backend
from determined_lite._internal.backends.supervision import note_error, note_going_back
from determined_lite._internal.checkpoint import going_back
from determined_lite._internal.checkpoint.registry import RunRegistry
from determined_lite._internal.health.guard import Guard
from determined_lite._internal.health.monitor import History, Trip
from determined_lite._internal.ranks.process_groups import ProcessGroups
from determined_lite._internal.state.loading import finding
from determined_lite._internal.stopping.interruptions import Interruptions
from determined_lite._internal.stopping.permanent import is_permanent, permanent

_TOPIC = "divergence"

# What a start takes from the record: the guard's history, and each loader's skips.
_Start = tuple[History | None, dict[str, list[list[int]]]]


class GuardContext:
    """A run that has skipped batches keeps skipping them, so this exists with no `guard` too."""

    def __init__(
        self, guard: Guard | None, backend: Backend, groups: ProcessGroups, interruptions: Interruptions
    ) -> None:
        self.guard = guard
        self.error: errors.Diverged | None = None  # on the chief, once the guard has tripped
        self._registry, self._monitor = backend.registry, backend.registry.monitor
        self._groups, self._interruptions = groups, interruptions
        self._trip: Trip | None = None
        self.has_told_chief = self._is_settled = False
        if guard is not None:
            self._monitor.arm(guard, groups.world.rank, self._note_trip)
            if groups.world.rank == 0:
                groups.on_message(lambda message: self._note_trip(Trip(*message["trip"])), _TOPIC)

    def start(self) -> None:
        """For a script that restores its own files. `resume()` does this again, with the loaders."""
        if self.guard and self._groups.world.rank == 0:
            self._monitor.restore(self._read_start()[0], {})

    def note_resumed(self, state: Mapping[str, Any]) -> None:
        """All ranks call this together."""
        history, skips = self._groups.world.run_on_chief("checkpoint.resume()", self._read_start)
        loaders = finding.loaders_in(state) if self.guard or skips else {}
        for name, loader in loaders.items():
            loader._skips.ranges = skips.get(name, ())
        if self.guard:
            self._monitor.restore(history, loaders)

    def note_end(self) -> None:
        """The script has trained to its end."""
        self._monitor.note_end()
        if self._groups.world.size == 1:  # Otherwise another rank may have reported the metric.
            self._monitor.warn_if_blind()

    def settle(self, alert: Callable[[str, str, str], None]) -> None:
        """On the chief, once saves have ended: log the way back, and let the error say what it is."""
        if self._trip is None or self.error is None or self.guard is None or self._is_settled:
            return
        self._is_settled, registry, trip = True, self._registry, self._trip
        if isinstance(registry, RunRegistry):
            reached = max(self._monitor.last_step or 0, trip.step or 0)
            outcome = going_back.go_back(registry.attempt, registry.reader, self.guard, trip, reached)
            self.error.args = outcome.args
            if is_permanent(outcome):
                note_error(permanent(self.error))
            else:
                note_going_back()
        alert("The run has diverged", str(self.error), "error")

    def _read_start(self) -> _Start:
        if not isinstance(registry := self._registry, RunRegistry):
            return None, {}
        state, base = registry.attempt.log.state, registry.attempt.entry.base
        history = going_back.read_history(registry.reader, base.uuid) if self.guard and base else None
        commit = state.checkpoints.get(base.uuid) if self.guard and base else None
        # The attempt that saved it was killed before it could go back, or had no guard.
        if commit and commit.unhealthy and (not history or history["has_tripped"]):
            onset = history["detector"]["onset"] if history else None
            cause = f"The checkpoint of step {commit.step} is unhealthy: {commit.unhealthy}"
            self._note_trip(Trip(cause, commit.step if onset is None else onset, False, history))
        return history, state.about.get("skips", {})

    def _note_trip(self, trip: Trip) -> None:
        if self._groups.world.rank != 0:
            if not self.has_told_chief:
                self.has_told_chief = True
                cause = f"On rank {self._groups.world.rank}, {trip.cause}"
                self._groups.send_to_chief({"trip": trip._replace(cause=cause)}, _TOPIC)
        elif self._trip is None:
            self._trip, self.error = trip, errors.Diverged(f"{trip.cause}.")
            self._interruptions.fail(self.error)
