"""The keys of each part of the record under the storage root."""

import os

from determined_lite._internal.storage.store import check_name
from determined_lite.constants import RECORD_ROOT

RUNS = f"{RECORD_ROOT}/runs"
EXPERIMENTS = f"{RECORD_ROOT}/experiments"
# Manifests are outside the runs' folders, so that a checkpoint's run can be found from its id.
MANIFESTS = f"{RECORD_ROOT}/manifests"
UNSENT = f"{RECORD_ROOT}/unsent"  # reports that a master did not take
# Each user has their own probe, because the sticky bit forbids replacing another user's file.
PROBE = f"{RECORD_ROOT}/probe-{os.getuid()}.json"

# This takes the place of the cluster id in Determined's paths.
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
