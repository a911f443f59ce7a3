"""`det-lite logs`."""

import codecs
import logging
import re
import sys
import time
from typing import Annotated

import typer

from determined_lite import errors
from determined_lite._internal.checkpoint.names import find_run
from determined_lite._internal.query.runs import Run
from determined_lite._internal.query.watching.output import DECORATION
from determined_lite._internal.record.log.run_state import AttemptEntry
from determined_lite._internal.record.output import OutputReader, output_nodes
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs.heartbeat import read_heartbeat
from determined_lite._internal.storage.locate import open_store
from determined_lite.cli import _naming, _options, _text

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_LONGEST_LINE = 1 << 20
# A match begins only at the first of several carriage returns, which keeps the search linear.
_LINE_END = re.compile(r"(?<!\r)(?:\r*\n|\r+(?=[^\r\n]))")


def logs(
    run: _naming.Run,
    storage: _options.Storage = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run ends.")] = False,
    attempt: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only this attempt.")] = None,
    node: Annotated[int | None, typer.Option(min=0, metavar="N", help="Only this machine, from 0.")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Print the bytes as they are, escapes included.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each line.")] = False,
) -> None:
    """Print the output that `det-lite run` kept of a run's attempts."""
    if raw and as_json:
        raise ValueError("Give only one of --raw and --json.")
    name, log = find_run(open_store(storage), run)
    if attempt is not None and attempt > len(log.state.attempts):
        raise ValueError(f"Run {name!r} has had only {_text.counted(len(log.state.attempts), 'attempt')}.")
    printer = _Printer(raw, as_json, headed=attempt is None)
    number = attempt or 1
    while number <= (attempt or len(log.state.attempts)):
        _Output(name, log, number, node, printer).copy(follow)
        if follow and attempt is None:
            _await_restart(log, number)
        number += 1
    if not printer.has_printed:
        logger.info(
            "No such output of run %r is stored. Only `det-lite run` and its launchers keep it.", name
        )


def _await_restart(log: RunLog, number: int) -> None:
    """After a crash, wait up to one lease for the supervisor to begin the next attempt."""
    log.refresh()
    if len(log.state.attempts) != number:
        return
    last = log.state.attempts[-1]
    if last.outcome == "failed" and last.ended and not last.stop_requested:
        deadline = time.monotonic() + min(last.ended + last.lease - time.time(), last.lease)
        while len(log.state.attempts) == number and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            log.refresh()


class _Printer:
    def __init__(self, raw: bool, as_json: bool, *, headed: bool) -> None:
        self.raw = raw
        self._as_json = as_json
        self._headed = headed
        self._attempt: int | None = None

    @property
    def has_printed(self) -> bool:
        return self._attempt is not None

    def write_bytes(self, attempt: int, data: bytes) -> None:
        self._attempt = attempt
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()

    def write_lines(self, attempt: int, node: int, lines: list[str], *, several_nodes: bool) -> None:
        if not lines:
            return
        if self._as_json:
            _text.write(_text.to_json({"attempt": attempt, "node": node, "line": line}) for line in lines)
        else:
            if self._headed and attempt != self._attempt:
                _text.write([f"--- attempt {attempt} ---"])
            prefix = f"[node {node}] " if several_nodes else ""
            _text.write(prefix + _text.plain_lines(DECORATION.sub("", line)) for line in lines)
        self._attempt = attempt


class _Stream:
    """One machine's output. A chunk can end inside a character or a line."""

    def __init__(self, reader: OutputReader) -> None:
        self.reader = reader
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._rest = ""

    def lines(self, data: bytes) -> list[str]:
        *lines, self._rest = _LINE_END.split(self._rest + self._decoder.decode(data))
        if self._rest.endswith("\r\r"):
            self._rest = self._rest.rstrip("\r") + "\r"
        return lines + (self.last_line() if len(self._rest) > _LONGEST_LINE else [])

    def last_line(self) -> list[str]:
        rest, self._rest = (self._rest + self._decoder.decode(b"", final=True)).rstrip("\r"), ""
        return [rest] if rest else []


class _Output:
    """One attempt's output."""

    def __init__(self, run: str, log: RunLog, attempt: int, node: int | None, printer: _Printer) -> None:
        self._run = run
        self._log = log
        self._attempt = attempt
        self._node = node
        self._printer = printer
        self._streams: dict[int, _Stream] = {}

    def copy(self, follow: bool) -> None:
        while follow:
            try:
                over_for = self._over_for()
                self._copy_new_output()
                closed = self._streams and all(stream.reader.finished for stream in self._streams.values())
                # A supervisor closes its stream just after the attempt's end, unless it was killed too.
                if over_for is not None and (closed or over_for > self._timeout):
                    break
            except errors.StorageError as error:
                logger.warning("The storage cannot be read, and will be tried again: %s", error)
                time.sleep(self._timeout)
            time.sleep(_POLL_SECONDS)
        self._copy_new_output()
        for node, stream in self._streams.items():
            self._print(node, stream.last_line())

    def _over_for(self) -> float | None:
        """For how long the attempt has been over, or None while it runs."""
        attempts = Run(self._run, self._log).attempts
        if self._attempt > len(attempts):
            raise errors.RunNotFound(f"Run {self._run!r} has been removed.")
        if attempts[self._attempt - 1].state == "running":
            return None
        entry = self._entry
        heartbeat = read_heartbeat(self._log.store, self._run, self._attempt)
        return abs(time.time() - float(entry.ended or heartbeat.get("time", entry.started)))

    @property
    def _entry(self) -> AttemptEntry:
        return self._log.state.attempts[self._attempt - 1]

    @property
    def _timeout(self) -> float:
        return min(self._entry.lease, 10)

    def _copy_new_output(self) -> None:
        store = self._log.store
        for node in output_nodes(store, self._run, self._attempt):
            if node not in self._streams and self._node in (None, node):
                self._streams[node] = _Stream(OutputReader(store, self._run, self._attempt, node))
        for node, stream in self._streams.items():
            for data in () if stream.reader.finished else stream.reader.read():
                if self._printer.raw:
                    self._printer.write_bytes(self._attempt, data)
                else:
                    self._print(node, stream.lines(data))

    def _print(self, node: int, lines: list[str]) -> None:
        self._printer.write_lines(self._attempt, node, lines, several_nodes=len(self._streams) > 1)
