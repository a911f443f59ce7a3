"""`det-lite metrics`."""

import gc
import itertools
import logging
import operator
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import typer

from determined_lite import errors
from determined_lite._internal.record import evaluations
from determined_lite._internal.record.history import MEDIA, read_history
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.util.spelling import did_you_mean
from determined_lite._internal.util.values import is_number
from determined_lite.cli import _naming, _options, _text
from determined_lite.cli._query.plot import chart
from determined_lite.constants import TRAINING, VALIDATION

logger = logging.getLogger(__name__)

_PLOT_ROWS = 15
_NAMES_LISTED = 30


class Report(NamedTuple):
    run: str
    group: str
    steps_completed: int
    attempt: int
    abandoned: bool
    time: float
    metrics: dict[str, Any]


def metrics(
    runs: _naming.Runs = None,
    storage: _options.Storage = None,
    experiment: _naming.Experiment = None,
    group: Annotated[
        list[str] | None,
        typer.Option("--group", "-g", metavar="GROUP", help="Default: training and validation. Repeatable."),
    ] = None,
    metric: Annotated[
        list[str] | None,
        typer.Option("--metric", "-m", metavar="NAME", help="Only this metric. Repeatable."),
    ] = None,
    last: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Only the last N rows of each run and group.")
    ] = None,
    all_attempts: Annotated[
        bool, typer.Option("--all-attempts", help="Every report, with those that a resume rolled back.")
    ] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: _options.Json = False,
    plot: Annotated[bool, typer.Option("--plot", help="Draw a chart of each metric.")] = False,
) -> None:
    """Show runs' metrics, each step once: as a table, CSV, JSON or charts."""
    if as_csv + as_json + plot > 1:
        raise ValueError("Give only one of --csv, --json and --plot.")
    # Rows form no cycles, and collecting among a million of them takes longer than reading them.
    gc.disable()
    logs = _naming.find_runs(open_store(storage), runs, experiment)
    selection = _Selection(group or [TRAINING, VALIDATION], metric, all_attempts, last)
    reports = [*itertools.chain.from_iterable(selection.read(name, log) for name, log in logs.items())]
    selection.check(named_groups=group or ())
    if as_json:
        _text.write(_json_lines(reports))
    elif as_csv:
        headings, rows = _grid(reports, all_attempts, with_run=True)
        _text.write_csv(headings, rows)
    elif not reports:
        logger.info("No metrics have been stored.")
    elif plot:
        _text.write(_charts(reports, all_attempts))
    else:
        headings, rows = _grid(reports, all_attempts, with_run=len(logs) > 1)
        _text.write(_text.table(headings, rows, right=range(headings.index("group") + 1, len(headings))))


class _Selection:
    def __init__(
        self, groups: Sequence[str], names: Sequence[str] | None, all_attempts: bool, last: int | None
    ) -> None:
        self._groups = groups
        self._names = names
        self._all_attempts = all_attempts
        self._last = last
        self._groups_seen: set[str] = set()
        self._names_seen: set[str] = set()

    def read(self, run: str, log: RunLog) -> Iterator[Report]:
        # Reports are keyed by step, or by order of arrival when all attempts are shown.
        found: dict[str, dict[int, Report]] = {group: {} for group in self._groups}
        history = read_history(log.store, log.name, log.state.attempts, abandoned=self._all_attempts)
        rows = itertools.chain(history, evaluations.reports(log.state, abandoned=self._all_attempts))
        for number, (attempt, abandoned, (group, step, time, values, _)) in enumerate(rows):
            if group == MEDIA:
                continue
            self._groups_seen.add(group)
            if (reports := found.get(group)) is None:
                continue
            if self._names:
                self._names_seen.update(values)
                if not (values := {name: values[name] for name in self._names if name in values}):
                    continue
            key = number if self._all_attempts else step
            if key in reports:
                values = {**reports[key].metrics, **values}
            reports[key] = Report(run, sys.intern(group), step, attempt, abandoned, time, values)
        for reports in found.values():
            yield from map(reports.__getitem__, sorted(reports)[-(self._last or 0) :])

    def check(self, named_groups: Sequence[str]) -> None:
        """Raise for an unknown name, so that a typo does not look like an empty history."""
        for what, wanted, seen in (
            ("group", named_groups, self._groups_seen),
            ("metric", self._names or (), self._names_seen),
        ):
            if missing := [name for name in wanted if name not in seen]:
                found = f"Found: {_listed(seen)}. {did_you_mean(missing[0], seen)}".rstrip()
                raise errors.Error(f"No {what} {missing[0]!r} has been reported. {found}")
        if not named_groups and (others := self._groups_seen - set(self._groups)):
            logger.info("--group shows these as well: %s.", _listed(others))


def _listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return (", ".join(map(repr, ordered[:_NAMES_LISTED])) or "none") + ", ..." * (
        len(ordered) > _NAMES_LISTED
    )


def _grid(
    reports: Sequence[Report], all_attempts: bool, *, with_run: bool
) -> tuple[list[str], Iterator[Sequence[object]]]:
    fixed = ["run"] * with_run + ["group", "steps_completed"] + ["attempt", "abandoned"] * all_attempts
    values = [report.metrics for report in reports]
    names = list(dict.fromkeys(itertools.chain.from_iterable(values)))
    headings = [*fixed, *(f"metrics.{name}" if name in fixed else name for name in names)]
    columns = [map(operator.attrgetter(field), reports) for field in fixed]
    columns += (map(operator.methodcaller("get", name), values) for name in names)
    return headings, zip(*columns, strict=True)


def _json_lines(reports: Sequence[Report]) -> Iterator[str]:
    """Yield a JSON array one row at a time."""
    yield "["
    for number, report in enumerate(reports, 1):
        row = {**report._asdict(), "time": _text.iso_time(report.time)}
        yield _text.to_json(row) + "," * (number < len(reports))
    yield "]"


def _charts(reports: Sequence[Report], all_attempts: bool) -> Iterator[str]:
    charts: dict[str, dict[str, list[tuple[int, float]]]] = {}
    for report in reports:
        label = f"{report.run}, attempt {report.attempt}" if all_attempts else report.run
        for name, value in report.metrics.items():
            if is_number(value) and not (isinstance(value, int) and abs(value) > sys.float_info.max):
                series = charts.setdefault(f"{name} ({report.group})", {})
                series.setdefault(label, []).append((report.steps_completed, value))
    if not charts:
        logger.info("None of the metrics is a number.")
    for title, series in charts.items():
        yield from chart(
            title,
            series,
            columns=shutil.get_terminal_size().columns,
            rows=_PLOT_ROWS,
            unicode=sys.stdout.encoding.lower().startswith("utf"),
            colour=sys.stdout.isatty()
            and not os.environ.get("NO_COLOR")
            and os.environ.get("TERM") != "dumb",
        )
        yield ""
