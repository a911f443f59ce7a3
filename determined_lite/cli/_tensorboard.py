"""`det-lite tensorboard`."""

import logging
import pathlib
import signal
import sys
import time
from collections.abc import Sequence
from typing import Annotated

import typer

from determined_lite import errors
from determined_lite._internal.record.runs import lookup
from determined_lite._internal.storage import staging
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.tensorboard.event_copy import EventCopy
from determined_lite.cli import _naming, _options, _text

logger = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"


def tensorboard(
    runs: _naming.Runs = None,
    storage: _options.Storage = None,
    experiment: _naming.Experiment = None,
    port: Annotated[
        int | None,
        typer.Option(
            "--port", min=0, max=65535, metavar="PORT", help="Default: the first free one from 6006. 0: any."
        ),
    ] = None,
    interval: Annotated[
        float, typer.Option(min=0.1, max=86400, metavar="SECONDS", help="The pause between checks for data.")
    ] = 5,
) -> None:
    """Serve TensorBoard for runs on this machine's loopback address, with new points as they are stored."""
    store = open_store(storage)
    logs = _naming.find_runs(store, runs, experiment)
    for signum in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signum) != signal.SIG_IGN:
            signal.signal(signum, lambda number, _frame: sys.exit(128 + number))
    folder = staging.make_folder(store.temp_dir)
    try:
        copies = [
            EventCopy(
                log.store,
                lookup.tensorboard_folder(log.name, log.state.about),
                folder / label.replace("/", "_"),
            )
            for label, log in logs.items()
        ]
        lookup.for_each(store, EventCopy.update, copies)
        url = _serve(folder, port, interval)
        _text.write([f"TensorBoard is at {url} with {_text.counted(len(logs), 'run')}. Ctrl-C stops it."])
        _keep_current(store, copies, interval)
    except KeyboardInterrupt:
        pass
    finally:
        staging.discard(folder)


def _serve(folder: pathlib.Path, port: int | None, interval: float) -> str:
    """Serve on a thread, so that no server outlives this process.

    TensorBoard's data server exits when our pipe closes.
    """
    from tensorboard import program

    for noisy in ("werkzeug", "tensorboard"):
        logging.getLogger(noisy).setLevel(logging.ERROR)
    arguments = [f"--logdir={folder}", f"--host={_LOOPBACK}", f"--reload_interval={max(round(interval), 1)}"]
    board = program.TensorBoard()
    board.configure(["tensorboard", *arguments, *([] if port is None else [f"--port={port}"])])
    try:
        return str(board.launch())
    except program.TensorBoardServerException as error:
        raise errors.Error(f"{error.msg}. Choose another --port.") from None


def _keep_current(store: ObjectStore, copies: Sequence[EventCopy], interval: float) -> None:
    failing = False
    while True:
        time.sleep(interval)
        try:
            lookup.for_each(store, EventCopy.update, copies)
            failing = False
        except errors.StorageError as error:
            if not failing:
                logger.warning("New points cannot be fetched, and will be tried again: %s", error)
            failing = True
