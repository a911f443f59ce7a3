"""`det-lite run -- COMMAND`: connects a supervisor to this process's signals, other nodes and scheduler."""

import contextlib
import dataclasses
import json
import logging
import os
import sys
import zlib
from collections.abc import Iterator

from determined_lite import errors
from determined_lite._internal.launch import slurm_allocation
from determined_lite._internal.launch.job import MAX_STALLED_ATTEMPTS, SECRET_VARIABLE, Job, Result
from determined_lite._internal.launch.supervisor.exit_status import made_progress
from determined_lite._internal.launch.supervisor.follower import Follower
from determined_lite._internal.launch.supervisor.nodes import DEFAULT_PORT, Cluster, Peers
from determined_lite._internal.launch.supervisor.supervisor import Supervisor
from determined_lite._internal.record.holder import Holder
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.schedulers import slurm
from determined_lite._internal.schedulers.rank_layout import srun_layout
from determined_lite._internal.stopping.exit_code import EXIT_PERMANENT
from determined_lite._internal.stopping.interruptions import StopReason
from determined_lite._internal.stopping.launcher import forward_stop_requests
from determined_lite._internal.storage.locate import location_text, open_store

logger = logging.getLogger(__name__)

# Carries the job to the followers that we start. It can hold secrets, so it is not an argument.
_FOLLOWER_VARIABLE = "DET_LITE_FOLLOWER"
_STEP_PORTS = range(29000, 29400)


def run_job(
    job: Job,
    *,
    nodes: int | None = None,
    node_rank: int | None = None,
    master_addr: str | None = None,
    master_port: int | None = None,
) -> int:
    """Supervise `job` from the main thread, and return the exit code for this process."""
    secret = os.environ.get(SECRET_VARIABLE) or None
    if node_rank is not None or master_addr is not None:
        if nodes is None or node_rank is None or not master_addr or not 0 <= node_rank < nodes:
            raise ValueError("Give --nodes, --master-addr and --node-rank (from 0) together.")
        cluster = Cluster(nodes, node_rank, master_addr, master_port or DEFAULT_PORT) if nodes > 1 else None
        job = dataclasses.replace(job, nproc_per_node=job.nproc_per_node or 1)
    elif cluster := _step_cluster():
        if nodes not in (None, cluster.size):
            raise ValueError(f"--nodes is {nodes}, but srun started {cluster.size} tasks. Leave --nodes out.")
        cluster = cluster._replace(port=master_port or cluster.port)
    elif (count := nodes or (slurm.node_count() if job.nproc_per_node else 1)) > 1:
        if count > slurm.node_count():
            raise ValueError(
                f"--nodes {count} needs a Slurm job with that many nodes. Elsewhere, run this command "
                "on each machine with --node-rank and --master-addr."
            )
        job = dataclasses.replace(job, nproc_per_node=job.nproc_per_node or 1)
        return _lead(
            job, _followers_through_srun(job, count, master_port or 0, secret or os.urandom(24).hex())
        )
    if cluster and cluster.rank:
        return _follow(job, cluster, secret)
    return _lead(job, contextlib.nullcontext(Peers(cluster, secret) if cluster else None))


def _step_cluster() -> Cluster | None:
    """Under `srun det-lite run`, each task of the step is one node."""
    layout = srun_layout(os.environ)
    if layout is None or layout.size == 1:
        return None
    step = f"{slurm.raw_job_id()}.{slurm.step_id()}"
    port = _STEP_PORTS[zlib.crc32(step.encode()) % len(_STEP_PORTS)]
    return Cluster(layout.size, layout.rank, _node_address(slurm.first_step_node()), port, step)


def _node_address(node: str) -> str:
    return slurm.node_address(node) or node


def _lead(job: Job, peers_context: contextlib.AbstractContextManager[Peers | None]) -> int:
    with contextlib.ExitStack() as signals:
        with peers_context as peers:
            supervisor = Supervisor(job, peers=peers)
            signals.enter_context(forward_stop_requests(supervisor.request_stop))
            with slurm_allocation.watch_preemption(supervisor.request_stop):
                result = supervisor.run()
        subject = "The command" if result.run is None else f"Run {result.run}"
        verb = f"was {result.outcome}" if result.outcome in ("preempted", "cancelled") else result.outcome
        logger.info("%s %s%s", subject, verb, f": {result.reason}" if result.reason else ".")
        if slurm.job_id() and should_requeue(result):
            slurm_allocation.requeue()
    return result.exit_code


def _follow(job: Job, cluster: Cluster, secret: str | None) -> int:
    follower = Follower(job, cluster, secret)
    with forward_stop_requests(follower.request_stop):
        return follower.run()


@contextlib.contextmanager
def _followers_through_srun(job: Job, count: int, port: int, secret: str) -> Iterator[Peers]:
    cluster = Cluster(count, 0, _node_address(slurm.node_name()), port)
    peers = Peers(cluster, secret)
    fields = {
        "command": list(job.command),
        "nproc_per_node": job.nproc_per_node,
        "environment": dict(job.environment),
        "as_determined": job.as_determined,
        "folder": job.folder and os.fspath(job.folder),
        "continuation": job.continuation,
        "storage": job.storage and location_text(job.storage),
    }
    environment = {
        SECRET_VARIABLE: secret,
        _FOLLOWER_VARIABLE: json.dumps({"job": fields, "cluster": cluster._replace(port=peers.port)}),
    }
    with slurm_allocation.step_on_other_nodes(
        count - 1, [sys.executable, "-m", __name__], environment
    ) as step:
        peers.trouble = lambda: None if step.poll() is None else "srun could not start the other nodes."
        yield peers


def should_requeue(result: Result) -> bool:
    """Requeue a preempted job, unless it keeps reaching its time limit without saving."""
    cut_short = result.outcome == "failed" and result.stop.ending.outcome == "preempted"
    if result.exit_code == EXIT_PERMANENT or (result.outcome != "preempted" and not cut_short):
        return False
    warned = result.stop == StopReason.DEADLINE or result.reason == StopReason.DEADLINE.ending.reason
    if (warned or slurm.is_past_time_limit()) and _is_stalled(result):
        logger.warning(
            "Not requeueing: %d attempts in a row made no new checkpoint. Give the job more time.",
            MAX_STALLED_ATTEMPTS,
        )
        return False
    return True


def _is_stalled(result: Result) -> bool:
    if result.run is None:
        return int(slurm.restart_count() or 0) + 1 >= MAX_STALLED_ATTEMPTS
    try:
        state = RunLog(open_store(result.storage), result.run).state
    except errors.Error:
        return False
    job = Holder.current().job
    last = [entry for entry in state.attempts[-MAX_STALLED_ATTEMPTS:] if entry.holder["job"] == job]
    return len(last) == MAX_STALLED_ATTEMPTS and not any(made_progress(state, entry.number) for entry in last)


def _serve_as_follower() -> None:
    logging.basicConfig(format="det-lite: %(message)s")
    given = json.loads(os.environ.pop(_FOLLOWER_VARIABLE))
    cluster = Cluster(*given["cluster"])._replace(rank=slurm.task_rank() + 1)
    _follow(Job(**given["job"]), cluster, os.environ[SECRET_VARIABLE])  # Node 0 sets the job's exit code.


if __name__ == "__main__":
    _serve_as_follower()
