"""The threads that store a `save()`, and the script's handle on it."""

import threading
import time
import traceback
from collections.abc import Callable


class SaveHandle:
    """A checkpoint that is being written behind the training loop."""

    def __init__(self, uuid: str, wait: Callable[[], None]) -> None:
        self._uuid = uuid
        self._wait = wait

    @property
    def uuid(self) -> str:
        """The checkpoint's id, the same on every rank. It can be restored once it is committed."""
        return self._uuid

    def wait(self) -> None:
        """Block until the checkpoint is committed. Raises if it could not be.

        If a newer save has replaced it during an outage, this waits for that one.
        """
        self._wait()

    def __repr__(self) -> str:
        return f"SaveHandle(uuid={self._uuid!r})"


class Outcome:
    """How one save ends."""

    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self.began = time.monotonic()
        self.error: BaseException | None = None
        self.ended = threading.Event()
        self._on_error = on_error

    def end(self, error: BaseException | None = None) -> None:
        if error is not None:
            self.error = error
            self._on_error(error)
        self.ended.set()


class AsyncSave:
    """Work on saves, on a thread of its own."""

    def __init__(
        self, work: Callable[[], None], name: str, on_error: Callable[[BaseException], None] = lambda _: None
    ) -> None:
        self._on_error = on_error
        # _run() pops the work, so it runs once and a handle does not keep the snapshot in memory.
        self._work = [work]
        self._started = False
        self._ended = threading.Event()
        # The thread is a daemon, so that the process can exit if a wait is interrupted.
        self._thread = threading.Thread(target=self._run, name=f"det-lite: {name}", daemon=True)

    def start(self) -> None:
        try:
            self._thread.start()
        except RuntimeError:  # The thread limit is reached, or Python 3.12 and later is exiting.
            self._run()
        self._started = True

    def finish(self) -> None:
        if not self._started:  # A signal handler raised inside start(), so the thread may never have begun.
            self._run()
        # Wait on the event, because an interrupted Thread.join() wrongly marks the thread as ended.
        self._ended.wait()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        try:
            work = self._work.pop()
        except IndexError:
            return
        try:
            time.sleep(0)  # Hand the GIL back, or start() would wait for Python's switch interval.
            work()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            self._on_error(error)
        finally:
            del work  # Free the snapshot, which an error's traceback would keep alive through this frame.
            self._ended.set()
