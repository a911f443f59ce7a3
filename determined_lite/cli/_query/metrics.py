"""`det-lite metrics`."""

import collections
import itertools
import logging
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from determined_lite import errors
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.util.collector import collector_paused
from determined_lite._internal.util.spelling import did_you_mean
from determined_lite._internal.util.values import is_number
from determined_lite.cli import _naming, _options, _text
from determined_lite.cli._query.plot import Series, chart
from determined_lite.constants import TRAINING, VALIDATION

if TYPE_CHECKING:
    from determined_lite._internal.query.metrics.rows import Entry, History, Plan

logger = logging.getLogger(__name__)

_PLOT_ROWS = 15
_NAMES_LISTED = 30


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
    logs = _naming.find_runs(open_store(storage), runs, experiment)
    with collector_paused():  # Rows form no cycles, and looking for some takes longer than reading them.
        selection = _Selection(logs, group or (), metric, all_attempts, last)
        if as_json:
            _text.write(_json_lines(selection))
        elif as_csv:
            _text.write_csv(selection.headings(with_run=True), selection.cells(with_run=True))
        elif next(iter(selection), None) is None:
            logger.info("No metrics have been stored.")
        elif plot:
            _text.write(_charts(selection, all_attempts))
        else:
            headings = selection.headings(with_run=len(logs) > 1)
            right = range(headings.index("group") + 1, len(headings))
            _text.write(_text.long_table(headings, lambda: selection.cells(with_run=len(logs) > 1), right))


class _Selection:
    """The wanted rows, each with its run. They are read again for each loop, since there may be millions."""

    def __init__(
        self,
        logs: Mapping[str, RunLog],
        groups: Sequence[str],
        names: Sequence[str] | None,
        all_attempts: bool,
        last: int | None,
    ) -> None:
        from determined_lite._internal.query.metrics.rows import History

        self._wanted = names
        self._all_attempts = all_attempts
        histories = {run: History(log, all_attempts=all_attempts) for run, log in logs.items()}
        shown = [*dict.fromkeys(groups or [TRAINING, VALIDATION])]
        _check_groups(histories.values(), groups)
        self._plans: list[tuple[str, History, Plan]] = []
        self._lasts: list[tuple[str, Entry]] = []
        for (run, history), group in itertools.product(histories.items(), shown):
            if last:
                self._lasts += [(run, entry) for entry in history.last(group, last, names)]
            else:
                self._plans.append((run, history, history.plan(group)))
            history.release()
        found = [*(it[2].metrics for _, it in self._lasts), *(plan.names for _, _, plan in self._plans)]
        seen = dict.fromkeys(itertools.chain.from_iterable(found))
        if unseen := [name for name in names or () if name not in seen]:
            known = {name for it in histories.values() for group in shown for name in it.names(group)}
            _check("metric", unseen, known)
        self._names = [name for name in dict.fromkeys(names or seen) if name in seen]

    def __iter__(self) -> Iterator[tuple[str, "Entry"]]:
        yield from self._lasts
        for run, history, plan in self._plans:
            for entry in history.stream(plan):
                if not (self._wanted and entry[2].metrics.keys().isdisjoint(self._wanted)):
                    yield run, entry
            history.release()

    def values(self, metrics: dict[str, Any]) -> dict[str, Any]:
        return {name: metrics[name] for name in self._wanted if name in metrics} if self._wanted else metrics

    def headings(self, *, with_run: bool) -> list[str]:
        fixed = (
            ["run"] * with_run + ["group", "steps_completed"] + ["attempt", "abandoned"] * self._all_attempts
        )
        return [*fixed, *(f"metrics.{name}" if name in fixed else name for name in self._names)]

    def cells(self, *, with_run: bool) -> Iterator[Sequence[object]]:
        fixed = slice(0 if with_run else 1, 5 if self._all_attempts else 3)
        for run, (attempt, abandoned, row) in self:
            known = (run, row.group, row.steps_completed, attempt, abandoned)
            yield (*known[fixed], *map(row.metrics.get, self._names))


def _check_groups(histories: Iterable["History"], named: Sequence[str]) -> None:
    known = {group for history in histories for group in history.groups}
    _check("group", named, known)
    if not named and (others := known - {TRAINING, VALIDATION}):
        logger.info("--group shows these as well: %s.", _listed(others))


def _check(what: str, wanted: Sequence[str], known: set[str]) -> None:
    """Raise for an unknown name, so that a typo does not look like an empty history."""
    if missing := [name for name in wanted if name not in known]:
        found = f"Found: {_listed(known)}. {did_you_mean(missing[0], known)}".rstrip()
        raise errors.Error(f"No {what} {missing[0]!r} has been reported. {found}")


def _listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return (", ".join(map(repr, ordered[:_NAMES_LISTED])) or "none") + ", ..." * (
        len(ordered) > _NAMES_LISTED
    )


def _json_lines(selection: _Selection) -> Iterator[str]:
    """Yield a JSON array one row at a time."""
    line, comma = "[", ""
    for run, (attempt, abandoned, row) in selection:
        yield line + comma
        fields = {"run": run, "group": row.group, "steps_completed": row.steps_completed, "attempt": attempt}
        fields |= {"abandoned": abandoned, "time": _text.iso_time(row.time)}
        line, comma = _text.to_json({**fields, "metrics": selection.values(row.metrics)}), ","
    yield from (line, "]")


def _charts(selection: _Selection, all_attempts: bool) -> Iterator[str]:
    charts: dict[tuple[str, str], dict[str, Series]] = collections.defaultdict(
        lambda: collections.defaultdict(Series)
    )
    for run, (attempt, _, row) in selection:
        label = f"{run}, attempt {attempt}" if all_attempts else run
        for name, value in selection.values(row.metrics).items():
            if is_number(value) and not (isinstance(value, int) and abs(value) > sys.float_info.max):
                charts[name, row.group][label].add(row.steps_completed, value)
    if not charts:
        logger.info("None of the metrics is a number.")
    for (name, group), series in charts.items():
        yield from chart(
            f"{name} ({group})",
            series,
            columns=shutil.get_terminal_size().columns,
            rows=_PLOT_ROWS,
            unicode=sys.stdout.encoding.lower().startswith("utf"),
            colour=sys.stdout.isatty()
            and not os.environ.get("NO_COLOR")
            and os.environ.get("TERM") != "dumb",
        )
        yield ""
