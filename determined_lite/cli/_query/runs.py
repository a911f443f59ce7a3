"""`det-lite runs`."""

import datetime
import enum
import logging
import time
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from determined_lite._internal.checkpoint.names import split_url
from determined_lite._internal.query import comparing
from determined_lite._internal.query.overview import Overview, overviews
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.util import values
from determined_lite.cli import _naming, _options, _text
from determined_lite.constants import VALIDATION

logger = logging.getLogger(__name__)

_METRICS_OF_A_GROUP = 3
_MOST_HPARAMS = 6
_MOST_BEST = 3
_WIDEST_CELL = 32


class State(str, enum.Enum):
    running = "running"
    completed = "completed"
    stopped_early = "stopped-early"
    preempted = "preempted"
    cancelled = "cancelled"
    failed = "failed"
    lost = "lost"
    rewound = "rewound"


def runs(
    storage: _options.Storage = None,
    experiment: _naming.Experiment = None,
    state: Annotated[
        list[State] | None, typer.Option("--state", help="Only runs in this state. Repeatable.")
    ] = None,
    tag: Annotated[
        list[str] | None, typer.Option("--tag", metavar="TAG", help="Only runs with this tag. Repeatable.")
    ] = None,
    hparam: Annotated[
        list[str] | None,
        typer.Option(
            "--hparam", metavar="CONDITION", help="Only runs with, say, lr=0.01 or 'lr<0.01'. Repeatable."
        ),
    ] = None,
    sort: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN", help="Sort by a metric, best first, or by an hparam or another column."
        ),
    ] = None,
    reverse: Annotated[bool, typer.Option("--reverse", help="Reverse the order.")] = False,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the first N runs.")] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(
            "--column", metavar="COLUMN", help="Show these hparams and metrics instead. Repeatable."
        ),
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, with every column.")] = False,
    as_json: _options.Json = False,
) -> None:
    """List and compare runs: state, step, tags, the hparams that differ, and best and latest metrics."""
    if as_csv and as_json:
        raise ValueError("Give only one of --csv and --json.")
    store = open_store(storage)
    if experiment is not None:
        store, experiment = split_url(store, experiment)
    everything = overviews(store, experiment)
    states = [it.value for it in state or ()]
    found = comparing.select(everything, states=states, tags=tag or (), hparams=hparam or ())
    key = comparing.column(everything, sort) if sort is not None and everything else "started"
    found = comparing.ranked(found, key, reverse=reverse)[:limit]
    chosen = [comparing.column(everything, name) for name in column or () if everything]
    if as_json:
        _text.write_json([described(run) for run in found])
    elif as_csv:
        _write_csv(found, chosen)
    elif not found:
        logger.info("There are no %sruns in %s.", "such " * bool(everything or experiment), store.url)
    else:
        _text.write(table(found, chosen or default_columns(found, key), with_latest=not chosen))


def default_columns(found: Sequence[Overview], sorted_by: str) -> list[str]:
    rows = [comparing.summary(run) for run in found]
    hparams = [f"hparams.{name}" for name in comparing.differing_hparams(found)]
    hparams.sort(key=lambda key: sum(key not in row for row in rows))
    hparams += [f"trainer.{name}" for name in comparing.differing_trainer_settings(found)]
    if (more := len(hparams) - _MOST_HPARAMS) > 0:
        logger.info("%d more hparams differ. --column chooses among them, and --csv has them all.", more)
    keys = dict.fromkeys(key for row in rows for key in row if key.startswith("best."))
    objectives = {f"best.{run.objective}" for run in found if run.objective}
    best = sorted(keys, key=lambda key: key not in objectives)
    columns = hparams[:_MOST_HPARAMS] + best[:_MOST_BEST]
    return columns + [sorted_by] * ("." in sorted_by and sorted_by not in columns)


def table(found: Sequence[Overview], columns: Sequence[str], *, with_latest: bool) -> list[str]:
    now = time.time()
    annotated = {"display_name": "NAME", "tags": "TAGS"}
    rows = [comparing.summary(run) for run in found]
    keys = [key for key in annotated if key not in columns and any(row[key] for row in rows)] + [*columns]
    headings = ["RUN", "STATE", "STEP", "PROGRESS", "AGE", "UPDATED"]
    headings += [annotated.get(key) or key.removeprefix("hparams.") for key in keys]
    cells = (
        (
            *(run.name, shown_state(run), run.steps_completed, percent(run.progress)),
            *(_text.duration(now - run.started), f"{_text.duration(now - run.updated)} ago"),
            *(_cell(row[key]) if key in row else "" for key in keys),
            *[latest_metrics(run, _METRICS_OF_A_GROUP)] * with_latest,
        )
        for run, row in zip(found, rows, strict=True)
    )
    return _text.table(headings + ["METRICS"] * with_latest, cells, right=(2, 3, 4, 5), fit=True)


def _cell(value: object) -> str:
    text = _text.local_time(value.timestamp()) if isinstance(value, datetime.datetime) else _text.shown(value)
    return (
        text
        if len(text) <= _WIDEST_CELL
        else f"{text[: _WIDEST_CELL // 2 - 2]}...{text[1 - _WIDEST_CELL // 2 :]}"
    )


def _write_csv(found: Sequence[Overview], columns: Sequence[str]) -> None:
    rows = [
        {
            **comparing.summary(run),
            "started": _text.iso_time(run.started),
            "updated": _text.iso_time(run.updated),
        }
        for run in found
    ]
    keys = list(dict.fromkeys(["name", *(columns or (key for row in rows for key in row))]))
    if not columns:
        keys.sort(key=lambda key: key.partition(".")[0] if "." in key else "")
    _text.write_csv(keys, ([row.get(key) for key in keys] for row in rows))


def described(run: Overview) -> dict[str, Any]:
    fields = {**run._asdict(), "best": run.best}
    del fields["extremes"]
    return {**fields, "started": _text.iso_time(run.started), "updated": _text.iso_time(run.updated)}


def shown_state(run: Overview) -> str:
    return State.stopped_early.value if run.stopped_early else run.state


def percent(progress: float | None) -> str:
    return "" if progress is None else f"{int(progress * 100 + 1e-9)}%"


def latest_metrics(run: Overview, most: int | None = None) -> str:
    """Format the numeric metrics. Validation metrics are named as in TensorBoard."""
    words = []
    for group, metrics in run.metrics.items():
        numbers = [(name, value) for name, value in metrics.items() if values.is_number(value)]
        for name, value in numbers[:most]:
            prefix = "val_" if group == VALIDATION and not name.startswith("val") else ""
            words.append(f"{prefix}{name}={_text.shown(value)}")
    return " ".join(words)
