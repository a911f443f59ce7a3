"""A run's metrics as NumPy arrays. Only the wanted values of each row are decoded."""

import array
import bisect
import contextlib
import functools
import itertools
import math
import operator
import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy
import xxhash
from numpy.typing import NDArray

from determined_lite._internal.query.metrics import chunks
from determined_lite._internal.query.metrics.chunks import Backwards, Body, Part, Report, Row
from determined_lite._internal.query.metrics.rows import History, repeatable_names
from determined_lite._internal.record import groups
from determined_lite._internal.record.log import codec
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.util.values import FLOAT_TAG, is_float_tag

Array = NDArray[Any]
Columns = dict[str, Array]

# A NaN of its own stands for a missing value, because a reported NaN replaces the step's earlier value.
_MISSING_BITS = 0x7FF8_0000_0000_0001
_MISSING: float = struct.unpack("d", struct.pack("q", _MISSING_BITS))[0]


class _Block(NamedTuple):
    """The reports of one group in one chunk."""

    positions: Sequence[int]
    steps: "array.array[int]"
    times: "array.array[float]"
    values: list["array.array[float]"]
    earlier: groups.Stored | None  # the chunk's summary, for this group only


class _Kept(NamedTuple):
    block: _Block
    digest: int | None  # of the chunk's bytes, if they may yet change


class ColumnReader:
    """Reads some metrics of one group. A later `read()` decodes only the chunks that are new.

    Between calls it keeps 16 bytes for each report, and 8 more for each name.
    """

    def __init__(self, log: RunLog, group: str, names: Iterable[str]) -> None:
        self._log = log
        self._group = group
        self._names = [*dict.fromkeys(names)]
        self._decoder = _decoder_for(self._names)
        self._kept: dict[tuple[float, str, int | None], _Kept] = {}

    def read(self, history: History, *, every_row: bool = False) -> Columns:
        """The columns of `Run.metric_columns()`. `every_row` keeps the rows that lack all the names."""
        blocks = self._blocks(history)
        scores = history.scores(self._group)
        reported = [block for _, block in blocks]
        every = [*reported, self._block([row for _, _, row in scores], 0, None)]
        sizes = [len(block.steps) for block in reported]
        attempts = numpy.repeat(numpy.array([part.attempt for part, _ in blocks], numpy.int32), sizes)
        abandoned = [*(_abandoned(*it) for it in blocks), numpy.array([it[1] for it in scores], bool)]
        fixed = {
            "steps_completed": _joined([block.steps for block in every], numpy.int64),
            "time": _joined([block.times for block in every], numpy.float64),
            "attempt": numpy.append(attempts, numpy.array([it[0] for it in scores], numpy.int32)),
            "abandoned": numpy.concatenate(abandoned),
        }
        values = [_joined([it.values[n] for it in every], numpy.float64) for n in range(len(self._names))]
        if not history.all_attempts:
            kept = numpy.flatnonzero(~fixed.pop("abandoned"))
            names = _ReportedNames(history, blocks, kept)
            steps, times, attempts = (
                _taken(fixed[it], kept) for it in ("steps_completed", "time", "attempt")
            )
            order, lasts = _rows_by_step(steps, attempts, len(kept) - len(scores), names)
            fixed = {"steps_completed": _taken(steps[order], lasts), "time": _taken(times[order], lasts)}
            values = [_latest(_taken(column, kept)[order], lasts) for column in values]
        has_any = numpy.full(len(fixed["time"]), every_row)
        for column in values:
            missing = _is_missing(column)
            column[missing] = math.nan
            has_any |= ~missing
        for name, column in zip(self._names, values, strict=True):
            while name in fixed:
                name = f"metrics.{name}"
            fixed[name] = column
        return fixed if has_any.all() else {name: column[has_any] for name, column in fixed.items()}

    def _blocks(self, history: History) -> list[tuple[Part, _Block]]:
        store, walk, blocks = self._log.store, Backwards(history.parts, self._group), []
        before, kept = self._kept, {}

        def identity(part: Part) -> tuple[float, str, int | None]:
            return history.started[part.attempt], part.chunk.key, part.chunk.length

        def fetch(part: Part) -> bytes | _Kept | None:
            known = before.get(identity(part))
            return known if known and known.digest is None else codec.fetch(store, part.chunk.key)

        for part, data in walk.fetch(store, fetch):
            known = kept[identity(part)] = (
                data if isinstance(data, _Kept) else self._decoded(part, data, before.get(identity(part)))
            )
            walk.skip(part, known.block.earlier)
            blocks.append((part, known.block))
        self._kept = kept
        return blocks[::-1]

    def _decoded(self, part: Part, data: bytes | None, known: _Kept | None) -> _Kept:
        chunk, digest = part.chunk, xxhash.xxh3_64_intdigest(data or b"")
        if known and known.digest == digest:
            return known
        body: Body[Any] | None = self._decoder and chunks.decode_intact(self._decoder, chunk, data)
        block = None
        if body is not None:
            with contextlib.suppress(_Nested):
                block = self._block(body.rows, chunk.start, body.earlier)
        if body is None or block is None:
            body = chunks.decode(self._log.store, chunk, data)
            block = self._block(body.rows, chunk.start, body.earlier)
        return _Kept(block, None if len(body.rows) == chunk.length else digest)

    def _block(self, rows: list[Row[Any]], start: int, earlier: groups.Stored | None) -> _Block:
        group = self._group
        own = [row for row in rows if row.group == group]
        positions: Sequence[int] = range(start, start + len(rows))
        if len(own) < len(rows):
            positions = array.array("q", [n for n, row in enumerate(rows, start) if row.group == group])
        metrics = [row.metrics for row in own]
        if metrics and isinstance(metrics[0], dict):
            values = [_floats([it.get(name, _MISSING) for it in metrics], flat=True) for name in self._names]
        else:
            getters = (operator.attrgetter(f"field{n}") for n in range(len(self._names)))
            values = [_floats([*map(getter, metrics)], flat=False) for getter in getters]
        steps = array.array("q", [row.steps_completed for row in own])
        if earlier is not None:
            earlier = {group: (*earlier[group][:2], None)} if group in earlier else {}
        return _Block(positions, steps, array.array("d", [row.time for row in own]), values, earlier)


def read_columns(
    log: RunLog, group: str, names: Iterable[str] | str | None, *, all_attempts: bool
) -> Columns:
    """See `Run.metric_columns()`."""
    history = History(log, all_attempts=all_attempts)
    history.check_group(group)
    wanted = history.names(group) if names is None else [names] if isinstance(names, str) else [*names]
    if wrong := [name for name in wanted if not isinstance(name, str)]:
        raise TypeError(f"The names of metrics are strings, and {wrong[0]!r} is none.")
    columns = ColumnReader(log, group, wanted).read(history, every_row=names is None)
    values = [*columns.values()][4 if all_attempts else 2 :]
    for name, column in zip(dict.fromkeys(wanted), values, strict=True):
        if numpy.isnan(column).all():
            history.check_name(group, name)
    return columns


class _Nested(Exception):
    """A value is a dict, which stands for metrics with dotted names."""


def _decoder_for(names: Sequence[str]) -> "msgspec.json.Decoder[Body[Any]] | None":
    """A decoder that skips all other metrics. None if msgspec cannot have these names for fields."""
    # An earlier release may have stored `a.b` inside a dict `a`. The decoder then refuses the chunk.
    outer = {name[:at] for name in names for at, char in enumerate(name) if char == "."} - {*names}
    fields: list[tuple[str, Any, Any]] = [
        (f"field{n}", Any if n < len(names) else float | str | bool | list[Any] | None, _MISSING)
        for n in range(len(names) + len(outer))
    ]
    rename = {field[0]: name for field, name in zip(fields, [*names, *outer], strict=True)}
    try:
        values = msgspec.defstruct("Values", fields, rename=rename, gc=False)
    except ValueError:
        return None
    return msgspec.json.Decoder(Body[values])  # type: ignore[valid-type]


def _floats(values: list[Any], *, flat: bool) -> "array.array[float]":
    try:
        return array.array("d", values)
    except (TypeError, OverflowError):
        return array.array("d", [it if type(it) is float else _float(it, flat) for it in values])


def _float(value: Any, flat: bool) -> float:
    if isinstance(value, dict) and not flat:
        if not is_float_tag(value):
            raise _Nested
        return float(value[FLOAT_TAG])
    try:
        return float(value) if isinstance(value, int) else math.nan
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def _joined(pieces: Iterable["array.array[Any]"], dtype: type) -> Array:
    return numpy.frombuffer(bytearray().join(pieces), dtype)


def _taken(column: Array, indexes: Array) -> Array:
    """`indexes` ascend, so if there are as many as the column has values, nothing needs copying."""
    return column if len(indexes) == len(column) else column[indexes]


def _is_missing(column: Array) -> Array:
    missing: Array = column.view(numpy.int64) == _MISSING_BITS
    return missing


def _abandoned(part: Part, block: _Block) -> Array:
    """The rule of `history.survives()`, for a block at once."""
    abandoned = numpy.zeros(len(block.steps), bool)
    if part.end is not None:
        first = bisect.bisect_left(block.positions, part.end.position)
        abandoned[first:] = part.end.step is None or numpy.asarray(block.steps[first:]) > part.end.step
    return abandoned


class _ReportedNames:
    """Looks up all the names of a report, which only a step that comes again calls for."""

    def __init__(self, history: History, blocks: list[tuple[Part, _Block]], kept: Array) -> None:
        self._history = history
        self._blocks = blocks
        self._kept = kept
        self._starts = [0, *itertools.accumulate(len(block.steps) for _, block in blocks)]
        self._of_block = functools.cache(self._read)

    def __getitem__(self, report: int) -> frozenset[str]:
        index = int(self._kept[report])
        number = bisect.bisect_right(self._starts, index) - 1
        return self._of_block(number)[index - self._starts[number]]

    def _read(self, number: int) -> list[frozenset[str]]:
        part, block = self._blocks[number]
        rows: dict[int, Report] = dict(enumerate(self._history.read(part), part.chunk.start))
        found = [frozenset(repeatable_names(rows[at]) if at in rows else ()) for at in block.positions]
        shared: dict[frozenset[str], frozenset[str]] = {}
        return [shared.setdefault(names, names) for names in found]


def _rows_by_step(
    steps: Array, attempts: Array, reports: int, names: _ReportedNames
) -> tuple[Array | slice, Array]:
    """The order of the reports and the scores that follow them, and in it the index of each row's last."""
    is_last = numpy.ones(len(steps), bool)
    order: Array | slice = slice(None)
    if (steps[1:] < steps[:-1]).any():
        passes = _passes(steps, attempts, reports, names)
        order = numpy.lexsort((steps, passes))
        steps, passes = steps[order], passes[order]
        is_last[:-1] = (steps[1:] != steps[:-1]) | (passes[1:] != passes[:-1])
    else:
        is_last[:-1] = steps[1:] != steps[:-1]
    return order, numpy.flatnonzero(is_last)


def _passes(steps: Array, attempts: Array, reports: int, names: _ReportedNames) -> Array:
    """Count how often the steps have begun again before each report, as `rows._merged_by_step()` does."""
    own, by = steps[:reports], attempts[:reports]
    by_step = numpy.argsort(own, kind="stable")
    is_repeat = own[by_step[1:]] == own[by_step[:-1]]
    previous = numpy.full(reports, -1)  # the last report before it that has the same step
    previous[by_step[1:][is_repeat]] = by_step[:-1][is_repeat]
    went_back = (own[1:] < own[:-1]) & (by[1:] == by[:-1]) & (previous[1:] >= 0)
    passes, start = numpy.zeros(len(steps), numpy.int32), 0
    for report in (numpy.flatnonzero(went_back) + 1).tolist():
        earlier = previous[report]
        while earlier >= start and names[report].isdisjoint(names[earlier]):
            earlier = previous[earlier]
        if earlier >= start:
            passes[start := report] = 1
    passes = passes.cumsum(dtype=numpy.int32)
    # A score joins the last report of its step.
    ends = numpy.searchsorted(own[by_step], steps[reports:], side="right")
    for score, end in enumerate(ends.tolist(), reports):
        if end and own[by_step[end - 1]] == steps[score]:
            passes[score] = passes[by_step[end - 1]]
    return passes


def _latest(column: Array, lasts: Array) -> Array:
    """For each row, the value of the last of its reports that has one."""
    if len(lasts) == len(column):
        return column
    present = numpy.flatnonzero(~_is_missing(column))
    rows = numpy.searchsorted(lasts, present)
    is_latest = numpy.diff(rows, append=len(lasts)) > 0
    latest = numpy.full(len(lasts), _MISSING)
    latest[rows[is_latest]] = column[present[is_latest]]
    return latest
