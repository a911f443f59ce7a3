"""Reads and writes an attempt's heartbeat, which shows whether a process still holds the run."""

import logging
import time
from collections.abc import Callable
from typing import Any

from determined_lite import errors
from determined_lite._internal.record import layout
from determined_lite._internal.record.holder import Holder
from determined_lite._internal.record.lease import RENEWALS_PER_LEASE, LeaseWatcher
from determined_lite._internal.record.log import codec, shapes
from determined_lite._internal.record.log.run_state import AttemptEntry
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.schedulers.job import current_job
from determined_lite._internal.storage.store import ObjectStore

logger = logging.getLogger(__name__)

_MOST_LEASES_TO_LEAVE = 10


def _key(run: str, attempt: int) -> str:
    return f"{layout.attempt(run, attempt)}/heartbeat.json"


def write_heartbeat(store: ObjectStore, run: str, attempt: int, summary: dict[str, Any]) -> None:
    store.rewrite(_key(run, attempt), codec.encode({**summary, "time": time.time()}))


def read_heartbeat(store: ObjectStore, run: str, attempt: int) -> dict[str, Any]:
    """Return the heartbeat, or {} if it is missing, damaged or in a newer format."""
    try:
        return codec.read(store, _key(run, attempt), shapes.HEARTBEAT) or {}
    except (errors.RecordCorrupt, errors.NewerFormat):
        return {}


def seems_lost(attempt: AttemptEntry, heartbeat: dict[str, Any]) -> bool:
    """Guess without waiting whether an attempt is dead. Two leases are allowed, since clocks may differ."""
    if Holder.stored(attempt.holder).is_running_here() is False:
        return True
    return bool(time.time() - heartbeat.get("time", attempt.started) > 2 * attempt.lease)


def attempt_state(log: RunLog, attempt: AttemptEntry) -> str:
    """Return the attempt's outcome, or else "running" or "lost"."""
    if attempt.outcome:
        return attempt.outcome
    if attempt.number < len(log.state.attempts):
        return "lost"
    if not seems_lost(attempt, read_heartbeat(log.store, log.name, attempt.number)):
        return "running"
    # Its process may have recorded an outcome and left since the log was read.
    log.refresh()
    return next((now.outcome for now in log.state.attempts[attempt.number - 1 :]), None) or "lost"


def is_held(log: RunLog, newcomer: Holder) -> bool:
    """Return whether a live process holds the run's last attempt. This can block for a lease or more."""
    attempt = log.state.attempts[-1]
    holder = Holder.stored(attempt.holder)
    running = holder.is_running_here()
    if attempt.end or running is False or newcomer.is_restart_of(holder):
        return False

    def is_over() -> bool:
        return len(log.state.attempts) != attempt.number or bool(log.state.attempts[-1].end)

    def read() -> object:
        log.refresh()
        return object() if is_over() else read_heartbeat(log.store, log.name, attempt.number)

    if holder.job is not None and holder.job == newcomer.job and not running:
        if not ((job := current_job()) and job.may_overlap):
            return False
        is_renewed = _outlasts_its_replacement(log, attempt, read, is_over)
    else:
        logger.warning("Run %r may be held by %s; watching for up to %g s.", log.name, holder, attempt.lease)
        is_renewed = LeaseWatcher(holder, attempt.lease, read).wait()
    if is_over():
        return bool(log.state.attempts) and is_held(log, newcomer)
    return is_renewed


def _outlasts_its_replacement(
    log: RunLog, attempt: AttemptEntry, read: Callable[[], object], is_over: Callable[[], bool]
) -> bool:
    """Wait for a pod that has been replaced but still runs, because taking over would void its last save.

    Its silence so far counts towards its lease. Two renewals are watched for in any case, because a pod of
    the same name may be another job's, and have another clock.
    """
    holder, renewal = Holder.stored(attempt.holder), attempt.lease / RENEWALS_PER_LEASE
    last = read_heartbeat(log.store, log.name, attempt.number)
    silence = min(max(time.time() - last.get("time", attempt.started), 0), attempt.lease - 2 * renewal)
    watcher = LeaseWatcher(holder, attempt.lease, read, earlier=(last, time.monotonic() - silence))
    logger.warning("Waiting for %s to leave run %r.", holder, log.name)
    give_up = time.monotonic() + _MOST_LEASES_TO_LEAVE * attempt.lease
    while (is_alive := watcher.wait()) and not is_over() and time.monotonic() < give_up:
        time.sleep(min(renewal, 1))
    return is_alive
