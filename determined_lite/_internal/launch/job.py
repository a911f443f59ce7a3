"""A command to supervise, and the result of supervising it."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from determined_lite._internal.stopping.interruptions import StopReason
from determined_lite._internal.storage.store import check_name

SECRET_VARIABLE = "DET_LITE_JOB_SECRET"

DEFAULT_GRACE = 300.0
DEFAULT_MAX_RESTARTS = 5
MAX_STALLED_ATTEMPTS = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """A command to supervise.

    Attributes:
        run, storage: If given, they override the script's arguments.
        nproc_per_node: Start this many ranks through torchrun. It also takes torchrun's "gpu" and "auto".
        max_stalled_attempts: Give up after this many attempts in a row with no new checkpoint. None: never.
        grace: The seconds from a stop request until SIGTERM is sent.
        hang_timeout: Restart the command once no rank has made progress for this many seconds.
        environment: Variables to add for the command.
        as_determined: In the command and all that it starts, `import determined` gives us.
        folder: Where the command runs.
        trial: A search's description of the trial, which the child gets from `LaunchConfig.read_trial()`.
        continuation: The same for `det-lite continue`, and `LaunchConfig.read_continuation()`.
        seed: A new run's `trial_seed`. By default it is drawn at random.
        echo: Pass the command's output on to ours, as well as storing it, and let it read our input.
    """

    command: Sequence[str]
    run: str | None = None
    storage: Any = None
    nproc_per_node: int | str | None = None
    max_restarts: int = DEFAULT_MAX_RESTARTS
    max_stalled_attempts: int | None = MAX_STALLED_ATTEMPTS
    grace: float = DEFAULT_GRACE
    hang_timeout: float | None = None
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)
    as_determined: bool = False
    folder: str | os.PathLike[str] | None = None
    trial: dict[str, Any] | None = None
    continuation: dict[str, Any] | None = dataclasses.field(default=None, repr=False)
    seed: int | None = None
    echo: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.command, str) or not self.command or not self.command[0]:
            raise ValueError("Give the command to run as separate words, such as: -- python train.py")
        if self.run is not None:
            check_name(self.run, "run name")
        ranks = str(self.nproc_per_node)
        if ranks not in ("None", "auto", "cpu", "gpu") and not (ranks.isdecimal() and int(ranks)):
            raise ValueError(f"--nproc-per-node must be 1 or more, or auto, cpu or gpu, not {ranks!r}.")
        if self.max_restarts < 0:
            raise ValueError(f"--max-restarts must be 0 or more, not {self.max_restarts}.")
        if not 0 <= self.grace < math.inf:
            raise ValueError(f"--grace must be 0 seconds or more, not {self.grace}.")
        check_hang_timeout(self.hang_timeout)


def check_hang_timeout(seconds: float | None) -> float | None:
    if seconds is not None and not 1 <= seconds < math.inf:
        raise ValueError(f"--hang-timeout must be 1 second or more, not {seconds}.")
    return seconds


class Result(NamedTuple):
    """How a supervised command ended. `run`, `storage` and `attempt` are None if it began no attempt."""

    outcome: str  # completed, preempted, cancelled or failed
    exit_code: int  # for the supervisor's own process
    reason: str | None = None
    run: str | None = None
    storage: str | None = None  # as for DET_LITE_STORAGE, so it can hold secrets
    attempt: int | None = None
    stop: StopReason = StopReason.NONE  # the stop request that the supervisor received
    tail: str = ""  # the last of its output
    was_refused: bool = False  # the script was not allowed to begin an attempt


def as_options(values: Mapping[str, object]) -> list[str]:
    """Format `--name=value` for each value that is not None."""
    return [f"--{name}={value}" for name, value in values.items() if value is not None]
