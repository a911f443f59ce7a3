"""Keeps `print()` from failing before the last save, once nothing reads the output."""

import contextlib
import os
import select
import stat

_STREAMS = (1, 2)


def discard_unread_output(patience: float = 0) -> None:
    """Send to /dev/null each stream whose terminal has closed, or whose pipe has lost its reader.

    A signal that stops the script also ends a `| tee`, which gets `patience` seconds to go.
    """
    streams, has_pipe = select.poll(), False
    with contextlib.suppress(OSError):
        for descriptor in _STREAMS:
            streams.register(descriptor, 0)
            has_pipe |= stat.S_ISFIFO(os.fstat(descriptor).st_mode)
    for descriptor, events in streams.poll(patience * 1000 if has_pipe else 0):
        if events & (select.POLLERR | select.POLLHUP):
            with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), descriptor)
