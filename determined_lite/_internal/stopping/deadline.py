"""Stopping in time for a last save, when the end of the job is known."""

import datetime
import logging
import math
import re
import subprocess
import time

from determined_lite._internal.schedulers.rank_layout import Environment
from determined_lite._internal.util.background import Periodic
from determined_lite._internal.util.variables import read_seconds

logger = logging.getLogger(__name__)

# Neither guess may take more than this share of the job's time, or a short job would never train.
_GUESSED_SHARE = 0.1
_GUESSED_MARGIN = 30.0
_GUESSED_SAVE = 120.0

_EARLIEST_TIMESTAMP = 1e9
_SLURM_INTERVAL = 60.0
_TIME_LEFT = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")


class Deadline:
    """Due once waiting for the next call could leave too little time to save.

    That time is the longest gap between calls, two of the longest saves (one may be under way), and a margin.
    """

    def __init__(self, end: float, now: float, margin: float | None = None) -> None:
        self._start = now
        self._margin = margin
        self._last_call = math.inf
        self._longest_gap = 0.0
        self._longest_save: float | None = None
        self.move(end)

    def move(self, end: float) -> None:
        self.end = end
        self._plan()

    def note_save(self, seconds: float) -> None:
        self._longest_save = max(seconds, self._longest_save or 0)
        self._plan()

    def is_due(self, now: float) -> bool:
        """Call this once for each `should_preempt()`."""
        gap = now - self._last_call
        self._last_call = now
        if gap > self._longest_gap:
            self._longest_gap = gap
        return now + self._longest_gap >= self._last_moment

    def _plan(self) -> None:
        allowance = max(0, self.end - self._start) * _GUESSED_SHARE
        margin = min(_GUESSED_MARGIN, allowance) if self._margin is None else self._margin
        saving = min(_GUESSED_SAVE, allowance) if self._longest_save is None else 2 * self._longest_save
        self._last_moment = self.end - margin - saving


class SlurmWatch(Periodic):
    """Keeps a deadline at the job's time limit, which older releases do not export and anyone may change."""

    def __init__(self, job: str, deadline: Deadline) -> None:
        super().__init__("asking Slurm for the time limit", self._ask, _SLURM_INTERVAL)
        self._job = job
        self._deadline = deadline
        self._next_question = 0.0

    def _ask(self) -> None:
        now = time.time()
        if now < self._next_question:
            return
        command = ["squeue", "--noheader", f"--jobs={self._job}", "--format=%L"]
        try:
            # Its own session keeps a stop signal for our process group from ending it.
            answer = subprocess.run(
                command, capture_output=True, text=True, timeout=10, start_new_session=True
            )
        except FileNotFoundError:
            self._next_question = math.inf
            if self._deadline.end == math.inf:
                logger.warning("Without squeue, Slurm's time limit is unknown. Set DET_LITE_DEADLINE to it.")
            return
        if answer.returncode:
            raise OSError(answer.stderr.strip())
        left = parse_time_left(answer.stdout)
        if left is not None:
            self._deadline.move(now + left)
            self._next_question = now + min(left / 4, 3600)  # Thousands of jobs may share the controller.


def parse_time_left(text: str) -> float | None:
    """The seconds in squeue's "[[days-]hours:]minutes:seconds", or None if it does not know."""
    if text.strip() == "UNLIMITED":
        return math.inf
    if found := _TIME_LEFT.fullmatch(text.strip()):
        days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    return None


def configured_deadline(environment: Environment) -> tuple[Deadline | None, str | None]:
    """The deadline, if there is one, and the Slurm job whose time limit it should follow."""
    name = "DET_LITE_DEADLINE_MARGIN"
    margin = read_seconds(environment, name, 0) if environment.get(name) else None
    if text := environment.get("DET_LITE_DEADLINE"):
        return (None if text == "off" else Deadline(_parse_moment(text), time.time(), margin)), None
    if not (job := environment.get("SLURM_JOB_ID")):
        return None, None
    # The id of an array's last task is that of the whole array.
    array, task = environment.get("SLURM_ARRAY_JOB_ID"), environment.get("SLURM_ARRAY_TASK_ID")
    exported = environment.get("SLURM_JOB_END_TIME", "")
    end = int(exported) if exported.isdecimal() and int(exported) > _EARLIEST_TIMESTAMP else math.inf
    return Deadline(end, time.time(), margin), f"{array}_{task}" if array and task else job


def _parse_moment(text: str) -> float:
    try:
        if re.fullmatch(r"[\d.]+", text):
            if _EARLIEST_TIMESTAMP < float(text) < 10 * _EARLIEST_TIMESTAMP:
                return float(text)
        else:
            return datetime.datetime.fromisoformat(re.sub("Z$", "+00:00", text)).timestamp()
    except ValueError:
        pass
    raise ValueError(
        f"DET_LITE_DEADLINE is {text!r}. Give the moment when the job ends, in seconds since 1970 or like "
        "2030-01-31T18:00:00Z, or give 'off'. For an hour from now: $(( $(date +%s) + 3600 ))."
    )
