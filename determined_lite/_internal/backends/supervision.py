"""How a supervisor and its child process communicate, without signals or sockets.

The launch config is passed in one environment variable, so it reaches ranks on any machine. The child
appends its reports to a file in a private folder, and the supervisor writes a stop file there.
"""

import contextlib
import json
import os
import pathlib
from typing import Any, NamedTuple

from determined_lite._internal.record.runs.identity import Identity
from determined_lite._internal.schedulers import slurm
from determined_lite._internal.stopping.permanent import is_permanent
from determined_lite._internal.stopping.stop_file import STOP_FILE_VARIABLE
from determined_lite._internal.util import secrets

SUPERVISOR_VARIABLE = "DET_LITE_SUPERVISOR"
FORK_VARIABLE = "DET_LITE_FORK"


class LaunchConfig(NamedTuple):
    folder: str
    slurm_job: str | None
    launch: dict[str, Any]  # the Identity of the command
    seed: int  # for a new run
    run: str | None = None  # these two override the script's arguments
    storage: str | None = None
    known_run: str | None = None  # these two are what an earlier child of this launch chose
    known_storage: str | None = None
    restarted: bool = False  # an earlier child began an attempt of `known_run`
    earlier_prefix: str | None = None  # of the names that the first release gave the command's runs
    least_silence: float = 60.0  # the shortest that can count as a hang

    @classmethod
    def received(cls) -> "LaunchConfig | None":
        """The config from this process's supervisor, if it has one."""
        text = os.environ.get(SUPERVISOR_VARIABLE)
        config = cls(**json.loads(text)) if text else None
        # A Slurm job that the script submits inherits the variable, but is not supervised.
        return config if config and config.slurm_job == slurm.raw_job_id() else None

    def to_environment(self) -> dict[str, str]:
        return {SUPERVISOR_VARIABLE: json.dumps(self._asdict()), STOP_FILE_VARIABLE: str(self.stop_file)}

    @property
    def identity(self) -> Identity:
        return Identity(**self.launch)

    @property
    def stop_file(self) -> pathlib.Path:
        return pathlib.Path(self.folder, "stop")

    def write_trial(self, trial: dict[str, Any]) -> None:
        pathlib.Path(self.folder, "trial.json").write_text(json.dumps(trial))

    def read_trial(self) -> dict[str, Any] | None:
        """A search's description of the trial. It is a file, because it can outgrow a variable."""
        return self._read("trial.json")

    def write_continuation(self, continuation: dict[str, Any]) -> None:
        pathlib.Path(self.folder, "continuation.json").write_text(json.dumps(continuation))

    def read_continuation(self) -> dict[str, Any] | None:
        """What `det-lite continue` has for the script."""
        return self._read("continuation.json")

    def forked(self, fork: str | None) -> "LaunchConfig":
        return self._replace(launch=self.identity.forked(fork)._asdict())

    def _read(self, name: str) -> dict[str, Any] | None:
        try:
            return dict(json.loads(pathlib.Path(self.folder, name).read_bytes()))
        except FileNotFoundError:
            return None

    def report(self, kind: str, **fields: Any) -> None:
        """Errors are ignored: the run log has the outcome, and ranks on other machines lack the folder."""
        line = json.dumps({"kind": kind, **fields}).encode() + b"\n"
        with contextlib.suppress(OSError), open(f"{self.folder}/reports", "ab", 0) as file:
            file.write(line)

    def read_reports(self) -> "ChildReports":
        try:
            *lines, _unfinished = pathlib.Path(self.folder, "reports").read_bytes().split(b"\n")
        except FileNotFoundError:
            lines = []
        return ChildReports([json.loads(line) for line in lines])


class AttemptRef(NamedTuple):
    """An attempt that a child has begun."""

    run: str
    storage: str  # as for DET_LITE_STORAGE, so it can hold secrets
    attempt: int


class ChildReports:
    """What one child has reported so far. It may have called `core.init()` any number of times."""

    def __init__(self, reports: list[dict[str, Any]]) -> None:
        self.attempts: list[AttemptRef] = []
        self.backlog_ids: dict[AttemptRef, str | None] = {}  # They name each attempt's local folders.
        self.ending: dict[str, Any] | None = None  # of the last attempt: outcome, reason and orderly
        self.stopped: dict[AttemptRef, dict[str, Any]] = {}  # endings of the runs that it left unfinished
        self.listeners: set[int] = set()  # the processes that have called should_preempt()
        self.refusal: str | None = None  # an error that another try would only repeat
        self.permanent_error: str | None = None  # one that a later launch would repeat too
        self.goes_back = False  # its guard has tripped, and has rewound the run
        self.correction: tuple[str, str] | None = None  # the run and storage to start it again with
        self.failed_rank: tuple[int, int] | None = None  # the rank and its return code
        self.torchrun: int | None = None  # the process id of the supervisor's own
        self.secrets: set[str] = set()  # those that it found in its hparams and settings
        for report in reports:
            self._apply(report)

    @property
    def decisive_attempt(self) -> tuple[AttemptRef | None, dict[str, Any] | None]:
        """The attempt that determines the child's outcome, and its ending.

        A script whose training was stopped is unfinished, even if it goes on to complete an evaluation.
        """
        last = self.attempts[-1] if self.attempts else None
        return next(reversed(self.stopped.items()), (last, self.ending))

    def _apply(self, report: dict[str, Any]) -> None:
        match report["kind"]:
            case "held" if (attempt := AttemptRef(*report["held"])) not in self.attempts:
                self.backlog_ids[attempt] = report.get("backlog_id")
                self.attempts.append(attempt)
                self.ending, self.listeners, self.permanent_error = None, set(), None
                self.goes_back = False
                self.stopped = {other: end for other, end in self.stopped.items() if other[:2] != attempt[:2]}
            case "ended":
                self.ending = report
                if self.attempts and report["outcome"] in ("preempted", "cancelled"):
                    self.stopped[self.attempts[-1]] = report
            case "secrets":
                self.secrets.update(report["values"])
            case "listening":
                self.listeners.add(report["pid"])
            case "refused":
                self.refusal = report["error"]
            case "permanent error":
                self.permanent_error = report["error"]
            case "going back":
                self.goes_back = True
            case "correction":
                self.correction = report["run"], report["storage"]
            case "rank failed":
                self.failed_rank = report["rank"], report["code"]
            case "torchrun":
                self.torchrun = report["pid"]


def is_supervised_rank() -> bool:
    """Whether this process's parent is the supervisor's torchrun, so nothing else sees its exit code."""
    launch_config = LaunchConfig.received()
    return launch_config is not None and launch_config.read_reports().torchrun == os.getppid()


def note_secrets() -> None:
    """Report the secrets that this process knows, so that the supervisor hides them in the stored output."""
    if secrets.known() and (launch_config := LaunchConfig.received()):
        launch_config.report("secrets", values=secrets.known())


def note_error(error: BaseException | None) -> None:
    """Report an error that no restart can cure, so that the supervisor does not try one."""
    if is_permanent(error) and (launch_config := LaunchConfig.received()):
        launch_config.report("permanent error", error=f"{type(error).__name__}: {error}")


def note_going_back() -> None:
    """Report that the guard has rewound the run, so that the supervisor starts the next attempt at once."""
    if launch_config := LaunchConfig.received():
        launch_config.report("going back")


def note_listening() -> None:
    """Report that the script calls `should_preempt()`, so the supervisor can stop it without a signal."""
    if launch_config := LaunchConfig.received():
        launch_config.report("listening", pid=os.getpid())
