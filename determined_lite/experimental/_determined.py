"""The client's entry point: it finds experiments, trials, checkpoints and models in one storage."""

import itertools
import logging
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from determined_lite import errors
from determined_lite._internal.backends.master.errors import APIException, NotFoundException
from determined_lite._internal.backends.supervision import LaunchConfig
from determined_lite._internal.checkpoint import names
from determined_lite._internal.checkpoint.catalog import Catalog
from determined_lite._internal.query import models
from determined_lite._internal.query.runs import list_runs
from determined_lite._internal.record import ids
from determined_lite._internal.record.models.model_log import model_names
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import lookup
from determined_lite._internal.schedulers import determined
from determined_lite._internal.search import management
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.util.spelling import did_you_mean
from determined_lite.constants import TRAINING, VALIDATION
from determined_lite.experimental import _support
from determined_lite.experimental._enums import (
    ExperimentSortBy,
    ExperimentState,
    ModelSortBy,
    OrderBy,
    TrialSortBy,
)
from determined_lite.experimental._experiment import Experiment, trial_key
from determined_lite.experimental._support import NO_PLACES, NO_USERS, NeedsMaster
from determined_lite.experimental._trial import Trial
from determined_lite.experimental.checkpoint import Checkpoint
from determined_lite.experimental.metrics import TrialMetrics
from determined_lite.experimental.model import Model

logger = logging.getLogger(__name__)


class Determined:
    """Determined's client, reading a storage in place of a master.

    Wherever a call takes an id, the name of the run, search or model works too. What is not found raises
    `common.api.errors.NotFoundException`.

    Args:
        master: It is not contacted. Nor are `user`, `password` and the certificate's settings used.
        checkpoint_storage: The storage, as for `core.init()`. Under `det-lite run` the default is the job's.
    """

    def __init__(
        self,
        master: str | None = None,
        user: str | None = None,
        password: str | None = None,
        cert_path: str | None = None,
        cert_name: str | None = None,
        noverify: bool = False,
        *,
        checkpoint_storage: Any = None,
    ) -> None:
        if checkpoint_storage is None and determined.find_task():
            raise errors.Error(
                "This client reads a storage, and cannot ask the cluster's master: use the `determined` "
                "package's, or give checkpoint_storage=."
            )
        if checkpoint_storage is None and (job := LaunchConfig.received()):
            checkpoint_storage = job.storage or job.known_storage
        self._store = open_store(checkpoint_storage)
        if master:
            logger.warning("The client reads %s, and contacts no master.", self._store.url)

    def get_trial(self, trial_id: int | str) -> Trial:
        """The run with this id, name or URL."""
        name = self._name(trial_id, "trial", lambda: lookup.run_names(self._store))
        with _support.finding():
            return Trial(names.find_run(self._store, name, whole=True)[1], Experiment.of_run)

    def get_experiment(self, experiment_id: int | str) -> Experiment:
        """The search with this id or name, or the run outside any search."""
        searches = management.experiment_names(self._store)
        if searches_found := _matching(experiment_id, searches):
            return Experiment(self._store, _only(experiment_id, searches_found), None)
        if runs_found := _matching(experiment_id, lookup.run_names(self._store)):
            log = Catalog(self._store).log(name := _only(experiment_id, runs_found))
            if log.state.attempts and ids.experiment_of(name, log.state.about) == name:
                return Experiment(self._store, name, [log])
        groups = self._groups(searches)  # Only this opens every run.
        if not (found := _matching(experiment_id, groups)):
            raise self._unknown(experiment_id, "experiment", [*searches, *groups])
        return Experiment(self._store, key := _only(experiment_id, found), groups[key])

    def list_experiments(
        self,
        sort_by: ExperimentSortBy | None = None,
        order_by: OrderBy | None = None,
        experiment_ids: list[int] | None = None,
        labels: list[str] | None = None,
        users: list[str] | None = None,
        states: list[ExperimentState] | None = None,
        name: str | None = None,
        project_id: int | None = None,
    ) -> list[Experiment]:
        """The searches and the other runs, oldest first. `name` is a part of the name, in any case."""
        if users or project_id is not None:
            raise _support.master_error("Filtering by user or project", "use one storage for each")
        searches = management.experiment_names(self._store)
        known = {**dict.fromkeys(searches), **self._groups(searches)}
        keys = [key for key in known if not experiment_ids or ids.id_of(key) in experiment_ids]
        found = [
            it
            for it in lookup.for_each(self._store, lambda key: Experiment(self._store, key, known[key]), keys)
            if it.labels.issuperset(labels or ()) and (name or "").lower() in it.name.lower()
            if not states or it.state in states or (ExperimentState.ACTIVE in states and _is_running(it))
        ]
        return _support.ordered(found, _experiment_key(sort_by or ExperimentSortBy.ID), order_by)

    def _groups(self, searches: Sequence[str]) -> dict[str, list[RunLog]]:
        groups: dict[str, list[RunLog]] = {}
        for run in list_runs(self._store):
            if (key := ids.experiment_of(run.name, run._log.state.about)) not in searches:
                groups.setdefault(key, []).append(run._log)
        return groups

    def get_checkpoint(self, uuid: str) -> Checkpoint:
        """The checkpoint with this id, or with a name such as `RUN@best` or `MODEL:3`."""
        with _support.finding():
            store, manifest = names.locate(Catalog(self._store), uuid, prefer="state")
        catalog = Catalog(store)
        return Checkpoint(catalog, manifest.uuid, catalog.log(manifest.run) if manifest.run else None)

    def iter_trials_metrics(self, trial_ids: list[int], group: str) -> Iterable[TrialMetrics]:
        """The metrics of one group, trial after trial."""
        trials = [self.get_trial(trial_id) for trial_id in trial_ids]
        return itertools.chain.from_iterable(trial.iter_metrics(group) for trial in trials)

    stream_trials_metrics = iter_trials_metrics

    def stream_trials_training_metrics(self, trial_ids: list[int]) -> Iterable[TrialMetrics]:
        return self.iter_trials_metrics(trial_ids, TRAINING)

    def stream_trials_validation_metrics(self, trial_ids: list[int]) -> Iterable[TrialMetrics]:
        return self.iter_trials_metrics(trial_ids, VALIDATION)

    def create_model(
        self,
        name: str,
        description: str | None = "",
        metadata: dict[str, Any] | None = None,
        labels: list[str] | None = None,
        workspace_name: str | None = None,
    ) -> Model:
        """Add a model to the registry. A name that is in use raises `APIException`."""
        if (log := models.create(self._store, name, description or "", metadata, labels or ())) is None:
            raise APIException(f"Model {name!r} already exists in {self._store.url}. Use get_model().", 409)
        return Model(log)

    def get_model(self, identifier: str | int) -> Model:
        """The model with this name or id."""
        name = self._name(identifier, "model", lambda: model_names(self._store))
        with _support.finding():
            return Model(models.open_model(*names.split_url(self._store, name)))

    def get_model_by_id(self, model_id: int) -> Model:
        return self.get_model(model_id)

    def list_models(
        self,
        sort_by: ModelSortBy = ModelSortBy.NAME,
        order_by: OrderBy = OrderBy.ASCENDING,
        name: str | None = None,
        description: str | None = None,
        model_id: int | None = None,
        workspace_names: list[str] | None = None,
        workspace_ids: list[int] | None = None,
    ) -> list[Model]:
        """The models. `name` is a whole name and `description` a part of one, both in any case."""
        if workspace_names or workspace_ids:
            raise _support.master_error("Filtering by workspace", NO_PLACES)
        found = [
            it
            for it in map(Model, models.list_models(self._store))
            if (name or it.name).lower() == it.name.lower() and model_id in (None, it.model_id)
            if (description or "").lower() in it.description.lower()
        ]
        keys: dict[ModelSortBy, Callable[[Model], Any]] = {
            ModelSortBy.DESCRIPTION: lambda it: it.description,
            ModelSortBy.CREATION_TIME: lambda it: it.creation_time,
            ModelSortBy.LAST_UPDATED_TIME: lambda it: it.last_updated_time,
            ModelSortBy.NUM_VERSIONS: lambda it: len(it._log.state.versions),
        }
        return _support.ordered(found, keys.get(ModelSortBy(sort_by), lambda it: it.name), order_by)

    get_models = list_models

    def get_model_labels(self) -> list[str]:
        """The labels of all models, the most used first."""
        labels = [label for model in self.list_models() for label in model.labels]
        return sorted(dict.fromkeys(labels), key=labels.count, reverse=True)

    def _name(self, given: int | str, what: str, listed: Callable[[], Sequence[str]]) -> str:
        if isinstance(given, str) and not given.isdecimal():
            return given
        if not (found := _matching(given, listed())):
            raise self._unknown(given, what, ())
        return _only(given, found)

    def _unknown(self, given: int | str, what: str, known: Sequence[str]) -> NotFoundException:
        hint = did_you_mean(str(given), known) or "`det-lite show NAME` prints ids, and names work too."
        return NotFoundException(f"There is no {what} {given!r} in {self._store.url}. {hint}")

    create_experiment = NeedsMaster("start it with `det-lite run FILE`, and then call get_experiment(NAME)")
    get_workspace = NeedsMaster(NO_PLACES)
    list_workspaces = NeedsMaster(NO_PLACES)
    create_workspace = NeedsMaster(NO_PLACES)
    delete_workspace = NeedsMaster(NO_PLACES)
    create_user = NeedsMaster(NO_USERS)
    get_user_by_id = NeedsMaster(NO_USERS)
    get_user_by_name = NeedsMaster(NO_USERS)
    get_session_username = NeedsMaster(NO_USERS)
    list_users = NeedsMaster(NO_USERS)
    whoami = NeedsMaster(NO_USERS)
    logout = NeedsMaster(NO_USERS)
    list_oauth_clients = NeedsMaster(NO_USERS)
    add_oauth_client = NeedsMaster(NO_USERS)
    remove_oauth_client = NeedsMaster(NO_USERS)


def _matching(given: int | str, known: Iterable[str]) -> list[str]:
    """Ids often arrive as text, from arguments or variables. A name comes first."""
    if isinstance(given, str) and (given in known or not given.isdecimal()):
        return [given] if given in known else []
    number = int(given) if isinstance(given, str) else operator.index(given)
    return [name for name in known if ids.id_of(name) == number]


def _only(given: int | str, found: Sequence[str]) -> str:
    if len(found) > 1:
        raise ValueError(f"{' and '.join(map(repr, found))} happen to share the id {given}. Give the name.")
    return found[0]


def _is_running(experiment: Experiment) -> bool:
    return experiment.state is ExperimentState.RUNNING


def _experiment_key(sort_by: ExperimentSortBy) -> Callable[[Experiment], Any]:
    def of_trials(combine: Callable[[list[Any]], Any], by: TrialSortBy) -> Callable[[Experiment], Any]:
        def key(experiment: Experiment) -> Any:
            logs = experiment._logs()
            found = [value for value in map(trial_key(by, logs), logs) if value is not None]
            return combine(found) if found else None

        return key

    keys: dict[ExperimentSortBy, Callable[[Experiment], Any]] = {
        ExperimentSortBy.ID: of_trials(min, TrialSortBy.START_TIME),
        ExperimentSortBy.START_TIME: of_trials(min, TrialSortBy.START_TIME),
        ExperimentSortBy.END_TIME: of_trials(max, TrialSortBy.END_TIME),
        ExperimentSortBy.CHECKPOINT_SIZE: of_trials(sum, TrialSortBy.CHECKPOINT_SIZE),
        ExperimentSortBy.SEARCHER_METRIC_VAL: of_trials(min, TrialSortBy.BEST_VALIDATION_METRIC),
        ExperimentSortBy.CHECKPOINT_COUNT: lambda it: sum(len(log.state.checkpoints) for log in it._logs()),
        ExperimentSortBy.NUM_TRIALS: lambda it: len(it._logs()),
        ExperimentSortBy.NAME: lambda it: it.name,
        ExperimentSortBy.DESCRIPTION: lambda it: it.description,
        ExperimentSortBy.STATE: lambda it: it.state.value,
        ExperimentSortBy.PROGRESS: lambda it: it.progress,
    }
    if sort_by not in keys:
        raise _support.master_error(f"Sorting by {sort_by}", "sort by something that a storage records")
    return keys[sort_by]
