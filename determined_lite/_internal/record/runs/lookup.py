"""Listing and opening the runs of a store, for processes that do not hold them."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from determined_lite import errors
from determined_lite._internal.record import layout
from determined_lite._internal.record.log.append_log import BeingCopied
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage.store import ObjectStore, check_name

Item = TypeVar("Item")
Result = TypeVar("Result")

UNREADABLE = (errors.RecordCorrupt, errors.NewerFormat, BeingCopied)

_THREAD_NAME = "det-lite: parallel requests"


def for_each(store: ObjectStore, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Call `work` on each item, in parallel on a bucket. Nested calls start no further threads."""
    is_nested = threading.current_thread().name.startswith(_THREAD_NAME)
    if store.parallel_requests == 1 or len(items) < 2 or is_nested:
        return [work(item) for item in items]
    pool = ThreadPoolExecutor(store.parallel_requests, _THREAD_NAME)
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)


def run_names(store: ObjectStore) -> list[str]:
    """List the run names. Removed runs are included, since their logs stay."""
    return sorted(name for name in store.list_names(layout.RUNS) if is_name(name))


def is_name(name: str) -> bool:
    try:
        return bool(check_name(name, "name"))
    except ValueError:
        return False


def open_for_writing(store: ObjectStore, name: str) -> RunLog:
    """Open a log that reads before each append. This works on every store without probing it first."""
    log = RunLog(store, name, exclusive=False)
    log.check_complete()
    return log


def tensorboard_folder(run: str, about: dict[str, object]) -> str:
    if trial := about.get("trial"):
        return layout.tensorboard(run.removesuffix(f"-trial-{trial}"), str(trial))
    return layout.tensorboard(run, "0")
