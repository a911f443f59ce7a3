"""What a pod's variables and host name say about the Kubernetes Job that it belongs to.

Kubernetes tells a pod only its index. The id of its Job is known if the manifest passes it on, as ours does.
"""

import os
import re
from typing import NamedTuple

from determined_lite._internal.schedulers.rank_layout import Environment
from determined_lite._internal.util.process_start import process_start

INDEX_VARIABLE = "JOB_COMPLETION_INDEX"  # set in an Indexed Job, and so in a JobSet and a TrainJob
UID_VARIABLE = "DET_LITE_JOB_UID"

# Kubeflow passes torchrun its options as variables that begin with PET_.
VARIABLE_PREFIXES = ("KUBERNETES_SERVICE_", INDEX_VARIABLE, "PET_")
RECORDED_VARIABLES = (UID_VARIABLE, INDEX_VARIABLE, "PET_NNODES", "PET_MASTER_ADDR")

# Kubernetes makes the random parts of names from these.
_RANDOM = "[bcdfghjklmnpqrstvwxz2456789]"
_OF_PLAIN_JOB = re.compile(rf"(.+)-{_RANDOM}{{5}}")
_OF_DEPLOYMENT = re.compile(rf".+-{_RANDOM}{{9,10}}-{_RANDOM}{{5}}")


class Pod(NamedTuple):
    name: str  # the same for the pod that replaces this one
    job_uid: str | None = None


class Group(NamedTuple):
    """The pods that train together, as one of them sees it."""

    size: int
    rank: int
    first_host: str


def current_pod(environment: Environment = os.environ) -> Pod | None:
    """None outside Kubernetes, and in a pod that belongs to no job, such as a notebook's."""
    if not environment.get("KUBERNETES_SERVICE_HOST"):
        return None
    host = os.uname().nodename
    if index := environment.get(INDEX_VARIABLE):
        # With `hostNetwork`, the host name is the node's.
        return Pod(host if host.endswith(f"-{index}") else index, environment.get(UID_VARIABLE) or None)
    if environment.get("PET_NODE_RANK"):  # A PyTorchJob gives a replacement the same name.
        return Pod(host)
    if (found := _OF_PLAIN_JOB.fullmatch(host)) and not _OF_DEPLOYMENT.fullmatch(host):
        return Pod(f"{found[1]}-*")
    return None


def job_uid() -> str | None:
    pod = current_pod()
    return pod.job_uid if pod else None


def pod_start() -> str:
    """Text that all processes of a pod share, and that differs in its replacement."""
    return process_start(1) or ""


def kubeflow_group(environment: Environment = os.environ) -> Group | None:
    """None for a single pod, and for an elastic job, whose pods have no fixed ranks."""
    size, rank, host = (environment.get(f"PET_{name}", "") for name in ("NNODES", "NODE_RANK", "MASTER_ADDR"))
    if current_pod(environment) and size.isdecimal() and rank.isdecimal() and host and int(size) > 1:
        return Group(int(size), int(rank), host)
    return None
