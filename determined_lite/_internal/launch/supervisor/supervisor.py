"""Seeing one run through: starting its command, stopping it gently, and restarting it after crashes."""

import contextlib
import dataclasses
import logging
import math
import os
import queue
import signal
import threading
import time
from typing import Any

from determined_lite import errors
from determined_lite._internal.backends.supervision import AttemptRef, LaunchConfig, Reported
from determined_lite._internal.hooks.relay import Relay
from determined_lite._internal.launch.job import Job, Result
from determined_lite._internal.launch.supervisor.child import Child
from determined_lite._internal.launch.supervisor.exit_status import (
    Exit,
    ExitStatus,
    blame,
    judge,
    local_exit,
    made_progress,
)
from determined_lite._internal.launch.supervisor.nodes import Event, NodeExit, Peers
from determined_lite._internal.launch.supervisor.processes import ProcessTree
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs.heartbeat import read_heartbeat
from determined_lite._internal.record.runs.launches import launch_identity
from determined_lite._internal.record.runs.stops import StopRequestWatcher
from determined_lite._internal.schedulers import slurm
from determined_lite._internal.stopping.interruptions import StopReason, StopRequests
from determined_lite._internal.stopping.launcher import next_or_none
from determined_lite._internal.storage.locate import location_text, open_store
from determined_lite._internal.util import secrets
from determined_lite._internal.util.background import Periodic

logger = logging.getLogger(__name__)

SECRET_VARIABLE = "DET_LITE_JOB_SECRET"

_TERM_TO_KILL = 10.0
# When one machine fails, the ranks on the others notice within seconds, and record why.
_FAILURE_TO_TERM, _FAILURE_TO_KILL = 15.0, 45.0
_RESTART_PAUSE = 0.5
_LOOKOUT_INTERVAL = 3.0


class Supervisor:
    """Runs a `Job` once. Many can run side by side, each on a thread of its own."""

    def __init__(self, job: Job, *, peers: Peers | None = None) -> None:
        secret = job.environment.get(SECRET_VARIABLE) or os.environ.get(SECRET_VARIABLE)
        secret = peers.secret if peers else secret or os.urandom(24).hex()
        self._job = dataclasses.replace(job, environment={**job.environment, SECRET_VARIABLE: secret})
        self._peers = peers or Peers()
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._requests = StopRequests()
        self._interrupts = 0
        self._launch_config = first_orders(job)
        self._lookout, self._looking = StopRequestWatcher(), threading.Lock()
        self._last_held: AttemptRef | None = None

    def request_stop(self, reason: StopReason = StopReason.SUPERVISOR) -> None:
        """Ask the command to save and leave. Any thread or signal handler may call this."""
        if reason == StopReason.INTERRUPT:
            self._interrupts += 1
        self._note_stop(reason)

    def _note_stop(self, reason: StopReason) -> None:
        """One Ctrl-C can reach every machine, so only this one's are counted."""
        self._requests.request_stop(reason)
        self._events.put(None)

    @property
    def _stop(self) -> StopReason:
        return self._requests.reason

    def run(self) -> Result:
        with ProcessTree() as tree:
            result = Result("failed", 1)
            looking = Periodic("Looking for stop requests", self._look_for_stop, _LOOKOUT_INTERVAL)
            looking.start()
            try:
                self._peers.gather(self._events.put, self._note_stop, lambda: bool(self._stop))
                result = self._restart_until_done(tree)
            finally:
                looking.stop()
                self._peers.dismiss(result.exit_code)
        return result

    def _look_for_stop(self) -> None:
        """Heed `det-lite stop`, so that it also ends a script that cannot, and nothing is restarted."""
        with self._looking, contextlib.suppress(errors.Error):
            if self._launch_config.folder and (held := self._launch_config.read_reports().held):
                self._last_held = held[-1]
            if (last := self._last_held) and self._lookout.is_asked(last.storage, last.run, last.attempt):
                self._note_stop(StopReason.COMMAND)

    def _restart_until_done(self, tree: ProcessTree) -> Result:
        job, restarts, fruitless, corrected = self._job, 0, 0, False
        result = Result("failed", 1)
        while True:
            if self._stop:
                verdict = judge(Exit(0), Reported([]), self._stop)._replace(reason=self._stop.ending.reason)
                return Result(*verdict[:3], result.run, result.storage, result.attempt, self._stop)
            verdict, reported, result = self._start_once(tree)
            if reported.correction and not corrected and not self._peers.lost:
                corrected = True
                run, storage = reported.correction
                self._launch_config = self._launch_config._replace(known_run=run, known_storage=storage)
                continue
            if not verdict.may_restart or self._peers.lost:
                break
            if reported.held:
                run, storage, _ = reported.held[0]
                self._launch_config = self._launch_config._replace(
                    known_run=run, known_storage=storage, restarted=True
                )
            fruitless = 0 if any(map(_got_further, reported.held)) else fruitless + 1
            if restarts >= job.max_restarts:
                break
            if job.patience is not None and fruitless >= job.patience:
                logger.warning("Giving up after %d attempts in a row without a new checkpoint.", fruitless)
                break
            restarts += 1
            logger.warning("Restart %d of %d, because %s", restarts, job.max_restarts, result.reason)
            with contextlib.suppress(queue.Empty):
                self._events.put(self._events.get(timeout=_RESTART_PAUSE * min(fruitless, 10)))
        return result

    def _start_once(self, tree: ProcessTree) -> tuple[ExitStatus, Reported, Result]:
        launch_config = self._launch_config = self._launch_config._replace(folder=tree.new_folder())
        options = self._peers.start(launch_config)
        relay = Relay(
            launch_config.folder,
            {**os.environ, **self._job.environment},
            launch_config.run or launch_config.known_run,
        )
        job = dataclasses.replace(self._job, environment={**self._job.environment, **relay.environment})
        try:
            child = Child(job, launch_config, tree, self._note_exit, torchrun_options=options)
        except OSError as error:
            verdict = ExitStatus("failed", *cannot_start(error))
            relay.report(verdict.outcome, verdict.reason)
            return verdict, Reported([]), Result(*verdict[:3])
        last_line = ""
        try:
            try:
                exit = self._wait(child)
            finally:
                child.sweep()
            reported = launch_config.read_reports()
            if reported.held and reported.ending is None:
                reported.ending = _recorded_ending(reported.held[-1])
            if exit.code or (reported.ending or {}).get("outcome") != "completed":
                self._look_for_stop()
            verdict = judge(exit, reported, self._stop)
            tail = child.output.tail.decode(errors="replace")
            reason = verdict.reason and secrets.mask_text(verdict.reason)
            result = Result(verdict.outcome, verdict.exit_code, reason, stop=self._stop, tail=tail)
            if held := reported.deciding[0]:
                result = result._replace(**held._asdict())
            if reported.held and reported.ending is None:
                last_line = f"det-lite: {reason}\n"
                if not reported.refusal:  # The run, or this attempt's number, is another's by now.
                    self._record_for_child(reported.held[-1], result)
            if not reported.correction:
                relay.report(result.outcome, result.reason)
            return verdict, reported, result
        finally:
            child.output.close(last_line)

    def _note_exit(self, code: int) -> None:
        self._events.put(NodeExit(0, Exit(code)))

    def _wait(self, child: Child) -> Exit:
        """Until the command has ended on every machine. Returns the failure that explains the most."""
        exits: dict[int, Exit] = {}
        due: dict[int, float] = {signal.SIGTERM: math.inf, signal.SIGKILL: math.inf}
        told = StopReason.NONE

        def plan(term_in: float, kill_in: float) -> None:
            for signum, delay in ((signal.SIGTERM, term_in), (signal.SIGKILL, kill_in)):
                if signum in due:
                    due[signum] = min(due[signum], time.monotonic() + delay)

        while len(exits) < self._peers.size:
            if self._stop > told:
                told = self._stop
                written = child.request_stop(told)
                self._peers.tell(stop=int(told))
                # A command that does not ask about preemption would never see the file.
                listening = written and child.launch_config.read_reports().listeners
                plan(self._job.grace if listening else 0, self._job.grace + _TERM_TO_KILL)
            if self._interrupts > 1:
                plan(0, 0)
            for signum in [signum for signum, moment in due.items() if moment <= time.monotonic()]:
                del due[signum]
                if child.launch_config.read_reports().listeners:
                    logger.warning("The command has not stopped, so it gets %s.", signal.Signals(signum).name)
                child.send(signum)
                self._peers.tell(signal=int(signum))

            event = next_or_none(self._events)
            if event and event.node not in exits:
                reported = child.launch_config.read_reports()
                exits[event.node] = local_exit(event.exit.code, reported) if event.node == 0 else event.exit
                if event.exit.code and not told and len(exits) < self._peers.size:
                    plan(_FAILURE_TO_TERM if reported.held else 0, _FAILURE_TO_KILL)
        return min(exits.values(), key=lambda exit: blame(exit.code))

    def _record_for_child(self, held: AttemptRef, result: Result) -> None:
        try:
            store = open_store(held.storage)
            summary = read_heartbeat(store, held.run, held.attempt)
            summary.pop("time", None)
            end = {**summary, "outcome": result.outcome, "reason": result.reason}
            RunLog(store, held.run).end_attempt(held.attempt, end)
        except errors.Error as error:
            logger.warning("The outcome of run %r could not be recorded: %s", held.run, error)


def first_orders(job: Job) -> LaunchConfig:
    return LaunchConfig(
        folder="",
        slurm_job=slurm.raw_job_id(),
        launch=launch_identity(job.command, os.path.abspath(job.folder or "."))._asdict(),
        seed=int.from_bytes(os.urandom(4), "big") >> 1 if job.seed is None else job.seed,
        run=job.run,
        storage=None if job.storage is None else location_text(job.storage),
    )


def cannot_start(error: OSError) -> tuple[int, str]:
    """A shell's exit code for it, and the reason."""
    code = 127 if isinstance(error, FileNotFoundError) else 126
    return code, f"{error.filename!r} cannot be started: {error.strerror}"


def _recorded_ending(held: AttemptRef) -> dict[str, Any] | None:
    """A child can die between recording its outcome and reporting it."""
    with contextlib.suppress(errors.Error, IndexError):
        if end := RunLog(open_store(held.storage), held.run).state.attempts[held.attempt - 1].end:
            return {**end, "orderly": False}
    return None


def _got_further(held: AttemptRef) -> bool:
    try:
        state = RunLog(open_store(held.storage), held.run).state
        return held.attempt <= len(state.attempts) and made_progress(state, held.attempt)
    except errors.Error:
        return False
