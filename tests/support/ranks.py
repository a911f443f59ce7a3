"""Running a function on several real processes, forked from a server that has already imported torch."""

import contextlib
import dataclasses
import multiprocessing
import os
import pickle
import re
import shutil
import signal
import socket
import sys
import tempfile
import traceback
from pathlib import Path

from tests.support.processes import wait_until

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(
    ["torch", "torch.distributed", "pytest", "determined_lite.core", "determined_lite.ranks._connected"]
)

# torch looks up a name for each store connection, even on loopback, and a lost DNS query costs 5 s.
# This setting sends none. torch then prints one warning, which says nothing about the code under test.
NO_DNS = {"RES_OPTIONS": "attempts:0"}


def without_dns_warning(output):
    return re.sub(r".*The hostname of the client socket cannot be retrieved.*\n", "", output)


@dataclasses.dataclass
class Outcome:
    exit_code: int  # negative for a signal
    output: str  # stdout and stderr
    result: object = None
    error: BaseException | None = None


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def launcher_environment(rank, size, machines, port):
    """The variables of a torchrun-like launcher, with ranks spread evenly over pretended machines."""
    local_size = size // machines
    return {
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": rank % local_size,
        "LOCAL_WORLD_SIZE": local_size,
        "GROUP_RANK": rank // local_size,
        "GROUP_WORLD_SIZE": machines,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }


class Ranks:
    """Calls `function(rank, *arguments)` in `size` processes, where `core.init()` finds its peers by itself.

    `function` must be defined at the top of a module. `env` is a dict, or a function from rank to dict,
    laid over this process's variables and the launcher's; None removes a variable. Each rank leads a
    process group, which is killed on leaving the `with` block.
    """

    def __init__(self, function, size, *arguments, machines=1, env=None):
        self._folder = Path(tempfile.mkdtemp(prefix="ranks-"))
        self.processes = []
        port, secret = free_port(), os.urandom(16).hex()
        for rank in range(size):
            variables = {
                **os.environ,
                **NO_DNS,
                **launcher_environment(rank, size, machines, port),
                "DET_LITE_JOB_SECRET": secret,
                **((env(rank) if callable(env) else env) or {}),
            }
            variables = {name: str(value) for name, value in variables.items() if value is not None}
            (self._folder / f"{rank}.txt").touch()
            process = _processes.Process(
                target=_run, args=(function, rank, arguments, variables, self._folder)
            )
            process.start()
            self.processes.append(process)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
        shutil.rmtree(self._folder)

    def output(self, rank=None):
        """One rank's output, or everyone's under headings."""
        if rank is None:
            return "".join(f"--- rank {at}\n{self.output(at)}" for at in range(len(self.processes)))
        return without_dns_warning((self._folder / f"{rank}.txt").read_text(errors="replace"))

    def wait_for(self, text, rank=None, timeout=60):
        """Wait until `rank`, or any rank, has printed `text`."""
        watched = self.processes if rank is None else [self.processes[rank]]
        wait_until(
            lambda: text in self.output(rank) or not any(process.is_alive() for process in watched),
            timeout,
            self.output,
        )
        assert text in self.output(rank), self.output()

    def send(self, rank, signum):
        os.kill(self.processes[rank].pid, signum)

    def outcome(self, rank, timeout=60):
        """Wait for one rank to end."""
        wait_until(lambda: not self.processes[rank].is_alive(), timeout, self.output)
        returned = self._folder / f"{rank}.pickle"
        found = pickle.loads(returned.read_bytes()) if returned.exists() else {}
        return Outcome(self.processes[rank].exitcode, self.output(rank), **found)

    def wait(self, timeout=60):
        """Every rank's `Outcome`."""
        return [self.outcome(rank, timeout) for rank in range(len(self.processes))]

    def results(self, timeout=60):
        """What every rank returned. All must exit with 0."""
        outcomes = self.wait(timeout)
        assert [outcome.exit_code for outcome in outcomes] == [0] * len(outcomes), self.output()
        return [outcome.result for outcome in outcomes]


def run_ranks(function, size, *arguments, timeout=60, **options):
    """Run `Ranks` to a successful end, and return what each rank returned."""
    with Ranks(function, size, *arguments, **options) as job:
        return job.results(timeout)


def rank_outcomes(function, size, *arguments, timeout=60, **options):
    """Run `Ranks` to any end, and return each rank's `Outcome`."""
    with Ranks(function, size, *arguments, **options) as job:
        return job.wait(timeout)


def _run(function, rank, arguments, variables, folder):
    os.setsid()
    os.environ.clear()
    os.environ.update(variables)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    with (folder / f"{rank}.txt").open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
            stream.reconfigure(line_buffering=True)
    try:
        found = {"result": function(rank, *arguments)}
    except BaseException as error:
        with contextlib.suppress(Exception):
            (folder / f"{rank}.pickle").write_bytes(_portable({"error": error}))
        if not isinstance(error, SystemExit):
            sys.last_value = error  # as the interpreter does before it exits
            traceback.print_exc()
            sys.exit(1)
        raise
    (folder / f"{rank}.pickle").write_bytes(_portable(found))


def _portable(value):
    data = pickle.dumps(value)
    pickle.loads(data)
    return data
