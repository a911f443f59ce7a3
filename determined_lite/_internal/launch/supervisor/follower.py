"""The supervisor of a machine other than the first: it runs node 0's commands and reports exits."""

import dataclasses
import logging
import queue
import threading

from determined_lite import errors
from determined_lite._internal.backends.supervision import LaunchConfig
from determined_lite._internal.launch.job import SECRET_VARIABLE, Job
from determined_lite._internal.launch.supervisor import nodes
from determined_lite._internal.launch.supervisor.child import Child
from determined_lite._internal.launch.supervisor.exit_status import Exit, local_exit
from determined_lite._internal.launch.supervisor.processes import ProcessTree
from determined_lite._internal.launch.supervisor.rank_probe import RankReporter
from determined_lite._internal.launch.supervisor.starter import Starter
from determined_lite._internal.launch.supervisor.supervisor import describe_start_error, initial_launch_config
from determined_lite._internal.ranks.connection import Connection, Notice
from determined_lite._internal.stopping.exit_code import EXIT_PREEMPTED
from determined_lite._internal.stopping.interruptions import StopReason
from determined_lite._internal.stopping.launcher import next_or_none

logger = logging.getLogger(__name__)


class Follower:
    def __init__(self, job: Job, cluster: nodes.Cluster, secret: str | None) -> None:
        self._job = job
        self._cluster = cluster
        self._secret = secret
        self._local_config = initial_launch_config(job)
        self._notices: queue.SimpleQueue[Notice] = queue.SimpleQueue()
        self._stopping = False
        self._child: Child | None = None
        self._reporter: RankReporter | None = None

    def request_stop(self, reason: StopReason) -> None:
        self._stopping = True
        self._notices.put({"asked": int(reason)})

    def run(self) -> int:
        """Returns the first machine's exit code."""
        code = self._run_in_group()
        while code is None:
            self._notices = queue.SimpleQueue()
            if self._stopping:  # Checked after the change of queues, which would drop a request.
                break
            logger.warning("A node has left, so node %d waits for its replacement.", self._cluster.rank)
            try:
                code = self._run_in_group()
            except errors.RankFailed as error:  # Waiting in vain is not this command's failure.
                logger.warning("%s", error)
                break
        return EXIT_PREEMPTED if code is None else code

    def _run_in_group(self) -> int | None:
        """None if the group has lost a machine, which the scheduler will replace."""
        connection = nodes.join(self._cluster, self._secret, lambda: self._stopping)
        if connection is None:
            return EXIT_PREEMPTED
        link = (connection, self._notices)
        threading.Thread(target=_read, args=link, name="det-lite: link", daemon=True).start()
        with connection.socket, ProcessTree() as tree, Starter(tree) as starter:
            try:
                return self._serve(connection, starter)
            finally:
                self._finish_child()

    def _serve(self, connection: Connection, starter: Starter) -> int | None:
        while True:
            match next_or_none(self._notices):
                case {"start": fields, "port": port, "secret": secret}:
                    try:
                        child = self._start(
                            starter, LaunchConfig(**fields), port, secret or self._secret or ""
                        )
                        self._child, self._reporter = child, RankReporter(child.launch_config, connection)
                    except OSError as error:
                        code, reason = describe_start_error(error)
                        logger.error("%s", reason)
                        connection.send({"exit": Exit(code, f"node {self._cluster.rank}")})
                case {"asked": reason}:
                    connection.send({"stop": reason})
                case {"stop": reason} if self._child:
                    self._child.request_stop(StopReason(reason))
                case {"states": True} if self._reporter:
                    self._reporter.send_states()
                case {"signal": signum} if self._child:
                    self._child.send(signum)
                case {"exited": code} if self._child:
                    reports = self._child.launch_config.read_reports()
                    self._finish_child()
                    connection.send(
                        {"exit": local_exit(code, reports, f"the command on node {self._cluster.rank}")}
                    )
                case {"leave": code, "rejoin": rejoin}:
                    return None if rejoin else int(code)
                case {"lost": True} if self._cluster.replaces_nodes:
                    return None
                case {"lost": True}:
                    logger.error("The connection to node 0 has ended, so node %d leaves.", self._cluster.rank)
                    return 1

    def _start(self, starter: Starter, launch_config: LaunchConfig, port: int, secret: str) -> Child:
        local = self._local_config
        launch_config = launch_config._replace(
            folder=starter.tree.new_folder(),
            slurm_job=local.slurm_job,
            storage=local.storage or launch_config.storage,
        )
        return Child(
            dataclasses.replace(self._job, environment={**self._job.environment, SECRET_VARIABLE: secret}),
            launch_config,
            starter,
            lambda code: self._notices.put({"exited": code}),
            node=self._cluster.rank,
            torchrun_options=self._cluster.torchrun_options(port),
        )

    def _finish_child(self) -> None:
        child, self._child = self._child, None
        if self._reporter:
            self._reporter.stop()
        if child:
            child.clean_up()
            child.output.finish("")
            child.output.close()


def _read(connection: Connection, notices: queue.SimpleQueue[Notice]) -> None:
    while notice := connection.receive():
        notices.put(notice)
    notices.put({"lost": True})
