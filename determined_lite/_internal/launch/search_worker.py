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
from determined_lite._internal.search import names
from determined_lite._internal.search.experiment import Experiment
from determined_lite._internal.search.state import OpenTrial
from determined_lite._internal.search.worker_heartbeat import WorkerHeartbeat
from determined_lite._internal.stopping.interruptions import StopReason, StopRequests
from determined_lite._internal.stopping.launcher import next_or_none

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_MOST_FRUITLESS_STOPS = 5
_THREAD_NAME = "det-lite: trial "
# A trial that stops for one of these says that the whole machine is about to go.
_MACHINE_WIDE = {reason.ending.reason: reason for reason in (StopReason.DEADLINE, StopReason.SPOT_NOTICE)}


class Ended(NamedTuple):
    """A trial that this process saw to its end."""

    trial: OpenTrial
    outcome: str
    reason: str | None
    tail: str  # the last of its output


class _Slot(NamedTuple):
    """One claim of a trial. A worker that was taken for dead can come to run two of the same trial."""

    trial: OpenTrial
    share: Share
    supervisor: Supervisor
    thread: threading.Thread


def _name_the_trial(record: logging.LogRecord) -> bool:
    """Supervisors log as if each were alone."""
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
    ) -> None:
        self.interrupted: list[Result] = []  # of the trials that `stop` left unfinished
        self._experiment = experiment
        self._free = list(shares)
        self._grace = grace
        self._environment = environment
        self._echo = echo
        self._presence = WorkerHeartbeat(experiment.store, experiment.name)
        self._requests = StopRequests()
        self._slots: list[_Slot] = []
        self._finished: queue.SimpleQueue[tuple[_Slot, Result | BaseException]] = queue.SimpleQueue()
        self._is_cut_off = False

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
        logging.getLogger(Supervisor.__module__).addFilter(_name_the_trial)
        with self._presence:
            self._refuse_unsafe_company()
            try:
                while self._fill():
                    watch(self._wait())
            except BaseException:
                self.request_stop(StopReason.SUPERVISOR)
                raise
            finally:
                for slot in self._slots:
                    slot.thread.join()
        if not self.stop:
            self._experiment.finish()

    def _refuse_unsafe_company(self) -> None:
        while not (self._experiment.exclusive or self.stop) and (
            alive := set(self._others().values()) - {False}
        ):
            if True in alive:
                self._experiment.require_exclusive_writes()
            time.sleep(_POLL_SECONDS)

    def _open_trials(self) -> list[OpenTrial]:
        with self._experiment.log.lock:
            self._experiment.log.refresh()
            return list(self._experiment.state.open.values())

    def _others(self) -> dict[str, bool | None]:
        """Whether each other worker that holds a trial is alive, if we can tell yet."""
        workers = {trial.worker["id"]: trial.worker for trial in self._open_trials() if trial.worker}
        workers.pop(self._presence.worker["id"], None)
        return {name: self._presence.is_alive(worker) for name, worker in workers.items()}

    def _fill(self) -> bool:
        """Start what there is room for, and tell whether there is anything to wait for."""
        if self.stop:
            return bool(self._slots)
        try:
            others = self._others()
            if self._experiment.is_asked_to_stop:
                self.request_stop(StopReason.COMMAND)
                return bool(self._slots)
            self._release_strays()
            gone = {name for name, alive in others.items() if alive is False}
            while (
                self._free and not self.stop and (trial := self._experiment.take(self._presence.worker, gone))
            ):
                self._start(trial)
        except errors.StorageError as error:
            if not self._slots:
                raise
            if not self._is_cut_off:
                logger.warning("No trial starts until storage answers again: %s", error)
            self._is_cut_off = True
            return True
        self._is_cut_off = False
        state = self._experiment.state
        if self._slots or state.is_over:
            return bool(self._slots)
        # An idle worker stands by in case another dies, but not at the price of a scheduler's allocation.
        holders = [trial.worker and others.get(trial.worker["id"]) for trial in state.open.values()]
        return not (Holder.current().job and state.is_exhausted and all(holders))

    def _release_strays(self) -> None:
        """Trials that the log has as ours although we do not run them, as a failed write can leave."""
        running = {(slot.trial.number, slot.trial.claims) for slot in self._slots}
        for trial in list(self._experiment.state.open.values()):
            if trial.worker == self._presence.worker and (trial.number, trial.claims) not in running:
                self._experiment.release(trial)

    def _start(self, trial: OpenTrial) -> None:
        job = trial_job(self._experiment, trial, self._free[0], self._environment)
        earlier = self._run_state(trial) if trial.claims > 1 else RunState()
        failures = sum(attempt.outcome == "failed" for attempt in earlier.attempts)
        restarts = max(job.max_restarts - failures, 0)
        supervisor = Supervisor(
            dataclasses.replace(job, max_restarts=restarts, grace=self._grace, echo=self._echo)
        )

        def supervise() -> None:
            try:
                self._finished.put((slot, Result("completed", 0) if earlier.completed else supervisor.run()))
            except BaseException as error:
                self._finished.put((slot, error))

        thread = threading.Thread(target=supervise, name=f"{_THREAD_NAME}{trial.number}")
        slot = _Slot(trial, self._free.pop(0), supervisor, thread)
        self._slots.append(slot)
        if self.stop:
            supervisor.request_stop(self.stop)
        thread.start()

    def _wait(self) -> Ended | None:
        if (finished := next_or_none(self._finished)) is None:
            return None
        slot, result = finished
        slot.thread.join()
        self._slots.remove(slot)
        self._free.append(slot.share)
        try:
            if isinstance(result, BaseException):
                raise result
            return self._record(slot.trial, result)
        except errors.StorageError as error:
            logger.warning("The end of trial %d is not recorded yet: %s", slot.trial.number, error)
            return None

    def _run_state(self, trial: OpenTrial) -> RunState:
        return RunLog(self._experiment.store, names.run_name(self._experiment.name, trial.number)).state

    def _record(self, trial: OpenTrial, result: Result) -> Ended | None:
        outcome, reason = self._outcome(trial, result)
        if outcome is None:
            if self.stop:
                self.interrupted.append(result)
            self._experiment.release(trial)
            return None
        ended = self._experiment.end(trial, outcome)
        return ended and Ended(*ended, reason, result.tail)

    def _outcome(self, trial: OpenTrial, result: Result) -> tuple[str | None, str | None]:
        """None for a trial that is to go on later."""
        try:
            run = self._run_state(trial)
        except errors.RecordCorrupt as error:
            return "failed", str(error)
        end = run.attempts[-1].end if run.attempts else None
        if end and run.completed and (result.attempt or result.outcome == "completed"):
            is_invalid = end.get("early_exit") == "INVALID_HP"
            return "invalid" if is_invalid else "completed", result.reason or end["reason"]
        if self.stop and result.outcome != "completed":
            return None, None
        if result.outcome in ("completed", "failed"):
            return result.outcome, result.reason
        if self._experiment.state.plan.trials == 1:  # to stop the only trial is to stop the experiment
            self.request_stop(StopReason.COMMAND if result.outcome == "cancelled" else StopReason.SIGNAL)
        elif result.outcome == "cancelled":
            return "cancelled", result.reason
        elif result.reason in _MACHINE_WIDE:
            self.request_stop(_MACHINE_WIDE[result.reason])
        elif _is_stuck(run):
            times = f"{_MOST_FRUITLESS_STOPS} times in a row"
            return "failed", f"it was stopped {times} without getting further: {result.reason}"
        return None, None


def _is_stuck(run: RunState) -> bool:
    """Whatever stops a trial each time, such as a memory watchdog's SIGTERM, would hold a worker for ever."""
    last = run.attempts[-_MOST_FRUITLESS_STOPS:]
    if [attempt.outcome for attempt in last] != ["preempted"] * _MOST_FRUITLESS_STOPS:
        return False
    points = [commit.point for commit in run.checkpoints.values()]
    points += [attempt.base for attempt in last if attempt.base]
    before = max((point.step or 0 for point in points if point.attempt < last[0].number), default=0)
    return not any(
        point.step is None or point.step > before for point in points if point.attempt >= last[0].number
    )
