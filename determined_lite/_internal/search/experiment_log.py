"""An experiment's log, with one method for each kind of entry. No other module writes to it.

Each method decides on the replayed state. If another process appends first, it reads that entry and
decides again, as a run's log does.
"""

from collections.abc import Callable, Container
from typing import Any

from determined_lite import errors
from determined_lite._internal.record.log.append_log import Entry, Log
from determined_lite._internal.search import names
from determined_lite._internal.search.log import entries
from determined_lite._internal.search.log.entries import Checks, ExperimentEntry
from determined_lite._internal.search.log.state import ExperimentState, OpenTrial
from determined_lite._internal.search.plan import Plan
from determined_lite._internal.search.searchers import asha
from determined_lite._internal.search.searchers.space import Point
from determined_lite._internal.storage.store import ObjectStore

Proposal = Callable[[ExperimentState], ExperimentEntry | None]
# It returns the caller's trial, and raises if the caller no longer holds it.
Fence = Callable[[ExperimentState], OpenTrial]


class ExperimentLog(Log[ExperimentState]):
    """A later removal raises `Superseded`, so that no worker joins a new experiment of the same name."""

    def __init__(
        self, store: ObjectStore, name: str, *, exclusive: bool = True, outlives_removal: bool = False
    ) -> None:
        self.name = name
        self._is_fenced = False  # Opening replays the removals of earlier experiments.
        super().__init__(
            store,
            names.prefix(name),
            ExperimentState,
            exclusive=exclusive,
            check=self._check_entry,
            formats=entries.FORMATS,
        )
        self._is_fenced = not outlives_removal

    def set_plan(self, choose: Callable[[ExperimentState], tuple[Plan, dict[str, Any]] | None]) -> None:
        """`choose` returns the plan and what is known about the experiment, or None if neither changes."""

        def propose(state: ExperimentState) -> entries.Plan | None:
            if (chosen := choose(state)) is None:
                return None
            plan, about = chosen
            return {"type": "plan", "plan": plan._asdict(), "about": about}

        self.append(propose)

    def try_again(self, *, was_corrected: bool) -> bool:
        """Give the experiment another try if it has failed, or if its file was corrected.

        The runs of a script that did not fit its search are useless, unless only the file was wrong.
        """

        def propose(state: ExperimentState) -> entries.AnotherTry | None:
            if not (was_corrected or state.has_failed):
                return None
            if "hparams" in state.faults or (state.faults and not was_corrected):
                return entries.Restart(type="restart")
            if was_corrected or state.has_no_result:
                return entries.Retry(type="retry")
            return entries.Reopen(type="reopen") if state.errors else None

        return self.append(propose)

    def take(
        self,
        worker: dict[str, Any],
        gone: Container[str],
        choose_point: Callable[[ExperimentState, int], Point],
        is_asked_to_stop: Callable[[], bool],
    ) -> OpenTrial | None:
        """Claim an interrupted trial, else create one if there is room. `gone` has dead workers' ids."""
        number = 0

        def propose(state: ExperimentState) -> entries.Claim | entries.Create | None:
            nonlocal number
            if is_asked_to_stop():
                return None
            for number, trial in state.open.items():
                if trial.worker is None or trial.worker["id"] in gone:
                    return entries.Claim(type="claim", trial=number, worker=worker)
            if (bracket := state.bracket_with_room()) is None:
                return None
            number = state.created + 1
            point = choose_point(state, number)
            return entries.Create(type="create", trial=number, bracket=bracket, point=point, worker=worker)

        with self.lock:
            return self.state.open[number] if self._read_and_append(propose) else None

    def release(self, trial: OpenTrial) -> bool:
        """Leave an unfinished trial to the next worker. Returns False if another has already taken it."""
        entry = entries.Release(type="release", trial=trial.number)
        return self._read_and_append(lambda state: entry if _is_current(state, trial) else None)

    def enter_rung(
        self, own: Fence, time: float, steps_completed: int, value: float | None, best: float | None
    ) -> None:
        """Record the trial's score at its next rung, if `time` reaches that, and whether it stops there."""

        def propose(state: ExperimentState) -> entries.Rung | None:
            trial = own(state)
            rung, times = len(trial.scores), state.times_of(trial)
            if trial.stopped_at is not None or time < times[rung]:
                return None
            earlier = state.rungs[trial.bracket][rung]
            passes = asha.passes_rung(earlier, state.plan.score(value), state.plan.divisor)
            stopped_at = None if passes and rung + 1 < len(times) else steps_completed
            return entries.Rung(
                type="rung", trial=trial.number, value=value, best=best, stopped_at=stopped_at
            )

        self._read_and_append(propose)

    def note_best(self, own: Fence, best: float | None) -> None:
        def propose(state: ExperimentState) -> entries.Best | None:
            trial = own(state)
            improves = state.plan.score(best) < state.plan.score(trial.best)
            return {"type": "best", "trial": trial.number, "best": best} if improves else None

        self._read_and_append(propose)

    def note_warning(self, own: Fence, kind: str, text: str) -> None:
        def propose(state: ExperimentState) -> entries.ScriptWarning | None:
            own(state)
            return None if kind in state.warnings else {"type": "warning", "kind": kind, "text": text}

        self._read_and_append(propose)

    def end(
        self, trial: OpenTrial, outcome: str, checks: Checks, error: str | None
    ) -> tuple[OpenTrial, str] | None:
        """Returns the trial as it last was and its outcome, or None if another worker has taken it."""
        ended = trial, outcome

        def propose(state: ExperimentState) -> entries.End | None:
            nonlocal ended
            if not _is_current(state, trial):
                return None
            last = state.open[trial.number]
            ended = last, "stopped" if outcome == "completed" and state.was_stopped_early(last) else outcome
            return {
                "type": "end",
                "trial": trial.number,
                "outcome": ended[1],
                "checks": checks,
                "error": error,
            }

        return ended if self._read_and_append(propose) else None

    def finish(self, checkpoint: dict[str, Any] | None, deleted: int, *, at_length: int) -> None:
        """Record the result, unless the log has grown beyond the length at which it was worked out."""
        entry = entries.Finish(type="finish", finish={"checkpoint": checkpoint, "deleted": deleted})
        self._read_and_append(lambda _: entry if self.length == at_length else None)

    def request_stop(self) -> bool:
        """Ask the workers to stop. False if the experiment has ended."""

        def propose(state: ExperimentState) -> entries.Stop | None:
            if not state.about or state.is_over:
                return None
            return {"type": "stop", "holders": [worker["holder"] for worker in state.workers]}

        return self.append(propose)

    def remove(self, *, at_length: int) -> bool:
        """False if the log has grown beyond the length at which the removal was planned."""
        return self.append(lambda _: entries.Remove(type="remove") if self.length == at_length else None)

    def _read_and_append(self, propose: Proposal) -> bool:
        with self.lock:
            self.refresh()
            return self.append(propose)

    def _check_entry(self, state: ExperimentState, entry: Entry) -> None:
        state.check(entry)
        if self._is_fenced and entry["type"] == "remove":
            raise errors.Superseded(f"Experiment {self.name!r} has been removed from {self.store.url}.")


def _is_current(state: ExperimentState, trial: OpenTrial) -> bool:
    now = state.open.get(trial.number)
    return now is not None and (now.claims, now.worker) == (trial.claims, trial.worker)
