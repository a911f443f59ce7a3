"""Dividing a machine's GPUs and cores among the trials that run on it side by side."""

import logging
import os
import pathlib
import shutil
import subprocess
from typing import NamedTuple

logger = logging.getLogger(__name__)

_KFD_NODES = pathlib.Path("/sys/class/kfd/kfd/topology/nodes")


class Share(NamedTuple):
    """One worker's part of the machine."""

    device: str  # cpu, cuda or rocm
    environment: dict[str, str]
    gpu_uuids: list[str]


class Gpus(NamedTuple):
    kind: str  # cuda or rocm
    ids: list[str]  # as CUDA_VISIBLE_DEVICES takes them


def visible_gpus() -> Gpus:
    amd = _amd_gpus()
    # An AMD processor's integrated GPU is listed like a card.
    if amd and not {"HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"} & os.environ.keys() and _nvidia_gpus():
        amd = 0
    kind = "rocm" if amd or "HIP_VISIBLE_DEVICES" in os.environ else "cuda"
    listed = os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
    if listed is not None:
        ids = [word.strip() for word in listed.split(",")]
        return Gpus(kind, [word for word in ids if word not in ("", "-1", "NoDevFiles")])
    return Gpus(kind, [str(index) for index in range(amd)] if amd else _nvidia_gpus())


def _nvidia_gpus() -> list[str]:
    """List UUIDs, because nvidia-smi and CUDA can number them differently."""
    if not (program := shutil.which("nvidia-smi")):
        return []
    try:
        query = [program, "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError) as error:
        logger.warning("GPUs are not divided among workers, because they cannot be listed: %s", error)
        return []


def _amd_gpus() -> int:
    if narrowed := os.environ.get("ROCR_VISIBLE_DEVICES"):
        return len(narrowed.split(",")) if _KFD_NODES.exists() else 0
    try:
        return sum(file.read_text().strip() != "0" for file in _KFD_NODES.glob("*/gpu_id"))
    except OSError:
        return 0


def divide(gpus: Gpus, workers: int, slots_per_trial: int) -> list[Share]:
    if gpus.ids and slots_per_trial > len(gpus.ids):
        raise ValueError(
            f"resources.slots_per_trial is {slots_per_trial}, but this machine shows {len(gpus.ids)} GPUs, "
            f"and a trial runs on one machine. Pass --config resources.slots_per_trial={len(gpus.ids)}."
        )
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not gpus.ids and slots_per_trial > cores:
        logger.warning(
            "There is no GPU, so a trial's %d slots share %d cores. For fewer, pass "
            "--config resources.slots_per_trial=N.",
            slots_per_trial,
            cores,
        )
    threads = {}
    if workers > 1 and "OMP_NUM_THREADS" not in os.environ:
        threads["OMP_NUM_THREADS"] = str(max(cores // workers, 1))
    if not gpus.ids:
        return [Share("cpu", threads, [])] * workers
    variables = ["CUDA_VISIBLE_DEVICES", *(["HIP_VISIBLE_DEVICES"] if gpus.kind == "rocm" else [])]
    if slots_per_trial == 0:
        return [Share("cpu", {**threads, **dict.fromkeys(variables, "")}, [])] * workers

    groups = len(gpus.ids) // slots_per_trial
    if workers > groups:
        logger.warning(
            "The GPUs suffice for %d trials at a time, so the %d workers share them.", groups, workers
        )
    shares = []
    for worker in range(workers):
        ids = gpus.ids[worker % groups * slots_per_trial :][:slots_per_trial]
        shares.append(Share(gpus.kind, {**threads, **dict.fromkeys(variables, ",".join(ids))}, ids))
    return shares
