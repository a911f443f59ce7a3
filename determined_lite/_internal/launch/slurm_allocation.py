"""Inside a Slurm job: hearing of preemption early, reaching the other nodes, and requeueing."""

import contextlib
import logging
import os
import re
import subprocess
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence

from determined_lite import errors
from determined_lite._internal.launch.supervisor.nodes import Cluster
from determined_lite._internal.schedulers.rank_layout import srun_layout
from determined_lite._internal.stopping.interruptions import StopReason

logger = logging.getLogger(__name__)

_PORTS = range(29000, 29400)
_COMMAND_SECONDS = 60
_STEP_PATIENCE = 10
_STARTED = time.time()


def job_id() -> str | None:
    """In an array's last task SLURM_JOB_ID is the array's id, and requeueing that requeues every task."""
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array and task else os.environ.get("SLURM_JOB_ID") or None


def in_step() -> bool:
    return srun_layout(os.environ) is not None


def node_count() -> int:
    """How many nodes this process could start a step on. A login node has no share of an allocation."""
    on_node = job_id() and os.environ.get("SLURMD_NODENAME") and not in_step()
    return int(os.environ.get("SLURM_JOB_NUM_NODES") or 1) if on_node else 1


def step_cluster() -> Cluster | None:
    """Under `srun det-lite run`, the step's tasks."""
    layout = srun_layout(os.environ)
    if layout is None or layout.size == 1:
        return None
    first = _scontrol("show", "hostnames", os.environ["SLURM_STEP_NODELIST"]).split()[0]
    step = f"{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}"
    port = _PORTS[zlib.crc32(step.encode()) % len(_PORTS)]
    return Cluster(layout.size, layout.rank, node_address(first), port, step)


def node_address(node: str) -> str:
    """A node's name need not be a host name."""
    found = re.search(r"\bNodeAddr=(\S+)", _scontrol("show", "node", node))
    return found[1] if found else node


@contextlib.contextmanager
def step_on_other_nodes(
    count: int, command: Sequence[str], environment: Mapping[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    options = [
        f"--nodes={count}",
        f"--ntasks={count}",
        "--ntasks-per-node=1",
        "--cpu-bind=none",
        "--export=ALL",
    ]
    if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):
        options.append(f"--cpus-per-task={cpus}")  # From 22.05, srun does not inherit it.
    step = subprocess.Popen(
        [
            "srun",
            "--quiet",
            *options,
            f"--exclude={os.environ['SLURMD_NODENAME']}",
            "--job-name=det-lite",
            *command,
        ],
        env={**os.environ, **environment},
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield step
    finally:
        _end_step(step)


@contextlib.contextmanager
def heeding_preemption(request_stop: Callable[[StopReason], object]) -> Iterator[None]:
    """Slurm warns only job steps when the grace time begins, so keep an idle one for its signal to end."""
    if not os.environ.get("SLURMD_NODENAME") or not job_id() or in_step():
        yield
        return
    # Of the job's options, only those that say which job it is should reach this step.
    kept = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JOB_ID", "SLURM_CLUSTER_NAME", "SLURM_WORKING_CLUSTER")
    environment = {
        name: value
        for name, value in os.environ.items()
        if name in kept or not name.startswith(("SLURM_", "SRUN_"))
    }
    options = [
        "--overlap",
        "--nodes=1",
        "--ntasks=1",
        "--mem=0",
        "--gres=none",
        "--mpi=none",
        "--cpu-bind=none",
    ]
    try:
        step = subprocess.Popen(
            ["srun", *options, "--job-name=det-lite-watch", "/bin/cat"],
            env=environment,
            stdin=subprocess.PIPE,  # It closes when we end, however we end.
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    except OSError:
        yield  # A container need not have Slurm's commands.
        return
    leaving = threading.Event()

    def watch() -> None:
        code = step.wait()
        if leaving.is_set():
            return
        if code > 128 or code < 0:
            request_stop(StopReason.SUPERVISOR)
        else:
            logger.warning("srun ended with code %d, so preemption is noticed only at its SIGTERM.", code)

    watcher = threading.Thread(target=watch, name="det-lite: preemption", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        leaving.set()
        assert step.stdin is not None
        step.stdin.close()
        _end_step(step, patience=1)
        watcher.join()


def _end_step(step: subprocess.Popen[bytes], patience: float = _STEP_PATIENCE) -> None:
    for end in (step.terminate, step.kill):
        with contextlib.suppress(subprocess.TimeoutExpired):
            step.wait(patience)
            return
        end()
    step.wait()


def requeue() -> bool:
    """Put this job back in the queue, unless it was cancelled or Slurm has seen to that.

    Slurm then ends the job with SIGTERM, so call this last, with a handler in place.
    """
    if (job := job_id()) is None:
        return False
    if _began_after_deadline():
        logger.warning("Not requeueing: DET_LITE_DEADLINE had passed before the job began.")
        return False
    try:
        if not wants_requeue(_scontrol("show", "job", job)):
            return False
        logger.warning("Requeueing Slurm job %s.", job)
        _scontrol("requeue", job)
    except errors.Error as error:
        logger.warning("Job %s could not be requeued, so submit it again to continue: %s", job, error)
        return False
    return True


def _began_after_deadline() -> bool:
    """A requeued job keeps its variables, so it would take one step and stop again, for ever."""
    from determined_lite._internal.stopping.deadline import configured_deadline

    with contextlib.suppress(ValueError):  # The command has reported it.
        deadline, followed_job = configured_deadline(os.environ)
        return deadline is not None and followed_job is None and deadline.end <= _STARTED
    return False


def is_past_time_limit() -> bool:
    """Slurm's SIGTERM at the limit looks like any other."""
    with contextlib.suppress(errors.Error):
        if job := job_id():
            return _fields(_scontrol("show", "job", job)).get("Reason") == "TimeLimit"
    return False


def wants_requeue(description: str) -> bool:
    """By `scontrol show job`. Both scancel and preemption send SIGTERM; only the job's state differs."""
    fields = _fields(description)
    if fields.get("BatchFlag", "0") == "0" or fields.get("Requeue") == "0":
        return False
    if fields.get("Restarts", "0") != os.environ.get("SLURM_RESTART_COUNT", "0"):
        return False
    return fields.get("JobState") == "RUNNING" or fields.get("Reason") == "TimeLimit"


def _fields(description: str) -> dict[str, str]:
    # A job's name comes first and could hold anything.
    return dict(reversed(re.findall(r"(?:^|\s)(\w+)=(\S*)", description.partition("\n")[2])))


def _scontrol(*arguments: str) -> str:
    try:
        done = subprocess.run(
            ["scontrol", *arguments],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_COMMAND_SECONDS,
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise errors.Error(f"scontrol {arguments[0]} failed: {error}") from None
    # After a requeue, Slurm's SIGTERM can reach scontrol before it has left.
    if done.returncode > 0 or (done.returncode and arguments[0] != "requeue"):
        raise errors.Error(f"scontrol {arguments[0]} failed: {done.stderr.strip() or done.stdout.strip()}")
    return done.stdout
