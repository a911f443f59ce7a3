"""Running a transfer's tasks on short-lived threads.

`concurrent.futures` is not used, because it refuses work once the interpreter has begun to exit,
which is when a last background save may still be running.
"""

import collections
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

from determined_lite._internal.util import retry

MEMORY_BUDGET = 128 << 20
DISK_WORKERS = 16
NETWORK_WORKERS = 64

_worker = threading.local()


class Task(NamedTuple):
    run: Callable[[], object]
    memory: int = 0  # bytes held while it runs


def pause(seconds: float) -> bool:
    """Sleep before a retry. False if this thread's transfer has been cancelled."""
    given_up: threading.Event | None = getattr(_worker, "given_up", None)
    return retry.sleep(seconds) if given_up is None else not given_up.wait(seconds)


def run_all(tasks: Iterable[Task], workers: int, tick: Callable[[], None] | None = None) -> None:
    """Start the tasks in order, within the memory budget, and raise the first failure.

    A task may wait for an earlier one. `tick` is called now and then on the calling thread.
    """
    _Pool(tasks).run(workers, tick)


class _Pool:
    def __init__(self, tasks: Iterable[Task]) -> None:
        self._waiting = collections.deque(tasks)
        self._memory = 0
        self._changed = threading.Condition(threading.Lock())
        self._given_up = threading.Event()
        self._failures: list[BaseException] = []

    def run(self, workers: int, tick: Callable[[], None] | None) -> None:
        threads: list[threading.Thread] = []
        try:
            if len(self._waiting) > 1 or tick:
                self._start(threads, min(workers, len(self._waiting)))
            if not threads:
                while self._waiting:
                    self._waiting.popleft().run()
            for thread in threads:
                while thread.is_alive():
                    thread.join(0.1 if tick else None)
                    if tick:
                        tick()
        finally:
            self._give_up()
            for thread in threads:
                if thread.is_alive():
                    thread.join()
            with self._changed:
                # An interrupted join() can mark a running thread as ended.
                self._changed.wait_for(lambda: not self._memory)
        if self._failures:
            raise self._failures[0]

    def _start(self, threads: list[threading.Thread], count: int) -> None:
        while self._waiting and len(threads) < count:
            threads.append(threading.Thread(target=self._work, name="det-lite: transfer", daemon=True))
            try:
                threads[-1].start()
            except RuntimeError:
                # The thread limit is reached, or Python 3.12 and later is exiting. Fewer will do.
                threads.pop()
                return

    def _give_up(self) -> None:
        with self._changed:
            self._given_up.set()
            self._waiting.clear()
            self._changed.notify_all()

    def _may_go_on(self) -> bool:
        return not (self._waiting and self._memory and self._memory + self._waiting[0].memory > MEMORY_BUDGET)

    def _work(self) -> None:
        _worker.given_up = self._given_up
        while True:
            with self._changed:
                self._changed.wait_for(self._may_go_on)
                if not self._waiting:
                    self._changed.notify_all()
                    return
                task = self._waiting.popleft()
                held = max(task.memory, 1)
                self._memory += held
                self._changed.notify()
            try:
                task.run()
            except BaseException as error:
                self._failures.append(error)
                self._give_up()
            finally:
                with self._changed:
                    self._memory -= held
