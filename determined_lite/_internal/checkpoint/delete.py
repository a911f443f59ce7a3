"""Deleting checkpoints, and removing what unfinished saves left.

A deletion is logged first, so a half-deleted checkpoint is never offered and any later process can finish
the job. Policies only propose checkpoints. This module skips those that are pinned or being read.
A model's version is never deleted, even by name.
"""

import contextlib
import logging
from collections.abc import Callable, Container, Iterable, Sequence

from determined_lite import errors
from determined_lite._internal.checkpoint.catalog import Catalog
from determined_lite._internal.record.log.run_state import Commit, RunState
from determined_lite._internal.record.manifest import is_uuid, read_manifest, write_manifest, write_tombstone
from determined_lite._internal.record.run_log import AttemptLog, RunLog
from determined_lite._internal.storage import paths
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.storage.transfer import links
from determined_lite.constants import METADATA_FILE, RECORD_ROOT

logger = logging.getLogger(__name__)

Policy = Callable[[RunState], Iterable[str]]
PinTest = Callable[[Commit], bool]


class Registered(errors.Error):
    """The checkpoint is a version of a model, so it stays."""


def has_pins(commit: Commit) -> bool:
    """What a rewind has set aside counts as pinned."""
    return bool(commit.pins) or commit.set_aside


def deletable(
    state: RunState, uuids: Iterable[str], holds: Container[str] = (), is_pinned: PinTest = has_pins
) -> list[str]:
    commits = (state.checkpoints[uuid] for uuid in uuids if uuid in state.checkpoints)
    return [it.uuid for it in commits if not (it.uuid in holds or it.model_versions or is_pinned(it))]


def log_deletion(
    log: RunLog,
    policy: Policy,
    *,
    holds: Container[str] = (),
    is_pinned: PinTest = has_pins,
    by: AttemptLog | None = None,
) -> None:
    """Log the deletion, which is the first step. The files stay until `purge`."""
    log.delete(lambda state: deletable(state, policy(state), holds, is_pinned), by)


def purge(log: RunLog, uuids: Sequence[str], holds: Container[str] = ()) -> None:
    """Remove the files of logged deletions. Checkpoints that a reader still holds are left for later."""

    def remove(uuid: str) -> None:
        log.store.delete_tree(uuid)
        write_tombstone(log.store, uuid, log.name)

    def finish(removed: set[str]) -> None:
        if removed:
            _keep_two_copies(log)
        log.note_purged(removed)

    if leaving := [uuid for uuid in uuids if uuid not in holds]:
        _keep_intact_copy(log)
    _remove_then_log(log, leaving, remove, finish)


def kept_apart(state: RunState, without: Container[str] = ()) -> tuple[str, str] | None:
    """Return the two saves that must share no file, if they are large enough to share any."""
    saves = [commit.uuid for commit in state.newest_saves(2, without) if commit.size >= links.WORTHWHILE]
    return (saves[0], saves[1]) if len(saves) == 2 else None


def _sharing_pair(log: RunLog) -> tuple[str, str] | None:
    """A deletion can leave only saves that share their files, and one damaged file would take them all."""
    with log.lock:
        pair = kept_apart(log.state)
    return pair if pair and links.bytes_in_common(log.store, *pair) and is_own(log, pair[0]) else None


def _keep_intact_copy(log: RunLog) -> None:
    """If a shared file is damaged already, its only intact copy may be about to go."""
    try:
        if (pair := _sharing_pair(log)) and (manifest := read_manifest(log.store, pair[0])):
            links.mend(log.store, *pair, manifest.files, [*filter(is_uuid, log.state.deleting)])
    except (errors.StorageError, errors.RecordCorrupt, errors.NewerFormat) as error:
        logger.warning("%s The run's newest checkpoint may be damaged, so verify it.", error)


def _keep_two_copies(log: RunLog) -> None:
    try:
        if pair := _sharing_pair(log):
            links.separate(log.store, *pair)
    except errors.StorageError as error:
        logger.warning("%s Until the next save, the run's two newest checkpoints share files.", error)


def sweep(log: RunLog, uuids: Sequence[str]) -> None:
    """Remove the files of unfinished saves. Pass only saves that can no longer be committed."""
    _remove_then_log(log, uuids, lambda uuid: remove_unfinished(log.store, uuid, log.name), log.abandon)


def remove_unfinished(store: ObjectStore, uuid: str, run: str | None) -> None:
    """Remove the files and leave a tombstone.

    Without it, files that a slow rank writes later would look like a Determined checkpoint.
    """
    store.delete_tree(uuid)
    with contextlib.suppress(errors.RecordCorrupt, errors.NewerFormat):
        if read_manifest(store, uuid) is None:
            return  # No rank writes before the manifest exists.
    write_tombstone(store, uuid, run)


def remove_copy(store: ObjectStore, uuid: str, run: str) -> None:
    """Remove what `det-lite copy` stored for `run`. The copy's log must not keep this checkpoint."""
    manifest = read_manifest(store, uuid)
    if manifest and manifest.run == run and manifest.stage != "deleted":
        store.delete_tree(uuid)
        write_tombstone(store, uuid, run)


def is_own(log: RunLog, uuid: str) -> bool:
    """Check that the folder belongs to this run, since a copied or edited log can name any folder."""
    try:
        manifest = read_manifest(log.store, uuid)
    except (errors.RecordCorrupt, errors.NewerFormat):
        manifest = None
    return is_uuid(uuid) if manifest is None else manifest.run == log.name


def _remove_then_log(
    log: RunLog, uuids: Sequence[str], remove: Callable[[str], None], note: Callable[[set[str]], None]
) -> None:
    """Remove each folder and log those that are gone. Raise the first failure after trying them all."""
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
    note(removed)
    if failures:
        raise failures[0]


def delete_by_id(catalog: Catalog, uuid: str, *, any_folder: bool = False) -> None:
    """Delete a checkpoint that the user has named, pinned or not. Repeating it finishes an interrupted call.

    A folder that is not in the record must look like one of Determined's, unless `any_folder` is set.
    """
    store, manifest = catalog.store, catalog.stored_manifest(uuid)
    if manifest is None:
        _check_unrecorded(catalog, uuid, any_folder)
        store.delete_tree(uuid)
    elif manifest.run is None:
        write_tombstone(store, uuid, None)
        store.delete_tree(uuid)
    elif uuid in (log := _log_without_live_save(catalog, manifest.run, uuid)).state.intents:
        sweep(log, [uuid])
    else:
        log_deletion(log, lambda _: [uuid], is_pinned=lambda _: False)
        _refuse_registered(log.state, uuid)
        purge(log, [uuid])


def trim(catalog: Catalog, uuid: str, globs: Sequence[str]) -> dict[str, int]:
    """Delete the files that `globs` match, and return the rest. A trimmed checkpoint is never resumed."""
    from determined_lite._internal.storage import managers

    store, manifest = catalog.store, catalog.stored_manifest(uuid)
    if manifest is None:
        _check_unrecorded(catalog, uuid, any_folder=True)
        return managers.delete_matching(store, uuid, globs)
    log = None if manifest.run is None else _log_without_live_save(catalog, manifest.run, uuid)
    left = paths.survivors({entry.path: entry.size for entry in manifest.files}, globs)
    if manifest.stage != "written" or not left:
        delete_by_id(catalog, uuid)
        return {}
    if any(entry.path not in left for entry in manifest.files):
        if log is not None:
            log.trim(uuid, sum(left.values()), lambda state: _refuse_registered(state, uuid))
        kept = [entry for entry in manifest.files if entry.path in left]
        write_manifest(store, manifest._replace(files=kept, partial=True))
    return managers.delete_matching(store, uuid, globs)


def check_deletable(catalog: Catalog, uuid: str) -> None:
    """Raise the error that `delete_by_id(any_folder=True)` would, unless the checkpoint is just gone."""
    manifest = catalog.stored_manifest(uuid)
    if manifest is None:
        with contextlib.suppress(errors.CheckpointNotFound):
            _check_unrecorded(catalog, uuid, any_folder=True)
    elif manifest.run is not None:
        _refuse_registered(_log_without_live_save(catalog, manifest.run, uuid).state, uuid)


def _refuse_registered(state: RunState, uuid: str) -> None:
    if (commit := state.checkpoints.get(uuid)) and commit.model_versions:
        raise Registered(
            f"Checkpoint {uuid} stays, because it is registered as {', '.join(commit.model_versions)}. "
            "`det-lite models remove` removes a version."
        )


def _log_without_live_save(catalog: Catalog, run: str, uuid: str) -> RunLog:
    log = catalog.log(run)
    if uuid in log.state.intents and uuid not in log.state.orphaned_saves():
        raise errors.Error(f"Checkpoint {uuid} is not committed: run {run!r} may still be writing it.")
    return log


def _check_unrecorded(catalog: Catalog, uuid: str, any_folder: bool) -> None:
    # Avoid list_files(), which follows links and fails on a dangling one.
    found = [item.key.partition("/")[2] for item in catalog.store.list(uuid)]
    if not found:
        raise catalog.not_found(uuid)
    holds_more = any(
        inside in f"/{path}" for path in found for inside in ("/tensorboard/experiment/", f"/{RECORD_ROOT}/")
    )
    if holds_more or not (any_folder or METADATA_FILE in found or is_uuid(uuid)):
        raise errors.Error(f"{catalog.store.url}/{uuid} is not a checkpoint, so it is left alone.")
