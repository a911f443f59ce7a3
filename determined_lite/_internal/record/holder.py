"""Identifies the process that runs an attempt, and its scheduler job."""

import contextlib
import os
import pathlib
from typing import Any, NamedTuple

from determined_lite._internal.schedulers.job import current_job
from determined_lite._internal.util.process_start import process_start


class Holder(NamedTuple):
    host: str
    pid_space: str  # equal for processes that share a process id namespace
    pid: int
    process_start: str  # distinguishes the process from a later one with the same id
    job: str | None  # stays the same when the scheduler restarts the job
    job_start: str  # changes when the scheduler restarts the job

    @classmethod
    def current(cls) -> "Holder":
        pid, job = os.getpid(), current_job()
        name, restart = (job.name, job.restart) if job else (None, "")
        return cls(os.uname().nodename, _pid_space(), pid, process_start(pid) or "", name, restart)

    @classmethod
    def stored(cls, fields: dict[str, Any]) -> "Holder":
        return cls(*(fields[name] for name in cls._fields))

    @property
    def process_id(self) -> str:
        """Text that no other process has, on any machine."""
        return f"{self.pid_space} {self.pid} {self.process_start}"

    def is_running_here(self) -> bool | None:
        """Return whether the process still exists, or None if it ran on another machine or container."""
        if self.pid_space != _pid_space():
            return None
        try:
            os.kill(self.pid, 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
        return process_start(self.pid) in (None, self.process_start)

    def is_restart_of(self, earlier: "Holder") -> bool:
        return self.job is not None and self.job == earlier.job and self.job_start != earlier.job_start

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}" + (f" ({self.job})" if self.job else "")


def _pid_space() -> str:
    parts = [os.uname().nodename]
    with contextlib.suppress(OSError):
        parts.append(pathlib.Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts.append(os.readlink("/proc/self/ns/pid"))
    return " ".join(parts)
