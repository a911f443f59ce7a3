"""What a supervisor and its child tell each other.

Orders go down in one environment variable, so they reach ranks on any machine. Reports come up as lines
of a file in a private folder, and a stop request is a file too: nothing here needs a signal or a socket.
"""

import contextlib
import json
import os
import pathlib
from typing import Any, NamedTuple

from determined_lite._internal.record.runs.identity import Identity
from determined_lite._internal.schedulers import slurm
from determined_lite._internal.stopping.stop_file import STOP_FILE_VARIABLE

SUPERVISOR_VARIABLE = "DET_LITE_SUPERVISOR"


class LaunchConfig(NamedTuple):
    folder: str
    slurm_job: str | None
    launch: dict[str, Any]  # the Identity of the command
    seed: int  # for a new run
    run: str | None = None  # these two override the script's arguments
    storage: str | None = None
    known_run: str | None = None  # these two are what an earlier child of this launch chose
    known_storage: str | None = None
    restarted: bool = False  # an earlier child has held `known_run`

    @classmethod
    def received(cls) -> "LaunchConfig | None":
        """This process's orders, if it is supervised."""
        text = os.environ.get(SUPERVISOR_VARIABLE)
        launch_config = cls(**json.loads(text)) if text else None
        # A job that the script submits inherits its environment, but not its supervisor.
        return launch_config if launch_config and launch_config.slurm_job == slurm.raw_job_id() else None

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
        try:
            return dict(json.loads(pathlib.Path(self.folder, "trial.json").read_bytes()))
        except FileNotFoundError:
            return None

    def report(self, kind: str, **fields: Any) -> None:
        """It never fails: the record says what matters, and ranks on another machine have no folder."""
        line = json.dumps({"kind": kind, **fields}).encode() + b"\n"
        with contextlib.suppress(OSError), open(f"{self.folder}/reports", "ab", 0) as file:
            file.write(line)

    def read_reports(self) -> "Reported":
        try:
            *lines, _unfinished = pathlib.Path(self.folder, "reports").read_bytes().split(b"\n")
        except FileNotFoundError:
            lines = []
        return Reported([json.loads(line) for line in lines])


class AttemptRef(NamedTuple):
    """An attempt that a child has begun."""

    run: str
    storage: str  # as for DET_LITE_STORAGE, so it can hold secrets
    attempt: int


class Reported:
    """What one child has reported so far. It may have called `core.init()` any number of times."""

    def __init__(self, reports: list[dict[str, Any]]) -> None:
        self.held: list[AttemptRef] = []
        self.ending: dict[str, Any] | None = None  # of the last one held: outcome, reason and orderly
        self.stopped: dict[AttemptRef, dict[str, Any]] = {}  # endings of the runs that it has left unfinished
        self.listeners: set[int] = set()  # the processes that have called should_preempt()
        self.refusal: str | None = None  # an error that another try would only repeat
        self.correction: tuple[str, str] | None = None  # the run and storage to start it again with
        self.failed_rank: tuple[int, int] | None = None  # the rank and its return code
        for report in reports:
            self._apply(report)

    @property
    def deciding(self) -> tuple[AttemptRef | None, dict[str, Any] | None]:
        """The attempt that speaks for the child, and its ending.

        A script whose training was stopped is unfinished, even if it goes on to complete an evaluation.
        """
        return next(reversed(self.stopped.items()), (self.held[-1] if self.held else None, self.ending))

    def _apply(self, report: dict[str, Any]) -> None:
        match report["kind"]:
            case "held" if (held := AttemptRef(*report["held"])) not in self.held:
                self.held.append(held)
                self.ending, self.listeners = None, set()
                self.stopped = {other: end for other, end in self.stopped.items() if other[:2] != held[:2]}
            case "ended":
                self.ending = report
                if self.held and report["orderly"] and report["outcome"] != "completed":
                    self.stopped[self.held[-1]] = report
            case "listening":
                self.listeners.add(report["pid"])
            case "refused":
                self.refusal = report["error"]
            case "correction":
                self.correction = report["run"], report["storage"]
            case "rank failed":
                self.failed_rank = report["rank"], report["code"]


def note_listening() -> None:
    """From now on the stop file is enough, and the supervisor need not signal."""
    if launch_config := LaunchConfig.received():
        launch_config.report("listening", pid=os.getpid())
