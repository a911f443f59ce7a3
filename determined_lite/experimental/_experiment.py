"""An experiment as Determined's client gives it: a search, the trials of a `core_v2` id, or a single run."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

from determined_lite import errors
from determined_lite._internal.query import annotations, experiments, overview
from determined_lite._internal.query.runs import list_runs
from determined_lite._internal.record import ids
from determined_lite._internal.record.lease import configured_lease
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.search import management
from determined_lite._internal.search.experiment_log import ExperimentLog
from determined_lite._internal.search.plan import stored_config
from determined_lite._internal.storage.store import ObjectStore
from determined_lite.constants import VALIDATION
from determined_lite.experimental import _support, checkpoint
from determined_lite.experimental._enums import (
    CheckpointSortBy,
    ExperimentState,
    OrderBy,
    TrialSortBy,
    TrialState,
)
from determined_lite.experimental._support import NeedsMaster
from determined_lite.experimental._trial import Trial, state_of
from determined_lite.experimental.checkpoint import Checkpoint

_ANNOTATE = "tag, name and describe its runs with `det-lite annotate`"
# Without a search, an experiment has the first of these states that one of its trials has.
_PRECEDENCE = ("RUNNING", "PAUSED", "COMPLETED", "CANCELED", "ERROR")


class Experiment:
    """A search, or a run outside any. Its attributes are as of the last `reload()`.

    Attributes:
        id: The `experiment_id` that its scripts see in `info.trial`.
        name: Its name.
        config: The experiment file's settings, with secrets masked. A single run gets the same keys.
        description: Its description, or a single run's note.
        labels: Its labels, or a single run's tags.
        state: An `ExperimentState`.
    """

    archived, notes, project_id, workspace_id = False, "", None, None

    def __init__(self, store: ObjectStore, key: str, runs: list[RunLog] | None) -> None:
        """`key` is the name from which its id follows. `runs` is None for a search."""
        self.id = ids.id_of(key)
        self._store, self._key, self._runs = store, key, runs or []
        self._search = experiments.Experiment(store, key) if runs is None else None
        self._describe()

    @classmethod
    def of_run(cls, log: RunLog) -> "Experiment":
        about, key = log.state.about, ids.experiment_of(log.name, log.state.about)
        if about.get("experiment") and ExperimentLog(log.store, key).state.about:
            return cls(log.store, key, None)
        return cls(log.store, key, [log] if key == log.name else _runs_of(log.store, key))

    def _describe(self) -> None:
        self.state = self._search_state(self._search) if self._search else self._state_of_runs()
        self.config = (
            stored_config(self._search._state().about) if self._search else _support.config_of(self._runs[0])
        )
        self.name: str = self.config.get("name") or self._key
        self.description: str = self.config.get("description") or ""
        self.labels = set(self.config.get("labels") or ())

    def _state_of_runs(self) -> ExperimentState:
        states = {state_of(log).name for log in self._runs}
        return ExperimentState[min(states, key=_PRECEDENCE.index)]

    def _search_state(self, search: experiments.Experiment) -> ExperimentState:
        if (state := search.state) != "unfinished":
            return ExperimentState.COMPLETED if state == "completed" else ExperimentState.ERROR
        if management.live_workers(self._store, self._key, search._log.state):
            return ExperimentState.RUNNING
        is_cancelled = search._log.state.stops and TrialState.CANCELED in map(state_of, self._logs())
        return ExperimentState.CANCELED if is_cancelled else ExperimentState.PAUSED

    def _logs(self) -> list[RunLog]:
        """Its trials as they are now, in the order of their creation."""
        with _support.finding():
            if self._search:
                return [run._log for run in self._search.trials()]
            if self._runs[0].name == self._key:
                self._runs[0].refresh()
            else:
                self._runs = _runs_of(self._store, self._key) or self._runs
        return self._runs

    def reload(self) -> None:
        """Read it again."""
        vars(self).pop("progress", None)
        if not self._search:
            self._logs()
        with _support.finding():
            self._describe()

    @functools.cached_property
    def progress(self) -> float:
        """From 0 to 1: the share of a search's trials that have ended, or else what the scripts reported."""
        if self.state is ExperimentState.COMPLETED:
            return 1.0
        if self._search:
            return self._search._log.state.done / self._search._log.state.plan.trials
        return sum(overview.overview(log.name, log).progress or 0 for log in self._runs) / len(self._runs)

    def wait(self, interval: float = 5.0) -> ExperimentState:
        """Wait until it has ended, and return its state. A crashed job gets one lease to restart.

        Raises:
            ValueError: It is unfinished, and nothing has worked on it for a lease.
        """
        last_alive = time.monotonic()
        while True:
            self.reload()
            is_final = self.state is ExperimentState.ERROR and self._search
            if is_final or self.state in (ExperimentState.COMPLETED, ExperimentState.CANCELED):
                return self.state
            if self.state is ExperimentState.RUNNING:
                last_alive = time.monotonic()
            elif time.monotonic() - last_alive >= configured_lease():
                if self.state is ExperimentState.ERROR:
                    return self.state
                raise ValueError(f"Experiment {self.name!r} is paused. Run its command again to continue it.")
            time.sleep(interval)

    def list_trials(
        self, sort_by: TrialSortBy = TrialSortBy.ID, order_by: OrderBy = OrderBy.ASCENDING
    ) -> list[Trial]:
        """Its trials, by default in the order of their creation."""
        logs = self._logs()
        ranked = _support.ordered(logs, trial_key(TrialSortBy(sort_by), logs), order_by)
        return [Trial(log, self.of_run) for log in ranked]

    get_trials = list_trials

    def iter_trials(
        self,
        sort_by: TrialSortBy = TrialSortBy.ID,
        order_by: OrderBy = OrderBy.ASCENDING,
        limit: int | None = None,
    ) -> Iterator[Trial]:
        return iter(self.list_trials(sort_by, order_by))  # In Determined, `limit` is only the size of a page.

    def await_first_trial(self, interval: float = 0.1) -> Trial:
        """Wait until it has a trial, and return the first."""
        while not (logs := self._logs()):
            self.reload()
            if self.state is ExperimentState.ERROR:
                raise errors.RunNotFound(f"Experiment {self.name!r} failed before any trial began a run.")
            time.sleep(interval)
        return Trial(logs[0], self.of_run)

    def list_checkpoints(
        self,
        sort_by: str | CheckpointSortBy | None = None,
        order_by: OrderBy | None = None,
        max_results: int | None = None,
    ) -> list[Checkpoint]:
        """The checkpoints of all its trials, by default best first."""
        return checkpoint.of_runs(self._logs(), sort_by, order_by)[: max_results or None]

    def top_checkpoint(self, sort_by: str | None = None, smaller_is_better: bool | None = None) -> Checkpoint:
        """Its best checkpoint."""
        return self.top_n_checkpoints(1, sort_by, smaller_is_better)[0]

    def top_n_checkpoints(
        self, limit: int, sort_by: str | None = None, smaller_is_better: bool | None = None
    ) -> list[Checkpoint]:
        """The best checkpoint of each of its `limit` best trials."""
        return checkpoint.best_of_each(self._logs(), sort_by, smaller_is_better)[:limit]

    def cancel(self) -> None:
        """Ask its jobs to save and end, as `det-lite stop` does."""
        if self._search:
            management.StoredExperiment(self._store, self._key).request_stop()
        for log in () if self._search else self._logs():
            annotations.writable(log).request_stop()

    kill = cancel

    activate = NeedsMaster("run the experiment's command again to continue it")
    pause = NeedsMaster("call cancel(), and run the experiment's command again to continue it")
    delete = NeedsMaster("use `det-lite gc --remove`")
    delete_tensorboard_files = NeedsMaster("`det-lite gc --remove` deletes them with their runs")
    download_code = NeedsMaster("`det-lite code RUN FOLDER` writes a trial's source")
    move_to_project = NeedsMaster(_support.NO_PLACES)
    get_pachyderm_config = NeedsMaster(_support.NO_PACHYDERM)
    archive = NeedsMaster(_ANNOTATE)
    unarchive = NeedsMaster(_ANNOTATE)
    set_name = NeedsMaster(_ANNOTATE)
    set_description = NeedsMaster(_ANNOTATE)
    set_notes = NeedsMaster(_ANNOTATE)
    add_label = NeedsMaster(_ANNOTATE)
    remove_label = NeedsMaster(_ANNOTATE)
    set_labels = NeedsMaster(_ANNOTATE)

    def __repr__(self) -> str:
        return f"Experiment(id={self.id}, name={self.name!r})"


def _runs_of(store: ObjectStore, key: str) -> list[RunLog]:
    return [run._log for run in list_runs(store) if ids.experiment_of(run.name, run._log.state.about) == key]


def trial_key(sort_by: TrialSortBy, logs: list[RunLog]) -> Callable[[RunLog], Any]:
    """Determined sorts by the searcher's metric so that ascending is best first, whatever its direction."""
    places, ranking = {log.name: place for place, log in enumerate(logs)}, _support.objective(logs)

    def summary(log: RunLog) -> overview.Overview:
        return overview.overview(log.name, log)

    def score(log: RunLog, *, is_latest: bool) -> float | None:
        if ranking is None:
            raise ValueError("Nothing says which metric ranks these trials. Give them core.Keep(metric=).")
        (metric, smaller_is_better), run = ranking, summary(log)
        if is_latest:
            value: float | None = run.metrics.get(VALIDATION, {}).get(metric)
        else:
            span = run.extremes.get(metric)
            value = span and (span.least if smaller_is_better else span.greatest)
        return value if value is None or smaller_is_better else -value

    keys: dict[TrialSortBy, Callable[[RunLog], Any]] = {
        TrialSortBy.START_TIME: lambda log: log.state.attempts[0].started,
        TrialSortBy.END_TIME: lambda log: log.state.attempts[-1].ended,
        TrialSortBy.STATE: lambda log: state_of(log).value,
        TrialSortBy.BEST_VALIDATION_METRIC: functools.partial(score, is_latest=False),
        TrialSortBy.LATEST_VALIDATION_METRIC: functools.partial(score, is_latest=True),
        TrialSortBy.BATCHES_PROCESSED: lambda log: summary(log).steps_completed,
        TrialSortBy.DURATION: lambda log: summary(log).updated - log.state.attempts[0].started,
        TrialSortBy.RESTARTS: lambda log: len(log.state.attempts),
        TrialSortBy.CHECKPOINT_SIZE: lambda log: sum(it.size for it in log.state.checkpoints.values()),
    }
    return keys.get(sort_by, lambda log: places[log.name])
