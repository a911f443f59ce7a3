"""What an experiment's name leads to: its log, and its trials' runs and seeds."""

import re

import xxhash

from determined_lite.constants import RECORD_ROOT
from determined_lite.record._log import Log
from determined_lite.search._state import ExperimentState
from determined_lite.storage._store import ObjectStore

ExperimentLog = Log[ExperimentState]


def folder_name(experiment: str) -> str:
    """Determined's names are free text."""
    plain = re.sub(r"[^A-Za-z0-9_.-]+|\.\.+|^\.", "_", experiment)[:100]
    return plain if plain == experiment else f"{plain}-{xxhash.xxh32_hexdigest(experiment.encode())}"


def prefix(experiment: str) -> str:
    return f"{RECORD_ROOT}/experiments/{folder_name(experiment)}"


def open_log(store: ObjectStore, experiment: str, *, exclusive: bool = True) -> ExperimentLog:
    return Log(store, prefix(experiment), ExperimentState, exclusive=exclusive)


def run_name(experiment: str, trial: int) -> str:
    return f"{folder_name(experiment)}-trial-{trial}"


def is_run_of(experiment: str, run: str) -> bool:
    number = run.rpartition("-")[2]
    return number.isdecimal() and run == run_name(experiment, int(number))


def trial_seed(experiment_seed: int, trial: int) -> int:
    return xxhash.xxh32_intdigest(f"{experiment_seed} {trial}".encode()) >> 1
