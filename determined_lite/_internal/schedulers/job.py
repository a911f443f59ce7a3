"""The scheduler job that this process runs in, whichever scheduler started it.

To support another scheduler, give it a module beside `slurm.py` and add it to `current_job()` and to the two
lists below.
"""

import math
import os
from collections.abc import Callable
from typing import NamedTuple

from determined_lite._internal.schedulers import beaker, kubernetes, slurm
from determined_lite._internal.schedulers.rank_layout import Environment

VARIABLE_PREFIXES = (*slurm.VARIABLE_PREFIXES, *beaker.VARIABLE_PREFIXES, *kubernetes.VARIABLE_PREFIXES)
_RECORDED_VARIABLES = (
    *slurm.RECORDED_VARIABLES,
    *beaker.RECORDED_VARIABLES,
    *kubernetes.RECORDED_VARIABLES,
    *("DET_EXPERIMENT_ID", "DET_TRIAL_ID", "DET_ALLOCATION_ID"),
)


class SchedulerJob(NamedTuple):
    """Run logs store `name` and `restart` and compare them across releases, so their text must not change."""

    name: str  # stays the same when the scheduler restarts the job
    restart: str  # changes with each restart. Empty if a restart cannot be told from a new job of that name.
    end_time: float = math.inf  # the time limit when the job began, in seconds since 1970
    # Asks the scheduler for the seconds until the time limit. None if the scheduler has no limits.
    time_left: Callable[[], float | None] | None = None
    may_overlap: bool = False  # whether a restart can begin while the earlier start still runs


def current_job(environment: Environment = os.environ) -> SchedulerJob | None:
    if job := slurm.job_id(environment):
        cluster = slurm.cluster_name(environment)
        return SchedulerJob(
            name=f"Slurm job {job}" + (f" of {cluster}" if cluster else ""),
            restart=slurm.restart_count(environment),
            end_time=slurm.end_time(environment),
            time_left=lambda: slurm.time_left(job),
        )
    if task := beaker.task_id(environment):
        return SchedulerJob(name=f"Beaker task {task}", restart=beaker.job_id(environment))
    if pod := kubernetes.current_pod(environment):
        if pod.job_uid is None:
            return SchedulerJob(name=f"Kubernetes pod {pod.name}", restart="", may_overlap=True)
        return SchedulerJob(f"Kubernetes pod {pod.name} of job {pod.job_uid}", restart=kubernetes.pod_start())
    return None


def recorded_variables() -> dict[str, str]:
    """The variables that describe the job in an attempt's provenance."""
    return {name: os.environ[name] for name in _RECORDED_VARIABLES if name in os.environ}
