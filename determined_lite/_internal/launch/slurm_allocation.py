"""Inside a Slurm job: detecting preemption early, starting steps on the other nodes, and requeueing."""

import contextlib
import logging
import os
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from determined_lite import errors
from determined_lite._internal.schedulers import slurm
from determined_lite._internal.stopping.deadline import was_set_and_passed
from determined_lite._internal.stopping.interruptions import StopReason

logger = logging.getLogger(__name__)

_STEP_TIMEOUT = 10
_STARTED = time.time()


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
    if cpus := slurm.cpus_per_task():
        options.append(f"--cpus-per-task={cpus}")  # From 22.05, srun does not inherit it.
    step = subprocess.Popen(
        [
            "srun",
            "--quiet",
            *options,
            f"--exclude={slurm.node_name()}",
            "--job-name=det-lite",
            *command,
        ],
        env=slurm.without_job_totals({**os.environ, **environment}),
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield step
    finally:
        _end_step(step)


@contextlib.contextmanager
def watch_preemption(request_stop: Callable[[StopReason], object]) -> Iterator[None]:
    """Slurm signals only job steps when the grace time begins, so run an idle step and watch for its end."""
    if not slurm.can_start_steps():
        yield
        return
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
            env=slurm.without_job_options(os.environ),
            stdin=subprocess.PIPE,  # The step ends when this closes, even if we are killed.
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
        _end_step(step, timeout=1)
        watcher.join()


def _end_step(step: subprocess.Popen[bytes], timeout: float = _STEP_TIMEOUT) -> None:
    for end in (step.terminate, step.kill):
        with contextlib.suppress(subprocess.TimeoutExpired):
            step.wait(timeout)
            return
        end()
    step.wait()


def requeue() -> bool:
    """Put this job back in the queue, unless it was cancelled or Slurm has requeued it already.

    Slurm then ends the job with SIGTERM, so call this last, with a handler in place.
    """
    if (job := slurm.job_id()) is None:
        return False
    if _began_after_deadline():
        logger.warning("Not requeueing: DET_LITE_DEADLINE had passed before the job began.")
        return False
    try:
        if not slurm.wants_requeue(slurm.describe_job(job)):
            return False
        logger.warning("Requeueing Slurm job %s.", job)
        slurm.requeue(job)
    except errors.Error as error:
        logger.warning("Job %s could not be requeued, so submit it again to continue: %s", job, error)
        return False
    return True


def _began_after_deadline() -> bool:
    with contextlib.suppress(ValueError):  # The command has reported it.
        return was_set_and_passed(os.environ, _STARTED)
    return False
