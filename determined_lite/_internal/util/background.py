"""A background thread that repeats a task."""

import logging
import threading
from collections.abc import Callable

logger = logging.getLogger(__name__)


class Periodic:
    """Calls `task` every `interval` seconds, and sooner after `wake()`.

    The first of several failures in a row is logged, and the task runs again at the next interval.
    Errors are never raised, so code that needs the task to succeed must also call it directly.
    """

    def __init__(
        self, description: str, task: Callable[[], object], interval: float, *, rest: float = 0.0
    ) -> None:
        """`rest` is the least pause between two calls, however often the thread is woken."""
        self._description = description
        self._task = task
        self._interval = interval
        self._rest = rest
        self._woken = threading.Event()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._loop, name=f"det-lite: {description}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        if not self._woken.is_set():
            self._woken.set()

    def stop(self) -> None:
        """Let a call in progress finish, and end the thread."""
        self._stopped.set()
        self._woken.set()
        if self._thread.is_alive():
            self._thread.join()

    def _loop(self) -> None:
        failing = False
        while not self._stopped.is_set():
            self._woken.wait(self._interval)
            self._woken.clear()
            if self._stopped.is_set():
                return
            try:
                self._task()
                failing = False
            except Exception as error:
                if not failing:
                    logger.warning("%s failed and will be tried again: %s", self._description, error)
                failing = True
            self._stopped.wait(self._rest)
