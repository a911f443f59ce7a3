"""`det-lite stop`."""

import logging
import time
from typing import Annotated

import typer

from determined_lite.cli import _naming, _options, _text
from determined_lite.record import _lookup, _stops
from determined_lite.record._runs import Run
from determined_lite.storage._locate import open_store

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25


def stop(
    run: _naming.Run,
    storage: _options.Storage = None,
    wait: Annotated[bool, typer.Option("--wait", help="Return only when it has ended.")] = False,
) -> None:
    """Ask a run to save and end as cancelled. Any machine that can write to its storage can do this.

    Its supervisor neither restarts nor requeues it. Starting it again by hand continues it.
    """
    store = open_store(storage)
    name, _ = _lookup.find_run(store, run)
    log = _lookup.open_for_writing(store, name)
    _stops.request_stop(log)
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
        logger.info("This ends one trial. To stop a search, interrupt its workers.")
    if wait:
        while (state := view.state) == "running":
            time.sleep(_POLL_SECONDS)
        saved = next((commit.step for commit in log.state.resume_candidates()), None)
        where = "" if saved is None else f" Its last checkpoint is at step {saved}."
        _text.write([f"Run {name} has ended: {state}.{where}"])
