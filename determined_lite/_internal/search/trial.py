"""A trial's side of an experiment's log."""

from collections.abc import Callable
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.record.log.append_log import Entry
from determined_lite._internal.search import names
from determined_lite._internal.search.searchers import asha
from determined_lite._internal.search.state import ExperimentState, OpenTrial
from determined_lite._internal.storage.store import ObjectStore


class TrialSpec(NamedTuple):
    """What a worker tells a trial. It can hold secrets, so it never passes through storage."""

    experiment: str
    number: int
    claims: int
    seed: int
    hparams: dict[str, Any]
    config: dict[str, Any]
    warm_start: str | None
    max_length: tuple[str | None, int] | None  # the unit, and the length of its last operation
    gpu_uuids: list[str]
    exclusive: bool  # whether the storage honours create-only puts
    # How many of the trial's checkpoints the experiment may want at its end.
    keep_latest: int = 1
    keep_best: int = 1


class TrialLog:
    def __init__(self, store: ObjectStore, spec: TrialSpec) -> None:
        self._spec = spec
        self._log = names.open_log(store, spec.experiment, exclusive=spec.exclusive)
        self.plan = self._log.state.plan
        # The trial as last read while this worker still held it.
        self.trial = self._own(self._log.state)
        self.rungs = self._log.state.times_of(self.trial)

    def _own(self, state: ExperimentState) -> OpenTrial:
        trial = state.open.get(self._spec.number)
        if trial is None or trial.claims != self._spec.claims:
            raise errors.Superseded(
                f"Trial {self._spec.number} of experiment {self._spec.experiment!r} has ended, or another "
                "worker has taken it over."
            )
        return trial

    def _append(self, propose: Callable[[ExperimentState, OpenTrial], Entry | None]) -> bool:
        with self._log.lock:
            self._log.refresh()
            appended = self._log.append(lambda state: propose(state, self._own(state)))
            self.trial = self._own(self._log.state)
            return appended

    def is_due(self, time: float) -> bool:
        """Whether `time` reaches a rung at which this trial has no score yet."""
        return self.trial.stopped_at is None and time >= self.rungs[len(self.trial.scores)]

    def enter_rungs(self, time: float, steps_completed: int, value: float | None, best: float | None) -> None:
        """Record the score at each rung that `time` reaches, until one stops the trial."""

        def propose(state: ExperimentState, trial: OpenTrial) -> Entry | None:
            rung = len(trial.scores)
            if trial.stopped_at is not None or time < self.rungs[rung]:
                return None
            earlier = state.rungs[trial.bracket][rung]
            passes = asha.passes_rung(earlier, self.plan.score(value), self.plan.divisor)
            stopped_at = None if passes and rung + 1 < len(self.rungs) else steps_completed
            return {
                "type": "rung",
                "trial": trial.number,
                "value": value,
                "best": best,
                "stopped_at": stopped_at,
            }

        while self.is_due(time):
            self._append(propose)

    def note_best(self, best: float | None) -> None:
        def improves(trial: OpenTrial) -> bool:
            return self.plan.score(best) < self.plan.score(trial.best)

        if improves(self.trial):
            entry = {"type": "best", "trial": self._spec.number, "best": best}
            self._append(lambda state, trial: entry if improves(trial) else None)

    def note_warning(self, kind: str, text: str) -> None:
        if kind not in self._log.state.warnings:
            entry = {"type": "warning", "kind": kind, "text": text}
            self._append(lambda state, trial: None if kind in state.warnings else entry)

    def experiment_best(self) -> float | None:
        self._log.refresh()
        return self._log.state.best
