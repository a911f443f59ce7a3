"""One start of the command on this machine."""

import os
import signal
import threading
from collections.abc import Callable, Sequence

from determined_lite._internal.backends.supervision import LaunchConfig
from determined_lite._internal.launch.job import Job
from determined_lite._internal.launch.supervisor import processes
from determined_lite._internal.launch.supervisor.capture import Capture
from determined_lite._internal.launch.supervisor.exit_status import STOPPED_BY_SIGNAL, shell_code
from determined_lite._internal.launch.supervisor.starter import Starter
from determined_lite._internal.stopping.interruptions import StopReason
from determined_lite._internal.stopping.stop_file import write_stop_file
from determined_lite._internal.util import as_determined, secrets
from determined_lite._internal.util.redaction import secrets_given


class Child:
    def __init__(
        self,
        job: Job,
        launch_config: LaunchConfig,
        starter: Starter,
        on_exit: Callable[[int], object],
        *,
        node: int = 0,
        torchrun_options: Sequence[str] = (),
    ) -> None:
        """`on_exit` gets the return code, on another thread. Raises `OSError` if nothing can be started."""
        self.launch_config = launch_config
        self._tree = starter.tree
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
        }
        if job.as_determined:
            environment |= as_determined.variables(environment)
        self._process = starter.start(job, torchrun_options, environment)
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
