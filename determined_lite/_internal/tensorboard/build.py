"""From a storage config to a manager, in both of the call shapes that Determined has had."""

import os
from collections.abc import Mapping
from typing import Any, overload

from determined_lite._internal.storage import locate
from determined_lite._internal.tensorboard import paths
from determined_lite._internal.tensorboard.event_file_writer import EventFileWriter
from determined_lite._internal.tensorboard.manager import TensorboardManager
from determined_lite._internal.tensorboard.metric_writers import BatchMetricWriter
from determined_lite._internal.tensorboard.named_managers import (
    AzureTensorboardManager,
    DirectoryTensorboardManager,
    GCSTensorboardManager,
    S3TensorboardManager,
    SharedFSTensorboardManager,
)
from determined_lite._internal.util.env_context import EnvContext, ExperimentConfig

_Path = str | os.PathLike[str]
_Config = Mapping[str, Any] | _Path


@overload
def build(
    cluster_id: str,
    experiment_id: str | int,
    trial_id: str | int | None,
    checkpoint_config: _Config,
    container_path: _Path | None = None,
    async_upload: bool = True,
    sync_on_close: bool = True,
) -> TensorboardManager: ...


@overload
def build(
    env: EnvContext,
    checkpoint_config: _Config,
    container_path: _Path | None = None,
    async_upload: bool = True,
    sync_on_close: bool = True,
) -> TensorboardManager: ...


def build(*args: Any, **kwargs: Any) -> TensorboardManager:
    """The manager of a trial's TensorBoard files, or with `trial_id=None` of a whole experiment's.

    Call it as `build(cluster_id, experiment_id, trial_id, checkpoint_config)` or as
    `build(env, checkpoint_config)`. The config is a dict, a path or a URL. `container_path` is where
    a `shared_fs` config's `host_path` is mounted. Building makes no request, and no folder.
    """
    if "config" in kwargs and "checkpoint_config" not in kwargs:
        kwargs["checkpoint_config"] = kwargs.pop("config")
    if "env" in kwargs:
        args = (kwargs.pop("env"), *args)
    if args and hasattr(args[0], "det_cluster_id"):
        env = args[0]
        args = (env.det_cluster_id, env.det_experiment_id, env.det_trial_id, *args[1:])
    return _build(*args, **kwargs)


def _build(
    cluster_id: str,
    experiment_id: str | int,
    trial_id: str | int | None,
    checkpoint_config: _Config,
    container_path: _Path | None = None,
    async_upload: bool = True,
    sync_on_close: bool = True,
) -> TensorboardManager:
    if isinstance(checkpoint_config, (str, os.PathLike)):
        checkpoint_config = locate.parse_location(os.fspath(checkpoint_config))
    kind, settings = _check(checkpoint_config)
    if trial_id is None:
        sync_path = paths.get_experiment_sync_path(cluster_id, experiment_id)
    else:
        sync_path = paths.get_sync_path(cluster_id, experiment_id, trial_id)
    common = (paths.get_base_path(checkpoint_config), sync_path, async_upload, sync_on_close)

    manager: TensorboardManager
    get = settings.get
    if kind == "shared_fs":
        manager = SharedFSTensorboardManager(locate.shared_fs_folder(settings, container_path), *common)
    elif kind == "directory":
        manager = DirectoryTensorboardManager(settings["container_path"], *common)
    elif kind == "s3":
        access = (get("access_key"), get("secret_key"), get("endpoint_url"))
        manager = S3TensorboardManager(settings["bucket"], *access, get("prefix"), *common)
    elif kind == "gcs":
        manager = GCSTensorboardManager(settings["bucket"], get("prefix"), *common)
    else:
        access = (get("connection_string"), get("account_url"), get("credential"))
        manager = AzureTensorboardManager(settings["container"], *access, *common)
    manager._store.temp_dir = get("temp_dir")
    return manager


def _check(config: Mapping[str, Any]) -> tuple[str, dict[str, str]]:
    """As for checkpoints, except that Determined's callers expect a KeyError for a missing key."""
    for kind, (required, *_) in locate.KEYS.items():
        if isinstance(config, Mapping) and config.get("type") == kind and required not in config:
            raise KeyError(f"The {kind} storage config needs {required!r}.")
    return locate.check_config(config)


def get_metric_writer() -> BatchMetricWriter:
    """A writer to the folder that a manager without `base_path` syncs. It needs no training framework."""
    return BatchMetricWriter(EventFileWriter())


def prepare_tensorboard(
    env: EnvContext, container_path: _Path | None = None
) -> tuple[TensorboardManager, BatchMetricWriter]:
    """A manager for the trial's `checkpoint_storage`, and a writer to the folder that it syncs.

    Without `checkpoint_storage`, files go where `core.init()` would put them.
    """
    storage = env.experiment_config.get("checkpoint_storage") or locate.location_text()
    manager = build(env, storage, container_path)
    writer = BatchMetricWriter(EventFileWriter(manager.base_path))
    # Set afterwards, so that steps count as batches until a call in the older shape says otherwise.
    writer.batches_per_step = ExperimentConfig(env.experiment_config).batches_per_step()
    return manager, writer
