"""A worker's sign of life, and judging the others by theirs."""

import os
import time
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.record.log import codec
from determined_lite._internal.record.runs.heartbeat import BEATS_PER_LEASE, configured_lease
from determined_lite._internal.record.runs.holder import Holder
from determined_lite._internal.search import names
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.util.background import Periodic


class _Sighting(NamedTuple):
    heartbeat: bytes
    since: float  # when we first saw it
    checked: float
    has_changed: bool


class WorkerHeartbeat:
    """Only a change of a heartbeat counts, so the machines' clocks need not agree."""

    def __init__(self, store: ObjectStore, experiment: str) -> None:
        self._store = store
        self._experiment = experiment
        self._holder = Holder.current()
        lease = configured_lease()
        self.worker: dict[str, Any] = {
            "id": os.urandom(8).hex(),
            "holder": self._holder._asdict(),
            "lease": lease,
        }
        self._sightings: dict[str, _Sighting] = {}
        self._beating = Periodic("Writing the heartbeat", self._beat, lease / BEATS_PER_LEASE)

    def __enter__(self) -> "WorkerHeartbeat":
        self._beating.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._beating.stop()

    def _key(self, worker: dict[str, Any]) -> str:
        return names.worker_key(self._experiment, worker["id"])

    def _beat(self) -> None:
        self._store.put(self._key(self.worker), codec.encode({"time": time.time()}))

    def is_alive(self, worker: dict[str, Any]) -> bool | None:
        """None until its heartbeat has changed, or has been watched for a lease. It does not wait."""
        holder = Holder.stored(worker["holder"])
        if worker["id"] == self.worker["id"]:
            return True
        if holder.is_running_here() is False or self._holder.is_restart_of(holder):
            return False
        seen, now = self._sightings.get(worker["id"]), time.monotonic()
        if seen is None or now - seen.checked >= worker["lease"] / BEATS_PER_LEASE:
            try:
                heartbeat = self._store.get(self._key(worker))
            except errors.ObjectNotFound:
                heartbeat = b""
            if seen and heartbeat == seen.heartbeat:
                seen = seen._replace(checked=now)
            else:
                seen = _Sighting(heartbeat, now, now, has_changed=seen is not None)
            self._sightings[worker["id"]] = seen
        if seen.checked - seen.since >= worker["lease"]:
            return False
        return True if seen.has_changed else None
