"""Where TensorBoard files are written, and where they are stored."""

import os
import pathlib
import re
import tempfile
from collections.abc import Mapping
from typing import Any

from determined_lite._internal.schedulers import torchrun
from determined_lite._internal.storage.store import check_name

# Off a cluster, nothing else tells apart the jobs that share a temporary folder.
_PROCESS_TOKEN = os.urandom(6).hex()

# Profilers name their files after the host, which several ranks share.
_PROFILER_SUFFIX = re.compile(
    r"(?:(?:\.\d+)?\.pt\.trace\.json(?:\.gz)?|\.trace\.json(?:\.gz)?|\.memory_profile\.json\.gz"
    r"|\.(?:input_pipeline|kernel_stats|overview_page|tensorflow_stats|xplane)\.pb)$"
)


def get_experiment_sync_path(cluster_id: str, experiment_id: str | int) -> pathlib.Path:
    """The folder, under the storage root, of all of an experiment's TensorBoard files."""
    cluster = check_name(cluster_id, "cluster id")
    return pathlib.Path(cluster, "tensorboard", "experiment", _folder_name(experiment_id, "experiment id"))


def get_sync_path(cluster_id: str, experiment_id: str | int, trial_id: str | int) -> pathlib.Path:
    """The folder, under the storage root, of one trial's TensorBoard files."""
    return get_experiment_sync_path(cluster_id, experiment_id) / "trial" / _folder_name(trial_id, "trial id")


def get_base_path(checkpoint_config: Mapping[str, Any]) -> pathlib.Path:
    """The local folder that is synced: `<base_path>/tensorboard`, or else a temporary one for this job."""
    if checkpoint_config.get("base_path"):
        return pathlib.Path(checkpoint_config["base_path"], "tensorboard")
    job = os.environ.get("DET_ALLOCATION_ID") or _PROCESS_TOKEN
    rank = torchrun.rank_text(os.environ)
    return pathlib.Path(tempfile.gettempdir(), f"tensorboard-{job}-{rank}")


def get_rank_aware_path(path: pathlib.Path, rank: int) -> pathlib.Path:
    """Put `#<rank>` after the host in a profiler's file name. Other paths are returned as they are."""
    suffix = _PROFILER_SUFFIX.search(path.name)
    if suffix is None:
        return path
    return path.with_name(f"{path.name[: suffix.start()]}#{rank}{suffix.group()}")


def _folder_name(identifier: str | int, what: str) -> str:
    return check_name(str(identifier) if isinstance(identifier, int) else identifier, what)
