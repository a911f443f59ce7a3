"""`det-lite stop`."""

import logging
import time
from typing import Annotated

import typer

from determined_lite._internal.checkpoint import resume_point
from determined_lite._internal.checkpoint.names import find_run, split_url
from determined_lite._internal.query.runs import Run
from determined_lite._internal.record.runs import lookup
from determined_lite._internal.search import management
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.storage.store import ObjectStore
from determined_lite.cli import _naming, _options, _text

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25


def stop(
    run: Annotated[
        str | None,
        typer.Argument(
            metavar="RUN", help="A run's name, or its unique start.", autocompletion=_naming.complete_run
        ),
    ] = None,
    storage: _options.Storage = None,
    experiment: Annotated[
        str | None, typer.Option("--experiment", metavar="NAME", help="Stop this experiment's workers.")
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Return only when it has ended.")] = False,
) -> None:
    """Ask a run to save and end as cancelled.

    Any machine that can write to its storage can do this. Its supervisor neither restarts nor requeues it.
    Starting it again by hand continues it.
    """
    if run is not None and experiment is None:
        _stop_run(open_store(storage), run, wait)
    elif experiment is not None and run is None:
        _stop_experiment(*split_url(open_store(storage), experiment), wait)
    else:
        raise ValueError("Name one run, or give --experiment. `det-lite runs` lists the runs.")


def _stop_experiment(store: ObjectStore, name: str, wait: bool) -> None:
    experiment, title = management.StoredExperiment(store, name), f"experiment {_text.plain(name)}"
    if not experiment.exists:
        raise management.unknown(store, name)
    if not experiment.request_stop():
        _text.write([f"The {title} has already ended."])
        return
    asked = set(experiment.live_workers())
    _text.write([f"Asked the workers of {title} to stop. If jobs of it are still queued, cancel them."])
    if wait:
        while asked.intersection(experiment.live_workers()):
            time.sleep(_POLL_SECONDS)
        _text.write(["They have left their trials. Running its file again continues it."])


def _stop_run(store: ObjectStore, run: str, wait: bool) -> None:
    name, found = find_run(store, run)
    log = lookup.open_for_writing(found.store, name)
    log.request_stop()
    view = Run(name, log)
    state, last = view.state, log.state.attempts[-1]
    if not last.stop_requested or state in ("completed", "cancelled"):
        _text.write([f"Run {name} has already ended: {state}."])
        return
    if state != "running":
        lines = [
            f"Run {name} is not running: {state}. If it wakes or is restarted automatically, it will stop."
        ]
        if job := last.holder["job"]:
            lines.append(f"If {_text.plain(job)} is still queued, cancel it to free its place.")
        _text.write(lines)
        return
    _text.write([f"Asked attempt {last.number} of run {name} to stop."])
    if log.state.about.get("experiment"):
        logger.info("This ends one trial. To stop the whole search, give --experiment.")
    if wait:
        while (state := view.state) == "running":
            time.sleep(_POLL_SECONDS)
        saved = (commit := resume_point.expected(log.state)) and commit.step
        where = "" if saved is None else f" Its last checkpoint is at step {saved}."
        _text.write([f"Run {name} has ended: {state}.{where}"])
