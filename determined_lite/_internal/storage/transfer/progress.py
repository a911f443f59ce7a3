"""A progress bar for transfers that someone at a terminal is waiting for."""

import sys
import threading
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from determined_lite._internal.storage import parallel

if TYPE_CHECKING:
    import rich.progress

_QUIET_SECONDS = 0.5


def _someone_is_watching() -> bool:
    # A bar from a background save would mix with the training loop's output.
    if threading.current_thread() is not threading.main_thread():
        return False
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):
        return False


class Progress:
    """Runs a transfer's tasks, which report their bytes to `advance`."""

    def __init__(self, description: str, total: int) -> None:
        self._description = description
        self._total = total
        self._done = 0
        self._lock = threading.Lock()
        self._started = time.monotonic()
        self._bar: rich.progress.Progress | None = None

    def advance(self, size: int) -> None:
        with self._lock:
            self._done += size

    def run(self, tasks: Iterable[parallel.Task], workers: int) -> None:
        try:
            parallel.run_all(tasks, workers, self._draw if _someone_is_watching() else None)
        finally:
            if self._bar is not None:
                self._bar.stop()

    def _draw(self) -> None:
        if time.monotonic() - self._started < _QUIET_SECONDS:
            return
        if self._bar is None:
            self._bar = _make_bar()
            self._bar.add_task(self._description, total=self._total, completed=self._done)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=self._done, refresh=True)


def _make_bar() -> "rich.progress.Progress":
    from rich import console, progress

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
