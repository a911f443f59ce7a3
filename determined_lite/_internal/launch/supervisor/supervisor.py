"""Starting a command, stopping it gracefully, and restarting it after crashes and hangs."""

import contextlib
import dataclasses
import logging
import math
import os
import queue
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from determined_lite import errors
from determined_lite._internal.backends.supervision import AttemptRef, ChildReports, LaunchConfig
from determined_lite._internal.hooks.relay import Relay
from determined_lite._internal.launch.job import SECRET_VARIABLE, Job, Result
from determined_lite._internal.launch.supervisor.child import Child
from determined_lite._internal.launch.supervisor.exit_status import (
    Exit,
    ExitStatus,
    cause_rank,
    classify_exit,
    local_exit,
    made_progress,
)
from determined_lite._internal.launch.supervisor.hangs import HangWatch, Silence, least_silence
from determined_lite._internal.launch.supervisor.nodes import Event, NodeExit, Peers
from determined_lite._internal.launch.supervisor.prefetch import prefetching
from determined_lite._internal.launch.supervisor.processes import ProcessTree
from determined_lite._internal.launch.supervisor.starter import Starter
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import first_release
from determined_lite._internal.record.runs.heartbeat import read_heartbeat
from determined_lite._internal.record.runs.launches import launch_identity
from determined_lite._internal.record.runs.stops import StopRequestWatcher
from determined_lite._internal.schedulers import slurm
from determined_lite._internal.stopping.exit_code import (
    EXIT_CANCELLED,
    EXIT_HUNG,
    EXIT_PERMANENT,
    EXIT_PREEMPTED,
)
from determined_lite._internal.stopping.interruptions import StopReason, StopRequests
from determined_lite._internal.stopping.launcher import next_or_none
from determined_lite._internal.stopping.progress import HangAlert
from determined_lite._internal.storage.locate import location_text, open_store
from determined_lite._internal.util import secrets
from determined_lite._internal.util.background import Periodic

logger = logging.getLogger(__name__)

_TERM_TO_KILL = 10.0
# When one machine fails, the ranks on the others notice within seconds, and record why.
_FAILURE_TO_TERM, _FAILURE_TO_KILL = 15.0, 45.0
_HANG_TO_LOST = 60.0
_RESTART_PAUSE = 0.5
_STOP_POLL_INTERVAL = 3.0


class Supervisor:
    """Runs a `Job` once. Many can run side by side, each on a thread of its own."""

    def __init__(self, job: Job, *, peers: Peers | None = None) -> None:
        secret = job.environment.get(SECRET_VARIABLE) or os.environ.get(SECRET_VARIABLE)
        secret = peers.secret if peers else secret or os.urandom(24).hex()
        self._job = dataclasses.replace(job, environment={**job.environment, SECRET_VARIABLE: secret})
        self._peers = peers or Peers()
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._requests = StopRequests()  # those made on this machine
        self._shared_requests = StopRequests()  # those of other machines, and of `det-lite stop`
        self._interrupts = 0
        self._launch_config = initial_launch_config(job)
        self._stop_watcher, self._poll_lock = StopRequestWatcher(), threading.Lock()
        self._last_attempt: AttemptRef | None = None
        self._silence = Silence(job.hang_timeout)
        self._missed_alert: HangAlert | None = None
        self._tidying = contextlib.ExitStack()  # what is left to do after the last start

    def request_stop(self, reason: StopReason = StopReason.SUPERVISOR) -> None:
        """Ask the command to save and exit. Any thread or signal handler may call this."""
        if reason == StopReason.INTERRUPT:
            self._interrupts += 1
        self._requests.request_stop(reason)
        self._events.put(None)

    def _add_stop_request(self, reason: StopReason) -> None:
        """Does not count interrupts, because one Ctrl-C can reach every machine and be forwarded here."""
        self._shared_requests.request_stop(reason)
        self._events.put(None)

    @property
    def _stop(self) -> StopReason:
        return max(self._requests.reason, self._shared_requests.reason)

    def run(self, on_result: Callable[[Result], object] = lambda result: None) -> Result:
        """`on_result` is called once the processes are gone and their output is stored, before tidying up."""
        with ProcessTree() as tree, Starter(tree) as starter, self._tidying:
            polling = Periodic("Looking for stop requests", self._poll_stop_request, _STOP_POLL_INTERVAL)
            polling.start()
            try:
                on_result(result := self._run_with_replacements(starter))
            finally:
                polling.stop()
        return result

    def _run_with_replacements(self, starter: Starter) -> Result:
        result = self._run_group(starter)
        while self._has_lost_a_node(result):
            if self._requests.reason:
                return result._replace(exit_code=EXIT_PREEMPTED)
            logger.warning("A node has left, so the others wait for its replacement.")
            self._peers, self._events = self._peers.renewed(), queue.SimpleQueue()
            self._shared_requests = StopRequests()
            try:
                result = self._run_group(starter)
            except errors.RankFailed as error:  # Waiting in vain is not this command's failure.
                return result._replace(outcome="preempted", exit_code=EXIT_PREEMPTED, reason=str(error))
        return result

    def _run_group(self, starter: Starter) -> Result:
        """Wait for the other machines, run the command on all of them, and let them go."""
        result = Result("failed", 1)
        try:
            self._peers.gather(self._events.put, self._add_stop_request, lambda: bool(self._stop))
            result = self._restart_until_done(starter)
            if self._peers.size > 1:  # Once another machine has exited, the scheduler may end this one.
                self._tidying.close()
        finally:
            self._peers.dismiss(result.exit_code, rejoin=self._has_lost_a_node(result))
        return result

    def _has_lost_a_node(self, result: Result) -> bool:
        """Whether the command ended only because a machine left, which the scheduler will replace."""
        if not self._peers.can_be_replaced or result.exit_code in (0, EXIT_CANCELLED, EXIT_PERMANENT):
            return False
        return self._peers.lost or result.stop == StopReason.SUPERVISOR

    def _poll_stop_request(self) -> None:
        """Check for `det-lite stop` here too, so it ends a script that never asks and prevents a restart."""
        with self._poll_lock, contextlib.suppress(errors.Error):
            if self._launch_config.folder and (attempts := self._launch_config.read_reports().attempts):
                self._last_attempt = attempts[-1]
            if (last := self._last_attempt) and self._stop_watcher.is_asked(
                last.storage, last.run, last.attempt
            ):
                self._add_stop_request(StopReason.COMMAND)

    def _restart_until_done(self, starter: Starter) -> Result:
        job, restarts, stalled, corrected = self._job, 0, 0, False
        result = Result("failed", 1)
        while True:
            self._tidying.close()
            if self._stop:
                status = classify_exit(Exit(0), ChildReports([]), self._stop)._replace(
                    reason=self._stop.ending.reason
                )
                return Result(*status[:3], result.run, result.storage, result.attempt, self._stop)
            with self._prefetching():
                status, reports, result = self._start_once(starter)
            if reports.correction and not corrected and not self._peers.lost:
                corrected = True
                run, storage = reports.correction
                self._launch_config = self._launch_config._replace(known_run=run, known_storage=storage)
                continue
            if reports.attempts:
                run, storage, _ = reports.attempts[0]
                self._launch_config = self._launch_config._replace(
                    known_run=run, known_storage=storage, restarted=True
                )
            if not status.may_restart or self._peers.lost:
                break
            if reports.goes_back:  # The guard limits its own retries.
                logger.warning("Starting again, because %s", result.reason)
                continue
            stalled = 0 if any(map(_made_progress, reports.attempts)) else stalled + 1
            if restarts >= job.max_restarts:
                break
            if job.max_stalled_attempts is not None and stalled >= job.max_stalled_attempts:
                logger.warning("Giving up after %d attempts in a row without a new checkpoint.", stalled)
                break
            restarts += 1
            logger.warning("Restart %d of %d, because %s", restarts, job.max_restarts, result.reason)
            with contextlib.suppress(queue.Empty):
                self._events.put(self._events.get(timeout=_RESTART_PAUSE * min(stalled, 10)))
        return result

    def _prefetching(self) -> contextlib.AbstractContextManager[None]:
        """On several machines, each may need only its own part of the checkpoint."""
        config = self._launch_config
        if config.known_storage and config.known_run and self._peers.size == 1:
            return prefetching(config.known_storage, config.known_run)
        return contextlib.nullcontext()

    def _start_once(self, starter: Starter) -> tuple[ExitStatus, ChildReports, Result]:
        launch_config = self._launch_config = self._launch_config._replace(folder=starter.tree.new_folder())
        options = self._peers.start(launch_config)
        relay = Relay(
            launch_config.folder,
            {**os.environ, **self._job.environment},
            launch_config.run or launch_config.known_run,
        )
        job = dataclasses.replace(self._job, environment={**self._job.environment, **relay.environment})
        try:
            child = Child(job, launch_config, starter, self._post_exit, torchrun_options=options)
        except OSError as error:
            status = ExitStatus("failed", *describe_start_error(error))
            relay.report(status.outcome, status.reason)
            return status, ChildReports([]), Result(*status[:3])
        last_line = ""
        hangs = HangWatch(launch_config, self._silence, self._peers, relay, kills=bool(job.hang_timeout))
        try:
            try:
                hangs.start(self._missed_alert)
                exit = self._wait(child, hangs)
            finally:
                child.clean_up()
                hangs.stop()
            self._missed_alert = hangs.missed_alert
            reports = launch_config.read_reports()
            if reports.attempts and reports.ending is None:
                reports.ending = _recorded_ending(reports.attempts[-1])
            if exit.code or (reports.ending or {}).get("outcome") != "completed":
                self._poll_stop_request()
            status = classify_exit(exit, reports, self._stop)
            if hangs.reason and status.outcome == "failed":
                status = status._replace(exit_code=EXIT_HUNG, reason=hangs.reason)
            tail = child.output.tail.decode(errors="replace")
            reason = status.reason and secrets.mask_text(status.reason)
            result = Result(status.outcome, status.exit_code, reason, stop=self._stop, tail=tail)
            result = result._replace(was_refused=bool(reports.refusal) and not reports.attempts)
            if ref := reports.decisive_attempt[0]:
                result = result._replace(**ref._asdict())
            if reports.attempts and reports.ending is None:
                last_line = f"det-lite: {reason}\n"
                if not reports.refusal:  # After a refusal, another process owns the run.
                    self._record_for_child(reports.attempts[-1], result)
            if not reports.correction:
                relay.report(result.outcome, result.reason)
            return status, reports, result
        finally:
            self._tidying.callback(child.output.close)
            child.output.finish(last_line)

    def _post_exit(self, code: int) -> None:
        self._events.put(NodeExit(0, Exit(code)))

    def _wait(self, child: Child, hangs: HangWatch) -> Exit:
        """Wait until the command has ended on every machine. Returns the likeliest cause of a failure."""
        exits: dict[int, Exit] = {}
        due: dict[int, float] = {signal.SIGTERM: math.inf, signal.SIGKILL: math.inf}
        forwarded, lost_at = StopReason.NONE, math.inf

        def schedule_signals(term_in: float, kill_in: float) -> None:
            for signum, delay in ((signal.SIGTERM, term_in), (signal.SIGKILL, kill_in)):
                if signum in due:
                    due[signum] = min(due[signum], time.monotonic() + delay)

        while len(exits) < self._peers.size:
            if self._stop > forwarded:
                forwarded = self._stop
                written = child.request_stop(forwarded)
                self._peers.tell(stop=int(forwarded))
                # A command that does not ask about preemption would never see the file.
                listening = written and child.launch_config.read_reports().listeners
                schedule_signals(self._job.grace if listening else 0, self._job.grace + _TERM_TO_KILL)
            if self._interrupts > 1:
                schedule_signals(0, 0)
            if hangs.reason and lost_at == math.inf:
                # A rank that hangs cannot save, and the others cannot save without it.
                due, lost_at = {signal.SIGKILL: 0}, time.monotonic() + _HANG_TO_LOST
            if 0 in exits and time.monotonic() > lost_at:
                self._peers.lost = True  # A machine whose supervisor hangs too cannot restart.
                break
            for signum in [signum for signum, moment in due.items() if moment <= time.monotonic()]:
                del due[signum]
                if child.launch_config.read_reports().listeners:
                    logger.warning("The command has not stopped, so it gets %s.", signal.Signals(signum).name)
                child.send(signum)
                self._peers.tell(signal=int(signum))

            event = next_or_none(self._events)
            if event and event.node not in exits:
                reports = child.launch_config.read_reports()
                exits[event.node] = local_exit(event.exit.code, reports) if event.node == 0 else event.exit
                if event.exit.code and not forwarded and len(exits) < self._peers.size:
                    schedule_signals(_FAILURE_TO_TERM if reports.attempts else 0, _FAILURE_TO_KILL)
        return min(exits.values(), key=lambda exit: cause_rank(exit.code))

    def _record_for_child(self, ref: AttemptRef, result: Result) -> None:
        try:
            store = open_store(ref.storage)
            summary = read_heartbeat(store, ref.run, ref.attempt)
            summary.pop("time", None)
            end = {**summary, "outcome": result.outcome, "reason": result.reason}
            RunLog(store, ref.run).end_attempt(ref.attempt, end)
        except errors.Error as error:
            logger.warning("The outcome of run %r could not be recorded: %s", ref.run, error)


def initial_launch_config(job: Job) -> LaunchConfig:
    launch = launch_identity(job.command, os.path.abspath(job.folder or "."))
    return LaunchConfig(
        folder="",
        slurm_job=slurm.raw_job_id(),
        launch=launch._asdict(),
        earlier_prefix=first_release.command_prefix(launch, job.command),
        least_silence=least_silence(job.hang_timeout),
        seed=int.from_bytes(os.urandom(4), "big") >> 1 if job.seed is None else job.seed,
        run=job.run,
        storage=None if job.storage is None else location_text(job.storage),
    )


def describe_start_error(error: OSError) -> tuple[int, str]:
    """The exit code that a shell would give, and the reason."""
    code = 127 if isinstance(error, FileNotFoundError) else 126
    return code, f"{error.filename!r} cannot be started: {error.strerror}"


def _recorded_ending(ref: AttemptRef) -> dict[str, Any] | None:
    """A child can die between recording its outcome and reporting it."""
    with contextlib.suppress(errors.Error, IndexError):
        if end := RunLog(open_store(ref.storage), ref.run).state.attempts[ref.attempt - 1].end:
            return {**end, "orderly": False}
    return None


def _made_progress(ref: AttemptRef) -> bool:
    try:
        state = RunLog(open_store(ref.storage), ref.run).state
        return ref.attempt <= len(state.attempts) and made_progress(state, ref.attempt)
    except errors.Error:
        return False
