"""Waiting for what another machine has written to a shared filesystem. NFS can show it a minute late."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.1


def wait_until_visible(read: Callable[[], T], seconds: float, *absent: type[Exception]) -> T:
    """Call `read` until it stops raising one of the `absent` errors. After `seconds`, the last is raised."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return read()
        except absent:
            if time.monotonic() >= deadline:
                raise
            time.sleep(_POLL_SECONDS)
