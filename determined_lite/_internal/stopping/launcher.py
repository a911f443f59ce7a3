"""How requests to stop reach a launcher: from signals, the user's stop file and other threads."""

import contextlib
import os
import queue
import signal
from collections.abc import Callable, Iterator
from typing import TypeVar

from determined_lite._internal.stopping.interruptions import StopReason
from determined_lite._internal.stopping.stop_file import watch_stop_file

_Item = TypeVar("_Item")

_TICK = 0.5


def next_or_none(items: queue.SimpleQueue[_Item]) -> _Item | None:
    """Wait only briefly. A signal may wake another thread, but its handler needs the main thread to run."""
    try:
        return items.get(timeout=_TICK)
    except queue.Empty:
        return None


@contextlib.contextmanager
def forward_stop_requests(request_stop: Callable[[StopReason], object]) -> Iterator[None]:
    """Watch signals and the user's stop file. The command cannot, since it is given our stop file."""
    with stop_on_signals(request_stop):
        watch = watch_stop_file(lambda _: request_stop(StopReason.SUPERVISOR))
        try:
            yield
        finally:
            if watch:
                watch.stop()


@contextlib.contextmanager
def stop_on_signals(request_stop: Callable[[StopReason], object]) -> Iterator[None]:
    """On the main thread, turn signals into stop requests.

    SIGUSR1 and SIGUSR2 are how schedulers warn of a time limit, so they count as a nearing deadline.
    """
    reasons = {
        signal.SIGTERM: StopReason.SUPERVISOR,
        signal.SIGHUP: StopReason.SUPERVISOR,
        signal.SIGUSR1: StopReason.DEADLINE,
        signal.SIGUSR2: StopReason.DEADLINE,
        signal.SIGINT: StopReason.INTERRUPT,
    }
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # nohup
        del reasons[signal.SIGHUP]

    def handle(signum: int, _frame: object) -> None:
        if signum == signal.SIGINT:
            with contextlib.suppress(OSError):
                os.write(2, b"\ndet-lite: Stopping. Press Ctrl-C again to kill the command.\n")
        request_stop(reasons[signal.Signals(signum)])

    previous = {signum: signal.signal(signum, handle) for signum in reasons}
    try:
        yield
    finally:
        for signum, handler in previous.items():
            signal.signal(signum, handler)
