"""Determined's client. Each function is the `Determined` method of that name, on the storage of `login()`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from determined_lite.experimental._determined import Determined as Determined
from determined_lite.experimental._enums import (
    CheckpointSortBy as CheckpointSortBy,
    CheckpointState as CheckpointState,
    DownloadMode as DownloadMode,
    ExperimentSortBy as ExperimentSortBy,
    ExperimentState as ExperimentState,
    ModelSortBy as ModelSortBy,
    OrderBy as OrderBy,
    TrialSortBy as TrialSortBy,
    TrialState as TrialState,
)
from determined_lite.experimental._experiment import Experiment as Experiment
from determined_lite.experimental._trial import Trial as Trial
from determined_lite.experimental.checkpoint import Checkpoint as Checkpoint
from determined_lite.experimental.metrics import (
    TrainingMetrics as TrainingMetrics,
    TrialMetrics as TrialMetrics,
    ValidationMetrics as ValidationMetrics,
)
from determined_lite.experimental.model import Model as Model, ModelVersion as ModelVersion

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

CheckpointOrderBy = ExperimentOrderBy = ModelOrderBy = TrialOrderBy = OrderBy

_logged_in: Determined | None = None


def login(
    master: str | None = None,
    user: str | None = None,
    password: str | None = None,
    cert_path: str | None = None,
    cert_name: str | None = None,
    noverify: bool = False,
    *,
    checkpoint_storage: Any = None,
) -> None:
    """Choose the storage that this module's functions read. Without this call, it is the default one."""
    global _logged_in
    _logged_in = Determined(master, checkpoint_storage=checkpoint_storage)


def logout() -> None:
    """Go back to the default storage."""
    global _logged_in
    _logged_in = None


def _function(
    method: Callable[Concatenate[Determined, _Arguments], _Result],
) -> Callable[_Arguments, _Result]:
    @functools.wraps(method)
    def call(*arguments: _Arguments.args, **named: _Arguments.kwargs) -> _Result:
        return method(_logged_in or Determined(), *arguments, **named)

    signature = inspect.signature(method)
    vars(call)["__signature__"] = signature.replace(parameters=list(signature.parameters.values())[1:])
    return call


get_experiment = _function(Determined.get_experiment)
list_experiments = _function(Determined.list_experiments)
get_trial = _function(Determined.get_trial)
get_checkpoint = _function(Determined.get_checkpoint)
iter_trials_metrics = _function(Determined.iter_trials_metrics)
stream_trials_metrics = _function(Determined.stream_trials_metrics)
stream_trials_training_metrics = _function(Determined.stream_trials_training_metrics)
stream_trials_validation_metrics = _function(Determined.stream_trials_validation_metrics)
create_model = _function(Determined.create_model)
get_model = _function(Determined.get_model)
get_model_by_id = _function(Determined.get_model_by_id)
list_models = _function(Determined.list_models)
get_models = _function(Determined.get_models)
get_model_labels = _function(Determined.get_model_labels)

# These need a master.
create_experiment = Determined.create_experiment
get_workspace = Determined.get_workspace
list_workspaces = Determined.list_workspaces
create_workspace = Determined.create_workspace
delete_workspace = Determined.delete_workspace
create_user = Determined.create_user
get_user_by_id = Determined.get_user_by_id
get_user_by_name = Determined.get_user_by_name
get_session_username = Determined.get_session_username
list_users = Determined.list_users
whoami = Determined.whoami
list_oauth_clients = Determined.list_oauth_clients
add_oauth_client = Determined.add_oauth_client
remove_oauth_client = Determined.remove_oauth_client
