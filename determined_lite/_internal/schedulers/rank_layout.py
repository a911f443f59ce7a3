"""This process's rank and the job's size, read from the variables that its launcher sets."""

import dataclasses
import ipaddress
import re
from collections.abc import Mapping, Sequence
from typing import Any

Environment = Mapping[str, str]

# Slurm numbers its batch, extern and interactive steps from the top of the 32-bit range.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0

TORCHRUN_NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE")
DEEPSPEED_NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE")


@dataclasses.dataclass(frozen=True)
class Layout:
    """A process's rank in the job and on its machine, and its machine's rank among the machines."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    cross_rank: int = 0
    cross_size: int = 1

    def __post_init__(self) -> None:
        for prefix in ("", "local_", "cross_"):
            rank, size = getattr(self, f"{prefix}rank"), getattr(self, f"{prefix}size")
            if not 0 <= rank < size:
                raise ValueError(f"{prefix}rank must be at least 0 and below {prefix}size, but {self}.")
        others = self.size - self.local_size
        if others < self.cross_size - 1 or (others > 0 and self.cross_size == 1):
            raise ValueError(
                f"{self.size} ranks cannot be spread over {self.cross_size} machine(s) "
                f"with {self.local_size} on this one: {self}."
            )

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in dataclasses.asdict(self).items())


def is_loopback(host: str) -> bool:
    """True for "localhost" and loopback addresses. False for this host's name, which others can reach."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def read_layout(environment: Environment, names: Sequence[str]) -> Layout:
    """The layout given by six variables, named in the order of `Layout`'s fields."""
    if missing := [name for name in names if not environment.get(name)]:
        raise ValueError(
            f"{', '.join(missing)} must be set. Start this script through its launcher, "
            "or give the numbers to DistributedContext()."
        )
    return _checked([_number(environment, name) for name in names], ", ".join(names))


def detect_layout(environment: Environment) -> Layout:
    """torchrun's layout, else srun's, else that of one rank."""
    if all(environment.get(name) for name in TORCHRUN_NAMES):
        return read_layout(environment, TORCHRUN_NAMES)
    if environment.get("RANK") and environment.get("WORLD_SIZE"):
        return _complete_layout(environment)
    step = srun_layout(environment)
    if environment.get("WORLD_SIZE"):
        size = _number(environment, "WORLD_SIZE")
        if step and step.size not in (1, size):
            raise ValueError(
                f"WORLD_SIZE is {size}, but srun started {step.size} tasks. Correct or unset WORLD_SIZE."
            )
        if environment.get("LOCAL_RANK") and size > 1 and (step is None or step.size == 1):
            raise ValueError(
                f"WORLD_SIZE is {size} and LOCAL_RANK is set, but RANK is not. "
                "Set RANK too, or pass core.init() a DistributedContext."
            )
    return step or Layout()


def srun_layout(environment: Environment) -> Layout | None:
    """The layout of this job step. A batch script or a terminal has Slurm's variables too, but no peers."""
    if not environment.get("SLURM_STEP_ID") or not environment.get("SLURM_STEP_NUM_TASKS"):
        return None
    if not 0 <= _number(environment, "SLURM_STEP_ID") < _FIRST_SPECIAL_STEP:
        return None
    if environment.get("SLURM_PTY_PORT"):
        return None
    names = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_NODEID")
    rank, size, local_rank, node = (_number(environment, name) for name in names)
    spread = environment.get("SLURM_STEP_TASKS_PER_NODE", "")
    counts = _tasks_per_node(spread)
    if sum(counts) != size or not 0 <= node < len(counts):
        raise ValueError(
            f"SLURM_STEP_TASKS_PER_NODE={spread!r} does not fit {size} tasks and node number {node}. "
            "Unset Slurm variables that come from another job, or pass core.init() a DistributedContext."
        )
    return _checked([rank, size, local_rank, counts[node], node, len(counts)], ", ".join(names))


def tensorflow_layout(config: Mapping[str, Any]) -> tuple[Layout, str]:
    """The layout in a parsed TF_CONFIG, which has one rank a machine, and the chief's host."""
    try:
        tasks = [
            (kind, index, address)
            for kind in ("chief", "worker")
            for index, address in enumerate(config["cluster"].get(kind, ()))
        ]
        rank = [task[:2] for task in tasks].index((config["task"]["type"], config["task"]["index"]))
    except (KeyError, TypeError, ValueError, AttributeError):
        raise ValueError("TF_CONFIG must list this task among its cluster's chief and workers.") from None
    return Layout(rank, len(tasks), 0, 1, rank, len(tasks)), tasks[0][2].rpartition(":")[0].strip("[]")


def _complete_layout(environment: Environment) -> Layout:
    """Fill in what launchers other than torchrun leave out."""
    rank, size = _number(environment, "RANK"), _number(environment, "WORLD_SIZE")
    if all(environment.get(name) for name in DEEPSPEED_NAMES):
        return read_layout(environment, DEEPSPEED_NAMES)
    step = srun_layout(environment)
    if step and step.size == size > 1:
        if step.rank != rank:
            raise ValueError(
                f"RANK is {rank}, but this is srun's task {step.rank}. Unset RANK, or set it inside each "
                "task: a value exported by the batch script is the same for all of them."
            )
        return step
    if environment.get("LOCAL_RANK") and environment.get("LOCAL_WORLD_SIZE"):
        local_rank, local_size = _number(environment, "LOCAL_RANK"), _number(environment, "LOCAL_WORLD_SIZE")
        machine, machines = rank // max(local_size, 1), size // max(local_size, 1)
        names = "RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE"
        return _checked([rank, size, local_rank, local_size, machine, machines], names)
    if is_loopback(environment.get("DET_CHIEF_IP") or environment.get("MASTER_ADDR") or "localhost"):
        return _checked([rank, size, rank, size, 0, 1], "RANK, WORLD_SIZE")
    # Treating each rank as its own machine is always safe: it only stops them from sharing downloads.
    return _checked([rank, size, 0, 1, rank, size], "RANK, WORLD_SIZE")


def _tasks_per_node(spread: str) -> list[int]:
    """Expand Slurm's "2(x3),1"."""
    counts: list[int] = []
    for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", spread):
        counts += [int(count)] * int(repeats or 1)
    return counts


def _number(environment: Environment, name: str) -> int:
    try:
        return int(environment.get(name, ""))
    except ValueError:
        raise ValueError(f"{name} must be a whole number, not {environment.get(name)!r}.") from None


def _checked(numbers: Sequence[int], source: str) -> Layout:
    try:
        return Layout(*numbers)
    except ValueError as error:
        raise ValueError(f"The variables {source} contradict each other. {error}") from None
