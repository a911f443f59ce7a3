"""One start of the command on this machine."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence

from determined_lite._internal.backends.supervision import LaunchConfig
from determined_lite._internal.launch.job import Job
from determined_lite._internal.launch.supervisor import processes
from determined_lite._internal.launch.supervisor.capture import Capture
from determined_lite._internal.launch.supervisor.exit_status import STOPPED_BY_SIGNAL, shell_code
from determined_lite._internal.launch.supervisor.torchrun import ONE_MACHINE
from determined_lite._internal.stopping.interruptions import StopReason
from determined_lite._internal.stopping.stop_file import write_stop_file
from determined_lite._internal.util import secrets
from determined_lite._internal.util.redaction import secrets_given


class Child:
    """Starts the command in a new session, so signals sent to our process group do not reach it."""

    def __init__(
        self,
        job: Job,
        launch_config: LaunchConfig,
        tree: processes.ProcessTree,
        on_exit: Callable[[int], object],
        *,
        node: int = 0,
        torchrun_options: Sequence[str] = (),
    ) -> None:
        """`on_exit` gets the return code, on another thread. Raises `OSError` if nothing can be started."""
        self.launch_config = launch_config
        self._tree = tree
        if job.trial is not None:
            launch_config.write_trial(job.trial)
            secrets.remember(secrets.found_in(job.trial))  # The script can print them before core.init().
        if job.continuation is not None:
            launch_config.write_continuation(job.continuation)
        environment = {
            "PYTHONUNBUFFERED": "1",
            **os.environ,
            **job.environment,
            **launch_config.to_environment(),
            tree.mark: "1",
        }
        self._process = subprocess.Popen(
            _command_line(job, torchrun_options, environment),
            cwd=job.folder,
            env=environment,
            stdin=None if job.echo else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if job.echo and not _share_a_file(1, 2) else subprocess.STDOUT,
            start_new_session=True,
        )
        tree.set_group(self._process.pid)
        self.output = Capture(
            launch_config, node, secrets_given(job.command, environment, launch_config.storage)
        )
        for pipe, descriptor in ((self._process.stdout, 1), (self._process.stderr, 2)):
            if pipe:
                self.output.read(pipe, descriptor if job.echo else None)
        self._has_ended = False
        self._waiter = threading.Thread(
            target=self._wait, args=(on_exit,), name="det-lite: child", daemon=True
        )
        self._waiter.start()

    def _wait(self, on_exit: Callable[[int], object]) -> None:
        code = self._process.wait()
        try:
            if shell_code(code) in STOPPED_BY_SIGNAL:
                # Slurm signals every process, so a shell around the script dies while the script saves.
                processes.terminate_and_wait(self._tree.mark, self.launch_config.read_reports().listeners)
        finally:
            self._has_ended = True
            on_exit(code)

    def request_stop(self, reason: StopReason) -> bool:
        """False if the stop file cannot be written, as on a full disk."""
        try:
            write_stop_file(self.launch_config.stop_file, reason)
        except OSError:
            return False
        return True

    def send(self, signum: int) -> None:
        """Signal the command and all that it has started."""
        processes.signal_tree(self._tree.mark, signum, None if self._has_ended else self._process.pid)

    def clean_up(self) -> None:
        """End whatever is left, and read the last of its output."""
        if not self._has_ended:
            self.send(signal.SIGKILL)
        self._waiter.join()
        processes.end_tree(self._tree.mark, self._process.pid)
        self._tree.set_group(None)  # The system may reuse the group's id.
        self.output.drain()


def _command_line(job: Job, torchrun_options: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    command = list(job.command)
    if command[0].endswith(".py") and not os.access(os.path.join(job.folder or "", command[0]), os.X_OK):
        command.insert(0, sys.executable)
    elif command[0].endswith(".py") and "/" not in command[0]:
        command[0] = f"./{command[0]}"
    if job.nproc_per_node is None:
        return command
    _check_program(command[0], job, environment)
    options = torchrun_options or ONE_MACHINE
    agent = [sys.executable, "-m", "determined_lite._internal.launch.supervisor.torchrun"]
    return [*agent, *options, f"--nproc-per-node={job.nproc_per_node}", "--", *command]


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
