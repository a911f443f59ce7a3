"""`det-lite runs`."""

import enum
import logging
import time
from typing import Annotated, Any

import typer

from determined_lite._internal.query.overview import Overview, overviews
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.util import values
from determined_lite.cli import _naming, _options, _text
from determined_lite.constants import VALIDATION

logger = logging.getLogger(__name__)

_METRICS_OF_A_GROUP = 3


class State(str, enum.Enum):
    running = "running"
    completed = "completed"
    preempted = "preempted"
    cancelled = "cancelled"
    failed = "failed"
    lost = "lost"


def runs(
    storage: _options.Storage = None,
    experiment: _naming.Experiment = None,
    state: Annotated[
        list[State] | None, typer.Option("--state", help="Only runs in this state. Repeatable.")
    ] = None,
    as_json: _options.Json = False,
) -> None:
    """List runs, oldest first: state, step, progress, age and latest metrics."""
    store = open_store(storage)
    found = [run for run in overviews(store, experiment) if not state or run.state in state]
    if as_json:
        _text.write_json([described(run) for run in found])
    elif not found:
        logger.info("There are no %sruns in %s.", "such " * bool(state or experiment), store.url)
    else:
        now = time.time()
        headings = ("RUN", "STATE", "STEP", "PROGRESS", "AGE", "UPDATED", "METRICS")
        rows = (
            (
                *(run.name, run.state, run.steps_completed, percent(run.progress)),
                *(_text.duration(now - run.started), f"{_text.duration(now - run.updated)} ago"),
                latest_metrics(run, _METRICS_OF_A_GROUP),
            )
            for run in found
        )
        _text.write(_text.table(headings, rows, right=(2, 3, 4, 5), fit=True))


def described(run: Overview) -> dict[str, Any]:
    return {**run._asdict(), "started": _text.iso_time(run.started), "updated": _text.iso_time(run.updated)}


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
