"""An attempt's stored output as the lines that a terminal would show, in pieces or searched."""

import collections
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from determined_lite._internal.query.output_lines import LineSplitter, as_shown
from determined_lite._internal.query.watching.damage import collected_warnings
from determined_lite._internal.record.output import CHUNK, OutputReader, last_chunk_offset, output_nodes
from determined_lite._internal.record.run_log import RunLog

_TAIL_BYTES = 2 * CHUNK
_MOST_BYTES = 16 * CHUNK
_MOST_MATCHES = 1000
_LONGEST_MATCH = 2000


class Piece(NamedTuple):
    """`start` and `end` are offsets in bytes. A read from `end` gives the lines that follow."""

    lines: list[str]
    unfinished_line: str
    start: int
    end: int
    is_finished: bool
    nodes: list[int]
    warnings: list[str]


class Matches(NamedTuple):
    lines: list[tuple[int, str]]  # the last ones, with their numbers
    total: int


def read_piece(log: RunLog, attempt: int, node: int, start: int | None, end: int | None) -> Piece:
    """Without `start`, the last lines. A piece that is not read onwards begins at a line's beginning."""
    reader = OutputReader(log.store, log.name, attempt, node)
    may_be_inside_line = start is None or end is not None
    if start is None:
        start = max(last_chunk_offset(log.store, log.name, attempt, node) - _TAIL_BYTES, 0)
    reader.offset, data = start, b""
    limit = _MOST_BYTES if end is None else min(max(end - start, 0), _MOST_BYTES)
    with collected_warnings() as warnings:
        for chunk in reader.read():
            data += chunk
            if len(data) >= limit:
                break
    if end is None:
        end = reader.offset
    else:
        data = data[:limit]
    if may_be_inside_line and start and 0 < (skipped := data.find(b"\n") + 1) < len(data):
        start, data = start + skipped, data[skipped:]
    whole = data.rfind(b"\n") + 1
    if reader.finished or len(data) - whole >= min(limit, _TAIL_BYTES):
        whole = len(data)
    lines, unfinished = [*_lines([data[:whole]])], "".join(_lines([data[whole:]]))
    nodes = output_nodes(log.store, log.name, attempt)
    return Piece(lines, unfinished, start, end - (len(data) - whole), reader.finished, nodes, warnings)


def find_lines(log: RunLog, attempt: int, node: int, text: str) -> Matches:
    """The lines that have `text`, in any case."""
    found: collections.deque[tuple[int, str]] = collections.deque(maxlen=_MOST_MATCHES)
    wanted, total = text.lower(), 0
    for number, line in enumerate(_lines(OutputReader(log.store, log.name, attempt, node).read()), 1):
        if (at := line.lower().find(wanted)) >= 0:
            first = max(at - _LONGEST_MATCH // 2, 0)
            found.append((number, line[first : first + _LONGEST_MATCH]))
            total += 1
    return Matches([*found], total)


def _lines(chunks: Iterable[bytes]) -> Iterator[str]:
    splitter = LineSplitter(splits_redraws=False)
    for chunk in chunks:
        yield from map(as_shown, splitter.lines(chunk))
    yield from map(as_shown, splitter.last_line())
