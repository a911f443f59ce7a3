"""What a training process knows about the task that it runs in."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass
class TrialInfo:
    """The trial's identity and hyperparameters.

    Attributes:
        trial_id: An integer that stands for the run, and is the same in every attempt and fork.
        experiment_id: An integer for its experiment. Outside a search, a run is its own experiment.
        trial_seed: A seed for the script's generators, which is the same in every attempt.
        hparams: The hyperparameters, as nested dicts.
    """

    trial_id: int
    experiment_id: int
    trial_seed: int
    hparams: dict[str, Any]
    # Scripts written for Determined read these, private as they are.
    _config: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    _steps_completed: int = dataclasses.field(default=0, repr=False)
    _trial_run_id: int = dataclasses.field(default=1, repr=False)


@dataclasses.dataclass(kw_only=True)
class ClusterInfo:
    """Determined's `ClusterInfo`, plus the name of the run and the number of this attempt, from 1.

    Attributes:
        run_name: The run's name.
        attempt: The number of this attempt.
        cluster_id: The Determined cluster's id, or "local".
        task_id: The task's id, which is the same in every attempt.
        allocation_id: The id of this start of the task.
        task_type: "TRIAL", or on a cluster another type such as "NOTEBOOK".
        agent_id: On a cluster, the agent that runs this container.
        master_url: On a cluster, the master's address.
        master_cert_name: On a cluster, the name on the master's certificate.
        master_cert_file: On a cluster, a file with a certificate to trust.
        session_token: On a cluster, the allocation's token.
        slot_ids: The slots of this container.
        gpu_uuids: The GPUs of this container.
        container_addrs: The address of each container.
        container_slot_counts: The number of slots in each container.
        container_rank: This container's number.
        user_data: The experiment file's `data`.
    """

    cluster_id: str
    task_id: str
    allocation_id: str
    run_name: str
    attempt: int
    task_type: str = "TRIAL"
    agent_id: str = ""
    master_url: str = ""
    master_cert_name: str | None = None
    master_cert_file: str | None = None
    session_token: str = dataclasses.field(default="", repr=False)
    slot_ids: list[int] = dataclasses.field(default_factory=lambda: [0])
    gpu_uuids: list[str] = dataclasses.field(default_factory=list)
    container_addrs: list[str] = dataclasses.field(default_factory=lambda: ["127.0.0.1"])
    container_slot_counts: list[int] = dataclasses.field(default_factory=lambda: [1])
    container_rank: int = 0
    user_data: dict[str, Any] = dataclasses.field(default_factory=dict)
    _trial: TrialInfo | None = dataclasses.field(default=None, repr=False)
    # Finding the newest good checkpoint means reading it, which scripts that call resume() never need.
    _find_latest_checkpoint: Callable[[], str | None] = dataclasses.field(repr=False)

    @functools.cached_property
    def latest_checkpoint(self) -> str | None:
        """The newest checkpoint that was whole when this attempt began, else the warm start, else None."""
        return self._find_latest_checkpoint()

    @property
    def trial(self) -> TrialInfo:
        """The trial's identity and hyperparameters. It raises `RuntimeError` in other types of task."""
        if self._trial is None:
            raise RuntimeError(f"a task of type {self.task_type} has no trial; check task_type first")
        return self._trial

    @property
    def _trial_info(self) -> TrialInfo | None:
        return self._trial  # Determined's own examples read this name.
