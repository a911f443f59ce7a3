"""Rebuilds the damaged or missing manifest of a committed checkpoint from its files."""

import contextlib
import logging

from determined_lite import errors
from determined_lite._internal.checkpoint.catalog import stored_metadata
from determined_lite._internal.record import layout
from determined_lite._internal.record.log.run_state import Commit
from determined_lite._internal.record.manifest import Manifest, read_manifest, write_manifest
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.state.file_format import INDEX_FILE, parse_index
from determined_lite._internal.storage import transfer
from determined_lite._internal.storage.store import ObjectStore
from determined_lite.constants import METADATA_FILE

logger = logging.getLogger(__name__)


def is_lost(store: ObjectStore, uuid: str) -> bool:
    try:
        return read_manifest(store, uuid) is None
    except errors.RecordCorrupt:
        return True


def rebuilt(store: ObjectStore, run: str, commit: Commit) -> Manifest | None:
    """None if the files are not those that were committed, as far as that can be told.

    A checkpoint of `save()` has its checksums in its own index. Any other has lost them.
    """
    uuid, files = commit.uuid, transfer.list_files(store, commit.uuid)
    if not files or sum(file.size for file in files) != commit.size:
        return None
    if commit.kind == "state" and not commit.partial:
        try:
            unlisted = {name: store.get(f"{uuid}/{name}") for name in (INDEX_FILE, METADATA_FILE)}
            index = parse_index(unlisted[INDEX_FILE], uuid)
        except (errors.ObjectNotFound, errors.CheckpointCorrupt):
            return None
        if index.steps_completed != commit.steps_completed:
            return None
        files = [*index.files.values(), *(transfer.describe(name, [data]) for name, data in unlisted.items())]
    return Manifest(
        uuid, run, commit.kind, stored_metadata(store, uuid), sorted(files), partial=commit.partial
    )


def restore_if_certain(log: RunLog, uuid: str) -> bool:
    """Rebuild a lost manifest, if the checkpoint can then be verified as before."""
    commit = log.state.checkpoints.get(uuid)
    if commit is None or commit.kind != "state" or not is_lost(log.store, uuid):
        return False
    with contextlib.suppress(errors.ObjectNotFound):
        if manifest := rebuilt(log.store, log.name, commit):
            log.files.set_aside(layout.manifest(uuid))
            write_manifest(log.store, manifest)
            logger.warning("Repaired the manifest of checkpoint %s from its index. Nothing is lost.", uuid)
            return True
    return False
