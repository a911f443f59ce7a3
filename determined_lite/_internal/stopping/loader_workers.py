"""Keeps DataLoader workers alive after a stop signal, and ends them when their parent ends."""

import contextlib
import multiprocessing
import multiprocessing.connection
import multiprocessing.util
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)

# The parent ends a worker with this signal, since workers ignore SIGTERM. By default it has no effect.
_EXIT_SIGNAL = signal.SIGURG
_WATCHER = "det-lite: watch the parent"


def worker_init_fn(worker_id: int) -> None:
    """Keep a `DataLoader` worker alive when a stop signal reaches the whole process group.

    Workers that start inside a `with core.init()` block need none of this. For others, pass it as
    `DataLoader(..., worker_init_fn=data.worker_init_fn)`, or call it from your own function.
    Import `determined_lite.data` in the training process too: that is what ends the workers at exit.
    A worker also ends when the training process is killed.
    """
    parent = multiprocessing.parent_process()
    if parent is None or not multiprocessing.current_process().daemon:
        raise RuntimeError(
            "worker_init_fn was called outside a DataLoader worker. "
            "Pass it uncalled: DataLoader(..., worker_init_fn=data.worker_init_fn)."
        )
    if any(thread.name == _WATCHER for thread in threading.enumerate()):
        return
    arrived, notify = os.pipe()
    os.set_blocking(notify, False)
    signal.set_wakeup_fd(notify, warn_on_full_buffer=False)
    signal.signal(_EXIT_SIGNAL, lambda *_: os._exit(0))
    for signum in _STOP_SIGNALS:
        # Use an empty handler, because programs that the dataset starts would inherit SIG_IGN.
        signal.signal(signum, lambda *_: None)
        signal.siginterrupt(signum, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    threading.Thread(
        target=_end_with_parent,
        args=(arrived, parent.sentinel, os.getppid()),
        name=_WATCHER,
        daemon=True,
    ).start()


def shield_then(own_init: Callable[[int], None] | None, worker_id: int) -> None:
    worker_init_fn(worker_id)
    if own_init is not None:
        own_init(worker_id)


def _end_with_parent(arrived: int, sentinel: int, parent_pid: int) -> None:
    """Exit when the parent ends. This runs on a thread because the main one may be stuck in the dataset."""
    # The sentinel alone is not enough: the parent's later forks hold it open.
    while os.getppid() == parent_pid:
        ready = multiprocessing.connection.wait([arrived, sentinel], timeout=1)
        if sentinel in ready or (ready and _EXIT_SIGNAL in os.read(arrived, 256)):
            break
    os._exit(0)


@contextlib.contextmanager
def stop_signals_blocked(loader: Any) -> Iterator[None]:
    """Workers that the loader starts in this block hold stop signals back until they run `worker_init_fn`."""
    own_context = loader.multiprocessing_context
    start_method = (own_context or multiprocessing).get_start_method()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        if start_method == "forkserver":
            # A stop signal ends the fork server, and its workers follow. Spawned workers get the same data.
            loader.multiprocessing_context = start_method = "spawn"
        if start_method == "spawn":
            from multiprocessing import resource_tracker

            # It keeps SIGHUP blocked, and so outlives a terminal. Starting it unblocks some signals here.
            resource_tracker.ensure_running()
            signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        loader.multiprocessing_context = own_context


def _end_workers() -> None:
    """End the daemon children. At exit multiprocessing would hang joining workers that ignore SIGTERM."""
    daemons = [
        child
        for child in multiprocessing.active_children()
        # After a bare os.fork() the list still names the original process's children.
        if child.daemon and getattr(child, "_parent_pid", None) == os.getpid()
    ]
    for child in daemons:
        child.terminate()
    for child in daemons:
        while child.is_alive() and child.pid is not None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(child.pid, _EXIT_SIGNAL)
            child.join(0.05)


def _end_workers_at_exit(_: object = None) -> None:
    # Unlike atexit, this also runs in a training process that multiprocessing started.
    multiprocessing.util.Finalize(None, _end_workers, exitpriority=0)


_end_workers_at_exit()
os.register_at_fork(after_in_child=_end_workers_at_exit)
multiprocessing.util.register_after_fork(_end_workers, _end_workers_at_exit)
