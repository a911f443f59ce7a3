"""Finds a task's storage inside its container, and describes that storage to the master."""

import os
from collections.abc import Mapping
from typing import Any

from determined_lite import constants, errors
from determined_lite._internal.schedulers.determined import Task
from determined_lite._internal.storage import locate
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.util import values

_OUR_KEYS = ("temp_dir", "base_path")  # The master rejects a config with these keys.


def experiment_config(task: Task) -> dict[str, Any] | None:
    return None if task.trial is None else task.trial["_config"].get("checkpoint_storage")


def mount_of(config: Mapping[str, Any], task: Task) -> str | None:
    """Return the container path at which this config's `host_path` is mounted, or None."""
    if config.get("type") != "shared_fs":
        return None
    host_path = os.fspath(config.get("host_path") or "")
    is_the_experiments = host_path == (experiment_config(task) or {}).get("host_path")
    if not is_the_experiments and task.cluster["task_type"] != "CHECKPOINT_GC":
        return None
    if os.path.isdir(constants.SHARED_FS_CONTAINER_PATH):
        return constants.SHARED_FS_CONTAINER_PATH
    if os.path.isdir(host_path):
        return None
    raise errors.StorageError(
        f"The shared_fs storage {host_path} is mounted neither at {constants.SHARED_FS_CONTAINER_PATH} nor "
        "at its own path. Files written there would vanish with the container: check the cluster's mounts."
    )


def open_in_task(location: Any, task: Task) -> ObjectStore:
    if isinstance(location, Mapping):
        return locate.open_config(location, mount_of(location, task))
    return locate.open_store(location)


def config_for_master(location: Any, store: ObjectStore) -> dict[str, Any]:
    """Return the storage config that the master later uses for garbage collection and downloads."""
    if isinstance(location, Mapping):
        config = values.plain_dict(location, "checkpoint_storage")
    elif store.local_root is not None:
        config = {"type": "shared_fs", "host_path": str(store.local_root)}
    else:
        config = {key: value for key, value in store.config.items() if value is not None}
    return {key: value for key, value in config.items() if key not in _OUR_KEYS}
