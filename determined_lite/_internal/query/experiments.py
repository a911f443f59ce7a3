"""A search as other processes see it. It needs only the search's name."""

import copy
from typing import Any

from determined_lite import errors
from determined_lite._internal.checkpoint import names as checkpoint_names
from determined_lite._internal.query.checkpoints import Checkpoint
from determined_lite._internal.query.runs import Run, open_run
from determined_lite._internal.record.damage.salvage import read_log
from determined_lite._internal.record.runs import lookup
from determined_lite._internal.search import management, names, retention
from determined_lite._internal.search.experiment_log import ExperimentLog
from determined_lite._internal.search.log.state import ExperimentState
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.storage.store import ObjectStore


class Experiment:
    """A search, as its storage describes it at the time of each call.

    Attributes:
        name: The experiment's name.
        url: A name for it that includes its storage.
    """

    def __init__(self, store: ObjectStore, name: str) -> None:
        self.name = name
        self.url = checkpoint_names.url(store, name)
        self._store = store
        self._log = ExperimentLog(store, name, outlives_removal=True)
        if not self._log.state.about:
            raise management.unknown(store, name)

    @property
    def state(self) -> str:
        """One of completed, failed and unfinished."""
        state = self._state()
        return "completed" if state.finish else "failed" if state.has_failed else "unfinished"

    @property
    def config(self) -> dict[str, Any]:
        """The experiment file's settings, with secrets masked."""
        return dict(copy.deepcopy(self._state().about["config"]))

    @property
    def metric(self) -> str:
        """The validation metric that ranks the trials."""
        return self._state().plan.metric

    @property
    def best(self) -> Run | None:
        """The winner among the trials that have ended, or None if there is none."""
        state = self._state()
        if not state.leaders or state.faults:
            return None
        return open_run(names.run_name(self.name, state.leaders[0].number), self._store)

    @property
    def best_value(self) -> float | None:
        """The winner's best value of the metric."""
        state = self._state()
        return state.leaders[0].best if state.leaders and not state.faults else None

    @property
    def best_checkpoint(self) -> Checkpoint | None:
        """The winner's best checkpoint, if it has one."""
        best = self.best
        found = best and retention.best_checkpoint(self._store, best.name, self._log.state.plan)
        return (
            next((it for it in best.checkpoints() if it.uuid == found["uuid"]), None)
            if best and found
            else None
        )

    def trials(self) -> list[Run]:
        """The trials' runs, in the order of their numbers."""
        skipped = self._state().skipped  # These ran before a restart, and do not count.
        runs = [run for run in management.trial_runs(self._store, self.name) if _number(run) > skipped]
        return lookup.for_each(self._store, lambda run: Run(run, read_log(self._store, run)), runs)

    def _state(self) -> ExperimentState:
        self._log.refresh()
        if not self._log.state.about:
            raise errors.RunNotFound(f"Experiment {self.name!r} has been removed from {self._store.url}.")
        return self._log.state

    def __repr__(self) -> str:
        return f"Experiment({self.name!r})"


def _number(run: str) -> int:
    return int(run.rpartition("-")[2])


def open_experiment(name: str, checkpoint_storage: Any = None) -> Experiment:
    """The search with this name or URL. This writes nothing, and needs no experiment file.

    Raises:
        RunNotFound: The storage has no such experiment.
    """
    return Experiment(*checkpoint_names.split_url(open_store(checkpoint_storage), name))
