"""An attempt's sign of life, and judging by it whether a run is still held."""

import logging
import os
import time
from typing import Any

from determined_lite import errors
from determined_lite._internal.record import layout
from determined_lite._internal.record.log import codec, shapes
from determined_lite._internal.record.log.run_state import AttemptEntry, RunLog
from determined_lite._internal.record.runs.holder import Holder
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.util.variables import read_seconds

logger = logging.getLogger(__name__)

BEATS_PER_LEASE = 6


def configured_lease() -> float:
    return read_seconds(os.environ, "DET_LITE_LEASE_SECONDS", 30.0)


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


def is_held(log: RunLog, run: str, newcomer: Holder) -> bool:
    """Whether a live process holds the run's last attempt. It can take one lease to tell.

    Only a change of the heartbeat counts, so the machines' clocks need not agree.
    """
    attempt = log.state.attempts[-1]
    holder = Holder.stored(attempt.holder)
    running = holder.is_running_here()
    if attempt.end or running is False or newcomer.is_restart_of(holder):
        return False
    if holder.job is not None and holder.job == newcomer.job and not running:
        return False

    logger.warning("Run %r may be held by %s; watching for up to %g s.", run, holder, attempt.lease)
    first = read_heartbeat(log.store, run, attempt.number)
    deadline = time.monotonic() + attempt.lease
    while time.monotonic() < deadline:
        time.sleep(min(attempt.lease / BEATS_PER_LEASE, 0.5))
        log.refresh()
        if len(log.state.attempts) != attempt.number:
            return bool(log.state.attempts) and is_held(log, run, newcomer)
        if log.state.attempts[-1].end or holder.is_running_here() is False:
            return False
        if read_heartbeat(log.store, run, attempt.number) != first:
            return True
    return False
