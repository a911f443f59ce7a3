"""Running a function on several real processes, forked from a server that has already imported torch."""

import contextlib
import dataclasses
import io
import multiprocessing
import os
import pathlib
import pickle
import shutil
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")

Variables = Mapping[str, object] | Callable[[int], Mapping[str, object] | None] | None

_PRELOADED = (
    "torch",
    "torch.distributed",
    "determined_lite.core._init",
    "determined_lite._internal.ranks.connected",
)


@dataclasses.dataclass
class Outcome:
    """How one rank ended.

    Attributes:
        exit_code: The process's exit code.
        output: What it printed.
        result: What the function returned.
        error: What the function raised, if anything.
    """

    exit_code: int  # negative for a signal
    output: str  # stdout and stderr
    result: Any = None
    error: BaseException | None = None


def free_port() -> int:
    """Return a port that is left in TIME_WAIT, so a server can bind it but the kernel will not assign it."""
    with socket.create_server(("127.0.0.1", 0)) as probe, socket.create_connection(probe.getsockname()):
        probe.accept()[0].close()
        return int(probe.getsockname()[1])


def launcher_environment(rank: int, size: int, machines: int, port: int) -> dict[str, object]:
    """The variables of a torchrun-like launcher, with ranks spread evenly over simulated machines."""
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

    Each rank leads a process group, which is killed on leaving the `with` block. A wait that fails
    raises `AssertionError` with every rank's output.

    Args:
        function: One that is defined at the top of a module.
        machines: How many machines the ranks pretend to be spread over.
        env: Variables that override this process's and the launcher's, or a function from a rank to
            those. None removes a variable.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        size: int,
        *arguments: Any,
        machines: int = 1,
        env: Variables = None,
    ) -> None:
        if size < 1 or machines < 1 or size % machines:
            raise ValueError(f"{size} rank(s) cannot be spread evenly over {machines} machine(s).")
        try:
            pickle.dumps(function)
        except (pickle.PicklingError, AttributeError) as error:
            raise TypeError(
                f"{function!r} cannot reach another process. Define it at the top of a module."
            ) from error
        starter = multiprocessing.get_context("forkserver")
        starter.set_forkserver_preload([*_PRELOADED, *({"pytest"} & sys.modules.keys())])
        self.processes: list[Any] = []
        self._folder = pathlib.Path(tempfile.mkdtemp(prefix="ranks-"))
        port, secret = free_port(), os.urandom(16).hex()
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            for rank in range(size):
                merged = {
                    **os.environ,
                    **launcher_environment(rank, size, machines, port),
                    "DET_LITE_JOB_SECRET": secret,
                    **((env(rank) if callable(env) else env) or {}),
                }
                variables = {name: str(value) for name, value in merged.items() if value is not None}
                (self._folder / f"{rank}.txt").touch()
                process = starter.Process(
                    target=_run, args=(function, rank, arguments, variables, self._folder)
                )
                process.start()
                self.processes.append(process)
            on_failure.pop_all()

    def __enter__(self) -> "Ranks":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
        shutil.rmtree(self._folder)

    def output(self, rank: int | None = None) -> str:
        """One rank's output, or everyone's under headings."""
        if rank is None:
            return "".join(f"--- rank {at}\n{self.output(at)}" for at in range(len(self.processes)))
        return (self._folder / f"{rank}.txt").read_text(errors="replace")

    def wait_for(self, text: str, rank: int | None = None, timeout: float = 60) -> None:
        """Wait until `rank`, or any rank, has printed `text`."""
        watched = self.processes if rank is None else [self.processes[rank]]
        self._wait(lambda: text in self.output(rank) or not any(each.is_alive() for each in watched), timeout)
        if text not in self.output(rank):
            raise AssertionError(f"{text!r} was never printed\n{self.output()}")

    def send(self, rank: int, signum: int) -> None:
        """Send one rank a signal."""
        os.kill(self.processes[rank].pid, signum)

    def outcome(self, rank: int, timeout: float = 60) -> Outcome:
        """Wait for one rank to end."""
        self._wait(lambda: not self.processes[rank].is_alive(), timeout)
        returned = self._folder / f"{rank}.pickle"
        found = pickle.loads(returned.read_bytes()) if returned.exists() else {}
        return Outcome(self.processes[rank].exitcode, self.output(rank), **found)

    def wait(self, timeout: float = 60) -> list[Outcome]:
        """Every rank's `Outcome`."""
        return [self.outcome(rank, timeout) for rank in range(len(self.processes))]

    def results(self, timeout: float = 60) -> list[Any]:
        """What every rank returned. All must exit with 0."""
        outcomes = self.wait(timeout)
        if any(codes := [outcome.exit_code for outcome in outcomes]):
            raise AssertionError(f"the ranks exited with {codes}\n{self.output()}")
        return [outcome.result for outcome in outcomes]

    def _wait(self, condition: Callable[[], bool], timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not condition():
            if time.monotonic() >= deadline:
                raise AssertionError(f"still waiting after {timeout} s\n{self.output()}")
            time.sleep(0.01)


def run_ranks(
    function: Callable[..., T],
    size: int,
    *arguments: Any,
    timeout: float = 60,
    machines: int = 1,
    env: Variables = None,
) -> list[T]:
    """Run `Ranks` to a successful end, and return what each rank returned.

    Raises:
        AssertionError: A rank failed, or `timeout` seconds passed. The message has every rank's output.

    Example:
        ```python
        first, second = testing.run_ranks(work, 2)  # calls work(0) and work(1)
        ```
    """
    with Ranks(function, size, *arguments, machines=machines, env=env) as job:
        return job.results(timeout)


def _run(
    function: Callable[..., Any],
    rank: int,
    arguments: tuple[Any, ...],
    variables: dict[str, str],
    folder: pathlib.Path,
) -> None:
    os.setsid()
    os.environ.clear()
    os.environ.update(variables)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    with (folder / f"{rank}.txt").open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
            if isinstance(stream, io.TextIOWrapper):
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


def _portable(value: object) -> bytes:
    data = pickle.dumps(value)
    pickle.loads(data)
    return data
