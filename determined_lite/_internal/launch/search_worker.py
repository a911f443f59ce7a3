"""Taking an experiment's trials from its log, and running them side by side under supervisors."""

import dataclasses
import logging
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from determined_lite import errors
from determined_lite._internal.launch.devices import Share
from determined_lite._internal.launch.job import Result
from determined_lite._internal.launch.supervisor.supervisor import Supervisor
from determined_lite._internal.launch.trial_job import trial_job
from determined_lite._internal.record.holder import Holder
from determined_lite._internal.record.log.run_state import RunState
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.search import names, trial_runs
from determined_lite._internal.search.experiment import Experiment
from determined_lite._internal.search.log.entries import Checks
from determined_lite._internal.search.log.state import OpenTrial
from determined_lite._internal.search.worker_heartbeat import WorkerHeartbeat
from determined_lite._internal.stopping.interruptions import StopReason, StopRequests
from determined_lite._internal.stopping.launcher import next_or_none
from determined_lite._internal.util import secrets

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_MAX_STALLED_STOPS = 5
_LONGEST_ERROR = 200  # Every trial reads the state that holds these.
_THREAD_NAME = "det-lite: trial "
# When a trial stops for one of these reasons, the whole machine is about to be shut down.
_MACHINE_WIDE_STOPS = {
    reason.ending.reason: reason for reason in (StopReason.DEADLINE, StopReason.SPOT_NOTICE)
}


class Ended(NamedTuple):
    """A trial that ended in this process."""

    trial: OpenTrial
    outcome: str
    reason: str | None
    tail: str  # the last of its output
    error: str | None  # how its entrypoint failed after its run had completed


class _Verdict(NamedTuple):
    outcome: str | None  # None for a trial that will continue later
    reason: str | None = None
    checks: Checks | None = None
    error: str | None = None


class _Slot(NamedTuple):
    """One claim of a trial. A worker that others presumed dead can claim the same trial twice."""

    trial: OpenTrial
    share: Share
    supervisor: Supervisor


def _prefix_trial_number(record: logging.LogRecord) -> bool:
    """Supervisors run side by side, and their messages do not name the trial."""
    thread = threading.current_thread().name
    if thread.startswith(_THREAD_NAME):
        record.msg = f"Trial {thread.removeprefix(_THREAD_NAME)}: {record.msg}"
    return True


class SearchWorker:
    """Runs one trial at a time for each of `shares`, until the experiment is over or it is asked to stop.

    A trial's thread only supervises. Only the caller of `run` writes to the log and changes the slots.
    """

    def __init__(
        self,
        experiment: Experiment,
        shares: Sequence[Share],
        grace: float,
        environment: Mapping[str, str],
        *,
        echo: bool,
        hang_timeout: float | None = None,
        as_determined: bool = True,
    ) -> None:
        self.interrupted: list[Result] = []  # of the trials that `stop` left unfinished
        self._experiment = experiment
        self._free = list(shares)
        self._grace = grace
        self._hang_timeout = hang_timeout
        self._environment = environment
        self._echo = echo
        self._as_determined = as_determined
        self._heartbeat = WorkerHeartbeat(experiment.store, experiment.name)
        self._requests = StopRequests()
        self._slots: list[_Slot] = []
        self._threads: list[threading.Thread] = []  # One may still tidy up while the next trial starts.
        self._finished: queue.SimpleQueue[tuple[_Slot, Result | BaseException]] = queue.SimpleQueue()
        self._storage_is_down = False

    @property
    def stop(self) -> StopReason:
        return self._requests.reason

    def request_stop(self, reason: StopReason) -> None:
        """Any thread or signal handler may call this."""
        self._requests.request_stop(reason)
        for slot in self._slots.copy():
            slot.supervisor.request_stop(reason)

    def run(self, watch: Callable[[Ended | None], object]) -> None:
        """`watch` is called for each trial that ends here, and now and then with None."""
        logging.getLogger(Supervisor.__module__).addFilter(_prefix_trial_number)
        with self._heartbeat:
            self._check_concurrent_workers()
            try:
                while self._fill_slots():
                    watch(self._wait())
            except BaseException:
                self.request_stop(StopReason.SUPERVISOR)
                raise
            finally:
                for thread in self._threads:
                    thread.join()
        if not self.stop:
            self._experiment.finish()

    def _check_concurrent_workers(self) -> None:
        """Raise if another worker is alive and the storage has no exclusive writes."""
        while not (self._experiment.exclusive or self.stop) and (
            alive := set(self._other_workers().values()) - {False}
        ):
            if True in alive:
                self._experiment.require_exclusive_writes()
            time.sleep(_POLL_SECONDS)

    def _open_trials(self) -> list[OpenTrial]:
        with self._experiment.log.lock:
            self._experiment.log.refresh()
            return list(self._experiment.state.open.values())

    def _other_workers(self) -> dict[str, bool | None]:
        """Whether each other worker that holds a trial is alive, if we can tell yet."""
        workers = {trial.worker["id"]: trial.worker for trial in self._open_trials() if trial.worker}
        workers.pop(self._heartbeat.worker["id"], None)
        return {name: self._heartbeat.is_alive(worker) for name, worker in workers.items()}

    def _fill_slots(self) -> bool:
        """Start a trial in each free slot. Returns whether there is anything to wait for."""
        if self.stop:
            return bool(self._slots)
        try:
            others = self._other_workers()
            if self._experiment.is_asked_to_stop:
                self.request_stop(StopReason.COMMAND)
                return bool(self._slots)
            self._release_orphans()
            gone = {name for name, alive in others.items() if alive is False}
            while (
                self._free
                and not self.stop
                and (trial := self._experiment.take(self._heartbeat.worker, gone))
            ):
                self._start(trial)
        except errors.StorageError as error:
            if not self._slots:
                raise
            if not self._storage_is_down:
                logger.warning("No trial starts until storage answers again: %s", error)
            self._storage_is_down = True
            return True
        self._storage_is_down = False
        state = self._experiment.state
        if self._slots or state.is_over:
            return bool(self._slots)
        # An idle worker waits in case another dies, unless it would waste a scheduler's allocation.
        holders = [trial.worker and others.get(trial.worker["id"]) for trial in state.open.values()]
        return not (Holder.current().job and state.is_exhausted and all(holders))

    def _release_orphans(self) -> None:
        """Release trials that the log assigns to us but that we do not run. A failed write causes this."""
        running = {(slot.trial.number, slot.trial.claims) for slot in self._slots}
        for trial in list(self._experiment.state.open.values()):
            if trial.worker == self._heartbeat.worker and (trial.number, trial.claims) not in running:
                self._experiment.release(trial)

    def _start(self, trial: OpenTrial) -> None:
        job = trial_job(
            self._experiment, trial, self._free[0], self._environment, is_aliased=self._as_determined
        )
        earlier = self._run_log(trial).state if trial.claims > 1 else RunState()
        failures = sum(attempt.outcome == "failed" for attempt in earlier.attempts)
        failures -= sum(bool(it.divergence) for it in earlier.rewinds)  # The guard has its own limit.
        restarts = max(job.max_restarts - max(failures, 0), 0)
        supervisor = Supervisor(
            dataclasses.replace(
                job,
                max_restarts=restarts,
                grace=self._grace,
                hang_timeout=self._hang_timeout,
                echo=self._echo,
            )
        )

        def supervise() -> None:
            try:
                supervisor.run(lambda result: self._finished.put((slot, result)))
            except BaseException as error:
                self._finished.put((slot, error))

        thread = threading.Thread(target=supervise, name=f"{_THREAD_NAME}{trial.number}")
        slot = _Slot(trial, self._free.pop(0), supervisor)
        self._slots.append(slot)
        if self.stop:
            supervisor.request_stop(self.stop)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _wait(self) -> Ended | None:
        if (finished := next_or_none(self._finished)) is None:
            return None
        slot, result = finished
        if slot in self._slots:  # An error in tidying up comes after the result.
            self._slots.remove(slot)
            self._free.append(slot.share)
        try:
            if isinstance(result, BaseException):
                raise result
            return self._record(slot.trial, result)
        except errors.StorageError as error:
            logger.warning("The end of trial %d is not recorded yet: %s", slot.trial.number, error)
            return None

    def _run_log(self, trial: OpenTrial) -> RunLog:
        return RunLog(self._experiment.store, names.run_name(self._experiment.name, trial.number))

    def _record(self, trial: OpenTrial, result: Result) -> Ended | None:
        try:
            verdict = self._judge(self._run_log(trial), result)
        except errors.RecordCorrupt as error:
            verdict = _Verdict("failed", str(error))
        if verdict.outcome is None:
            if self.stop:
                self.interrupted.append(result)
            if self._experiment.release(trial) and result.was_refused:
                raise errors.Error(f"Trial {trial.number} cannot continue. {result.reason}")
            return None
        failure = (verdict.reason or "it failed") if verdict.outcome == "failed" else verdict.error
        failure = failure and secrets.mask_text(failure)[:_LONGEST_ERROR]
        ended = self._experiment.end(trial, verdict.outcome, verdict.checks, failure)
        return ended and Ended(*ended, verdict.reason, result.tail, verdict.error)

    def _judge(self, log: RunLog, result: Result) -> _Verdict:
        """A trial is over when its entrypoint is. If that is interrupted after its run, it runs again."""
        if result.was_refused:  # The trial is not at fault, so it waits until the user has mended the cause.
            return _Verdict(None)
        end = log.state.attempts[-1].end if log.state.completed else None
        if (
            end
            and end.get("early_exit") == "INVALID_HP"
            and (result.attempt or result.outcome == "completed")
        ):
            return _Verdict("invalid", end["reason"])
        if not end or (result.outcome != "completed" and (self.stop or result.stop)):
            return _Verdict(*self._outcome(log.state, result))
        checks = trial_runs.checks_of(log, self._experiment.state.plan)
        if unread := checks.get("hparams"):
            return _Verdict("failed", unread, checks)
        error = None if result.outcome == "completed" else result.reason or result.outcome
        return _Verdict("completed", end["reason"], checks, error)

    def _outcome(self, run: RunState, result: Result) -> tuple[str | None, str | None]:
        """The outcome of a trial that did not run to its end, and its reason."""
        if self.stop and result.outcome != "completed":
            return None, None
        if result.outcome in ("completed", "failed"):
            return result.outcome, result.reason
        if self._experiment.state.plan.trials == 1:  # Stopping the only trial stops the experiment.
            self.request_stop(StopReason.COMMAND if result.outcome == "cancelled" else StopReason.SIGNAL)
        elif result.outcome == "cancelled":
            return "cancelled", result.reason
        elif result.reason in _MACHINE_WIDE_STOPS:
            self.request_stop(_MACHINE_WIDE_STOPS[result.reason])
        elif _is_stalled(run):
            times = f"{_MAX_STALLED_STOPS} times in a row"
            return "failed", f"it was stopped {times} without getting further: {result.reason}"
        return None, None


def _is_stalled(run: RunState) -> bool:
    """A trial that is always stopped before it saves, say by a memory watchdog, would run for ever."""
    last = run.attempts[-_MAX_STALLED_STOPS:]
    if [attempt.outcome for attempt in last] != ["preempted"] * _MAX_STALLED_STOPS:
        return False
    points = [commit.point for commit in run.checkpoints.values()]
    points += [attempt.base for attempt in last if attempt.base]
    before = max((point.step or 0 for point in points if point.attempt < last[0].number), default=0)
    return not any(
        point.step is None or point.step > before for point in points if point.attempt >= last[0].number
    )
