"""Runs torchrun so that it exits with the failed rank's code and leaves stop signals to the supervisor.

Slurm signals every process of a job. On SIGTERM torchrun would kill its ranks 30 s later, and on SIGUSR1
it would die and orphan them.
"""

import argparse
import contextlib
import gc
import importlib
import json
import os
import signal
import sys
import uuid
from collections.abc import Sequence

from determined_lite._internal.backends.supervision import LaunchConfig
from determined_lite._internal.launch.supervisor.exit_status import cause_rank, shell_code
from determined_lite._internal.util.extras import missing_extra

_LOOPBACK = "127.0.0.1"
ONE_MACHINE = ("--standalone", f"--local-addr={_LOOPBACK}")
SPARE_OPTION = "--spare"


def run_torchrun(arguments: Sequence[str], command: Sequence[str]) -> int:
    """Run it in this process, and return the exit code."""
    launch_config = LaunchConfig.received()
    if launch_config:
        launch_config.report("torchrun", pid=os.getpid())
        _leave_stop_signals_to_ranks()
    try:
        _import_torchrun()
    except ImportError:
        missing = str(missing_extra("Starting several ranks", "torch"))
        if launch_config:
            launch_config.report("refused", error=missing)
        raise SystemExit(missing) from None
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    # The command bypasses torchrun's parser, and `$` is escaped because torchrun expands it.
    options = run.parse_args([*arguments, "--no-python", "command"])  # type: ignore[no-untyped-call]
    options.training_script = command[0]
    options.training_script_args = [word.replace("$", "$$") for word in command[1:]]
    if launch_config:
        options.signals_to_handle = "SIGINT,SIGHUP,SIGQUIT"  # Older torch releases ignore this.
    is_alone = tuple(arguments[: len(ONE_MACHINE)]) == ONE_MACHINE
    _store = _use_static_rendezvous(options) if launch_config and is_alone else None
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


def _import_torchrun() -> None:
    gc.disable()  # Collecting while torch is imported, and again at exit, costs a quarter of each start.
    try:
        importlib.import_module("torch.distributed.run")
    finally:
        gc.freeze()
        gc.enable()


def _use_static_rendezvous(options: argparse.Namespace) -> object:
    """One machine needs no negotiation, with its random pause. The result holds the port, so keep it."""
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    # torchrun's own store then shares this server, so no other process can take the port in between.
    store = TCPStore(_LOOPBACK, 0, is_master=True, wait_for_workers=False, multi_tenant=True)
    options.standalone, options.node_rank = False, 0
    options.rdzv_backend, options.rdzv_id = "static", str(uuid.uuid4())
    options.rdzv_endpoint = f"{_LOOPBACK}:{store.port}"
    return store


def _leave_stop_signals_to_ranks() -> None:
    """Ranks get the same signal, and torchrun ends when they do. Before it has any, it exits at once."""
    import psutil

    def handle(signum: int, _frame: object) -> None:
        if not psutil.Process().children():
            os._exit(128 + signum)

    for signum in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(signum, handle)


def _wait_as_spare(pipe: int) -> list[str]:
    """Return the arguments that the supervisor sends for its next start, and take that start's variables."""
    _import_torchrun()
    with open(pipe, "rb") as file:
        if not (message := file.read()):
            sys.exit()
    arguments, changes = json.loads(message)
    for name, value in changes.items():
        if value is None:
            del os.environ[name]
        else:
            os.environ[name] = value
    return list(arguments)


if __name__ == "__main__":
    words = _wait_as_spare(int(sys.argv[2])) if sys.argv[1] == SPARE_OPTION else sys.argv[1:]
    split = words.index("--")
    code = run_torchrun(words[:split], words[split + 1 :])
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code)  # Nothing is left to do, and unloading torch would delay a restart.
