"""Metric history: each attempt's rows in chunks, and the rule that rolls them back."""

import collections
import contextlib
import itertools
import logging
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.record import groups, layout
from determined_lite._internal.record.log import codec, shapes
from determined_lite._internal.record.log.run_state import AttemptEntry, Commit, Point, ancestry
from determined_lite._internal.storage.spool import Spool
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.util.values import flattened, is_number
from determined_lite.constants import VALIDATION

logger = logging.getLogger(__name__)

# The last chunk is rewritten until it is this large, so that the number of objects depends on the amount of
# data and not on the run's duration.
_CHUNK_BYTES = 128 * 1024
# Encoding holds the GIL and blocks the training thread, so one call encodes only this many rows.
_ROWS_AT_ONCE = 128
_PROFILER_GROUPS = ("cpu", "memory", "disk", "network", "gpu")
# The group whose rows name media files. A script's own groups cannot have a dot.
MEDIA = ".media"


class MetricRow(NamedTuple):
    """One report. Its values are plain Python data that nobody changes afterwards."""

    group: str
    steps_completed: int
    time: float
    metrics: dict[str, Any]
    batch_metrics: list[dict[str, Any]] | None

    def flat(self) -> "MetricRow":
        """The row with the metrics in nested dicts named with dots."""
        group, step, time, metrics, batches = self
        return MetricRow(group, step, time, flattened(metrics), batches and [*map(flattened, batches)])


# The least and the greatest value of each validation metric.
Ranges = dict[str, tuple[float, float]]


def widen(ranges: Ranges, row: MetricRow) -> None:
    if row.group == VALIDATION:
        for name, value in row.metrics.items():
            if is_number(value) and value == value:  # NaN ranks nothing.
                least, greatest = ranges.get(name, (value, value))
                ranges[name] = (min(least, value), max(greatest, value))


def merged(first: Ranges, second: Ranges) -> Ranges:
    both = {**first, **second}
    for name in first.keys() & second.keys():
        values = (*first[name], *second[name])
        both[name] = (min(values), max(values))
    return both


def _folder(run: str, attempt: int) -> str:
    return f"{layout.attempt(run, attempt)}/metrics"


def chunk_key(run: str, attempt: int, start: int) -> str:
    return f"{_folder(run, attempt)}/{start:012d}.json"


def start_of(key: str) -> int:
    return int(key.rpartition("/")[2].removesuffix(".json"))


class HistoryWriter:
    def __init__(
        self,
        store: ObjectStore | Spool,
        run: str,
        attempt: int,
        store_media: Callable[[], None] = lambda: None,
        start: int = 0,
    ) -> None:
        """`store_media` stores the files that the rows so far name. `start` rows are stored already."""
        self.position = start
        self._store_media = store_media
        self._store = store
        self._run, self._attempt = run, attempt
        self._queue: collections.deque[MetricRow] = collections.deque()
        self._adding = threading.Lock()
        self._flushing = threading.Lock()
        self._chunk: list[bytes] = []
        self._chunk_start = self._encoded = self._stored = start
        self._stored_pieces = 0  # of the open chunk
        self._encoded_rows: list[MetricRow] = []  # that are not stored yet
        self._ranges: Ranges = {}  # of the stored rows
        self._groups: groups.Groups | None = None if start else {}  # of the stored rows, if they are known
        self._head = self._summary()  # of the rows before the open chunk

    def add(self, row: MetricRow) -> int:
        """Queue a row, and return how many are waiting."""
        with self._adding:
            self._queue.append(row)
            self.position += 1
        return len(self._queue)

    def flush(self) -> None:
        """Store every row added so far. After a failure the next call tries the same rows again."""
        target = self.position
        try:
            self._store_media()
        finally:  # A nearly full disk may still have room for the rows.
            self._store_rows(target)

    def _store_rows(self, target: int) -> None:
        with self._flushing:
            while self._stored < target:
                size = sum(map(len, self._chunk))
                while self._encoded < target and size < _CHUNK_BYTES:
                    size += self._encode(min(target - self._encoded, _ROWS_AT_ONCE))
                try:
                    self._store.put(*self._open_chunk())
                except errors.StorageError:
                    # Start a new chunk, since a nearly full disk may have room for the new rows but not a
                    # rewrite.
                    self._close_chunk()
                    raise
                self._note_stored()
                if size >= _CHUNK_BYTES:
                    self._close_chunk()

    def unstored(self) -> dict[str, bytes]:
        """The chunk that would store the rows which `flush` could not, by its key."""
        with self._flushing:
            target = self.position
            while self._encoded < target:
                self._encode(min(target - self._encoded, _ROWS_AT_ONCE))
            return dict([self._open_chunk()]) if self._stored < target else {}

    def _open_chunk(self) -> tuple[str, bytes]:
        body = b'{%s,"rows":[%s]}' % (self._head, b",".join(self._chunk))
        return chunk_key(self._run, self._attempt, self._chunk_start), codec.wrap(body)

    def _close_chunk(self) -> None:
        del self._chunk[: self._stored_pieces]
        self._chunk_start, self._stored_pieces = self._stored, 0
        self._head = self._summary()

    def _note_stored(self) -> None:
        rows, self._encoded_rows = self._encoded_rows, []
        for row in rows:
            if row.group == VALIDATION:
                widen(self._ranges, row)
        if self._groups is not None:
            self._groups = groups.add_for_storing(self._groups, enumerate(rows, self._stored))
        self._stored, self._stored_pieces = self._encoded, len(self._chunk)

    def _summary(self) -> bytes:
        known = {"groups": groups.to_stored(self._groups)} if self._groups else {}
        return codec.to_json({"before": self._ranges, **known})[1:-1]

    def _encode(self, count: int) -> int:
        piece = codec.to_json([self._queue[index] for index in range(count)])[1:-1]
        self._chunk.append(piece)
        self._encoded += count
        self._encoded_rows += [self._queue.popleft() for _ in range(count)]
        return len(piece)


class HistoryRow(NamedTuple):
    attempt: int
    abandoned: bool
    row: MetricRow


def survives(position: int, row: groups.Report, point: Point) -> bool:
    """Whether a row of `point.attempt` is still part of the history after resuming from `point`."""
    return position < point.position or (point.step is not None and row.steps_completed <= point.step)


def lineage(attempts: Sequence[AttemptEntry]) -> dict[int, Point | None]:
    """Map the last attempt and each of its ancestors to the point that its successor resumed from.

    After a rewind the line ends at the checkpoint that the run was rewound to.
    """
    last = len(attempts)
    line: dict[int, Point | None] = {last: None}
    # If a completed run is reopened and reports no training metrics, its earlier metrics stay.
    while last > 1 and _is_whole(attempts[last - 2]) and _never_trained(attempts[last - 1]):
        last -= 1
        line[last] = None
    if end := attempts[-1].rewound_to:
        return {**ancestry(attempts, end)}
    earlier = ancestry(attempts, attempts[last - 1].base)
    return line | {number: point for number, point in earlier.items() if number not in line}


def _is_whole(attempt: AttemptEntry) -> bool:
    return attempt.outcome == "completed" and not attempt.rewound_to


def _never_trained(attempt: AttemptEntry) -> bool:
    return attempt.end is not None and attempt.end.get("trained") is False


def promised_rows(attempts: Sequence[AttemptEntry], commits: Iterable[Commit], attempt: int) -> int:
    """How many rows the attempt is known to have reported."""
    points = [*(commit.point for commit in commits), *(entry.base for entry in attempts if entry.base)]
    return max((point.position for point in points if point.attempt == attempt), default=0)


def read_history(
    store: ObjectStore,
    run: str,
    attempts: Sequence[AttemptEntry],
    commits: Collection[Commit] = (),
    *,
    abandoned: bool = False,
) -> Iterator[HistoryRow]:
    """Yield the rows that were not rolled back, in order. With `abandoned`, yield the others too.

    Damage gives a warning. The run's `commits` show it if an attempt's last rows are missing.
    """
    line = lineage(attempts)
    for number in range(1, len(attempts) + 1):
        if number not in line and not abandoned:
            continue
        point, promised = line.get(number), promised_rows(attempts, commits, number)
        for position, row in numbered_rows(store, run, number, promised):
            counts = number in line and (point is None or survives(position, row, point))
            if counts or abandoned:
                yield HistoryRow(number, not counts, row)


def numbered_rows(
    store: ObjectStore, run: str, attempt: int, promised: int = 0
) -> Iterator[tuple[int, MetricRow]]:
    """Yield an attempt's intact rows with their positions. It is known to have at least `promised`."""
    for chunk in list_chunks(store, run, attempt, promised):
        yield from enumerate(_read_chunk(store, chunk), chunk.start)


def rows_of(store: ObjectStore, run: str, line: dict[int, Point]) -> Iterator[MetricRow]:
    """Yield the rows of an `ancestry()`, in order."""
    for number, point in sorted(line.items()):
        rows = numbered_rows(store, run, number, point.position)
        yield from (row for position, row in rows if survives(position, row, point))


class Hole(NamedTuple):
    key: str
    rows: str  # says which rows are lost
    is_unreadable: bool  # the file exists, and is damaged


def holes(store: ObjectStore, run: str, attempt: int, promised: int) -> list[Hole]:
    found = (
        _examine(store, chunk, codec.fetch(store, chunk.key))[1]
        for chunk in list_chunks(store, run, attempt, promised)
    )
    return [hole for hole in found if hole]


def validation_ranges(store: ObjectStore, run: str, line: dict[int, Point | None]) -> Ranges:
    """The ranges of the surviving rows of a `lineage()`. It reads only the chunks from each point on."""
    ranges: Ranges = {}
    for number, point in line.items():
        chunks = list_chunks(store, run, number)
        first = max(sum(point is None or chunk.start <= point.position for chunk in chunks) - 1, 0)
        before = _ranges_before(store, chunks[first]) if first else {}
        ranges = merged(ranges, before or {})
        for chunk in chunks[0 if before is None else first :]:
            for position, row in enumerate(_read_chunk(store, chunk), chunk.start):
                if point is None or survives(position, row, point):
                    widen(ranges, row)
    return ranges


def rows_near(store: ObjectStore, run: str, point: Point) -> list[MetricRow]:
    """The surviving rows that were reported around the time when a checkpoint was taken."""
    chunks = list_chunks(store, run, point.attempt)
    before = sum(chunk.start < point.position for chunk in chunks)
    return [
        row
        for chunk in chunks[max(before - 2, 0) : before + 1]
        for position, row in enumerate(_read_chunk(store, chunk), chunk.start)
        if survives(position, row, point)
    ]


def rows_from(store: ObjectStore, run: str, attempt: int, position: int) -> Iterator[MetricRow]:
    """Yield an attempt's rows from this position on, whether or not they were rolled back."""
    for chunk in list_chunks(store, run, attempt):
        if chunk.length is None or chunk.start + chunk.length > position:
            yield from _read_chunk(store, chunk)[max(position - chunk.start, 0) :]


def rows_between(store: ObjectStore, run: str, first: int, end: Point) -> Iterator[MetricRow]:
    """Yield the rows of `end`'s attempt from a position up to that checkpoint."""
    for position, row in enumerate(rows_from(store, run, end.attempt, first), first):
        if survives(position, row, end) and not is_profiler_row(row):
            yield row


def has_row(store: ObjectStore, run: str, attempt: int, position: int) -> bool:
    try:
        return next(rows_from(store, run, attempt, position), None) is not None
    except errors.RecordCorrupt:
        return False


def length(store: ObjectStore, run: str, attempt: int) -> int:
    """The position that follows an attempt's last stored row."""
    chunks = list_chunks(store, run, attempt)
    return chunks[-1].start + max(len(_read_chunk(store, chunks[-1])), 1) if chunks else 0


def is_profiler_row(row: MetricRow) -> bool:
    return row.group in _PROFILER_GROUPS and "time" in row.metrics


def last_rows(store: ObjectStore, run: str, attempt: int) -> list[MetricRow]:
    """The rows of an attempt's last chunk."""
    chunks = list_chunks(store, run, attempt)
    return _read_chunk(store, chunks[-1]) if chunks else []


class Chunk(NamedTuple):
    key: str
    start: int
    length: int | None  # unknown for the last
    least: int  # how many rows it must have


def list_chunks(store: ObjectStore, run: str, attempt: int, promised: int = 0) -> list[Chunk]:
    folder = _folder(run, attempt)
    stems = (name.removesuffix(".json") for name in store.list_names(folder))
    starts = sorted(int(stem) for stem in stems if stem.isdecimal())
    if not starts and not promised:
        return []
    starts = sorted({0, *starts})
    lengths = [*(later - start for start, later in itertools.pairwise(starts)), None]
    return [
        Chunk(f"{folder}/{at:012d}.json", at, length, length or max(promised - at, 1))
        for at, length in zip(starts, lengths, strict=True)
    ]


def _ranges_before(store: ObjectStore, chunk: Chunk) -> Ranges | None:
    """None if the chunk was written without them, or is damaged."""
    with contextlib.suppress(errors.RecordCorrupt), codec.interpreting(store, chunk.key):
        before = (codec.read(store, chunk.key) or {})["before"]
        ranges = {name: (least, greatest) for name, (least, greatest) in before.items()}
        if all(map(is_number, itertools.chain(*ranges.values()))):
            return ranges
    return None


def _read_chunk(store: ObjectStore, chunk: Chunk) -> list[MetricRow]:
    return rows_in(store, chunk, codec.fetch(store, chunk.key))


def rows_in(store: ObjectStore, chunk: Chunk, data: bytes | None) -> list[MetricRow]:
    """The intact rows in a chunk's bytes. Damage gives a warning."""
    rows, hole = _examine(store, chunk, data)
    if hole:
        cause = "is damaged" if hole.is_unreadable else "does not have them"
        logger.warning("%s are missing, because %s/%s %s.", hole.rows, store.url, hole.key, cause)
    return rows


def _examine(store: ObjectStore, chunk: Chunk, data: bytes | None) -> tuple[list[MetricRow], Hole | None]:
    """Read a chunk and drop rows that the next one repeats, as after a write whose reply was lost."""
    try:
        with codec.interpreting(store, chunk.key):
            rows = [] if data is None else codec.decode(data)["rows"][: chunk.length]
            if not (isinstance(rows, list) and all(map(shapes.is_metric_row, rows))):
                raise ValueError("it holds something that is no row of metrics")
        is_unreadable = False
    except errors.RecordCorrupt:
        rows, is_unreadable = [], True
    hole = None
    if len(rows) < chunk.least:
        end = "and later" if chunk.length is None else f"to {chunk.start + chunk.length}"
        span = f"Metric rows {chunk.start + len(rows) + 1} {end} of attempt {chunk.key.split('/')[-3]}"
        hole = Hole(chunk.key, span, is_unreadable)
    found = [MetricRow(*fields) for fields in rows]
    dicts = itertools.chain((row.metrics for row in found), *(row.batch_metrics or () for row in found))
    return [row.flat() for row in found] if is_nested(dicts) else found, hole


def is_nested(dicts: Iterable[dict[str, Any]]) -> bool:
    """Earlier releases stored nested metrics as they were reported."""
    return dict in map(type, itertools.chain.from_iterable(map(dict.values, dicts)))
