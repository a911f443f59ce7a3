"""Stopping in time for a last save, when the end of the job is known."""

import datetime
import logging
import math
import re
import time
from collections.abc import Callable

from determined_lite._internal.schedulers.job import current_job
from determined_lite._internal.schedulers.rank_layout import Environment
from determined_lite._internal.util.background import Periodic
from determined_lite._internal.util.variables import read_seconds

logger = logging.getLogger(__name__)

# The default margin and save time are each capped at this share of the job, so a short job still trains.
_GUESSED_SHARE = 0.1
_GUESSED_MARGIN = 30.0
_GUESSED_SAVE = 120.0

_EARLIEST_TIMESTAMP = 1e9
_POLL_INTERVAL = 60.0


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


class TimeLimitWatcher(Periodic):
    """Moves a deadline to the job's time limit, which may not be exported and can change while it runs."""

    def __init__(self, time_left: Callable[[], float | None], deadline: Deadline) -> None:
        super().__init__("asking Slurm for the time limit", self._poll, _POLL_INTERVAL)
        self._time_left = time_left
        self._deadline = deadline
        self._next_poll = 0.0

    def _poll(self) -> None:
        now = time.time()
        if now < self._next_poll:
            return
        try:
            left = self._time_left()
        except FileNotFoundError:
            self._next_poll = math.inf
            if self._deadline.end == math.inf:
                logger.warning("Without squeue, Slurm's time limit is unknown. Set DET_LITE_DEADLINE to it.")
            return
        if left is not None:
            self._deadline.move(now + left)
            self._next_poll = now + min(left / 4, 3600)  # Thousands of jobs may share the controller.


def configured_deadline(environment: Environment) -> tuple[Deadline | None, TimeLimitWatcher | None]:
    """The deadline, if there is one, and a watcher to start if it follows the scheduler's time limit."""
    name = "DET_LITE_DEADLINE_MARGIN"
    margin = read_seconds(environment, name, 0) if environment.get(name) else None
    if text := environment.get("DET_LITE_DEADLINE"):
        return (None if text == "off" else Deadline(_parse_moment(text), time.time(), margin)), None
    job = current_job(environment)
    if job is None or job.time_left is None:
        return None, None
    deadline = Deadline(job.end_time, time.time(), margin)
    return deadline, TimeLimitWatcher(job.time_left, deadline)


def was_set_and_passed(environment: Environment, moment: float) -> bool:
    """A restarted job keeps its variables, so it would take one step and stop again, for ever."""
    deadline, limit_watcher = configured_deadline(environment)
    return deadline is not None and limit_watcher is None and deadline.end <= moment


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
