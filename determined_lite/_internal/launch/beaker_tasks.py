"""What each task of a Beaker launch runs, where, and under which run name."""

import logging
import os
import pathlib
import re
import shlex
import sys
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from determined_lite._internal.hooks import attached
from determined_lite._internal.launch.beaker_naming import RunNames
from determined_lite._internal.launch.beaker_settings import Mount, Settings, reveals_secret
from determined_lite._internal.launch.job import Job, as_options
from determined_lite._internal.launch.supervisor.nodes import holds_secret
from determined_lite._internal.storage.locate import (
    check_config,
    parse_location,
    shared_fs_folder,
)
from determined_lite._internal.util import secrets

logger = logging.getLogger(__name__)

_LAUNCHERS = ("torchrun", "deepspeed", "mpirun", "det-lite")
# Unlike &&, each of these can also be a value, such as a separator.
_SHELL_OPERATORS = ("||", "|", ">", ">>")
# Replicas share their machine's ports with other jobs.
_PORTS = range(29400, 30000)
_NETWORK_DEVICES = "/sys/class/net"
_TCPXO = "/var/lib/tcpxo/lib64"  # Google's network plug-in for NCCL


class Supervision(NamedTuple):
    """The options that `det-lite run` is given. Its `storage`, unlike the site's, overrides the script's."""

    run: str | None = None
    storage: str | None = None
    nproc_per_node: str | None = None
    max_restarts: int | None = None
    grace: float | None = None
    hang_timeout: float | None = None
    as_determined: bool | None = None
    workers: int | None = None  # set for an experiment file, whose arguments take the command's place


class Task(NamedTuple):
    name: str
    run: str | None  # None for a worker of an experiment
    script: str  # for sh, which gets `words` as arguments so that it does not expand them
    words: Sequence[str]
    environment: Mapping[str, str]


def plan_tasks(
    commands: Sequence[Sequence[str]], settings: Settings, supervision: Supervision, names: RunNames
) -> list[Task]:
    """Raises `ValueError` for a launch that cannot work."""
    if supervision.nproc_per_node is None and settings.nodes > 1:
        supervision = supervision._replace(nproc_per_node=str(settings.gpus or 1))
    _check_commands(commands, settings, supervision)
    mounts = settings.mounts()
    folder = None if settings.pure_docker_mode else _working_folder(mounts)
    given = supervision.storage or settings.env.get("DET_LITE_STORAGE") or os.environ.get("DET_LITE_STORAGE")
    storage = _durable_storage(given or settings.storage, mounts, folder, required=settings.supervise)
    supervision = supervision._replace(storage=supervision.storage and storage)
    environment = _environment(settings)
    if storage is not None:
        environment["DET_LITE_STORAGE"] = storage

    tasks = []
    for index, command in enumerate(commands):
        name = f"{settings.task_name}__{index}"
        if supervision.workers:
            tasks.append(
                Task(name, None, _script(settings, supervision, mounts, folder), command, environment)
            )
            continue
        if supervision.run is not None:
            run = supervision.run if len(commands) == 1 else f"{supervision.run}__{index}"
        else:
            run = names.choose(name, command, storage)
        script = _script(settings, supervision._replace(run=run), mounts, folder)
        tasks.append(Task(name, run, script, command, {**environment, "DET_LITE_RUN": run}))
    return tasks


def _check_commands(commands: Sequence[Sequence[str]], settings: Settings, supervision: Supervision) -> None:
    options = {
        supervision.max_restarts,
        supervision.grace,
        supervision.hang_timeout,
        supervision.as_determined,
    }
    if not settings.supervise and options != {None}:
        raise ValueError(
            "--hang-timeout, --max-restarts, --grace and --as-determined are the supervisor's, "
            "and --no-supervise leaves it out."
        )
    for command in commands or [[]]:
        Job(command=command, run=supervision.run, nproc_per_node=supervision.nproc_per_node)
        program = os.path.basename(command[0])
        if supervision.nproc_per_node and (program in _LAUNCHERS or command[:2] == ["accelerate", "launch"]):
            raise ValueError(
                f"With --nodes or --nproc-per-node the command is started once for each rank, so leave "
                f"{program} out: -- python train.py"
            )
        for position, masked in enumerate(secrets.mask_arguments(command)):
            if reveals_secret(command[position], masked):
                raise ValueError(
                    f"Word {position + 1} of the command ({masked}) looks like a secret, and all who see the "
                    "experiment could read it. Pass --secret NAME, and read the variable NAME in the script."
                )
        if "&&" in command:
            raise ValueError(
                f"&& would reach {program} as an argument, and what follows it would never run. "
                "For a shell to read it, write: -- bash -c '...'"
            )
        if operator := next((word for word in command if word in _SHELL_OPERATORS), None):
            logger.warning(
                "%s reaches %s as an argument. For a shell to read it, write: -- bash -c '...'",
                operator,
                program,
            )


def _working_folder(mounts: Sequence[Mount]) -> str:
    here = os.getcwd()
    typed = os.environ.get("PWD", "")  # A shared folder is often reached through a link.
    for path in (here, *([typed] if os.path.realpath(typed) == here else [])):
        if inside := _in_container(path, mounts):
            return inside
    raise ValueError(
        f"The task would start in {here}, which is on none of its mounts. Launch from the shared folder, "
        "name that with --shared-folder (or `shared_folder` in the settings file), or use --pure_docker_mode."
    )


def _in_container(path: str, mounts: Sequence[Mount]) -> str | None:
    """The writable container path for `path`, which may be a container path or a host path."""
    pure = pathlib.PurePosixPath(path)
    around = [mount for mount in mounts if pure.is_relative_to(mount.target)]
    if around:
        return None if max(around, key=lambda mount: len(mount.target)).kind == "beaker" else path
    for mount in mounts:
        if mount.kind == "host_path" and pure.is_relative_to(mount.source):
            return str(mount.target / pure.relative_to(mount.source))
    return None


def _durable_storage(
    text: str | None, mounts: Sequence[Mount], folder: str | None, *, required: bool
) -> str | None:
    way_out = "Give --storage an s3://, gs:// or az:// URL, or a folder under --mount or the shared folder."
    if text is None:
        if required:
            raise ValueError(f"No storage is set, so checkpoints would vanish with the container. {way_out}")
        return None
    kind, config = check_config(parse_location(text))
    if holds_secret(text):
        raise ValueError("The storage config holds credentials. Leave them out, and pass them with --secret.")
    if kind not in ("directory", "shared_fs"):
        return text
    path = config["container_path"] if kind == "directory" else shared_fs_folder(config, None)
    path = os.path.normpath(os.path.join(folder or "", os.path.expanduser(path)))
    if inside := _in_container(path, mounts) or (folder and _in_container(os.path.realpath(path), mounts)):
        return inside
    raise ValueError(
        f"The storage {path} is neither a bucket nor on a writable mount, so it would vanish with the "
        f"container. {way_out}"
    )


def _environment(settings: Settings) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if re.fullmatch(r"HF_\w+_CACHE", name)}
    if not settings.pure_docker_mode:
        # Git refuses a checkout that another user owns. Variables allow it without editing any config.
        git = {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "safe.directory", "GIT_CONFIG_VALUE_0": "*"}
        variables |= {"PATH": os.environ.get("PATH", ""), **git}
    variables = {name: value for name, value in variables.items() if value and name not in settings.secret}
    return {**variables, **attached.environment(settings.hook), **settings.env}


def _nccl_setup() -> str:
    """Shell lines that give NCCL the node's fast network, unless the task has chosen a network itself."""
    # mlx5_bond_0 is Ethernet on Beaker's InfiniBand clusters. TCPXO's profile needs bash.
    return f"""if [ -n "$NCCL_SOCKET_IFNAME" ]; then :
elif grep -qsx up {_NETWORK_DEVICES}/ib*/operstate; then
  export NCCL_SOCKET_IFNAME=ib NCCL_IB_HCA="${{NCCL_IB_HCA:-^=mlx5_bond_0}}"
elif [ -f {_TCPXO}/nccl-env-profile.sh ]; then
  export NCCL_LIB_DIR={_TCPXO} LD_LIBRARY_PATH="{_TCPXO}${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"
  eval "$(bash -c '. {_TCPXO}/nccl-env-profile.sh >&2; set -o posix; export -p' | grep '^export NCCL_')"
fi"""


def _script(settings: Settings, supervision: Supervision, mounts: Sequence[Mount], folder: str | None) -> str:
    lines = [] if folder is None else ["umask 002", f"cd {shlex.quote(folder)} || exit"]
    options = {"nproc-per-node": supervision.nproc_per_node}
    peers = ""
    if settings.nodes > 1 and settings.gpus:
        lines.append(_nccl_setup())
    if settings.nodes > 1:
        port = _PORTS[zlib.crc32(str(supervision.run).encode()) % len(_PORTS)]
        options |= {"nnodes": str(settings.nodes), "master-port": str(port)}
        peers = ' --node-rank="$BEAKER_REPLICA_RANK" --master-addr="$BEAKER_LEADER_REPLICA_HOSTNAME"'
    if settings.supervise:
        options |= {
            name.replace("_", "-"): str(value)
            for name, value in supervision._asdict().items()
            if value is not None and name != "as_determined"
        }
        has_our_python = folder is not None and _in_container(sys.executable, mounts) == sys.executable
        program = [*([sys.executable, "-m", "determined_lite"] if has_our_python else ["det-lite"]), "run"]
        if supervision.as_determined is not None:
            program.append("--as-determined" if supervision.as_determined else "--no-as-determined")
        missing = "This image has no det-lite. Install determined-lite in it, or launch with --no-supervise."
        lines.append(
            f"command -v {shlex.quote(program[0])} >/dev/null || {{ echo '{missing}' >&2; exit 127; }}"
        )
    elif supervision.nproc_per_node:
        program = ["torchrun", "--no-python", *([] if peers else ["--standalone"])]
    else:
        return "\n".join([*lines, 'exec "$@"'])
    words = [*program, *as_options(options)]
    dashes = " --" if settings.supervise and not supervision.workers else ""
    return "\n".join([*lines, f'exec {shlex.join(words)}{peers}{dashes} "$@"'])
