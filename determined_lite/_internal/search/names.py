"""The storage keys, trial runs and trial seeds that follow from an experiment's name."""

import re

import xxhash

from determined_lite._internal.record import layout


def folder_name(experiment: str) -> str:
    """A safe folder name, since an experiment's name can be any text."""
    plain = re.sub(r"[^A-Za-z0-9_.-]+|\.\.+|^\.", "_", experiment)[:100]
    return plain if plain == experiment else f"{plain}-{xxhash.xxh32_hexdigest(experiment.encode())}"


def may_be_escaped(folder: str) -> bool:
    """Whether `folder_name` may have made this of another name, which then only the log has."""
    return re.search(r"-[0-9a-f]{8}$", folder) is not None


def prefix(experiment: str) -> str:
    return f"{layout.EXPERIMENTS}/{folder_name(experiment)}"


def workers_folder(experiment: str) -> str:
    return f"{prefix(experiment)}/workers"


def worker_key(experiment: str, worker_id: str) -> str:
    """Where that worker's heartbeat is."""
    return f"{workers_folder(experiment)}/{worker_id}.json"


def run_name(experiment: str, trial: int) -> str:
    return f"{folder_name(experiment)}-trial-{trial}"


def is_run_of(experiment: str, run: str) -> bool:
    number = run.rpartition("-")[2]
    return number.isdecimal() and run == run_name(experiment, int(number))


def warm_start_pin(experiment: str) -> str:
    return f"warm start of experiment {experiment}"


def trial_seed(experiment_seed: int, trial: int) -> int:
    return xxhash.xxh32_intdigest(f"{experiment_seed} {trial}".encode()) >> 1
