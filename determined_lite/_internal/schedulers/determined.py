"""Finding out whether this process runs in a task of a Determined cluster."""

import contextlib
import dataclasses
import json
import os
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

from determined_lite import errors
from determined_lite._internal.util.cluster_info import ClusterInfo, TrialInfo

INFO_DIR = "/run/determined/info"

# DET_MASTER alone does not indicate a task, because people also set it for Determined's command line.
_TASK_VARIABLES = ("DET_MASTER", "DET_ALLOCATION_ID", "DET_TASK_TYPE")


@dataclasses.dataclass(frozen=True, repr=False)  # No repr: it holds a token, and maybe storage keys.
class Task:
    """The cluster's description of this task."""

    cluster: dict[str, Any]  # arguments for ClusterInfo
    trial: dict[str, Any] | None  # arguments for TrialInfo
    latest_checkpoint: str | None


def find_task() -> Task | None:
    """The task that Determined's info files describe, else the one in the `DET_*` variables, else None."""
    environment = os.environ
    folder = environment.get("DET_LITE_INFO_DIR") or INFO_DIR
    cluster = _read(folder, "cluster")
    if cluster is None and not all(environment.get(name) for name in _TASK_VARIABLES):
        return None
    with _explained("the DET_* variables" if cluster is None else f"the files in {folder}"):
        cluster = _cluster_in(environment) if cluster is None else cluster
        trial = None
        if cluster["task_type"] == "TRIAL":
            trial = _read(folder, "trial") or _trial_in(environment)
        return _task(cluster, trial, _read(folder, "rendezvous") or {}, _read(folder, "resources") or {})


def describe_task(task: Task) -> ClusterInfo:
    trial = None if task.trial is None else TrialInfo(**task.trial)
    return ClusterInfo(**task.cluster, _trial=trial, _find_latest_checkpoint=lambda: task.latest_checkpoint)


def _task(
    cluster: dict[str, Any],
    trial: dict[str, Any] | None,
    rendezvous: dict[str, Any],
    resources: dict[str, Any],
) -> Task:
    slots = list(cluster["slot_ids"])
    addresses = list(rendezvous.get("container_addrs") or ["127.0.0.1"])
    fields = {name: str(cluster[name]) for name in ("cluster_id", "task_id", "allocation_id", "task_type")}
    described = {
        **fields,
        "agent_id": str(cluster.get("agent_id") or ""),
        "master_url": master_url(cluster["master_url"]),
        "master_cert_name": _current(cluster, "master_cert_name"),
        "master_cert_file": _current(cluster, "master_cert_file"),
        "session_token": _current(cluster, "session_token") or "",
        "slot_ids": slots,
        "gpu_uuids": list(resources.get("gpu_uuids") or []),
        "container_addrs": addresses,
        "container_rank": int(rendezvous.get("container_rank") or 0),
        "container_slot_counts": rendezvous.get("container_slot_counts") or [len(slots)] * len(addresses),
    }
    if trial is None:
        return Task({**described, "run_name": fields["task_id"], "attempt": 1}, None, None)
    config = dict(trial["config"])
    about = {
        **{name: int(trial[name]) for name in ("trial_id", "experiment_id", "trial_seed")},
        "hparams": dict(trial["hparams"] or {}),
        "_config": config,
        "_steps_completed": int(trial.get("steps_completed") or 0),
        "_trial_run_id": int(trial["trial_run_id"]),
    }
    described["run_name"] = f"trial-{about['trial_id']}"
    described["attempt"] = max(int(trial["trial_run_id"]), 1)
    described["user_data"] = config.get("data") or {}
    return Task(described, about, cluster.get("latest_checkpoint") or None)


def _current(cluster: dict[str, Any], name: str) -> str | None:
    """A container's start-up may change these variables after it has written the files."""
    return os.environ.get(f"DET_{name.upper()}") or cluster.get(name) or None


def master_url(address: str) -> str:
    """`address` with a scheme and a port. A bare host means HTTP on port 8080."""
    bare = "://" not in address
    url = urllib.parse.urlsplit(f"http://{address}" if bare else address)
    if url.scheme not in ("http", "https") or not url.hostname or "@" in url.netloc or url.query:
        raise ValueError("the master's address must look like host, host:port or https://host:port/path")
    port = url.port or (8080 if bare else 443 if url.scheme == "https" else 80)
    host = f"[{url.hostname}]" if ":" in url.hostname else url.hostname
    return f"{url.scheme}://{host}:{port}{url.path.rstrip('/')}"


def _cluster_in(environment: Mapping[str, str]) -> dict[str, Any]:
    names = ("cluster_id", "task_id", "allocation_id", "task_type")
    return {
        **{name: environment[f"DET_{name.upper()}"] for name in names},
        "master_url": environment["DET_MASTER"],
        "agent_id": environment.get("DET_AGENT_ID"),
        "slot_ids": _json_in(environment, "DET_SLOT_IDS"),
        "latest_checkpoint": environment.get("DET_LATEST_CHECKPOINT"),
    }


def _trial_in(environment: Mapping[str, str]) -> dict[str, Any]:
    names = ("trial_id", "experiment_id", "trial_seed", "trial_run_id")
    return {
        **{name: _json_in(environment, f"DET_{name.upper()}") for name in names},
        "hparams": _json_in(environment, "DET_HPARAMS"),
        "config": _json_in(environment, "DET_EXPERIMENT_CONFIG"),
        "steps_completed": environment.get("DET_STEPS_COMPLETED"),
    }


def _json_in(environment: Mapping[str, str], name: str) -> Any:
    try:
        return json.loads(environment[name])
    except json.JSONDecodeError as error:
        raise ValueError(f"{name} is not JSON ({error})") from None


def _read(folder: str, name: str) -> dict[str, Any] | None:
    path = os.path.join(folder, f"{name}.json")
    with _explained(path):
        try:
            with open(path, encoding="utf-8") as file:
                return dict(json.load(file))
        except (FileNotFoundError, NotADirectoryError):
            return None


@contextlib.contextmanager
def _explained(source: str) -> Iterator[None]:
    """Going on without the master would hide the trial's checkpoints from it, so this is an error."""
    try:
        yield
    except (KeyError, ValueError, TypeError, OSError) as error:
        cause = f"{error.args[0]} is missing" if isinstance(error, KeyError) else error
        raise errors.Error(
            f"This looks like a task of a Determined cluster, but {source} cannot be used: {cause}. To run "
            "without a master, unset DET_MASTER and point DET_LITE_INFO_DIR at an empty folder."
        ) from None
