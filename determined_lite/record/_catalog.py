"""Finding, pinning and deleting checkpoints by id, whichever run or tool made them."""

import json
import logging
import os
import pathlib
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite.constants import METADATA_FILE
from determined_lite.record import _layout
from determined_lite.record._log import Entry
from determined_lite.record._manifest import Manifest, read_manifest, write_tombstone
from determined_lite.record._state import RunLog, RunState, open_log
from determined_lite.storage import _transfer
from determined_lite.storage._filesystem import FilesystemStore
from determined_lite.storage._store import ObjectStore, check_name

logger = logging.getLogger(__name__)

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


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
            raise errors.CheckpointNotFound(
                f"Checkpoint {uuid} was deleted from {self.store.url}. {_LIST_HINT}"
            )
        if manifest.stage == "writing" or (log and uuid not in log.state.checkpoints):
            raise errors.CheckpointNotFound(f"Checkpoint {uuid} was never committed. {_LIST_HINT}")
        return manifest

    def _listing(self, uuid: str) -> Manifest:
        if any(uuid in log.state.checkpoints for log in self._logs.values()):
            raise errors.CheckpointCorrupt(f"The manifest of checkpoint {uuid} is missing")
        files = _transfer.list_files(self.store, uuid)
        if not files:
            raise errors.CheckpointNotFound(
                f"There is no checkpoint {uuid!r} in {self.store.url}. {_LIST_HINT}"
            )
        return Manifest(uuid, None, "files", _stored_metadata(self.store, uuid), files)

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

    def delete(self, uuid: str) -> None:
        """Delete a checkpoint, pinned or not. Doing it again finishes an interrupted deletion."""
        run = self._owner_for_deletion(uuid)
        if run is None:
            write_tombstone(self.store, uuid, None)
            self.store.delete_tree(uuid)
            return
        log = self._log(run)
        if uuid in log.state.intents:
            raise errors.CheckpointNotFound(f"Checkpoint {uuid} was never committed. {_LIST_HINT}")
        log.append(lambda state: {"type": "delete", "uuids": [uuid]} if uuid in state.checkpoints else None)
        purge(log, run, [uuid])

    def _owner_for_deletion(self, uuid: str) -> str | None:
        check_name(uuid, "checkpoint id")
        for run, log in self._logs.items():
            if uuid in log.state.checkpoints:
                return run
        if manifest := read_manifest(self.store, uuid):
            return manifest.run
        paths = [entry.path for entry in self._listing(uuid).files]
        if METADATA_FILE not in paths and not _UUID.fullmatch(uuid):
            raise errors.CheckpointNotFound(
                f"{self.store.url}/{uuid} is not a checkpoint, so it is left alone."
            )
        return None


_LIST_HINT = "open_run(name).checkpoints() lists a run's checkpoints."


def locate_path(path: pathlib.Path) -> Located:
    """A checkpoint given as a local folder or file. A folder that lies in a store of ours is verified."""
    path = pathlib.Path(os.path.realpath(path))
    folder = path if path.is_dir() else path.parent
    store = FilesystemStore(folder.parent)
    if path.is_dir() and _UUID.fullmatch(path.name) and read_manifest(store, path.name):
        return Located(store, Catalog(store).manifest(path.name))
    found = _transfer.scan(folder) if path.is_dir() else {path.name: path}
    files = [
        _transfer.FileEntry(name, 0 if name.endswith("/") else file.stat().st_size, None)
        for name, file in found.items()
    ]
    metadata = _stored_metadata(store, folder.name) if path.is_dir() else {}
    return Located(store, Manifest(folder.name, None, "files", metadata, files))


def pin_warm_start(catalog: Catalog, source: str, run: str) -> str:
    """Pin the checkpoint that `source` names, and return its id, or its absolute path."""
    reason = f"warm start of run {run}"
    path = pathlib.Path(os.path.abspath(os.path.expanduser(source)))
    if "/" not in source and not source.startswith((".", "~")):
        try:
            catalog.pin(source, reason)
            return source
        except errors.CheckpointNotFound:
            if not path.exists():
                raise
    if not path.exists():
        raise errors.CheckpointNotFound(
            f"warm_start is {source!r}, but {path} does not exist. Give an id or a path."
        )
    store, manifest = locate_path(path)
    if manifest.run is not None:
        try:
            Catalog(store).pin(manifest.uuid, reason)
        except errors.StorageError as error:
            logger.warning("The warm start cannot be pinned, so its own run may yet delete it: %s", error)
    return str(path)


def _stored_metadata(store: ObjectStore, uuid: str) -> dict[str, Any]:
    try:
        metadata = json.loads(store.get(f"{uuid}/{METADATA_FILE}"))
    except (errors.ObjectNotFound, ValueError):
        return {}
    return metadata if isinstance(metadata, dict) else {}


def purge(log: RunLog, run: str, uuids: Sequence[str]) -> None:
    """Remove the files of checkpoints whose deletion is logged."""

    def remove(uuid: str) -> None:
        log.store.delete_tree(uuid)
        write_tombstone(log.store, uuid, run)

    _remove_then_log(log, uuids, remove, "purged", lambda state: state.deleting)


def sweep(log: RunLog, uuids: Sequence[str]) -> None:
    """Remove what unfinished saves left. Their writers must be unable to commit them."""
    _remove_then_log(
        log, uuids, lambda uuid: remove_draft(log.store, uuid), "abandon", lambda s: [*s.intents]
    )


def remove_draft(store: ObjectStore, uuid: str) -> None:
    store.delete_tree(uuid)
    store.delete(_layout.manifest(uuid))


def _remove_then_log(
    log: RunLog,
    uuids: Sequence[str],
    remove: Callable[[str], None],
    entry_type: str,
    outstanding: Callable[[RunState], list[str]],
) -> None:
    """One folder that is busy does not hold up the others."""
    removed, failures = set(), []
    for uuid in uuids:
        try:
            remove(uuid)
            removed.add(uuid)
        except errors.StorageError as error:
            failures.append(error)

    def propose(state: RunState) -> Entry | None:
        done = [uuid for uuid in outstanding(state) if uuid in removed]
        return {"type": entry_type, "uuids": done} if done else None

    log.append(propose)
    if failures:
        raise failures[0]
