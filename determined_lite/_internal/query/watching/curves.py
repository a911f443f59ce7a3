"""Curves that are small enough to draw, and still show every spike."""

import collections
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy

from determined_lite._internal.query.metrics.columns import Array, ColumnReader, Columns
from determined_lite._internal.query.metrics.rows import History
from determined_lite._internal.query.watching.damage import collected_warnings, repeat_warnings
from determined_lite._internal.query.watching.watcher import Watched
from determined_lite._internal.record.history import MetricRow, is_profiler_row

_Rows = Literal["current", "rolled back", "all"]

_STEPS, _TIME = "steps_completed", "time"
_MOST_BYTES_KEPT = 100 << 20
_LEAST_BYTES_PER_CURVE = 50 << 10
_MOST_HISTORIES = 8
# The charts of one view ask at about the same time, and share one listing of a live run's files.
_SHARED_SECONDS = 0.5


class MetricName(NamedTuple):
    group: str
    name: str
    is_system: bool


class Points(NamedTuple):
    """A value that is not finite is None."""

    x: list[float]
    y: list[float | None]
    mean: list[float | None] | None  # if points were left out, the mean of those around each one


class Curve(NamedTuple):
    run: str
    group: str
    points: Points
    total: int  # how many points the whole curve has
    last: float | None
    rolled_back: list[Points]  # for each attempt that has lost some


class View(NamedTuple):
    """What a chart shows."""

    x: str = _STEPS  # or "time" for the seconds since the run began, or another metric of the group
    start: float = -numpy.inf
    end: float = numpy.inf
    intervals: int = 500
    rolled_back: bool = False
    is_system: bool = False


def downsample(x: Array, y: Array, view: View) -> Points:
    """Keep the two ends, and in each interval the least value, the greatest, and one that is not finite."""
    if (x[1:] < x[:-1]).any():  # The steps can begin again, and a clock can go back.
        order = numpy.argsort(x, kind="stable")
        x, y = x[order], y[order]
    # One more point on each side lets the line reach the chart's edges.
    inside = slice(max(int(x.searchsorted(view.start)) - 1, 0), x.searchsorted(view.end, "right") + 1)
    x, y = x[inside], y[inside]
    if len(x) <= 2 * view.intervals:
        return Points(x.tolist(), _finite(y), None)
    edges = numpy.linspace(max(x[0], view.start), min(x[-1], view.end), view.intervals + 1)[:-1]
    starts = numpy.unique([0, 1, *x.searchsorted(edges), len(x) - 1])
    sizes, is_finite = numpy.diff(starts, append=len(x)), numpy.isfinite(y)
    values = y if is_finite.all() else numpy.where(is_finite, y, numpy.nan)

    def first_in_each_interval(is_wanted: Array) -> Array:
        places = numpy.flatnonzero(is_wanted)
        firsts = places.searchsorted(starts)
        return places[firsts[firsts < len(places)]]

    extremes = (values == pick.reduceat(values, starts).repeat(sizes) for pick in (numpy.fmin, numpy.fmax))
    kept = numpy.unique(numpy.concatenate([*map(first_in_each_interval, (*extremes, ~is_finite))]))
    with numpy.errstate(all="ignore"):
        sums = numpy.add.reduceat(numpy.where(is_finite, y, 0), starts)
        means = sums / numpy.add.reduceat(is_finite, starts, dtype=numpy.int32)
    return Points(x[kept].tolist(), _finite(y[kept]), _finite(means[starts.searchsorted(kept, "right") - 1]))


def _finite(values: Array) -> list[float | None]:
    return [value if abs(value) < numpy.inf else None for value in values.tolist()]


class _Kept(NamedTuple):
    """A live run keeps its reader, which decodes only what is new. Another keeps its columns."""

    source: ColumnReader | Columns
    revision: str
    sizes: dict[int, int]  # in bytes, by the id of each object, since curves share some
    warnings: list[str]


class CurveReader:
    """Remembers the curves that were last asked for. Only one thread at a time may read a given run."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._names: dict[str, tuple[str, list[MetricName], list[str]]] = {}
        self._kept: collections.OrderedDict[tuple[object, ...], _Kept] = collections.OrderedDict()
        self._histories: dict[tuple[str, str, bool], tuple[float, History]] = {}

    def names(self, run: Watched) -> list[MetricName]:
        """The metrics that can be drawn, as far as each group's last report shows."""
        revision, found, warnings = self._names.get(run.log.name, ("", [], []))
        if revision != run.revision:
            with collected_warnings() as warnings:
                found = self._read_names(run)
            self._names[run.log.name] = run.revision, found, warnings
        repeat_warnings(warnings)
        return found

    def _read_names(self, run: Watched) -> list[MetricName]:
        history, found = self._history(run, all_attempts=False), []
        for group in history.groups:
            latest = next((row.metrics for _, _, row in history.last(group, 1)), {})
            is_system = is_profiler_row(MetricRow(group, 0, 0, latest, None))
            found += [
                MetricName(group, name, is_system)
                for name in (latest if is_system else history.names(group))
                if not isinstance(latest.get(name), str | list | dict)
                if name != _STEPS and not (is_system and name == _TIME)
            ]
        return found

    def curves(self, run: Watched, groups: Sequence[str], name: str, view: View) -> Iterator[Curve]:
        """One for each of the groups that has values of this metric."""
        names = [name] if view.x in (_STEPS, _TIME) else [*dict.fromkeys([name, view.x])]
        may_have_lost = run.overview.attempts > 1 or run.overview.state == "rewound"
        for group in groups:
            # A machine's load is not undone by a resume, and goes on while the step stays the same.
            rows: _Rows = "all" if view.is_system else "current"
            x, y = _axes(run, self._columns(run, group, names, rows), names, view)
            lost = []
            if view.rolled_back and may_have_lost and not view.is_system:
                columns = self._columns(run, group, names, "rolled back")
                for attempt in numpy.unique(columns["attempt"]):
                    own = {key: column[columns["attempt"] == attempt] for key, column in columns.items()}
                    lost.append(downsample(*_axes(run, own, names, view), view))
            if len(x) or lost:
                last = float(y[-1]) if len(y) else None
                yield Curve(run.log.name, group, downsample(x, y, view), len(x), last, lost)

    def _columns(self, run: Watched, group: str, names: list[str], rows: _Rows) -> Columns:
        key = (run.log.name, run.overview.started, group, *names, rows)
        with self._lock:
            kept = self._kept.pop(key, None)
        source = kept.source if kept else None
        if kept and isinstance(source, dict) and kept.revision == run.revision:
            columns = source
        else:
            reader = source if isinstance(source, ColumnReader) else ColumnReader(run.log, group, names)
            with collected_warnings() as warnings:
                columns = reader.read(self._history(run, all_attempts=rows != "current"))
            reader_size = sum(column.nbytes for column in columns.values())
            if rows == "rolled back":
                columns = {name: column[columns["abandoned"]] for name, column in columns.items()}
            if run.overview.state == "running":
                kept = _Kept(reader, run.revision, {id(reader): reader_size}, warnings)
            else:
                self._share_axes(run, columns)
                kept = _Kept(columns, run.revision, {id(it): it.nbytes for it in columns.values()}, warnings)
        repeat_warnings(kept.warnings)
        with self._lock:
            self._kept[key] = kept
            has_grown = kept.source is not source or run.overview.state == "running"
            while has_grown and len(self._kept) > 1 and self._bytes_kept() > _MOST_BYTES_KEPT:
                self._kept.popitem(last=False)
        return columns

    def _share_axes(self, run: Watched, columns: Columns) -> None:
        """Most metrics of a run have the same steps and times, which are then kept once."""
        with self._lock:
            others = [it.source for it in self._kept.values() if it.revision == run.revision]
        for name in (_STEPS, _TIME):
            candidates = (other[name] for other in others if isinstance(other, dict))
            columns[name] = next(
                (it for it in candidates if numpy.array_equal(it, columns[name])), columns[name]
            )

    def _bytes_kept(self) -> int:
        sizes = {key: size for kept in self._kept.values() for key, size in kept.sizes.items()}
        return sum(sizes.values()) + _LEAST_BYTES_PER_CURVE * len(self._kept)

    def _history(self, run: Watched, *, all_attempts: bool) -> History:
        key, now = (run.log.name, run.revision, all_attempts), time.monotonic()
        listed, history = self._histories.get(key, (now, None))
        if history is None or now - listed > _SHARED_SECONDS:
            history = History(run.log, all_attempts=all_attempts)
            with self._lock:
                self._histories[key] = now, history
                if len(self._histories) > _MOST_HISTORIES:
                    del self._histories[next(iter(self._histories))]
        return history


def _axes(run: Watched, columns: Columns, names: Sequence[str], view: View) -> tuple[Array, Array]:
    values = [*columns.values()][-len(names) :]  # A metric that is called like a fixed column is renamed.
    if view.x == _TIME:
        return columns[_TIME] - run.overview.started, values[0]
    # Like a search, this takes the steps if the script does not report the metric that counts its time.
    if view.x == _STEPS or not (has_x := numpy.isfinite(values[-1])).any():
        return columns[_STEPS], values[0]
    has_both = has_x & ~numpy.isnan(values[0])
    return values[-1][has_both], values[0][has_both]
