"""`det-lite sync`."""

import json
import logging
import time
from collections.abc import Iterator
from typing import Annotated

import typer

from determined_lite import errors
from determined_lite._internal.hooks.trackers.sync import Result, Upload, upload_pending
from determined_lite._internal.record import trackers
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.storage.store import ObjectStore
from determined_lite.cli import _options

logger = logging.getLogger(__name__)


def sync(
    storage: _options.Storage = None,
    run: Annotated[
        str | None, typer.Option("--run", metavar="NAME", help="Only this run, by name or W&B id.")
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep going until Ctrl-C.")] = False,
    interval: Annotated[
        float,
        typer.Option(min=0.1, max=86400, metavar="SECONDS", help="The pause between looks with --watch."),
    ] = 30,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each attempt.")] = False,
) -> None:
    """Upload ended attempts that W&B and Comet hooks wrote offline: oldest first, each once."""
    store = open_store(storage)
    if watch:
        logger.info("Watching %s for ended attempts. Ctrl-C stops this.", store.url)
        for result in _changes(store, run, interval):
            _show(result, as_json)
        return
    states = []
    for result in _one_pass(store, run):
        _show(result, as_json)
        states.append(result.state)
    if not states:
        logger.info("Nothing in %s awaits an upload%s.", store.url, f" for run {run!r}" if run else "")
    if "failed" in states:
        raise typer.Exit(1)


def _one_pass(store: ObjectStore, run: str | None) -> Iterator[Result]:
    return upload_pending(store, run and trackers.resolve_run(store, run))


def _changes(store: ObjectStore, run: str | None, interval: float) -> Iterator[Result]:
    states: dict[Upload, str] = {}
    while True:
        try:
            for result in _one_pass(store, run):
                if states.get(result.upload) != result.state:
                    states[result.upload] = result.state
                    yield result
        except errors.StorageError as error:
            logger.warning("The storage cannot be read, and will be tried again: %s", error)
        time.sleep(interval)


def _show(result: Result, as_json: bool) -> None:
    upload = result.upload
    if as_json:
        line = json.dumps({**upload._asdict(), "state": result.state, "detail": result.detail})
    else:
        line = f"{upload.run}, attempt {upload.attempt}, to {trackers.TITLES[upload.tracker]}: {result.state}"
        line += f" ({result.detail})" if result.detail else ""
    print(line, flush=True)
