"""Checks on a command that goes into a container's spec, where other people can read it."""

import logging
import os
import re

from determined_lite._internal.launch.job import Job
from determined_lite._internal.util import secrets

logger = logging.getLogger(__name__)

_LAUNCHERS = ("torchrun", "deepspeed", "mpirun", "det-lite")
# Unlike &&, each of these can also be a value, such as a separator.
_SHELL_OPERATORS = ("||", "|", ">", ">>")
# One in 64 of AWS's secret keys, which have 40 characters, begins with a slash.
_PATH_OR_NUMBER = re.compile(r"(^|=)(?![A-Za-z0-9+/]{40}$)(/[^=]*|[\d.]+)$")
_SHELL_VARIABLE = re.compile(r"""(^|[\s=:/"'])\$+[{(A-Za-z_]""")  # not a $ inside a password


def check_command(job: Job) -> None:
    command, program = list(job.command), os.path.basename(job.command[0])
    if job.nproc_per_node and (program in _LAUNCHERS or command[:2] == ["accelerate", "launch"]):
        raise ValueError(
            f"With --nodes or --nproc-per-node the command is started once for each rank, so leave "
            f"{program} out: -- python train.py"
        )
    for position, masked in enumerate(secrets.mask_arguments(command)):
        if reveals_secret(command[position], masked):
            raise ValueError(
                f"Word {position + 1} of the command ({masked}) looks like a secret, and all who see the "
                "job could read it. Pass it with --secret, and read that variable in the script."
            )
    if "&&" in command:
        raise ValueError(
            f"&& would reach {program} as an argument, and what follows it would never run. "
            "For a shell to read it, write: -- bash -c '...'"
        )
    if operator := next((word for word in command if word in _SHELL_OPERATORS), None):
        logger.warning(
            "%s reaches %s as an argument. For a shell to read it, write: -- bash -c '...'", operator, program
        )


def reveals_secret(value: str, masked: str) -> bool:
    """A path, a number or a shell variable is not a secret, even under a name that suggests one."""
    return value != masked and not (_PATH_OR_NUMBER.search(value) or _SHELL_VARIABLE.search(value))
