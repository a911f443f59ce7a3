"""Finding, pinning and deleting checkpoints by id, whichever run or tool made them."""

import json
import logging
import os
import pathlib
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite.constants import METADATA_FILE, RECORD_ROOT
from determined_lite.record import _layout
from determined_lite.record._log import Entry
from determined_lite.record._manifest import Manifest, read_manifest, write_manifest, write_tombstone
from determined_lite.record._state import RunLog, RunState, open_log
from determined_lite.storage import _paths, _transfer
from determined_lite.storage._filesystem import FilesystemStore
from determined_lite.storage._store import ObjectStore

logger = logging.getLogger(__name__)

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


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
        files = _transfer.list_files(self.store, uuid)
        if not files:
            raise self._unknown(uuid)
        return Manifest(uuid, None, "files", _stored_metadata(self.store, uuid), files)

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
            self.check_unrecorded(uuid, any_folder)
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
        from determined_lite.storage import _managers

        owner = self._owner(uuid)
        if owner is None:
            self.check_unrecorded(uuid, any_folder=True)
            return _managers.delete_matching(self.store, uuid, globs)
        log = None if owner.run is None else self._log_without_live_save(owner.run, uuid)
        left = _paths.survivors({entry.path: entry.size for entry in owner.files}, globs)
        if owner.stage != "written" or not left:
            self.delete(uuid)
            return {}
        if any(entry.path not in left for entry in owner.files):
            if log is not None:
                log.append(lambda state: {"type": "trim", "uuid": uuid, "size": sum(left.values())})
            kept = [entry for entry in owner.files if entry.path in left]
            write_manifest(self.store, owner._replace(files=kept, partial=True))
        return _managers.delete_matching(self.store, uuid, globs)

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

    def check_unrecorded(self, uuid: str, any_folder: bool) -> None:
        # Not list_files(), which follows links and so fails on a dangling one.
        paths = [item.key.partition("/")[2] for item in self.store.list(uuid)]
        if not paths:
            raise self._unknown(uuid)
        holds_more = any(
            inside in f"/{path}"
            for path in paths
            for inside in ("/tensorboard/experiment/", f"/{RECORD_ROOT}/")
        )
        if holds_more or not (any_folder or METADATA_FILE in paths or _UUID.fullmatch(uuid)):
            raise errors.Error(f"{self.store.url}/{uuid} is not a checkpoint, so it is left alone.")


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


def _is_own(log: RunLog, uuid: str) -> bool:
    """A log that was copied from another run's, or edited, can name any folder."""
    try:
        manifest = read_manifest(log.store, uuid)
    except (errors.RecordCorrupt, errors.NewerFormat):
        manifest = None
    if manifest is None:
        return bool(_UUID.fullmatch(uuid))
    return manifest.run is not None and _layout.run(manifest.run) == log.prefix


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
            if _is_own(log, uuid):
                remove(uuid)
            else:
                logger.warning("%s/%s is left alone: it is not this run's checkpoint.", log.store.url, uuid)
            removed.add(uuid)
        except errors.StorageError as error:
            failures.append(error)

    def propose(state: RunState) -> Entry | None:
        done = [uuid for uuid in outstanding(state) if uuid in removed]
        return {"type": entry_type, "uuids": done} if done else None

    log.append(propose)
    if failures:
        raise failures[0]
