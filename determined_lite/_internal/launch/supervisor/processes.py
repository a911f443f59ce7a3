"""Finding and ending all that a command has started, even after its supervisor was killed.

Descendants can leave their process group and session, as torchrun's ranks do, but they keep their
environment. So a tree of processes is marked by a variable of its own.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable

from determined_lite._internal.schedulers import slurm

MARK_PREFIX = "DET_LITE_TREE_"

# Cleans up if the supervisor dies: it reads the command's group, then "end" on a normal exit.
# It is a shell script because a shell starts in a millisecond.
_REAPER = """
trap "" HUP INT TERM USR1 USR2
while read -r line; do [ "$line" = end ] && exit; group=$line; done
[ -z "$group" ] || kill -s KILL -- "-$group"
exec "$@"
"""

_TERM_TIMEOUT = 2.0
_KILL_TIMEOUT = 10.0


class ProcessTree:
    """A mark for a command's processes, a private folder, and a reaper that removes both if we die."""

    def __enter__(self) -> "ProcessTree":
        self.mark = MARK_PREFIX + os.urandom(8).hex().upper()
        self.folder = tempfile.mkdtemp(prefix="det-lite-")
        self._reaper = subprocess.Popen(
            ["/bin/sh", "-c", _REAPER, "det-lite", sys.executable, "-m", __name__, self.mark, self.folder],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        return self

    def new_folder(self) -> str:
        if not os.path.lexists(self.folder):  # A cleaner of temporary files may have removed it.
            os.mkdir(self.folder, 0o700)
        return tempfile.mkdtemp(dir=self.folder)

    def set_group(self, group: int | None) -> None:
        """Tell the reaper the command's group, since `env -i` or a new process title removes the mark."""
        assert self._reaper.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._reaper.stdin.write(f"{group or ''}\n".encode())

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self._reaper.communicate(b"end\n")


def signal_tree(mark: str, signum: int, group: int | None = None) -> None:
    """Signal `group` and the groups of the marked processes, once each."""
    _signal_groups(marked_processes(mark), signum, group)


def end_tree(mark: str, group: int | None = None, grace: float = _TERM_TIMEOUT) -> None:
    """Send SIGTERM to the remaining processes, and SIGKILL after `grace` seconds."""
    left = marked_processes(mark)
    if grace:
        _signal_groups(left, signal.SIGTERM, group)
        deadline = time.monotonic() + grace
        while left and time.monotonic() < deadline:
            time.sleep(0.02)
            left = marked_processes(mark)
    deadline = time.monotonic() + _KILL_TIMEOUT
    while True:
        _signal_groups(left, signal.SIGKILL, group)
        if not left or time.monotonic() > deadline:
            return
        time.sleep(0.02)
        left = marked_processes(mark)


def _signal_groups(pids: Iterable[int], signum: int, group: int | None) -> None:
    groups = set() if group is None else {group}
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            groups.add(os.getpgid(pid))
    for found in groups - {os.getpgrp()}:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(found, signum)


def terminate_and_wait(mark: str, pids: set[int]) -> None:
    """Send SIGTERM to those of `pids` that are in the tree, and wait for them with no timeout."""
    for pid in pids.intersection(marked_processes(mark)):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    while pids.intersection(marked_processes(mark)):
        time.sleep(0.1)


def marked_processes(mark: str) -> list[int]:
    import psutil

    # A Slurm job that the command has submitted inherits the mark, and may run on this machine.
    own_jobs = (None, slurm.raw_job_id())
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            environment = psutil.Process(pid).environ() if _may_have(pid, mark) else {}
            if mark in environment and slurm.raw_job_id(environment) in own_jobs:
                found.append(pid)
    return found


def _may_have(pid: int, mark: str) -> bool:
    """Each trial's end looks at every process of the machine, and this is ten times faster than psutil."""
    if sys.platform != "linux":
        return True
    with open(f"/proc/{pid}/environ", "rb", buffering=0) as file:
        return mark.encode() in file.read()


if __name__ == "__main__":
    end_tree(sys.argv[1], grace=0)
    shutil.rmtree(sys.argv[2], ignore_errors=True)
