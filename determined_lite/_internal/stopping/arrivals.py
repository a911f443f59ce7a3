"""Which signals have reached Python handlers, whoever set those handlers."""

import contextlib
import os
import signal

_PIPE_BYTES = 65536


class Arrivals:
    """Uses Python's wakeup descriptor, unless an event loop has it. Make and close it on the main thread."""

    def __init__(self) -> None:
        self._reading, self._writing = os.pipe()
        for descriptor in (self._reading, self._writing):
            os.set_blocking(descriptor, False)
        if (other := signal.set_wakeup_fd(self._writing, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(other)

    def take(self) -> set[int]:
        """Return the signals since the last call."""
        with contextlib.suppress(BlockingIOError):
            return set(os.read(self._reading, _PIPE_BYTES))
        return set()

    def close(self) -> None:
        if (other := signal.set_wakeup_fd(-1)) != self._writing:
            signal.set_wakeup_fd(other)
        os.close(self._reading)
        os.close(self._writing)
