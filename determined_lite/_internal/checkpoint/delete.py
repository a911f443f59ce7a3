"""Removing the files of deleted checkpoints and of unfinished saves, and logging that they are gone."""

import logging
from collections.abc import Callable, Sequence

from determined_lite import errors
from determined_lite._internal.record import layout
from determined_lite._internal.record.log.append_log import Entry
from determined_lite._internal.record.log.run_state import RunLog, RunState
from determined_lite._internal.record.manifest import is_uuid, read_manifest, write_tombstone
from determined_lite._internal.storage.store import ObjectStore

logger = logging.getLogger(__name__)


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
    store.delete(layout.manifest(uuid))


def is_own(log: RunLog, uuid: str) -> bool:
    """A log that was copied from another run's, or edited, can name any folder."""
    try:
        manifest = read_manifest(log.store, uuid)
    except (errors.RecordCorrupt, errors.NewerFormat):
        manifest = None
    if manifest is None:
        return is_uuid(uuid)
    return manifest.run is not None and layout.run(manifest.run) == log.prefix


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
            if is_own(log, uuid):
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
