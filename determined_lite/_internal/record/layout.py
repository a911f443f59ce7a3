"""Where each part of the record lies under the storage root."""

import os

from determined_lite._internal.storage.store import check_name
from determined_lite.constants import RECORD_ROOT

RUNS = f"{RECORD_ROOT}/runs"
EXPERIMENTS = f"{RECORD_ROOT}/experiments"
MANIFESTS = f"{RECORD_ROOT}/manifests"  # outside the runs' folders, so that an id alone leads to its run
UNSENT = f"{RECORD_ROOT}/unsent"  # reports that a master did not take
# One for each user, who could not replace another's in a folder with the sticky bit.
PROBE = f"{RECORD_ROOT}/probe-{os.getuid()}.json"

# Stands where Determined puts its cluster's id.
CLUSTER_ID = "local"
TENSORBOARDS = f"{CLUSTER_ID}/tensorboard/experiment"


def run(name: str) -> str:
    return f"{RUNS}/{check_name(name, 'run name')}"


def attempt(name: str, number: int) -> str:
    return f"{run(name)}/attempts/{number}"


def manifest(uuid: str) -> str:
    return f"{MANIFESTS}/{check_name(uuid, 'checkpoint id')}.json"


def tensorboard(experiment: str, trial: str) -> str:
    return f"{TENSORBOARDS}/{experiment}/trial/{trial}"
