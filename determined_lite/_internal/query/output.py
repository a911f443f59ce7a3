"""The output that the supervisor stored of a run, as bytes and as lines."""

import logging
import time
from collections.abc import Iterator
from typing import NamedTuple

from determined_lite import errors
from determined_lite._internal.query.output_lines import LineSplitter
from determined_lite._internal.query.runs import Run
from determined_lite._internal.record.log.run_state import AttemptEntry
from determined_lite._internal.record.output import OutputReader, output_nodes
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs.heartbeat import read_heartbeat

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5


class Piece(NamedTuple):
    attempt: int
    node: int
    data: bytes
    lines: list[str]  # those that are whole with this piece
    has_other_nodes: bool


def read_output(log: RunLog, attempt: int | None, node: int | None, *, follow: bool) -> Iterator[Piece]:
    """None stands for all attempts, or all machines. `follow` goes on until the run ends."""
    number = attempt or 1
    while number <= (attempt or len(log.state.attempts)):
        yield from _Output(log, number, node).read(follow)
        if follow and attempt is None:
            _await_restart(log, number)
        number += 1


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


class _Stream(NamedTuple):
    """One machine's output."""

    reader: OutputReader
    splitter: LineSplitter


class _Output:
    """One attempt's output."""

    def __init__(self, log: RunLog, attempt: int, node: int | None) -> None:
        self._run = log.name
        self._log = log
        self._attempt = attempt
        self._node = node
        self._streams: dict[int, _Stream] = {}

    def read(self, follow: bool) -> Iterator[Piece]:
        while follow:
            try:
                over_for = self._over_for()
                yield from self._read_new()
                closed = self._streams and all(stream.reader.finished for stream in self._streams.values())
                # A supervisor closes its stream just after the attempt's end, unless it was killed too.
                if over_for is not None and (closed or over_for > self._timeout):
                    break
            except errors.StorageError as error:
                logger.warning("The storage cannot be read, and will be tried again: %s", error)
                time.sleep(self._timeout)
            time.sleep(_POLL_SECONDS)
        yield from self._read_new()
        for node, stream in self._streams.items():
            yield Piece(self._attempt, node, b"", stream.splitter.last_line(), len(self._streams) > 1)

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

    def _read_new(self) -> Iterator[Piece]:
        store = self._log.store
        for node in output_nodes(store, self._run, self._attempt):
            if node not in self._streams and self._node in (None, node):
                reader = OutputReader(store, self._run, self._attempt, node)
                self._streams[node] = _Stream(reader, LineSplitter(splits_redraws=True))
        for node, stream in self._streams.items():
            for data in () if stream.reader.finished else stream.reader.read():
                yield Piece(self._attempt, node, data, stream.splitter.lines(data), len(self._streams) > 1)
