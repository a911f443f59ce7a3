"""What Slurm says about the current job, through its variables, `scontrol` and `squeue`."""

import contextlib
import math
import os
import re
import subprocess

from determined_lite import errors
from determined_lite._internal.schedulers.rank_layout import Environment, srun_layout

VARIABLE_PREFIXES = ("SLURM_", "SLURMD_")
RECORDED_VARIABLES = (
    *("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID"),
    *("SLURM_RESTART_COUNT", "SLURM_JOB_PARTITION", "SLURM_JOB_NODELIST"),
)

_CONFIG_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER")
_CLIENT_VARIABLES = (*_CONFIG_VARIABLES, "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_TIME_FORMAT")
_JOB_ID_VARIABLES = (*_CONFIG_VARIABLES, "SLURM_JOB_ID", "SLURM_CLUSTER_NAME", "SLURM_WORKING_CLUSTER")

_EARLIEST_END_TIME = 1e9
_TIME_LEFT = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")
_SCONTROL_TIMEOUT, _SQUEUE_TIMEOUT = 60, 10


def raw_job_id(environment: Environment = os.environ) -> str | None:
    """The job's number, which differs between the tasks of an array. Slurm's commands need `job_id()`."""
    return environment.get("SLURM_JOB_ID")


def job_id(environment: Environment = os.environ) -> str | None:
    """The job's number, or ARRAY_TASK in an array.

    An array's last task has the number of the whole array, so a command given that number affects every task.
    """
    if not (job := raw_job_id(environment)):
        return None
    array = environment.get("SLURM_ARRAY_JOB_ID")
    return f"{array}_{array_task(environment) or ''}" if array else job


def array_task(environment: Environment = os.environ) -> str | None:
    return environment.get("SLURM_ARRAY_TASK_ID")


def cluster_name(environment: Environment = os.environ) -> str | None:
    return environment.get("SLURM_CLUSTER_NAME")


def restart_count(environment: Environment = os.environ) -> str:
    return environment.get("SLURM_RESTART_COUNT", "0")


def end_time(environment: Environment = os.environ) -> float:
    """The time limit when the job began, or infinity. Older Slurm releases do not export it."""
    text = environment.get("SLURM_JOB_END_TIME", "")
    return int(text) if text.isdecimal() and int(text) > _EARLIEST_END_TIME else math.inf


def cpus_per_task() -> str | None:
    return os.environ.get("SLURM_CPUS_PER_TASK")


def node_name() -> str:
    return os.environ["SLURMD_NODENAME"]


def was_submitted_elsewhere() -> bool:
    """Whether the job is known to have been submitted on another machine than this one."""
    here = os.uname().nodename
    return os.environ.get("SLURM_SUBMIT_HOST", here).partition(".")[0] != here.partition(".")[0]


def task_rank() -> int:
    return int(os.environ["SLURM_PROCID"])


def step_id(environment: Environment = os.environ) -> str:
    return environment.get("SLURM_STEP_ID", "")


def in_step() -> bool:
    return srun_layout(os.environ) is not None


def can_start_steps() -> bool:
    """True on a node of the job, outside any step. `salloc` also sets the job's variables on a login node."""
    return bool(job_id() and os.environ.get("SLURMD_NODENAME")) and not in_step()


def node_count() -> int:
    """How many nodes this process could start a step on."""
    return int(os.environ.get("SLURM_JOB_NUM_NODES") or 1) if can_start_steps() else 1


def without_job(environment: Environment) -> dict[str, str]:
    """Remove the variables that describe the current job, and keep those that configure Slurm's commands."""
    return _without(environment, (*VARIABLE_PREFIXES, "SRUN_"), keep=_CLIENT_VARIABLES)


def without_job_options(environment: Environment) -> dict[str, str]:
    """Remove the options that `srun` would inherit from the job, and keep what identifies the job."""
    return _without(environment, ("SLURM_", "SRUN_"), keep=_JOB_ID_VARIABLES)


def without_job_totals(environment: Environment) -> dict[str, str]:
    """`srun` would take the whole job's GPU count as its own request. With none, it gets its nodes' share."""
    return {name: value for name, value in environment.items() if name != "SLURM_GPUS"}


def without_queue_filters(environment: Environment) -> dict[str, str]:
    """A user's defaults for `squeue` can hide even a job that is asked for by its id."""
    return _without(environment, ("SQUEUE_",), keep=())


def _without(environment: Environment, prefixes: tuple[str, ...], keep: tuple[str, ...]) -> dict[str, str]:
    return {
        name: value for name, value in environment.items() if name in keep or not name.startswith(prefixes)
    }


def first_step_node(environment: Environment = os.environ) -> str:
    """The first name in the step's host list, such as "rack[1-2]-n[07,09],login". Empty outside a step."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", environment.get("SLURM_STEP_NODELIST", "")).split(",")[0]


def node_address(node: str) -> str | None:
    """Ask the controller for a node's address, since a node's name need not be a host name."""
    found = re.search(r"\bNodeAddr=(\S+)", _scontrol("show", "node", node))
    return found[1] if found else None


def node_host(node: str) -> str:
    """The node's name if it resolves, else its address. DNS comes first because every rank calls this."""
    import socket

    with contextlib.suppress(OSError):
        socket.getaddrinfo(node, None)
        return node
    with contextlib.suppress(errors.Error):
        if address := node_address(node):
            return address
    raise ValueError(
        f"Slurm's node name {node!r} is not a host name, and scontrol gave no address for it. "
        "Set DET_CHIEF_IP to the address of the step's first node."
    )


def time_left(job: str) -> float | None:
    """Ask for the seconds until the time limit. Raises `FileNotFoundError` if `squeue` is not installed."""
    done = _run(["squeue", "--noheader", f"--jobs={job}", "--format=%L"], _SQUEUE_TIMEOUT)
    if done.returncode:
        raise OSError(done.stderr.strip())
    return parse_time_left(done.stdout)


def parse_time_left(text: str) -> float | None:
    """The seconds in squeue's "[[days-]hours:]minutes:seconds", or None if Slurm does not know."""
    if text.strip() == "UNLIMITED":
        return math.inf
    if found := _TIME_LEFT.fullmatch(text.strip()):
        days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    return None


def is_past_time_limit() -> bool:
    """Ask the controller, because the SIGTERM at the time limit looks like any other."""
    with contextlib.suppress(errors.Error):
        if job := job_id():
            return _fields(describe_job(job)).get("Reason") == "TimeLimit"
    return False


def describe_job(job: str) -> str:
    return _scontrol("show", "job", job)


def wants_requeue(description: str) -> bool:
    """Decide from `describe_job()`. Only the job's state tells scancel's SIGTERM from preemption's."""
    fields = _fields(description)
    if fields.get("BatchFlag", "0") == "0" or fields.get("Requeue") == "0":
        return False
    if fields.get("Restarts", "0") != restart_count():  # Slurm has requeued it already.
        return False
    return fields.get("JobState") == "RUNNING" or fields.get("Reason") == "TimeLimit"


def requeue(job: str) -> None:
    _scontrol("requeue", job)


def _fields(description: str) -> dict[str, str]:
    # The first line is skipped because the job's name is in it, and may look like fields.
    return dict(reversed(re.findall(r"(?:^|\s)(\w+)=(\S*)", description.partition("\n")[2])))


def _scontrol(*arguments: str) -> str:
    try:
        done = _run(["scontrol", *arguments], _SCONTROL_TIMEOUT)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise errors.Error(f"scontrol {arguments[0]} failed: {error}") from None
    # After a successful requeue, Slurm's SIGTERM can kill scontrol before it exits.
    if done.returncode > 0 or (done.returncode and arguments[0] != "requeue"):
        raise errors.Error(f"scontrol {arguments[0]} failed: {done.stderr.strip() or done.stdout.strip()}")
    return done.stdout


def _run(command: list[str], timeout: float) -> subprocess.CompletedProcess[str]:
    # In its own session, the command survives a stop signal sent to our process group.
    return subprocess.run(
        command,
        env=without_queue_filters(os.environ),
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout,
        start_new_session=True,
    )
