"""A trial's side of an experiment's log."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.search.experiment_log import ExperimentLog
from determined_lite._internal.search.log.state import ExperimentState, OpenTrial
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
        self._log = ExperimentLog(store, spec.experiment, exclusive=spec.exclusive)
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

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        with self._log.lock:
            yield
            self.trial = self._own(self._log.state)

    def is_due(self, time: float) -> bool:
        """Whether `time` reaches a rung at which this trial has no score yet."""
        return self.trial.stopped_at is None and time >= self.rungs[len(self.trial.scores)]

    def enter_rungs(self, time: float, steps_completed: int, value: float | None, best: float | None) -> None:
        """Record the score at each rung that `time` reaches, until one stops the trial."""
        while self.is_due(time):
            with self._writing():
                self._log.enter_rung(self._own, time, steps_completed, value, best)

    def note_best(self, best: float | None) -> None:
        if self.plan.score(best) < self.plan.score(self.trial.best):
            with self._writing():
                self._log.note_best(self._own, best)

    def note_warning(self, kind: str, text: str) -> None:
        if kind not in self._log.state.warnings:
            with self._writing():
                self._log.note_warning(self._own, kind, text)

    def experiment_best(self) -> float | None:
        self._log.refresh()
        return self._log.state.best
