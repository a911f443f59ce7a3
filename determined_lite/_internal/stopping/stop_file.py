"""A file whose appearance asks a process to stop. Supervisors write one, and so may users."""

import os
import pathlib
from collections.abc import Callable

from determined_lite._internal.stopping.interruptions import StopReason
from determined_lite._internal.util.background import Periodic

STOP_FILE_VARIABLE = "DET_LITE_STOP_FILE"
_STOP_FILE_INTERVAL = 0.1


def write_stop_file(path: pathlib.Path, reason: StopReason) -> None:
    temporary = path.with_suffix(".new")
    temporary.write_text(reason.name)
    temporary.replace(path)


def watch_stop_file(request_stop: Callable[[StopReason], object]) -> Periodic | None:
    """A started thread that turns the appearance of `DET_LITE_STOP_FILE` into a stop request."""
    if not (name := os.environ.get(STOP_FILE_VARIABLE)):
        return None
    path = pathlib.Path(name).absolute()

    def poll() -> None:
        try:
            text = path.read_text(errors="replace")
        except FileNotFoundError:
            return
        except OSError:
            if not os.path.exists(path):
                raise
            text = ""  # The file exists but cannot be read, which still means stop.
        request_stop(StopReason.__members__.get(text.strip()) or StopReason.SUPERVISOR)

    watch = Periodic("Reading the stop file", poll, _STOP_FILE_INTERVAL)
    watch.wake()
    watch.start()
    return watch
