"""Writing a worker's heartbeat, and checking whether other workers are alive."""

import os
import time
from typing import Any

from determined_lite import errors
from determined_lite._internal.record.holder import Holder
from determined_lite._internal.record.lease import RENEWALS_PER_LEASE, LeaseWatcher, configured_lease
from determined_lite._internal.record.log import codec
from determined_lite._internal.search import names
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.util.background import Periodic


class WorkerHeartbeat:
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
        self._watchers: dict[str, LeaseWatcher] = {}
        self._beating = Periodic("Writing the heartbeat", self._beat, lease / RENEWALS_PER_LEASE)

    def __enter__(self) -> "WorkerHeartbeat":
        self._beating.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._beating.stop()

    def _key(self, worker: dict[str, Any]) -> str:
        return names.worker_key(self._experiment, worker["id"])

    def _beat(self) -> None:
        self._store.rewrite(self._key(self.worker), codec.encode({"time": time.time()}))

    def is_alive(self, worker: dict[str, Any]) -> bool | None:
        """None until its heartbeat has changed, or has been watched for a lease. It does not wait."""
        holder = Holder.stored(worker["holder"])
        if worker["id"] == self.worker["id"]:
            return True
        if self._holder.is_restart_of(holder):
            return False
        if worker["id"] not in self._watchers:
            self._watchers[worker["id"]] = LeaseWatcher(holder, worker["lease"], lambda: self._read(worker))
        return self._watchers[worker["id"]].poll()

    def _read(self, worker: dict[str, Any]) -> bytes:
        try:
            return self._store.get(self._key(worker))
        except errors.ObjectNotFound:
            return b""
