"""`det-lite ui`."""

import contextlib
import logging
import os
from typing import Annotated

import typer

from determined_lite._internal.query.watching.watcher import RunWatcher
from determined_lite._internal.util.extras import missing_extra
from determined_lite.cli import _options, _text


class _Once(logging.Filter):
    """An open page reads a damaged run again and again."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in self._seen
        self._seen.add(record.getMessage())
        return is_new


def ui(
    storage: _options.Storage = None,
    port: Annotated[
        int | None,
        typer.Option(
            "--port", min=0, max=65535, metavar="PORT", help="Default: the first free one from 8642. 0: any."
        ),
    ] = None,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="Offer no way to tag, rename, pin or stop a run.")
    ] = False,
) -> None:
    """Serve a web page with every run and search, on this machine's loopback address."""
    try:
        from determined_lite._internal.ui.server import serve
    except ModuleNotFoundError as error:
        raise missing_extra("det-lite ui", "ui") from error
    for handler in logging.getLogger("determined_lite").handlers:
        handler.addFilter(_Once())
    # The page names an outage and asks again by itself, so a request need not outlast one.
    os.environ.setdefault("DET_LITE_STORAGE_RETRY_SECONDS", "3")
    watcher = RunWatcher(storage)
    watcher.poll()

    def announce(link: str) -> None:
        _text.write(
            [f"The runs in {_text.plain(watcher.store.url)} are at", "", f"  {link}", "", "Ctrl-C stops it."]
        )

    with contextlib.suppress(KeyboardInterrupt):
        serve(watcher, port, read_only=read_only, announce=announce)
