"""Finding and pinning checkpoints by id, whichever run or tool made them."""

import json
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.record.damage.salvage import read_log
from determined_lite._internal.record.log import codec
from determined_lite._internal.record.manifest import (
    Manifest,
    read_manifest,
)
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage import transfer
from determined_lite._internal.storage.store import ObjectStore
from determined_lite.constants import METADATA_FILE

_LIST_HINT = "open_run(name).checkpoints() lists a run's checkpoints."


class Deleted(errors.CheckpointNotFound):
    """The checkpoint existed, and was deleted on purpose."""


class Located(NamedTuple):
    """A checkpoint's files lie in `store` under `manifest.uuid`."""

    store: ObjectStore
    manifest: Manifest


class Catalog:
    def __init__(self, store: ObjectStore, logs: dict[str, RunLog] | None = None) -> None:
        """`logs` maps run names to logs that the caller has already opened."""
        self.store = store
        self._logs = dict(logs or {})

    def manifest(self, uuid: str) -> Manifest:
        """The manifest of a committed checkpoint, or a listing of one that Determined wrote."""
        try:
            manifest = read_manifest(self.store, uuid)
        except errors.RecordCorrupt as error:
            raise self._lost_manifest(uuid, "damaged") from error
        if manifest is None:
            return self._listing(uuid)
        log = None if manifest.run is None else self.log(manifest.run)
        was_abandoned = log is not None and uuid in log.state.abandoned
        if (manifest.stage == "deleted" and not was_abandoned) or (log and uuid in log.state.deleting):
            raise Deleted(f"Checkpoint {uuid} was deleted from {self.store.url}. {_LIST_HINT}")
        if manifest.stage == "writing" or (log and uuid not in log.state.checkpoints):
            raise errors.CheckpointNotFound(f"Checkpoint {uuid} was never committed. {_LIST_HINT}")
        return manifest

    def metadata(self, uuid: str) -> dict[str, Any]:
        return self.manifest(uuid).metadata

    def _listing(self, uuid: str) -> Manifest:
        if any(uuid in log.state.checkpoints for log in self._logs.values()):
            raise self._lost_manifest(uuid, "missing")
        files = transfer.list_files(self.store, uuid)
        if not files:
            raise self.not_found(uuid)
        return Manifest(uuid, None, "files", stored_metadata(self.store, uuid), files)

    def _lost_manifest(self, uuid: str, how: str) -> errors.CheckpointCorrupt:
        home = next((log.prefix for log in self._logs.values() if uuid in log.state.checkpoints), "")
        command = codec.repair_command(self.store, home)
        return errors.CheckpointCorrupt(
            f"The manifest of checkpoint {uuid} is {how}. `{command}` rebuilds it"
        )

    def not_found(self, uuid: str) -> errors.CheckpointNotFound:
        return errors.CheckpointNotFound(f"There is no checkpoint {uuid!r} in {self.store.url}. {_LIST_HINT}")

    def log(self, run: str) -> RunLog:
        """The run's log, up to date."""
        if run in self._logs:
            self._logs[run].refresh()
        else:
            self._logs[run] = read_log(self.store, run, listed=False)
        return self._logs[run]

    def pin(self, uuid: str, reason: str) -> None:
        """Protect a checkpoint from retention. One that belongs to no run needs no pin."""
        if (run := self.manifest(uuid).run) is not None:
            self.log(run).change_pins(uuid, lambda pins: pins if reason in pins else [*pins, reason])

    def stored_manifest(self, uuid: str) -> Manifest | None:
        """Return the manifest at any stage.

        If it is lost, make a substitute from an open log that lists it.
        """
        run = next((run for run, log in self._logs.items() if uuid in log.state.checkpoints), None)
        substitute = None if run is None else Manifest(uuid, run, "files", {}, [])
        try:
            return read_manifest(self.store, uuid) or substitute
        except errors.RecordCorrupt:
            if substitute is None:
                raise
            return substitute


def stored_metadata(store: ObjectStore, uuid: str) -> dict[str, Any]:
    try:
        metadata = json.loads(store.get(f"{uuid}/{METADATA_FILE}"))
    except (errors.ObjectNotFound, ValueError):
        return {}
    return metadata if isinstance(metadata, dict) else {}
