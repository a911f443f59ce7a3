"""Runs torchrun so that it exits with the failed rank's code and leaves stop signals to the supervisor.

Slurm signals every process of a job. On SIGTERM torchrun would kill its ranks 30 s later, and on SIGUSR1
it would die and orphan them.
"""

import gc
import os
import signal
import sys
from collections.abc import Sequence

from determined_lite._internal.backends.supervision import LaunchConfig
from determined_lite._internal.launch.supervisor.exit_status import cause_rank, shell_code
from determined_lite._internal.util.extras import missing_extra

ONE_MACHINE = ("--standalone", "--local-addr=127.0.0.1")


def run_torchrun(arguments: Sequence[str], command: Sequence[str]) -> int:
    """Run it in this process, and return the exit code."""
    launch_config = LaunchConfig.received()
    if launch_config:
        launch_config.report("torchrun", pid=os.getpid())
        _leave_stop_signals_to_ranks()
    gc.disable()  # Collecting while torch is imported, and again at exit, costs a quarter of each start.
    try:
        from torch.distributed import run
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    except ImportError:
        missing = str(missing_extra("Starting several ranks", "torch"))
        if launch_config:
            launch_config.report("refused", error=missing)
        raise SystemExit(missing) from None
    finally:
        gc.freeze()
        gc.enable()

    # The command bypasses torchrun's parser, and `$` is escaped because torchrun expands it.
    options = run.parse_args([*arguments, "--no-python", "command"])  # type: ignore[no-untyped-call]
    options.training_script = command[0]
    options.training_script_args = [word.replace("$", "$$") for word in command[1:]]
    if launch_config:
        options.signals_to_handle = "SIGINT,SIGHUP,SIGQUIT"  # Older torch releases ignore this.
    try:
        run.run(options)  # type: ignore[no-untyped-call]
    except ChildFailedError as error:
        rank, failure = min(
            error.failures.items(), key=lambda item: (cause_rank(item[1].exitcode), item[1].timestamp)
        )
        if launch_config:
            launch_config.report("rank failed", rank=rank, code=failure.exitcode)
        return shell_code(failure.exitcode)
    return 0


def _leave_stop_signals_to_ranks() -> None:
    """Ranks get the same signal, and torchrun ends when they do. Before it has any, it exits at once."""
    import psutil

    def handle(signum: int, _frame: object) -> None:
        if not psutil.Process().children():
            os._exit(128 + signum)

    for signum in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(signum, handle)


if __name__ == "__main__":
    split = sys.argv.index("--")
    sys.exit(run_torchrun(sys.argv[1:split], sys.argv[split + 1 :]))
