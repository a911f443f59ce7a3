"""Finding, pinning and deleting checkpoints by id, whichever run or tool made them."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.checkpoint.delete import purge, sweep
from determined_lite._internal.record.log.append_log import Entry
from determined_lite._internal.record.log.run_state import RunLog, RunState, open_log
from determined_lite._internal.record.manifest import (
    Manifest,
    is_uuid,
    read_manifest,
    write_manifest,
    write_tombstone,
)
from determined_lite._internal.storage import transfer
from determined_lite._internal.storage.paths import survivors
from determined_lite._internal.storage.store import ObjectStore
from determined_lite.constants import METADATA_FILE, RECORD_ROOT

_LIST_HINT = "open_run(name).checkpoints() lists a run's checkpoints."


class Deleted(errors.CheckpointNotFound):
    """It was there, and was deleted on purpose."""


class Located(NamedTuple):
    """A checkpoint's files lie in `store` under `manifest.uuid`."""

    store: ObjectStore
    manifest: Manifest


class Catalog:
    def __init__(self, store: ObjectStore, logs: dict[str, RunLog] | None = None) -> None:
        """`logs` are those that the caller has open already, by run name."""
        self.store = store
        self._logs = dict(logs or {})

    def manifest(self, uuid: str) -> Manifest:
        """The manifest of a committed checkpoint, or a listing of one that Determined wrote."""
        try:
            manifest = read_manifest(self.store, uuid)
        except errors.RecordCorrupt as error:
            raise errors.CheckpointCorrupt(f"The manifest of checkpoint {uuid} is damaged") from error
        if manifest is None:
            return self._listing(uuid)
        log = None if manifest.run is None else self._log(manifest.run)
        if manifest.stage == "deleted" or (log and uuid in log.state.deleting):
            raise Deleted(f"Checkpoint {uuid} was deleted from {self.store.url}. {_LIST_HINT}")
        if manifest.stage == "writing" or (log and uuid not in log.state.checkpoints):
            raise errors.CheckpointNotFound(f"Checkpoint {uuid} was never committed. {_LIST_HINT}")
        return manifest

    def _listing(self, uuid: str) -> Manifest:
        if any(uuid in log.state.checkpoints for log in self._logs.values()):
            raise errors.CheckpointCorrupt(f"The manifest of checkpoint {uuid} is missing")
        files = transfer.list_files(self.store, uuid)
        if not files:
            raise self._unknown(uuid)
        return Manifest(uuid, None, "files", stored_metadata(self.store, uuid), files)

    def _unknown(self, uuid: str) -> errors.CheckpointNotFound:
        return errors.CheckpointNotFound(f"There is no checkpoint {uuid!r} in {self.store.url}. {_LIST_HINT}")

    def _log(self, run: str) -> RunLog:
        if run in self._logs:
            self._logs[run].refresh()
        else:
            self._logs[run] = open_log(self.store, run)
        return self._logs[run]

    def pin(self, uuid: str, reason: str) -> None:
        """Keep retention away from a checkpoint. One without a run is under no retention."""
        run = self.manifest(uuid).run

        def propose(state: RunState) -> Entry | None:
            if uuid not in state.checkpoints:
                raise errors.CheckpointNotFound(f"Checkpoint {uuid} has just been deleted. {_LIST_HINT}")
            pins = state.checkpoints[uuid].pins
            return None if reason in pins else {"type": "pins", "uuid": uuid, "pins": [*pins, reason]}

        if run is not None:
            self._log(run).append(propose)

    def delete(self, uuid: str, *, any_folder: bool = False) -> None:
        """Delete a checkpoint, pinned or not. Doing it again finishes an interrupted deletion.

        A folder that is not in the record must look like one of Determined's, unless `any_folder` is set.
        """
        owner = self._owner(uuid)
        if owner is None:
            self._check_unrecorded(uuid, any_folder)
            self.store.delete_tree(uuid)
        elif owner.run is None:
            write_tombstone(self.store, uuid, None)
            self.store.delete_tree(uuid)
        elif uuid in self._log_without_live_save(owner.run, uuid).state.intents:
            sweep(self._logs[owner.run], [uuid])
        else:
            entry = {"type": "delete", "uuids": [uuid]}
            self._logs[owner.run].append(lambda state: entry if uuid in state.checkpoints else None)
            purge(self._logs[owner.run], owner.run, [uuid])

    def trim(self, uuid: str, globs: Sequence[str]) -> dict[str, int]:
        """Delete the files that `globs` match, and return what is left. No run resumes from the rest."""
        from determined_lite._internal.storage import managers

        owner = self._owner(uuid)
        if owner is None:
            self._check_unrecorded(uuid, any_folder=True)
            return managers.delete_matching(self.store, uuid, globs)
        log = None if owner.run is None else self._log_without_live_save(owner.run, uuid)
        left = survivors({entry.path: entry.size for entry in owner.files}, globs)
        if owner.stage != "written" or not left:
            self.delete(uuid)
            return {}
        if any(entry.path not in left for entry in owner.files):
            if log is not None:
                log.append(lambda state: {"type": "trim", "uuid": uuid, "size": sum(left.values())})
            kept = [entry for entry in owner.files if entry.path in left]
            write_manifest(self.store, owner._replace(files=kept, partial=True))
        return managers.delete_matching(self.store, uuid, globs)

    def check_deletable(self, uuid: str) -> None:
        """Raise what `delete(any_folder=True)` would be refused with. One that is gone is no error."""
        owner = self._owner(uuid)
        if owner is None:
            with contextlib.suppress(errors.CheckpointNotFound):
                self._check_unrecorded(uuid, any_folder=True)
        elif owner.run is not None:
            self._log_without_live_save(owner.run, uuid)

    def _owner(self, uuid: str) -> Manifest | None:
        """The stored manifest, at any stage. If it is lost, an open log may still know the run."""
        run = next((run for run, log in self._logs.items() if uuid in log.state.checkpoints), None)
        stand_in = None if run is None else Manifest(uuid, run, "files", {}, [])
        try:
            return read_manifest(self.store, uuid) or stand_in
        except errors.RecordCorrupt:
            if stand_in is None:
                raise
            return stand_in

    def _log_without_live_save(self, run: str, uuid: str) -> RunLog:
        log = self._log(run)
        if uuid in log.state.intents and uuid not in log.state.debris():
            raise errors.Error(f"Checkpoint {uuid} is not committed: run {run!r} may still be writing it.")
        return log

    def _check_unrecorded(self, uuid: str, any_folder: bool) -> None:
        # Not list_files(), which follows links and so fails on a dangling one.
        paths = [item.key.partition("/")[2] for item in self.store.list(uuid)]
        if not paths:
            raise self._unknown(uuid)
        holds_more = any(
            inside in f"/{path}"
            for path in paths
            for inside in ("/tensorboard/experiment/", f"/{RECORD_ROOT}/")
        )
        if holds_more or not (any_folder or METADATA_FILE in paths or is_uuid(uuid)):
            raise errors.Error(f"{self.store.url}/{uuid} is not a checkpoint, so it is left alone.")


def stored_metadata(store: ObjectStore, uuid: str) -> dict[str, Any]:
    try:
        metadata = json.loads(store.get(f"{uuid}/{METADATA_FILE}"))
    except (errors.ObjectNotFound, ValueError):
        return {}
    return metadata if isinstance(metadata, dict) else {}
