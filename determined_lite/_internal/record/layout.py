"""The keys of each part of the record under the storage root."""

import os
import re

from determined_lite._internal.storage.store import check_name
from determined_lite.constants import RECORD_ROOT

RUNS = f"{RECORD_ROOT}/runs"
EXPERIMENTS = f"{RECORD_ROOT}/experiments"
MODELS = f"{RECORD_ROOT}/models"
# Manifests are outside the runs' folders, so that a checkpoint's run can be found from its id.
MANIFESTS = f"{RECORD_ROOT}/manifests"
INDEX = f"{RECORD_ROOT}/index"  # summaries of each command's unnamed runs
SUBMITTED = f"{RECORD_ROOT}/submitted"  # the attempts that a launcher has queued a task for
UNSENT = f"{RECORD_ROOT}/unsent"  # reports that a master did not take
# Each user has their own probe, because another user's file may be unreadable.
PROBE = f"{RECORD_ROOT}/probe-{os.getuid()}.json"

# This takes the place of the cluster id in Determined's paths.
CLUSTER_ID = "local"
TENSORBOARDS = f"{CLUSTER_ID}/tensorboard/experiment"

# A generated name has a prefix for its command, three digits for its hparams, and a serial number. A Beaker
# task's has the task's number in its prefix, and no digits for hparams.
_GENERATED_NAME = re.compile(r"(.*-[0-9a-f]{6})[0-9a-f]{3}-\d+|(.*__\d+-[0-9a-f]{6})-\d+")


def command_prefix(name: str) -> str | None:
    """What the names that are generated for one command share. It is None for any other name."""
    found = _GENERATED_NAME.fullmatch(name)
    return found[1] or found[2] if found else None


def is_task_name(name: str) -> bool:
    """Whether the launcher for Beaker or Kubernetes generated this name."""
    return bool((found := _GENERATED_NAME.fullmatch(name)) and found[2])


def submitted(prefix: str) -> str:
    return f"{SUBMITTED}/{prefix}"


def index(prefix: str) -> str:
    return f"{INDEX}/{prefix}"


def run(name: str) -> str:
    return f"{RUNS}/{check_name(name, 'run name')}"


def attempt(name: str, number: int) -> str:
    return f"{run(name)}/attempts/{number}"


def evaluators(name: str) -> str:
    return f"{run(name)}/evaluators"


def media(name: str) -> str:
    return f"{run(name)}/media"


def model(name: str) -> str:
    return f"{MODELS}/{check_name(name, 'model name')}"


def manifest(uuid: str) -> str:
    return f"{MANIFESTS}/{check_name(uuid, 'checkpoint id')}.json"


def tensorboard(experiment: str, trial: str) -> str:
    return f"{TENSORBOARDS}/{experiment}/trial/{trial}"
