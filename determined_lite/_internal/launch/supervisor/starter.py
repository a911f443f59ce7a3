"""Creating the command's process, and keeping a spare torchrun ready for a restart.

torchrun has to import torch before it can start the ranks, which then import it again. Without the spare,
every restart would wait for both.
"""

import contextlib
import errno
import json
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from determined_lite._internal.launch.job import Job
from determined_lite._internal.launch.supervisor.processes import ProcessTree
from determined_lite._internal.launch.supervisor.torchrun import ONE_MACHINE, SPARE_OPTION

_TORCHRUN = (sys.executable, "-m", "determined_lite._internal.launch.supervisor.torchrun")
# The ranks' own imports go first, and a short job needs no spare.
_SPARE_DELAY = 5.0


class _Spare(NamedTuple):
    process: "subprocess.Popen[bytes]"
    environment: Mapping[str, str]
    pipe: int  # It waits for this pipe to close, so it also ends if the supervisor dies.


class Starter:
    """Each process leads a new session, so signals sent to our process group do not reach it."""

    def __init__(self, tree: ProcessTree) -> None:
        self.tree = tree
        self._spare: _Spare | None = None
        self._timer: threading.Timer | None = None

    def __enter__(self) -> "Starter":
        return self

    def __exit__(self, *_: object) -> None:
        if spare := self._take_spare():
            _dismiss(spare)

    def start(
        self, job: Job, torchrun_options: Sequence[str], environment: Mapping[str, str]
    ) -> "subprocess.Popen[bytes]":
        """Raises `OSError` if nothing can be started."""
        command, marked = _command(job), {**environment, self.tree.mark: "1"}
        if job.nproc_per_node is None:
            process = _spawn(job, command, marked)
        else:
            _check_program(command[0], job, environment)
            options = [*(torchrun_options or ONE_MACHINE), f"--nproc-per-node={job.nproc_per_node}"]
            arguments = [*options, "--", *command]
            process = self._use_spare(arguments, marked) or _spawn(job, [*_TORCHRUN, *arguments], marked)
            if job.max_restarts:
                # The spare gets the mark only when it is used, or it would be ended with these ranks.
                self._timer = threading.Timer(_SPARE_DELAY, self._make_spare, (job, environment))
                self._timer.name, self._timer.daemon = "det-lite: spare", True
                self._timer.start()
        self.tree.set_group(process.pid)
        return process

    def _make_spare(self, job: Job, environment: Mapping[str, str]) -> None:
        with contextlib.suppress(OSError), contextlib.ExitStack() as unused:
            theirs, ours = os.pipe()
            unused.callback(os.close, ours)
            with open(theirs, "rb"):
                process = _spawn(job, [*_TORCHRUN, SPARE_OPTION, str(theirs)], environment, pass_fds=[theirs])
            self._spare = _Spare(process, environment, ours)
            unused.pop_all()

    def _take_spare(self) -> _Spare | None:
        if self._timer:
            self._timer.cancel()
            self._timer.join()
        spare, self._spare = self._spare, None
        return spare

    def _use_spare(
        self, arguments: Sequence[str], wanted: Mapping[str, str]
    ) -> "subprocess.Popen[bytes] | None":
        """None if there is no spare, or if it has died."""
        if (spare := self._take_spare()) is None:
            return None
        changes = {name: wanted.get(name) for name, _ in wanted.items() ^ spare.environment.items()}
        message = json.dumps([arguments, changes]).encode()
        self.tree.set_group(spare.process.pid)
        with contextlib.suppress(OSError):
            os.set_blocking(spare.pipe, False)
            if os.write(spare.pipe, message) == len(message):
                os.close(spare.pipe)
                return spare.process
        self.tree.set_group(None)
        _dismiss(spare)
        return None


def _dismiss(spare: _Spare) -> None:
    with spare.process:
        spare.process.kill()
    os.close(spare.pipe)


def _spawn(
    job: Job, command: Sequence[str], environment: Mapping[str, str], **options: Any
) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        command,
        cwd=job.folder,
        env=environment,
        stdin=None if job.echo else subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE if job.echo and not _share_a_file(1, 2) else subprocess.STDOUT,
        start_new_session=True,
        **options,
    )


def _command(job: Job) -> list[str]:
    command = list(job.command)
    if command[0].endswith(".py") and not os.access(os.path.join(job.folder or "", command[0]), os.X_OK):
        command.insert(0, sys.executable)
    elif command[0].endswith(".py") and "/" not in command[0]:
        command[0] = f"./{command[0]}"
    return command


def _check_program(program: str, job: Job, environment: Mapping[str, str]) -> None:
    """Raise for a missing program now, since under torchrun it would look like a crash and be restarted."""
    places = [""] if "/" in program else os.get_exec_path(environment)
    paths = [os.path.join(job.folder or ".", place, program) for place in places]
    if not any(map(shutil.which, paths)):
        code = errno.EACCES if any(map(os.path.exists, paths)) else errno.ENOENT
        raise OSError(code, os.strerror(code), program)


def _share_a_file(first: int, second: int) -> bool:
    """Streams that go to one file share one pipe, which keeps their lines in order."""
    try:
        return os.path.sameopenfile(first, second)
    except OSError:
        return True
