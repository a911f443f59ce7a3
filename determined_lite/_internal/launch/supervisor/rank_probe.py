"""Reading the progress and the stacks of this machine's ranks, from outside their processes."""

import contextlib
import fcntl
import os
import pathlib
import signal
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from determined_lite._internal.backends.supervision import LaunchConfig
from determined_lite._internal.ranks.connection import Connection
from determined_lite._internal.stopping import progress
from determined_lite._internal.stopping.progress import Counts
from determined_lite._internal.util import secrets
from determined_lite._internal.util.background import Periodic

if TYPE_CHECKING:
    import psutil

_ANSWER_TIMEOUT = 3.0
_DUMP_TIMEOUT = 1.0
_WORKERS_TIMEOUT = 10.0
# A rank's stacks have to fit into one message between machines.
_LONGEST_STACKS = 100_000


class Pulse(NamedTuple):
    """The ranks of one machine that are inside `core.init()`, and the sum of their counts."""

    ranks: list[int]
    counts: Counts


class RankState(NamedTuple):
    rank: int
    stacks: str
    fault: str | None = None  # why it gave no answer of its own
    collectives: int = 0  # how many of torch's it has begun
    in_collective: bool = False


def wait_for(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


class RankProbe:
    def __init__(self, launch_config: LaunchConfig) -> None:
        self._launch_config = launch_config
        self._folder = pathlib.Path(launch_config.folder)

    def pulse(self) -> Pulse:
        """While the folder cannot be written, as on a full disk, ranks cannot publish and none is watched."""
        try:
            progress.write_json(self._folder / "writable", True)
        except OSError:
            return Pulse([], Counts())
        published = self._published()
        counts = Counts(*map(sum, zip(*(each["counts"] for each in published.values()), strict=True)))
        first_calls = sum(not (self._folder / f"{pid}.starting").exists() for pid in published)
        ranks = sorted(each["rank"] for each in published.values())
        return Pulse(ranks, counts._replace(calls=counts.calls + first_calls))

    def states(self) -> list[RankState]:
        """Ask each rank for its stacks, and take them by a signal from those that cannot answer."""
        import psutil

        published, request = self._published(), os.urandom(8).hex()

        def answer(pid: int) -> dict[str, Any] | None:
            found = progress.read_json(self._folder / f"{pid}.answer")
            return found if found and found["request"] == request else None

        with contextlib.suppress(OSError):
            progress.write_json(self._folder / progress.STACKS_REQUEST, request)
        wait_for(lambda: all(map(answer, published)), _ANSWER_TIMEOUT)
        answers = {pid: answer(pid) for pid in published}
        # A rank in a container may have published a process id that means another process here.
        ours = {process.pid: process for process in psutil.Process().children(recursive=True)}
        secrets.remember(self._launch_config.read_reports().secrets)
        deadline = time.monotonic() + _WORKERS_TIMEOUT
        return [
            self._state(published[pid]["rank"], answers[pid], ours.get(pid), deadline) for pid in published
        ]

    def _published(self) -> dict[int, dict[str, Any]]:
        paths = [path for path in self._folder.glob("[0-9]*.counts") if _is_locked(path.with_suffix(".dump"))]
        return {int(path.stem): found for path in paths if (found := progress.read_json(path))}

    def _state(
        self, rank: int, answer: dict[str, Any] | None, process: "psutil.Process | None", deadline: float
    ) -> RankState:
        import psutil

        state = RankState(rank, "", "does not answer")
        if answer:
            state = RankState(rank, answer["stacks"], None, answer["collectives"], answer["in_collective"])
        texts = [state.stacks]
        with contextlib.suppress(psutil.Error, OSError):
            if process:
                dump = self._folder / f"{process.pid}.dump"
                if not answer:
                    state = state._replace(fault=_fault(process.status()))
                    texts = [_dump(process, dump)]
                for worker in process.children():
                    with contextlib.suppress(psutil.Error):
                        if time.monotonic() < deadline and worker.cmdline() == process.cmdline():
                            texts.append(f"Forked process {worker.pid}:\n{_dump(worker, dump)}")
        text = secrets.mask_text("\n".join(texts)).encode("ascii", "backslashreplace").decode()
        return state._replace(stacks=text[:_LONGEST_STACKS])


class RankReporter:
    """On a machine other than the first: tells node 0 about the ranks here."""

    def __init__(self, launch_config: LaunchConfig, connection: Connection) -> None:
        self._probe = RankProbe(launch_config)
        self._connection = connection
        self._wants_states = False
        interval = progress.poll_interval(launch_config.least_silence)
        self._reports = Periodic("Reporting progress", self._report, interval)
        self._reports.start()

    def send_states(self) -> None:
        self._wants_states = True
        self._reports.wake()

    def stop(self) -> None:
        self._reports.stop()

    def _report(self) -> None:
        self._connection.send({"pulse": self._probe.pulse()})
        if self._wants_states:
            self._wants_states = False
            for state in self._probe.states():
                self._connection.send({"state": state})


def _is_locked(path: pathlib.Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError | PermissionError)
    return False


def _fault(status: str) -> str:
    faults = {"stopped": "is stopped by a signal", "disk-sleep": "is blocked in the kernel"}
    return faults.get(status, "holds the GIL")


def _dump(process: "psutil.Process", path: pathlib.Path) -> str:
    """Have faulthandler append the process's stacks to `path`. A stopped process runs only for that long."""
    start, is_stopped = path.stat().st_size, process.status() == "stopped"
    process.send_signal(progress.STACKS_SIGNAL)
    if is_stopped:
        process.send_signal(signal.SIGCONT)
    size = start
    wait_for(lambda: path.stat().st_size > start, _DUMP_TIMEOUT)
    while size < (size := path.stat().st_size):
        time.sleep(0.05)
    if is_stopped:
        process.send_signal(signal.SIGSTOP)
    return path.read_bytes()[start:].decode(errors="replace") or "Its stacks could not be read.\n"
