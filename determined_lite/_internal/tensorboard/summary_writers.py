"""Waiting for the user's `SummaryWriter`s, which write from threads of their own."""

import os
import pathlib
import threading
import time

_TIMEOUT = 2.0


def wait_for_queued_events(folder: pathlib.Path) -> None:
    """Wait briefly for the writers under `folder` to write their queued events.

    Few scripts flush before a checkpoint, or close their writer inside the `with` block. There is
    no public list of writers, so one that we do not recognise is simply not waited for.
    """
    deadline = time.monotonic() + _TIMEOUT
    for thread in threading.enumerate():
        file = getattr(getattr(thread, "_record_writer", None), "_writer", None)
        name = getattr(file, "filename", None)
        if (
            isinstance(name, (str, bytes))
            and folder.resolve() in pathlib.Path(os.fsdecode(name)).resolve().parents
        ):
            queue = getattr(thread, "_queue", None)
            while getattr(queue, "unfinished_tasks", 0) and thread.is_alive() and time.monotonic() < deadline:
                time.sleep(0.001)
