"""An attempt's heartbeat, and judging by it whether a process still holds the run."""

import logging
import time
from typing import Any

from determined_lite import errors
from determined_lite._internal.record import layout
from determined_lite._internal.record.holder import Holder
from determined_lite._internal.record.lease import LeaseWatcher
from determined_lite._internal.record.log import codec, shapes
from determined_lite._internal.record.log.run_state import AttemptEntry
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage.store import ObjectStore

logger = logging.getLogger(__name__)


def _key(run: str, attempt: int) -> str:
    return f"{layout.attempt(run, attempt)}/heartbeat.json"


def write_heartbeat(store: ObjectStore, run: str, attempt: int, summary: dict[str, Any]) -> None:
    store.put(_key(run, attempt), codec.encode({**summary, "time": time.time()}))


def read_heartbeat(store: ObjectStore, run: str, attempt: int) -> dict[str, Any]:
    """Empty if there is none that can be read. A newer release's attempt is refused by its log."""
    try:
        return codec.read(store, _key(run, attempt), shapes.HEARTBEAT) or {}
    except (errors.RecordCorrupt, errors.NewerFormat):
        return {}


def seems_lost(attempt: AttemptEntry, heartbeat: dict[str, Any]) -> bool:
    """A reader's quick guess, which trusts the clocks and so allows two leases."""
    if Holder.stored(attempt.holder).is_running_here() is False:
        return True
    return bool(time.time() - heartbeat.get("time", attempt.started) > 2 * attempt.lease)


def attempt_state(log: RunLog, attempt: AttemptEntry) -> str:
    """Its outcome, or else "running" or "lost"."""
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
    """Whether a live process holds the run's last attempt. It can take one lease to tell."""
    attempt = log.state.attempts[-1]
    holder = Holder.stored(attempt.holder)
    running = holder.is_running_here()
    if attempt.end or running is False or newcomer.is_restart_of(holder):
        return False
    if holder.job is not None and holder.job == newcomer.job and not running:
        return False

    def is_over() -> bool:
        return len(log.state.attempts) != attempt.number or bool(log.state.attempts[-1].end)

    def read() -> object:
        log.refresh()
        return object() if is_over() else read_heartbeat(log.store, log.name, attempt.number)

    logger.warning("Run %r may be held by %s; watching for up to %g s.", log.name, holder, attempt.lease)
    is_renewed = LeaseWatcher(holder, attempt.lease, read).wait()
    if is_over():
        return bool(log.state.attempts) and is_held(log, newcomer)
    return is_renewed
