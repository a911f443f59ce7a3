"""What torchrun's variables say about this process. Other launchers set many of the same ones.

`rank_layout.py` weighs the ranks and sizes against srun's, and checks them. This module reads single values.
"""

import pathlib

from determined_lite._internal.schedulers.rank_layout import TORCHRUN_NAMES, Environment, Layout

VARIABLE_PREFIXES = ("TORCHELASTIC_",)
VARIABLE_NAMES = (*TORCHRUN_NAMES, "MASTER_ADDR", "MASTER_PORT")
# A process that has none of these is not taken for a rank.
RANK_NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK")


def is_running(environment: Environment) -> bool:
    """Whether torchrun started this process or one of its ancestors."""
    return "TORCHELASTIC_RUN_ID" in environment


def shares_store(environment: Environment, layout: Layout) -> bool:
    """Whether torchrun started this very rank, and lets it use the agent's store."""
    found = [environment.get(name) for name in ("TORCHELASTIC_USE_AGENT_STORE", "RANK", "WORLD_SIZE")]
    return found == ["True", str(layout.rank), str(layout.size)]


def store_address(environment: Environment) -> tuple[str, int]:
    return environment["MASTER_ADDR"], int(environment["MASTER_PORT"])


def master_host(environment: Environment) -> str:
    return environment.get("MASTER_ADDR", "")


def master_port(environment: Environment) -> str:
    return environment.get("MASTER_PORT", "")


def has_world_size(environment: Environment) -> bool:
    return bool(environment.get("WORLD_SIZE"))


def rank_text(environment: Environment) -> str:
    """This process's rank, for use in a name. Horovod's comes first, as in Determined."""
    return environment.get("HOROVOD_RANK") or environment.get("RANK") or "0"


def local_size(environment: Environment) -> int:
    return int(environment.get("LOCAL_WORLD_SIZE") or 1)


def cross_rank(environment: Environment) -> int:
    return int(environment.get("GROUP_RANK") or 0)


def cross_size(environment: Environment) -> int:
    return int(environment.get("GROUP_WORLD_SIZE") or 1)


def restart_count(environment: Environment) -> str:
    return environment.get("TORCHELASTIC_RESTART_COUNT", "0")


def launch_folder(environment: Environment) -> pathlib.Path | None:
    """The folder that torchrun makes for each launch, and keeps across its restarts."""
    error_file = pathlib.Path(environment.get("TORCHELASTIC_ERROR_FILE", ""))
    return error_file.parents[2] if error_file.match("*/attempt_*/*/error.json") else None
