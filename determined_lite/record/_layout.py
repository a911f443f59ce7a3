"""Where each part of the record lies under the storage root."""

from determined_lite.constants import RECORD_ROOT
from determined_lite.storage._store import check_name

RUNS = f"{RECORD_ROOT}/runs"
PROBE = f"{RECORD_ROOT}/probe.json"

# Stands where Determined puts its cluster's id.
CLUSTER_ID = "local"


def run(name: str) -> str:
    return f"{RUNS}/{check_name(name, 'run name')}"


def attempt(name: str, number: int) -> str:
    return f"{run(name)}/attempts/{number}"


def manifest(uuid: str) -> str:
    # Outside the run's folder, so that an id alone leads to its run.
    return f"{RECORD_ROOT}/manifests/{check_name(uuid, 'checkpoint id')}.json"


def tensorboard(experiment: str, trial: str) -> str:
    return f"{CLUSTER_ID}/tensorboard/experiment/{experiment}/trial/{trial}"
