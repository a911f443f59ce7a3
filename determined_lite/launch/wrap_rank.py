"""Run a command with `[rank=N] ` before each line of its output, which Determined's log viewer filters by."""

import argparse
import contextlib
import os
import re
import select
import signal
import subprocess
import sys
from collections.abc import Sequence

from determined_lite._internal.launch.supervisor.exit_status import shell_code

# In a Determined container these lead to its log, past a launcher that would relay output to the chief.
_CONTAINER_STREAMS = ("/run/determined/train/logs/stdout.log", "/run/determined/train/logs/stderr.log")

_FORWARDED = (signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_LONGEST_LINE = 8192
_LINE_END = re.compile(rb"\r\n|\r|\n")  # A progress bar ends its lines with a carriage return.


class _Prefixer:
    def __init__(self, prefix: bytes, target: int) -> None:
        self._prefix = prefix
        self._target = target
        self._unfinished = b""

    def add(self, data: bytes) -> None:
        *lines, self._unfinished = _LINE_END.split(self._unfinished + data)
        for line in lines:
            self._write(line)
        if len(self._unfinished) >= _LONGEST_LINE:
            self.flush()

    def flush(self) -> None:
        if self._unfinished:
            self._write(self._unfinished)
        self._unfinished = b""

    def _write(self, line: bytes) -> None:
        data = b"%s%s\n" % (self._prefix, line)  # In one write, so that ranks' lines do not mix.
        with contextlib.suppress(OSError):
            while data:
                data = data[os.write(self._target, data) :]


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the command's exit code."""
    parser = argparse.ArgumentParser(prog="python -m determined_lite.launch.wrap_rank", description=__doc__)
    parser.add_argument("--no-redirect-stdio", action="store_true", help="never write to the container's log")
    parser.add_argument("rank", help="a number, or variables to try in turn, such as RANK,SLURM_PROCID")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args(arguments)
    command = options.command[options.command[:1] == ["--"] :]
    values = [options.rank, *(os.environ.get(name, "") for name in options.rank.split(","))]
    rank = next((value for value in values if value.isdecimal()), None)
    if rank is None:
        parser.exit(1, f"{options.rank} is neither a number nor a variable that holds one.\n")
    if not command:
        parser.error("a command is needed")

    targets = [1, 2]
    if not options.no_redirect_stdio and os.path.exists(_CONTAINER_STREAMS[0]):
        targets = [os.open(path, os.O_WRONLY | os.O_APPEND) for path in _CONTAINER_STREAMS]
    try:
        process = subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={"PYTHONUNBUFFERED": "1", **os.environ},
        )
    except OSError as error:
        parser.exit(127, f"{command[0]!r} cannot be started: {error.strerror}\n")
    for signum in _FORWARDED:
        signal.signal(signum, lambda signum, _frame: process.send_signal(signum))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The command gets Ctrl-C too, and must get it once.
    _relay(process, [_Prefixer(b"[rank=%d] " % int(rank), target) for target in targets])
    return shell_code(process.wait())


def _relay(process: subprocess.Popen[bytes], prefixers: list[_Prefixer]) -> None:
    pipes = [pipe.fileno() for pipe in (process.stdout, process.stderr) if pipe]
    streams = dict(zip(pipes, prefixers, strict=True))
    # Leftover processes can keep the pipes open, so stop once the command has ended and they are empty.
    while streams:
        ended = process.poll() is not None
        ready = select.select(list(streams), [], [], 0 if ended else 0.5)[0]
        if ended and not ready:
            break
        for pipe in ready:
            if data := os.read(pipe, 1 << 16):
                streams[pipe].add(data)
            else:
                del streams[pipe]
    for prefixer in prefixers:
        prefixer.flush()


if __name__ == "__main__":
    sys.exit(main())
