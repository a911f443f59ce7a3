"""Finds the chunks of a history that hold a group's rows, and decodes them quickly.

A chunk that is damaged, or unusual in any way, is left to the decoder in `record/history.py`.
"""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

import msgspec

from determined_lite._internal.record import groups, history
from determined_lite._internal.record.history import Chunk
from determined_lite._internal.record.log import codec
from determined_lite._internal.record.log.checks import YEAR_9999
from determined_lite._internal.record.log.run_state import Point
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import lookup
from determined_lite._internal.storage.store import ObjectStore

Item = TypeVar("Item")
Result = TypeVar("Result")
Values = TypeVar("Values")

# Requests in flight, for each that is worth making at once. Most of them only wait for the decoder.
_READ_AHEAD = 2


class Row(msgspec.Struct, Generic[Values], array_like=True, forbid_unknown_fields=True, gc=False):
    """A `MetricRow` that msgspec checks as it decodes."""

    group: str
    steps_completed: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
    time: Annotated[float, msgspec.Meta(ge=0, lt=YEAR_9999)]
    metrics: Values
    batch_metrics: list[Values] | None


Report = Row[dict[str, Any]]


class Body(msgspec.Struct, Generic[Values]):
    rows: list[Row[Values]]
    earlier: groups.Stored | None = msgspec.field(default=None, name="groups")


class _Head(msgspec.Struct):
    earlier: groups.Stored | None = msgspec.field(default=None, name="groups")


class Part(NamedTuple):
    """A chunk, and its place in the run's history."""

    attempt: int
    chunk: Chunk
    end: Point | None  # beyond which the attempt's rows were rolled back

    def survives(self, position: int, row: groups.Report) -> bool:
        return self.end is None or history.survives(position, row, self.end)


def list_parts(log: RunLog, *, all_attempts: bool) -> list[Part]:
    """The chunks of the attempts that lead up to the run's present state, or of all, in order."""
    attempts, commits = list(log.state.attempts), list(log.state.checkpoints.values())
    line = history.lineage(attempts)

    def of_attempt(number: int) -> list[Part]:
        end = line.get(number, Point("", number, 0, None))
        promised = history.promised_rows(attempts, commits, number)
        return [Part(number, it, end) for it in history.list_chunks(log.store, log.name, number, promised)]

    numbers = range(1, len(attempts) + 1) if all_attempts else sorted(line)
    return [*itertools.chain.from_iterable(lookup.for_each(log.store, of_attempt, numbers))]


def decode_intact(
    decoder: "msgspec.json.Decoder[Body[Values]]", chunk: Chunk, data: bytes | None
) -> Body[Values] | None:
    """None unless the chunk is intact, and fits the decoder's types."""
    with contextlib.suppress(ValueError, RecursionError, msgspec.DecodeError):
        body = decoder.decode(codec.unwrap(data or b""))
        if chunk.length is not None:
            del body.rows[chunk.length :]
        if len(body.rows) >= chunk.least:
            return body
    return None


_reports = msgspec.json.Decoder(Body[dict[str, Any]])
_head = msgspec.json.Decoder(_Head)


def decode(store: ObjectStore, chunk: Chunk, data: bytes | None) -> Body[dict[str, Any]]:
    """Every intact row of a chunk. Damage gives a warning."""
    if data and not codec.may_have_tags(data) and (body := decode_intact(_reports, chunk, data)):
        batches = [row.batch_metrics for row in body.rows if row.batch_metrics]
        if not history.is_nested(itertools.chain([row.metrics for row in body.rows], *batches)):
            return body
    rows = [Row(*row) for row in history.rows_in(store, chunk, data)]
    with contextlib.suppress(ValueError, RecursionError, msgspec.DecodeError):
        return Body(rows, _head.decode(codec.unwrap(data or b"")).earlier)
    return Body(rows)


def read_ahead(
    store: ObjectStore, fetch: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[tuple[Item, Result]]:
    """Yield each item with what `fetch` returns. On a bucket, ever more of the next ones are on their way."""
    if store.parallel_requests == 1:
        yield from ((item, fetch(item)) for item in items)
        return
    most, rest = _READ_AHEAD * store.parallel_requests, iter(items)
    waiting: collections.deque[tuple[Item, Future[Result]]] = collections.deque()
    pool = ThreadPoolExecutor(most, "det-lite: reading ahead")
    try:
        for count in itertools.count():
            wanted = min(1 + 4 * count, most) - len(waiting)
            waiting += [(item, pool.submit(fetch, item)) for item in itertools.islice(rest, wanted)]
            if not waiting:
                return
            item, future = waiting.popleft()
            yield item, future.result()
    finally:
        pool.shutdown(cancel_futures=True)


class Backwards:
    """Goes through the chunks from the last to the first, and passes over those that lack a group."""

    def __init__(self, parts: Sequence[Part], group: str) -> None:
        self._parts = parts
        self._group = group
        self._last_rows: dict[int, int] = {}  # by attempt, the position of the next row that is needed

    def fetch(self, store: ObjectStore, fetch: Callable[[Part], Result]) -> Iterator[tuple[Part, Result]]:
        fetched = read_ahead(store, fetch, filter(self._is_needed, reversed(self._parts)))
        return (it for it in fetched if self._is_needed(it[0]))

    def skip(self, part: Part, earlier: groups.Stored | None) -> None:
        """Use a chunk's summary of its attempt's earlier rows, if it has one."""
        if earlier is not None:
            self._last_rows[part.attempt] = earlier[self._group][0] if self._group in earlier else -1

    def _is_needed(self, part: Part) -> bool:
        return part.chunk.start <= self._last_rows.get(part.attempt, part.chunk.start)
